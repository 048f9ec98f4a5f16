//! Requests: operations that the program holds a handle to.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use super::comm::Comm;
use super::generalized::Generalized;
use super::handle::{Handle, Table};
use crate::abi::{self, Status};
use crate::edge::{InOut, Out, StatusOut};
use crate::error::Result;
use crate::operation::Operation;
use crate::{burst, lock, progress};

pub type RequestHandle = Handle<Request>;

/// Boxed twice, which keeps every request a word shorter.
type Start = Arc<Box<dyn Fn() -> Result<Operation> + Send + Sync>>;

pub struct Request {
    state: State,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Once,
    Persistent(Start),
    Generalized(Arc<Generalized>),
}

enum State {
    Inactive,
    Active(Operation),
    /// A thread that tests or waits has the operation.
    Taken,
    /// The same, and another thread has cancelled it.
    CancelWanted,
}

static REQUESTS: Table<Request> = Table::new(abi::prefix::REQUEST, "request", abi::ERR_REQUEST);
const NULL: RequestHandle = Handle::new(abi::REQUEST_NULL);

/// How the program has called an operation.
pub enum Form {
    Blocking(StatusOut),
    Immediate(Out<RequestHandle>),
    Persistent(Out<RequestHandle>),
}

// The name by which a function takes it says which forms there are; see `chapters`.
pub type SendForm = Form;
pub type RecvForm = Form;
pub type StatusForm = Form;
pub type CollectiveForm = Form;

impl Form {
    #[inline(always)]
    pub fn run(self, comm: Comm, start: impl Fn(&Comm) -> Result<Operation> + Send + Sync + 'static) -> Result<()> {
        let Form::Persistent(out) = self else { return self.follow(start(&comm)?) };
        let start = move || start(&comm).map_err(|error| error.reported_by(Some(comm.reporter())));
        out.set(register(State::Inactive, Kind::Persistent(Arc::new(Box::new(start))))?)
    }

    /// Ranks may start persistent collectives in different orders, so each of those gets a communicator of its own.
    #[inline(always)]
    pub fn run_collective(
        self,
        comm: Comm,
        start: impl Fn(&Comm) -> Result<Operation> + Send + Sync + 'static,
    ) -> Result<()> {
        let comm = if matches!(self, Form::Persistent(_)) { comm.private_copy()? } else { comm };
        self.run(comm, start)
    }

    /// For an operation that has started, and has no persistent form.
    #[inline(always)]
    pub fn follow(self, operation: Operation) -> Result<()> {
        match (self, &operation) {
            (Form::Blocking(status), _) => {
                burst::end();
                let result = operation.finish();
                finish_freed();
                status.report(result)
            }
            (Form::Immediate(out), Operation::Ended(Ok(Status::EMPTY))) => out.set(Handle::new(abi::REQUEST_ENDED)),
            (Form::Immediate(out), _) => out.set(register(State::Active(operation), Kind::Once)?),
            (Form::Persistent(_), _) => unreachable!("the function has no such form"),
        }
    }
}

#[inline(always)]
fn register(state: State, kind: Kind) -> Result<RequestHandle> {
    REQUESTS.insert(Request { state, kind }).map(Handle::new)
}

pub fn start_generalized(request: Generalized) -> Result<RequestHandle> {
    let request = Arc::new(request);
    register(State::Active(Operation::Generalized(request.clone())), Kind::Generalized(request))
}

impl RequestHandle {
    fn kind(self) -> Result<Kind> {
        if self.0 == abi::REQUEST_ENDED {
            Ok(Kind::Once)
        } else {
            REQUESTS.with(self.0, |request| request.kind.clone())
        }
    }

    pub fn generalized(self) -> Result<Arc<Generalized>> {
        let Kind::Generalized(request) = self.kind()? else {
            return Err(error!(ERR_REQUEST, "it is no generalized request"));
        };
        Ok(request)
    }

    pub fn complete_generalized(self) -> Result<()> {
        let request = self.generalized()?;
        let is_released = request.complete();
        progress::signal();
        if is_released { REQUESTS.remove(self.0).and_then(|_| request.free()) } else { Ok(()) }
    }

    pub fn start(self) -> Result<()> {
        let start = REQUESTS.with(self.0, |request| match request {
            Request { state: State::Inactive, kind: Kind::Persistent(start) } => Some(start.clone()),
            _ => None,
        });
        let operation = start?.ok_or_else(|| error!(ERR_REQUEST, "the request is active, or not persistent"))?()?;
        REQUESTS.with(self.0, |request| request.state = State::Active(operation))
    }

    /// Takes the operation out, to test it or wait for it. `None` for a null or inactive request.
    #[inline(always)]
    pub fn take(self) -> Result<Option<Taken>> {
        burst::end();
        let taken = |operation, is_persistent| Some(Taken { handle: self, operation: Some(operation), is_persistent });
        match self.0 {
            abi::REQUEST_NULL => Ok(None),
            abi::REQUEST_ENDED => Ok(taken(Operation::EMPTY, false)),
            _ => REQUESTS.with(self.0, |request| match std::mem::replace(&mut request.state, State::Taken) {
                State::Active(operation) => Ok(taken(operation, matches!(request.kind, Kind::Persistent(_)))),
                other => {
                    request.state = other;
                    ensure!(matches!(request.state, State::Inactive), ERR_REQUEST, "it is being waited for already");
                    Ok(None)
                }
            })?,
        }
    }

