//! Calls: a request, and the one reply that answers it.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::stream::FusedStream;
use futures::{FutureExt, Stream};

use super::handle::Handle;
use super::pending::{GiveUp, Pending};
use super::stream::Receives;
use crate::proto::wire::context;
use crate::proto::{ConnId, ContextId, Endpoint, Outgoing, Route, WaiterId};
use crate::reactor::{Core, Operation};
use crate::services::call::{Outcome, PendingCall};
use crate::{ErrorKind, Group, Message, Payload, Peer, Result, SendFuture, TagFilter};

impl Peer {
    /// Sends a request, and gives the reply. Calls run side by side, and never match plain receives.
    ///
    /// # Errors
    /// Besides those of a send or receive: [`Unavailable`](ErrorKind::Unavailable) if the other end dropped the
    /// request, and [`TooLarge`](ErrorKind::TooLarge) if its reply exceeded the size limit.
    ///
    /// # Cancel safety
    /// A dropped call's reply is thrown away. Its request is still served where the other end has room for it, and
    /// withdrawn otherwise, so that calls which time out do not pile up.
    pub fn call(&self, method: u64, payload: impl Into<Payload>) -> CallFuture {
        CallFuture::start(&self.handle, PendingCall::routes_to(self.conn), method, payload.into())
    }

    /// The other end's calls whose method matches, until either end closes. A call waits until some stream takes it.
    pub fn requests(&self, method: impl Into<TagFilter>) -> RequestStream {
        RequestStream::of_peers(self.handle.clone(), Some(self.conn), method.into())
    }
}

impl Group {
    /// As [`Peer::call`], to the rank `to`, which may be this one.
    ///
    /// # Cancel safety
    /// A dropped call's reply is thrown away. Its request may still be served.
    pub fn call(&self, to: usize, method: u64, payload: impl Into<Payload>) -> CallFuture {
        let routes = self.call_contexts.map(|context| Route { context, member: Some(to) });
        CallFuture::start(&self.handle, routes, method, payload.into())
    }

    /// All ranks' calls whose method matches. The stream ends when this rank closes the group, whichever others leave.
    pub fn requests(&self, method: impl Into<TagFilter>) -> RequestStream {
        let [requests, replies] = self.call_contexts;
        let receives = Receives::new(self.handle.clone(), Route { context: requests, member: None }, method.into());
        RequestStream { receives, callers: Callers::Ranks { replies } }
    }
}

/// A call that has started. It resolves to the reply, aligned as for [`Peer::recv`].
///
/// # Cancel safety
/// Dropping it gives up the reply. The request may be served all the same.
#[derive(Debug)]
#[must_use = "dropping a call gives up its reply"]
pub struct CallFuture(Pending<PendingCall>);

impl CallFuture {
    #[inline]
    fn start(handle: &Arc<Handle>, routes: [Route; 2], method: u64, payload: Payload) -> CallFuture {
        let mut request = Outgoing::new(method, 0, payload);
        CallFuture(Pending::start(handle, |core| {
            request.aux = core.number_call();
            PendingCall::start(&mut core.engine, &mut core.links, routes, &mut request)
        }))
    }
}

impl GiveUp for PendingCall {
    fn give_up(&mut self, core: &mut Core) {
        self.cancel(&mut core.engine);
    }
}

impl Operation for PendingCall {
    #[inline]
    fn is_ready(&mut self, core: &mut Core) -> bool {
        self.has_ended(&mut core.engine, &core.links)
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        PendingCall::park(self, &mut core.engine, waiter);
    }

    #[inline]
    fn expects(&self, _: &Core) -> Option<ConnId> {
        Some(self.conn())
    }
}

impl Future for CallFuture {
    type Output = Result<Bytes>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Bytes>> {
        self.0.poll_with(cx, |call, core| call.collect(&mut core.engine)).map_ok(|reply| reply.into_message().payload)
    }
}

/// Incoming calls, from [`Peer::requests`], [`Worker::requests`](crate::Worker::requests) or [`Group::requests`]. Those
/// of one peer, or of one rank and method, come in call order. It ends at an orderly close, or after one error.
///
/// # Cancel safety
/// Dropping a `next()` or the stream loses no request.
#[derive(Debug)]
#[must_use = "a stream takes no request until it is polled"]
pub struct RequestStream {
    receives: Receives,
    callers: Callers,
}

