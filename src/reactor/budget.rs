//! Tokio's cooperative budget: each ready operation costs one unit, as tokio's own do. Elsewhere there is no limit.

use std::cell::Cell;
use std::task::{Context, Poll, Waker, ready};

use tokio::task::coop::{self, RestoreOnPending};

thread_local! {
    /// Tells apart the waker of the last poll on this thread, if that poll found no budget.
    static LAST_REFUSED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Charges the task for an operation that is ready without a look at the worker, or has it polled again later.
#[inline]
pub fn poll_charge(cx: &mut Context<'_>) -> Poll<()> {
    ready!(poll_reserve(cx)).made_progress();
    Poll::Ready(())
}

/// Takes one unit, which goes back unless progress is made, or has the task polled again later.
#[inline]
pub fn poll_reserve(cx: &mut Context<'_>) -> Poll<RestoreOnPending> {
    let reserved = coop::poll_proceed(cx);
    match reserved {
        Poll::Ready(_) => LAST_REFUSED.set(None),
        Poll::Pending => note_refusal(cx.waker()),
    }
    reserved
}

/// Refusals in a row with different wakers come from a combinator such as `FuturesUnordered`. It would go on to poll
/// all its futures in vain, unless some wake themselves. A task's own waker must not be woken here: the task would
/// then run again ahead of the runtime's timers.
#[cold]
fn note_refusal(waker: &Waker) {
    let identity = waker.data().addr();
    if LAST_REFUSED.replace(Some(identity)).is_some_and(|last| last != identity) {
        waker.wake_by_ref();
    }
}

/// Spends the rest of the task's budget, so that all its futures yield; `false` if it is not on a budget.
#[cold]
pub fn exhaust() -> bool {
    let mut cx = Context::from_waker(Waker::noop());
    (0..=u8::MAX).any(|_| {
        let spent = !coop::has_budget_remaining();
        if !spent && let Poll::Ready(charge) = coop::poll_proceed(&mut cx) {
            charge.made_progress();
        }
        spent
    })
}

/// Has the task polled again after others have had the thread.
pub fn reschedule(cx: &mut Context<'_>) {
    // Tokio looks at its timers and sockets before it runs a task that has spent its budget.
    if !(exhaust() && coop::poll_proceed(cx).is_pending()) {
        cx.waker().wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[tokio::test]
    async fn a_task_without_budget_is_refused_but_not_woken_at_once() {
        let wakes = Arc::new(Wakes::default());
        let waker = Waker::from(wakes.clone());
        let granted = (0..1000).filter(|_| poll_charge(&mut Context::from_waker(&waker)).is_ready()).count();
        assert!((1..1000).contains(&granted));
        assert_eq!(wakes.0.load(Relaxed), 0);
        tokio::task::yield_now().await;
        assert!(wakes.0.load(Relaxed) > 0);
    }

    #[tokio::test]
    async fn joining_many_operations_polls_each_about_once() {
        let polls = Cell::new(0);
        let operation = |_| {
            poll_fn(|cx| {
                polls.set(polls.get() + 1);
                poll_charge(cx)
            })
        };
        futures::future::join_all((0..10_000).map(operation)).await;
        assert!(polls.get() < 11_000, "{} polls", polls.get());
    }

    #[test]
    fn there_is_no_limit_outside_tokio() {
        assert!(!exhaust());
        assert!(poll_charge(&mut Context::from_waker(Waker::noop())).is_ready());
    }
}
