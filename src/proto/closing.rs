//! The part of a close that makes sure of delivery, for a peer or a group alike.
//!
//! On each connection it waits for the sends that were called, and then says `Left`. The connection is done with when
//! the other end has answered, or the link vouches for delivery. The close gives up only after a whole timeout in which
//! nothing has moved.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::connection::Connections;
use super::ids::{ConnId, Endpoint, WaiterId};
use super::link::Links;
use super::output::Output;
use super::timers::Timer;
use super::wire::{Frame, Leaving, Refusal, context};
use crate::{Error, ErrorKind, Result};

/// No event tells that a link has delivered, so a close looks: soon at first, and then less and less often.
const FIRST_CHECK: Duration = Duration::from_millis(1);
const LONGEST_CHECK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// Nothing has to go there, so it is told only if it is open.
    Optional,
    Untold,
    Told,
    Acknowledged,
}

#[derive(Debug)]
pub struct Closing {
    endpoint: Endpoint,
    how: Leaving,
    /// The contexts on the wire whose sends it covers. `Left` names the first.
    contexts: RangeInclusive<u64>,
    /// The collectives that had finished, for `Left`.
    calls: u64,
    pending: BTreeMap<ConnId, Step>,
    has_confirmation: bool,
    timeout: Duration,
    check_interval: Duration,
    /// A measure of progress, and since when it has had this value.
    progress: Option<(u64, Duration)>,
    result: Option<Result<()>>,
    waiters: Vec<WaiterId>,
}

impl Closing {
    pub fn start(
        out: &mut Output,
        endpoint: Endpoint,
        how: Leaving,
        contexts: RangeInclusive<u64>,
        timeout: Duration,
    ) -> Closing {
        out.closes += 1;
        out.timers.set(Timer::Close(endpoint), FIRST_CHECK);
        let (pending, progress, result, waiters) = Default::default();
        Closing {
            endpoint,
            how,
            contexts,
            calls: 0,
            has_confirmation: false,
            pending,
            timeout,
            check_interval: FIRST_CHECK,
            progress,
            result,
            waiters,
        }
    }

    pub fn how(&self) -> Leaving {
        self.how
    }

    pub fn refusal(&self) -> Refusal {
        if self.how == Leaving::Dropped { Refusal::Dropped } else { Refusal::Closed }
    }

    pub fn left_frame(&self) -> Frame {
        Frame::Left { context: *self.contexts.start(), how: self.how, calls: self.calls }
    }

    /// Names the connections to tell. Unless it must reach `all`, one that is still being made is waited for only if it
    /// has sends to deliver.
    pub fn set_audience(
        &mut self,
        conns: &mut Connections,
        links: &mut impl Links,
        audience: &[ConnId],
        calls: u64,
        all: bool,
    ) {
        self.calls = calls;
        for &conn in audience {
            self.pending.insert(conn, if all { Step::Untold } else { Step::Optional });
            self.advance(conns, links, conn);
        }
    }

    /// Whether the connection is still to be told, or to confirm that it was.
    pub fn waits_for(&self, conn: ConnId) -> bool {
        self.pending.contains_key(&conn)
    }

    pub fn pending(&self) -> impl Iterator<Item = ConnId> {
        self.pending.keys().copied()
    }

    pub fn on_ack(&mut self, conn: ConnId) {
        if let Some(step @ Step::Told) = self.pending.get_mut(&conn) {
            (*step, self.has_confirmation) = (Step::Acknowledged, true);
        }
    }

    /// Whether any other end has confirmed that it has had everything.
    pub fn has_confirmation(&self) -> bool {
        self.has_confirmation
    }

