//! Whether a rank's long parts are better read where they are, or copied by way of the stage.
//!
//! The kernel copies once, but on some processors at less than half the speed; the stage takes more rounds, which cost
//! much where ranks share cores. So now and then a rank makes a few calls in each way, and times them. It does so for
//! each doubling of its contribution's length.
//!
//! Ranks need not choose alike, but a mixed call has the costs of both ways. So outside their trials all follow rank 0,
//! where its parts are long too.
//!
//! A call's time includes the wait for the others, since on shared cores that is when they copy. Ranks that come late by
//! varying times can spoil a trial, but only if the two ways differ by less than those times do.

use std::time::Duration;

/// The calls from one trial to the next, at least.
const PERIOD: usize = 2048;
/// The first trial waits for so many, since the first calls meet page faults.
const WARM_UP: usize = 8;
/// Calls that are timed in each way. The second fastest counts: any one may be interrupted, and one is short if its rank
/// happens to come last.
const SAMPLES: usize = 4;
/// A period is also so many times as long as the calls that warm the stage, in case that is the slower way.
const WARMINGS_IN_PERIOD: usize = 64;
/// The other way must be so many times as fast as the one that a class starts with, so that noise seldom decides.
const CLEAR_WIN: f32 = 1.1;
/// Longer contributions all count as the last class.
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

/// What, besides their length, tells calls apart. Those with either trait start on the stage, and the others with reads.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traits {
    /// Several ranks want each part, and one copy to the stage serves them all.
    pub is_shared: bool,
    /// The results are best written past the cache, which the kernel does not do.
    pub outruns_cache: bool,
}

/// What is known of the calls whose contributions are about equally long.
#[derive(Debug, Default)]
struct Class {
    /// Counts calls within the period.
    call: usize,
    /// What the last trial, or rank 0, has chosen.
    way: Option<Way>,
    /// This trial's lengths per second: first with reads, and then over the stage.
    rates: [[f32; SAMPLES]; 2],
}

/// The running call, if it had a choice.
#[derive(Debug)]
struct Running {
    class: usize,
    length: f32,
    /// If it is timed: its place among the class's rates, and its start.
    sample: Option<(usize, Duration)>,
}

#[derive(Debug)]
pub(super) struct Choice {
    /// A stage is slow until all of it has been used, and while its copier tries streaming stores for the first time. That
    /// takes so many calls of the first class.
    stage_warm_up: usize,
    /// By their traits, and then by their length.
    classes: [[Class; CLASSES]; 4],
    is_refused: bool,
    running: Option<Running>,
}

impl Choice {
    pub fn new(stage_warm_up: usize) -> Choice {
        Choice { stage_warm_up, classes: Default::default(), is_refused: false, running: None }
    }

    /// For a call whose parts together have this `length`, as a multiple of the shortest that may be read.
    pub fn begin(&mut self, length: f32, traits: Traits, now: impl FnOnce() -> Duration) -> Way {
        if self.is_refused {
            return Way::Stage;
        }
        let doublings = ((length as usize).ilog2() as usize).min(CLASSES - 1);
        let class = (usize::from(traits.is_shared) + 2 * usize::from(traits.outruns_cache)) * CLASSES + doublings;
        let Class { call, way, rates } = &mut self.classes.as_flattened_mut()[class];
        let (step, untimed) = (call.checked_sub(WARM_UP), self.stage_warm_up >> doublings);
        *call = (*call + 1) % PERIOD.max(WARMINGS_IN_PERIOD * untimed);
        let first = if traits.is_shared || traits.outruns_cache { Way::Stage } else { Way::Addresses };
        if step == Some(trial(first, untimed).count()) {
            let [read, staged] = std::mem::take(rates).map(second_greatest);
            let is_staged = if first == Way::Stage { read <= CLEAR_WIN * staged } else { staged > CLEAR_WIN * read };
            *way = Some(if is_staged { Way::Stage } else { Way::Addresses });
        }
        let (way, at) = step.and_then(|step| trial(first, untimed).nth(step)).unwrap_or((way.unwrap_or(first), None));
        self.running = Some(Running { class, length, sample: at.map(|at| (at, now())) });
        way
    }

