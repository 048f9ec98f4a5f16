//! The watchdog: tells the driver thread when the progress owner has stopped polling the links.
//!
//! ```text
//!  stopped ── the task or a caller takes over ──► running ──┐ it expires, and there were ticks:
//!     ▲                                            │  ▲     │ the period doubles, up to a limit
//!     └──── it expires, and there was no tick ─────┘  └─────┘
//! ```

use std::time::Duration;

/// Who drives a worker between its users' calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drivers {
    TaskAndThread,
    /// The thread then steps in much sooner.
    ThreadOnly,
    /// Nobody: all links end within the worker, so each caller works until nothing is left. The thread serves deadlines.
    Callers,
}

impl Drivers {
    /// The watchdog's first period. Each look interrupts a busy core for some microseconds.
    pub(super) fn first_period(self) -> Duration {
        Duration::from_micros(match self {
            Drivers::TaskAndThread | Drivers::Callers => 2000,
            Drivers::ThreadOnly => 100,
        })
    }
}

/// The longest period, in first ones.
const MOST_GROWTH: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Somebody polls. Set the timer to this.
    LookAgainIn(Duration),
    Stalled,
}

#[derive(Debug)]
pub struct Watchdog {
    first_period: Duration,
    period: Duration,
    ticks_seen: u64,
}

impl Watchdog {
    pub fn new(drivers: Drivers) -> Watchdog {
        Watchdog { first_period: drivers.first_period(), period: drivers.first_period(), ticks_seen: 0 }
    }

    /// The timer has expired. `ticks` grows while anybody polls the links.
    pub fn handle_expiry(&mut self, ticks: u64) -> Verdict {
        if std::mem::replace(&mut self.ticks_seen, ticks) == ticks {
            self.period = self.first_period;
            return Verdict::Stalled;
        }
        self.period = (self.period * 2).min(self.longest_period());
        Verdict::LookAgainIn(self.period)
    }

    pub fn longest_period(&self) -> Duration {
        self.first_period * MOST_GROWTH
    }

    /// The ticks so far were the thread's own, and say nothing of the next owner.
    pub fn ignore(&mut self, ticks: u64) {
        self.ticks_seen = ticks;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_looks_less_often_while_somebody_polls_and_starts_over_after_a_stall() {
        let mut watchdog = Watchdog::new(Drivers::TaskAndThread);
        let again = |millis| Verdict::LookAgainIn(Duration::from_millis(millis));
        let verdicts = [1, 2, 3, 3, 4].map(|ticks| watchdog.handle_expiry(ticks));
        assert_eq!(verdicts, [again(4), again(8), again(8), Verdict::Stalled, again(4)]);
    }

    #[test]
    fn the_threads_own_ticks_hide_no_stall() {
        let mut watchdog = Watchdog::new(Drivers::ThreadOnly);
        watchdog.ignore(7);
        assert_eq!(watchdog.handle_expiry(7), Verdict::Stalled);
    }
}
