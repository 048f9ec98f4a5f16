//! The time slice: when a task whose futures keep spinning, or keep being ready, must give its thread to other tasks.
//!
//! ```text
//!             the clock is read            it is over, and tokio's budget
//!  unstarted ──────────────────► running ─────────────────────────────────► yield due
//!     ▲  ▲                          │       does not reach this executor        │
//!     │  └── it is over, or the ────┘                                           │
//!     │      task gives up the thread                                           │
//!     └───────────────────────────── the next poll yields ──────────────────────┘
//! ```

use std::time::Duration;

use super::spin::Stretch;

/// A task gives its thread to others after this long, or timers would starve.
const LENGTH: Duration = Duration::from_micros(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Unstarted,
    Running { since: Duration },
    YieldDue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slice {
    Lasts,
    /// The next one starts afresh.
    Over,
}

#[derive(Debug)]
pub struct TimeSlice {
    length: Duration,
    phase: Phase,
}

impl TimeSlice {
    pub fn new(stretch: Stretch) -> TimeSlice {
        TimeSlice { length: stretch.of(LENGTH), phase: Phase::Unstarted }
    }

    /// The slice is `factor` times as long as usual.
    pub fn handle_time(&mut self, now: Duration, factor: u32) -> Slice {
        match self.phase {
            Phase::Unstarted => self.phase = Phase::Running { since: now },
            Phase::Running { since } if now.saturating_sub(since) < self.length * factor => {}
            Phase::Running { .. } | Phase::YieldDue => {
                self.phase = Phase::Unstarted;
                return Slice::Over;
            }
        }
        Slice::Lasts
    }

    /// The running task has given up the thread.
    pub fn end(&mut self) {
        if let Phase::Running { .. } = self.phase {
            self.phase = Phase::Unstarted;
        }
    }

    /// The slice is over, but the current poll has a result to return.
    pub fn require_yield(&mut self) {
        self.phase = Phase::YieldDue;
    }

    /// A poll begins. If the slice is over, it must yield.
    #[inline]
    pub fn handle_poll(&mut self) -> Slice {
        if !matches!(self.phase, Phase::YieldDue) {
            return Slice::Lasts;
        }
        self.phase = Phase::Unstarted;
        Slice::Over
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::Slice::{Lasts, Over};
    use super::*;

    fn at(slice: &mut TimeSlice, micros: u64) -> Slice {
        slice.handle_time(Duration::from_micros(micros), 1)
    }

    #[test]
    fn a_slice_counts_from_its_first_reading_of_the_clock() {
        let mut slice = TimeSlice::new(Stretch::NONE);
        assert_eq!([1000, 1249, 1250, 9000].map(|micros| at(&mut slice, micros)), [Lasts, Lasts, Over, Lasts]);
        slice.end();
        assert_eq!(at(&mut slice, 20_000), Lasts);
    }

    #[test]
    fn a_running_slice_can_be_lengthened() {
        let mut slice = TimeSlice::new(Stretch::NONE);
        assert_eq!(
            [0, 999, 1000].map(|micros| slice.handle_time(Duration::from_micros(micros), 4)),
            [Lasts, Lasts, Over]
        );
    }

    #[test]
    fn a_yield_that_is_due_falls_to_exactly_one_poll() {
        let mut slice = TimeSlice::new(Stretch::NONE);
        slice.require_yield();
        slice.end();
        assert_eq!([slice.handle_poll(), slice.handle_poll()], [Over, Lasts]);
    }
}
