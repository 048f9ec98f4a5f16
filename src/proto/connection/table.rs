//! All of a worker's connections, and the calls that need both one of them and what they share.

use std::ops::{Index, IndexMut, RangeInclusive};

use foldhash::HashMap;
use slab::Slab;

use super::heartbeat::Heartbeat;
use super::parser::Parser;
use super::sender::{Sender, Shared};
use super::{Agreement, Connection, MAX_CONTROL_BACKLOG_BYTES, NO_RECENT_INBOXES, Outgoing, Phase, Remote};
use super::{SendTicket, Unanswered};
use crate::memory::Payload;
use crate::proto::fault::Fault;
use crate::proto::ids::{ConnId, InboxId};
use crate::proto::link::Links;
use crate::proto::output::{LinkAction, Notice, Output, Owner};
use crate::proto::stats::{PeerStats, Traffic};
use crate::proto::wire::{self, Envelope, Frame, HEADER_BYTES, Lane, Version};
use crate::{Error, Result};

/// All of a worker's connections, with the sends that are queued on them.
#[derive(Debug)]
pub struct Connections {
    pub(super) all: Slab<Connection>,
    pub(super) shared: Shared,
    eager_bytes: usize,
}

impl Index<ConnId> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, id: ConnId) -> &Connection {
        &self.all[id.index()]
    }
}

impl IndexMut<ConnId> for Connections {
    #[inline]
    fn index_mut(&mut self, id: ConnId) -> &mut Connection {
        &mut self.all[id.index()]
    }
}

impl Connections {
    pub fn new(eager_bytes: usize) -> Connections {
        Connections { all: Slab::new(), shared: Shared::default(), eager_bytes }
    }

    #[inline]
    pub fn output(&self) -> &Output {
        &self.shared.out
    }

    #[inline]
    pub fn out(&mut self) -> &mut Output {
        &mut self.shared.out
    }

    #[inline]
    pub fn with_output(&mut self, id: ConnId) -> (&mut Connection, &mut Output) {
        (&mut self.all[id.index()], &mut self.shared.out)
    }

    #[inline]
    pub fn get(&self, id: ConnId) -> Option<&Connection> {
        self.all.get(id.index())
    }

    pub fn iter(&self) -> impl Iterator<Item = (ConnId, &Connection)> {
        self.all.iter().map(|(index, conn)| (ConnId::new(index), conn))
    }

    #[inline]
    pub(super) fn sender(&mut self, id: ConnId) -> (&mut Sender, &mut Shared) {
        (&mut self.all[id.index()].sender, &mut self.shared)
    }

    pub fn add(&mut self, remote: Remote, phase: Phase, agreement: Agreement) -> ConnId {
        let id = ConnId::new(self.all.vacant_key());
        self.all.insert(Connection {
            remote,
            phase,
            agreement,
            sender: Sender::new(id, agreement.version, self.eager_bytes),
            parser: Parser::default(),
            windows: Default::default(),
            inboxes: HashMap::default(),
            recent_inboxes: NO_RECENT_INBOXES.map(|context| (context, InboxId::default())),
            offers: HashMap::default(),
            calls: HashMap::default(),
            unanswered: Unanswered::default(),
            heartbeat: Heartbeat::default(),
            received: Traffic::default(),
            has_sent: false,
        });
        id
    }

    /// A dialled connection has its link. The limit on messages may have come down meanwhile.
    pub fn open(&mut self, id: ConnId, limit: u64) {
        let conn = &mut self.all[id.index()];
        (conn.phase, conn.agreement.max_message_bytes) = (Phase::Open, limit);
        let title = conn.title();
        let check = |len| if len as u64 <= limit { Ok(()) } else { Err(Connection::too_large_for(&title, len, limit)) };
        conn.sender.check_queued(&mut self.shared, check);
        conn.sender.mark_dirty(&mut self.shared.out);
    }

    /// Drops the link, if there is one.
    pub fn hang_up(&mut self, id: ConnId, phase: Phase) {
        if let Phase::Open = std::mem::replace(&mut self[id].phase, phase) {
            self.shared.out.actions.push_back(LinkAction::HangUp(id));
        }
    }

