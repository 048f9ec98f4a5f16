//! Pairs receives with messages: the oldest receive for a message, and the oldest message for a receive.
//!
//! A [`Matching::FirstWhole`] receive may pass over one sender's unfinished message for another's. The outcome is always
//! one that plain matching would also have given, had the senders' messages arrived in another order.

use std::time::Duration;

use slotmap::Key;

use super::message::{Claim, Message, Readiness};
use super::posted::{Posted, WantedTags, older};
use super::receive::{Filter, Matching, Receive, RecvState, RecvTarget};
use super::state::{Inbound, Task};
use super::unexpected::Entry;
use crate::proto::connection::Connections;
use crate::proto::ids::{ContextId, InboxId, MessageId, RecvId};
use crate::proto::output::Owner;
use crate::proto::timers::Timer;
use crate::proto::wire::{Envelope, Lane, Refusal, context};

/// A message is overdue if, while other senders wait, less than so many of its bytes arrive in this time.
const PATIENCE: Duration = Duration::from_millis(25);
const LEAST_PROGRESS_BYTES: usize = 32 << 10;

/// What a receive asks for. In a collective, the message must have the filter's tag, and `aux`.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub filter: Filter,
    pub aux: u64,
    pub owner: Owner,
}

impl Inbound {
    /// Starts a receive or a probe: from the sender of `inbox`, or with a null one from any.
    #[inline(always)]
    pub fn post(
        &mut self,
        conns: &mut Connections,
        (context, inbox): (ContextId, InboxId),
        Wanted { filter, aux, owner }: Wanted,
        target: impl Into<RecvTarget>,
    ) -> RecvId {
        let (order, mut matching) = (self.next_order(), Matching::ByTag);
        // Made in its slot, which spares copying it there.
        let id = self.receives.insert_with_key(|_| {
            let (target, state, neighbours) = (target.into(), RecvState::Posted, Default::default());
            matching = match (&target, owner) {
                (_, Owner::Collective(..)) => Matching::InOrder,
                (RecvTarget::Probe(_) | RecvTarget::Retag(_), _) => Matching::Probe,
                (RecvTarget::Fresh | RecvTarget::Exact(_), _) if inbox.is_null() => Matching::FirstWhole,
                _ => Matching::ByTag,
            };
            Receive { filter, aux, order, context, inbox, matching, target, is_fitted: false, state, owner, neighbours }
        });
        let searched = if matching == Matching::InOrder { Filter::ANY } else { filter };
        // A receive for which there is nothing yet only joins the back of its queue.
        if let Some(inbox) = self.inboxes.get_mut(inbox)
            && matching != Matching::Probe
            && inbox.ended.is_none()
            && inbox.unexpected.first(searched).is_none()
            && self.out_of_turn.is_empty()
        {
            match matching {
                Matching::InOrder => inbox.in_order.push_back(&mut self.receives, id),
                _ => inbox.posted.push(&mut self.receives, id, filter),
            }
        } else {
            self.place_new(conns, id);
        }
        id
    }

    #[inline(never)]
    fn place_new(&mut self, conns: &mut Connections, id: RecvId) {
        self.place(conns, id);
        self.serve(conns);
    }

    /// Matches a receive that is in no queue, fails it, or lets it wait.
    fn place(&mut self, conns: &mut Connections, id: RecvId) {
        self.receives[id].state = RecvState::Unlisted;
        let Receive { context, inbox, filter, matching, .. } = self.receives[id];
        if inbox.is_null() {
            self.index_heads(context, filter.mask);
        }
        if self.resolve(conns, id) {
            return;
        }
        self.list_receive(id);
        if matching == Matching::FirstWhole {
            self.pull_for_waiting(conns, context, filter);
        }
        if self.contexts[context.index()].wire == context::REQUEST && filter.mask != 0 {
            self.admit_out_of_turn(conns, inbox, filter);
        }
    }

