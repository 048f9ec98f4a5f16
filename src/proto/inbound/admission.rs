//! Keeps messages within the [`Budget`](super::budget::Budget): what each is charged, and what happens to those that
//! wait for room.
//!
//! An eager message arrives within its connection's window. If no receive wants it, its cost moves to the budget and
//! the credit goes back. Where the budget has no room, the cost stays in the window, and the sender offers its messages.

use super::budget::Grant;
use super::message::{Allocation, Claim, Message, Place, Stage};
use super::receive::RecvTarget;
use super::state::{Inbound, Task};
use crate::proto::connection::Connections;
use crate::proto::ids::{ConnId, MessageId, RecvId};
use crate::proto::wire::{Lane, OVERHEAD_BYTES, Refusal, ZeroCopy};

impl Inbound {
    /// What the sender's unexpected messages take of the budget.
    pub fn budget_used_by(&self, conn: ConnId) -> usize {
        self.budget.used_by(conn)
    }

    pub fn share_bytes(&self) -> usize {
        self.budget.share_bytes()
    }

    /// Charges a new eager message that has to wait.
    pub(super) fn charge_eager(&mut self, conns: &mut Connections, id: MessageId) {
        let message = &mut self.messages[id];
        let (conn, lane, credit) = (message.conn, message.lane(), message.len + OVERHEAD_BYTES);
        conns[conn].window(lane).hold(credit);
        message.charged_bytes = if lane == Lane::Messages { message.cost() } else { credit };
        match lane {
            Lane::Messages => {
                // A buffer is rounded up, which the window does not know of.
                self.budget.charge(conn, message.charged_bytes - credit);
                self.move_window_to_budget(conns, conn);
            }
            Lane::Collectives => conns.report_credit(conn, lane),
        }
    }

    fn move_window_to_budget(&mut self, conns: &mut Connections, conn: ConnId) {
        let window = conns[conn].window(Lane::Messages);
        let bytes = window.release(self.budget.room(conn, window.held_bytes()));
        self.budget.set_holds_window(conn, window.held_bytes() > 0);
        self.budget.charge(conn, bytes);
        conns.report_credit(conn, Lane::Messages);
    }

    /// Counts a message against the budget, room or not.
    fn charge(&mut self, id: MessageId) {
        self.release_allocation(id);
        let message = &mut self.messages[id];
        message.charged_bytes = message.cost();
        message.is_overdraft = self.budget.room(message.conn, message.charged_bytes) < message.charged_bytes;
        self.budget.forget(message.conn, message.order);
        self.budget.charge(message.conn, message.charged_bytes);
    }

    /// A message is no longer unexpected. What its sender holds of the window is freed before its share of the budget.
    pub(super) fn release_charge(&mut self, conns: &mut Connections, id: MessageId) {
        let message = &mut self.messages[id];
        let (conn, lane, bytes) = (message.conn, message.lane(), std::mem::take(&mut message.charged_bytes));
        if bytes == 0 {
            return;
        }
        let window = conns[conn].window(lane);
        // What the buffer was rounded up by never took credit, and so must give none back. Nor must an overdraft, or the
        // messages in the window would inherit it, and the sender could add as many again.
        let credit = if std::mem::take(&mut message.is_overdraft) { 0 } else { message.len + OVERHEAD_BYTES };
        let in_window = window.release(bytes.min(credit));
        if lane == Lane::Messages {
            self.budget.set_holds_window(conn, window.held_bytes() > 0);
            self.budget.release(conn, bytes - in_window);
        }
        conns.report_credit(conn, lane);
    }

    pub(super) fn release_allocation(&mut self, id: MessageId) {
        let message = &mut self.messages[id];
        let allocation = std::mem::replace(&mut message.allocation, Allocation::None);
        self.budget.deallocate(message.conn, allocation, message.len);
        if allocation != Allocation::None && !self.budget.awaiting_allocation(message.conn).is_empty() {
            self.tasks.push(Task::Allocate(message.conn));
        }
    }

    /// Files a message that is new, or that its receive has let go of, and sees to its room if it has to wait.
    pub(super) fn give_back(&mut self, conns: &mut Connections, id: MessageId) {
        if self.messages[id].stage == Stage::AwaitingAllocation {
            self.set_stage(id, Stage::Offered);
        }
        if !self.file(conns, id) {
            return;
        }
        let message = &self.messages[id];
        match (message.is_pulled(), message.allocation) {
            // Its memory is there already, and nothing else would count it.
            (true, Allocation::None) => self.charge(id),
            (false, _) if message.is_sync() || message.lane() == Lane::Collectives => {}
            _ => self.budget.wait(message.conn, message.order, message.cost(), id),
        }
    }

    /// Whether [`Inbound::admit`] has something to do.
    #[inline]
    pub fn wants_admission(&self) -> bool {
        self.budget.has_grant()
    }

