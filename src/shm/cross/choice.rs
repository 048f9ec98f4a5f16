//! Whether long messages come faster through the ring or straight from their sender's memory.
//!
//! The ring copies twice, but on two cores at once and with the fastest instructions. The kernel copies once, but on
//! some processors at less than half the speed. So the receiver now and then times a few messages in each way. Both
//! clocks start when it takes a message up, so the ring's time includes the sender's copy.
//!
//! ```text
//!  settled ── many bytes have come ──► timing direct copies ──► timing the ring ──► settled
//! ```

use std::time::{Duration, Instant};

/// Messages that are timed in each way. The fastest counts, since any one may be interrupted.
const SAMPLES: u8 = 3;
/// The first trial waits for this much, since the first messages meet page faults.
const WARM_UP_BYTES: usize = 16 << 20;
/// The ring's samples count once so much has gone through it, since it is slow until it is back in the caches.
const RING_WARM_UP_BYTES: usize = 2 << 20;
/// The bytes between two trials, as a multiple of those that a trial sent through the ring.
const PERIOD: usize = 96;
/// The same after a trial that spoke for a change to the ring, which takes two in a row.
const SHORT_PERIOD: usize = 4;
/// Shorter records are not part of a long message, but for its end.
pub const LONG_RECORD_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Direct,
    /// Direct, but the last trial spoke for the ring.
    DirectInDoubt,
    Ring,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Settled { bytes_left: usize },
    TimingDirect { samples_left: u8 },
    TimingRing { samples_left: u8, declined_bytes: usize, run: Option<Run> },
}

/// The declined message that is being timed.
#[derive(Clone, Copy, Debug)]
struct Run {
    start: Instant,
    message_bytes: usize,
    arrived_bytes: usize,
    /// Of those that were declined behind it.
    queued_bytes: usize,
}

impl Run {
    fn new(start: Instant, message_bytes: usize, queued_bytes: usize) -> Run {
        Run { start, message_bytes, arrived_bytes: 0, queued_bytes }
    }

    /// The next is taken to be as long, and starts as this one ends.
    fn next(self, now: Instant) -> Option<Run> {
        let len = self.queued_bytes.min(self.message_bytes);
        (len > 0).then(|| Run::new(now, len, self.queued_bytes - len))
    }
}

#[derive(Debug)]
pub struct Choice {
    way: Way,
    phase: Phase,
    /// The best bytes per second of this trial.
    direct_rate: f64,
    ring_rate: f64,
}

impl Default for Choice {
    fn default() -> Choice {
        Choice {
            way: Way::Direct,
            phase: Phase::Settled { bytes_left: WARM_UP_BYTES },
            direct_rate: 0.0,
            ring_rate: 0.0,
        }
    }
}

impl Choice {
    /// Whether the sender should offer its memory at all.
    pub fn wants_offers(&self) -> bool {
        !matches!((self.way, self.phase), (Way::Ring, Phase::Settled { .. }))
    }

    /// Whether to copy a message of `len` bytes directly. If not, it comes through the ring.
    pub fn accepts(&mut self, len: usize, now: Instant) -> bool {
        if let Phase::TimingRing { declined_bytes, run, .. } = &mut self.phase {
            *declined_bytes = declined_bytes.saturating_add(len);
            match run {
                Some(run) => run.queued_bytes = run.queued_bytes.saturating_add(len),
                None => *run = Some(Run::new(now, len, 0)),
            }
            return false;
        }
        self.wants_offers()
    }

    pub fn handle_direct_copy(&mut self, len: usize, time: Duration) {
        self.direct_rate = self.direct_rate.max(len as f64 / time.as_secs_f64());
        match &mut self.phase {
            Phase::Settled { .. } => self.count(len),
            Phase::TimingDirect { samples_left: left @ 2.. } => *left -= 1,
            Phase::TimingDirect { .. } => {
                self.phase = Phase::TimingRing { samples_left: SAMPLES, declined_bytes: 0, run: None };
            }
            Phase::TimingRing { .. } => {}
        }
    }

