//! Waits for a future on the caller's own thread, which drives the workers that the future waits on.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use super::drive::{Adopted, Turns};

type Workers = Vec<Arc<dyn Adopted>>;

thread_local! {
    static WAITING: Cell<Waiting> = const { Cell::new(Waiting::No) };
    /// The workers that this thread is to drive.
    static ADOPTED: RefCell<Workers> = const { RefCell::new(Vec::new()) };
    /// Kept between calls. A worker lets a future spin only if it has the same waker as the last that waited.
    static ALARM: Alarm = Alarm::new();
}

/// How far this thread is within [`block_on`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Waiting {
    No,
    /// It polls the future, and has adopted nothing.
    Polling,
    HasAdopted,
    /// It gives a worker a turn. That runs destructors, whose futures nobody here would drive.
    Driving,
}

struct Alarm {
    signal: Arc<Signal>,
    waker: Waker,
}

impl Alarm {
    fn new() -> Alarm {
        let signal = Arc::new(Signal { thread: thread::current(), is_woken: AtomicBool::new(false) });
        Alarm { waker: signal.clone().into(), signal }
    }
}

struct Signal {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Release);
        self.thread.unpark();
    }
}

/// Runs `future` to its end on this thread, for code that has no runtime. The thread spins and sleeps as a task would.
///
/// ```
/// use tagwire::{Op, block_on};
///
/// let world = block_on(tagwire::init())?;
/// let total = block_on(world.all_reduce(vec![1], Op::Sum))?;
/// assert_eq!(total, [world.size()]);
/// block_on(world.close())?;
/// # Ok::<(), tagwire::Error>(())
/// ```
///
/// It brings no timers or sockets of its own. It may be called within a runtime, whose other tasks then cannot have this
/// thread.
#[inline(always)]
pub fn block_on<F: Future>(future: F) -> F::Output {
    let blocked = Blocked { outer: WAITING.replace(Waiting::Polling) };
    // A call within another must not take that one's wake-ups.
    let kept = (blocked.outer == Waiting::No).then(|| ALARM.try_with(std::ptr::from_ref).ok()).flatten();
    let own;
    let alarm = match kept {
        // SAFETY: a thread's values are destroyed one at a time, so this one outlives any call that has found it alive.
        Some(kept) => unsafe { &*kept },
        None => {
            own = Alarm::new();
            &own
        }
    };
    // A task whose budget is spent is woken only once it has given its thread back.
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&alarm.waker)) {
            return output;
        }
        drive_until(&alarm.signal);
    }
}

#[inline(never)]
fn drive_until(signal: &Signal) {
    WAITING.set(Waiting::Driving);
    let mut workers = take_adopted();
    while !(signal.is_woken.load(Relaxed) && signal.is_woken.swap(false, Acquire)) {
        if workers.is_empty() {
            thread::park();
        }
        workers.retain(|worker| worker.take_turn() == Turns::GoOn);
    }
    let _ = ADOPTED.try_with(|adopted| adopted.replace(workers));
    WAITING.set(Waiting::HasAdopted);
}

fn take_adopted() -> Workers {
    ADOPTED.try_with(RefCell::take).unwrap_or_default()
}

/// Ends a call. If it has driven workers, it gives back all that the thread has adopted, an outer call's too.
struct Blocked {
    outer: Waiting,
}

impl Drop for Blocked {
    #[inline(always)]
    fn drop(&mut self) {
        if WAITING.replace(self.outer) != Waiting::Polling {
            take_adopted().into_iter().for_each(Adopted::give_back);
        }
    }
}

/// See [`Executor::adopt`](super::drive::Executor::adopt).
pub fn adopt<W: Adopted + 'static>(worker: &Arc<W>) -> bool {
    let add = |workers: &RefCell<Workers>| {
        let mut workers = workers.borrow_mut();
        if !workers.iter().any(|known| std::ptr::addr_eq(Arc::as_ptr(known), Arc::as_ptr(worker))) {
            workers.push(worker.clone());
        }
    };
    let adopts = matches!(WAITING.get(), Waiting::Polling | Waiting::HasAdopted) && ADOPTED.try_with(add).is_ok();
    if adopts {
        WAITING.set(Waiting::HasAdopted);
    }
    adopts
}

#[test]
fn a_call_within_another_leaves_that_one_its_wake_up() {
    let ranks = block_on(crate::local_job(2)).unwrap();
    let receive_within = async {
        // The outer receive has parked. It is woken while the inner call waits for a later message.
        let send = |tag| ranks[1].send(0, tag, "");
        let both = futures::future::try_join(ranks[0].recv(1, 2), async { send(1).await.and(send(2).await) });
        block_on(both).map(|(message, ())| message.tag())
    };
    let (outer, inner) = block_on(futures::future::try_join(ranks[0].recv(1, 1), receive_within)).unwrap();
    assert_eq!((outer.tag(), inner), (1, 2));
}
