//! Waiting. A thread that waits for tagwire also wakes for a *signal*: word from another thread that a request was
//! cancelled or completed, or that a program's operator is to be run.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::task::{Context, Poll, Waker};
use std::thread;

use tagwire::internals::{self, AnyOf, Watch};

use crate::error::Result;
use crate::{job, lock};

static SIGNALS: AtomicU64 = AtomicU64::new(0);
/// One for each thread that may be asleep.
static SLEEPERS: Mutex<Vec<Waker>> = Mutex::new(Vec::new());
/// What tagwire's own threads have left for the program's.
static TASKS: Mutex<Vec<Box<dyn FnOnce() + Send>>> = Mutex::new(Vec::new());
static HAS_TASKS: AtomicBool = AtomicBool::new(false);

/// Has every waiting thread poll again.
pub fn signal() {
    SIGNALS.fetch_add(1, SeqCst);
    std::mem::take(&mut *lock(&SLEEPERS)).into_iter().for_each(Waker::wake);
}

/// How many signals there have been.
pub fn signals() -> u64 {
    SIGNALS.load(SeqCst)
}

/// Runs `task` on one of the program's threads. One of tagwire's waits until such a thread tests or waits for
/// something.
pub fn on_program_thread<T: Send + 'static>(task: impl FnOnce() -> T + Send + 'static) -> T {
    if !thread::current().name().is_some_and(|name| name.starts_with("tagwire-")) {
        return task();
    }
    let (report, result) = mpsc::channel();
    lock(&TASKS).push(Box::new(move || _ = report.send(task())));
    HAS_TASKS.store(true, SeqCst);
    signal();
    result.recv().expect("the task has not panicked")
}

#[inline]
fn run_tasks() {
    if HAS_TASKS.load(SeqCst) && HAS_TASKS.swap(false, SeqCst) {
        let tasks = std::mem::take(&mut *lock(&TASKS));
        tasks.into_iter().for_each(|task| task());
    }
}

/// Polls until the result is there: whenever tagwire asks for that, and after each signal.
#[inline(always)]
pub fn wait<T>(mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
    tagwire::block_on(poll_fn(
        #[inline(always)]
        |cx| {
            let seen = signals();
            run_tasks();
            let polled = poll(cx);
            if polled.is_pending() {
                wake_on_signal(seen, cx.waker());
            }
            polled
        },
    ))
}

#[cold]
fn wake_on_signal(seen: u64, waker: &Waker) {
    let mut sleepers = lock(&SLEEPERS);
    if signals() != seen {
        waker.wake_by_ref();
    } else if !sleepers.iter().any(|sleeper| sleeper.will_wake(waker)) {
        sleepers.push(waker.clone());
    }
}

pub fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    wait(|cx| future.as_mut().poll(cx))
}

/// Waits until one of the operations has ended, or there have been more signals than `seen`.
pub fn wait_for_any(watches: Vec<Watch<'_>>, seen: u64) -> Result<()> {
    let mut any = pin!(AnyOf::new(job::get()?.world.group()?, watches));
    wait(|cx| if signals() == seen { any.as_mut().poll(cx) } else { Poll::Ready(()) });
    Ok(())
}

/// Takes in what has arrived.
pub fn poll_links() -> Result<()> {
    job::get()?.world.group().map(internals::poll_links)
}

/// Runs `look`, and if that finds nothing, takes in what has arrived and runs it again. It never waits.
pub fn test<T>(mut look: impl FnMut() -> Option<T>) -> Result<Option<T>> {
    let job = job::get()?;
    run_tasks();
    if let Some(found) = look() {
        return Ok(Some(found));
    }
    poll_links()?;
    let found = look();
    if found.is_none() && job.is_crowded {
        // The program is likely to test again at once, while the rank that it waits for has no core.
        thread::yield_now();
    }
    Ok(found)
}
