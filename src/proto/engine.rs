//! The engine's state, and the life of its connections.

use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;

use super::budget::Budget;
use super::conn::{Conn, Incoming, Outgoing, PeerState, Phase};
use super::matching::{Posted, Unexpected};
use super::message::Message;
use super::receive::Receive;
use super::scope::{Context, Job, Scope};
use super::send::Send;
use super::table::Table;
use super::wire::{Frame, MAX_EAGER_BYTES};
use super::{ConnId, Endpoint, Links, Outbox, PeerStats, Request, ScopeId};
use crate::memory::Storage;
use crate::{Error, ErrorKind};

/// How long news of a death may take to follow a refused connection.
const ABSENCE_GRACE: Duration = Duration::from_millis(300);

/// The settings that the engine obeys.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub eager_bytes: usize,
    pub budget_bytes: usize,
    pub close_timeout: Duration,
}

/// Where a message goes, or may come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// A peer, or for a receive [`ConnId::ANY`], in one of the peers' contexts.
    Peer {
        conn: ConnId,
        context: u64,
    },
    Member {
        scope: ScopeId,
        rank: usize,
    },
    AnyMember {
        scope: ScopeId,
    },
}

/// The protocol state of one worker.
#[derive(Debug)]
pub struct Engine {
    pub outbox: Outbox,
    /// The working buffers of collectives, which parts refer to by key.
    pub arena: Slab<Storage>,
    pub(super) limits: Limits,
    pub(super) conns: Slab<Conn>,
    pub(super) sends: Slab<Send>,
    pub(super) receives: Table<Receive>,
    pub(super) messages: Slab<Message>,
    pub(super) posted: Posted,
    pub(super) unexpected: Unexpected,
    /// Receives that only look, and are not in `posted`.
    pub(super) probes: Vec<u32>,
    /// Orders receives, arrivals and deaths; 64 bits last for centuries.
    pub(super) clock: u64,
    pub(super) budget: Budget,
    pub(super) job: Option<Job>,
    pub(super) scopes: Slab<Scope>,
    /// By the even context of each group that this rank knows or has heard of.
    pub(super) contexts: HashMap<u64, Context>,
    /// Closes that have not ended.
    pub(super) closings: Vec<Endpoint>,
    pub(super) absent: Vec<ConnId>,
    /// The peers that have a handle, by id.
    pub(super) peers: HashMap<usize, ConnId>,
    /// The figures of the connections that are no longer in `conns`.
    pub(super) forgotten: PeerStats,
    next_peer_id: usize,
}

