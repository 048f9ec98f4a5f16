//! The yield policy: whether a spinner should give its core to other threads.
//!
//! ```text
//!                  another thread takes the core                 one keeps it for a time slice,
//!  alone ─────────────────────────────────────────► crowded ──── and so did one just before ────► paused
//!  yield every 15 µs ◄── four yields find no taker ── yield after every empty pass               sleep instead
//!    ▲                                                                                              │
//!    └───────────────────────────────────── the pause is over ──────────────────────────────────────┘
//! ```
//!
//! Where ranks outnumber cores, the one that is waited for may need this very core, and yielding is the quickest way
//! to an answer. Beside a program that only computes, each yield loses a whole time slice. Neither the number of cores
//! nor the affinity tells the two apart, so the spinner tries, and sees how long it was away. One that may not sleep
//! yields even in a pause, but later, and the pause ends unless that yield meets the hog again.

use std::time::Duration;

use super::patience::Spinning;
use super::spin::Stretch;

/// A spinner yields after this long without traffic, and again as often.
const YIELD_EVERY: Duration = Duration::from_micros(15);
/// In a pause, a spinner waits so long for a peer that is running. It is never stretched, since the waits of all ranks on a
/// core must add up to less than `HOGGED`.
const PAUSED_SPIN: Duration = Duration::from_micros(60);
/// A yield that took this long may have let another thread run.
const TAKEN: Duration = Duration::from_micros(2);
/// Whoever keeps the core this long is not waiting for us.
const HOGGED: Duration = Duration::from_millis(1);
/// A rank that copies much between its yields must expect the same of those that share its core. So they may keep it a
/// nanosecond longer for each of its bytes, up to this much, before they pass for a hog.
const MOST_ALLOWANCE: Duration = Duration::from_millis(1);
/// A yield lets every other rank on the core have a turn. Beyond so many ranks, the time that marks a hog grows with them.
const FEW_RANKS: u32 = 4;
/// The machine counts as crowded until this many yields in a row found no taker.
const CROWDED_YIELDS: u8 = 4;
/// In a crowd, one yield in this many is checked against the kernel's count.
const CHECK_EVERY: u8 = 16;
/// In a crowd, most of the time that passes is other threads'. Work that goes by the clock would fall due at every turn.
const CROWD_THINNING: u32 = 4;
const MOST_STRIKES: u32 = 7;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Alone,
    Crowded { yields_left: u8 },
    Paused,
}

/// What to do after an empty pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    NotYet,
    /// Yield, and report it to [`YieldPolicy::handle_yield`].
    Yield,
    /// Others want the core and cannot be yielded to. Count this much as spent spinning, which leads to sleep. A
    /// spinner that went on would pass for a hog with the other ranks, and their pauses would keep each other going.
    GiveUp(Duration),
}

/// How a yield went.
#[derive(Clone, Copy, Debug)]
pub struct Yield {
    pub start: Duration,
    pub away: Duration,
    /// The kernel's count for this thread, if [`YieldPolicy::needs_preemptions`].
    pub preemptions: Option<u64>,
    /// All that the worker has moved so far.
    pub bytes: u64,
    pub ranks_per_core: u32,
}

#[derive(Debug)]
pub struct YieldPolicy {
    phase: Phase,
    stretch: Stretch,
    may_sleep: bool,
    /// The length of silence at which to yield next.
    next_yield: Duration,
    yields: u8,
    preemptions: u64,
    /// As of the last yield.
    bytes: u64,
    /// It follows the longest recent copy, and shrinks with each short one.
    allowance: Duration,
    /// When the last pause ended, or the current one will.
    pause_end: Duration,
    /// Pauses in a row that were soon followed by another hog.
    strikes: u32,
}

impl YieldPolicy {
    pub fn new(now: Duration, stretch: Stretch, spinning: Spinning) -> YieldPolicy {
        let next_yield = stretch.of(YIELD_EVERY);
        YieldPolicy {
            phase: Phase::Alone,
            stretch,
            may_sleep: spinning != Spinning::Always,
            next_yield,
            yields: 0,
            preemptions: 0,
            bytes: 0,
            allowance: Duration::ZERO,
            pause_end: now,
            strikes: 0,
        }
    }

