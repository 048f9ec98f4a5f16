//! What calls and byte streams need of the engine: their contexts, their numbers, and a rule for what nobody will ask
//! for any more. They are ordinary messages otherwise.

use foldhash::HashSet;

use super::conn::PeerState;
use super::matching::Address;
use super::wire::Refusal;
use super::{ConnId, Engine};

/// The contexts of a peer's messages.
pub mod context {
    pub const PLAIN: u64 = 0;
    /// The tag is the method, and `aux` the call's number.
    pub const REQUEST: u64 = 2;
    /// The tag is the call's number, and `aux` the outcome.
    pub const REPLY: u64 = 4;
    /// The n-th of these opens its sender's stream number n.
    pub const STREAM_OPEN: u64 = 6;
    /// The tag is twice the stream's number, plus one if the sender opened it. `aux` is not zero at the end.
    pub const STREAM_DATA: u64 = 8;
    /// Tagged likewise. `aux` is new credit.
    pub const STREAM_CREDIT: u64 = 10;
    /// Never sent, so a receive in it waits until the connection is over.
    pub const SILENT: u64 = 30;
}

/// The calls and streams of one peer. The counters last for centuries.
#[derive(Debug, Default)]
pub struct Services {
    calls: u64,
    opened: u64,
    accepted: u64,
    /// The incoming tags of the streams that have a handle.
    streams: HashSet<u64>,
}

impl Engine {
    pub(super) fn peer_state(&mut self, conn: ConnId) -> &mut PeerState {
        self.conns[conn].peer.as_mut().expect("the connection is a peer's")
    }

    /// The connection of the peer with this id, with one more handle to release; `None` if none was left.
    pub fn share_peer(&mut self, id: usize) -> Option<ConnId> {
        let conn = *self.peers.get(&id)?;
        self.peer_state(conn).handles += 1;
        Some(conn)
    }

    /// Releases a peer's handle, unless it is the last, and says whether it did.
    pub fn unshare_peer(&mut self, conn: ConnId) -> bool {
        let handles = &mut self.peer_state(conn).handles;
        (*handles > 1).then(|| *handles -= 1).is_some()
    }

    pub fn max_message_bytes(&self, conn: ConnId) -> u64 {
        self.conns[conn].max_message_bytes
    }

    pub fn number_call(&mut self, conn: ConnId) -> u64 {
        let services = &mut self.peer_state(conn).services;
        services.calls += 1;
        services.calls - 1
    }

    /// Numbers the next stream that this end opens or accepts, and returns the tag of what comes in for it.
    pub fn start_stream(&mut self, conn: ConnId, accepting: bool) -> u64 {
        let services = &mut self.peer_state(conn).services;
        let count = if accepting { &mut services.accepted } else { &mut services.opened };
        let tag = *count << 1 | u64::from(accepting);
        *count += 1;
        services.streams.insert(tag);
        tag
    }

    /// Throws away what has come, and will come, for a stream that has no receive left.
    pub fn end_stream(&mut self, conn: ConnId, tag: u64) {
        self.peer_state(conn).services.streams.remove(&tag);
        self.purge(Refusal::Discarded, |message| {
            (message.conn, message.label.tag) == (conn, tag)
                && matches!(message.label.context, context::STREAM_DATA | context::STREAM_CREDIT)
        });
    }

    /// Whether a message that no receive has taken belongs to a call or stream that was dropped.
    pub(super) fn is_unwanted(&self, &Address { context, tag, source }: &Address) -> bool {
        let Some(PeerState { services, .. }) = self.conns[source].peer.as_deref() else { return false };
        match context {
            // A call posts its receive before its request leaves.
            context::REPLY => true,
            context::STREAM_DATA | context::STREAM_CREDIT => {
                let awaits_accept = tag & 1 == 1 && tag >> 1 >= services.accepted;
                !awaits_accept && !services.streams.contains(&tag)
            }
            _ => false,
        }
    }
}
