//! What the engine tells of itself: counts of the traffic so far, and the operations that have not ended.

use super::message::{Claim, Stage};
use super::receive::{RecvState, Sink};
use super::send::SendState;
use super::wire::{FIRST_GROUP_CONTEXT, Label, lane_of};
use super::{ConnId, Endpoint, Engine};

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
    /// Those of the latter that arrived as a view, or by an RDMA read.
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
}

impl PeerStats {
    pub(super) fn add(&mut self, other: &PeerStats) {
        self.sent.add(&other.sent);
        self.received.add(&other.received);
        self.stalls += other.stalls;
        self.budget_bytes += other.budget_bytes;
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

/// An operation that has not ended, or a message that nobody has asked for.
#[derive(Debug)]
pub struct Unfinished {
    pub kind: WaitKind,
    pub label: Label,
    /// The bits of the tag that count; for a send, none if it is not known.
    pub mask: u64,
    /// The peer's id or the rank in the job, and how errors name it; `None` for any.
    pub other: Option<(usize, String)>,
    /// This process's rank in the group, and the group's size.
    pub group: Option<(usize, usize)>,
    pub len: Option<usize>,
    /// Completes "it ".
    pub state: &'static str,
}

impl Engine {
    pub fn conn_stats(&self, conn: ConnId) -> PeerStats {
        PeerStats { budget_bytes: self.conns[conn].rx.budgeted_bytes, ..self.conns[conn].stats }
    }

    /// The sums over all connections that there ever were, and the number of open ones.
    pub fn stats(&self) -> (PeerStats, usize) {
        let mut total = self.forgotten;
        self.conns.iter().for_each(|(key, _)| total.add(&self.conn_stats(ConnId::new(key))));
        (total, self.conns.iter().filter(|(_, conn)| conn.is_open()).count())
    }

    pub fn unfinished(&self) -> Vec<Unfinished> {
        let entry = |kind, conn: ConnId, label: Label, len, state| {
            let scope = self.scope_of(label.context).filter(|_| label.context >= FIRST_GROUP_CONTEXT);
            let group = scope.map(|scope| self.place_in(scope));
            let other = self.conns.get(conn.index()).map(|conn| (conn.name, conn.title()));
            Unfinished { kind, label, mask: u64::MAX, other, group, len, state }
        };
        let sends = self.sends.iter().filter_map(|(_, send)| {
            let conn = &self.conns.get(send.conn.index())?;
            let state = match send.state {
                SendState::Done(_) => return None,
                SendState::Queued if !conn.is_open() => "waits for the connection",
                SendState::Queued if conn.tx.lanes[lane_of(send.label.context)].stalled => "waits for credit",
                SendState::Queued => "waits for its turn",
                SendState::Offered if send.sync => "waits for a receive",
                SendState::Offered => "waits for a receive, or for room in the receiver's budget",
                SendState::Writing | SendState::Pulled | SendState::Registered => "is under way",
                // The engine may have forgotten which message it was.
                SendState::Draining { .. } => {
                    let entry = entry(WaitKind::Send, send.conn, send.label, None, "waits for room in the link");
                    return Some(Unfinished { mask: 0, ..entry });
                }
            };
            Some(entry(WaitKind::Send, send.conn, send.label, Some(send.len), state))
        });
        let receives = self.receives.iter().filter_map(|(_, receive)| {
            let (len, state) = match receive.state {
                RecvState::Done { .. } | RecvState::Failed { .. } => return None,
                RecvState::Bound(key) => match &self.messages[key as usize] {
                    message if message.stage == Stage::Starved => (Some(message.len), "waits for memory"),
                    message => (Some(message.len), "is under way"),
                },
                _ if matches!(receive.sink, Sink::Probe(_)) => (None, "probes, and has no match"),
                _ => (None, "has no match"),
            };
            let pattern = receive.pattern;
            let label = Label { context: pattern.context, tag: pattern.tag, aux: receive.aux };
            Some(Unfinished { mask: pattern.mask, ..entry(WaitKind::Receive, pattern.source, label, len, state) })
        });
        let unread = self.messages.iter().filter(|(_, message)| message.claim == Claim::Unasked).map(|(_, message)| {
            let state = if message.stage == Stage::Offered { "is still with its sender" } else { "has no receive" };
            entry(WaitKind::Unread, message.conn, message.label, Some(message.len), state)
        });
        let closes = self.closings.iter().map(|&endpoint| {
            let (conn, context) = match endpoint {
                Endpoint::Peer(conn) => (conn, 0),
                Endpoint::Scope(scope) => (ConnId::ANY, self.scopes[scope].context),
            };
            entry(WaitKind::Close, conn, Label { context, tag: 0, aux: 0 }, None, "waits for delivery")
        });
        sends.chain(receives).chain(unread).chain(closes).collect()
    }
}