impl Engine {
    pub fn new(limits: Limits) -> Engine {
        Engine {
            outbox: Outbox::default(),
            arena: Slab::new(),
            limits: Limits { eager_bytes: limits.eager_bytes.min(MAX_EAGER_BYTES), ..limits },
            conns: Slab::new(),
            sends: Slab::new(),
            receives: Table::default(),
            messages: Slab::new(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            probes: Vec::new(),
            clock: 0,
            budget: Budget::default(),
            job: None,
            scopes: Slab::new(),
            contexts: HashMap::default(),
            closings: Vec::new(),
            absent: Vec::new(),
            peers: HashMap::default(),
            forgotten: PeerStats::default(),
            next_peer_id: 0,
        }
    }

    #[inline]
    pub(super) fn next_order(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Adds the connection of a new `Peer`, whose link is ready.
    pub fn add_peer(&mut self, label: String, max_message_bytes: u64) -> ConnId {
        let peer = Box::new(PeerState { label, left: false, closing: None, handles: 1, services: Default::default() });
        let conn =
            ConnId::new(self.conns.insert(Conn::new(self.next_peer_id, Some(peer), Phase::Open, max_message_bytes)));
        self.peers.insert(self.next_peer_id, conn);
        self.next_peer_id += 1;
        conn
    }

    /// The peer's id, or the rank in the job, at the other end.
    pub fn name_of(&self, conn: ConnId) -> usize {
        self.conns[conn].name
    }

    /// The link to `job_rank` is ready. `None` means that it comes too late, and should be dropped.
    pub fn attach_rank(&mut self, job_rank: usize, max_message_bytes: u64) -> Option<ConnId> {
        let id = self.job.as_ref()?.conns.get(job_rank)?.unwrap_or_else(|| self.add_rank(job_rank));
        let conn = &mut self.conns[id];
        if !matches!(conn.phase, Phase::Dialing) {
            return None;
        }
        (conn.phase, conn.max_message_bytes) = (Phase::Open, max_message_bytes);
        self.brief(id);
        self.post(id, &Frame::Ready);
        Some(id)
    }

    /// Nobody listens where `job_rank` did.
    pub fn rank_absent(&mut self, job_rank: usize) {
        if let Some(conn) = self.dialing(job_rank) {
            self.mark_absent(conn);
        }
    }

    /// No link to `job_rank` can be made.
    pub fn rank_unreachable(&mut self, job_rank: usize, error: Error) {
        if let Some(conn) = self.dialing(job_rank) {
            self.end(conn, error);
        }
    }

    /// Ends the connections to all other ranks, made or not.
    pub fn abandon_job(&mut self, error: &Error) {
        let Some(job) = &self.job else { return };
        let own = job.rank as usize;
        for job_rank in (0..job.conns.len()).filter(|&job_rank| job_rank != own) {
            let conn = self.job().conns[job_rank].unwrap_or_else(|| self.add_rank(job_rank));
            if self.conns[conn].is_usable() {
                self.end(conn, error.clone());
            }
        }
    }

    fn dialing(&self, job_rank: usize) -> Option<ConnId> {
        let conn = (*self.job.as_ref()?.conns.get(job_rank)?)?;
        matches!(self.conns[conn].phase, Phase::Dialing).then_some(conn)
    }

    /// The link has ended, and all that it carried was received. `cause` completes "… was lost: ".
    pub fn link_ended(&mut self, id: ConnId, cause: &str) {
        let Some(conn) = self.conns.get(id.index()).filter(|conn| conn.is_open()) else { return };
        if conn.peer.is_none() && !conn.heard {
            self.outbox.requests.push_back(Request::HangUp(id));
            return self.mark_absent(id);
        }
        self.end(id, Error::new(ErrorKind::PeerLost, format!("{} was lost: {cause}", conn.title())));
    }

    fn mark_absent(&mut self, conn: ConnId) {
        self.conns[conn].phase = Phase::Absent { deadline: None };
        self.absent.push(conn);
        self.member_absent(conn);
    }

    /// Ends a connection for good, and fails what needs it.
    #[cold]
    pub(super) fn end(&mut self, id: ConnId, error: Error) {
        let conn = &mut self.conns[id];
        if error.kind() == ErrorKind::Closed || conn.peer.as_ref().is_some_and(|peer| peer.left) {
            tracing::debug!(to = conn.title(), "connection closed");
        } else {
            tracing::info!(to = conn.title(), %error, "connection ended");
        }
        if matches!(std::mem::replace(&mut conn.phase, Phase::Ended(error.clone())), Phase::Open) {
            self.outbox.requests.push_back(Request::HangUp(id));
        }
        self.finish_acknowledged(id);
        self.drop_unfinished_messages(id);
        if self.conns[id].peer.is_none() {
            self.member_ended(id, &error);
        }
        self.fail_sends(id, |_| true);
        self.review_receives();
        let conn = &mut self.conns[id];
        conn.tx = Outgoing { written: conn.tx.written, has_sent: conn.tx.has_sent, ..Outgoing::default() };
        conn.rx = Incoming { offers: HashMap::default(), ..std::mem::take(&mut conn.rx) };
    }

    /// Queues a frame that carries no message bytes.
    pub(super) fn post(&mut self, conn: ConnId, frame: &Frame) {
        if self.conns[conn].is_usable() {
            frame.encode(&mut self.conns[conn].tx.control);
            self.mark_dirty(conn);
        }
    }

    #[inline]
    pub(super) fn mark_dirty(&mut self, conn: ConnId) {
        if !std::mem::replace(&mut self.conns[conn].tx.dirty, true) {
            self.outbox.dirty.push(conn);
        }
    }

    /// Whether [`Engine::settle`] has something to do that no later event would bring up.
    #[inline]
    pub fn wants_settling(&self) -> bool {
        self.budget.admission_due
    }

    /// Whether [`Engine::settle`] must be called from time to time, even if nothing happens.
    #[inline]
    pub fn has_deadlines(&self) -> bool {
        !self.closings.is_empty() || !self.absent.is_empty()
    }

    /// Does what is best left until the rush is over: pulls unasked messages, which their receive may have been about
    /// to take directly, and advances closes. `now` counts from any fixed moment.
    pub fn settle(&mut self, links: &mut impl Links, now: Duration) {
        self.admit();
        for conn in std::mem::take(&mut self.absent) {
            let Phase::Absent { deadline } = &mut self.conns[conn].phase else { continue };
            if now < *deadline.get_or_insert(now + ABSENCE_GRACE) {
                self.absent.push(conn);
            } else {
                self.end(conn, self.conns[conn].closed_by_other_end());
            }
        }
        self.advance_closings(links, now);
    }

    /// Frees the tables that a past burst left empty.
    pub fn trim(&mut self) {
        self.sends.shrink_to_fit();
        self.receives.shrink_to_fit();
        self.messages.shrink_to_fit();
        if self.posted.is_empty() {
            self.posted = Posted::default();
        }
        if self.unexpected.is_empty() {
            self.unexpected = Unexpected::default();
        }
    }
}
