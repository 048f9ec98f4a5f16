//! A future's poll: the task that waits drives the reactor.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::{Context, Poll, Waker};

use tokio::task::coop;

use super::attention::Attendant;
use super::{Core, Locked, Reactor};
use crate::proto::ConnId;

/// A future that may not spin still looks at the hot links, if they are no more than this.
const GLANCE_LINKS: usize = 4;

/// An operation that a future waits for.
pub trait Wait {
    /// Whether the result is there. This runs after every pass.
    fn is_ready(&mut self, core: &mut Core) -> bool;

    /// Has `waker` woken when it is.
    fn park(&mut self, core: &mut Core, waker: &Waker);

    /// The connection that the result will come from, if known.
    fn expects(&self, _core: &Core) -> Option<ConnId> {
        None
    }
}

enum Spun {
    Ready,
    /// There is nothing to be gained by going on.
    Enough,
    /// Other tasks must have the thread for a moment.
    SliceOver,
}

impl Reactor {
    /// Polls `operation`, spinning for a while if need be. Once it is ready, `collect` takes its result.
    #[inline]
    pub fn wait<W: Wait, T>(
        self: &Arc<Self>,
        cx: &mut Context<'_>,
        operation: &mut W,
        collect: impl FnOnce(&mut W, &mut Core) -> T,
    ) -> Poll<T> {
        let mut core = std::task::ready!(self.wait_for(cx, operation));
        let result = collect(operation, &mut core);
        self.leave_ready(core);
        Poll::Ready(result)
    }

    /// As [`Reactor::wait`], but the caller takes the result itself, and then calls [`Reactor::leave_ready`].
    #[inline(always)]
    pub fn wait_for(self: &Arc<Self>, cx: &mut Context<'_>, operation: &mut impl Wait) -> Poll<Locked<'_>> {
        if !coop::has_budget_remaining() && coop::poll_proceed(cx).is_pending() {
            return Poll::Pending;
        }
        let mut core = self.lock();
        if core.has_output() {
            core.push();
            // Pairs with the acquire in `flushes`.
            self.flushes.store(core.links.flushes, Release);
        }
        let spun = if core.pace.must_yield {
            Spun::SliceOver
        } else if operation.is_ready(&mut core) {
            Spun::Ready
        } else {
            self.spin(&mut core, operation, cx.waker())
        };
        if let Spun::Ready = spun {
            return Poll::Ready(core);
        }
        self.leave_pending(core, cx, operation, spun);
        Poll::Pending
    }

    #[inline(always)]
    pub fn leave_ready(self: &Arc<Self>, mut core: Locked<'_>) {
        if core.step(4) {
            self.keep_time(&mut core, false);
            core.pace.must_yield = core.slice_is_over() && !spend_budget();
        }
        self.leave(core, false);
    }

    #[inline(never)]
    fn leave_pending(
        self: &Arc<Self>,
        mut core: Locked<'_>,
        cx: &mut Context<'_>,
        operation: &mut impl Wait,
        why: Spun,
    ) {
        match why {
            Spun::Ready | Spun::Enough => {
                operation.park(&mut core, cx.waker());
                core.pace.end_slice();
                self.leave(core, true);
            }
            Spun::SliceOver => {
                core.pace.must_yield = false;
                self.leave(core, false);
                // Tokio looks at its timers and sockets before it runs a task that has spent its budget.
                if !(spend_budget() && coop::poll_proceed(cx).is_pending()) {
                    cx.waker().wake_by_ref();
                }
            }
        }
        self.make_way();
    }

    #[inline(never)]
    fn spin(&self, core: &mut Core, operation: &mut impl Wait, waker: &Waker) -> Spun {
        if core.attention.attendant != Attendant::Task {
            self.attend(core, Attendant::Caller);
        }
        if let Some(conn) = operation.expects(core) {
            core.links.warm(conn);
        }
        if !core.pace.waits_alone(waker) || core.engine.outbox.woken > 0 || !core.future_may_spin() {
            return self.glance(core, operation);
        }
        loop {
            let moved = core.pass(false);
            if operation.is_ready(core) {
                core.pace.hit();
                return Spun::Ready;
            }
            if core.engine.outbox.woken > 0 || self.contenders.load(Relaxed) > 0 || !core.runner.chores.is_empty() {
                return Spun::Enough;
            }
            if !moved {
                // Without this the processor runs ahead through further passes, and has to undo them.
                std::hint::spin_loop();
            }
            if core.step(1) || (!moved && core.is_crowded()) {
                self.keep_time(core, !moved);
                if operation.is_ready(core) {
                    return Spun::Ready;
                } else if core.slice_is_over() {
                    return Spun::SliceOver;
                } else if !core.future_may_spin() {
                    core.pace.miss();
                    return Spun::Enough;
                }
            }
        }
    }

    /// What a poll does when others are waiting for the thread, or spinning has not paid of late.
    fn glance(&self, core: &mut Core, operation: &mut impl Wait) -> Spun {
        if core.links.hot_count() <= GLANCE_LINKS {
            core.links.poll_hot(&mut core.engine, true);
            core.push();
        }
        if operation.is_ready(core) { Spun::Ready } else { Spun::Enough }
    }
}

/// Spends the rest of the task's tokio budget, so that all its futures yield; `false` if it has none to spend.
#[cold]
fn spend_budget() -> bool {
    let mut cx = Context::from_waker(Waker::noop());
    (0..=u8::MAX).any(|_| {
        let spent = !coop::has_budget_remaining();
        if !spent && let Poll::Ready(charge) = coop::poll_proceed(&mut cx) {
            charge.made_progress();
        }
        spent
    })
}
