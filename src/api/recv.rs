//! The futures of receives and probes.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::handle::Handle;
use crate::memory::Storage;
use crate::proto::{ConnId, Delivery, RecvId, Route, Sink, Wanted};
use crate::reactor::{Core, Driven, Poisoned, Wait};
use crate::{Envelope, Message, RecvBuffer, Result, TagFilter};

/// A receive or probe that has started; the public futures differ only in what they make of its result.
#[derive(Debug)]
pub(crate) struct Receiving {
    handle: Arc<Handle>,
    /// `None` once it has resolved.
    started: Option<Result<RecvId>>,
}

impl Receiving {
    pub fn start(handle: &Arc<Handle>, from: Route, filter: TagFilter, sink: Sink) -> Receiving {
        let started = handle
            .reactor
            .enter(|core| core.engine.recv(Wanted { from, tag: filter.tag, mask: filter.mask }, sink))
            .unwrap_or_else(|poisoned| Err(poisoned.into()));
        Receiving { handle: handle.clone(), started: Some(started) }
    }

    /// As [`Receiving::start`], by the engine's short way where that is open.
    #[inline(always)]
    fn start_with(handle: &Arc<Handle>, from: Route, filter: TagFilter, sink: impl FnOnce() -> Sink) -> Receiving {
        let Ok(mut core) = handle.reactor.lock() else {
            return Receiving { handle: handle.clone(), started: Some(Err(Poisoned.into())) };
        };
        let wanted = Wanted { from, tag: filter.tag, mask: filter.mask };
        let started = match core.engine.express_pattern(wanted) {
            Some(pattern) => Ok(core.engine.express_recv(pattern, sink)),
            None => core.engine.recv(wanted, sink()),
        };
        handle.reactor.leave(core);
        Receiving { handle: handle.clone(), started: Some(started) }
    }

    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery>> {
        self.poll_with(cx, |sink| std::mem::replace(sink, Sink::Fresh))
    }

    #[inline(always)]
    fn poll_with<C>(&mut self, cx: &mut Context<'_>, take: impl FnOnce(&mut Sink) -> C) -> Poll<Result<Delivery<C>>> {
        let Some(Ok(id)) = &mut self.started else {
            return Poll::Ready(Err(self
                .started
                .take()
                .and_then(Result::err)
                .expect("a receive was polled after it resolved")));
        };
        let id = *id;
        let mut core = std::task::ready!(self.handle.reactor.wait_for(cx, &mut { id }))?;
        self.started = None;
        let result = core.engine.collect_with(id, take);
        self.handle.reactor.leave_ready(core);
        Poll::Ready(result)
    }
}

impl Drop for Receiving {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn cancel(handle: &Handle, id: RecvId) {
            let _ = handle.reactor.enter(|core| core.engine.cancel_recv(id));
        }
        if let Some(Ok(id)) = self.started {
            cancel(&self.handle, id);
        }
    }
}

impl Wait<Core> for RecvId {
    #[inline]
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.engine.is_received(*self)
    }

    fn is_parked_with(&self, core: &Core, waker: &Waker) -> bool {
        core.engine.is_recv_parked_with(*self, waker)
    }

    fn park(&mut self, core: &mut Core, waker: Waker) {
        core.engine.park_recv(*self, waker);
    }

    #[inline]
    fn expects(&self, core: &Core) -> Option<ConnId> {
        core.engine.source_conn(*self)
    }
}

impl Delivery {
    #[inline]
    pub(crate) fn into_message<B>(self, convert: impl FnOnce(Storage) -> B) -> Message<B> {
        let Sink::Buffer(storage) = self.contents else { unreachable!("a receive ends with a buffer") };
        Message { tag: self.tag, source: self.source, payload: convert(storage) }
    }

    fn into_envelope(self) -> Envelope {
        let Sink::Probe(len) = self.contents else { unreachable!("a probe ends with a length") };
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
    #[inline]
    pub(crate) fn start(handle: &Arc<Handle>, from: Route, filter: TagFilter) -> RecvFuture {
        RecvFuture(Receiving::start_with(handle, from, filter, || Sink::Fresh))
    }
}

impl Future for RecvFuture {
    type Output = Result<Message>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Message>> {
        self.0.poll(cx).map_ok(|delivery| delivery.into_message(Storage::into_aligned_bytes))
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
    #[inline]
    pub(crate) fn start(handle: &Arc<Handle>, from: Route, filter: TagFilter, buffer: B) -> RecvIntoFuture<B> {
        RecvIntoFuture(
            Receiving::start_with(
                handle,
                from,
                filter,
                #[inline(always)]
                || Sink::Buffer(buffer.into_storage()),
            ),
            PhantomData,
        )
    }
}

impl<B: RecvBuffer> Future for RecvIntoFuture<B> {
    type Output = Result<Message<B>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Message<B>>> {
        let take = |sink: &mut Sink| match sink {
            Sink::Buffer(storage) => B::take_from(storage),
            _ => unreachable!("a receive ends with a buffer"),
        };
        self.0.poll_with(cx, take).map_ok(|Delivery { tag, source, contents, .. }| Message {
            tag,
            source,
            payload: contents,
        })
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
        ProbeFuture(Receiving::start(handle, from, filter, Sink::Probe(0)))
    }

    /// Probes without waiting.
    pub(crate) fn once(handle: &Handle, from: Route, filter: TagFilter) -> Option<Envelope> {
        handle
            .reactor
            .enter(|core| {
                core.look_everywhere();
                let id = core.engine.recv(Wanted { from, tag: filter.tag, mask: filter.mask }, Sink::Probe(0)).ok()?;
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
