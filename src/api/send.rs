//! The future of a send.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::handle::Handle;
use crate::proto::{Body, Outbound, Route, Ticket};
use crate::reactor::{Core, Locked, Wait};
use crate::{Payload, Result};

/// A send that has started. It resolves once the message is with the kernel, the ring or the adapter.
///
/// # Cancel safety
/// Dropping it does not stop the send, which runs to its end. [`SendFuture::cancel`] tries to.
#[derive(Debug)]
#[must_use = "the send has started, but only awaiting it tells whether it succeeded"]
pub struct SendFuture {
    handle: Arc<Handle>,
    state: State,
}

#[derive(Debug)]
enum State {
    /// It has succeeded once the worker has flushed more often than this.
    Written {
        flushes: u64,
    },
    Started(Ticket),
    Resolved,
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
        let mut core = handle.reactor.lock();
        let Core { engine, links, .. } = &mut *core;
        if !sync
            && let Some(body) = payload.plain()
            && let Some(ticket) = engine.express_send(links, to, tag, aux, body)
        {
            // It owns nothing, and the count of flushes says all that it would.
            std::mem::forget(ticket);
            let flushes = links.flushes;
            handle.reactor.leave(core, false);
            return SendFuture { handle: handle.clone(), state: State::Written { flushes } };
        }
        SendFuture::start_any(handle, core, to, Outbound { tag, aux, sync, body: Body::Owned(payload) })
    }

    #[inline(never)]
    fn start_any(handle: &Arc<Handle>, mut core: Locked<'_>, to: Route, mut message: Outbound) -> SendFuture {
        let ticket = core.send(to, &mut message);
        handle.reactor.leave(core, false);
        SendFuture { handle: handle.clone(), state: State::Started(ticket) }
    }

    fn take_ticket(&mut self) -> Option<Ticket> {
        if let State::Started(ticket) = std::mem::replace(&mut self.state, State::Resolved) {
            Some(ticket)
        } else {
            None
        }
    }

    #[inline(never)]
    fn poll_ticket(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let State::Started(ticket) = &mut self.state else { panic!("a send was polled after it resolved") };
        let result = ready!(self.handle.reactor.wait(cx, ticket, |ticket, core| core.engine.collect_send(ticket)));
        self.state = State::Resolved;
        Poll::Ready(result)
    }

    #[cold]
    fn abandon(&mut self) {
        if let Some(ticket) = self.take_ticket() {
            self.handle.reactor.enter(|core| core.engine.abandon_send(ticket));
        }
    }

    /// Why the send could not even start, unless awaiting it has told that.
    pub(super) fn refusal(&self) -> Option<&crate::Error> {
        if let State::Started(Ticket::Failed(error)) = &self.state { Some(error) } else { None }
    }

    /// Withdraws the send if nothing of it has left, not even its envelope, and says whether the message will never
    /// arrive. If not, the send runs to its end.
    pub fn cancel(mut self) -> bool {
        self.take_ticket().is_some_and(|ticket| self.handle.reactor.enter(|core| core.engine.cancel_send(ticket)))
    }
}

impl Wait for Ticket {
    #[inline]
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.engine.is_sent(&core.links, self)
    }

    fn park(&mut self, core: &mut Core, waker: &Waker) {
        core.engine.park_send(self, waker);
    }
}

impl Future for SendFuture {
    type Output = Result<()>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let State::Written { flushes } = self.state else { return self.poll_ticket(cx) };
        // Of sends that were called together, only the first needs the lock.
        if self.handle.reactor.flushes() <= flushes {
            ready!(flush(&self.handle, cx));
        }
        self.state = State::Resolved;
        Poll::Ready(Ok(()))
    }
}

/// Every poll begins with a flush, so there is nothing more to wait for.
struct Flush;

impl Wait for Flush {
    #[inline]
    fn is_ready(&mut self, _: &mut Core) -> bool {
        true
    }

    fn park(&mut self, _: &mut Core, _: &Waker) {
        unreachable!("it is always ready")
    }
}

fn flush(handle: &Handle, cx: &mut Context<'_>) -> Poll<()> {
    handle.reactor.wait(cx, &mut Flush, |_, _| ())
}

impl Drop for SendFuture {
    #[inline]
    fn drop(&mut self) {
        if let State::Started(_) = self.state {
            self.abandon();
        }
    }
}
