//! A call as its callee has it: the request, its answer, and word that the caller has given up.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::FutureExt;

use super::handle::Handle;
use crate::proto::WaiterId;
use crate::proto::wire::Outcome;
use crate::reactor::{Awaited, Core, Operation};
use crate::services::call::TakenCall;
use crate::{Message, Payload, Peer, Result, SendFuture};

/// The duty to answer a call. A request shares it with the task that serves it, and the last to let go says "dropped".
#[derive(Debug)]
pub(super) struct Duty {
    handle: Arc<Handle>,
    call: TakenCall,
    /// Only spares the lock. The engine sees to it that there is one answer.
    is_answered: AtomicBool,
}

impl Duty {
    pub fn answer(&self, outcome: Outcome, code: u32, payload: Payload) -> SendFuture {
        self.is_answered.store(true, Relaxed);
        SendFuture::start_by(&self.handle, self.call.reply(outcome, code, payload), |core, reply| {
            core.answer(&self.call, reply)
        })
    }

    /// Says "dropped", unless the call has had an answer or nobody waits for one.
    pub fn abandon(&self) -> Option<SendFuture> {
        if self.is_answered.load(Relaxed) {
            return None;
        }
        if !self.is_cancelled() {
            return Some(self.answer(Outcome::Dropped, 0, Payload::default()));
        }
        self.is_answered.store(true, Relaxed);
        let _ = self.handle.reactor.enter(|core| core.engine.claim_answer(self.call.conn, self.call.number));
        None
    }

    /// Whether the caller is known by now to have given up.
    fn is_cancelled(&self) -> bool {
        self.handle.reactor.lock().map_or(true, |mut core| self.is_cancelled_in(&mut core))
    }

    /// The same, under the lock.
    pub fn is_cancelled_in(&self, core: &mut Core) -> bool {
        core.engine.unanswered(self.call.conn).is_cancelled(self.call.number)
    }

    pub fn cancelled(&self) -> Cancelled {
        let TakenCall { conn, number, .. } = self.call;
        let is_watching =
            self.handle.reactor.lock().map_or(true, |mut core| core.engine.unanswered(conn).watch(number));
        let watch = Awaited::new(Watch { call: self.call, waiter: WaiterId::default() });
        Cancelled(is_watching.then(|| (self.handle.clone(), watch)))
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        drop(self.abandon());
    }
}

/// A call to be answered, at any time and from any task. It derefs to its payload's bytes.
///
/// Dropping it unanswered fails its caller with [`Unavailable`](crate::ErrorKind::Unavailable).
#[must_use = "dropping a request fails its caller"]
pub struct Request {
    message: Message,
    pub(super) duty: Arc<Duty>,
}

impl Request {
    pub(super) fn new(handle: Arc<Handle>, call: TakenCall, message: Message) -> Request {
        Request { message, duty: Arc::new(Duty { handle, call, is_answered: AtomicBool::new(false) }) }
    }

    /// The method that was called.
    pub fn method(&self) -> u64 {
        self.message.tag
    }

    /// The caller's [`Peer::id`], or its rank in the group.
    pub fn source(&self) -> usize {
        self.message.source
    }

    /// The caller; `None` in a group.
    pub fn peer(&self) -> Option<Peer> {
        Peer::of(self.duty.handle.clone())
    }

    /// The payload, which can be cloned without a copy.
    pub fn payload(&self) -> &Bytes {
        &self.message.payload
    }

    /// Waits until an answer would be in vain: the caller has dropped the call, or either end has closed or is lost. If
    /// the call is answered before that, it waits for ever.
    ///
    /// A caller that speaks wire version 1 does not tell of a dropped call.
    ///
    /// # Cancel safety
    /// Dropping the future changes nothing. Until then it keeps the peer or group open.
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + Unpin + 'static + use<> {
        self.duty.cancelled()
    }

    /// Answers the call. This succeeds even if the caller has given it up. A reply over the size limit fails both ends
    /// with [`TooLarge`](crate::ErrorKind::TooLarge).
    ///
    /// # Cancel safety
    /// A dropped reply still runs to its end.
    pub fn reply(self, payload: impl Into<Payload>) -> ReplyFuture {
        ReplyFuture(self.duty.answer(Outcome::Answered, 0, payload.into()))
    }

    /// Answers the call with an error. The caller gets [`Failed`](crate::ErrorKind::Failed), with this
    /// [`code`](crate::Error::code) and with `text` in its message. One that speaks wire version 1 sees a dropped request.
    ///
    /// # Cancel safety
    /// As for [`reply`](Request::reply).
    pub fn fail(self, code: u32, text: &str) -> ReplyFuture {
        ReplyFuture(self.duty.answer(Outcome::Failed, code, text.into()))
    }

    /// Tells a peer that nobody has acted on the call. One that speaks wire version 1 sees it dropped.
    pub(super) fn decline(self) {
        let Duty { handle, call, is_answered } = &*self.duty;
        let is_told = handle.reactor.enter(|core| core.engine.decline(call.conn, call.number));
        is_answered.store(is_told == Ok(true), Relaxed);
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

#[derive(Debug)]
struct Watch {
    call: TakenCall,
    /// The one that the engine was last given.
    waiter: WaiterId,
}

impl Operation for Watch {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.engine.unanswered(self.call.conn).is_cancelled(self.call.number)
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        let former = std::mem::replace(&mut self.waiter, waiter);
        core.engine.unanswered(self.call.conn).park(self.call.number, former, waiter);
    }

    fn is_due(&self) -> bool {
        false
    }
}

/// The future of [`Request::cancelled`]; `None` if the call had been answered.
#[derive(Debug)]
pub(super) struct Cancelled(Option<(Arc<Handle>, Awaited<Watch>)>);

impl Future for Cancelled {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Some((handle, watch)) = &mut self.0 else { return Poll::Pending };
        // No answer can leave a poisoned worker either.
        handle.reactor.wait(cx, watch, |watch, core| _ = watch.stop_waiting(core)).map(drop)
    }
}

impl Drop for Cancelled {
    fn drop(&mut self) {
        let Some((handle, watch)) = &mut self.0 else { return };
        let _ = handle.reactor.enter(|core| {
            let Watch { call, waiter } = *watch.stop_waiting(core);
            core.engine.unanswered(call.conn).unwatch(call.number, waiter);
        });
    }
}
