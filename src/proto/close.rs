//! Orderly close of a peer or a group.
//!
//! Closing refuses whatever comes in, lets the sends and collectives that were called run to their end, and then says
//! `Left` on each connection. It is done when the other end has answered, or the link vouches for delivery.

use std::task::Waker;
use std::time::Duration;

use super::conn::Phase;
use super::scope::Context;
use super::send::SendState;
use super::wire::{Frame, Refusal};
use super::{ConnId, Deferred, Engine, Links, ScopeId};
use crate::{Error, ErrorKind, Result};

/// Something that a user can close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Peer(ConnId),
    Scope(ScopeId),
}

#[derive(Debug, Default)]
pub struct Closing {
    /// The group was dropped, not closed.
    dropped: bool,
    deadline: Option<Duration>,
    /// Connections that have not been told; `None` while collectives run.
    untold: Option<Vec<ConnId>>,
    /// Told, but not known to have got it.
    unconfirmed: Vec<ConnId>,
    result: Option<Result<()>>,
    wakers: Vec<Waker>,
}

impl Closing {
    pub fn refusal(&self) -> Refusal {
        if self.dropped { Refusal::Dropped } else { Refusal::Closed }
    }
}

impl Engine {
    fn closing_slot(&mut self, endpoint: Endpoint) -> &mut Option<Closing> {
        match endpoint {
            Endpoint::Peer(conn) => &mut self.peer_state(conn).closing,
            Endpoint::Scope(scope) => &mut self.scopes[scope].closing,
        }
    }

    fn closing(&mut self, endpoint: Endpoint) -> &mut Closing {
        self.closing_slot(endpoint).as_mut().expect("the endpoint is closing")
    }

    /// Starts to close, unless that has happened. [`Engine::settle`] does the rest.
    pub fn close(&mut self, endpoint: Endpoint) {
        self.start_closing(endpoint, false);
    }

    /// A handle is gone. With the last, an open peer closes, and an open group counts this rank as lost.
    pub fn release_handle(&mut self, endpoint: Endpoint) {
        if matches!(endpoint, Endpoint::Peer(conn) if self.unshare_peer(conn)) {
            return;
        }
        self.start_closing(endpoint, matches!(endpoint, Endpoint::Scope(_)));
        match endpoint {
            Endpoint::Peer(conn) => {
                self.peer_state(conn).handles = 0;
                self.peers.remove(&self.conns[conn].name);
            }
            Endpoint::Scope(scope) => self.scopes[scope].released = true,
        }
        self.forget_if_unused(endpoint);
    }

    fn start_closing(&mut self, endpoint: Endpoint, dropped: bool) {
        if self.closing_slot(endpoint).is_some() {
            return;
        }
        let closing = Closing { dropped, ..Closing::default() };
        let why = closing.refusal();
        *self.closing_slot(endpoint) = Some(closing);
        self.closings.push(endpoint);
        match endpoint {
            Endpoint::Peer(conn) => self.purge(why, |message| message.conn == conn),
            Endpoint::Scope(id) => {
                let scope = &self.scopes[id];
                let (context, calls, rank) = (scope.context, scope.calls_finished, scope.rank);
                if dropped && calls < scope.calls_started {
                    let text = format!("rank {rank} was lost: it dropped the group without closing it");
                    self.note_break(id, calls, Error::new(ErrorKind::PeerLost, text).with_rank(rank));
                }
                self.purge(why, |message| message.label.context == context);
            }
        }
        self.review_receives();
    }

    /// The result of closing, once there is one.
    pub fn close_result(&mut self, endpoint: Endpoint) -> Option<Result<()>> {
        self.closing(endpoint).result.clone()
    }

    /// Has `waker` woken when the close ends.
    pub fn park_close(&mut self, endpoint: Endpoint, waker: Waker) {
        self.closing(endpoint).wakers.push(waker);
        self.outbox.parked += 1;
    }

    pub fn is_close_parked_with(&self, endpoint: Endpoint, waker: &Waker) -> bool {
        let closing = match endpoint {
            Endpoint::Peer(conn) => self.conns[conn].peer.as_ref().and_then(|peer| peer.closing.as_ref()),
            Endpoint::Scope(scope) => self.scopes[scope].closing.as_ref(),
        };
        closing.is_some_and(|closing| closing.wakers.iter().any(|known| known.will_wake(waker)))
    }

