//! Whether a rank's long parts are better read where they are, or copied by way of the stage.
//!
//! The kernel copies once, but on some processors at less than half the speed; the stage takes more rounds, which cost
//! much where ranks share cores. So now and then a rank makes a few calls in each way, and times them. It does so for
//! each kind of call and each doubling of the parts' length.
//!
//! A call's time includes the wait for the others, since on shared cores that is when they copy. Ranks that come late by
//! varying times can spoil a trial, but only if the two ways differ by less than those times do.
//!
//! Ranks need not choose alike, but a mixed call has the costs of both ways. So the call after a trial is a vote: each rank
//! posts in the way that it found faster, and then keeps to the way that more bytes took.

use std::time::Duration;

/// The calls between two trials.
const PERIOD: usize = 512;
/// The first trial waits for so many, since the first calls meet page faults.
const WARM_UP: usize = 8;
/// Calls that are timed in each way. The second fastest counts: the first meets cold caches, any one may be interrupted,
/// and one is short if its rank happens to come last.
const SAMPLES: usize = 4;
/// A stage that has been idle is slow until each layer has been used. That takes at most so many calls of the first two
/// classes, and half as many of each further one.
const STAGE_WARM_UP: usize = 8;
/// Longer parts all count as the last class.
const CLASSES: usize = 10;

/// How a rank gives the others its contribution to one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Way {
    #[default]
    Stage,
    Addresses,
    /// This rank could not read another's piece, so all must begin anew.
    Retreat,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Settled { calls_left: usize },
    TimingUsual { sample: usize },
    WarmingOther { calls_left: usize },
    TimingOther { sample: usize },
    Voting,
}

/// What is known of the calls of one kind whose parts are about equally long.
#[derive(Clone, Copy, Debug)]
struct Class {
    /// Of the latest call.
    phase: Phase,
    prefers_stage: bool,
    /// This trial's bytes per second.
    usual_rates: [f32; SAMPLES],
    other_rates: [f32; SAMPLES],
}

impl Class {
    fn new(prefers_stage: bool) -> Class {
        let phase = Phase::Settled { calls_left: WARM_UP };
        Class { phase, prefers_stage, usual_rates: [0.0; SAMPLES], other_rates: [0.0; SAMPLES] }
    }

    /// Goes on to the next call, and says whether that takes the stage.
    fn advance(&mut self, stage_warm_up: usize) -> bool {
        self.phase = match self.phase {
            Phase::Settled { calls_left: 0 } => Phase::TimingUsual { sample: 0 },
            Phase::Settled { calls_left } => Phase::Settled { calls_left: calls_left - 1 },
            Phase::TimingUsual { sample } if sample + 1 < SAMPLES => Phase::TimingUsual { sample: sample + 1 },
            Phase::TimingUsual { .. } if self.prefers_stage || stage_warm_up == 0 => Phase::TimingOther { sample: 0 },
            Phase::TimingUsual { .. } => Phase::WarmingOther { calls_left: stage_warm_up - 1 },
            Phase::WarmingOther { calls_left: 0 } => Phase::TimingOther { sample: 0 },
            Phase::WarmingOther { calls_left } => Phase::WarmingOther { calls_left: calls_left - 1 },
            Phase::TimingOther { sample } if sample + 1 < SAMPLES => Phase::TimingOther { sample: sample + 1 },
            Phase::TimingOther { .. } => Phase::Voting,
            Phase::Voting => Phase::Settled { calls_left: PERIOD },
        };
        let takes_other_way = match self.phase {
            Phase::Settled { .. } | Phase::TimingUsual { .. } => false,
            Phase::WarmingOther { .. } | Phase::TimingOther { .. } => true,
            Phase::Voting => second_greatest(self.other_rates) > second_greatest(self.usual_rates),
        };
        self.prefers_stage != takes_other_way
    }
}

/// The running call, if it is one of a trial.
#[derive(Debug)]
struct Sample {
    class: usize,
    start: Duration,
    staged_bytes: usize,
    read_bytes: usize,
}

#[derive(Debug)]
pub(super) struct Choice {
    /// Those of shared parts come second.
    classes: [Class; 2 * CLASSES],
    is_refused: bool,
    sample: Option<Sample>,
}

impl Default for Choice {
    fn default() -> Choice {
        Choice { classes: std::array::from_fn(|class| Class::new(class >= CLASSES)), is_refused: false, sample: None }
    }
}

impl Choice {
    /// For a call whose parts are so many `times` as long as the shortest that may be read. A part `is_shared` if several
    /// ranks want it. Such parts start on the stage, where one copy serves them all.
    pub fn begin(&mut self, times: usize, is_shared: bool, now: impl FnOnce() -> Duration) -> Way {
        if self.is_refused {
            return Way::Stage;
        }
        let doublings = (times.ilog2() as usize).min(CLASSES - 1);
        let class = doublings + if is_shared { CLASSES } else { 0 };
        let is_staged = self.classes[class].advance(STAGE_WARM_UP >> doublings.saturating_sub(1));
        let is_settled = matches!(self.classes[class].phase, Phase::Settled { .. });
        self.sample = (!is_settled).then(|| Sample { class, start: now(), staged_bytes: 0, read_bytes: 0 });
        if is_staged { Way::Stage } else { Way::Addresses }
    }

