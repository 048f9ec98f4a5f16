//! Whether long messages come fastest through the ring, by their receiver's read, or with both ends copying half.
//!
//! The ring copies twice, but on two cores at once and with the fastest instructions. The kernel copies once, but on
//! some processors at less than half the speed. A sender's help halves that time if it has a core to spare, and else only
//! adds system calls. So the receiver now and then times a few messages in each way. All clocks start when it takes a
//! message up, so the ring's time includes the sender's copy.
//!
//! ```text
//!  settled ── many bytes have come ──► timing halves ──► timing reads ──► timing the ring ──► settled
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
/// The same after a trial that spoke for a change to reads or to the ring, which takes two in a row.
const SHORT_PERIOD: usize = 4;
/// A way must be so many times as fast as those before it in a trial. The ring keeps both processors busy, and a read
/// cannot use a sender that becomes idle.
const CLEAR_WIN: f64 = 1.1;
/// Shorter records are not part of a long message, but for its end.
pub const LONG_RECORD_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    /// The receiver reads, and a sender that is idle writes the other half.
    Halves,
    Read,
    Ring,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Settled { bytes_left: usize },
    TimingDirect { way: Way, samples_left: u8 },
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
    last_winner: Way,
    phase: Phase,
    /// The best bytes per second of this trial, by way.
    rates: [f64; 3],
}

impl Default for Choice {
    fn default() -> Choice {
        let phase = Phase::Settled { bytes_left: WARM_UP_BYTES };
        Choice { way: Way::Halves, last_winner: Way::Halves, phase, rates: [0.0; 3] }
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

    /// Whether the sender may help with the direct copy that begins now.
    pub fn wants_help(&self) -> bool {
        match self.phase {
            Phase::TimingDirect { way, .. } => way == Way::Halves,
            _ => self.way == Way::Halves,
        }
    }

    pub fn handle_direct_copy(&mut self, len: usize, time: Duration) {
        let Phase::TimingDirect { way, samples_left } = self.phase else { return self.count(len) };
        self.take_sample(way, len, time);
        self.phase = match (way, samples_left) {
            (_, 2..) => Phase::TimingDirect { way, samples_left: samples_left - 1 },
            (Way::Halves, _) => Phase::TimingDirect { way: Way::Read, samples_left: SAMPLES },
            _ => Phase::TimingRing { samples_left: SAMPLES, declined_bytes: 0, run: None },
        };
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
                *samples_left -= u8::from(*declined_bytes > RING_WARM_UP_BYTES);
                let (is_last, trial_bytes) = (*samples_left == 0, *declined_bytes);
                self.take_sample(Way::Ring, run.arrived_bytes, now - run.start);
                if is_last {
                    self.decide(trial_bytes);
                }
            }
            _ => {}
        }
    }

    fn take_sample(&mut self, way: Way, len: usize, time: Duration) {
        let best = &mut self.rates[way as usize];
        *best = best.max(len as f64 / time.as_secs_f64());
    }

    fn count(&mut self, len: usize) {
        let Phase::Settled { bytes_left } = self.phase else { return };
        self.phase = match bytes_left.saturating_sub(len) {
            0 => Phase::TimingDirect { way: Way::Halves, samples_left: SAMPLES },
            bytes_left => Phase::Settled { bytes_left },
        };
    }

    fn decide(&mut self, trial_bytes: usize) {
        let [halves, read, ring] = std::mem::take(&mut self.rates);
        let direct = if read > CLEAR_WIN * halves { Way::Read } else { Way::Halves };
        let winner = if ring > CLEAR_WIN * halves.max(read) { Way::Ring } else { direct };
        let is_in_doubt = ![Way::Halves, self.way, self.last_winner].contains(&winner);
        let (way, period) = if is_in_doubt { (self.way, SHORT_PERIOD) } else { (winner, PERIOD) };
        (self.way, self.last_winner) = (way, winner);
        self.phase = Phase::Settled { bytes_left: trial_bytes.saturating_mul(period) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Moves `count` messages of 1 MiB on a virtual clock. Takes each way's time, and returns how many went each way.
    fn by_way(choice: &mut Choice, count: usize, micros: [u64; 3]) -> [usize; 3] {
        let (mut now, mut counts, times) = (Instant::now(), [0; 3], micros.map(Duration::from_micros));
        for _ in 0..count {
            now += Duration::from_millis(5);
            if choice.wants_offers() && choice.accepts(MIB, now) {
                let way = if choice.wants_help() { Way::Halves } else { Way::Read };
                choice.handle_direct_copy(MIB, times[way as usize]);
                counts[way as usize] += 1;
                continue;
            }
            for _ in 0..16 {
                now += times[Way::Ring as usize] / 16;
                choice.handle_record(MIB / 16, || now);
            }
            counts[Way::Ring as usize] += 1;
        }
        counts
    }

    /// The same, where the sender's help makes no difference.
    fn through_ring(choice: &mut Choice, count: usize, [direct_micros, ring_micros]: [u64; 2]) -> usize {
        by_way(choice, count, [direct_micros, direct_micros, ring_micros])[Way::Ring as usize]
    }

    #[test]
    fn each_of_the_three_ways_is_taken_while_it_is_the_fastest() {
        use Way::{Halves, Read, Ring};
        let mut choice = Choice::default();
        for fastest in [Halves, Read, Ring, Read, Halves, Ring, Halves] {
            let micros = [Halves, Read, Ring].map(|way| if way == fastest { 100 } else { 120 });
            by_way(&mut choice, 600, micros);
            assert!(by_way(&mut choice, 10_000, micros)[fastest as usize] > 9800, "{fastest:?}");
        }
    }

    #[test]
    fn the_ring_has_to_beat_reads_too_clearly_and_twice() {
        assert!(by_way(&mut Choice::default(), 10_000, [111, 102, 100])[Way::Ring as usize] < 120);
        let mut choice = Choice::default();
        assert_eq!(by_way(&mut choice, 100, [200, 100, 200])[Way::Ring as usize], 10);
        while by_way(&mut choice, 1, [200, 900, 100])[Way::Ring as usize] == 0 {}
        assert_eq!(by_way(&mut choice, 20, [200, 900, 100]), [0, 16, 4]);
    }

    #[test]
    fn help_is_not_refused_for_a_narrow_lead_or_one_disturbed_trial() {
        assert!(by_way(&mut Choice::default(), 10_000, [105, 100, 200])[Way::Read as usize] < 70);
        let mut choice = Choice::default();
        assert_eq!(by_way(&mut choice, 30, [900, 200, 200]), [22, 3, 5]);
        assert_eq!(by_way(&mut choice, 300, [100, 200, 200]), [292, 3, 5]);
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
