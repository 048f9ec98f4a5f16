//! The future of a collective.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::handle::Handle;
use crate::collectives::{Call, CallId};
use crate::proto::WaiterId;
use crate::reactor::{Awaited, Core, Operation};
use crate::{Group, Result, Worker};

/// What turning a finished call into its result may need.
pub(super) struct Caller<'a> {
    pub rank: usize,
    pub size: usize,
    pub worker: &'a Worker,
}

/// A collective that has started, and gives a `T`.
///
/// # Cancel safety
/// Dropping it does not stop the collective, which runs to its end for the other ranks' sake. Its result is lost, and a
/// group that it made counts this rank as lost. No buffer comes back on a drop or an error.
#[must_use = "the collective has started, but only awaiting it gives its result"]
pub struct CollectiveFuture<T> {
    handle: Arc<Handle>,
    /// `None` once it has resolved.
    started: Option<Result<Awaited<CallId>>>,
    place: [u32; 2],
    finish: fn(Call, Caller<'_>) -> T,
}

impl<T> CollectiveFuture<T> {
    #[inline(always)]
    pub(super) fn start(group: &Group, call: Result<Call>, finish: fn(Call, Caller<'_>) -> T) -> CollectiveFuture<T> {
        let started = group
            .handle
            .reactor
            .enter(|core| core.start_collective(group.id, call))
            .unwrap_or_else(|poisoned| Err(poisoned.into()));
        let place = [group.rank() as u32, group.size() as u32];
        CollectiveFuture { handle: group.handle.clone(), started: Some(started.map(Awaited::new)), place, finish }
    }
}

impl Operation for CallId {
    #[inline]
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.runner.has_ended(*self)
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        core.runner.park(*self, waiter);
    }
}

impl<T> Future for CollectiveFuture<T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let CollectiveFuture { handle, started, place: [rank, size], finish } = &mut *self;
        let Some(Ok(call)) = started else {
            let failed = started.take().and_then(Result::err);
            return Poll::Ready(Err(failed.expect("a collective was polled after it resolved")));
        };
        let mut core = std::task::ready!(handle.reactor.wait_for(cx, call))?;
        let id = *call.stop_waiting(&mut core);
        let result = core.runner.collect(id);
        *started = None;
        handle.reactor.leave_ready(core);
        let caller = Caller { rank: *rank as usize, size: *size as usize, worker: &handle.worker };
        Poll::Ready(result.map(|call| finish(call, caller)))
    }
}

impl<T> Drop for CollectiveFuture<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(Ok(call)) = &mut self.started {
            let _ = self.handle.reactor.enter(|core| {
                let id = *call.stop_waiting(core);
                core.runner.abandon(&mut core.engine, id);
            });
        }
    }
}

impl<T> fmt::Debug for CollectiveFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CollectiveFuture").field("started", &self.started).finish_non_exhaustive()
    }
}