    /// A long record has been read from the ring.
    pub fn handle_record(&mut self, len: usize, now: impl FnOnce() -> Instant) {
        match &mut self.phase {
            Phase::Settled { .. } if self.way == Way::Ring => self.count(len),
            Phase::TimingRing { samples_left, declined_bytes, run: slot } => {
                let is_whole = |run: &mut Run| {
                    run.arrived_bytes += len;
                    run.arrived_bytes + LONG_RECORD_BYTES >= run.message_bytes
                };
                let Some(run) = slot.take_if(is_whole) else { return };
                let now = now();
                *slot = run.next(now);
                self.ring_rate = self.ring_rate.max(run.arrived_bytes as f64 / (now - run.start).as_secs_f64());
                *samples_left -= u8::from(*declined_bytes > RING_WARM_UP_BYTES);
                if let (0, trial_bytes) = (*samples_left, *declined_bytes) {
                    self.decide(trial_bytes);
                }
            }
            _ => {}
        }
    }

    fn count(&mut self, len: usize) {
        let Phase::Settled { bytes_left } = self.phase else { return };
        (self.direct_rate, self.ring_rate) = (0.0, 0.0);
        self.phase = match bytes_left.saturating_sub(len) {
            0 => Phase::TimingDirect { samples_left: SAMPLES },
            bytes_left => Phase::Settled { bytes_left },
        };
    }

    fn decide(&mut self, trial_bytes: usize) {
        // The ring keeps both processors busy, so it has to win clearly.
        let ring_wins = self.ring_rate > 1.1 * self.direct_rate;
        let (way, period) = match (ring_wins, self.way) {
            (false, _) => (Way::Direct, PERIOD),
            (true, Way::Direct) => (Way::DirectInDoubt, SHORT_PERIOD),
            (true, _) => (Way::Ring, PERIOD),
        };
        (self.way, self.phase) = (way, Phase::Settled { bytes_left: trial_bytes.saturating_mul(period) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Moves `count` messages of 1 MiB on a virtual clock, and returns how many went through the ring.
    fn through_ring(choice: &mut Choice, count: usize, [direct_micros, ring_micros]: [u64; 2]) -> usize {
        let mut now = Instant::now();
        let mut takes_ring = || {
            now += Duration::from_millis(5);
            if choice.wants_offers() && choice.accepts(MIB, now) {
                choice.handle_direct_copy(MIB, Duration::from_micros(direct_micros));
                return false;
            }
            for _ in 0..16 {
                now += Duration::from_micros(ring_micros) / 16;
                choice.handle_record(MIB / 16, || now);
            }
            true
        };
        (0..count).filter(|_| takes_ring()).count()
    }

    #[test]
    fn nearly_all_messages_take_the_faster_way_even_if_that_changes() {
        let mut choice = Choice::default();
        assert!((1..120).contains(&through_ring(&mut choice, 10_000, [100, 200])));
        assert!((9400..10_000).contains(&through_ring(&mut choice, 10_000, [200, 100])));
        assert!(through_ring(&mut choice, 10_000, [100, 200]) < 500);
    }

    #[test]
    fn one_disturbed_trial_changes_nothing() {
        let mut choice = Choice::default();
        assert_eq!(through_ring(&mut choice, 30, [900, 200]), 5);
        assert_eq!(through_ring(&mut choice, 300, [100, 200]), 5);
    }

    #[test]
    fn the_rings_time_includes_the_senders_copy() {
        let (mut choice, mut now, micros) = (Choice::default(), Instant::now(), Duration::from_micros);
        for _ in 0..1000 {
            assert!(choice.wants_offers());
            if choice.accepts(MIB, now) {
                choice.handle_direct_copy(MIB, micros(100));
            } else {
                // All of it is in the ring before the receiver, busy with a send of its own, looks again.
                now += micros(80);
                for _ in 0..16 {
                    now += micros(5);
                    choice.handle_record(MIB / 16, || now);
                }
            }
        }
    }

    #[test]
    fn a_narrow_lead_of_the_ring_is_not_enough() {
        assert!(through_ring(&mut Choice::default(), 10_000, [105, 100]) < 120);
    }
}
