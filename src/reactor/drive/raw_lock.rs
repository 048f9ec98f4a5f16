//! A mutex that is unlocked with a plain store.
//!
//! The usual ones unlock with an atomic exchange, which costs as much as some fifty other instructions, and a small
//! message unlocks three times. The price is that an unlock can miss a thread which is just falling asleep. That takes
//! a store to stay unseen for the length of a system call, and costs the sleeper its time limit.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, compiler_fence};

use lock_api::RawMutex;
use rustix::thread::futex::{self, Flags, Timespec};

const FREE: u32 = 0;
const HELD: u32 = 1;
/// How often a thread looks at the lock before it sleeps: for about as long as a call holds it.
const LOOKS: usize = 40;
const LONGEST_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

#[derive(Debug)]
pub struct RawLock {
    state: AtomicU32,
    /// A thread may be asleep. One that is woken sets it again, for the sake of the others.
    has_sleepers: AtomicBool,
}

impl RawLock {
    #[cold]
    fn contend(&self) {
        for _ in 0..LOOKS {
            if self.state.load(Relaxed) == FREE && self.try_lock() {
                return;
            }
            std::hint::spin_loop();
        }
        loop {
            self.has_sleepers.store(true, SeqCst);
            if self.try_lock() {
                return;
            }
            let _ = futex::wait(&self.state, Flags::PRIVATE, HELD, Some(&LONGEST_SLEEP));
        }
    }

    #[cold]
    fn wake_one(&self) {
        self.has_sleepers.store(false, SeqCst);
        let _ = futex::wake(&self.state, Flags::PRIVATE, 1);
    }
}

// SAFETY: only the thread whose exchange finds the lock free holds it, and that acquires what the last holder released.
unsafe impl RawMutex for RawLock {
    const INIT: RawLock = RawLock { state: AtomicU32::new(FREE), has_sleepers: AtomicBool::new(false) };

    type GuardMarker = lock_api::GuardNoSend;

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.state.swap(HELD, Acquire) == FREE
    }

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            self.contend();
        }
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.state.store(FREE, Release);
        compiler_fence(SeqCst);
        if self.has_sleepers.load(Relaxed) {
            self.wake_one();
        }
    }
}

#[test]
fn threads_that_sleep_for_the_lock_all_get_it_one_at_a_time() {
    let count = super::sync::Mutex::new(0);
    let add_slowly = |turn: usize| {
        let mut count = count.lock();
        let before = *count;
        if turn.is_multiple_of(100) {
            std::thread::yield_now();
        }
        *count = before + 1;
    };
    std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..5000).for_each(add_slowly))));
    assert_eq!(count.into_inner(), 40_000);
}