    /// Ends or binds a receive, if it can be, and says whether it did.
    fn resolve(&mut self, conns: &mut Connections, id: RecvId) -> bool {
        loop {
            let found = self.find_message(id);
            if self.report_death(conns, id, found.map(|(order, _)| order)) {
                return true;
            }
            let Some((order, message)) = found else { return self.fail_if_hopeless(conns, id) };
            let Receive { context, filter, matching, .. } = self.receives[id];
            let (taker, message) = self.first_in_call_order(id, message);
            match &mut self.receives[taker].target {
                RecvTarget::Probe(_) => self.answer_probe(conns, taker, message),
                &mut RecvTarget::Retag(tag) => {
                    self.answer_probe(conns, taker, message);
                    self.retag(message, tag);
                }
                target => {
                    self.receives[taker].is_fitted |= target.fit(self.messages[message].len);
                    self.bind(conns, message, taker);
                }
            }
            if taker == id {
                if matching == Matching::FirstWhole {
                    self.pull_passed_over(conns, context, filter, order);
                }
                return true;
            }
        }
    }

    /// Gives an unexpected message another tag, which no waiting receive or probe may fit.
    #[cold]
    fn retag(&mut self, id: MessageId, tag: u64) {
        let Message { inbox, order, envelope, .. } = self.messages[id];
        self.inboxes[inbox].unexpected.remove(order, envelope.tag);
        self.refresh_heads_for(id);
        self.messages[id].envelope.tag = tag;
        self.inboxes[inbox].unexpected.insert(Entry { order, tag, id });
        self.refresh_heads_for(id);
    }

    /// The order and id of the message that the receive would take.
    fn find_message(&mut self, id: RecvId) -> Option<(u64, MessageId)> {
        let Receive { context, inbox, filter, matching, .. } = self.receives[id];
        let heads = &self.contexts[context.index()].heads;
        match (self.inboxes.get_mut(inbox), matching) {
            (Some(inbox), Matching::InOrder) => inbox.unexpected.first(Filter::ANY).map(|it| (it.order, it.id)),
            (Some(inbox), _) => inbox.unexpected.first(filter).map(|it| (it.order, it.id)),
            (None, Matching::FirstWhole) => heads.oldest(filter, Readiness::Whole),
            (None, _) => heads.oldest_of_all(filter),
        }
    }

    /// An older receive that is waiting for a whole message may fit `message` too. It then has to settle for this
    /// sender first. A probe comes after every receive. Returns the receive that is next, with its message.
    fn first_in_call_order(&mut self, mut id: RecvId, mut message: MessageId) -> (RecvId, MessageId) {
        let inbox = &mut self.inboxes[self.messages[message].inbox];
        let waiting = &self.contexts[inbox.context.index()].first_whole;
        while let Some((order, older)) = waiting.oldest(&self.receives, self.messages[message].envelope.tag)
            && (order < self.receives[id].order || self.receives[id].matching == Matching::Probe)
        {
            (id, message) = (older, inbox.unexpected.first(self.receives[older].filter).map_or(message, |it| it.id));
        }
        (id, message)
    }

    /// Fails an any-source receive with a death, unless a message of `order` came before that. A probe sees the death,
    /// but leaves it for a receive.
    fn report_death(&mut self, conns: &mut Connections, id: RecvId, order: Option<u64>) -> bool {
        let Receive { context, inbox, filter, matching, owner, .. } = self.receives[id];
        let context = &mut self.contexts[context.index()];
        let Some(death) = context.deaths.front().filter(|_| inbox.is_null()) else { return false };
        let last_words = context.inbox(death.member).and_then(|dead| self.inboxes[dead].unexpected.first(filter));
        if last_words.is_some() || order.is_some_and(|order| order < death.order) {
            return false;
        }
        let state = match matching {
            Matching::Probe => RecvState::Failed(death.error.clone()),
            _ => RecvState::Reporting(Box::new(context.deaths.pop_front().expect("it was just seen"))),
        };
        self.unlist_receive(id);
        self.receives[id].state = state;
        conns.out().wake(owner);
        true
    }

    /// Fails a receive for which no message will come.
    fn fail_if_hopeless(&mut self, conns: &mut Connections, id: RecvId) -> bool {
        let Receive { context, inbox, filter, .. } = self.receives[id];
        let context = &self.contexts[context.index()];
        let why = match self.inboxes.get(inbox) {
            Some(inbox) => inbox.ended.as_ref(),
            None => {
                let deserted = context.deserted.as_ref().filter(|_| context.heads.oldest_of_all(filter).is_none());
                context.closed.as_ref().or(deserted)
            }
        };
        why.cloned().map(|error| self.fail_receive(conns, id, error)).is_some()
    }

