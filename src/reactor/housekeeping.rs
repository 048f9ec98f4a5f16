//! The worker's alarm, and the upkeep that it goes off for: checking on silent hosts, and giving memory back.

use std::time::{Duration, Instant};

use super::links::LinkSet;
use crate::memory::{cache, pool::Pool};
use crate::transport::Receiver;

/// From one round to the next, while there is traffic or a link needs looking after.
const PERIOD: Duration = Duration::from_millis(250);
/// The same while the only reason is a pool or a fabric that holds too much. Nothing tells them when another process drops a view.
const POOL_PERIOD: Duration = Duration::from_secs(1);

/// What a call of [`Housekeeper::keep_house`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Round {
    NotDue,
    Busy,
    /// There was no traffic since the last round, so the engine too should free what it can.
    Idle,
}

/// All times count from the worker's birth.
#[derive(Debug)]
pub struct Housekeeper {
    born: Instant,
    pool: Pool,
    /// What the poller's alarm is set to.
    alarm: Option<Duration>,
    next_round: Option<Duration>,
    bytes_at_last_round: u64,
}

impl Housekeeper {
    pub fn new(pool: Pool) -> Housekeeper {
        Housekeeper { born: Instant::now(), pool, alarm: None, next_round: None, bytes_at_last_round: 0 }
    }

    pub fn now(&self) -> Duration {
        self.born.elapsed()
    }

    /// Silences the alarm, which has gone off. [`Housekeeper::set_alarm`] must follow.
    pub fn handle_alarm(&mut self, links: &LinkSet) {
        self.alarm = None;
        links.poller().alarm().set(Duration::ZERO);
    }

    /// Does a round if one is due. Its slow part is left among the links' jobs. `bytes` counts all of the worker's traffic.
    pub fn keep_house(
        &mut self,
        now: Duration,
        bytes: u64,
        links: &mut LinkSet,
        receiver: &mut impl Receiver,
    ) -> Round {
        if self.next_round.take_if(|due| *due <= now).is_none() {
            return Round::NotDue;
        }
        links.keep_house(receiver);
        if std::mem::replace(&mut self.bytes_at_last_round, bytes) != bytes {
            self.plan_round(now);
            links.defer(cache::age);
            return Round::Busy;
        }
        let (pool, fabric) = (self.pool.clone(), links.fabric());
        links.defer(move || {
            pool.trim();
            fabric.iter().for_each(|fabric| fabric.trim());
            cache::trim();
        });
        Round::Idle
    }

    fn plan_round(&mut self, now: Duration) {
        if self.next_round.is_none_or(|due| due > now + PERIOD) {
            self.next_round = Some(now + PERIOD);
            cache::tend();
        }
    }

    /// Has the alarm go off by the next round, and by the engine's next `deadline`.
    pub fn set_alarm(&mut self, now: Duration, bytes: u64, links: &LinkSet, deadline: Option<Duration>) {
        if links.needs_housekeeping() || bytes != self.bytes_at_last_round {
            self.plan_round(now);
        } else if self.next_round.is_none()
            && (self.pool.is_oversized() || links.fabric().is_some_and(|it| it.is_oversized()))
        {
            self.next_round = Some(now + POOL_PERIOD);
        }
        if let Some(due) = earlier(self.next_round, deadline)
            && self.alarm.is_none_or(|alarm| due < alarm)
        {
            self.alarm = Some(due);
            // Zero would clear the timer.
            links.poller().alarm().set(due.saturating_sub(now).max(Duration::from_micros(1)));
        }
    }
}

impl Drop for Housekeeper {
    fn drop(&mut self) {
        cache::abandon();
    }
}

fn earlier(one: Option<Duration>, other: Option<Duration>) -> Option<Duration> {
    one.into_iter().chain(other).min()
}