    /// Rank 0 has chosen this `way` for the running call.
    pub fn follow(&mut self, way: Way) {
        if let Some(running) = &self.running {
            self.classes.as_flattened_mut()[running.class].way = Some(way);
        }
    }

    /// The call has ended on the board.
    pub fn handle_end(&mut self, now: impl FnOnce() -> Duration) {
        if let Some(Running { class, length, sample: Some((at, start)) }) = self.running.take() {
            self.classes.as_flattened_mut()[class].rates.as_flattened_mut()[at] =
                length / (now() - start).as_secs_f32();
        }
    }

    /// The call goes by its plan after all.
    pub fn handle_plan(&mut self) {
        self.running = None;
    }

    /// Some rank could not read.
    pub fn handle_refusal(&mut self) {
        (self.running, self.is_refused) = (None, true);
    }
}

/// The calls of a trial: each one's way, and its place among the rates if it is timed.
fn trial(first: Way, untimed: usize) -> impl Iterator<Item = (Way, Option<usize>)> {
    let reads = |count| (0..count).map(|at| (Way::Addresses, Some(at)));
    let staged = std::iter::repeat_n(None, untimed).chain((SAMPLES..2 * SAMPLES).map(Some)).map(|at| (Way::Stage, at));
    // The way that a class starts with comes second, since a program that has only just begun is slow at first.
    let (before, after) = if first == Way::Stage { (SAMPLES, 0) } else { (0, SAMPLES) };
    reads(before).chain(staged).chain(reads(after))
}