    /// Takes the next steps on one connection.
    pub fn advance(&mut self, conns: &mut Connections, links: &mut impl Links, id: ConnId) {
        let Some(mut step) = self.pending.remove(&id) else { return };
        let (conn, has_unfinished) = (&conns[id], conns[id].has_unfinished(&self.contexts));
        if conn.has_ended() || (step == Step::Optional && !conn.is_open() && !has_unfinished) {
            return;
        }
        // A rank that drops its group is lost at once, though what it had sent may still be pulled.
        let is_held_up = if self.how == Leaving::Dropped { conn.has_queued(&self.contexts) } else { has_unfinished };
        if matches!(step, Step::Optional | Step::Untold) && conn.is_open() && !is_held_up {
            conns.post(id, &self.left_frame());
            (step, self.check_interval) = (Step::Told, FIRST_CHECK);
            conns.out().timers.set(Timer::Close(self.endpoint), FIRST_CHECK);
        }
        let is_delivered = match step {
            Step::Optional | Step::Untold => false,
            // The answer to a dropped group's `Left` may have come before the last of its data left.
            Step::Acknowledged if self.how == Leaving::Closed => true,
            _ => conns[id].is_open() && conns.undelivered(links, id) == 0 && !conns[id].has_unfinished(&self.contexts),
        };
        if !is_delivered {
            self.pending.insert(id, step);
        }
    }

    /// The close's timer has expired. Says whether nothing has moved for the whole timeout; `other_progress` changes
    /// whenever something else does that the close waits for.
    pub fn check(
        &mut self,
        conns: &mut Connections,
        links: &mut impl Links,
        now: Duration,
        other_progress: u64,
    ) -> bool {
        self.check_interval = (2 * self.check_interval).min(LONGEST_CHECK).min(self.timeout / 8).max(FIRST_CHECK);
        conns.out().timers.set(Timer::Close(self.endpoint), self.check_interval);
        let mut progress = other_progress;
        for conn in self.pending().collect::<Vec<_>>() {
            self.advance(conns, links, conn);
            let in_link = match self.pending.get(&conn) {
                None => continue,
                Some(Step::Told) if conns[conn].is_open() => conns.undelivered(links, conn) as u64,
                Some(_) => 0,
            };
            // Mixed, so that one count going up does not hide another going down.
            progress = (progress ^ conns[conn].progress(&self.contexts)).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ in_link;
        }
        if self.progress.is_none_or(|(known, _)| known != progress) {
            self.progress = Some((progress, now));
        }
        self.progress.is_some_and(|(_, since)| now - since >= self.timeout)
    }

    pub fn timed_out(&self, what: &str) -> Error {
        let text = format!(
            "close gave up on {what}, where nothing moved for {:?} (TAGWIRE_CLOSE_TIMEOUT, by default \
             TAGWIRE_PEER_TIMEOUT)",
            self.timeout
        );
        Error::new(ErrorKind::TimedOut, text)
    }

    /// The error of a close that gives up now, if it waits for any connection.
    pub fn give_up_error(&self, conns: &Connections) -> Option<Error> {
        self.pending().next().map(|conn| self.timed_out(&format!("delivery to {}", conns[conn].title())))
    }

    /// Withdraws a group's unfinished sends, and tells each receiver that misses some. Returns the connections on
    /// which that has ended the group's shuffles too.
    pub fn give_up_sends(&mut self, conns: &mut Connections, error: &Error) -> Vec<ConnId> {
        let (first, last, mut without_shuffles) = (*self.contexts.start(), *self.contexts.end(), Vec::new());
        for (conn, step) in std::mem::take(&mut self.pending) {
            if last != first && context::is_shuffles(last) && conns[conn].has_unfinished(&(last..=last)) {
                conns.post(conn, &Frame::Left { context: last, how: Leaving::GaveUp, calls: 0 });
                without_shuffles.push(conn);
            }
            if conns[conn].has_unfinished(&self.contexts) {
                conns.post(conn, &Frame::Left { context: first, how: Leaving::GaveUp, calls: self.calls });
                conns.withdraw_all(conn, &self.contexts, error);
            } else if matches!(step, Step::Optional | Step::Untold) {
                conns.post(conn, &self.left_frame());
            }
        }
        without_shuffles
    }

    pub fn finish(&mut self, out: &mut Output, result: Result<()>) {
        self.pending.clear();
        self.result = Some(result);
        out.closes -= 1;
        out.timers.cancel(Timer::Close(self.endpoint));
        out.woken.append(&mut self.waiters);
    }

    pub fn result(&self) -> Option<&Result<()>> {
        self.result.as_ref()
    }

    pub fn park(&mut self, waiter: WaiterId) {
        if !self.waiters.contains(&waiter) {
            self.waiters.push(waiter);
        }
    }
}
