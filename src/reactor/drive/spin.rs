//! The spin policy: how long to poll silent links before giving up, and when to look at the clock.
//!
//! ```text
//!                  silent for a future's limit                 silent for the worker's limit
//!  futures spin ───────────────────────────────► drivers spin ───────────────────────────────► asleep
//!     ▲                                             │                                            │
//!     └───────────────── traffic ───────────────────┴────────────────────────────────────────────┘
//! ```
//!
//! The silence is counted for the worker, never for each future, and only traffic ends it. A future's limit shrinks
//! after spins in vain. The worker's is its [`Patience`].

use std::time::Duration;

use super::patience::{Patience, Spinning};
use crate::transport::Meter;

/// Cold links, and what was put off, are looked at this often while the worker is busy.
const TICK: Duration = Duration::from_micros(100);
/// The longest that a future spins without any traffic.
const FUTURE_SPIN: Duration = Duration::from_micros(60);
/// The longest that the worker does, with its drivers, before it sleeps. Waking costs some tens of microseconds.
const WORKER_SPIN: Duration = Duration::from_micros(250);
/// A long transfer has long gaps, as while a socket drains. So each byte grants a little more spinning, up to a limit.
const BYTES_PER_EXTRA_NANOSECOND: u64 = 2;
const MOST_EXTRA: Duration = Duration::from_millis(2);

/// A factor on all spinning times. They suit a machine with quick system calls. Where those are slow, as in an
/// emulator or a sandbox, so are sleeping and waking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stretch(u32);

impl Stretch {
    pub const NONE: Stretch = Stretch(1);
    const MOST: Stretch = Stretch(16);
    const USUAL_CALL: Duration = Duration::from_nanos(400);

    pub fn for_system_call(time: Duration) -> Stretch {
        Stretch((time.div_duration_f32(Stretch::USUAL_CALL) as u32).clamp(Stretch::NONE.0, Stretch::MOST.0))
    }

    pub fn of(self, time: Duration) -> Duration {
        time * self.0
    }
}

/// How much work goes by between two readings of the clock, in empty passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stride {
    Spinning = 64,
    /// While operations complete, the clock matters less, and reading it delays them.
    Working = 256,
}

/// What happened between two readings of the clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interval {
    Traffic,
    Silence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Spin,
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Awake,
    /// `is_spent` unless it went to sleep early, as the driver thread does when it has woken a task.
    Asleep {
        since: Duration,
        is_spent: bool,
    },
}

#[derive(Debug)]
pub struct SpinPolicy {
    phase: Phase,
    stretch: Stretch,
    /// Passes and polls in this stride, less the meter's work before it.
    steps: u64,
    /// The last reading of the clock, with the bytes moved until then.
    clock: Duration,
    bytes_at_clock: u64,
    next_tick: Duration,
    /// Time spent spinning since the last traffic, as of that reading.
    silence: Duration,
    /// Extra spin time granted for recent bytes, so that a long transfer does not sleep between chunks.
    extra: Duration,
    future_limit: Duration,
    patience: Patience,
    /// The last pass since the worker woke has found nothing.
    is_waiting: bool,
    /// Spins of futures in a row that ended with nothing.
    misses: u32,
    /// One has ended with its result, since [`SpinPolicy::take_hit`].
    has_hit: bool,
    /// The task whose future last had to wait.
    last_waiter: usize,
}

impl SpinPolicy {
    pub fn new(now: Duration, stretch: Stretch, spinning: Spinning) -> SpinPolicy {
        SpinPolicy {
            phase: Phase::Awake,
            stretch,
            steps: 0,
            clock: now,
            bytes_at_clock: 0,
            next_tick: now,
            silence: Duration::ZERO,
            extra: Duration::ZERO,
            future_limit: stretch.of(FUTURE_SPIN),
            patience: Patience::new(spinning, stretch.of(WORKER_SPIN)),
            is_waiting: false,
            misses: 0,
            has_hit: false,
            last_waiter: 0,
        }
    }

    /// Counts a pass or a poll, and says whether it is time to read the clock.
    #[inline]
    pub fn step(&mut self, meter: Meter, stride: Stride) -> bool {
        self.steps = self.steps.wrapping_add(1);
        self.steps.wrapping_add(meter.work()) >= stride as u64
    }

    /// The next stride starts here.
    pub fn start_stride(&mut self, meter: Meter) {
        self.steps = meter.work().wrapping_neg();
    }

    /// The clock is to be read after the next pass.
    pub fn end_stride(&mut self) {
        self.steps = self.steps.wrapping_add(Stride::Spinning as u64);
    }

