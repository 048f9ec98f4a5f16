//! Whether a rank's long parts are better read where they are, or copied by way of the stage.
//!
//! The kernel copies once, but on some processors at less than half the speed; the stage takes more rounds, which cost
//! much where ranks share cores. So now and then a rank makes a few calls in each way, and times them, without the wait
//! for late ranks. It does so for each doubling of the parts' length. Ranks need not choose alike.

use std::time::Duration;

/// The calls from one trial to the next.
const PERIOD: u32 = 512;
/// The first trial waits for so many, since the first calls meet page faults.
const WARM_UP: u32 = 8;
/// Calls that are timed in each way. The fastest counts, since any one may be interrupted.
const SAMPLES: u32 = 3;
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

/// What is known of the calls whose parts are about equally long.
#[derive(Debug, Default)]
struct Class {
    /// Counts calls within the period.
    call: u32,
    prefers_stage: bool,
    /// This trial's best bytes per second.
    stage_rate: f64,
    read_rate: f64,
}

/// The running call, if it is one of a trial.
#[derive(Debug, Default)]
struct Sample {
    class: usize,
    bytes: usize,
    time: Duration,
    /// When the stopwatch was started, unless it stands.
    since: Option<Duration>,
}

#[derive(Debug, Default)]
pub(super) struct Choice {
    classes: [Class; CLASSES],
    is_refused: bool,
    sample: Option<Sample>,
}

impl Choice {
    /// For a call whose parts are so many times as long as the shortest that may be read.
    pub fn begin(&mut self, times: usize) -> Way {
        let class = (times.ilog2() as usize).min(CLASSES - 1);
        let Class { call, prefers_stage, stage_rate, read_rate } = &mut self.classes[class];
        *call = (*call + 1) % PERIOD;
        let trial = call.wrapping_sub(WARM_UP);
        if trial == 2 * SAMPLES {
            *prefers_stage = std::mem::take(stage_rate) > std::mem::take(read_rate);
        }
        self.sample = (trial < 2 * SAMPLES && !self.is_refused).then(|| Sample { class, ..Sample::default() });
        let is_staged = if self.sample.is_some() { trial < SAMPLES } else { *prefers_stage || self.is_refused };
        if is_staged { Way::Stage } else { Way::Addresses }
    }

    /// Starts the stopwatch, unless it runs already or the call is not timed.
    pub fn start_watch(&mut self, now: impl FnOnce() -> Duration) {
        self.sample.as_mut().map(|sample| sample.since.get_or_insert_with(now));
    }

    pub fn stop_watch(&mut self, now: impl FnOnce() -> Duration) {
        if let Some(Sample { time, since, .. }) = &mut self.sample {
            *time += since.take().map_or(Duration::ZERO, |since| now() - since);
        }
    }

    /// So many more bytes have come from other ranks.
    pub fn handle_bytes(&mut self, bytes: usize) {
        self.sample.iter_mut().for_each(|sample| sample.bytes += bytes);
    }

    /// The call has ended on the board.
    pub fn handle_end(&mut self, way: Way, now: impl FnOnce() -> Duration) {
        self.stop_watch(now);
        let Some(Sample { class, bytes, time, .. }) = self.sample.take() else { return };
        let Class { stage_rate, read_rate, .. } = &mut self.classes[class];
        let rate = if way == Way::Stage { stage_rate } else { read_rate };
        *rate = rate.max(bytes as f64 / time.as_secs_f64());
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes `count` calls on a virtual clock, and returns in how many the parts were read. In the calls that go over
    /// the stage, some other rank is late.
    fn reads(choice: &mut Choice, count: usize, times: usize, [stage_micros, read_micros]: [u64; 2]) -> usize {
        let mut is_read = || {
            let way = choice.begin(times);
            let (all_posted, micros) = if way == Way::Stage { (5000, stage_micros) } else { (10, read_micros) };
            choice.start_watch(|| Duration::ZERO);
            choice.stop_watch(|| Duration::from_micros(10));
            for round in 0..2 {
                choice.start_watch(|| Duration::from_micros(all_posted + round * micros / 2));
                choice.handle_bytes(1 << 20);
            }
            choice.handle_end(way, || Duration::from_micros(all_posted + micros));
            way == Way::Addresses
        };
        (0..count).filter(|_| is_read()).count()
    }

    #[test]
    fn nearly_all_calls_take_the_faster_way_even_if_that_changes() {
        let mut choice = Choice::default();
        assert!(reads(&mut choice, 10_000, 1, [200, 100]) > 9700);
        assert!(reads(&mut choice, 10_000, 1, [100, 200]) < 600);
        assert!(reads(&mut choice, 10_000, 1, [105, 100]) > 9200);
    }

    #[test]
    fn short_and_long_parts_each_take_their_own_way() {
        let mut choice = Choice::default();
        let mut both = || [reads(&mut choice, 1, 1, [100, 200]), reads(&mut choice, 1, usize::MAX, [200, 100])];
        let ways: Vec<_> = (0..100).map(|_| both()).collect();
        assert_eq!(ways[20..], [[0, 1]; 80]);
    }

    #[test]
    fn after_one_refusal_no_part_is_read_and_no_trial_is_made() {
        let mut choice = Choice::default();
        choice.handle_refusal();
        assert!((0..2 * PERIOD).all(|_| choice.begin(1) == Way::Stage));
    }
}
