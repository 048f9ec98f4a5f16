//! The receiving side's state, and the queues that receives and messages enter and leave.

use std::collections::BTreeMap;

use slab::Slab;
use slotmap::{Key, SlotMap};

use super::budget::Budget;
use super::context::{Context, Inbox};
use super::heads::Head;
use super::message::{Claim, Messages, Stage};
use super::posted::Posted;
use super::receive::{Filter, Matching, Receive, Receives, RecvState};
use super::unexpected::Entry;
use crate::proto::connection::Connections;
use crate::proto::ids::{ConnId, ContextId, InboxId, MessageId, RecvId};
use crate::proto::wire::{Version, context};

/// Beyond this many, a context's index of heads forgets the masks that no receive is waiting with.
const KEPT_MASKS: usize = 8;

/// Matching that a change has made necessary. It is put off until the change is complete.
#[derive(Debug)]
pub(super) enum Task {
    /// A receive has lost its message. With its order.
    Rematch(u64, RecvId),
    /// The context has a death to report, or nobody left to send.
    Review(ContextId),
    /// The heads for this filter have changed.
    Heads(ContextId, Filter),
    /// The sender's messages that wait for leave to allocate may get it.
    Allocate(ConnId),
}

/// All contexts, with the receives and messages in them, and the budget that they share.
///
/// Invariant, once [`Inbound::serve`] has run: no waiting receive or probe fits an unexpected message, except that a
/// [`Matching::FirstWhole`] receive may fit heads that are not whole.
#[derive(Debug)]
pub struct Inbound {
    pub(super) contexts: Slab<Context>,
    pub(super) inboxes: SlotMap<InboxId, Inbox>,
    pub(super) receives: Receives,
    pub(super) messages: Messages,
    pub(super) budget: Budget,
    /// The calls that were offered out of turn, by method and order.
    pub(super) out_of_turn: BTreeMap<(u64, u64), MessageId>,
    pub(super) tasks: Vec<Task>,
    /// Orders receives, arrivals and deaths; 64 bits last for centuries.
    clock: u64,
}

impl Inbound {
    pub fn new(budget_bytes: usize) -> Inbound {
        let (contexts, inboxes, receives, messages, out_of_turn, tasks) = Default::default();
        let budget = Budget::new(budget_bytes);
        Inbound { contexts, inboxes, receives, messages, budget, out_of_turn, tasks, clock: 0 }
    }