    /// Gives free room to the senders that wait for it. This is best left until the rush is over, since a message that
    /// was just offered may be about to get a receive, and can then go straight to its buffer.
    pub fn admit(&mut self, conns: &mut Connections) {
        while let Some(grant) = self.budget.next_grant() {
            match grant {
                Grant::Window(conn) => self.move_window_to_budget(conns, conn),
                Grant::Message(id) => _ = self.admit_message(conns, id),
                Grant::Evict(id) => self.discard(conns, id, Refusal::Discarded),
            }
        }
    }

    /// Charges an unexpected message for which the budget has room, and pulls it; `false` without memory.
    fn admit_message(&mut self, conns: &mut Connections, id: MessageId) -> bool {
        let message = &self.messages[id];
        self.budget.forget(message.conn, message.order);
        let admitted = message.is_pulled() || self.pull(conns, id, None);
        if admitted {
            self.charge(id);
            self.release_sender_unless_sync(conns, id);
        }
        admitted
    }

    /// Pulls an offered message for the receive that has matched it; `false` without memory.
    pub(super) fn pull_for(&mut self, conns: &mut Connections, id: MessageId, receive: RecvId) -> bool {
        let message = &self.messages[id];
        let allocates = match &mut self.receives[receive].target {
            // A collective must never wait for another's memory, which may be waiting for it.
            _ if message.lane() == Lane::Collectives => false,
            RecvTarget::Buffer(storage) => !storage.clear_for(message.len),
            target => matches!(target, RecvTarget::Fresh | RecvTarget::Exact(_)),
        };
        match allocates {
            true => self.allocate_and_pull(conns, id, Some(receive)),
            false => self.pull(conns, id, Some(receive)),
        }
    }

    /// Pulls an unexpected message for receives that wait for a whole one; `false` without memory.
    pub(super) fn pull_once_allocated(&mut self, conns: &mut Connections, id: MessageId) -> bool {
        self.allocate_and_pull(conns, id, None)
    }

    /// Pulls now, or once there is leave to allocate. A view counts too, since either end may yet turn it into a copy.
    fn allocate_and_pull(&mut self, conns: &mut Connections, id: MessageId, receive: Option<RecvId>) -> bool {
        let Message { conn, len, .. } = self.messages[id];
        let Some(allocation) = self.budget.allocate(conn, id, len) else {
            self.set_stage(id, Stage::AwaitingAllocation);
            self.tasks.push(Task::Allocate(conn));
            return true;
        };
        self.messages[id].allocation = allocation;
        let pulled = self.pull(conns, id, receive);
        if !pulled {
            self.set_stage(id, Stage::Offered);
            self.release_allocation(id);
        }
        pulled
    }

    /// Pulls those of the sender's messages that now get leave to allocate.
    pub(super) fn allocate_for_awaiting(&mut self, conns: &mut Connections, conn: ConnId) {
        while let Some((_, &id)) = self.budget.awaiting_allocation(conn).first_key_value() {
            let Message { len, claim, .. } = self.messages[id];
            let Some(allocation) = self.budget.allocate(conn, id, len) else {
                if self.vacate_exemption(conn) { continue } else { return }
            };
            self.messages[id].allocation = allocation;
            let receive = if let Claim::Receive(receive) = claim { Some(receive) } else { None };
            if !self.pull(conns, id, receive) {
                self.set_stage(id, Stage::Offered);
                self.release_allocation(id);
                if let Some(receive) = receive {
                    self.unlist_message(conns, id);
                    self.fail_for_memory(conns, receive, len);
                    self.give_back(conns, id);
                }
            }
        }
    }

    /// A receive needs the sender's exemption. If the message that has it is whole and nobody wants it, it makes way.
    fn vacate_exemption(&mut self, conn: ConnId) -> bool {
        let Some(id) = self.budget.exempt(conn) else { return false };
        let message = &mut self.messages[id];
        if (message.stage, message.claim) != (Stage::Whole, Claim::Unexpected) {
            return false;
        }
        let Some(offer) = &mut message.offer else {
            // Its sender has not kept it, so it stays, beyond the budget.
            self.charge(id);
            return true;
        };
        offer.zero_copy = ZeroCopy::None;
        (message.place, message.arrived, message.kept) = (Place::None, 0, false);
        (message.is_overdue, message.arrived_at_check) = (false, None);
        if offer.sync {
            self.budget.forget(conn, message.order);
        }
        self.release_allocation(id);
        self.set_stage(id, Stage::Offered);
        true
    }

    /// The caller has given up a call. If no receive has it, it stays only while it has room that nothing else needs.
    pub fn on_cancel(&mut self, conns: &mut Connections, conn: ConnId, call: u64) {
        let Some(&id) = conns[conn].calls.get(&call) else { return };
        let (message, cost) = (&self.messages[id], self.messages[id].cost());
        let order = message.order;
        let may_wait = message.claim == Claim::Unexpected && !message.is_sync();
        let has_room = message.charged_bytes > 0
            || (may_wait && self.budget.room(conn, cost) == cost && self.admit_message(conns, id));
        match has_room {
            true => self.budget.mark_cancelled(conn, order, cost, id),
            false => self.discard(conns, id, Refusal::Discarded),
        }
    }
}
