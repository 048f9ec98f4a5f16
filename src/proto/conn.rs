//! The state of one connection.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;

use super::budget::RIDING_CREDIT_BYTES;
use super::close::Closing;
use super::inspect::PeerStats;
use super::services::Services;
use super::wire::{HEADER_BYTES, OVERHEAD_BYTES, WINDOW_BYTES};
use crate::{Error, ErrorKind};

/// Names a connection, and its link. The number is used again once the connection is forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(u32);

impl ConnId {
    /// Stands for every connection in a pattern.
    pub const ANY: ConnId = ConnId(u32::MAX);

    #[inline]
    pub fn new(index: usize) -> ConnId {
        ConnId(index as u32)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl Index<ConnId> for Slab<Conn> {
    type Output = Conn;

    #[inline]
    fn index(&self, id: ConnId) -> &Conn {
        &self[id.index()]
    }
}

impl IndexMut<ConnId> for Slab<Conn> {
    #[inline]
    fn index_mut(&mut self, id: ConnId) -> &mut Conn {
        &mut self[id.index()]
    }
}

#[derive(Debug)]
pub enum Phase {
    /// A rank's link is being made; sends queue.
    Dialing,
    Open,
    /// The rank is gone, and news may yet tell that it died. If none comes by the deadline, it closed.
    Absent {
        deadline: Option<Duration>,
    },
    Ended(Error),
}

/// What only the connection of a `Peer` has.
#[derive(Debug)]
pub struct PeerState {
    /// The other end's address, for errors.
    pub label: String,
    /// The other end has closed.
    pub left: bool,
    /// This end has.
    pub closing: Option<Closing>,
    /// How many handles have not been released.
    pub handles: usize,
    pub services: Services,
}

#[derive(Debug)]
pub struct Conn {
    /// The peer's id, or the rank in the job.
    pub name: usize,
    pub peer: Option<Box<PeerState>>,
    pub phase: Phase,
    /// The other end has got as far as sending `Ready`, so a silent end means that it died.
    pub heard: bool,
    pub max_message_bytes: u64,
    pub tx: Outgoing,
    pub rx: Incoming,
    /// All but `budget_bytes`, which `rx` has.
    pub stats: PeerStats,
}

/// The sending half. The `u32`s are keys of sends.
#[derive(Debug, Default)]
pub struct Outgoing {
    /// Bytes that the link has taken so far; wraps.
    pub written: u64,
    /// The frame that the link has taken only part of. Nothing else is written meanwhile.
    pub current: Option<Started>,
    /// Encoded frames without message bytes. They go before any new frame, which keeps offers in order.
    pub control: Vec<u8>,
    pub lanes: [SendLane; 2],
    /// Offered and not finished, by the id on the wire.
    pub offers: HashMap<u64, u32>,
    pub next_offer: u64,
    /// Pulled, and waiting for their data frames.
    pub bulk: VecDeque<u32>,
    /// Eager bytes since the last data frame, so that a flood of them cannot starve `bulk`.
    pub since_bulk_bytes: usize,
    /// Written, but still in the link's backlog.
    pub draining: Vec<u32>,
    /// Steps of a rendezvous that need the link, which is busy while frames are parsed.
    pub chores: Vec<super::rendezvous::Chore>,
    /// The connection is in `Outbox::dirty`.
    pub dirty: bool,
    /// The link took less than it was given.
    pub blocked: bool,
    pub has_sent: bool,
}

#[derive(Debug)]
pub struct SendLane {
    /// Not yet announced, in call order.
    pub queue: VecDeque<u32>,
    pub credit_bytes: usize,
    /// The receiver is sitting on its window.
    pub full: bool,
    /// The oldest send has found no credit, and was counted.
    pub stalled: bool,
    pub open_offers: usize,
}

impl Default for SendLane {
    fn default() -> SendLane {
        SendLane { queue: VecDeque::new(), credit_bytes: WINDOW_BYTES, full: false, stalled: false, open_offers: 0 }
    }
}

/// A frame with message bytes on its way into the link.
#[derive(Debug)]
pub struct Started {
    pub send: u32,
    pub head: [u8; HEADER_BYTES],
    pub head_sent: usize,
    /// The frame ends at this offset of the message.
    pub end: usize,
}

/// The receiving half. The `u32`s are keys of messages.
#[derive(Debug, Default)]
pub struct Incoming {
    /// The start of a header or of a control frame.
    pub partial: Vec<u8>,
    /// The message that the next `body_left` bytes belong to.
    pub body_of: u32,
    pub body_left: usize,
    pub lanes: [RecvLane; 2],
    /// Offered and not finished, by the id on the wire.
    pub offers: HashMap<u64, u32>,
    /// Ids and costs of offers that wait for room in the budget; some may have been matched since.
    pub waiting: VecDeque<(u64, usize)>,
    /// This sender's part of the receive budget.
    pub budgeted_bytes: usize,
    /// The connection is in `Budget::hungry`.
    pub hungry: bool,
    /// Its notices in `Context::Early`.
    pub early_notices: usize,
}

/// The window is the sum of the sender's credit, what is on the way, `held_bytes` and `owed_bytes`.
#[derive(Debug, Default)]
pub struct RecvLane {
    /// Taken by unasked messages for which the budget has no room.
    pub held_bytes: usize,
    /// Free again, but the sender has not been told.
    pub owed_bytes: usize,
    pub said_full: bool,
    pub open_offers: usize,
}

impl Conn {
    pub fn new(name: usize, peer: Option<Box<PeerState>>, phase: Phase, max_message_bytes: u64) -> Conn {
        Conn {
            name,
            peer,
            phase,
            heard: false,
            max_message_bytes,
            tx: Outgoing::default(),
            rx: Incoming::default(),
            stats: PeerStats::default(),
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Whether an eager message of `len` bytes would be the very next frame.
    #[inline(always)]
    pub fn may_write_eager(&self, lane: usize, len: usize) -> bool {
        let tx = &self.tx;
        len as u64 <= self.max_message_bytes
            && len + OVERHEAD_BYTES <= tx.lanes[lane].credit_bytes
            && tx.lanes[lane].queue.len() | tx.control.len() | tx.bulk.len() == 0
            && tx.current.is_none()
            && self.rx.lanes[lane].owed_bytes < RIDING_CREDIT_BYTES
            && self.is_open()
    }

    /// The link has `taken` the first bytes of such a frame.
    #[inline(always)]
    pub fn count_eager(&mut self, lane: usize, len: usize, taken: usize) {
        self.tx.lanes[lane].credit_bytes -= len + OVERHEAD_BYTES;
        self.tx.written = self.tx.written.wrapping_add(taken as u64);
        self.tx.has_sent = true;
        self.stats.sent.count(len);
    }

    /// Whether frames that are queued now may yet be written.
    pub fn is_usable(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Dialing)
    }

    /// Whether this is a `Peer` that neither end has closed or lost.
    #[inline]
    pub fn is_open_peer(&self) -> bool {
        self.is_open() && self.peer.as_ref().is_some_and(|peer| peer.closing.is_none() && !peer.left)
    }

    /// Why nothing more can pass between the two ends of a `Peer`, if that is so.
    #[inline]
    pub fn peer_dead_end(&self) -> Option<Error> {
        if self.is_open_peer() { None } else { Some(self.peer_error(self.peer.as_ref()?)) }
    }

    #[cold]
    fn peer_error(&self, peer: &PeerState) -> Error {
        match &self.phase {
            _ if peer.closing.is_some() => {
                Error::new(ErrorKind::Closed, format!("this end has closed its connection to {}", self.title()))
            }
            Phase::Ended(error) if !peer.left => error.clone(),
            _ => self.closed_by_other_end(),
        }
    }

    pub fn closed_by_other_end(&self) -> Error {
        Error::new(ErrorKind::Closed, format!("{} has closed the connection", self.title()))
    }

    /// The other end, as errors name it.
    pub fn title(&self) -> String {
        match &self.peer {
            Some(peer) => format!("peer {} ({})", self.name, peer.label),
            None => format!("rank {}", self.name),
        }
    }
}