    #[inline]
    pub(super) fn next_order(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// The queue that a receive waits in, unless it is matched in order.
    #[inline]
    fn queue<'a>(
        contexts: &'a mut Slab<Context>,
        inboxes: &'a mut SlotMap<InboxId, Inbox>,
        receive: &Receive,
    ) -> &'a mut Posted {
        match (receive.inbox.is_null(), receive.matching) {
            (false, Matching::Probe) => &mut inboxes[receive.inbox].probes,
            (false, _) => &mut inboxes[receive.inbox].posted,
            (true, Matching::Probe) => &mut contexts[receive.context.index()].probes,
            (true, Matching::FirstWhole) => &mut contexts[receive.context.index()].first_whole,
            (true, _) => &mut contexts[receive.context.index()].posted,
        }
    }

    /// Lets a receive wait.
    pub(super) fn list_receive(&mut self, id: RecvId) {
        let receive = &mut self.receives[id];
        receive.state = RecvState::Posted;
        if receive.inbox.is_null() && receive.matching != Matching::Probe {
            self.contexts[receive.context.index()].wanted_tags.add(receive.filter);
        }
        if receive.matching != Matching::InOrder {
            return Inbound::queue(&mut self.contexts, &mut self.inboxes, receive).insert(&mut self.receives, id);
        }
        let (order, queue) = (receive.order, &mut self.inboxes[receive.inbox].in_order);
        let younger = queue.iter(&self.receives).find(|(_, other)| other.order > order).map(|(younger, _)| younger);
        match younger {
            Some(younger) => queue.insert_before(&mut self.receives, younger, id),
            None => queue.push_back(&mut self.receives, id),
        }
    }

    /// Takes a receive out of its queue, if it is in one.
    pub(super) fn unlist_receive(&mut self, id: RecvId) {
        let receive = &mut self.receives[id];
        if !matches!(receive.state, RecvState::Posted) {
            return;
        }
        receive.state = RecvState::Unlisted;
        match receive.matching {
            Matching::InOrder => self.inboxes[receive.inbox].in_order.remove(&mut self.receives, id),
            _ => Inbound::queue(&mut self.contexts, &mut self.inboxes, receive).remove(&mut self.receives, id),
        }
    }

    /// Adds a message to the unexpected ones.
    pub(super) fn list_message(&mut self, conns: &mut Connections, id: MessageId) {
        let message = &mut self.messages[id];
        message.claim = Claim::Unexpected;
        self.inboxes[message.inbox].unexpected.insert(Entry { order: message.order, tag: message.envelope.tag, id });
        self.list_call(conns, id);
        self.refresh_heads_for(id);
    }

    /// Makes a call known by its number, so that its caller can give it up.
    pub(super) fn list_call(&mut self, conns: &mut Connections, id: MessageId) {
        let message = &self.messages[id];
        if context::is_requests(message.envelope.context) && conns[message.conn].agreement().version >= Version::V2 {
            conns[message.conn].calls.insert(message.envelope.aux, id);
        }
    }

    /// Takes a message out of whichever queue it is in. Returns the receive that was bound to it.
    pub(super) fn unlist_message(&mut self, conns: &mut Connections, id: MessageId) -> Option<RecvId> {
        let message = &mut self.messages[id];
        let (envelope, order, inbox) = (message.envelope, message.order, message.inbox);
        let claim = std::mem::replace(&mut message.claim, Claim::Unlisted);
        if context::is_requests(envelope.context) {
            conns[message.conn].calls.remove(&envelope.aux);
        }
        match claim {
            Claim::Unexpected => {
                self.budget.forget(message.conn, order);
                self.inboxes[inbox].unexpected.remove(order, envelope.tag);
                self.refresh_heads(inbox, envelope.tag);
            }
            Claim::OutOfTurn => drop(self.out_of_turn.remove(&(envelope.tag, order))),
            Claim::Receive(receive) => {
                self.inboxes[inbox].bound.remove(&mut self.messages, id);
                return Some(receive);
            }
            Claim::Unlisted | Claim::Discard(_) => {}
        }
        None
    }

    pub(super) fn set_stage(&mut self, id: MessageId, stage: Stage) {
        let message = &mut self.messages[id];
        if std::mem::replace(&mut message.stage, stage) == Stage::AwaitingAllocation {
            self.budget.awaiting_allocation(message.conn).remove(&message.order);
        }
        if stage == Stage::AwaitingAllocation {
            self.budget.awaiting_allocation(message.conn).insert(message.order, id);
        }
        self.refresh_heads_for(id);
    }

    /// After a change to a message that may be a head.
    pub(super) fn refresh_heads_for(&mut self, id: MessageId) {
        let message = &self.messages[id];
        if message.claim == Claim::Unexpected {
            self.refresh_heads(message.inbox, message.envelope.tag);
        }
    }

    /// After a change to an inbox's unexpected messages with `tag`.
    fn refresh_heads(&mut self, inbox: InboxId, tag: u64) {
        let context = self.inboxes[inbox].context.index();
        for at in 0..self.contexts[context].heads.masks().len() {
            self.refresh_head(inbox, Filter::new(tag, self.contexts[context].heads.masks()[at]));
        }
    }

    fn refresh_head(&mut self, id: InboxId, filter: Filter) {
        let inbox = &mut self.inboxes[id];
        let head = inbox.unexpected.first(filter).map(|Entry { order, id, .. }| Head {
            readiness: self.messages[id].readiness(),
            order,
            id,
        });
        let context = &mut self.contexts[inbox.context.index()];
        if context.heads.set(filter, id, head) && !context.first_whole.is_empty() {
            self.tasks.push(Task::Heads(inbox.context, filter));
        }
    }

    /// Makes sure that the context's heads are known for `mask`.
    pub(super) fn index_heads(&mut self, id: ContextId, mask: u64) {
        let context = &mut self.contexts[id.index()];
        if context.heads.masks().contains(&mask) {
            return;
        }
        if context.heads.masks().len() >= KEPT_MASKS {
            let queues = [&context.posted, &context.first_whole, &context.probes];
            context.heads.retain_masks(|mask| queues.iter().any(|queue| queue.has_mask(mask)));
        }
        context.heads.add_mask(mask);
        for inbox in context.all_inboxes() {
            for entry in self.inboxes[inbox].unexpected.iter().collect::<Vec<_>>() {
                self.refresh_head(inbox, Filter::new(entry.tag, mask));
            }
        }
    }
}
