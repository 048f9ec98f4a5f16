//! Sends, from the call to its result.

use std::task::Waker;

use super::conn::{Phase, Started};
use super::wire::{HEADER_BYTES, Header, Label, lane_of};
use super::{ConnId, Deferred, Engine, Links, Owner, PartEvent, Range, Route};
use crate::memory::{Payload, Storage};
use crate::{Error, ErrorKind, Result};

/// The bytes of a send.
#[derive(Debug)]
pub enum Body {
    Owned(Payload),
    /// Part of a collective's buffer, which must not change until the send has ended.
    Range(Range),
}

impl Body {
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Body::Owned(payload) => payload.len(),
            Body::Range(range) => range.len,
        }
    }

    /// The contiguous bytes from `offset` on.
    #[inline(always)]
    pub(super) fn run_at<'a>(&'a self, arena: &'a slab::Slab<Storage>, offset: usize) -> &'a [u8] {
        match self {
            Body::Owned(payload) => payload.run_at(offset),
            Body::Range(range) => &range.bytes(arena)[offset..],
        }
    }

    pub(super) fn take(&mut self) -> Body {
        std::mem::replace(self, Body::Owned(Payload::default()))
    }
}

/// A message to send.
#[derive(Debug)]
pub struct Outbound {
    pub tag: u64,
    pub aux: u64,
    /// Wait for a receive to match it.
    pub sync: bool,
    /// Left in place if the link takes it all at once, for the caller to drop after unlocking.
    pub body: Body,
}

/// What a send's future holds.
#[derive(Debug)]
pub enum Ticket {
    /// The link took it all; it is sent once the link's backlog starts at or after `mark`.
    Written {
        conn: ConnId,
        context: u64,
        mark: u64,
    },
    Pending(u32),
    Failed(Error),
}

#[derive(Debug)]
pub enum SendState {
    /// Nothing has left.
    Queued,
    /// An eager frame is half written.
    Writing,
    Offered,
    Pulled,
    /// The link has the payload, or is about to be given it.
    Registered,
    Draining {
        mark: u64,
    },
    Done(Result<()>),
}

#[derive(Debug)]
pub struct Send {
    pub conn: ConnId,
    pub label: Label,
    pub body: Body,
    pub len: usize,
    /// Message bytes that the link has taken.
    pub sent: usize,
    pub sync: bool,
    /// The id on the wire, while the offer is open.
    pub offer: Option<u64>,
    pub state: SendState,
    pub owner: Owner,
}

impl Send {
    fn new(conn: ConnId, label: Label, body: Body, state: SendState, owner: Owner) -> Send {
        Send { conn, label, len: body.len(), body, sent: 0, sync: false, offer: None, state, owner }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, SendState::Done(_))
    }
}

impl Engine {
    /// Starts a send.
    #[inline(always)]
    pub fn send(&mut self, links: &mut impl Links, to: Route, message: &mut Outbound) -> Ticket {
        match self.destination(to) {
            Ok((conn, context)) => self.start_send(links, conn, context, message, Owner::Future),
            Err(error) => Ticket::Failed(error),
        }
    }

    #[inline(always)]
    fn destination(&mut self, to: Route) -> Result<(ConnId, u64)> {
        match to {
            Route::Peer { conn, context } => self.conns[conn].peer_dead_end().map_or(Ok((conn, context)), Err),
            Route::Member { scope, rank } => {
                self.scopes[scope].check_open()?;
                Ok((self.reach(scope, rank)?, self.scopes[scope].context))
            }
            Route::AnyMember { .. } => unreachable!("a send names its rank"),
        }
    }