    /// Takes the receive that gets a whole message, which has just come, out of its queue. Returns also the message's
    /// source. `None` means that there is no such receive, or that earlier messages have to be seen to first.
    #[inline(always)]
    pub(super) fn take_receive(&mut self, id: InboxId, envelope: Envelope) -> Option<(RecvId, usize)> {
        let inbox = &mut self.inboxes[id];
        let (source, context) = (inbox.source, &self.contexts[inbox.context.index()]);
        let receive = if Lane::of(envelope.context) == Lane::Collectives {
            inbox.in_order.take_first(&mut self.receives, |_| true)
        } else if inbox.posted.is_exact() && !context.wanted_tags.may_include(envelope.tag) {
            inbox.posted.take_exact(&mut self.receives, envelope.tag)
        } else {
            self.take_oldest_receive(id, envelope.tag)
        };
        Some((receive?, source))
    }

    /// Where receives with different masks or sources compete for the message.
    #[inline(never)]
    fn take_oldest_receive(&mut self, id: InboxId, tag: u64) -> Option<RecvId> {
        let inbox = &mut self.inboxes[id];
        let context = &mut self.contexts[inbox.context.index()];
        if context.posted.is_empty() && context.first_whole.is_empty() {
            context.wanted_tags = WantedTags::default();
        }
        let oldest_in = |queue: &Posted| if queue.is_empty() { None } else { queue.oldest(&self.receives, tag) };
        let own = oldest_in(&inbox.posted);
        match older(own, older(oldest_in(&context.posted), oldest_in(&context.first_whole)))? {
            oldest @ (_, receive) if Some(oldest) == own => {
                inbox.posted.remove(&mut self.receives, receive);
                Some(receive)
            }
            (_, any_source) => {
                inbox.unexpected.first(self.receives[any_source].filter).is_none().then_some(())?;
                self.unlist_receive(any_source);
                Some(any_source)
            }
        }
    }

    /// Finds a message that is in no queue its receive, or lets it wait, or throws it away if nobody will read it. Says
    /// whether it waits.
    pub(super) fn file(&mut self, conns: &mut Connections, id: MessageId) -> bool {
        self.list_message(conns, id);
        while let Some(&Message { claim: Claim::Unexpected, inbox, envelope: Envelope { tag, .. }, .. }) =
            self.messages.get(id)
        {
            let (inbox, receives) = (&self.inboxes[inbox], &self.receives);
            let context = &self.contexts[inbox.context.index()];
            let by_tag = older(inbox.posted.oldest(receives, tag), context.posted.oldest(receives, tag));
            let probe = older(inbox.probes.oldest(receives, tag), context.probes.oldest(receives, tag));
            match (inbox.in_order.first().or(by_tag.map(|it| it.1)), self.refusal(id), probe) {
                (Some(receive), ..) | (None, None, Some((_, receive))) => _ = self.resolve(conns, receive),
                (None, Some(why), _) => self.discard(conns, id, why),
                (None, None, None) => return true,
            }
        }
        false
    }

    /// Why a message that no receive takes at once is not to be kept, if that is so.
    fn refusal(&self, id: MessageId) -> Option<Refusal> {
        let message = &self.messages[id];
        let inbox = &self.inboxes[message.inbox];
        let channels = inbox.channels.as_ref().or(self.contexts[inbox.context.index()].channels.as_ref());
        let is_over = channels.is_some_and(|channels| channels.is_over(message.envelope.tag));
        inbox.refusal.or(is_over.then_some(Refusal::Discarded))
    }

    /// Does the matching that recent changes call for. The engine calls this before it returns to its caller.
    #[inline]
    pub fn serve(&mut self, conns: &mut Connections) {
        if !self.tasks.is_empty() {
            self.serve_tasks(conns);
        }
    }

