//! How long the worker spins before it sleeps: for as long as spinning pays.
//!
//! ```text
//!          a spin in vain           and further ones            many short sleeps
//!  full ───────────────────► less ──────────────────► none ───────────────────────► one trial in full
//!   ▲                          │                       ▲  twice as many next time          │
//!   │                          │                       └───────────── in vain ─────────────┤
//!   └───────────────── traffic came during a spin ─────────────────────────────────────────┘
//! ```
//!
//! A short sleep alone is no reason to spin. Where a hypervisor has put two virtual cores on one real core, the answer
//! always comes just after the spinner has given up, however long it spun.

use std::time::Duration;

/// A spin in vain leaves this fraction of the limit,
const SHRINKAGE: u32 = 4;
/// and none once that is less than this fraction of the longest.
const LEAST_SHARE: u32 = 32;
/// The most short sleeps between two trials, which then add under a microsecond to each.
const MOST_SLEEPS_PER_TRIAL: u32 = 512;

/// What the user has asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spinning {
    WhereItPays,
    Never,
    Always,
}

#[derive(Debug)]
pub struct Patience {
    spinning: Spinning,
    longest: Duration,
    limit: Duration,
    /// Traffic has come during a spin, since the last one that ran out.
    has_paid: bool,
    is_on_trial: bool,
    short_sleeps: u32,
    sleeps_per_trial: u32,
}

impl Patience {
    pub fn new(spinning: Spinning, longest: Duration) -> Patience {
        let limit = match spinning {
            Spinning::WhereItPays => longest,
            Spinning::Never => Duration::ZERO,
            Spinning::Always => Duration::MAX,
        };
        Patience { spinning, longest, limit, has_paid: false, is_on_trial: false, short_sleeps: 0, sleeps_per_trial: 1 }
    }

    /// How long to spin without traffic.
    #[inline]
    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// Traffic has come after a pass that found none.
    #[inline]
    pub fn handle_reward(&mut self) {
        self.has_paid = true;
    }

    /// The worker had spun up to its limit, and has then slept for this long.
    pub fn handle_sleep(&mut self, time: Duration) {
        if self.spinning != Spinning::WhereItPays {
            return;
        }
        let was_on_trial = std::mem::take(&mut self.is_on_trial);
        if std::mem::take(&mut self.has_paid) && !self.limit.is_zero() {
            (self.limit, self.short_sleeps, self.sleeps_per_trial) = (self.longest, 0, 1);
        } else if was_on_trial {
            (self.limit, self.sleeps_per_trial) =
                (Duration::ZERO, (2 * self.sleeps_per_trial).min(MOST_SLEEPS_PER_TRIAL));
        } else if !self.limit.is_zero() {
            self.limit =
                Some(self.limit / SHRINKAGE).filter(|&less| less >= self.longest / LEAST_SHARE).unwrap_or_default();
        } else if time < self.longest {
            self.short_sleeps += 1;
            if self.short_sleeps >= self.sleeps_per_trial {
                (self.limit, self.is_on_trial, self.short_sleeps) = (self.longest, true, 0);
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const US: Duration = Duration::from_micros(1);

    /// Waits `count` times, for an answer that comes `delay(limit)` after the wait began. Returns the mean time spent
    /// spinning, and the number of sleeps.
    fn wait(patience: &mut Patience, count: u32, delay: impl Fn(Duration) -> Duration) -> (Duration, u32) {
        let (mut spun, mut sleeps) = (Duration::ZERO, 0);
        for _ in 0..count {
            let (limit, delay) = (patience.limit(), delay(patience.limit()));
            spun += limit.min(delay);
            match delay.checked_sub(limit) {
                None => patience.handle_reward(),
                Some(sleep) => {
                    patience.handle_sleep(sleep);
                    sleeps += 1;
                }
            }
        }
        (spun / count, sleeps)
    }

    fn automatic() -> Patience {
        Patience::new(Spinning::WhereItPays, 250 * US)
    }

    #[test]
    fn spinning_stops_where_the_answer_only_comes_after_it() {
        assert!(wait(&mut automatic(), 10_000, |limit| limit + 20 * US).0 < US);
    }

    #[test]
    fn rare_requests_cost_three_spins_in_all() {
        assert_eq!(
            wait(&mut automatic(), 1000, |_| 1400 * US),
            ((250 * US + 250 * US / 4 + 250 * US / 16) / 1000, 1000)
        );
    }

    #[test]
    fn spinning_resumes_when_it_would_pay_again() {
        let mut patience = automatic();
        wait(&mut patience, 100, |_| 1400 * US);
        assert_eq!(wait(&mut patience, 10_000, |_| 50 * US).1, 1);
        wait(&mut patience, 10_000, |limit| limit + 20 * US);
        assert!((1..=MOST_SLEEPS_PER_TRIAL).contains(&wait(&mut patience, 10_000, |_| 50 * US).1));
    }

    #[test]
    fn pauses_between_bursts_do_not_end_it() {
        let mut patience = automatic();
        for _ in 0..100 {
            assert_eq!(wait(&mut patience, 3, |_| 200 * US).1, 0);
            wait(&mut patience, 1, |_| 5000 * US);
        }
    }

    #[test]
    fn the_users_choice_stands_whatever_happens() {
        assert_eq!(wait(&mut Patience::new(Spinning::Never, 250 * US), 1000, |_| US), (Duration::ZERO, 1000));
        assert_eq!(wait(&mut Patience::new(Spinning::Always, 250 * US), 1000, |_| 9000 * US), (9000 * US, 0));
    }
}
