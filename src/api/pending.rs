//! What the futures of receives, calls and collectives have in common.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::handle::Handle;
use crate::reactor::{Awaited, Charged, Core, Operation};
use crate::{Error, Result};

/// An operation that must be told when its future is dropped.
pub(crate) trait GiveUp: Operation {
    fn give_up(&mut self, core: &mut Core);
}

/// An operation, from its start until its result is collected.
#[derive(Debug)]
pub(crate) struct Pending<O: GiveUp> {
    handle: Arc<Handle>,
    /// Dropped by hand, so that dropping a future that has resolved is one test, and no call.
    state: ManuallyDrop<State<O>>,
}

#[derive(Debug)]
enum State<O> {
    Running(Awaited<O>),
    /// It could not start.
    Failed(Error),
    Resolved,
}

impl<O: GiveUp> Pending<O> {
    /// `start` runs under the lock.
    #[inline(always)]
    pub fn start(handle: &Arc<Handle>, start: impl FnOnce(&mut Core) -> Result<O>) -> Pending<O> {
        Pending::new(handle, handle.enter(start))
    }

    #[inline(always)]
    pub fn new(handle: &Arc<Handle>, started: Result<O>) -> Pending<O> {
        let state = match started {
            Ok(operation) => State::Running(Awaited::new(operation)),
            Err(error) => State::Failed(error),
        };
        Pending { state: ManuallyDrop::new(state), handle: handle.clone() }
    }

    #[inline]
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// The operation, unless it could not start or its result has been taken.
    pub fn running(&mut self) -> Option<(&Handle, &mut O)> {
        let State::Running(awaited) = &mut *self.state else { return None };
        Some((&self.handle, &mut awaited.operation))
    }

    /// Once the operation has ended, `collect` takes its result, under the lock.
    #[inline(always)]
    pub fn poll_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        collect: impl FnOnce(&mut O, &mut Core) -> Result<T>,
    ) -> Poll<Result<T>> {
        let State::Running(awaited) = &mut *self.state else { return Poll::Ready(Err(self.take_failure())) };
        let mut core = ready!(self.handle.reactor.wait_for(cx, awaited, Charged::UnlessSpunFor))?;
        // A value that would have to be dropped after a panic cannot stay in registers.
        let result = ManuallyDrop::new(collect(awaited.stop_waiting(&mut core), &mut core));
        *self.state = State::Resolved;
        self.handle.reactor.leave_ready(core);
        Poll::Ready(ManuallyDrop::into_inner(result))
    }

    #[cold]
    fn take_failure(&mut self) -> Error {
        match std::mem::replace(&mut *self.state, State::Resolved) {
            State::Failed(error) => error,
            _ => panic!("a future was polled after it resolved"),
        }
    }

    #[cold]
    fn give_up(&mut self) {
        if let State::Running(mut awaited) = std::mem::replace(&mut *self.state, State::Resolved) {
            let _ = self.handle.reactor.enter(|core| awaited.stop_waiting(core).give_up(core));
        }
    }
}

impl<O: GiveUp> Drop for Pending<O> {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(*self.state, State::Resolved) {
            self.give_up();
        }
    }
}
