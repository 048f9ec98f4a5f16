//! The future of a collective.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::pending::{GiveUp, Pending};
use crate::collectives::{Call, CallId, Parts};
use crate::proto::WaiterId;
use crate::reactor::{Core, Operation};
use crate::{Group, Result, Worker};

/// What turning a finished call into its result may need.
pub(super) struct Caller<'a> {
    pub rank: usize,
    pub size: usize,
    pub worker: &'a Worker,
}

/// A collective or an agreement that has started, and gives a `T`.
///
/// # Cancel safety
/// Dropping it does not stop the collective, which runs to its end for the other ranks' sake. Its result is lost, and a
/// group that it made counts this rank as lost. No buffer comes back on a drop or an error.
#[must_use = "the collective has started, but only awaiting it gives its result"]
pub struct CollectiveFuture<T> {
    pub(super) call: Pending<CallId>,
    place: [u32; 2],
    finish: Finish<T>,
}

/// How a call that has ended becomes its result.
enum Finish<T> {
    FromCall(fn(Call, Caller<'_>) -> Result<T>),
    /// With the caller's rank. The call owns nothing else, and so need not leave the worker.
    FromParts(fn(Option<Box<Parts>>, usize) -> T),
}

impl CollectiveFuture<()> {
    pub(super) fn barrier(group: &Group) -> CollectiveFuture<()> {
        CollectiveFuture::without_result(group, Ok(group.member.barrier()))
    }

    /// For a call that owns no memory once it has ended.
    #[inline(always)]
    pub(super) fn without_result(group: &Group, call: Result<impl Into<Call>>) -> CollectiveFuture<()> {
        CollectiveFuture::start_with(group, call, Finish::FromParts(|_, _| ()))
    }
}

impl CollectiveFuture<Vec<Bytes>> {
    /// For a call that gives what each rank sent to this one.
    #[inline(always)]
    pub(super) fn of_parts(group: &Group, call: Result<Call>) -> CollectiveFuture<Vec<Bytes>> {
        let finish = |parts: Option<Box<Parts>>, rank| parts.map_or_else(Vec::new, |parts| parts.into_received(rank));
        CollectiveFuture::start_with(group, call, Finish::FromParts(finish))
    }
}

impl<T> CollectiveFuture<T> {
    #[inline(always)]
    pub(super) fn start(
        group: &Group,
        call: Result<Call>,
        finish: fn(Call, Caller<'_>) -> Result<T>,
    ) -> CollectiveFuture<T> {
        CollectiveFuture::start_with(group, call, Finish::FromCall(finish))
    }

    /// `start` runs under the lock.
    pub(super) fn start_by(
        group: &Group,
        finish: fn(Call, Caller<'_>) -> Result<T>,
        start: impl FnOnce(&mut Core) -> Result<CallId>,
    ) -> CollectiveFuture<T> {
        CollectiveFuture::new(group, Pending::start(&group.handle, start), Finish::FromCall(finish))
    }

    #[inline(always)]
    fn start_with(group: &Group, call: Result<impl Into<Call>>, finish: Finish<T>) -> CollectiveFuture<T> {
        let call = Pending::start(
            &group.handle,
            #[inline(always)]
            |core| core.start_collective(group.id, call),
        );
        CollectiveFuture::new(group, call, finish)
    }

    #[inline(always)]
    fn new(group: &Group, call: Pending<CallId>, finish: Finish<T>) -> CollectiveFuture<T> {
        CollectiveFuture { call, place: [group.rank() as u32, group.size() as u32], finish }
    }
}

impl GiveUp for CallId {
    fn give_up(&mut self, core: &mut Core) {
        core.runner.abandon(&mut core.engine, *self);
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
        match self.finish {
            Finish::FromParts(finish) => {
                let parts = ready!(self.call.poll_with(cx, |id, core| core.runner.collect_by(*id, Call::take_parts)))?;
                Poll::Ready(Ok(finish(parts, self.place[0] as usize)))
            }
            Finish::FromCall(finish) => {
                let call = ready!(self.call.poll_with(cx, |id, core| core.runner.collect_by(*id, Call::take)))?;
                let [rank, size] = self.place.map(|it| it as usize);
                Poll::Ready(finish(call, Caller { rank, size, worker: &self.call.handle().worker }))
            }
        }
    }
}

impl<T> fmt::Debug for CollectiveFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CollectiveFuture").field("call", &self.call).finish_non_exhaustive()
    }
}
