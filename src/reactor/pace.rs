//! How long to spin, when to give the core or the thread to others, and when to look at the clock.
//!
//! There is one budget for the worker, never one for each future, and only traffic refills it.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::attention::Attendant;
use super::links::WAKE_BATCH;
use super::sharing::Sharing;
use super::{Core, Reactor};

/// Cold links, and what was put off, are looked at this often while the worker is busy.
const TICK: Duration = Duration::from_micros(100);
/// A task gives its thread to others after this long, or timers would starve.
const SLICE: Duration = Duration::from_micros(250);
/// The longest that a future spins without any traffic,
const POLL_SPIN: Duration = Duration::from_micros(60);
/// and that the worker does, with its drivers, before it sleeps. Waking costs some tens of microseconds.
const WORKER_SPIN: Duration = Duration::from_micros(250);
const SHORTEST_WORKER_SPIN: Duration = Duration::from_micros(4);
/// A long transfer has long gaps, as while a socket drains. So each byte earns a little more spinning, up to a limit.
const BYTES_PER_EARNED_NANOSECOND: u64 = 2;
const MOST_EARNED: Duration = Duration::from_millis(2);
/// The times above suit a machine on which a system call takes no longer than this. Where it does, as in an emulator
/// or a sandbox, so do sleeping and waking, and all of them stretch in proportion, up to a limit.
const USUAL_CALL: Duration = Duration::from_nanos(400);
const MOST_STRETCH: u32 = 16;
/// The clock is read after this many idle passes, or as much other work.
const CLOCK_WORK: u64 = 64;

#[derive(Debug)]
pub struct Pace {
    /// Passes and polls so far.
    steps: u64,
    /// The measure of work, and the bytes moved, at the last reading of the clock.
    work_at_clock: u64,
    moved_at_clock: u64,
    pub moved_at_housekeeping: u64,
    clock: Instant,
    next_tick: Instant,
    /// When the running task last began to use the thread, if known.
    slice_start: Option<Instant>,
    /// The next poll must yield, on an executor that tokio's budget does not reach.
    pub must_yield: bool,
    /// Time spent spinning since the last traffic.
    idle: Duration,
    /// What the traffic has earned, less the gaps before the last of it.
    earned: Duration,
    sharing: Sharing,
    stretch: u32,
    poll_spin: Duration,
    worker_spin: Duration,
    /// Spins of futures in a row that ended with nothing.
    misses: u32,
    /// Tells apart the task whose future last had to wait.
    last_waiter: usize,
    asleep_since: Option<Instant>,
}

impl Pace {
    pub fn new(now: Instant) -> Pace {
        let time_a_call = |_| {
            let start = Instant::now();
            std::hint::black_box(rustix::process::getppid());
            start.elapsed()
        };
        let call = (0..8).map(time_a_call).min().unwrap_or(USUAL_CALL);
        let stretch = (call.div_duration_f32(USUAL_CALL) as u32).clamp(1, MOST_STRETCH);
        Pace {
            steps: 0,
            work_at_clock: 0,
            moved_at_clock: 0,
            moved_at_housekeeping: 0,
            clock: now,
            next_tick: now,
            slice_start: None,
            must_yield: false,
            idle: Duration::ZERO,
            earned: Duration::ZERO,
            sharing: Sharing::new(now, stretch),
            stretch,
            poll_spin: POLL_SPIN * stretch,
            worker_spin: WORKER_SPIN * stretch,
            misses: 0,
            last_waiter: 0,
            asleep_since: None,
        }
    }

    /// Whether the task of `waker` was also the last to wait. Where tasks take turns, one that spins for its answer
    /// keeps the thread from the others, which could all have been waiting at once.
    #[inline]
    pub fn waits_alone(&mut self, waker: &Waker) -> bool {
        std::mem::replace(&mut self.last_waiter, waker.data().addr()) == waker.data().addr()
    }

    /// A future's spin was rewarded.
    #[inline]
    pub fn hit(&mut self) {
        if self.misses > 0 {
            (self.poll_spin, self.misses) = (POLL_SPIN * self.stretch, 0);
        }
    }

    /// A future spun in vain. Its thread may be what the answer is waiting for, so the next ones spin less, though
    /// never so little that they cannot hit; now and then one tries in full.
    pub fn miss(&mut self) {
        self.misses = self.misses.wrapping_add(1);
        let retry = self.misses.is_multiple_of(256) || (self.misses >= 16 && self.misses.is_power_of_two());
        self.poll_spin = POLL_SPIN * self.stretch / if retry { 1 } else { 1 << (2 * self.misses.min(4)) };
    }

