//! The short way of a small message between ends that have nothing else going on.
//!
//! Each function does what its general counterpart would, or else changes nothing and says so. They exist because a
//! message's whole trip between two cores takes no longer than a few hundred instructions: so each looks a thing up
//! once, and builds and takes values where they lie.

use super::budget::{RIDING_CREDIT_BYTES, URGENT_CREDIT_BYTES};
use super::matching::{Address, Pattern};
use super::receive::{Receive, RecvState};
use super::wire::{FIRST_GROUP_CONTEXT, HEADER_BYTES, Header, Label, OVERHEAD_BYTES, USER_LANE};
use super::{ConnId, Engine, Links, Owner, RecvId, Route, ScopeId, Sink, Ticket, Wanted};

impl Engine {
    /// The context, connection and group of a route, if it has been used before and nobody has left it.
    #[inline(always)]
    fn resolve(&self, route: Route) -> Option<(u64, ConnId, Option<ScopeId>)> {
        let (id, rank) = match route {
            Route::Peer { conn, context } => {
                return (conn == ConnId::ANY || self.conns[conn].is_open_peer()).then_some((context, conn, None));
            }
            Route::Member { scope, rank } => (scope, Some(rank)),
            Route::AnyMember { scope } => (scope, None),
        };
        let scope = &self.scopes[id];
        if scope.closing.is_some() || !scope.gone.is_empty() {
            return None;
        }
        let conn = match rank {
            Some(rank) if rank >= scope.members.len() => return None,
            Some(rank) => (*self.job.as_ref()?.conns.get(scope.members.job_rank(rank) as usize)?)?,
            None => ConnId::ANY,
        };
        Some((scope.context, conn, Some(id)))
    }

    /// Sends `body` if the link takes it at once. The send has then succeeded by the next flush.
    #[inline(always)]
    pub fn express_send(
        &mut self,
        links: &mut impl Links,
        to: Route,
        tag: u64,
        aux: u64,
        body: &[u8],
    ) -> Option<Ticket> {
        let (context, id, _) = self.resolve(to)?;
        let (conn, len) = (&mut self.conns[id], body.len());
        if len > self.limits.eager_bytes
            || !conn.may_write_eager(USER_LANE, len)
            || !links.write_whole(id, &Header::eager(Label { context, tag, aux }, len).encode(), body)
        {
            return None;
        }
        conn.tx.lanes[USER_LANE].credit_bytes -= len + OVERHEAD_BYTES;
        conn.tx.written = conn.tx.written.wrapping_add((HEADER_BYTES + len) as u64);
        conn.tx.has_sent = true;
        conn.stats.sent.count(len);
        Some(Ticket::Written { conn: id, context, mark: conn.tx.written })
    }

    /// The pattern and group of a receive that could only be queued, since no message waits.
    #[inline(always)]
    pub fn express_pattern(&self, wanted: Wanted) -> Option<(Pattern, Option<ScopeId>)> {
        let (context, source, scope) = self.resolve(wanted.from).filter(|_| self.unexpected.is_empty())?;
        Some((Pattern { context, tag: wanted.tag, mask: wanted.mask, source }, scope))
    }

    /// Queues the receive, not a probe, that [`Engine::express_pattern`] has just allowed.
    #[inline(always)]
    pub fn express_recv(
        &mut self,
        (pattern, scope): (Pattern, Option<ScopeId>),
        sink: impl FnOnce() -> Sink,
    ) -> RecvId {
        let order = self.next_order();
        let (key, slot) = self.receives.vacancy();
        slot.fill(Receive {
            pattern,
            aux: 0,
            order,
            scope,
            sink: sink(),
            state: RecvState::Posted,
            owner: Owner::Future,
        });
        self.posted.push(pattern, order, key as u32);
        RecvId(key as u32)
    }

    /// Delivers whole eager messages for as long as each matches a receive whose buffer it fits. Returns
    /// the bytes that are left.
    #[inline(always)]
    pub(super) fn express_receive<'a>(&mut self, id: ConnId, mut bytes: &'a [u8]) -> &'a [u8] {
        let conn = &mut self.conns[id];
        let in_job = conn.peer.is_none();
        if !(conn.is_open() && conn.rx.body_left == 0 && conn.rx.partial.is_empty() && (in_job || conn.is_open_peer()))
        {
            return bytes;
        }
        while let Some((header, rest)) = bytes.split_first_chunk()
            && let header = Header::decode(header)
            && let Some(Label { context, tag, aux }) = header.eager_label()
            && let Some((body, rest)) = rest.split_at_checked(header.len as usize)
            && (context >= FIRST_GROUP_CONTEXT) == in_job
            && body.len() as u64 <= conn.max_message_bytes
            && let lane = &mut conn.rx.lanes[USER_LANE]
            && lane.held_bytes + lane.owed_bytes + body.len() + OVERHEAD_BYTES < URGENT_CREDIT_BYTES
            && let Some(key) = self.posted.oldest_matching(&Address { context, tag, source: id })
            && let receive = &mut self.receives[key as usize]
            && let Sink::Buffer(storage) = &mut receive.sink
            && storage.replace_in_place(body)
        {
            self.posted.pop_oldest(key);
            self.clock += 1;
            lane.owed_bytes += body.len() + OVERHEAD_BYTES;
            conn.stats.received.count(body.len());
            receive.finish(id, conn.name, Label { context, tag, aux }, self.clock);
            self.outbox.wake(&mut receive.owner);
            bytes = rest;
        }
        bytes
    }
}

impl super::conn::Conn {
    /// Whether an eager message of `len` bytes would be the very next frame.
    #[inline(always)]
    pub(super) fn may_write_eager(&self, lane: usize, len: usize) -> bool {
        let tx = &self.tx;
        len as u64 <= self.max_message_bytes
            && len + OVERHEAD_BYTES <= tx.lanes[lane].credit_bytes
            && tx.lanes[lane].queue.len() | tx.control.len() | tx.bulk.len() == 0
            && tx.current.is_none()
            && self.rx.lanes[lane].owed_bytes < RIDING_CREDIT_BYTES
            && self.is_open()
    }
}