fn second_greatest(mut rates: [f32; SAMPLES]) -> f32 {
    rates.sort_unstable_by(f32::total_cmp);
    rates[SAMPLES - 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAGE_WARM_UP: usize = 8;

    /// Makes one call on a virtual clock, and says whether its parts were read.
    fn reads(choice: &mut Choice, length: f32, is_shared: bool, [stage_micros, read_micros]: [u64; 2]) -> bool {
        let is_read =
            choice.begin(length, Traits { is_shared, outruns_cache: false }, || Duration::ZERO) == Way::Addresses;
        choice.handle_end(|| Duration::from_micros(if is_read { read_micros } else { stage_micros }));
        is_read
    }

    #[test]
    fn nearly_all_calls_take_the_faster_way_even_if_that_changes() {
        for is_shared in [false, true] {
            let mut choice = Choice::new(STAGE_WARM_UP);
            let mut count = |micros| (0..40_000).filter(|_| reads(&mut choice, 1.0, is_shared, micros)).count();
            assert!(count([200, 100]) > 38_800);
            assert!(count([100, 200]) < 2400);
            assert!(count([115, 100]) > 36_800);
        }
    }

    #[test]
    fn short_long_and_shared_parts_each_take_their_own_way_and_keep_it_in_a_tie() {
        let mut choice = Choice::new(STAGE_WARM_UP);
        let clear = [(1.0, false, [100, 200]), (f32::MAX, false, [200, 100]), (1.0, true, [200, 100])];
        let tied = [(4.0, false, [95, 100]), (4.0, true, [100, 95])];
        let mut make = |&(length, is_shared, micros)| reads(&mut choice, length, is_shared, micros);
        let ways = Vec::from_iter((0..100).map(|_| Vec::from_iter(clear.iter().chain(&tied).map(&mut make))));
        assert_eq!(ways[0], [true, true, false, true, false]);
        assert_eq!(ways[30..], [[false, true, true, true, false]; 70]);
    }

    #[test]
    fn calls_that_outrun_the_cache_start_on_the_stage_and_have_trials_of_their_own() {
        let mut choice = Choice::new(STAGE_WARM_UP);
        let mut make = |(outruns_cache, [stage_micros, read_micros]): (bool, [u64; 2])| {
            let way = choice.begin(1.0, Traits { is_shared: false, outruns_cache }, || Duration::ZERO);
            choice.handle_end(|| Duration::from_micros(if way == Way::Stage { stage_micros } else { read_micros }));
            way
        };
        let ways = Vec::from_iter((0..100).map(|_| [(false, [100, 200]), (true, [200, 100])].map(&mut make)));
        assert_eq!(ways[0], [Way::Addresses, Way::Stage]);
        assert_eq!(ways[30..], [[Way::Stage, Way::Addresses]; 70]);
    }

    #[test]
    fn one_lucky_call_and_two_slow_ones_decide_nothing() {
        let mut choice = Choice::new(STAGE_WARM_UP);
        let micros = |number: usize| match number.checked_sub(WARM_UP + STAGE_WARM_UP) {
            Some(0) => [10, 100],
            Some(step) if step == SAMPLES || step == SAMPLES + 2 => [200, 9000],
            _ => [200, 100],
        };
        let ways = Vec::from_iter((0..100).map(|number| reads(&mut choice, 1.0, false, micros(number))));
        assert_eq!(ways[30..], [true; 70]);
    }

    #[test]
    fn waiting_for_a_late_rank_does_not_hide_a_greater_difference() {
        for is_shared in [false, true] {
            for (micros, is_read) in [([200, 100], true), ([100, 200], false)] {
                let mut choice = Choice::new(STAGE_WARM_UP);
                let late = |number: u64| micros.map(|micros| micros + 50 + number * 37 % 60);
                let ways = Vec::from_iter((0..100).map(|number| reads(&mut choice, 1.0, is_shared, late(number))));
                assert_eq!(ways[30..], [is_read; 70]);
            }
        }
    }

    #[test]
    fn a_slow_start_changes_nothing() {
        for (is_shared, micros) in [(false, [150, 100]), (true, [100, 150])] {
            let mut choice = Choice::new(STAGE_WARM_UP);
            let at_first = |number| micros.map(|micros| if number < WARM_UP + SAMPLES { 3 * micros } else { micros });
            let ways = Vec::from_iter((0..100).map(|number| reads(&mut choice, 1.0, is_shared, at_first(number))));
            assert_eq!(ways[30..], [!is_shared; 70]);
        }
    }

    #[test]
    fn a_stage_that_is_slow_only_while_it_is_cold_is_chosen() {
        for (length, cold_calls) in [(1.0, 128), (4.0, 32), (16.0, 8)] {
            let (mut choice, mut staged_calls) = (Choice::new(128), 0);
            for _ in 0..200 {
                let stage_micros = if staged_calls < cold_calls { 300 } else { 70 };
                staged_calls += usize::from(!reads(&mut choice, length, false, [stage_micros, 100]));
            }
            assert_eq!(staged_calls, 200 - WARM_UP - SAMPLES);
        }
    }

    #[test]
    fn a_long_stage_that_is_slower_gets_few_calls() {
        let mut choice = Choice::new(128);
        assert!((0..40_000).filter(|_| !reads(&mut choice, 1.0, false, [200, 100])).count() < 1400);
    }

    #[test]
    fn a_rank_follows_rank_0_whatever_its_own_trial_says() {
        for is_shared in [false, true] {
            for (leader, own_micros) in [(Way::Stage, [200, 100]), (Way::Addresses, [100, 200])] {
                let mut choice = Choice::new(STAGE_WARM_UP);
                let mut make = || {
                    let way = choice.begin(1.0, Traits { is_shared, outruns_cache: false }, || Duration::ZERO);
                    choice.follow(leader);
                    choice.handle_end(|| Duration::from_micros(own_micros[usize::from(way == Way::Addresses)]));
                    way
                };
                assert_eq!(Vec::from_iter((0..100).map(|_| make()))[30..], [leader; 70]);
            }
        }
    }

    #[test]
    fn after_one_refusal_no_part_is_read_and_no_trial_is_made() {
        let mut choice = Choice::new(STAGE_WARM_UP);
        choice.handle_refusal();
        assert!((0..2 * PERIOD).all(|_| choice.begin(1.0, Traits::default(), || unreachable!()) == Way::Stage));
    }
}
