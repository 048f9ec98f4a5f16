//! Batches of socket operations that never wait.

use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use super::uring::Uring;
use crate::transport::{Job, Jobs};
use crate::{Error, ErrorKind, IoDriver, Result};

/// Never wait, and never raise `SIGPIPE`.
pub(super) const FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// The bytes that moved, or `None` if the socket was not ready.
pub type Outcome = io::Result<Option<usize>>;

/// One send or receive. It borrows its socket and its buffers.
pub struct Op<'a> {
    pub(super) fd: RawFd,
    pub(super) sends: bool,
    /// The first `count` are in use; a receive has one.
    pub(super) runs: [libc::iovec; 3],
    pub(super) count: usize,
    /// As the kernel gives it: a count, or a negated error number. `None` until it has run.
    pub(super) result: Option<isize>,
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> Op<'a> {
    #[inline]
    pub fn send(socket: BorrowedFd<'a>, runs: [&'a [u8]; 3]) -> Op<'a> {
        let mut op = Op::new(socket, true);
        runs.iter().filter(|run| !run.is_empty()).for_each(|run| op.push(run.as_ptr().cast_mut(), run.len()));
        op
    }

    #[inline]
    pub fn recv(socket: BorrowedFd<'a>, into: &'a mut [u8]) -> Op<'a> {
        let mut op = Op::new(socket, false);
        op.push(into.as_mut_ptr(), into.len());
        op
    }

    pub fn recv_uninit(socket: BorrowedFd<'a>, into: &'a mut [MaybeUninit<u8>]) -> Op<'a> {
        let mut op = Op::new(socket, false);
        op.push(into.as_mut_ptr().cast(), into.len());
        op
    }

    #[inline]
    fn new(socket: BorrowedFd<'a>, sends: bool) -> Op<'a> {
        let runs = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; 3];
        Op { fd: socket.as_raw_fd(), sends, runs, count: 0, result: None, borrows: PhantomData }
    }

    #[inline]
    fn push(&mut self, start: *mut u8, len: usize) {
        self.runs[self.count] = libc::iovec { iov_base: start.cast(), iov_len: len.min(i32::MAX as usize) };
        self.count += 1;
    }

    /// Points into the operation, which must stay in place while it is used.
    pub(super) fn message(&mut self) -> libc::msghdr {
        // SAFETY: all zeros is a valid, empty header.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (self.runs.as_mut_ptr(), self.count as _);
        message
    }

    fn call(&mut self) {
        let libc::iovec { iov_base, iov_len } = self.runs[0];
        // SAFETY: the socket and the buffers are borrowed, a receive's exclusively, for longer than the call.
        let count = unsafe {
            match (self.sends, self.count) {
                (false, _) => libc::recv(self.fd, iov_base, iov_len, FLAGS),
                (true, 1) => libc::send(self.fd, iov_base, iov_len, FLAGS),
                (true, _) => libc::sendmsg(self.fd, &self.message(), FLAGS),
            }
        };
        let errno = || io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO);
        self.result = Some(if count < 0 { -errno() as isize } else { count });
    }

    #[inline]
    pub fn outcome(&self) -> Outcome {
        outcome_of(self.result.expect("the operation has run"))
    }
}

/// Reads the kernel's result: a count, or a negated error number.
#[inline]
pub(super) fn outcome_of(result: isize) -> Outcome {
    match result {
        count @ 0.. => Ok(Some(count as usize)),
        errno => match -errno as i32 {
            libc::EAGAIN | libc::EINTR | libc::ENOBUFS | libc::ENOMEM | libc::ECANCELED => Ok(None),
            errno => Err(io::Error::from_raw_os_error(errno)),
        },
    }
}

/// Runs a batch of operations through io_uring, in one system call, or else one by one. For a single operation the plain
/// call is the quicker.
#[derive(Debug)]
pub struct Driver {
    /// The ring is set up on first use, so that a worker without batches has none.
    untried: bool,
    uring: Option<Uring>,
    jobs: Jobs,
}

impl Driver {
    pub fn new(choice: Option<IoDriver>) -> Result<Driver> {
        let uring = (choice == Some(IoDriver::Uring)).then(Uring::new).transpose().map_err(|cause| {
            let refusal = Error::io("io_uring is refused here", cause);
            let text = format!("{refusal}; unset TAGWIRE_IO, or set it to epoll");
            Error::new(ErrorKind::Unavailable, text)
        })?;
        Ok(Driver { untried: choice.is_none(), uring, jobs: Jobs::default() })
    }

    /// The log events that are due.
    pub fn take_jobs(&mut self) -> impl Iterator<Item = Job> {
        self.jobs.drain()
    }

    #[inline]
    pub fn kind(&mut self) -> IoDriver {
        if std::mem::take(&mut self.untried) {
            match Uring::new() {
                Ok(uring) => self.uring = Some(uring),
                Err(cause) => self.jobs.defer(move || tracing::info!(%cause, "no io_uring; using epoll")),
            }
        }
        if self.uring.is_some() { IoDriver::Uring } else { IoDriver::Epoll }
    }

    #[inline]
    pub fn run(&mut self, ops: &mut [Op<'_>]) {
        if ops.len() > 1
            && self.kind() == IoDriver::Uring
            && let Some(uring) = &mut self.uring
        {
            let Err(cause) = uring.run(ops) else { return };
            self.jobs.defer(move || tracing::warn!(%cause, "io_uring failed; going on with epoll"));
            self.uring = None;
        }
        ops.iter_mut().filter(|op| op.result.is_none()).for_each(Op::call);
    }

    #[inline]
    pub fn run_one(&mut self, op: Op<'_>) -> Outcome {
        let mut ops = [op];
        self.run(&mut ops);
        ops[0].outcome()
    }
}