    /// Fails every send of an ended connection, with the error for its context.
    pub fn fail_all(&mut self, id: ConnId, error_in: impl Fn(u64) -> Error) {
        let conn = &mut self.all[id.index()];
        conn.parser = Parser::default();
        conn.sender.fail_all(&mut self.shared, error_in);
    }

    pub fn remove(&mut self, id: ConnId) -> PeerStats {
        self.all.remove(id.index()).stats()
    }

    /// Queues a frame that carries no message bytes, unless it could never be written.
    pub fn post(&mut self, id: ConnId, frame: &Frame) {
        let conn = &mut self.all[id.index()];
        if matches!(conn.phase, Phase::Open | Phase::Dialing) {
            conn.sender.post(&mut self.shared.out, frame);
        }
    }

    /// Tells the caller that this end has not taken its call, and never will. Version 1 has no word for that.
    pub fn decline(&mut self, id: ConnId, call: u64) {
        self[id].unanswered.count_declined();
        if self[id].agreement.version >= Version::V2 {
            self.post(id, &Frame::Decline { call });
        }
    }

    /// Declines every call that no stream has yielded, and all that come later.
    pub fn decline_untaken(&mut self, id: ConnId) {
        self[id].unanswered.decline_from_now_on();
        for call in self[id].unanswered.untaken() {
            self.finish_call(id, call);
            self.decline(id, call);
        }
    }

    /// A call of the other end's was answered or thrown away. Says whether this is the first word of that.
    pub fn finish_call(&mut self, id: ConnId, call: u64) -> bool {
        let (Connection { unanswered, .. }, out) = self.with_output(id);
        let is_first = unanswered.finish(call);
        if unanswered.is_declining() && unanswered.count() == 0 {
            out.notices.push_back(Notice::Drained(id, 0));
        }
        is_first
    }

    /// Gives credit back, if the sender may be waiting for it.
    pub fn report_credit(&mut self, id: ConnId, lane: Lane) {
        let window = self[id].window(lane);
        if window.must_report() {
            let credit = window.report(lane);
            self.post(id, &credit);
        }
    }

    /// Starts a send. If it would be the very next frame, it is written at once.
    #[inline(always)]
    pub fn send(
        &mut self,
        links: &mut impl Links,
        (id, context): (ConnId, u64),
        message: &mut Outgoing,
        owner: Owner,
    ) -> SendTicket {
        let conn = &mut self.all[id.index()];
        let ((run, len), limit) = (message.body.first_run(), conn.agreement.max_message_bytes);
        if !conn.agreement.allows(context, len as u64) {
            return SendTicket::Failed(conn.too_large(len, limit));
        }
        let envelope = Envelope { context, tag: message.tag, aux: message.aux };
        let is_ready = !message.sync && conn.is_open() && !conn.windows[Lane::of(context) as usize].may_report();
        let taken = if is_ready { conn.sender.write_if_next(links, envelope, run, len) } else { 0 };
        if taken == HEADER_BYTES + len {
            return SendTicket::Written { conn: id, context, mark: conn.sender.written() };
        }
        conn.has_sent = true;
        SendTicket::Pending(conn.sender.keep(&mut self.shared, context, message, owner, taken))
    }

    /// The next connection that may have something to transmit.
    pub fn pop_dirty(&mut self) -> Option<ConnId> {
        let id = self.shared.out.dirty.pop_front()?;
        self.all.get_mut(id.index()).into_iter().for_each(|conn| conn.sender.mark_clean());
        Some(id)
    }

    /// Writes what the connection has to say, for one turn.
    pub fn transmit(&mut self, links: &mut impl Links, id: ConnId) -> Result<(), Fault> {
        let Some(conn) = self.all.get_mut(id.index()).filter(|conn| conn.is_open()) else { return Ok(()) };
        if conn.sender.control_bytes() > MAX_CONTROL_BACKLOG_BYTES {
            return Err("requests without reading the answers".to_owned().into());
        }
        for (lane, window) in [Lane::Messages, Lane::Collectives].into_iter().zip(&mut conn.windows) {
            if window.may_report() {
                conn.sender.post(&mut self.shared.out, &window.report(lane));
            }
        }
        conn.sender.transmit(&mut self.shared, links);
        Ok(())
    }

