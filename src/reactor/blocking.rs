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
    /// The workers that this thread is to drive; `None` unless it is within [`block_on`].
    static ADOPTED: RefCell<Option<Workers>> = const { RefCell::new(None) };
    /// Kept between calls. A worker lets a future spin only if it has the same waker as the last that waited.
    static SIGNAL: Cell<Option<(Arc<Signal>, Waker)>> = const { Cell::new(None) };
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
pub fn block_on<F: Future>(future: F) -> F::Output {
    let _blocked = Blocked::begin();
    let (signal, waker) = SIGNAL.try_with(Cell::take).ok().flatten().unwrap_or_else(|| {
        let signal = Arc::new(Signal { thread: thread::current(), is_woken: AtomicBool::new(false) });
        (signal.clone(), signal.into())
    });
    // A task whose budget is spent is woken only once it has given its thread back.
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            let _ = SIGNAL.try_with(|kept| kept.set(Some((signal, waker))));
            return output;
        }
        // Taken out, since a turn runs destructors, which may wait for futures of their own.
        let mut workers = swap_adopted(None).unwrap_or_default();
        while !(signal.is_woken.load(Relaxed) && signal.is_woken.swap(false, Acquire)) {
            if workers.is_empty() {
                thread::park();
            }
            workers.retain(|worker| worker.take_turn() == Turns::GoOn);
        }
        swap_adopted(Some(workers));
    }
}

#[inline(always)]
fn swap_adopted(workers: Option<Workers>) -> Option<Workers> {
    ADOPTED.try_with(|adopted| adopted.replace(workers)).ok().flatten()
}

/// Holds what an outer call had adopted.
struct Blocked(Option<Workers>);

impl Blocked {
    #[inline(always)]
    fn begin() -> Blocked {
        Blocked(swap_adopted(Some(Vec::new())))
    }
}

impl Drop for Blocked {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(workers) = swap_adopted(self.0.take()).filter(|workers| !workers.is_empty()) {
            workers.into_iter().for_each(Adopted::give_back);
        }
    }
}

/// See [`Executor::adopt`](super::drive::Executor::adopt).
pub fn adopt<W: Adopted + 'static>(worker: &Arc<W>) -> bool {
    let add = |workers: &mut Workers| {
        if !workers.iter().any(|known| std::ptr::addr_eq(Arc::as_ptr(known), Arc::as_ptr(worker))) {
            workers.push(worker.clone());
        }
    };
    ADOPTED.try_with(|adopted| adopted.borrow_mut().as_mut().map(add).is_some()).unwrap_or(false)
}
