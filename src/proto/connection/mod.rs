//! Connections. Each owns its parser, its queues of sends, its credit in both directions, and its transfers under way,
//! so that ending one touches nothing of another's.

pub mod heartbeat;
mod parser;
mod queues;
mod send;
mod sender;
mod table;
mod tickets;
mod unanswered;
mod window;

use std::ops::RangeInclusive;

use foldhash::HashMap;

pub use self::send::{Body, Outgoing, SendTicket};
pub use self::table::Connections;
pub use self::unanswered::Unanswered;
use self::{heartbeat::Heartbeat, parser::Parser, sender::Sender, window::Window};
use super::ids::{InboxId, MessageId};
use super::stats::{PeerStats, Traffic};
use super::wire::{ANY_COLLECTIVE_BYTES, Lane, Version, context};
use crate::{Error, ErrorKind};

/// More unwritten control frames than honest traffic can cause: the other end provokes answers and reads none.
pub const MAX_CONTROL_BACKLOG_BYTES: usize = 16 << 20;

/// Who is at the other end.
#[derive(Debug)]
pub enum Remote {
    /// With its id, and its address for errors.
    Peer(usize, String),
    Rank(u32),
}

#[derive(Debug)]
pub enum Phase {
    /// A rank's link is being made; sends queue.
    Dialing,
    Open,
    /// A rank's link broke before the rank took it into use. Sends queue until it is known what became of that rank.
    Broken,
    Ended(Error),
}

/// What the two ends have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Agreement {
    pub version: Version,
    pub max_message_bytes: u64,
}

impl Agreement {
    /// Whether a message in `context` may have `len` bytes.
    #[inline(always)]
    pub fn allows(&self, context: u64, len: u64) -> bool {
        len <= self.max_message_bytes || (context::is_collectives(context) && len <= ANY_COLLECTIVE_BYTES as u64)
    }
}

#[derive(Debug)]
pub struct Connection {
    remote: Remote,
    phase: Phase,
    agreement: Agreement,
    sender: Sender,
    pub parser: Parser,
    /// By lane.
    windows: [Window; 2],
    /// The inboxes for what comes in, by the context on the wire, and for each lane the one that was used last.
    inboxes: HashMap<u64, InboxId>,
    recent_inboxes: [(u64, InboxId); 2],
    /// Incoming messages whose offers are open, by the id on the wire.
    pub offers: HashMap<u64, MessageId>,
    /// Incoming calls that no receive has taken, by their number.
    pub calls: HashMap<u64, MessageId>,
    pub unanswered: Unanswered,
    pub heartbeat: Heartbeat,
    pub received: Traffic,
    /// Somebody has tried to send on it.
    has_sent: bool,
}

/// No frame of a lane has the other's context.
const NO_RECENT_INBOXES: [u64; 2] = [1, 0];

impl Connection {
    pub fn remote(&self) -> &Remote {
        &self.remote
    }

    /// The peer's id, or the rank in the job.
    pub fn name(&self) -> usize {
        match self.remote {
            Remote::Peer(id, _) => id,
            Remote::Rank(rank) => rank as usize,
        }
    }

    /// The rank in the job, unless the other end is a peer.
    pub fn rank(&self) -> Option<u32> {
        if let Remote::Rank(rank) = self.remote { Some(rank) } else { None }
    }

    pub fn closed_by_other_end(&self) -> Error {
        Error::new(ErrorKind::Closed, format!("{} has closed the connection", self.title()))
    }

    /// The other end, as errors name it.
    pub fn title(&self) -> String {
        match &self.remote {
            Remote::Peer(id, address) => format!("peer {id} ({address})"),
            Remote::Rank(rank) => format!("rank {rank}"),
        }
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended(_))
    }

    #[inline]
    pub fn agreement(&self) -> Agreement {
        self.agreement
    }

    pub fn has_sent(&self) -> bool {
        self.has_sent || self.sender.stats().0.messages > 0
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.sender.is_blocked()
    }

    /// All but those of the receiving side's queues.
    pub fn stats(&self) -> PeerStats {
        let (sent, stalls) = self.sender.stats();
        let (unanswered_calls, refused_calls) = (self.unanswered.count(), self.unanswered.declined());
        let queued_bytes = self.sender.queues().bytes();
        PeerStats {
            sent,
            received: self.received,
            stalls,
            queued_bytes,
            unanswered_calls,
            refused_calls,
            ..PeerStats::default()
        }
    }

    #[inline]
    pub fn window(&mut self, lane: Lane) -> &mut Window {
        &mut self.windows[lane as usize]
    }

    #[cfg(any(test, fuzzing))]
    pub fn held_bytes(&self, lane: Lane) -> usize {
        self.windows[lane as usize].held_bytes()
    }

    /// The inbox for a context on the wire, if it has been made.
    #[inline(always)]
    pub fn inbox(&mut self, context: u64) -> Option<InboxId> {
        let (recent, inbox) = self.recent_inboxes[Lane::of(context) as usize];
        if recent == context { Some(inbox) } else { self.look_up_inbox(context) }
    }

    #[inline(never)]
    fn look_up_inbox(&mut self, context: u64) -> Option<InboxId> {
        let inbox = *self.inboxes.get(&context)?;
        self.recent_inboxes[Lane::of(context) as usize] = (context, inbox);
        Some(inbox)
    }

    pub fn inboxes(&self) -> Vec<InboxId> {
        let mut inboxes: Vec<_> = self.inboxes.values().copied().collect();
        inboxes.sort_unstable();
        inboxes
    }

    pub fn set_inbox(&mut self, context: u64, inbox: Option<InboxId>) {
        self.recent_inboxes = NO_RECENT_INBOXES.map(|context| (context, InboxId::default()));
        match inbox {
            Some(inbox) => self.inboxes.insert(context, inbox),
            None => self.inboxes.remove(&context),
        };
    }

    pub fn has_queued(&self, contexts: &RangeInclusive<u64>) -> bool {
        self.sender.queues().has_queued(contexts)
    }

    pub fn has_unfinished(&self, contexts: &RangeInclusive<u64>) -> bool {
        self.sender.queues().has_unfinished(contexts)
    }

    /// A number that changes whenever a send in these contexts moves.
    pub fn progress(&self, contexts: &RangeInclusive<u64>) -> u64 {
        self.sender.queues().progress(contexts)
    }

    #[cold]
    fn too_large(&self, len: usize, limit: u64) -> Error {
        Connection::too_large_for(&self.title(), len, limit)
    }

    fn too_large_for(remote: &str, len: usize, limit: u64) -> Error {
        let text = format!(
            "a message of {len} bytes to {remote} exceeds the limit of {limit} bytes; raise TAGWIRE_MAX_MESSAGE_SIZE \
             at both ends"
        );
        Error::new(ErrorKind::TooLarge, text)
    }
}
