//! The futures of receives and probes.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use slotmap::{Key, KeyData};

use super::handle::Handle;
use super::pending::{GiveUp, Pending};
use crate::memory::record_bytes;
use crate::proto::{ConnId, ContextId, Delivery, Filter, Owner, RecvId, RecvTarget, Route, WaiterId, Wanted};
use crate::reactor::{Core, Driven, Operation};
use crate::{Envelope, Message, RecvBuffer, Result, TagFilter};

/// A receive or probe that has started; the public futures differ only in what they make of its result.
pub(crate) type Receiving = Pending<RecvId>;

#[inline]
pub(super) fn wanted(filter: TagFilter) -> Wanted {
    Wanted { filter: filter.into(), aux: 0, owner: Owner::Future }
}

impl From<TagFilter> for Filter {
    #[inline]
    fn from(TagFilter { tag, mask }: TagFilter) -> Filter {
        Filter { tag, mask }
    }
}

impl Receiving {
    #[inline(always)]
    fn post(handle: &Arc<Handle>, from: Route, filter: TagFilter, target: impl Into<RecvTarget>) -> Receiving {
        // Only the id comes back from the call, and in a register, for the reason that `SendFuture::start_by` gives.
        #[inline(never)]
        fn post(
            handle: &Handle,
            context: ContextId,
            member: Option<usize>,
            filter: TagFilter,
            target: impl Into<RecvTarget>,
        ) -> Result<u64> {
            let posted = handle.enter(
                #[inline(always)]
                |core| core.engine.recv(Route { context, member }, wanted(filter), target),
            );
            posted.map(|id| id.data().as_ffi())
        }
        let posted = post(handle, from.context, from.member, filter, target);
        Pending::new(handle, posted.map(|id| KeyData::from_ffi(id).into()))
    }

    /// Starts a receive into memory that the library allocates.
    #[inline(always)]
    pub fn allocating(handle: &Arc<Handle>, from: Route, filter: TagFilter) -> Receiving {
        /// With a type of its own the target is known where the receive is made.
        struct Fresh;
        impl From<Fresh> for RecvTarget {
            fn from(_: Fresh) -> RecvTarget {
                RecvTarget::Fresh
            }
        }
        Receiving::post(handle, from, filter, Fresh)
    }

    /// For such a receive, or a probe.
    #[inline(always)]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery>> {
        self.poll_with(cx, |id, core| core.engine.collect_recv(*id))
    }
}

impl GiveUp for RecvId {
    fn give_up(&mut self, core: &mut Core) {
        core.engine.cancel_recv(*self);
    }
}

impl Operation for RecvId {
    #[inline]
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.engine.is_received(*self)
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        core.engine.park_recv(*self, waiter);
    }

    #[inline]
    fn expects(&self, core: &Core) -> Option<ConnId> {
        core.engine.source_conn(*self)
    }
}

impl Delivery {
    #[inline(always)]
    pub(crate) fn into_message(self) -> Message {
        Message { tag: self.tag, source: self.source, payload: self.contents.into_storage().into_aligned_bytes() }
    }

    fn into_envelope(self) -> Envelope {
        let RecvTarget::Probe(len) = self.contents else { unreachable!("a probe ends with a length") };
        Envelope { tag: self.tag, source: self.source, len }
    }
}

/// A receive that has started, into memory that the library allocates.
///
/// # Cancel safety
/// Dropping it loses nothing: a message that it had matched, even half of one, goes back to its place among the
/// unmatched ones.
#[derive(Debug)]
#[must_use = "dropping a receive withdraws it"]
pub struct RecvFuture(Receiving);

impl RecvFuture {
    #[inline(always)]
    pub(crate) fn start(handle: &Arc<Handle>, from: Route, filter: TagFilter) -> RecvFuture {
        RecvFuture(Receiving::allocating(handle, from, filter))
    }
}

impl Future for RecvFuture {
    type Output = Result<Message>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Message>> {
        self.0.poll(cx).map_ok(|delivery| delivery.into_message())
    }
}

/// A receive that has started, into the caller's buffer.
///
/// # Cancel safety
/// As for [`RecvFuture`], no message is lost. The buffer does not come back on a drop or an error.
#[derive(Debug)]
#[must_use = "dropping a receive withdraws it"]
pub struct RecvIntoFuture<B>(Receiving, PhantomData<fn() -> B>);

impl<B: RecvBuffer> RecvIntoFuture<B> {
    #[inline(always)]
    pub(crate) fn start(handle: &Arc<Handle>, from: Route, filter: TagFilter, buffer: B) -> RecvIntoFuture<B> {
        RecvIntoFuture(Receiving::post(handle, from, filter, buffer), PhantomData)
    }
}

impl<B: RecvBuffer> Future for RecvIntoFuture<B> {
    type Output = Result<Message<B>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Message<B>>> {
        let polled = self.0.poll_with(
            cx,
            #[inline(always)]
            |id, core| core.engine.collect_recv_by(*id, RecvTarget::take_buffer),
        );
        let Delivery { tag, source, contents, .. } = ready!(polled)?;
        Poll::Ready(Ok(Message { tag, source, payload: contents.unwrap_or_else(|copy| B::take_from(&mut copy.run())) }))
    }
}

/// A receive that has started, into the caller's slice. The slice is written only by the poll that resolves it.
///
/// # Cancel safety
/// As for [`RecvFuture`], no message is lost.
#[derive(Debug)]
#[must_use = "dropping a receive withdraws it"]
pub struct RecvSliceFuture<'a>(Receiving, &'a mut [u8]);

impl RecvSliceFuture<'_> {
    pub(crate) fn start<'a, T: Pod>(
        handle: &Arc<Handle>,
        from: Route,
        filter: TagFilter,
        into: &'a mut [T],
    ) -> RecvSliceFuture<'a> {
        let target = RecvTarget::Exact(into.len() * record_bytes::<T>());
        RecvSliceFuture(Receiving::post(handle, from, filter, target), bytemuck::cast_slice_mut(into))
    }
}

impl Future for RecvSliceFuture<'_> {
    type Output = Result<Envelope>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Envelope>> {
        let Delivery { tag, source, contents, .. } = ready!(self.0.poll(cx))?;
        self.1.copy_from_slice(contents.into_storage().as_slice());
        Poll::Ready(Ok(Envelope { tag, source, len: self.1.len() }))
    }
}

/// A probe that has started. It resolves once a matching message waits that no receive has taken.
///
/// # Cancel safety
/// It takes nothing, so dropping it loses nothing.
#[derive(Debug)]
#[must_use = "dropping a probe withdraws it"]
pub struct ProbeFuture(Receiving);

impl ProbeFuture {
    pub(crate) fn start(handle: &Arc<Handle>, from: Route, filter: TagFilter) -> ProbeFuture {
        ProbeFuture(Receiving::post(handle, from, filter, RecvTarget::Probe(0)))
    }

    /// Probes without waiting.
    pub(crate) fn once(handle: &Handle, from: Route, filter: TagFilter) -> Option<Envelope> {
        handle
            .reactor
            .enter(|core| {
                core.look_everywhere();
                let id = core.engine.recv(from, wanted(filter), RecvTarget::Probe(0)).ok()?;
                if !core.engine.is_received(id) {
                    core.engine.cancel_recv(id);
                    return None;
                }
                core.engine.collect_recv(id).ok().map(Delivery::into_envelope)
            })
            .ok()?
    }
}

impl Future for ProbeFuture {
    type Output = Result<Envelope>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Envelope>> {
        self.0.poll(cx).map_ok(Delivery::into_envelope)
    }
}
