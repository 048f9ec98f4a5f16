//! Whether a rank's long parts are better read where they are, or copied by way of shared memory.
//!
//! The kernel copies once, but on some processors at less than half the speed. So now and then a rank makes a few calls
//! in each way, and times its own share of the work, without the waiting. Ranks need not choose alike.

use std::time::Duration;

/// The calls from one trial to the next.
const PERIOD: u32 = 512;
/// The first trial waits for so many, since the first calls meet page faults.
const WARM_UP: u32 = 8;
/// Calls that are timed in each way. The fastest counts, since any one may be interrupted.
const SAMPLES: u32 = 3;

/// How a rank gives the others its contribution to one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Way {
    /// Over the stage, or by messages where those are as good.
    #[default]
    Copies,
    /// Over the stage in any case, for a trial.
    Stage,
    Addresses,
    /// This rank could not read another's piece, so all must begin anew.
    Retreat,
}

#[derive(Debug, Default)]
pub(super) struct Choice {
    /// Counts calls within the period.
    call: u32,
    prefers_copies: bool,
    is_refused: bool,
    /// This trial's best bytes per second.
    stage_rate: f64,
    read_rate: f64,
    /// The time and the bytes of the running call, if it is one of a trial.
    sample: Option<(Duration, usize)>,
}

impl Choice {
    /// For a call whose parts could be read.
    pub fn begin(&mut self) -> Way {
        self.call = (self.call + 1) % PERIOD;
        let trial = self.call.wrapping_sub(WARM_UP);
        if trial == 2 * SAMPLES {
            self.prefers_copies = std::mem::take(&mut self.stage_rate) > std::mem::take(&mut self.read_rate);
        }
        self.sample = (trial < 2 * SAMPLES && !self.is_refused).then(Default::default);
        match self.sample {
            Some(_) if trial < SAMPLES => Way::Stage,
            None if self.prefers_copies || self.is_refused => Way::Copies,
            _ => Way::Addresses,
        }
    }

    pub fn is_timing(&self) -> bool {
        self.sample.is_some()
    }

    pub fn handle_time(&mut self, time: Duration) {
        self.sample.iter_mut().for_each(|sample| sample.0 += time);
    }

    /// So many more bytes have come from other ranks.
    pub fn handle_bytes(&mut self, bytes: usize) {
        self.sample.iter_mut().for_each(|sample| sample.1 += bytes);
    }

    /// The call has ended on the board.
    pub fn handle_end(&mut self, way: Way) {
        let Some((time, bytes)) = self.sample.take() else { return };
        let rate = if way == Way::Stage { &mut self.stage_rate } else { &mut self.read_rate };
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

    /// Makes `count` calls on a virtual clock, and returns in how many the parts were read.
    fn reads(choice: &mut Choice, count: usize, [copy_micros, read_micros]: [u64; 2]) -> usize {
        let mut is_read = || {
            let way = choice.begin();
            choice.handle_time(Duration::from_micros(if way == Way::Addresses { read_micros } else { copy_micros }));
            choice.handle_bytes(1 << 20);
            choice.handle_end(way);
            way == Way::Addresses
        };
        (0..count).filter(|_| is_read()).count()
    }

    #[test]
    fn nearly_all_calls_take_the_faster_way_even_if_that_changes() {
        let mut choice = Choice::default();
        assert!(reads(&mut choice, 10_000, [200, 100]) > 9900);
        assert!(reads(&mut choice, 10_000, [100, 200]) < 600);
        assert!(reads(&mut choice, 10_000, [105, 100]) > 9400);
    }

    #[test]
    fn after_one_refusal_no_part_is_read_and_no_trial_is_made() {
        let mut choice = Choice::default();
        choice.handle_refusal();
        assert!((0..2 * PERIOD).all(|_| choice.begin() == Way::Copies));
    }
}