    /// Whether to yield after every empty pass.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        matches!(self.phase, Phase::Crowded { .. })
    }

    /// How many times less often than usual to do the tick's work, and to let other tasks have the thread.
    #[inline]
    pub fn thinning(&self) -> u32 {
        if self.is_crowded() { CROWD_THINNING } else { 1 }
    }

    pub fn handle_traffic(&mut self) {
        self.next_yield = self.stretch.of(YIELD_EVERY);
    }

    /// A pass found nothing, after spinning for `silence` without traffic.
    pub fn handle_empty_pass(&mut self, now: Duration, silence: Duration) -> Offer {
        if !self.is_crowded() && silence < self.next_yield {
            return Offer::NotYet;
        }
        self.next_yield = silence + self.stretch.of(YIELD_EVERY);
        match self.phase {
            Phase::Paused if now >= self.pause_end => self.phase = Phase::Alone,
            Phase::Paused if silence < PAUSED_SPIN => return Offer::NotYet,
            Phase::Paused if self.may_sleep => return Offer::GiveUp(self.stretch.of(HOGGED)),
            Phase::Alone | Phase::Crowded { .. } | Phase::Paused => {}
        }
        self.yields = self.yields.wrapping_add(1);
        Offer::Yield
    }

    /// Under a tracer or an emulator every system call is slow, so a crowd is believed only on the kernel's word.
    pub fn needs_preemptions(&self, away: Duration) -> bool {
        away >= TAKEN && (!self.is_crowded() || self.yields.is_multiple_of(CHECK_EVERY))
    }

    /// Returns how much of the yield counts as spinning.
    pub fn handle_yield(&mut self, Yield { start, away, preemptions, bytes, ranks_per_core }: Yield) -> Duration {
        let moved = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        if moved > 0 {
            self.allowance = Duration::from_nanos(moved).min(MOST_ALLOWANCE).max(self.allowance * 7 / 8);
        }
        let is_refuted = preemptions.is_some_and(|count| std::mem::replace(&mut self.preemptions, count) == count);
        self.phase = match self.phase {
            _ if away >= TAKEN && !is_refuted => Phase::Crowded { yields_left: CROWDED_YIELDS },
            Phase::Crowded { yields_left: left @ 2.. } if away < TAKEN => Phase::Crowded { yields_left: left - 1 },
            _ => Phase::Alone,
        };
        if self.is_crowded() && away >= (HOGGED + self.allowance) * ranks_per_core.max(FEW_RANKS) / FEW_RANKS {
            let came_soon = start.saturating_sub(self.pause_end) < 4 * away;
            self.strikes = if came_soon { (self.strikes + 1).min(MOST_STRIKES) } else { 0 };
            self.pause_end = start + away + (away * self.strikes.pow(2)).min(LONGEST_PAUSE);
            if self.strikes > 0 {
                self.phase = Phase::Paused;
            }
        }
        away.min(TAKEN)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const US: Duration = Duration::from_micros(1);
    const MS: Duration = Duration::from_millis(1);

    /// A policy on a virtual clock, a second after its start.
    struct Bench {
        policy: YieldPolicy,
        now: Duration,
        preemptions: u64,
        bytes: u64,
        ranks_per_core: u32,
    }

    impl Bench {
        fn new() -> Bench {
            Bench::with(Spinning::WhereItPays)
        }

        fn with(spinning: Spinning) -> Bench {
            let policy = YieldPolicy::new(Duration::ZERO, Stretch::NONE, spinning);
            Bench { policy, now: 1000 * MS, preemptions: 0, bytes: 0, ranks_per_core: 1 }
        }

        fn offer(&mut self) -> Offer {
            self.policy.handle_traffic();
            self.policy.handle_empty_pass(self.now, YIELD_EVERY)
        }

        /// Yields for `away`, and says whether the machine then counts as crowded.
        fn yield_for(&mut self, away: Duration, is_taken: bool) -> bool {
            assert_eq!(self.offer(), Offer::Yield);
            self.preemptions += u64::from(is_taken);
            let preemptions = self.policy.needs_preemptions(away).then_some(self.preemptions);
            let Bench { now: start, bytes, ranks_per_core, .. } = *self;
            assert!(self.policy.handle_yield(Yield { start, away, preemptions, bytes, ranks_per_core }) <= TAKEN);
            self.now += away;
            self.policy.is_crowded()
        }

        /// Waits until yielding is allowed, and returns for how many milliseconds.
        fn sit_out(&mut self) -> u32 {
            let start = self.now;
            while self.offer() != Offer::Yield {
                self.now += MS;
            }
            (self.now - start).as_millis() as u32
        }
    }

    #[test]
    fn a_lone_spinner_yields_at_intervals_of_silence() {
        let Bench { mut policy, now, .. } = Bench::new();
        let yields: Vec<_> = (0..50).filter(|&at| policy.handle_empty_pass(now, at * US) == Offer::Yield).collect();
        assert_eq!(yields, [15, 30, 45]);
    }

    #[test]
    fn a_crowd_gets_every_empty_pass_until_four_yields_find_no_taker() {
        let mut bench = Bench::new();
        assert!(bench.yield_for(5 * US, true));
        assert_eq!(bench.policy.handle_empty_pass(bench.now, Duration::ZERO), Offer::Yield);
        assert_eq!([(); 4].map(|()| bench.yield_for(US, false)), [true, true, true, false]);
    }

    #[test]
    fn slow_system_calls_do_not_pass_for_a_crowd() {
        let mut bench = Bench::new();
        assert!(!bench.yield_for(5 * US, false));
        assert!(bench.yield_for(5 * US, true));
        assert!((0..CHECK_EVERY).any(|_| !bench.yield_for(5 * US, false)));
    }

    #[test]
    fn ranks_that_copy_much_may_take_longer_but_not_a_long_time_slice() {
        let mut bench = Bench::new();
        let mut is_paused_by = |away, bytes_between_yields: &[u64]| {
            let mut paused_millis = 0;
            for bytes in bytes_between_yields {
                bench.bytes += bytes;
                bench.yield_for(away, true);
                paused_millis += bench.sit_out();
            }
            paused_millis > 0
        };
        assert!(!is_paused_by(1400 * US, &[1 << 20, 0, 100, 0, 0, 100].repeat(20)));
        assert!(is_paused_by(4 * MS, &[1 << 30; 3]));
        assert!(is_paused_by(1400 * US, &[100; 12]));
    }

    #[test]
    fn the_turns_of_many_ranks_on_one_core_do_not_pass_for_a_hog() {
        let is_paused = [(4, 3 * MS), (16, 3 * MS), (16, 5 * MS)].map(|(ranks_per_core, away)| {
            let mut bench = Bench { ranks_per_core, ..Bench::new() };
            bench.yield_for(away, true);
            !bench.yield_for(away, true)
        });
        assert_eq!(is_paused, [true, false, true]);
    }

    #[test]
    fn in_a_pause_a_spinner_waits_a_little_and_then_sleeps_or_yields_so_as_to_be_no_hog_itself() {
        for (spinning, then) in [(Spinning::WhereItPays, Offer::GiveUp(MS)), (Spinning::Always, Offer::Yield)] {
            let mut bench = Bench::with(spinning);
            assert_eq!([(); 2].map(|()| bench.yield_for(5 * MS, true)), [true, false]);
            let Bench { mut policy, now, .. } = bench;
            let mut offers = (0..1000).map(|at| (at, policy.handle_empty_pass(now, at * US)));
            assert_eq!(offers.find(|&(_, offer)| offer != Offer::NotYet), Some((60, then)));
        }
    }

    #[test]
    fn a_yield_in_a_pause_ends_it_unless_the_hog_is_still_there() {
        let phases = [5 * MS, 100 * US, US].map(|away| {
            let mut bench = Bench::with(Spinning::Always);
            assert_eq!([(); 2].map(|()| bench.yield_for(5 * MS, true)), [true, false]);
            bench.policy.handle_yield(Yield { start: bench.now, away, preemptions: None, bytes: 0, ranks_per_core: 1 });
            bench.policy.phase
        });
        assert_eq!(phases, [Phase::Paused, Phase::Crowded { yields_left: CROWDED_YIELDS }, Phase::Alone]);
    }

    #[test]
    fn a_hog_that_keeps_coming_back_stops_the_yielding_for_longer_each_time() {
        let mut bench = Bench::new();
        let pauses = [(); 9].map(|()| {
            bench.yield_for(5 * MS, true);
            bench.sit_out()
        });
        assert_eq!(pauses, [0, 5, 20, 45, 80, 125, 180, 200, 200]);
        bench.now += 1000 * MS;
        bench.yield_for(5 * MS, true);
        assert_eq!(bench.sit_out(), 0);
    }
}