    /// Wakes every parked send, receive and close.
    pub fn wake_all(&mut self) {
        self.sends.iter_mut().for_each(|(_, send)| self.outbox.wake(&mut send.owner));
        let keys: Vec<_> = self.receives.iter().map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.outbox.wake(&mut self.receives[key].owner));
        for endpoint in self.closings.clone() {
            let wakers = std::mem::take(&mut self.closing(endpoint).wakers);
            self.outbox.deferred.extend(wakers.into_iter().map(Deferred::Wake));
        }
    }

    pub(super) fn on_left_ack(&mut self, conn: ConnId, context: u64) {
        let endpoint =
            if context == 0 { Some(Endpoint::Peer(conn)) } else { self.scope_of(context).map(Endpoint::Scope) };
        if let Some(closing) = endpoint.and_then(|endpoint| self.closing_slot(endpoint).as_mut()) {
            closing.unconfirmed.retain(|&unconfirmed| unconfirmed != conn);
        }
    }

    /// A send of a group has failed: `close` reports it, if nobody else will or it was waiting for it.
    pub(super) fn note_undelivered(&mut self, context: u64, abandoned: bool, error: &Error) {
        let Some(scope) = self.scope_of(context).map(|scope| &mut self.scopes[scope]) else { return };
        if context == scope.context && error.kind() != ErrorKind::Closed && (abandoned || scope.closing.is_some()) {
            scope.undelivered.get_or_insert_with(|| error.clone());
        }
    }

    pub(super) fn advance_closings(&mut self, links: &mut impl Links, now: Duration) {
        for endpoint in std::mem::take(&mut self.closings) {
            let timeout = self.limits.close_timeout;
            let expired = now >= *self.closing(endpoint).deadline.get_or_insert(now.saturating_add(timeout));
            match self.advance_closing(links, endpoint, expired) {
                Some(result) => self.finish_closing(endpoint, result),
                None => self.closings.push(endpoint),
            }
        }
    }

    fn advance_closing(&mut self, links: &mut impl Links, endpoint: Endpoint, expired: bool) -> Option<Result<()>> {
        let (context, calls, running) = match endpoint {
            Endpoint::Peer(_) => (0, 0, false),
            Endpoint::Scope(scope) => {
                let scope = &self.scopes[scope];
                let calls = scope.broken.as_ref().map_or(u64::MAX, |broken| broken.call).min(scope.calls_finished);
                (scope.context, calls, scope.calls_finished < scope.calls_started)
            }
        };
        if let (true, Endpoint::Scope(scope)) = (running, endpoint) {
            if expired {
                let (error, call) = (self.close_timed_out("a collective"), self.scopes[scope].calls_finished);
                self.scopes[scope].undelivered = Some(error.clone());
                self.break_collectives(scope, call, error);
            }
            return None;
        }
        let dropped = self.closing(endpoint).dropped;
        let left = Frame::Left { context, dropped, calls };
        let mut untold = self.closing(endpoint).untold.take().unwrap_or_else(|| self.audience(endpoint, &left));
        let mut unconfirmed = std::mem::take(&mut self.closing(endpoint).unconfirmed);

        // `Left` comes after every announcement, and after every byte unless it must not wait for the receiver.
        let ours = |send: &&super::send::Send| match endpoint {
            Endpoint::Peer(conn) => send.conn == conn,
            Endpoint::Scope(_) => {
                send.label.context & !1 == context
                    || self.scope_of(send.label.context).is_some_and(|it| self.scopes[it].annex_of == Some(context))
            }
        };
        let unfinished = || self.sends.iter().map(|(_, send)| send).filter(ours).filter(|send| !send.is_done());
        let late = unfinished().next().map(|send| send.conn);
        let is_held_up =
            |conn| unfinished().any(|it| it.conn == conn && (!dropped || matches!(it.state, SendState::Queued)));
        let due: Vec<_> = untold.extract_if(.., |&mut conn| expired || late.is_none() || !is_held_up(conn)).collect();
        for conn in due {
            if expired {
                self.withdraw_queued(conn, endpoint, context);
            }
            self.post(conn, &left);
            self.transmit(links, conn);
            unconfirmed.push(conn);
        }
        unconfirmed.retain(|&conn| {
            self.conns[conn].is_open() && !(self.conns[conn].tx.control.is_empty() && links.undelivered(conn) == 0)
        });
        let late = late.or(unconfirmed.first().copied());
        let closing = self.closing(endpoint);
        (closing.untold, closing.unconfirmed) = (Some(untold), unconfirmed);
        match late {
            None => Some(self.verdict(endpoint)),
            Some(conn) => {
                expired.then(|| Err(self.close_timed_out(&format!("delivery to {}", self.conns[conn].title()))))
            }
        }
    }

    /// The connections to tell now. Members that connect later are told then.
    fn audience(&mut self, endpoint: Endpoint, left: &Frame) -> Vec<ConnId> {
        let id = match endpoint {
            Endpoint::Peer(conn) => return vec![conn],
            Endpoint::Scope(scope) => scope,
        };
        let (conns, scope) = (self.member_conns(id), &self.scopes[id]);
        let (collective_context, refusal) = (scope.context + 1, scope.closing.as_ref().map(Closing::refusal));
        if conns.len() + 1 < scope.members.len() {
            let mut frames = Vec::new();
            scope.broken_frame().iter().chain([left]).for_each(|frame| frame.encode(&mut frames));
            let members = scope.members.clone();
            self.job.as_mut().expect("groups exist only in a job").farewells.push((members, frames));
        }
        self.purge(refusal.unwrap_or(Refusal::Closed), |message| message.label.context == collective_context);
        conns
    }

    fn withdraw_queued(&mut self, conn: ConnId, endpoint: Endpoint, context: u64) {
        let error = self.close_timed_out("this send");
        for key in self.conns[conn].tx.lanes[0].queue.clone() {
            if matches!(endpoint, Endpoint::Peer(_)) || self.sends[key as usize].label.context == context {
                self.withdraw(key, Err(error.clone()));
            }
        }
    }

    fn close_timed_out(&self, what: &str) -> Error {
        let timeout = self.limits.close_timeout;
        Error::new(ErrorKind::TimedOut, format!("close gave up on {what} after {timeout:?} (TAGWIRE_PEER_TIMEOUT)"))
    }

    /// What a close reports that has nothing left to wait for.
    fn verdict(&self, endpoint: Endpoint) -> Result<()> {
        let error = match endpoint {
            Endpoint::Peer(conn) => match &self.conns[conn] {
                conn if conn.peer.as_ref().is_some_and(|peer| peer.left) || !conn.tx.has_sent => None,
                conn => {
                    if let Phase::Ended(error) = &conn.phase {
                        Some(error)
                    } else {
                        None
                    }
                }
            },
            Endpoint::Scope(scope) => {
                let scope = &self.scopes[scope];
                let unseen =
                    scope.broken.as_ref().filter(|broken| !scope.break_seen && broken.call < scope.calls_finished);
                let misuse = |error: &&Error| matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::InvalidInput);
                scope.undelivered.as_ref().or(unseen.map(|broken| &broken.error).filter(misuse))
            }
        };
        error.cloned().map_or(Ok(()), Err)
    }

    fn finish_closing(&mut self, endpoint: Endpoint, result: Result<()>) {
        if let Endpoint::Peer(conn) = endpoint
            && self.conns[conn].is_open()
        {
            let closed = self.conns[conn].peer_dead_end().expect("the peer is closing");
            self.end(conn, result.clone().err().unwrap_or(closed));
        }
        let closing = self.closing(endpoint);
        closing.result = Some(result);
        let wakers = std::mem::take(&mut closing.wakers);
        self.outbox.parked -= wakers.len();
        self.outbox.deferred.extend(wakers.into_iter().map(Deferred::Wake));
        self.forget_if_unused(endpoint);
    }

    fn forget_if_unused(&mut self, endpoint: Endpoint) {
        if self.closing(endpoint).result.is_none() {
            return;
        }
        let why = self.closing(endpoint).refusal();
        match endpoint {
            Endpoint::Peer(conn) if self.conns[conn].peer.as_ref().is_some_and(|peer| peer.handles == 0) => {
                self.forgotten.add(&self.conns.remove(conn.index()).stats);
            }
            Endpoint::Scope(scope) if self.scopes[scope].released => {
                let scope = self.scopes.remove(scope.index());
                let why = if scope.discarding { Refusal::Discarded } else { why };
                self.contexts.insert(scope.context, Context::Retired(why));
            }
            _ => {}
        }
    }
}
