//! The short way of a small message between ends that have nothing else going on.
//!
//! Each function does what its general counterpart would, or else changes nothing and says so. They exist because a
//! message's whole trip between two cores takes no longer than a few hundred instructions: so each looks a thing up
//! once, and builds and takes values where they lie.

use super::budget::URGENT_CREDIT_BYTES;
use super::matching::{Address, Pattern};
use super::receive::{Receive, RecvState};
use super::wire::{FIRST_GROUP_CONTEXT, Header, Label, OVERHEAD_BYTES, USER_LANE, lane_of};
use super::{Combine, ConnId, Engine, Owner, PartEvent, Range, RecvId, Route, ScopeId, Sink, Wanted};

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

    /// Queues the receive of a part of the running collective, if it could only be queued.
    #[inline(always)]
    pub fn express_recv_part(
        &mut self,
        from: Route,
        [tag, aux]: [u64; 2],
        (range, combine): (Range, Option<Combine>),
        owner: u64,
    ) -> bool {
        let Some((mut pattern, scope)) = self.express_pattern(Wanted { from, tag, mask: 0 }) else { return false };
        pattern.context += 1;
        self.post_receive(pattern, aux, scope, || Sink::Range(range, combine), Owner::Part(owner));
        true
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
        RecvId(self.post_receive(pattern, 0, scope, sink, Owner::Future))
    }

    #[inline(always)]
    fn post_receive(
        &mut self,
        pattern: Pattern,
        aux: u64,
        scope: Option<ScopeId>,
        sink: impl FnOnce() -> Sink,
        owner: Owner,
    ) -> u32 {
        let order = self.next_order();
        let (key, slot) = self.receives.vacancy();
        slot.fill(Receive { pattern, aux, order, scope, sink: sink(), state: RecvState::Posted, owner });
        self.posted.push(pattern, order, key as u32);
        key as u32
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
            && let lane = &mut conn.rx.lanes[lane_of(context)]
            && (in_job || lane_of(context) == USER_LANE)
            && lane.held_bytes + lane.owed_bytes + body.len() + OVERHEAD_BYTES < URGENT_CREDIT_BYTES
            && let Some(key) = self.posted.oldest_matching(&Address { context, tag, source: id })
        {
            let receive = &mut self.receives[key as usize];
            if let Sink::Buffer(storage) = &mut receive.sink
                && storage.replace_in_place(body)
            {
                self.clock += 1;
                receive.finish(id, conn.name, Label { context, tag, aux }, self.clock);
                self.outbox.wake(&mut receive.owner);
            } else if let (Sink::Range(range, combine), &Owner::Part(owner)) = (&receive.sink, &receive.owner)
                && (tag, aux, body.len()) == (receive.pattern.tag, receive.aux, range.len)
            {
                range.land(&mut self.arena, 0, body, *combine);
                self.receives.forget(key as usize);
                self.outbox.parts.push_back(PartEvent::Received { owner, storage: None });
            } else {
                break;
            }
            self.posted.pop_oldest(key);
            lane.owed_bytes += body.len() + OVERHEAD_BYTES;
            conn.stats.received.count(body.len());
            bytes = rest;
        }
        bytes
    }
}
