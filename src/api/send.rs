//! The future of a send.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::handle::Handle;
use crate::proto::{Body, Engine, Outbound, Route, Ticket};
use crate::reactor::{Core, Poisoned, Wait, poll_charge};
use crate::{Payload, Result};

/// A send that has started. It resolves once the message is with the kernel, the ring or the adapter.
///
/// # Cancel safety
/// Dropping it does not stop the send, which runs to its end. [`SendFuture::cancel`] tries to.
#[derive(Debug)]
#[must_use = "the send has started, but only awaiting it tells whether it succeeded"]
pub struct SendFuture(State);

#[derive(Debug)]
enum State {
    /// It succeeded within the call.
    Sent,
    /// It has succeeded once the worker has flushed more often than this.
    Written(Arc<Handle>, u64),
    Started(Arc<Handle>, Ticket),
    Resolved,
}

thread_local! {
    /// Whether this thread has awaited a short send since it last started one. The next is then taken to be awaited
    /// before another follows, and is flushed at once, which saves its poll the lock.
    static AWAITED: Cell<bool> = const { Cell::new(false) };
}

impl SendFuture {
    #[inline(always)]
    pub(crate) fn start(
        handle: &Arc<Handle>,
        to: Route,
        [tag, aux]: [u64; 2],
        payload: Payload,
        sync: bool,
    ) -> SendFuture {
        let is_plain = payload.plain().is_some();
        let mut message = Outbound { tag, aux, sync, body: Body::Owned(payload) };
        let Ok(mut core) = handle.reactor.lock() else {
            return SendFuture(State::Started(handle.clone(), Ticket::Failed(Poisoned.into())));
        };
        let alone = AWAITED.replace(false);
        let state = match core.send(to, &mut message) {
            Ticket::Written { conn, .. } if is_plain && core.links.transport(conn) == Some(crate::Transport::Shm) => {
                let is_sent = alone && core.links.flush_if_cheap(conn) && core.needs_no_poll();
                if is_sent { State::Sent } else { State::Written(handle.clone(), core.links.flushes()) }
            }
            ticket => State::Started(handle.clone(), ticket),
        };
        handle.reactor.leave(core);
        SendFuture(state)
    }

    /// Passes the ticket, if there is one, to `end`.
    #[cold]
    fn give_up<T>(&mut self, end: impl FnOnce(&mut Engine, Ticket) -> T) -> Option<T> {
        let State::Started(handle, ticket) = std::mem::replace(&mut self.0, State::Resolved) else { return None };
        handle.reactor.enter(|core| end(&mut core.engine, ticket)).ok()
    }

    #[inline(never)]
    fn poll_ticket(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let State::Started(handle, ticket) = &mut self.0 else { panic!("a send was polled after it resolved") };
        let result = ready!(handle.reactor.wait(cx, ticket, |ticket, core| core.engine.collect_send(ticket)));
        self.0 = State::Resolved;
        Poll::Ready(result?)
    }

    /// Why the send could not even start, unless awaiting it has told that.
    pub(super) fn refusal(&self) -> Option<&crate::Error> {
        if let State::Started(_, Ticket::Failed(error)) = &self.0 { Some(error) } else { None }
    }

    /// Withdraws the send if nothing of it has left, not even its envelope, and says whether the message will never
    /// arrive. If not, the send runs to its end.
    pub fn cancel(mut self) -> bool {
        self.give_up(Engine::cancel_send).unwrap_or(false)
    }
}

impl Wait<Core> for Ticket {
    #[inline]
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.engine.is_sent(&core.links, self)
    }

    fn is_parked_with(&self, core: &Core, waker: &Waker) -> bool {
        core.engine.is_send_parked_with(self, waker)
    }

    fn park(&mut self, core: &mut Core, waker: Waker) {
        core.engine.park_send(self, waker);
    }
}

impl Future for SendFuture {
    type Output = Result<()>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match &self.0 {
            State::Sent => ready!(poll_charge(cx)),
            // Of sends that were called together, only the first needs the lock.
            State::Written(handle, flushes) if handle.reactor.flushes() > *flushes => ready!(poll_charge(cx)),
            State::Written(handle, _) => ready!(flush(handle, cx))?,
            _ => return self.poll_ticket(cx),
        }
        AWAITED.set(true);
        self.0 = State::Resolved;
        Poll::Ready(Ok(()))
    }
}

/// Every poll begins with a flush, so there is nothing more to wait for.
struct Flush;

impl Wait<Core> for Flush {
    #[inline]
    fn is_ready(&mut self, _: &mut Core) -> bool {
        true
    }

    fn is_parked_with(&self, _: &Core, _: &Waker) -> bool {
        false
    }

    fn park(&mut self, _: &mut Core, _: Waker) {
        unreachable!("it is always ready")
    }
}

fn flush(handle: &Handle, cx: &mut Context<'_>) -> Poll<Result<(), Poisoned>> {
    handle.reactor.wait(cx, &mut Flush, |_, _| ())
}

impl Drop for SendFuture {
    #[inline]
    fn drop(&mut self) {
        if let State::Started(..) = self.0 {
            self.give_up(Engine::abandon_send);
        }
    }
}
