//! Deadlines, for an engine that has no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::ids::{ConnId, ContextId, Endpoint};

/// What is to be looked at when a time has passed. Each is set at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Whether a close has moved, or should give up.
    Close(Endpoint),
    /// Whether the messages that any-source receives wait for are still arriving.
    SlowSenders(ContextId),
    /// Whether anybody still wants the messages of dropped peers.
    Leftovers,
    /// How long a rank that cannot be reached is given before it counts as lost.
    Verdict(u32),
    /// The next batch of leave records.
    Gossip,
    /// The connection to the next rank, after the last one has left.
    RingRepair,
    /// Whether somebody has taken over this rank's leave records.
    Handover,
    /// Whether a peer that drains has run out of time.
    Drain(ConnId),
    /// The next tick of all connections' heartbeats.
    Heartbeat,
}

#[derive(Debug, Default)]
pub struct Timers {
    /// Set since the time was last given. Their delays count from the next time that it is.
    unstarted: BTreeMap<Timer, Duration>,
    deadlines: BTreeMap<Timer, Duration>,
    by_deadline: BTreeSet<(Duration, Timer)>,
}

impl Timers {
    /// Replaces the timer's deadline, if it has one.
    pub fn set(&mut self, timer: Timer, delay: Duration) {
        self.cancel(timer);
        self.unstarted.insert(timer, delay);
    }

    pub fn set_unless_running(&mut self, timer: Timer, delay: Duration) {
        if !self.deadlines.contains_key(&timer) {
            self.unstarted.entry(timer).or_insert(delay);
        }
    }

    pub fn cancel(&mut self, timer: Timer) {
        self.unstarted.remove(&timer);
        if let Some(deadline) = self.deadlines.remove(&timer) {
            self.by_deadline.remove(&(deadline, timer));
        }
    }

    /// Zero while a timer waits to be told the time.
    #[inline]
    pub fn next_deadline(&self) -> Option<Duration> {
        if self.unstarted.is_empty() { self.by_deadline.first().map(|first| first.0) } else { Some(Duration::ZERO) }
    }

    /// Starts the new timers, and takes out one that has expired.
    pub fn pop_expired(&mut self, now: Duration) -> Option<Timer> {
        while let Some((timer, delay)) = self.unstarted.pop_first() {
            self.deadlines.insert(timer, now.saturating_add(delay));
            self.by_deadline.insert((now.saturating_add(delay), timer));
        }
        let &(_, timer) = self.by_deadline.first().filter(|first| first.0 <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}
