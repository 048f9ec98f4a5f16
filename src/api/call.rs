//! Calls: a request, and the one reply that answers it.
//!
//! A call is a posted receive for its reply, then a send. A reply that finds no receive is thrown away, so a dropped
//! call leaves nothing behind.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::stream::FusedStream;
use futures::{FutureExt, Stream};

use super::handle::Handle;
use super::recv::Receiving;
use super::stream::Receives;
use crate::memory::Storage;
use crate::proto::{ConnId, Endpoint, Route, Sink, context};
use crate::{Error, ErrorKind, Message, Payload, Peer, Result, SendFuture, TagFilter};

/// What a reply's `aux` word says.
const ANSWERED: u64 = 0;
const DROPPED: u64 = 1;
const TOO_LARGE: u64 = 2;

impl Peer {
    /// Sends a request, and gives the reply. Calls run side by side, and never match plain receives.
    ///
    /// # Errors
    /// Besides those of a send or receive: [`Unavailable`](ErrorKind::Unavailable) if the other end dropped the
    /// request, and [`TooLarge`](ErrorKind::TooLarge) if its reply exceeded the size limit.
    ///
    /// # Cancel safety
    /// A dropped call is withdrawn if nothing of it has left. Otherwise it is served, and its reply is thrown away.
    pub fn call(&self, method: u64, payload: impl Into<Payload>) -> CallFuture {
        let route = |context| Route::Peer { conn: self.conn, context };
        let payload = payload.into();
        let number = self.handle.reactor.lock_even_if_poisoned().engine.number_call(self.conn);
        let reply = Receiving::start(&self.handle, route(context::REPLY), number.into(), Sink::Fresh);
        let request = SendFuture::start(&self.handle, route(context::REQUEST), [method, number], payload, false);
        CallFuture { request: Some(request), reply, method }
    }

    /// The other end's calls whose method matches, until either end closes. A call waits until some stream takes it.
    pub fn requests(&self, method: impl Into<TagFilter>) -> RequestStream {
        RequestStream::new(self.handle.clone(), self.conn, method.into())
    }
}

/// A call that has started. It resolves to the reply, aligned as for [`Peer::recv`].
///
/// # Cancel safety
/// Dropping it gives up the reply. The request may be served all the same.
#[derive(Debug)]
#[must_use = "dropping a call gives up its reply"]
pub struct CallFuture {
    /// `None` once it has been sent.
    request: Option<SendFuture>,
    reply: Receiving,
    method: u64,
}

impl Future for CallFuture {
    type Output = Result<Bytes>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Bytes>> {
        if let Some(request) = &mut self.request {
            let sent = ready!(request.poll_unpin(cx));
            self.request = None;
            sent?;
        }
        let reply = ready!(self.reply.poll(cx))?;
        let (kind, what) = match reply.aux {
            ANSWERED => return Poll::Ready(Ok(reply.into_message(Storage::into_aligned_bytes).payload)),
            DROPPED => (ErrorKind::Unavailable, "dropped the request without answering it"),
            TOO_LARGE => {
                (ErrorKind::TooLarge, "has a reply that is too large; raise TAGWIRE_MAX_MESSAGE_SIZE at both ends")
            }
            _ => (ErrorKind::Protocol, "sent a reply of an unknown kind"),
        };
        let text = format!("a call of method {} failed: peer {} {what}", self.method, reply.source);
        Poll::Ready(Err(Error::new(kind, text)))
    }
}

impl Drop for CallFuture {
    fn drop(&mut self) {
        self.request.take().map(SendFuture::cancel);
    }
}

/// Incoming calls, from [`Peer::requests`] or [`Worker::requests`](crate::Worker::requests), each peer's in call
/// order. It ends at an orderly close, or after one error.
///
/// # Cancel safety
/// Dropping a `next()` or the stream loses no request.
#[derive(Debug)]
#[must_use = "a stream takes no request until it is polled"]
pub struct RequestStream {
    receives: Receives,
    conn: ConnId,
}

impl RequestStream {
    pub(super) fn new(handle: Arc<Handle>, conn: ConnId, method: TagFilter) -> RequestStream {
        RequestStream { receives: Receives::new(handle, Route::Peer { conn, context: context::REQUEST }, method), conn }
    }

    /// The way back to the peer with this id, unless it has been dropped, which has failed its calls.
    fn caller(&self, id: usize) -> Option<(Arc<Handle>, ConnId)> {
        let handle = &self.receives.handle;
        if self.conn != ConnId::ANY {
            return Some((handle.clone(), self.conn));
        }
        let conn = handle.reactor.lock_even_if_poisoned().engine.share_peer(id)?;
        Some((Handle::new(handle.worker.clone(), Endpoint::Peer(conn)), conn))
    }
}

impl Stream for RequestStream {
    type Item = Result<Request>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Request>>> {
        while let Some(delivery) = ready!(self.receives.poll_next(cx)?) {
            if let Some((handle, conn)) = self.caller(delivery.source) {
                let (number, message) = (delivery.aux, delivery.into_message(Storage::into_aligned_bytes));
                return Poll::Ready(Some(Ok(Request { message, number, handle, conn, answered: false })));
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
    conn: ConnId,
    answered: bool,
}

impl Request {
    /// The method that was called.
    pub fn method(&self) -> u64 {
        self.message.tag
    }

    /// The caller's [`Peer::id`].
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
        let send = self.answer(ANSWERED, payload.into());
        if send.refusal().is_some_and(|error| error.kind() == ErrorKind::TooLarge) {
            drop(self.answer(TOO_LARGE, Payload::default()));
        }
        ReplyFuture(send)
    }

    fn answer(&mut self, outcome: u64, payload: Payload) -> SendFuture {
        self.answered = true;
        let to = Route::Peer { conn: self.conn, context: context::REPLY };
        SendFuture::start(&self.handle, to, [self.number, outcome], payload, false)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.answered {
            drop(self.answer(DROPPED, Payload::default()));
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
