//! What the engine tells of itself: counts of the traffic so far, and the operations that have not ended.

use super::ids::ConnId;
use super::wire::Envelope;

/// Counts of the messages in one direction, those of calls, streams and collectives included.
///
/// A message counts once it is announced: when its first byte, or its envelope, leaves or arrives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// All messages. Those that `rendezvous` does not count went eagerly.
    pub messages: u64,
    /// The bytes of their payloads.
    pub bytes: u64,
    /// The messages whose bytes waited for the receiver's word.
    pub rendezvous: u64,
    /// Those of the latter that arrived as a view, or straight from the sender's memory.
    pub zero_copy: u64,
}

impl Traffic {
    #[inline]
    pub(super) fn count(&mut self, len: usize) {
        self.messages += 1;
        // An offer may claim any length.
        self.bytes = self.bytes.wrapping_add(len as u64);
    }

    fn add(&mut self, other: &Traffic) {
        self.messages += other.messages;
        self.bytes = self.bytes.wrapping_add(other.bytes);
        self.rendezvous += other.rendezvous;
        self.zero_copy += other.zero_copy;
    }
}

/// The figures of one connection, or the sums over several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStats {
    /// What this end has sent.
    pub sent: Traffic,
    /// What it has been sent, whether or not a receive has taken it.
    pub received: Traffic,
    /// How often a send that was small enough to go eagerly found no credit, since the receiver was behind.
    pub stalls: u64,
    /// What messages that nobody has asked for take of the receive budget now.
    pub budget_bytes: usize,
    /// The lengths of the messages that wait to be sent now, in whole or in part.
    pub queued_bytes: usize,
    /// This end's calls that wait for their replies now.
    pub pending_calls: usize,
    /// The other end's calls that wait for this one's answer now, whether or not a stream has taken them.
    pub unanswered_calls: usize,
    /// The other end's calls that were turned away because this end was draining or closing.
    pub refused_calls: u64,
}

impl PeerStats {
    pub(super) fn add(&mut self, other: &PeerStats) {
        self.sent.add(&other.sent);
        self.received.add(&other.received);
        self.stalls += other.stalls;
        self.budget_bytes += other.budget_bytes;
        self.queued_bytes = self.queued_bytes.wrapping_add(other.queued_bytes);
        self.pending_calls += other.pending_calls;
        self.unanswered_calls += other.unanswered_calls;
        self.refused_calls += other.refused_calls;
    }
}

/// The sorts of entry in a [`Snapshot`](crate::Snapshot).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitKind {
    /// A send that has not ended.
    Send,
    /// A receive or probe that has not ended.
    Receive,
    /// A message that no receive has matched.
    Unread,
    /// A close that has not ended.
    Close,
}

/// The other end of an operation.
#[derive(Clone, Copy, Debug)]
pub enum Other {
    Connection(ConnId),
    /// A rank of the job, to which there need be no connection.
    Rank(u32),
}

/// An operation that has not ended, or a message that no receive has matched.
#[derive(Debug)]
pub struct Unfinished {
    pub kind: WaitKind,
    pub envelope: Envelope,
    /// The bits of the tag that count; for a send, none if it is not known.
    pub mask: u64,
    /// `None` for any.
    pub other: Option<Other>,
    pub len: Option<usize>,
    /// Completes "it ".
    pub state: &'static str,
}
