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
/// Laps from one comparison to the next, while streaming.
const STREAMING_PERIOD: usize = 64;
/// The same otherwise. Where streaming loses, it can take five times as long, and a comparison costs as much more.
const ORDINARY_PERIOD: usize = 8 * STREAMING_PERIOD;
/// Between comparisons one ordinary run in so many is timed. If `TRIALS` in a row are slow, the next comes early.
const SPOT_CHECK: u32 = 64;

/// ```text
/// Settled ──► TimingOwn ──► Lapping ──► TimingOther ──► Settled
/// ```
#[derive(Clone, Copy, Debug)]
enum Phase {
    Settled {
        bytes_left: usize,
    },
    TimingOwn {
        runs_left: u32,
    },
    /// The other way, untimed, so that its trials meet the cache as it leaves it.
    Lapping {
        bytes_left: usize,
    },
    TimingOther {
        runs_left: u32,
    },
}

#[derive(Debug)]
pub struct Copier {
    /// After so many bytes it writes the same memory again, at the latest.
    lap_bytes: usize,
    streaming: bool,
    phase: Phase,
    runs: u32,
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
    /// After so many laps, the first comparison is over, and the caches are as the chosen way leaves them.
    pub const SETTLING_LAPS: usize = 3;

    pub fn new(lap_bytes: usize) -> Copier {
        // The first comparison comes a lap in, so that it meets no page faults.
        let phase = Phase::Settled { bytes_left: lap_bytes };
        Copier { lap_bytes, streaming: false, phase, runs: 0, rates: [0; 2], slow_checks: 0 }
    }

    /// # Safety
    /// `to` is valid for writing `from.len()` bytes, apart from `from`.
    #[inline(never)]
    pub unsafe fn copy(&mut self, from: &[u8], to: *mut u8) {
        let Manner { streams, is_timed } = self.manner();
        let start = is_timed.then(|| {
            // Waiting for a source that is in no cache would slow both ways alike, and hide how they differ.
            from.iter().step_by(64).for_each(|byte| _ = black_box(*byte));
            Instant::now()
        });
        // SAFETY: passed on from the caller.
        unsafe { if streams { stream(from, to) } else { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) } }
        self.handle_run(from.len(), start.map(|start| start.elapsed()));
    }

    fn manner(&self) -> Manner {
        let (streams, is_timed) = match self.phase {
            Phase::Settled { .. } => (self.streaming, !self.streaming && self.runs.is_multiple_of(SPOT_CHECK)),
            Phase::TimingOwn { .. } => (self.streaming, true),
            Phase::Lapping { .. } => (!self.streaming, false),
            Phase::TimingOther { .. } => (!self.streaming, true),
        };
        Manner { streams, is_timed }
    }

    fn handle_run(&mut self, len: usize, time: Option<Duration>) {
        if let Some(time) = time {
            self.handle_rate(len as u64 * 1000 / (time.as_nanos() as u64).max(1));
        }
        self.runs = self.runs.wrapping_add(1);
        self.phase = match self.phase {
            Phase::Settled { bytes_left } if bytes_left > len && self.slow_checks < TRIALS => {
                Phase::Settled { bytes_left: bytes_left - len }
            }
            Phase::Settled { .. } => {
                (self.rates, self.slow_checks) = Default::default();
                Phase::TimingOwn { runs_left: TRIALS }
            }
            Phase::TimingOwn { runs_left: 1 } => Phase::Lapping { bytes_left: self.lap_bytes },
            Phase::TimingOwn { runs_left } => Phase::TimingOwn { runs_left: runs_left - 1 },
            Phase::Lapping { bytes_left } if bytes_left > len => Phase::Lapping { bytes_left: bytes_left - len },
            Phase::Lapping { .. } => Phase::TimingOther { runs_left: TRIALS },
            Phase::TimingOther { runs_left: 1 } => {
                self.streaming = beats(self.rates[1], self.rates[0]);
                let laps = if self.streaming { STREAMING_PERIOD } else { ORDINARY_PERIOD };
                Phase::Settled { bytes_left: laps.saturating_mul(self.lap_bytes) }
            }
            Phase::TimingOther { runs_left } => Phase::TimingOther { runs_left: runs_left - 1 },
        };
    }

    fn handle_rate(&mut self, rate: u64) {
        if let Phase::Settled { .. } = self.phase {
            let [ordinary, streaming] = self.rates;
            self.slow_checks = if beats(ordinary, rate) && beats(streaming, rate) { self.slow_checks + 1 } else { 0 };
        } else {
            let best = &mut self.rates[usize::from(self.manner().streams)];
            *best = rate.max(*best);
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
            let Manner { streams, is_timed } = copier.manner();
            copier.handle_run(16 << 10, is_timed.then(|| Duration::from_micros(micros[usize::from(streams)])));
            streams
        };
        (0..count).filter(|_| streams()).count()
    }

    #[test]
    fn the_copier_follows_a_reader_that_moves_away_at_once_and_one_that_comes_back_within_a_period() {
        let mut copier = Copier::new(1 << 20);
        assert_eq!(streamed(&mut copier, 10_000, [4, 8]), 67);
        assert!(streamed(&mut copier, 2000, [20, 8]) > 1750);
        assert!(streamed(&mut copier, 10_000, [4, 8]) < 4200);
    }

    #[test]
    fn the_other_way_is_timed_after_a_whole_lap_whatever_its_length() {
        let mut copier = Copier::new(4 << 20);
        assert_eq!(streamed(&mut copier, 10_000, [4, 8]), 256 + TRIALS as usize);
    }

    #[test]
    fn a_slowdown_that_streaming_would_not_cure_brings_one_comparison() {
        let mut copier = Copier::new(1 << 20);
        streamed(&mut copier, 1000, [4, 8]);
        assert_eq!(streamed(&mut copier, 10_000, [20, 20]), 67);
    }
}