    pub fn cancel(self) -> Result<()> {
        if let Kind::Generalized(request) = self.kind()? {
            return request.cancel();
        }
        let leave_to_holder = |request: &mut Request| {
            let is_taken = matches!(request.state, State::Taken | State::CancelWanted);
            is_taken.then(|| request.state = State::CancelWanted)
        };
        // A thread that tests the request holds it only now and then.
        loop {
            if self.0 != abi::REQUEST_ENDED && REQUESTS.with(self.0, leave_to_holder)?.is_some() {
                progress::signal();
                return Ok(());
            }
            if let Ok(taken) = self.take() {
                taken.into_iter().for_each(|mut taken| taken.operation().cancel());
                return Ok(());
            }
        }
    }

    /// An active operation goes on. Returns the null handle.
    pub fn free(self) -> Result<RequestHandle> {
        match self.kind()? {
            _ if self.0 == abi::REQUEST_ENDED => {}
            // Until it is complete, the program needs the handle to say so.
            Kind::Generalized(request) if !request.release() => {}
            Kind::Generalized(request) => REQUESTS.remove(self.0).and_then(|_| request.free())?,
            Kind::Once | Kind::Persistent(_) => {
                if let State::Active(operation) = REQUESTS.remove(self.0)?.state {
                    lock(&FREED).push(operation);
                    HAS_FREED.store(true, Relaxed);
                }
            }
        }
        Ok(NULL)
    }
}

/// A request's operation, which goes back when this is dropped.
pub struct Taken {
    handle: RequestHandle,
    /// `None` once the request is complete.
    operation: Option<Operation>,
    is_persistent: bool,
}

impl Taken {
    #[inline]
    pub fn operation(&mut self) -> &mut Operation {
        self.operation.as_mut().expect("the request is not complete")
    }

    /// Acts on another thread's `MPI_Cancel`, and says whether there was one.
    pub fn heed_cancel(&mut self) -> bool {
        let take_wish =
            |it: &mut Request| matches!(std::mem::replace(&mut it.state, State::Taken), State::CancelWanted);
        let is_wanted = self.handle.0 != abi::REQUEST_ENDED && REQUESTS.with(self.handle.0, take_wish).unwrap_or(false);
        if is_wanted {
            self.operation().cancel();
        }
        is_wanted
    }

    /// Waits, and leaves the request inactive, or frees it and sets the program's handle to null.
    #[inline(always)]
    pub fn complete(mut self, slot: InOut<RequestHandle>) -> Result<Status> {
        let result = match self.operation() {
            Operation::Ended(result) => result.clone(),
            _ => progress::wait(
                #[inline(always)]
                |cx| match self.operation().poll_last(cx) {
                    Poll::Pending if self.heed_cancel() => self.operation().poll(cx),
                    polled => polled,
                },
            ),
        };
        self.operation = None;
        finish_freed();
        if self.is_persistent {
            return REQUESTS.with(self.handle.0, |request| request.state = State::Inactive).and(result);
        }
        slot.set(NULL)?;
        if self.handle.0 != abi::REQUEST_ENDED
            && let Kind::Generalized(request) = REQUESTS.remove(self.handle.0)?.kind
        {
            let freed = request.free();
            return result.and_then(|status| freed.map(|()| status));
        }
        result
    }
}

impl Drop for Taken {
    #[inline(always)]
    fn drop(&mut self) {
        if self.operation.is_some() {
            self.put_back();
        }
    }
}

impl Taken {
    fn put_back(&mut self) {
        while self.operation.is_some() && self.handle.0 != abi::REQUEST_ENDED {
            let put_back = REQUESTS.with(self.handle.0, |request| {
                if matches!(request.state, State::Taken) {
                    request.state = self.operation.take().map_or(State::Inactive, State::Active);
                }
            });
            if put_back.is_err() || (self.operation.is_some() && !self.heed_cancel()) {
                return;
            }
        }
    }
}

/// The operations of requests that were freed while they were active.
static FREED: Mutex<Vec<Operation>> = Mutex::new(Vec::new());
static HAS_FREED: AtomicBool = AtomicBool::new(false);

/// Finishes those that have ended. The program may just have learnt so from another message, and go on to read a
/// buffer.
#[inline]
fn finish_freed() {
    if HAS_FREED.load(Relaxed) && HAS_FREED.swap(false, Relaxed) {
        let mut freed = std::mem::take(&mut *lock(&FREED));
        freed.retain_mut(|operation| !operation.finish_if_ready());
        if !freed.is_empty() {
            lock(&FREED).append(&mut freed);
            HAS_FREED.store(true, Relaxed);
        }
    }
}

/// For `MPI_Finalize`, once no rank will receive anything more.
pub fn end_freed() {
    let mut freed = Operation::All(std::mem::take(&mut *lock(&FREED)));
    freed.cancel();
    let _ = freed.wait();
}
