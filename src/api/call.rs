//! Calls: the future of the one reply, and the stream of incoming requests.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::Stream;
use futures::stream::FusedStream;

use super::handle::Handle;
use super::pending::{GiveUp, Pending};
use super::stream::Receives;
use crate::proto::wire::context;
use crate::proto::{ConnId, ContextId, Endpoint, Outgoing, Route, WaiterId};
use crate::reactor::{Core, Operation};
use crate::services::call::{PendingCall, TakenCall};
use crate::{Group, Payload, Peer, Request, Result, TagFilter};

impl Peer {
    /// Sends a request, and gives the reply. Calls run side by side, and never match plain receives.
    ///
    /// # Errors
    /// Besides those of a send or receive: [`Failed`](crate::ErrorKind::Failed) if the other end answered with an error,
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if it dropped the request, and [`TooLarge`](crate::ErrorKind::TooLarge)
    /// if its reply exceeded the size limit. [`Error::may_have_run`](crate::Error::may_have_run) says whether the call is
    /// safe to repeat.
    ///
    /// # Cancel safety
    /// A dropped call's reply is thrown away, and its request counts as [cancelled](Request::cancelled). That still
    /// arrives where the other end has room for it, and is withdrawn otherwise, so that calls which time out do not pile up.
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
        RequestStream { receives, callers: Callers::Ranks { requests, replies } }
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
    pub(super) receives: Receives,
    callers: Callers,
}

#[derive(Debug)]
enum Callers {
    Peer(ConnId),
    AllPeers,
    Ranks { requests: ContextId, replies: ContextId },
}

impl RequestStream {
    /// `None` stands for all peers.
    pub(super) fn of_peers(handle: Arc<Handle>, conn: Option<ConnId>, method: TagFilter) -> RequestStream {
        let receives = Receives::new(handle, Route::peer(conn, context::REQUEST), method);
        RequestStream { receives, callers: conn.map_or(Callers::AllPeers, Callers::Peer) }
    }

    /// The call with this number from `source`, and what keeps the way back open. `None` if it has been declined, or its
    /// peer has been dropped, since it was received.
    fn take(&self, source: usize, number: u64) -> Option<(Arc<Handle>, TakenCall)> {
        let (handle, to_peer) = (&self.receives.handle, |conn| (conn, Route::peer(Some(conn), context::REPLY)));
        let mut core = handle.reactor.lock_even_if_poisoned();
        let (conn, caller) = match self.callers {
            Callers::Peer(conn) => to_peer(conn),
            Callers::AllPeers => to_peer(core.engine.share_peer(source)?),
            Callers::Ranks { requests, replies } => {
                let [from, to] = [requests, replies].map(|context| Route { context, member: Some(source) });
                (core.engine.conn_on(from)?, to)
            }
        };
        let is_taken = core.engine.unanswered(conn).take(number);
        drop(core);
        let handle = match self.callers {
            Callers::AllPeers => Handle::new(handle.worker.clone(), Some(Endpoint::Peer(conn))),
            _ => handle.clone(),
        };
        is_taken.then_some((handle, TakenCall { conn, number, caller }))
    }
}

impl Stream for RequestStream {
    type Item = Result<Request>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Request>>> {
        while let Some(delivery) = ready!(self.receives.poll_next(cx)?) {
            if let Some((handle, call)) = self.take(delivery.source, delivery.aux) {
                return Poll::Ready(Some(Ok(Request::new(handle, call, delivery.into_message()))));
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