    /// All have posted, this rank included, and their parts have so many bytes in each way.
    pub fn handle_posts(&mut self, staged_bytes: usize, read_bytes: usize) {
        if let Some(sample) = &mut self.sample {
            (sample.staged_bytes, sample.read_bytes) = (staged_bytes, read_bytes);
        }
    }

    /// The call has ended on the board.
    pub fn handle_end(&mut self, now: impl FnOnce() -> Duration) {
        let Some(Sample { class, start, staged_bytes, read_bytes }) = self.sample.take() else { return };
        let class = &mut self.classes[class];
        let rate = (staged_bytes as f32 + read_bytes as f32) / (now() - start).as_secs_f32();
        match class.phase {
            Phase::TimingUsual { sample } => class.usual_rates[sample] = rate,
            Phase::TimingOther { sample } => class.other_rates[sample] = rate,
            Phase::Voting if staged_bytes != read_bytes => class.prefers_stage = staged_bytes > read_bytes,
            _ => {}
        }
    }

    /// The call goes by its plan after all.
    pub fn handle_plan(&mut self) {
        self.sample = None;
    }

    /// Some rank could not read.
    pub fn handle_refusal(&mut self) {
        (self.sample, self.is_refused) = (None, true);
    }
}

fn second_greatest(mut rates: [f32; SAMPLES]) -> f32 {
    rates.sort_unstable_by(f32::total_cmp);
    rates[SAMPLES - 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes one call of all `ranks` on a virtual clock, and returns how many of them had their parts read. `micros` gives
    /// a rank's time over the stage and with reads.
    fn call(ranks: &mut [Choice], times: usize, is_shared: bool, micros: impl Fn(usize) -> [u64; 2]) -> usize {
        let ways = Vec::from_iter(ranks.iter_mut().map(|choice| choice.begin(times, is_shared, || Duration::ZERO)));
        let readers = ways.iter().filter(|&&way| way == Way::Addresses).count();
        for (rank, choice) in ranks.iter_mut().enumerate() {
            choice.handle_posts((ways.len() - readers) << 20, readers << 20);
            choice.handle_end(|| Duration::from_micros(micros(rank)[usize::from(ways[rank] != Way::Stage)]));
        }
        readers
    }

    fn ranks(count: usize) -> Vec<Choice> {
        Vec::from_iter((0..count).map(|_| Choice::default()))
    }

    #[test]
    fn nearly_all_calls_take_the_faster_way_even_if_that_changes() {
        for is_shared in [false, true] {
            let mut ranks = ranks(1);
            let mut reads = |micros| (0..10_000).map(|_| call(&mut ranks, 1, is_shared, |_| micros)).sum::<usize>();
            assert!(reads([200, 100]) > 9700);
            assert!(reads([100, 200]) < 600);
            assert!(reads([105, 100]) > 9200);
        }
    }

    #[test]
    fn short_long_and_shared_parts_each_take_their_own_way() {
        let mut ranks = ranks(1);
        let classes = [(1, false, [100, 200]), (usize::MAX, false, [200, 100]), (1, true, [200, 100])];
        let mut each = || classes.map(|(times, is_shared, micros)| call(&mut ranks, times, is_shared, |_| micros));
        let ways: Vec<_> = (0..100).map(|_| each()).collect();
        assert_eq!(ways[0], [1, 1, 0]);
        assert_eq!(ways[30..], [[0, 1, 1]; 70]);
    }

    #[test]
    fn one_lucky_call_and_two_slow_ones_decide_nothing() {
        let mut ranks = ranks(1);
        let micros = |number: usize| match number.checked_sub(WARM_UP) {
            Some(0 | 2) => [200, 9000],
            Some(step) if step == SAMPLES + STAGE_WARM_UP => [10, 100],
            _ => [200, 100],
        };
        let ways = Vec::from_iter((0..100).map(|number| call(&mut ranks, 1, false, |_| micros(number))));
        assert_eq!(ways[30..], [1; 70]);
    }

    #[test]
    fn a_stage_that_is_slow_only_while_it_is_cold_is_chosen() {
        let (mut ranks, mut staged_calls) = (ranks(1), 0);
        for _ in 0..100 {
            let stage_micros = if staged_calls < STAGE_WARM_UP { 300 } else { 70 };
            staged_calls += 1 - call(&mut ranks, 1, false, |_| [stage_micros, 100]);
        }
        assert_eq!(staged_calls, 100 - WARM_UP - SAMPLES);
    }

    #[test]
    fn ranks_that_disagree_follow_the_majority_and_in_a_tie_stay_as_they_were() {
        for (size, for_stage, readers) in [(5, 2, 5), (5, 3, 0), (2, 1, 2)] {
            let mut ranks = ranks(size);
            let micros = |rank| if rank < for_stage { [99, 100] } else { [100, 99] };
            let ways = Vec::from_iter((0..100).map(|_| call(&mut ranks, 1, false, micros)));
            assert_eq!(ways[30..], [readers; 70]);
        }
    }

    #[test]
    fn after_one_refusal_no_part_is_read_and_no_trial_is_made() {
        let mut choice = Choice::default();
        choice.handle_refusal();
        assert!((0..2 * PERIOD).all(|_| choice.begin(1, false, || unreachable!()) == Way::Stage));
    }
}
