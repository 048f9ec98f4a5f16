//! Receives as a `Stream`, and sends as a `Sink`.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::stream::FusedStream;
use futures::{FutureExt, Stream};
use pin_project::pin_project;

use super::any_peer::Interest;
use super::handle::Handle;
use super::recv::{Receiving, wanted};
use crate::proto::{Delivery, RecvTarget, Route};
use crate::reactor::Core;
use crate::transport::Turn;
use crate::{ErrorKind, Group, Message, Payload, Peer, Result, SendFuture, Source, TagFilter};

/// How many unfinished sends a sink or a byte stream holds before it waits for the oldest.
const MOST_IN_FLIGHT: usize = 32;

/// One receive after another. Each starts when it is first polled for, so that nothing is taken ahead unasked.
#[derive(Debug)]
pub(super) struct Receives {
    current: Option<Receiving>,
    pub handle: Arc<Handle>,
    from: Route,
    filter: TagFilter,
    pub ended: bool,
}

impl Receives {
    pub fn new(handle: Arc<Handle>, from: Route, filter: TagFilter) -> Receives {
        Receives { current: None, handle, from, filter, ended: false }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery>> {
        let start = || Receiving::allocating(&self.handle, self.from, self.filter);
        let result = ready!(self.current.get_or_insert_with(start).poll(cx));
        self.withdraw();
        Poll::Ready(result)
    }

    /// After a receive has ended: whether the next message is there already, as far as that takes no system call to find
    /// out. If it may be, its receive starts now. `also` runs under the same lock, unless the worker has stopped.
    pub fn look_ahead(&mut self, also: impl FnOnce(&mut Core)) -> bool {
        let started = self.handle.reactor.enter(|core| {
            also(core);
            let Core { engine, links, .. } = core;
            let ring = engine.conn_on(self.from).filter(|&conn| links.has_record(conn));
            (ring.is_some() || engine.unexpected_count(self.from) > 0).then_some(())?;
            let id = engine.recv(self.from, wanted(self.filter), RecvTarget::Fresh).ok()?;
            ring.filter(|_| !engine.is_received(id)).into_iter().for_each(|conn| links.read(engine, conn, Turn::Short));
            Some((id, engine.is_received(id)))
        });
        let Ok(Some((id, is_there))) = started else { return false };
        self.current = Some(Receiving::new(&self.handle, Ok(id)));
        is_there
    }

    /// As a stream, which ends at an orderly close, or after an error that would only repeat.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Delivery>>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let result = ready!(self.poll(cx));
        let Err(error) = &result else { return Poll::Ready(Some(result)) };
        self.ended = !(error.kind() == ErrorKind::PeerLost && self.from.member.is_none());
        Poll::Ready((error.kind() != ErrorKind::Closed).then_some(result))
    }

    pub fn withdraw(&mut self) {
        self.current = None;
    }
}

/// Sends that have started, oldest first.
#[derive(Debug, Default)]
pub(super) struct InFlight(VecDeque<SendFuture>);

impl InFlight {
    /// Fails at once for a send that could not even start.
    pub fn push(&mut self, send: SendFuture) -> Result<()> {
        if let Some(error) = send.refusal() {
            return Err(error.clone());
        }
        self.0.push_back(send);
        Ok(())
    }

    pub fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_until(cx, MOST_IN_FLIGHT - 1)
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_until(cx, 0)
    }

    fn poll_until(&mut self, cx: &mut Context<'_>, left: usize) -> Poll<Result<()>> {
        while self.0.len() > left {
            let result = ready!(self.0[0].poll_unpin(cx));
            self.0.pop_front();
            result?;
        }
        Poll::Ready(Ok(()))
    }
}

/// The messages that match a filter, from [`Peer::messages`], [`Group::messages`] or
/// [`Worker::messages`](crate::Worker::messages).
///
/// It ends when a receive would fail with [`Closed`](ErrorKind::Closed), and after any other error but the reports of
/// deaths that [`Source::Any`] makes.
///
/// # Cancel safety
/// Dropping a `next()` or the stream loses no message. A receive starts at a poll, and stays with the stream until it
/// is answered.
#[derive(Debug)]
#[must_use = "a stream receives nothing until it is polled"]
#[pin_project]
pub struct MessageStream {
    receives: Receives,
    _interest: Option<Interest>,
}

impl MessageStream {
    pub(super) fn new(
        handle: Arc<Handle>,
        from: Route,
        filter: TagFilter,
        interest: Option<Interest>,
    ) -> MessageStream {
        MessageStream { receives: Receives::new(handle, from, filter), _interest: interest }
    }
}

impl Stream for MessageStream {
    type Item = Result<Message>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Message>>> {
        self.project().receives.poll_next(cx).map_ok(|delivery| delivery.into_message())
    }
}

impl FusedStream for MessageStream {
    fn is_terminated(&self) -> bool {
        self.receives.ended
    }
}

/// Sends each item with one tag, from [`Peer::sink`] or [`Group::sink`].
///
/// Up to 32 sends are under way at once. Flushing awaits them all. Closing only flushes: the peer or group stays open.
///
/// # Cancel safety
/// An item that the sink has taken is sent, even if the sink is dropped.
#[derive(Debug)]
#[must_use = "a sink sends nothing until it is fed"]
#[pin_project]
pub struct MessageSink<P = Payload> {
    in_flight: InFlight,
    handle: Arc<Handle>,
    to: Route,
    tag: u64,
    item: std::marker::PhantomData<fn(P)>,
}

impl<P> MessageSink<P> {
    fn new(handle: &Arc<Handle>, to: Route, tag: u64) -> MessageSink<P> {
        MessageSink { in_flight: InFlight::default(), handle: handle.clone(), to, tag, item: std::marker::PhantomData }
    }
}

impl<P: Into<Payload>> futures::Sink<P> for MessageSink<P> {
    type Error = crate::Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.project().in_flight.poll_room(cx)
    }

    fn start_send(self: Pin<&mut Self>, item: P) -> Result<()> {
        let sink = self.project();
        sink.in_flight.push(SendFuture::start(sink.handle, *sink.to, [*sink.tag, 0], item.into(), false))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.project().in_flight.poll_flush(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }
}

impl Peer {
    /// [`recv`](Peer::recv) over and over, until either end closes.
    pub fn messages(&self, tag: impl Into<TagFilter>) -> MessageStream {
        MessageStream::new(self.handle.clone(), self.route(), tag.into(), None)
    }

    /// [`send`](Peer::send) with `tag`, as a sink.
    pub fn sink<P: Into<Payload>>(&self, tag: u64) -> MessageSink<P> {
        MessageSink::new(&self.handle, self.route(), tag)
    }
}

impl Group {
    /// [`recv`](Group::recv) over and over, until this rank, or each that it asks, has closed.
    pub fn messages(&self, from: impl Into<Source>, tag: impl Into<TagFilter>) -> MessageStream {
        MessageStream::new(self.handle.clone(), self.route(from.into()), tag.into(), None)
    }

    /// [`send`](Group::send) to rank `to` with `tag`, as a sink.
    pub fn sink<P: Into<Payload>>(&self, to: usize, tag: u64) -> MessageSink<P> {
        MessageSink::new(&self.handle, self.route(to.into()), tag)
    }
}
