//! The engine's figures, and what waits in it.

use super::Engine;
use crate::proto::ids::ConnId;
use crate::proto::stats::{Other, PeerStats, Unfinished, WaitKind};
use crate::proto::wire::{Envelope, context};

impl Engine {
    /// The peer's id or the rank in the job at the other end.
    pub fn name_of(&self, conn: ConnId) -> usize {
        self.conns[conn].name()
    }

    /// The other end, as errors and logs name it.
    pub fn title_of(&self, conn: ConnId) -> String {
        self.conns[conn].title()
    }

    pub fn is_rank(&self, conn: ConnId) -> bool {
        self.conns[conn].rank().is_some()
    }

    /// That, and how errors in the context `wire` name it.
    pub fn describe(&self, other: Other, wire: u64) -> (usize, String) {
        let job_rank = match other {
            Other::Connection(conn) if !self.is_rank(conn) => return (self.name_of(conn), self.conns[conn].title()),
            Other::Connection(conn) => self.name_of(conn) as u32,
            Other::Rank(rank) => rank,
        };
        let in_group = self.job().group_on_wire(wire).map(|id| self.job().group(id).title_of(job_rank).1);
        (job_rank as usize, in_group.unwrap_or_else(|| format!("rank {job_rank} of the job")))
    }

    /// Describes the group that has this context on the wire, and says whether it serves a window.
    pub fn describe_group(&self, wire: u64) -> Option<(String, bool)> {
        let job = self.job.as_ref()?;
        let group = job.group(job.group_on_wire(wire)?);
        let maker = group.window_of.and_then(|wire| job.group_on_wire(wire)).map_or(group, |id| job.group(id));
        let name = maker.name.as_ref().map(|name| format!("{name:?} ")).unwrap_or_default();
        let text = format!("the group {name}of {} where this is rank {}", group.members.len(), group.rank);
        Some(if group.window_of.is_some() { (format!("a window of {text}"), true) } else { (text, false) })
    }

    pub fn conn_stats(&self, conn: ConnId) -> PeerStats {
        let (budget_bytes, pending_calls) =
            (self.inbound.budget_used_by(conn), self.inbound.pending_calls(&self.conns, conn));
        PeerStats { budget_bytes, pending_calls, ..self.conns[conn].stats() }
    }

    /// The sums over all connections that there ever were, and the number of open ones.
    pub fn stats(&self) -> (PeerStats, usize) {
        let mut total = self.peers.forgotten();
        self.conns.iter().for_each(|(conn, _)| total.add(&self.conn_stats(conn)));
        (total, self.conns.iter().filter(|(_, conn)| conn.is_open()).count())
    }

    /// Sends, then receives, unread messages and closes.
    pub fn unfinished(&self) -> Vec<Unfinished> {
        let of_peers = self.peers.closes().map(|conn| (Some(conn), 0));
        let of_groups = self.job.iter().flat_map(|job| job.closes()).map(|wire| (None, wire));
        let closes = of_peers.chain(of_groups).map(|(conn, context)| {
            let envelope = Envelope { context, tag: 0, aux: 0 };
            Unfinished {
                kind: WaitKind::Close,
                envelope,
                mask: u64::MAX,
                other: conn.map(Other::Connection),
                len: None,
                state: "waits for delivery",
            }
        });
        let voters = self.job.iter().flat_map(|job| job.awaited_voters()).map(|(group, rank)| {
            self.awaited(group, rank, context::AGREEMENTS, [0; 2], "waits for that rank, or for one that it waits for")
        });
        self.conns.unfinished().chain(voters).chain(self.inbound.unfinished()).chain(closes).collect()
    }
}

/// For the simulator and the fuzzer.
#[cfg(any(test, fuzzing))]
impl Engine {
    /// Panics unless every running total equals what it stands for, and unexpected messages keep within their bounds.
    /// Cancelled receives may have given `overdraft_bytes` back.
    pub fn audit(&self, overdraft_bytes: usize) {
        self.inbound.audit(&self.conns, overdraft_bytes);
    }

    pub fn has_operations(&self) -> bool {
        self.conns.has_sends() || self.inbound.has_receives()
    }
}

#[cfg(test)]
impl Engine {
    /// How many groups, contexts, inboxes, messages and peers' connections there are, beyond those of a new engine.
    pub fn census(&self) -> [usize; 5] {
        let [contexts, inboxes, messages] = self.inbound.counts();
        let peers = self.conns.iter().filter(|(_, conn)| conn.rank().is_none()).count();
        [self.job.as_ref().map_or(0, |job| job.group_count()), contexts - 7, inboxes - 1, messages, peers - 1]
    }

    pub fn pulled_messages(&self) -> usize {
        self.inbound.pulled_messages()
    }

    /// Whether an unexpected offer waits though the budget has room for it.
    pub fn neglects_an_offer(&mut self) -> bool {
        self.inbound.neglects_an_offer()
    }

    /// For each lane of an open connection: the credit that this end has, and what it has of the other end's.
    pub fn credit(&self, conn: ConnId) -> Option<[(usize, usize); 2]> {
        self.conns.get(conn).filter(|conn| conn.is_open()).map(|_| self.conns.credit(conn))
    }

    /// Moves the counters of a connection that has written nothing to just before they wrap.
    pub fn wind_forward(&mut self, conn: ConnId, bytes_left: u64, offers_left: u64) {
        self.conns.wind_forward(conn, bytes_left, offers_left);
    }
}