    #[inline(always)]
    pub(super) fn start_send(
        &mut self,
        links: &mut impl Links,
        id: ConnId,
        context: u64,
        message: &mut Outbound,
        owner: Owner,
    ) -> Ticket {
        let label = Label { context, tag: message.tag, aux: message.aux };
        let (len, lane) = (message.body.len(), lane_of(context));
        let conn = &mut self.conns[id];
        let at_once = len <= self.limits.eager_bytes && !message.sync && conn.may_write_eager(lane, len);
        conn.tx.has_sent = true;
        let mut taken = 0;
        if at_once {
            taken = links.write(id, &Header::eager(label, len).encode(), message.body.run_at(&self.arena, 0));
            if taken > 0 {
                conn.count_eager(lane, len, taken);
            }
            if taken == HEADER_BYTES + len {
                return Ticket::Written { conn: id, context, mark: conn.tx.written };
            }
        }
        self.queue_send(id, context, message, owner, taken)
    }

    /// Keeps a send of whose frame the link has `taken` only so many bytes.
    #[inline(never)]
    fn queue_send(&mut self, conn: ConnId, context: u64, message: &mut Outbound, owner: Owner, taken: usize) -> Ticket {
        let label = Label { context, tag: message.tag, aux: message.aux };
        let mut send = Send::new(conn, label, Body::Owned(Payload::default()), SendState::Queued, owner);
        (send.len, send.sync) = (message.body.len(), message.sync);
        if let Err(error) = self.check_size(&send) {
            return Ticket::Failed(error);
        }
        let key = self.sends.vacant_key() as u32;
        let tx = &mut self.conns[conn].tx;
        send.body = message.body.take();
        if taken == 0 {
            tx.lanes[lane_of(send.label.context)].queue.push_back(key);
        } else {
            let head = Header::eager(send.label, send.len).encode();
            tx.current = Some(Started { send: key, head, head_sent: taken.min(HEADER_BYTES), end: send.len });
            (send.state, send.sent) = (SendState::Writing, taken.saturating_sub(HEADER_BYTES));
        }
        self.sends.insert(send);
        self.mark_dirty(conn);
        Ticket::Pending(key)
    }

    pub(super) fn check_size(&self, send: &Send) -> Result<()> {
        let conn = &self.conns[send.conn];
        if send.len as u64 <= conn.max_message_bytes {
            return Ok(());
        }
        let text = format!(
            "a message of {} bytes to {} exceeds the limit of {} bytes; raise TAGWIRE_MAX_MESSAGE_SIZE at both ends",
            send.len,
            conn.title(),
            conn.max_message_bytes
        );
        Err(Error::new(ErrorKind::TooLarge, text))
    }

    /// Whether the link has passed on all that was written up to `mark`.
    #[inline]
    pub(super) fn has_left(&self, links: &impl Links, conn: ConnId, mark: u64) -> bool {
        self.conns[conn].tx.written.wrapping_sub(mark) >= links.backlog(conn) as u64
    }

    /// Whether the send has ended.
    #[inline]
    pub fn is_sent(&mut self, links: &impl Links, ticket: &mut Ticket) -> bool {
        match *ticket {
            Ticket::Written { conn, context, mark } => {
                self.has_left(links, conn, mark) || self.await_draining(conn, context, mark, ticket)
            }
            Ticket::Pending(key) => self.sends[key as usize].is_done(),
            Ticket::Failed(_) => true,
        }
    }

    /// Makes a written send one that can be waited for, and says whether it has failed already.
    fn await_draining(&mut self, conn: ConnId, context: u64, mark: u64, ticket: &mut Ticket) -> bool {
        let label = Label { context, tag: 0, aux: 0 };
        let (body, state) = (Body::Owned(Payload::default()), SendState::Draining { mark });
        let key = self.sends.insert(Send::new(conn, label, body, state, Owner::Future)) as u32;
        *ticket = Ticket::Pending(key);
        match self.conns[conn].phase {
            Phase::Ended(_) => self.fail_sends(conn, |_| true),
            _ => self.conns[conn].tx.draining.push(key),
        }
        self.sends[key as usize].is_done()
    }

    /// The result of a send that has ended. The ticket is spent.
    #[inline]
    pub fn collect_send(&mut self, ticket: &Ticket) -> Result<()> {
        match *ticket {
            Ticket::Written { .. } => Ok(()),
            Ticket::Failed(ref error) => Err(error.clone()),
            Ticket::Pending(key) => {
                let Send { state, owner, .. } = self.sends.remove(key as usize);
                self.outbox.dismiss(owner);
                let SendState::Done(result) = state else { unreachable!("only ended sends are collected") };
                result
            }
        }
    }