    /// The clock has been read.
    pub fn handle_time(&mut self, now: Duration, meter: Meter) -> Interval {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.clock, now));
        let bytes = meter.bytes().wrapping_sub(std::mem::replace(&mut self.bytes_at_clock, meter.bytes()));
        if bytes == 0 {
            self.silence += elapsed;
            return Interval::Silence;
        }
        let granted = Duration::from_nanos(bytes / BYTES_PER_EXTRA_NANOSECOND);
        self.extra = (self.extra.saturating_sub(std::mem::take(&mut self.silence)) + granted).min(MOST_EXTRA);
        Interval::Traffic
    }

    /// The time from the last reading until `now` was not spent spinning, and counts as `counted`.
    pub fn handle_absence(&mut self, now: Duration, counted: Duration) {
        self.silence += counted;
        self.clock = self.clock.max(now);
    }

    /// The last reading of the clock.
    pub fn clock(&self) -> Duration {
        self.clock
    }

    /// Whether a tick was due at that reading. The next is then a whole period later.
    pub fn take_tick(&mut self) -> bool {
        let is_due = self.clock >= self.next_tick;
        if is_due {
            self.next_tick = self.clock + self.stretch.of(TICK);
        }
        is_due
    }

    /// The time spent spinning since the last traffic; `None` if there has been some since the clock was read.
    #[inline]
    pub fn silence(&self, meter: Meter) -> Option<Duration> {
        (meter.bytes() == self.bytes_at_clock).then_some(self.silence)
    }

    /// A future of `task` has to wait. It spins only if that task was also the last to wait: where tasks take turns,
    /// one that spins keeps the thread from the others, which could all have been waiting at once.
    #[inline]
    pub fn handle_waiter(&mut self, task: usize, meter: Meter) -> Advice {
        if std::mem::replace(&mut self.last_waiter, task) == task { self.advise_future(meter) } else { Advice::Stop }
    }

    #[inline]
    pub fn advise_future(&self, meter: Meter) -> Advice {
        self.advise(meter, || self.future_limit.min(self.patience.limit()))
    }

    /// For the task and the thread. No extra time is granted while other threads want the core.
    pub fn advise_driver(&self, meter: Meter, is_crowded: bool) -> Advice {
        self.advise(meter, || {
            self.patience.limit().saturating_add(if is_crowded { Duration::ZERO } else { self.extra })
        })
    }

    #[inline]
    fn advise(&self, meter: Meter, limit: impl FnOnce() -> Duration) -> Advice {
        let is_over = self.patience.limit().is_zero() || self.silence(meter).is_some_and(|silence| silence >= limit());
        if is_over { Advice::Stop } else { Advice::Spin }
    }

    /// A pass over the links has ended.
    #[inline(always)]
    pub fn handle_pass(&mut self, moved: bool) {
        if std::mem::replace(&mut self.is_waiting, !moved) && moved {
            self.patience.handle_reward();
        }
    }

    /// A future's spin was rewarded.
    #[inline]
    pub fn handle_hit(&mut self) {
        self.has_hit = true;
        if self.misses > 0 {
            (self.future_limit, self.misses) = (self.stretch.of(FUTURE_SPIN), 0);
        }
    }

    /// Whether one was, since the last call.
    pub fn take_hit(&mut self) -> bool {
        std::mem::take(&mut self.has_hit)
    }

    /// A future spun in vain. Its thread may be what the answer is waiting for, so the next ones spin less, though
    /// never so little that they cannot hit; now and then one tries in full.
    pub fn handle_miss(&mut self) {
        self.misses = self.misses.wrapping_add(1);
        let retry = self.misses.is_multiple_of(256) || (self.misses >= 16 && self.misses.is_power_of_two());
        self.future_limit = self.stretch.of(FUTURE_SPIN) / if retry { 1 } else { 1 << (2 * self.misses.min(4)) };
    }

    #[inline]
    pub fn is_asleep(&self) -> bool {
        !matches!(self.phase, Phase::Awake)
    }

    pub fn handle_sleep(&mut self, now: Duration, is_spent: bool) {
        if !self.is_asleep() {
            (self.phase, self.is_waiting) = (Phase::Asleep { since: now, is_spent }, false);
        }
    }

    pub fn handle_wake(&mut self, now: Duration) {
        let Phase::Asleep { since, is_spent } = std::mem::replace(&mut self.phase, Phase::Awake) else { return };
        self.clock = now;
        if is_spent || self.patience.limit().is_zero() {
            self.patience.handle_sleep(now.saturating_sub(since));
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// A policy on a virtual clock.
    struct Bench {
        policy: SpinPolicy,
        now: Duration,
        meter: Meter,
    }

    impl Bench {
        fn new(stretch: Stretch) -> Bench {
            Bench {
                policy: SpinPolicy::new(Duration::ZERO, stretch, Spinning::WhereItPays),
                now: Duration::ZERO,
                meter: Meter::default(),
            }
        }

        /// For how many microseconds `advise` allows spinning after `bytes` have moved.
        fn spin(&mut self, bytes: usize, advise: impl Fn(&SpinPolicy, Meter) -> Advice) -> u64 {
            self.meter.count_bytes(bytes);
            assert_eq!(self.policy.handle_time(self.now, self.meter), Interval::Traffic);
            let mut micros = 0;
            while advise(&self.policy, self.meter) == Advice::Spin {
                (self.now, micros) = (self.now + Duration::from_micros(1), micros + 1);
                self.policy.handle_time(self.now, self.meter);
            }
            micros
        }

        fn future_spin(&mut self) -> u64 {
            self.spin(1, SpinPolicy::advise_future)
        }

        fn driver_spin(&mut self, bytes: usize) -> u64 {
            self.spin(bytes, |policy, meter| policy.advise_driver(meter, false))
        }

        fn sleep(&mut self, micros: u64) {
            self.policy.handle_sleep(self.now, true);
            self.now += Duration::from_micros(micros);
            self.policy.handle_wake(self.now);
        }
    }

    #[test]
    fn slow_system_calls_stretch_the_spins_up_to_a_limit() {
        for (nanos, factor) in [(50, 1), (1700, 4), (1_000_000, 16)] {
            let mut bench = Bench::new(Stretch::for_system_call(Duration::from_nanos(nanos)));
            assert_eq!((bench.future_spin(), bench.driver_spin(1)), (60 * factor, 250 * factor));
        }
    }

    #[test]
    fn misses_shorten_a_futures_spin_until_a_retry_or_a_hit() {
        let mut bench = Bench::new(Stretch::NONE);
        let spins = [(); 17].map(|()| {
            bench.policy.handle_miss();
            bench.future_spin()
        });
        assert_eq!((&spins[..4], &spins[14..]), (&[15, 4, 1, 1][..], &[1, 60, 1][..]));
        bench.policy.handle_hit();
        assert_eq!(bench.future_spin(), 60);
    }

    #[test]
    fn only_traffic_after_an_empty_pass_rewards_the_workers_spin() {
        let mut bench = Bench::new(Stretch::NONE);
        let spins = [&[true, false][..], &[true, true, false], &[true, false, true]].map(|passes| {
            passes.iter().for_each(|&moved| bench.policy.handle_pass(moved));
            bench.sleep(10);
            bench.driver_spin(1)
        });
        assert_eq!(spins, [63, 16, 250]);
    }

    #[test]
    fn a_long_transfer_grants_extra_time_once_and_not_in_a_crowd() {
        let mut bench = Bench::new(Stretch::NONE);
        assert_eq!([200_000, 1, 1 << 30, 1].map(|bytes| bench.driver_spin(bytes)), [350, 250, 2250, 250]);
        assert_eq!(bench.spin(1 << 30, |policy, meter| policy.advise_driver(meter, true)), 250);
    }

    #[test]
    fn only_traffic_lets_futures_spin_again() {
        let mut bench = Bench::new(Stretch::NONE);
        bench.future_spin();
        bench.sleep(10);
        assert_eq!(bench.policy.advise_future(bench.meter), Advice::Stop);
        bench.meter.count_bytes(1);
        assert_eq!(bench.policy.advise_future(bench.meter), Advice::Spin);
    }

    #[test]
    fn tasks_that_take_turns_do_not_spin() {
        let Bench { mut policy, meter, .. } = Bench::new(Stretch::NONE);
        let advice = [1, 2, 1, 1].map(|task| policy.handle_waiter(task, meter));
        assert_eq!(advice, [Advice::Stop, Advice::Stop, Advice::Stop, Advice::Spin]);
    }

    #[test]
    fn system_calls_bring_the_next_reading_of_the_clock_nearer() {
        let Bench { mut policy, mut meter, .. } = Bench::new(Stretch::NONE);
        assert_eq!((1..100).find(|_| policy.step(meter, Stride::Spinning)), Some(64));
        policy.start_stride(meter);
        meter.count_system_calls(3);
        assert_eq!((1..100).find(|_| policy.step(meter, Stride::Spinning)), Some(16));
    }

    #[test]
    fn ticks_are_a_period_apart_and_do_not_catch_up() {
        let Bench { mut policy, meter, .. } = Bench::new(Stretch::NONE);
        let ticks = [0, 99, 100, 900, 901].map(|micros| {
            policy.handle_time(Duration::from_micros(micros), meter);
            policy.take_tick()
        });
        assert_eq!(ticks, [true, false, true, true, false]);
    }
}