    fn serve_tasks(&mut self, conns: &mut Connections) {
        let mut allocating = Vec::new();
        while !self.tasks.is_empty() {
            let mut tasks = std::mem::take(&mut self.tasks);
            tasks.sort_by_key(|task| if let Task::Rematch(order, _) = task { *order } else { u64::MAX });
            for task in tasks {
                match task {
                    Task::Rematch(_, id) if self.receives.contains_key(id) => self.place(conns, id),
                    Task::Review(context) if self.contexts.contains(context.index()) => self.review(conns, context),
                    Task::Heads(context, filter) if self.contexts.contains(context.index()) => {
                        self.serve_filter(conns, context, filter);
                    }
                    Task::Allocate(conn) => allocating.push(conn),
                    _ => {}
                }
            }
            // Last, since it may take the memory of a message that a receive was about to get.
            while self.tasks.is_empty()
                && let Some(conn) = allocating.pop()
            {
                self.allocate_for_awaiting(conns, conn);
            }
        }
    }

    /// Lets the context's any-source receives, in call order, report deaths or learn that nobody is left.
    fn review(&mut self, conns: &mut Connections, id: ContextId) {
        let queues = self.contexts[id.index()].any_source_queues();
        let mut all = queues.map(|queue| queue.in_call_order(&self.receives)).concat();
        all.sort_by_key(|&receive| (self.receives[receive].matching != Matching::Probe, self.receives[receive].order));
        for receive in all {
            if matches!(self.receives[receive].state, RecvState::Posted) {
                self.resolve(conns, receive);
            }
        }
    }

    fn serve_filter(&mut self, conns: &mut Connections, context: ContextId, filter: Filter) {
        while let Some((_, id)) = self.contexts[context.index()].first_whole.oldest_with(&self.receives, filter) {
            if !self.resolve(conns, id) {
                return self.pull_for_waiting(conns, context, filter);
            }
        }
    }

    /// Sees that some message is on its way to the receives that wait with `filter`, if any is offered.
    fn pull_for_waiting(&mut self, conns: &mut Connections, context: ContextId, filter: Filter) {
        let heads = &self.contexts[context.index()].heads;
        match (heads.oldest(filter, Readiness::Offered), heads.oldest(filter, Readiness::Arriving)) {
            (Some(_), Some(_)) => conns.out().timers.set_unless_running(Timer::SlowSenders(context), PATIENCE),
            (Some(_), None) => self.pull_next_head(conns, context, filter),
            (None, _) => {}
        }
    }

    /// A whole message of `order` was taken. If that overtook an offer, the offer is pulled for a later receive, or a
    /// sender that always has something whole would starve it.
    fn pull_passed_over(&mut self, conns: &mut Connections, context: ContextId, filter: Filter, order: u64) {
        let heads = &self.contexts[context.index()].heads;
        let Some((_, offer)) = heads.oldest(filter, Readiness::Offered).filter(|offer| offer.0 < order) else { return };
        match heads.oldest(filter, Readiness::Arriving) {
            Some(_) => conns.out().timers.set_unless_running(Timer::SlowSenders(context), PATIENCE),
            // Without memory it stays offered, and fails the receive that has nothing else to take.
            None => _ = self.pull_once_allocated(conns, offer),
        }
    }

    fn pull_next_head(&mut self, conns: &mut Connections, id: ContextId, filter: Filter) {
        let context = &self.contexts[id.index()];
        if let Some((_, receive)) = context.first_whole.oldest_with(&self.receives, filter)
            && let Some((_, message)) = context.heads.oldest(filter, Readiness::Offered)
            && !self.pull_once_allocated(conns, message)
        {
            self.fail_for_memory(conns, receive, self.messages[message].len);
            self.tasks.push(Task::Heads(id, filter));
        }
    }

    /// Stops waiting for the heads that hardly move, and asks two other senders for each.
    pub fn pass_over_slow_senders(&mut self, conns: &mut Connections, context: ContextId) {
        let mut heads = self.contexts.get(context.index()).map(|context| context.heads.arriving()).unwrap_or_default();
        self.tasks.extend(heads.iter().map(|&(filter, _)| Task::Heads(context, filter)));
        heads.sort_unstable_by_key(|head| head.1);
        for alike in heads.chunk_by(|a, b| a.1 == b.1) {
            let message = &mut self.messages[alike[0].1];
            let before = message.arrived_at_check.replace(message.arrived);
            if before.is_some_and(|before| message.arrived < before + LEAST_PROGRESS_BYTES) {
                message.is_overdue = true;
                self.refresh_heads_for(alike[0].1);
                alike.iter().chain(alike).for_each(|&(filter, _)| self.pull_next_head(conns, context, filter));
            }
        }
    }
}
