//! Sends, receives and channels: from a route to the connection or inbox that does the work.

use slotmap::Key;

use super::Engine;
use crate::Result;
use crate::proto::connection::{Agreement, Connection, Outgoing, SendTicket, Unanswered};
use crate::proto::ids::{ConnId, InboxId, RecvId, Route, WaiterId};
use crate::proto::inbound::{Delivery, Filter, RecvTarget, Wanted};
use crate::proto::link::Links;
use crate::proto::output::Owner;
use crate::proto::wire::{Frame, Refusal, Version, context};

/// The most that the requests of dropped calls keep of the caller's memory, for each peer that has not answered them.
const MOST_CANCELLED_BYTES: usize = 64 << 20;

impl Engine {
    /// The inbox of the route's member, made on first use.
    #[inline(always)]
    fn inbox_on(&mut self, route: Route, member: usize) -> Result<InboxId> {
        self.inbound.context(route.context).inbox(member).map_or_else(|| self.add_inbox(route, member), Ok)
    }

    #[cold]
    fn add_inbox(&mut self, route: Route, member: usize) -> Result<InboxId> {
        match self.inbound.context(route.context).group {
            None => Ok(self.peers.add_inbox(&mut self.conns, &mut self.inbound, route)),
            Some(group) => self.with_job(|job, lower| job.reach(lower, group, route.context, member)),
        }
    }

    /// Starts a send.
    #[inline(always)]
    pub fn send(&mut self, links: &mut impl Links, to: Route, message: &mut Outgoing, owner: Owner) -> SendTicket {
        let inbox = match self.inbox_on(to, to.member.expect("a send names its receiver")) {
            Ok(inbox) => self.inbound.inbox(inbox),
            Err(error) => return SendTicket::Failed(error),
        };
        match &inbox.ended {
            None => self.conns.send(links, (inbox.conn, inbox.wire), message, owner),
            Some(error) => SendTicket::Failed(error.clone()),
        }
    }

    /// The connection that the route leads over, if it has been used.
    #[inline]
    pub fn conn_on(&self, route: Route) -> Option<ConnId> {
        Some(self.inbound.inbox(self.inbound.context(route.context).inbox(route.member?)?).conn)
    }

    /// Whether the send has ended.
    #[inline]
    pub fn is_sent(&mut self, links: &impl Links, ticket: &mut SendTicket) -> bool {
        let Engine { conns, peers, job, .. } = self;
        conns.is_sent(links, ticket, |id, conn: &Connection, wire| match job.as_ref().zip(conn.rank()) {
            Some((job, rank)) if conn.has_ended() => Some(job.send_error(rank, wire, Refusal::Closed)),
            Some((job, _)) => job.group(job.group_on_wire(wire)?).revocation(),
            None => conn.has_ended().then(|| peers.departure(id, conn).expect("the connection has ended")),
        })
    }

    /// Has `waiter` woken when the send, which has not ended, does.
    pub fn park_send(&mut self, ticket: &mut SendTicket, waiter: WaiterId) {
        self.conns.park_send(ticket, waiter);
    }

    /// The result of a send that has ended. The ticket is spent.
    #[inline]
    pub fn collect_send(&mut self, ticket: &SendTicket) -> Result<()> {
        self.conns.collect_send(ticket)
    }

    /// Lets the send run to its end without a future.
    pub fn abandon_send(&mut self, ticket: &SendTicket) {
        self.conns.abandon_send(ticket);
    }

    /// Has a send of lent memory go on from a copy, unless it has ended or a link has the loan.
    pub fn copy_send(&mut self, ticket: &SendTicket) {
        self.conns.copy_body(ticket);
    }

    /// Says that [`Engine::copy_send`] may follow at any time.
    pub fn mark_borrowed(&mut self, ticket: &SendTicket) {
        self.conns.mark_borrowed(ticket);
    }

    /// Withdraws the send if nothing of it has left, and says whether it will never arrive. Otherwise it is abandoned.
    pub fn cancel_send(&mut self, ticket: &SendTicket) -> bool {
        self.conns.cancel_send(ticket)
    }

    /// Gives up the request with this number, whose send is `ticket` unless that was collected.
    pub fn cancel_request(&mut self, conn: ConnId, number: u64, ticket: Option<&SendTicket>) {
        self.conns.cancel_call(conn, number, ticket, self.inbound.share_bytes().min(MOST_CANCELLED_BYTES));
    }

    /// The other end's calls that have no answer.
    #[inline]
    pub fn unanswered(&mut self, conn: ConnId) -> &mut Unanswered {
        &mut self.conns[conn].unanswered
    }

    /// The answer to the other end's call with this number is about to be sent, unless this says that it has had one.
    #[inline]
    pub fn claim_answer(&mut self, conn: ConnId, number: u64) -> bool {
        self.conns.finish_call(conn, number)
    }