#[derive(Debug)]
enum Callers {
    Peer(ConnId),
    AllPeers,
    Ranks { replies: ContextId },
}

impl RequestStream {
    /// `None` stands for all peers.
    pub(super) fn of_peers(handle: Arc<Handle>, conn: Option<ConnId>, method: TagFilter) -> RequestStream {
        let receives = Receives::new(handle, Route::peer(conn, context::REQUEST), method);
        RequestStream { receives, callers: conn.map_or(Callers::AllPeers, Callers::Peer) }
    }

    /// The way back to `source`, unless that is a peer which has been dropped, which has failed its calls.
    fn way_back(&self, source: usize) -> Option<(Arc<Handle>, Route)> {
        let (handle, to_peer) = (&self.receives.handle, |conn| Route::peer(Some(conn), context::REPLY));
        Some(match self.callers {
            Callers::Peer(conn) => (handle.clone(), to_peer(conn)),
            Callers::Ranks { replies } => (handle.clone(), Route { context: replies, member: Some(source) }),
            Callers::AllPeers => {
                let conn = handle.reactor.lock_even_if_poisoned().engine.share_peer(source)?;
                (Handle::new(handle.worker.clone(), Some(Endpoint::Peer(conn))), to_peer(conn))
            }
        })
    }
}

impl Stream for RequestStream {
    type Item = Result<Request>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Request>>> {
        while let Some(delivery) = ready!(self.receives.poll_next(cx)?) {
            if let Some((handle, caller)) = self.way_back(delivery.source) {
                let (number, message) = (delivery.aux, delivery.into_message());
                return Poll::Ready(Some(Ok(Request { message, number, handle, caller, answered: false })));
            }
        }
        Poll::Ready(None)
    }
}

impl FusedStream for RequestStream {
    fn is_terminated(&self) -> bool {
        self.receives.ended
    }
}

/// A call to be answered, at any time and from any task. It derefs to its payload's bytes.
///
/// Dropping it unanswered fails its caller with [`Unavailable`](ErrorKind::Unavailable).
#[must_use = "dropping a request fails its caller"]
pub struct Request {
    message: Message,
    number: u64,
    handle: Arc<Handle>,
    caller: Route,
    answered: bool,
}

impl Request {
    /// The method that was called.
    pub fn method(&self) -> u64 {
        self.message.tag
    }

    /// The caller's [`Peer::id`], or its rank in the group.
    pub fn source(&self) -> usize {
        self.message.source
    }

    /// The payload, which can be cloned without a copy.
    pub fn payload(&self) -> &Bytes {
        &self.message.payload
    }

    /// Answers the call. This succeeds even if the caller has given it up. A reply over the size limit fails both ends
    /// with [`TooLarge`](ErrorKind::TooLarge).
    ///
    /// # Cancel safety
    /// A dropped reply still runs to its end.
    pub fn reply(mut self, payload: impl Into<Payload>) -> ReplyFuture {
        let send = self.answer(Outcome::Answered, payload.into());
        if send.refusal().is_some_and(|error| error.kind() == ErrorKind::TooLarge) {
            drop(self.answer(Outcome::TooLarge, Payload::default()));
        }
        ReplyFuture(send)
    }

    fn answer(&mut self, outcome: Outcome, payload: Payload) -> SendFuture {
        self.answered = true;
        SendFuture::start(&self.handle, self.caller, [self.number, outcome as u64], payload, false)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.answered {
            drop(self.answer(Outcome::Dropped, Payload::default()));
        }
    }
}

impl Deref for Request {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.payload()
    }
}

impl AsRef<[u8]> for Request {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Request");
        fields.field("method", &self.method()).field("source", &self.source()).field("len", &self.len()).finish()
    }
}

/// A reply that has started. Unlike a plain send it cannot be withdrawn, since its caller would wait for ever.
///
/// # Cancel safety
/// Dropping it does not stop it.
#[derive(Debug)]
#[must_use = "the reply has started, but only awaiting it tells whether it succeeded"]
pub struct ReplyFuture(SendFuture);

impl Future for ReplyFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll_unpin(cx)
    }
}
