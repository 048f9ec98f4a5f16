//! Copies long runs into memory that another core reads, through the cache or past it, whichever is faster just now.
//!
//! Between cores that share a cache, ordinary stores are the faster. Between cores that do not (two dies, two sockets),
//! each line has to be taken from the reader first, and streaming stores are several times as fast. Threads move, and a
//! virtual machine does not know its cores, so the choice is made by timing both.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::stream;

/// Shorter runs are not worth the fence that streaming needs.
pub const LONG_RUN_BYTES: usize = 8 << 10;
/// Runs that are timed in each way; the fastest counts, since any one may be interrupted.
const TRIALS: u32 = 3;
/// Runs from one comparison to the next, while streaming.
const STREAMING_PERIOD: u32 = 4096;
/// The same otherwise. Where streaming loses, it can take five times as long, and a comparison costs as much more.
const ORDINARY_PERIOD: u32 = 8 * STREAMING_PERIOD;
/// Untimed runs before the other way's trials: a lap of a ring, so that they meet the cache as that way leaves it.
const LAP: u32 = 65;
/// The run of a period with which the comparison starts. It comes a lap in, so that the first meets no page faults.
const FIRST_TRIAL: u32 = LAP + 8;
const COMPARISON: u32 = 2 * TRIALS + LAP;
/// Between comparisons one ordinary run in so many is timed. If `TRIALS` in a row are slow, the next comes early.
const SPOT_CHECK: u32 = 64;

#[derive(Debug, Default)]
pub struct Copier {
    streaming: bool,
    /// Counts runs within the period.
    run: u32,
    /// The best bytes per microsecond of the latest comparison: ordinary, and streaming.
    rates: [u64; 2],
    slow_checks: u32,
}

/// How to copy one run.
#[derive(Clone, Copy)]
struct Manner {
    streams: bool,
    is_timed: bool,
}

impl Copier {
    /// # Safety
    /// `to` is valid for writing `from.len()` bytes, apart from `from`.
    #[inline(never)]
    pub unsafe fn copy(&mut self, from: &[u8], to: *mut u8) {
        let Manner { streams, is_timed } = self.begin_run();
        let start = is_timed.then(|| {
            // Waiting for a source that is in no cache would slow both ways alike, and hide how they differ.
            from.iter().step_by(64).for_each(|byte| _ = black_box(*byte));
            Instant::now()
        });
        // SAFETY: passed on from the caller.
        unsafe { if streams { stream(from, to) } else { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) } }
        start.into_iter().for_each(|start| self.handle_time(streams, from.len(), start.elapsed()));
    }

    fn begin_run(&mut self) -> Manner {
        self.run = (self.run + 1) % if self.streaming { STREAMING_PERIOD } else { ORDINARY_PERIOD };
        match self.run.wrapping_sub(FIRST_TRIAL) {
            trial @ ..TRIALS => {
                self.rates = if trial == 0 { [0; 2] } else { self.rates };
                Manner { streams: self.streaming, is_timed: true }
            }
            trial @ ..COMPARISON => Manner { streams: !self.streaming, is_timed: trial >= TRIALS + LAP },
            _ => Manner { streams: self.streaming, is_timed: !self.streaming && self.run.is_multiple_of(SPOT_CHECK) },
        }
    }

    fn handle_time(&mut self, streamed: bool, len: usize, time: Duration) {
        let (rate, trial) = (len as u64 * 1000 / (time.as_nanos() as u64).max(1), self.run.wrapping_sub(FIRST_TRIAL));
        if trial >= COMPARISON {
            let [ordinary, streaming] = self.rates;
            self.slow_checks = if beats(ordinary, rate) && beats(streaming, rate) { self.slow_checks + 1 } else { 0 };
            if self.slow_checks == TRIALS {
                (self.run, self.slow_checks) = (FIRST_TRIAL - 1, 0);
            }
            return;
        }
        self.rates[usize::from(streamed)] = self.rates[usize::from(streamed)].max(rate);
        if trial == COMPARISON - 1 {
            self.streaming = beats(self.rates[1], self.rates[0]);
        }
    }
}

/// Streaming also makes the reader go to memory, so it has to win clearly.
fn beats(rate: u64, other: u64) -> bool {
    rate > 2 * other
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Copies `count` runs on a virtual clock, and returns how many were streamed.
    fn streamed(copier: &mut Copier, count: usize, micros: [u64; 2]) -> usize {
        let mut streams = || {
            let Manner { streams, is_timed } = copier.begin_run();
            if is_timed {
                copier.handle_time(streams, 64 << 10, Duration::from_micros(micros[usize::from(streams)]));
            }
            streams
        };
        (0..count).filter(|_| streams()).count()
    }

    #[test]
    fn the_copier_follows_a_reader_that_moves_away_at_once_and_one_that_comes_back_within_a_period() {
        let mut copier = Copier::default();
        assert_eq!(streamed(&mut copier, 10_000, [4, 8]), 68);
        assert!(streamed(&mut copier, 2000, [20, 8]) > 1750);
        assert!(streamed(&mut copier, 10_000, [4, 8]) < 4200);
    }

    #[test]
    fn a_slowdown_that_streaming_would_not_cure_brings_one_comparison() {
        let mut copier = Copier::default();
        streamed(&mut copier, 1000, [4, 8]);
        assert_eq!(streamed(&mut copier, 10_000, [20, 20]), 68);
    }
}
