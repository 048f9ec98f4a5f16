//! The future of a send.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::handle::Handle;
use crate::proto::{Engine, Outgoing, Route, SendTicket, WaiterId};
use crate::reactor::{Awaited, Core, Operation, Poisoned, poll_charge};
use crate::{Payload, Result};

/// A send that has started. It resolves once the message is with the kernel, the ring or the adapter.
///
/// # Cancel safety
/// Dropping it does not stop the send, which runs to its end. [`SendFuture::cancel`] tries to.
#[derive(Debug)]
#[must_use = "the send has started, but only awaiting it tells whether it succeeded"]
pub struct SendFuture {
    /// Dropped by hand, so that dropping a future that has resolved is one test, and no call.
    state: ManuallyDrop<State>,
}

#[derive(Debug)]
// A tag of its own is quicker to test than one that is folded into the ticket.
#[repr(u8)]
enum State {
    /// It succeeded within the call.
    Sent,
    /// It has succeeded once the worker has flushed more often than this.
    Written(Arc<Handle>, u64),
    Started(Arc<Handle>, Awaited<SendTicket>),
    Resolved,
}

thread_local! {
    /// Whether this thread has awaited a short send since it last started one. The next is then taken to be awaited
    /// before another follows, and is flushed at once, which saves its poll the lock.
    static AWAITED: Cell<bool> = const { Cell::new(false) };
}

/// The first [`State`], without its handle.
#[repr(u8)]
enum Begun {
    Sent,
    Written(u64),
    Started(SendTicket),
}

#[inline(never)]
fn begin(handle: &Handle, mut message: Outgoing, send: impl FnOnce(&mut Core, &mut Outgoing) -> SendTicket) -> Begun {
    let mut core = match handle.reactor.lock() {
        Ok(core) => core,
        Err(poisoned) => return Begun::Started(SendTicket::Failed(poisoned.into())),
    };
    let alone = AWAITED.replace(false);
    match send(&mut core, &mut message) {
        // A ring has no backlog: a flush is all that is left to do.
        SendTicket::Written { conn, .. } if core.links.is_ring(conn) => {
            let is_sent = alone && core.links.flush_if_cheap(conn) && core.needs_no_poll();
            let flushes = core.links.flushes();
            handle.reactor.leave(core);
            if is_sent { Begun::Sent } else { Begun::Written(flushes) }
        }
        ticket => {
            handle.reactor.leave(core);
            Begun::Started(ticket)
        }
    }
}

impl SendFuture {
    #[inline(always)]
    pub(crate) fn start(
        handle: &Arc<Handle>,
        Route { context, member }: Route,
        [tag, aux]: [u64; 2],
        payload: Payload,
        sync: bool,
    ) -> SendFuture {
        let message = Outgoing { sync, ..Outgoing::new(tag, aux, payload) };
        SendFuture::start_by(
            handle,
            message,
            #[inline(always)]
            |core, message| core.send(Route { context, member }, message),
        )
    }

    /// `send` starts the send, under the lock. What it leaves of `message` is dropped after unlocking.
    // The future is put together in the caller's frame. One that a call returned would be copied just after it was
    // written, in pieces of another size, which stalls the processor.
    #[inline(always)]
    pub(super) fn start_by(
        handle: &Arc<Handle>,
        message: Outgoing,
        send: impl FnOnce(&mut Core, &mut Outgoing) -> SendTicket,
    ) -> SendFuture {
        match begin(handle, message, send) {
            Begun::Sent => SendFuture::new(State::Sent),
            Begun::Written(flushes) => SendFuture::new(State::Written(handle.clone(), flushes)),
            Begun::Started(ticket) => SendFuture::of(handle, ticket),
        }
    }

    #[inline(always)]
    fn new(state: State) -> SendFuture {
        SendFuture { state: ManuallyDrop::new(state) }
    }

    #[inline]
    pub(super) fn of(handle: &Arc<Handle>, ticket: SendTicket) -> SendFuture {
        SendFuture::new(State::Started(handle.clone(), Awaited::new(ticket)))
    }

    /// Passes the ticket, if there is one, to `end`.
    #[cold]
    fn give_up<T>(&mut self, end: impl FnOnce(&mut Engine, &SendTicket) -> T) -> Option<T> {
        let State::Started(handle, mut send) = std::mem::replace(&mut *self.state, State::Resolved) else {
            return None;
        };
        let ended = handle.reactor.enter(|core| {
            let ticket = send.stop_waiting(core);
            end(&mut core.engine, ticket)
        });
        ended.ok()
    }

    #[inline(never)]
    fn poll_unsent(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let result = match &mut *self.state {
            State::Written(handle, flushes) => {
                // Of sends that were called together, only the first needs the lock.
                let is_flushed = handle.reactor.flushes() > *flushes;
                if is_flushed {
                    ready!(poll_charge(cx))
                } else {
                    ready!(flush(handle, cx))?
                }
                AWAITED.set(true);
                Ok(())
            }
            State::Started(handle, send) => ready!(handle.reactor.wait(cx, send, |send, core| {
                let ticket = send.stop_waiting(core);
                core.engine.collect_send(ticket)
            }))?,
            State::Sent | State::Resolved => panic!("a future was polled after it resolved"),
        };
        *self.state = State::Resolved;
        Poll::Ready(result)
    }

    /// Whether a poll would resolve it, going by what the worker has taken in so far. It costs no spin and no waker.
    pub(super) fn has_ended(&mut self, core: &mut Core) -> bool {
        match &mut *self.state {
            State::Started(_, send) => send.operation.is_ready(core),
            _ => true,
        }
    }

    /// Why the send could not even start, unless awaiting it has told that.
    pub(super) fn refusal(&self) -> Option<&crate::Error> {
        match &*self.state {
            State::Started(_, Awaited { operation: SendTicket::Failed(error), .. }) => Some(error),
            _ => None,
        }
    }

    /// Withdraws the send if nothing of it has left, not even its envelope, and says whether the message will never
    /// arrive. If not, the send runs to its end.
    pub fn cancel(mut self) -> bool {
        self.give_up(Engine::cancel_send).unwrap_or(false)
    }
}

impl Operation for SendTicket {
    #[inline]
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.engine.is_sent(&core.links, self)
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        core.engine.park_send(self, waiter);
    }
}

impl Future for SendFuture {
    type Output = Result<()>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if !matches!(*self.state, State::Sent) {
            return self.poll_unsent(cx);
        }
        ready!(poll_charge(cx));
        AWAITED.set(true);
        self.state = ManuallyDrop::new(State::Resolved);
        Poll::Ready(Ok(()))
    }
}

/// Every poll begins with a flush, so there is nothing more to wait for.
struct Flush;

impl Operation for Flush {
    #[inline]
    fn is_ready(&mut self, _: &mut Core) -> bool {
        true
    }

    fn park(&mut self, _: &mut Core, _: WaiterId) {
        unreachable!("it is always ready")
    }
}

fn flush(handle: &Handle, cx: &mut Context<'_>) -> Poll<Result<(), Poisoned>> {
    handle.reactor.wait(cx, &mut Awaited::new(Flush), |_, _| ())
}

impl Drop for SendFuture {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(*self.state, State::Resolved) {
            self.give_up(Engine::abandon_send);
        }
    }
}
