//! The worker's lock. Unlocking runs the deferred work, and a panic under the lock poisons the worker.

use std::any::Any;
use std::cell::Cell;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread::panicking;

use super::contract::{Driven, Platform};
use super::patience::Spinning;
use super::spin::Stride;
use super::state::State;
use super::sync::{Mutex, MutexGuard, contain_panic};
use super::watchdog::Drivers;

/// How often a driver yields, at most, to those who wait for the lock.
const MOST_YIELDS: usize = 64;

/// Why the worker's links are gone, and no operation can succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poisoned {
    /// A panic under the lock may have left the core in any state.
    ByPanic,
    /// This is a forked child's copy.
    ByFork,
}

/// All that a worker's handles and drivers share.
pub struct Shared<C, P: Platform> {
    state: Mutex<State<C, P>>,
    // No wake-up depends on the three counters, so they are the system's own under loom too.
    /// Threads that wait for the lock. A spinner gives it up for them.
    contenders: AtomicU32,
    /// Grows while somebody polls the links, which the watchdog sees without the lock.
    ticks: AtomicU64,
    /// Never more than the core's own count of flushes.
    flushes: AtomicU64,
    platform: P,
    drivers: Drivers,
}

impl<C: Driven, P: Platform> Shared<C, P> {
    /// The links must be armed, and the gate open. A thread must go on to call [`Shared::run_thread`].
    pub fn new(core: C, platform: P, drivers: Drivers, spinning: Spinning) -> Shared<C, P> {
        let (contenders, ticks, flushes) = Default::default();
        Shared {
            state: Mutex::new(State::new(core, &platform, drivers, spinning)),
            contenders,
            ticks,
            flushes,
            platform,
            drivers,
        }
    }

    #[inline]
    pub fn platform(&self) -> &P {
        &self.platform
    }

    pub(super) fn drivers(&self) -> Drivers {
        self.drivers
    }

    /// Locks for an operation. Whoever may leave work behind must unlock through [`Shared::leave`].
    // Inlined, as is the guard's drop, so that the guard stays in registers.
    #[inline(always)]
    pub fn lock(&self) -> Result<Locked<'_, C, P>, Poisoned> {
        let mut locked = self.lock_even_if_poisoned();
        locked.state().poisoned.map_or(Ok(locked), Err)
    }

    /// For calls that cannot fail, such as those that only read figures. The core may be in any state.
    // Inlined for the same reason as `lock`.
    #[inline(always)]
    pub fn lock_even_if_poisoned(&self) -> Locked<'_, C, P> {
        let mut guard = self.state.try_lock().unwrap_or_else(|| self.contend());
        if panicking() {
            guard.holder_was_unwinding = true;
        }
        Locked { guard: Some(guard), shared: self }
    }

    #[cold]
    fn contend(&self) -> MutexGuard<'_, State<C, P>> {
        self.contenders.fetch_add(1, Relaxed);
        let guard = self.state.lock();
        self.contenders.fetch_sub(1, Relaxed);
        guard
    }

    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    /// For a driver that has just unlocked, and would be back at once: lets those who wait have the lock first. It is
    /// not fair, and a thread on the same core would never get it.
    pub(super) fn make_way(&self) {
        (0..MOST_YIELDS).take_while(|_| self.is_contended()).for_each(|_| self.platform.yield_core());
    }

    pub(super) fn ticks(&self) -> u64 {
        self.ticks.load(Relaxed)
    }

    /// Only under the lock. Returns the new count.
    pub(super) fn count_tick(&self) -> u64 {
        let ticks = self.ticks() + 1;
        self.ticks.store(ticks, Relaxed);
        ticks
    }

    /// How many flushes are known to be complete.
    #[inline]
    pub fn flushes(&self) -> u64 {
        // Pairs with the release in `publish_flushes`.
        self.flushes.load(Acquire)
    }

    #[inline]
    pub(super) fn publish_flushes(&self, core: &C) {
        self.flushes.store(core.flushes(), Release);
    }

    /// Unlocks when there is deferred work, or the thread is unwinding.
    #[inline(never)]
    fn unlock_slowly(&self, mut guard: MutexGuard<'_, State<C, P>>) {
        if panicking() && !std::mem::take(&mut guard.holder_was_unwinding) && guard.poisoned.is_none() {
            self.poison(&mut guard);
        }
        let mut outcomes = run_deferred(guard);
        // A loop rather than the guard's own drop, since each outcome may defer more work, without limit.
        while !outcomes.is_empty()
            && let Ok(mut locked) = self.lock()
        {
            let state = locked.state();
            outcomes.into_iter().for_each(|outcome| state.core.resume(outcome));
            state.core.push();
            state.restore_sleep(&self.platform);
            state.holder_was_unwinding = false;
            outcomes = run_deferred(locked.guard.take().expect("locked until dropped"));
        }
    }

    #[cold]
    fn poison(&self, state: &mut State<C, P>) {
        state.poisoned = Some(Poisoned::ByPanic);
        contain_panic(|| state.core.drop_links());
        contain_panic(|| state.core.drop_operations());
        contain_panic(|| state.core.wake_all());
        self.platform.kick();
    }
}