    pub fn end_slice(&mut self) {
        self.slice_start = None;
    }

    pub fn fall_asleep(&mut self) {
        self.slice_start = None;
        self.asleep_since.get_or_insert_with(Instant::now);
    }

    /// Spins longer if that would have saved this sleep, and shorter if not.
    pub fn wake_up(&mut self) {
        let Some(since) = self.asleep_since.take() else { return };
        self.clock = Instant::now();
        let longest = WORKER_SPIN * self.stretch;
        let was_short = self.clock - since < longest * 2;
        self.worker_spin = if was_short { longest } else { (self.worker_spin / 2).max(SHORTEST_WORKER_SPIN) };
    }
}

impl Core {
    /// Counts a pass or a poll, and says whether `scale` times the usual work was done since the clock was read.
    #[inline]
    pub(super) fn step(&mut self, scale: u64) -> bool {
        self.pace.steps += 1;
        self.work().wrapping_sub(self.pace.work_at_clock) >= scale * CLOCK_WORK
    }

    #[inline]
    fn work(&self) -> u64 {
        self.pace.steps.wrapping_add(self.links.calls.wrapping_mul(16)).wrapping_add(self.links.moved >> 10)
    }

    #[inline]
    fn idle(&self) -> Duration {
        if self.links.moved == self.pace.moved_at_clock { self.pace.idle } else { Duration::ZERO }
    }

    /// Whether a future may spin, or go on spinning.
    #[inline]
    pub(super) fn future_may_spin(&self) -> bool {
        self.idle() < self.pace.poll_spin.min(self.pace.worker_spin)
    }

    /// Whether the drivers should put the worker to sleep.
    pub(super) fn is_tired(&self) -> bool {
        self.idle() >= self.pace.worker_spin + if self.is_crowded() { Duration::ZERO } else { self.pace.earned }
    }

    #[inline]
    pub(super) fn is_crowded(&self) -> bool {
        self.pace.sharing.is_crowded()
    }

    /// Whether the running task has had the thread for long enough. The next slice starts afresh.
    pub(super) fn slice_is_over(&mut self) -> bool {
        let now = self.pace.clock;
        self.pace.slice_start.get_or_insert(now);
        self.pace.slice_start.take_if(|start| now - *start >= SLICE * self.pace.stretch).is_some()
    }
}

impl Reactor {
    /// Reads the clock, and does what is due. `idling` says that the last pass found nothing.
    pub(super) fn keep_time(&self, core: &mut Core, idling: bool) {
        let now = Instant::now();
        let pace = &mut core.pace;
        let moved = core.links.moved.wrapping_sub(std::mem::replace(&mut pace.moved_at_clock, core.links.moved));
        if moved == 0 {
            pace.idle += now.saturating_duration_since(pace.clock);
        } else {
            let earned = Duration::from_nanos(moved / BYTES_PER_EARNED_NANOSECOND);
            pace.earned = (pace.earned.saturating_sub(pace.idle) + earned).min(MOST_EARNED);
            pace.idle = Duration::ZERO;
            pace.sharing.restart();
        }
        pace.clock = now;
        let idle = pace.idle;
        if now >= pace.next_tick {
            pace.next_tick = now + TICK * pace.stretch;
            let task_attends = core.attention.attendant == Attendant::Task;
            self.ticks.store(self.ticks.load(Relaxed) + 1, Relaxed);
            // While the driver task's passes ask the poller, they wake tasks no faster than those run.
            if core.engine.outbox.woken < WAKE_BATCH / 2 || !core.links.relies_on_poller() || !task_attends {
                core.poll_cold();
            }
            core.links.age(&mut core.engine);
            core.settle();
        } else if idling && !idle.is_zero() && (core.engine.wants_settling() || core.engine.has_deadlines()) {
            core.settle();
        }
        if idling && core.links.moved == core.pace.moved_at_clock && core.pace.sharing.is_due(idle) {
            let pace = &mut core.pace;
            pace.idle += pace.sharing.offer_core(idle);
            pace.clock = Instant::now();
            if !core.is_crowded() {
                core.poll_cold();
            }
        }
        core.pace.work_at_clock = core.work();
    }
}
