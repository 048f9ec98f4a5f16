//! Error handlers.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use super::comm::CommHandle;
use super::file::{self, FileHandle};
use super::handle::Handle;
use crate::edge::{Handler, system};
use crate::error::{self, Error, Result};
use crate::{abi, job, lock};

pub type ErrhandlerHandle = Handle<Errhandler>;

/// What a call is about, by its handle.
#[derive(Clone, Copy, Debug)]
pub enum Subject {
    Comm(i32),
    File(usize),
    /// Errors of the tools interface are only returned.
    Tool,
    Nothing,
}

/// A handler, and what to tell it that the error is about.
#[derive(Clone, Copy, Debug)]
pub struct Reporter {
    pub handler: i32,
    pub subject: Subject,
}

/// What a handler of the program's may be set on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Communicator,
    File,
}

/// The program's handlers. One function has one entry, which is kept for good: that spares counting references.
static MADE: Mutex<Vec<(Handler, Scope)>> = Mutex::new(Vec::new());

pub fn create(function: Handler, scope: Scope) -> Result<ErrhandlerHandle> {
    ensure!(function.identity()[0] != 0, ERR_ARG, "the function is a null pointer");
    let mut made = lock(&MADE);
    let known = made.iter().position(|it| (it.0.identity(), it.1) == (function.identity(), scope));
    let place = known.unwrap_or_else(|| {
        made.push((function, scope));
        made.len() - 1
    });
    Ok(Handle::new((abi::prefix::ERRHANDLER | place as u32).cast_signed()))
}

/// `None` for a predefined one.
pub fn find(handler: i32) -> Result<Option<(Handler, Scope)>> {
    if matches!(handler, abi::ERRORS_ARE_FATAL | abi::ERRORS_ABORT | abi::ERRORS_RETURN | abi::ERRORS_THROW) {
        return Ok(None);
    }
    let made = lock(&MADE).get((handler.cast_unsigned() ^ abi::prefix::ERRHANDLER) as usize).copied();
    made.map(Some).ok_or_else(|| error!(ERR_ARG, "{handler:#x} is no error handler"))
}

/// The handler that is set on an object.
pub struct Errhandler(AtomicI32);

impl Errhandler {
    pub const fn new(handler: i32) -> Errhandler {
        Errhandler(AtomicI32::new(handler))
    }

    pub fn get(&self) -> i32 {
        self.0.load(Relaxed)
    }

    pub fn set(&self, handler: ErrhandlerHandle, scope: Scope) -> Result<()> {
        let fits = find(handler.0)?.is_none_or(|made| made.1 == scope);
        ensure!(fits, ERR_ARG, "the error handler was not made for a {scope:?}");
        self.0.store(handler.0, Relaxed);
        Ok(())
    }
}

impl Subject {
    fn reporter(self) -> Reporter {
        let handler = match self {
            Subject::Comm(comm) => CommHandle::new(comm).get().map(|comm| comm.errhandler.get()).ok(),
            Subject::File(file) => match FileHandle(file).get() {
                Ok(file) => Some(file.errhandler.get()),
                Err(_) => return Reporter { handler: file::DEFAULT_HANDLER.get(), subject: Subject::File(0) },
            },
            Subject::Tool => Some(abi::ERRORS_RETURN),
            Subject::Nothing => None,
        };
        match (handler, job::get()) {
            (Some(handler), _) => Reporter { handler, subject: self },
            // MPI 4 gives such errors to MPI_COMM_SELF. Older programs expect them at MPI_COMM_WORLD.
            (None, Ok(job)) if job.alone.errhandler.get() == abi::ERRORS_ARE_FATAL => job.world.reporter(),
            (None, Ok(job)) => job.alone.reporter(),
            (None, Err(_)) => Reporter { handler: abi::ERRORS_ARE_FATAL, subject: self },
        }
    }
}

/// Gives an error of `function` to its handler, and returns its code if the handler returns.
pub fn report(function: &str, subject: Subject, error: &Error) -> i32 {
    let (Reporter { handler, subject }, code) =
        (error.reporter().unwrap_or_else(|| subject.reporter()), error.code(function));
    if matches!(handler, abi::ERRORS_ARE_FATAL | abi::ERRORS_ABORT) {
        let class = error::class_text(error.class());
        abort(&format!("{function} failed: {} ({class})", error.text()), 1);
    }
    match (find(handler), subject) {
        (Ok(Some((made, _))), Subject::Comm(comm)) => made.call(comm, comm as usize, code),
        (Ok(Some((made, _))), Subject::File(file)) => made.call(file, file, code),
        _ => code,
    }
}

/// Ends this process. The launcher then ends the job, and so does any rank that needs this one.
pub fn abort(why: &str, status: i32) -> ! {
    let rank = job::joined().map_or(String::new(), |job| format!("rank {}: ", job.world.rank));
    // One write, so that the lines of several ranks do not mix.
    let _ = std::io::stderr().write_all(format!("tagwire: {rank}{why}\n").as_bytes());
    system::exit(status)
}