/// Unlocks, and runs the deferred work. A panic in one piece of it does not reach the others.
fn run_deferred<C: Driven, P: Platform>(mut guard: MutexGuard<'_, State<C, P>>) -> Vec<C::Outcome> {
    thread_local! {
        /// An empty list of deferred work, which is traded for the core's so that neither is allocated anew.
        static SPARE: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
    }
    let spare = SPARE.try_with(Cell::take).ok().flatten();
    let mut batch: Box<Vec<C::Deferred>> = spare.and_then(|spare| spare.downcast().ok()).unwrap_or_default();
    guard.core.take_deferred(&mut batch);
    drop(guard);
    let outcomes = batch.drain(..).filter_map(|work| contain_panic(|| C::run_deferred(work)).flatten()).collect();
    let _ = SPARE.try_with(|spare| spare.set(Some(batch)));
    outcomes
}

impl<C, P: Platform> fmt::Debug for Shared<C, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shared").finish_non_exhaustive()
    }
}

/// The locked core. Dropping it unlocks, and then runs the deferred work.
pub struct Locked<'a, C: Driven, P: Platform> {
    /// `None` only while it is being unlocked.
    guard: Option<MutexGuard<'a, State<C, P>>>,
    shared: &'a Shared<C, P>,
}

impl<C: Driven, P: Platform> Locked<'_, C, P> {
    #[inline]
    pub(super) fn state(&mut self) -> &mut State<C, P> {
        self.guard.as_mut().expect("locked until dropped")
    }

    /// As dropping it, for a holder that has come to its end without a panic.
    #[inline(always)]
    pub(super) fn unlock(mut self) {
        if !self.has_deferred() {
            self.state().holder_was_unwinding = false;
            self.guard = None;
        }
    }

    /// Counts a send that has left through a ring, and says whether a poll after it would have nothing to do: no output, and no clock to read.
    #[inline(always)] // A call would cost a small message as much as the body does.
    pub fn needs_no_poll(&mut self) -> bool {
        self.state().hold_off.handle_send();
        !self.has_output() && !self.state().step(Stride::Working)
    }

    /// Stops the worker as a panic under the lock does.
    pub fn poison_for_panic(&mut self) {
        let shared = self.shared;
        shared.poison(self.state());
    }

    pub fn poison_for_fork(&mut self) {
        self.state().poisoned = Some(Poisoned::ByFork);
    }

    /// How often the links were polled in vain.
    pub fn spins(&mut self) -> u64 {
        self.state().spins
    }

    /// How often the links were armed after being polled.
    pub fn sleeps(&mut self) -> u64 {
        self.state().sleeps()
    }
}

impl<C: Driven, P: Platform> Deref for Locked<'_, C, P> {
    type Target = C;

    #[inline]
    fn deref(&self) -> &C {
        &self.guard.as_ref().expect("locked until dropped").core
    }
}

impl<C: Driven, P: Platform> DerefMut for Locked<'_, C, P> {
    #[inline]
    fn deref_mut(&mut self) -> &mut C {
        &mut self.state().core
    }
}

impl<C: Driven, P: Platform> Drop for Locked<'_, C, P> {
    // Inlined for the same reason as `Shared::lock`.
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(guard) = self.guard.take_if(|state| state.core.has_deferred() || panicking()) {
            self.shared.unlock_slowly(guard);
        }
    }
}