    /// How many bytes of what was posted or written would not reach the other end if this process ended now.
    pub fn undelivered(&mut self, links: &mut impl Links, id: ConnId) -> usize {
        // A fault here shows again when the connection, which stays dirty, has its turn.
        let _ = self.transmit(links, id);
        self[id].sender.control_bytes() + links.undelivered(id)
    }

    #[inline]
    pub fn on_flushed(&mut self, links: &impl Links, id: ConnId) {
        if let Some(conn) = self.all.get_mut(id.index()).filter(|conn| conn.sender.is_draining()) {
            conn.sender.on_flushed(&mut self.shared, links);
        }
    }

    pub fn on_credit(&mut self, id: ConnId, lane: Lane, bytes: u64, full: bool) -> Result<(), Fault> {
        let (sender, shared) = self.sender(id);
        Ok(sender.on_credit(shared, lane, bytes, full)?)
    }

    pub fn on_accepted(&mut self, id: ConnId, tag: u64) {
        let (sender, shared) = self.sender(id);
        sender.on_accepted(shared, tag);
    }

    pub fn on_pull(&mut self, id: ConnId, offer: u64, registered: bool, keep: bool) -> Result<(), Fault> {
        let (sender, shared) = self.sender(id);
        sender.on_pull(shared, offer, registered, keep)
    }

    pub fn on_registered(&mut self, id: ConnId, offer: u64, outcome: Result<wire::Remote, Payload>) {
        let (sender, shared) = self.sender(id);
        sender.on_registered(shared, offer, outcome);
    }

    pub fn on_done(&mut self, id: ConnId, offer: u64) -> Result<(), Fault> {
        let (sender, shared) = self.sender(id);
        sender.on_done(shared, offer)
    }

    pub fn on_refuse(&mut self, id: ConnId, offer: u64, result: impl FnOnce(u64) -> Result<()>) -> Result<(), Fault> {
        let (sender, shared) = self.sender(id);
        sender.on_refuse(shared, offer, result)
    }

    /// Fails the sends in these contexts of which nothing has left.
    pub fn fail_queued(&mut self, id: ConnId, contexts: &RangeInclusive<u64>, error: &Error) {
        let (sender, shared) = self.sender(id);
        sender.fail_queued(shared, contexts, error);
    }

    /// Withdraws the sends in these contexts, as far as they are not under way, and ends their use of loans.
    pub fn withdraw_all(&mut self, id: ConnId, contexts: &RangeInclusive<u64>, error: &Error) {
        let (sender, shared) = self.sender(id);
        sender.withdraw_all(shared, contexts, error);
    }

    /// The same, and fails the futures of the sends that are under way.
    pub fn fail_at_once(&mut self, id: ConnId, contexts: &RangeInclusive<u64>, error: &Error) {
        let (sender, shared) = self.sender(id);
        sender.fail_at_once(shared, contexts, error);
    }

    pub fn take_sends(&mut self) -> impl Sized + use<> {
        std::mem::take(&mut self.shared.sends)
    }

    /// Frees the tables that a past burst left empty.
    pub fn trim(&mut self) {
        self.all.iter_mut().for_each(|(_, conn)| conn.unanswered.trim());
        if self.shared.sends.is_empty() {
            self.shared.sends = Default::default();
        }
    }

    /// Whether any send, or any record of one, is left.
    #[cfg(any(test, fuzzing))]
    pub fn has_sends(&self) -> bool {
        !self.shared.sends.is_empty() || self.iter().any(|(_, conn)| !conn.sender.queues().is_empty())
    }

    /// For each lane: the credit that this end has, and what it has of the other end's.
    #[cfg(test)]
    pub fn credit(&self, id: ConnId) -> [(usize, usize); 2] {
        let conn = &self[id];
        [Lane::Messages, Lane::Collectives].map(|it| (conn.sender.credit(it), conn.windows[it as usize].used_bytes()))
    }

    #[cfg(test)]
    pub fn wind_forward(&mut self, id: ConnId, bytes_left: u64, offers_left: u64) {
        self[id].sender.wind_forward(bytes_left, offers_left);
    }
}