    /// Answers a peer's call, which nobody has acted on, by saying so; `false` if its version has no word for that.
    pub fn decline(&mut self, conn: ConnId, number: u64) -> bool {
        let has_word = self.agreement(conn).version >= Version::V2;
        if has_word && self.claim_answer(conn, number) {
            self.conns.decline(conn, number);
        }
        has_word
    }

    /// Starts a receive, or a probe.
    #[inline(always)]
    pub fn recv(&mut self, from: Route, wanted: Wanted, target: impl Into<RecvTarget>) -> Result<RecvId> {
        let inbox = match from.member {
            Some(member) => self.inbox_on(from, member)?,
            None => self.prepare_any_source(from, wanted.filter),
        };
        Ok(self.inbound.post(&mut self.conns, (from.context, inbox), wanted, target))
    }

    fn prepare_any_source(&mut self, from: Route, filter: Filter) -> InboxId {
        match self.inbound.context(from.context).group {
            Some(group) => self.with_job(|job, lower| job.watch_members(lower, group)),
            None if from == Route::peer(None, context::PLAIN) => self.peers.note_interest(filter),
            None => {}
        }
        InboxId::null()
    }

    #[inline]
    pub fn is_received(&self, id: RecvId) -> bool {
        self.inbound.is_received(id)
    }

    /// Whether no message has matched the receive, and it has not failed.
    pub fn is_unmatched(&self, id: RecvId) -> bool {
        self.inbound.is_unmatched(id)
    }

    /// Has `waiter` woken when the receive ends.
    pub fn park_recv(&mut self, id: RecvId, waiter: WaiterId) {
        self.inbound.park(id, waiter);
    }

    /// The one connection that the receive waits on, if there is such.
    #[inline]
    pub fn source_conn(&self, id: RecvId) -> Option<ConnId> {
        self.inbound.source_conn(id)
    }

    /// The result of a receive that has ended. The id is spent.
    #[inline]
    pub fn collect_recv(&mut self, id: RecvId) -> Result<Delivery> {
        self.collect_recv_by(id, RecvTarget::take)
    }

    /// The same, with the contents that `take` makes of the target, in which it must leave no memory.
    #[inline(always)]
    pub fn collect_recv_by<T>(&mut self, id: RecvId, take: impl FnOnce(&mut RecvTarget) -> T) -> Result<Delivery<T>> {
        self.inbound.collect(id, take)
    }

    /// Withdraws a receive. Whatever it had got goes back to its place in the order of arrival.
    pub fn cancel_recv(&mut self, id: RecvId) {
        self.inbound.cancel(&mut self.conns, id, self.peers.former_peers());
        self.peers.watch_leftovers(&mut self.conns, &self.inbound);
    }

    /// How many messages of the route's member wait for a receive.
    pub fn unexpected_count(&self, from: Route) -> usize {
        let inbox = from.member.and_then(|member| self.inbound.context(from.context).inbox(member));
        inbox.map_or(0, |inbox| self.inbound.inbox(inbox).unexpected.len())
    }

    /// Whether one of those has `tag`.
    pub fn has_unexpected(&mut self, from: Route, tag: u64) -> bool {
        let inbox = from.member.and_then(|member| self.inbound.context(from.context).inbox(member));
        inbox.is_some_and(|inbox| self.inbound.has_unexpected(inbox, Filter::exact(tag)))
    }

    /// From now on somebody reads `tag` on the route, which must be higher than all of its parity before.
    pub fn open_channel(&mut self, from: Route, tag: u64) {
        self.inbound.channels(from).open(tag);
    }

    /// Opens a peer's next even or odd channel in `context`, and returns its tag.
    pub fn open_next_channel(&mut self, conn: ConnId, context: u64, odd: bool) -> u64 {
        let route = Route::peer(Some(conn), context);
        self.inbox_on(route, conn.index()).expect("a peer's inbox can always be made");
        let tag = self.inbound.channels(route).next(odd);
        self.open_channel(route, tag);
        tag
    }

    /// Tells the peer that the channels which it sends to under `tag` have a reader.
    pub fn announce_accepted(&mut self, conn: ConnId, tag: u64) {
        if self.agreement(conn).version >= Version::V2 {
            self.conns.post(conn, &Frame::Accepted { tag });
        }
    }

    /// Throws away what has come, and will come, for a channel that has no receive left.
    pub fn close_channel(&mut self, from: Route, tag: u64) {
        self.inbound.close_channel(&mut self.conns, from, tag);
        self.inbound.serve(&mut self.conns);
    }

    pub fn agreement(&self, conn: ConnId) -> Agreement {
        self.conns[conn].agreement()
    }
}
