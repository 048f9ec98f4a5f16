//! The future of a send.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::handle::Handle;
use crate::proto::{Body, Outbound, Route, Ticket};
use crate::reactor::{Core, Wait};
use crate::{Payload, Result};

/// A send that has started. It resolves once the message is with the kernel, the ring or the adapter.
///
/// # Cancel safety
/// Dropping it does not stop the send, which runs to its end. [`SendFuture::cancel`] tries to.
#[derive(Debug)]
#[must_use = "the send has started, but only awaiting it tells whether it succeeded"]
pub struct SendFuture {
    handle: Arc<Handle>,
    /// `None` once it has resolved.
    ticket: Option<Ticket>,
    /// It has succeeded once the worker has flushed more often than this.
    flushes: u64,
}

impl SendFuture {
    #[inline]
    pub(crate) fn start(
        handle: &Arc<Handle>,
        to: Route,
        [tag, aux]: [u64; 2],
        payload: Payload,
        sync: bool,
    ) -> SendFuture {
        let mut message = Outbound { tag, aux, sync, body: Body::Owned(payload) };
        let mut core = handle.reactor.lock();
        let ticket = core.send(to, &mut message);
        let flushes = match ticket {
            Ticket::Written { conn, .. } if core.links.never_holds_back(conn) => core.links.flushes,
            _ => u64::MAX,
        };
        handle.reactor.leave(core, false);
        SendFuture { handle: handle.clone(), ticket: Some(ticket), flushes }
    }

    /// Why the send could not even start, unless awaiting it has told that.
    pub(super) fn refusal(&self) -> Option<&crate::Error> {
        if let Some(Ticket::Failed(error)) = &self.ticket { Some(error) } else { None }
    }

    /// Withdraws the send if nothing of it has left, not even its envelope, and says whether the message will never
    /// arrive. If not, the send runs to its end.
    pub fn cancel(mut self) -> bool {
        self.ticket.take().is_some_and(|ticket| self.handle.reactor.enter(|core| core.engine.cancel_send(ticket)))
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
        let SendFuture { handle, ticket, flushes } = &mut *self;
        let waiting = ticket.as_mut().expect("a send was polled after it resolved");
        // Of sends that were called together, only the first needs the lock.
        let result = match handle.reactor.flushes() > *flushes {
            true => Ok(()),
            false => {
                std::task::ready!(handle.reactor.wait(cx, waiting, |ticket, core| core.engine.collect_send(ticket)))
            }
        };
        *ticket = None;
        Poll::Ready(result)
    }
}

impl Drop for SendFuture {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.handle.reactor.enter(|core| core.engine.abandon_send(ticket));
        }
    }
}