    pub fn is_send_parked_with(&self, ticket: &Ticket, waker: &Waker) -> bool {
        matches!(*ticket, Ticket::Pending(key) if self.sends[key as usize].owner.is_parked_with(waker))
    }

    /// Has `waker` woken when the pending send ends.
    pub fn park_send(&mut self, ticket: &Ticket, waker: Waker) {
        if let Ticket::Pending(key) = *ticket {
            self.outbox.park(&mut self.sends[key as usize].owner, waker);
        }
    }

    /// Lets the send run to its end without a future.
    pub fn abandon_send(&mut self, ticket: Ticket) {
        let Ticket::Pending(key) = ticket else { return };
        let send = &mut self.sends[key as usize];
        self.outbox.dismiss(std::mem::replace(&mut send.owner, Owner::Nobody));
        if let SendState::Done(result) = &send.state {
            let result = result.clone();
            self.finish_send(key, result);
        }
    }

    /// Withdraws the send if nothing of it has left, and says whether it did; otherwise abandons it.
    pub fn cancel_send(&mut self, ticket: Ticket) -> bool {
        let withdrawn = match ticket {
            Ticket::Pending(key) if matches!(self.sends[key as usize].state, SendState::Queued) => {
                self.withdraw(key, Ok(()));
                true
            }
            _ => matches!(ticket, Ticket::Failed(_)),
        };
        self.abandon_send(ticket);
        withdrawn
    }

    /// Ends a send that is still in its lane's queue.
    pub(super) fn withdraw(&mut self, key: u32, result: Result<()>) {
        let Send { conn, label, .. } = self.sends[key as usize];
        let queue = &mut self.conns[conn].tx.lanes[lane_of(label.context)].queue;
        if let Some(at) = queue.iter().position(|&queued| queued == key) {
            queue.remove(at);
        }
        self.mark_dirty(conn);
        self.finish_send(key, result);
    }

    /// Fails the chosen sends, since the other end is gone or has left their group.
    pub(super) fn fail_sends(&mut self, conn: ConnId, chosen: impl Fn(&Send) -> bool) {
        let doomed = self.sends.iter().filter(|(_, send)| send.conn == conn && !send.is_done() && chosen(send));
        for key in doomed.map(|(key, _)| key).collect::<Vec<_>>() {
            let error = self.departure_error(conn, self.sends[key].label.context, false);
            self.withdraw(key as u32, Err(error));
        }
    }

    /// Closes the send's offer, frees its bytes, and tells its owner.
    pub(super) fn finish_send(&mut self, key: u32, result: Result<()>) {
        self.retire_body(key);
        let send = &self.sends[key as usize];
        if let Err(error) = &result {
            self.note_undelivered(send.label.context, matches!(send.owner, Owner::Nobody), error);
        }
        let send = &mut self.sends[key as usize];
        match send.owner {
            Owner::Nobody => {}
            Owner::Part(owner) => self.outbox.parts.push_back(match result {
                Ok(()) => PartEvent::Sent { owner },
                Err(error) => PartEvent::Failed { owner, error },
            }),
            _ => {
                send.state = SendState::Done(result);
                return self.outbox.wake(&mut send.owner);
            }
        }
        self.sends.remove(key as usize);
    }

    /// The send needs neither its bytes nor its offer any more.
    pub(super) fn retire_body(&mut self, key: u32) {
        let send = &mut self.sends[key as usize];
        if let Body::Owned(payload) = send.body.take() {
            self.outbox.deferred.push(Deferred::DropPayload(payload));
        }
        if let Some(id) = send.offer.take() {
            let (conn, tx) = (send.conn, &mut self.conns[send.conn].tx);
            let lane = &mut tx.lanes[lane_of(send.label.context)];
            tx.offers.remove(&id);
            lane.open_offers -= 1;
            if !lane.queue.is_empty() {
                self.mark_dirty(conn);
            }
        }
    }
}
