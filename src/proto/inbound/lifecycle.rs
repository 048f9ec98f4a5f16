//! How contexts, inboxes and channels begin and end.

use slotmap::Key;

use super::context::{Channels, Context, Inbox};
use super::message::{Claim, Message, Stage};
use super::receive::{Death, Filter};
use super::state::{Inbound, Task};
use crate::Error;
use crate::proto::connection::Connections;
use crate::proto::ids::{ConnId, ContextId, GroupId, InboxId, MessageId, RecvId, Route};
use crate::proto::wire::{Refusal, context};

impl Inbound {
    pub fn add_context(&mut self, wire: u64, group: Option<GroupId>) -> ContextId {
        // A call posts its receive before its request leaves, so a reply that finds none was given up.
        let refusal = context::is_replies(wire).then_some(Refusal::Discarded);
        let channels = context::is_shuffles(wire).then(Box::default);
        ContextId::new(self.contexts.insert(Context { wire, group, refusal, channels, ..Context::default() }))
    }

    #[inline]
    pub fn context(&self, id: ContextId) -> &Context {
        &self.contexts[id.index()]
    }

    #[inline]
    pub fn inbox(&self, id: InboxId) -> &Inbox {
        &self.inboxes[id]
    }

    /// Makes the inbox of `member`, whose messages come over `conn` and are reported as from `source`.
    pub fn add_inbox(
        &mut self,
        conns: &mut Connections,
        (id, member): (ContextId, usize),
        conn: ConnId,
        source: usize,
        ended: Option<Error>,
    ) -> InboxId {
        let context = &mut self.contexts[id.index()];
        let (posted, probes, in_order, unexpected, bound) = Default::default();
        let inbox = self.inboxes.insert(Inbox {
            context: id,
            wire: context.wire,
            conn,
            source,
            posted,
            probes,
            in_order,
            unexpected,
            bound,
            open_offers: 0,
            ended: context.closed.clone().or(ended),
            refusal: context.refusal,
            channels: matches!(context.wire, context::STREAM_DATA | context::STREAM_CREDIT).then(Box::default),
        });
        context.set_inbox(member, inbox);
        conns[conn].set_inbox(context.wire, Some(inbox));
        inbox
    }

    /// Forgets the inbox of `member`, which is closed and has no receives.
    pub fn remove_inbox(&mut self, conns: &mut Connections, context: ContextId, member: usize) {
        let context = &mut self.contexts[context.index()];
        let slot = context.inboxes.get_mut(member).map(std::mem::take);
        if let Some(inbox) = slot.and_then(|inbox| self.inboxes.remove(inbox)) {
            conns[inbox.conn].set_inbox(inbox.wire, None);
        }
    }

    /// Forgets a closed context.
    pub fn remove_context(&mut self, conns: &mut Connections, id: ContextId) {
        (0..self.context(id).inboxes.len()).for_each(|member| self.remove_inbox(conns, id, member));
        self.contexts.remove(id.index());
    }

    /// A new group knows its members: gives each inbox its `new` number, or drops it if its sender has none.
    pub fn renumber(&mut self, conns: &mut Connections, id: ContextId, new: impl Fn(usize) -> Option<usize>) {
        for old in (0..self.context(id).inboxes.len()).filter(|&old| new(old).is_none()) {
            self.context(id).inbox(old).into_iter().for_each(|inbox| self.purge(conns, inbox, Refusal::Discarded));
            self.remove_inbox(conns, id, old);
        }
        let context = &mut self.contexts[id.index()];
        for (old, inbox) in std::mem::take(&mut context.inboxes).into_iter().enumerate() {
            if let Some(member) = new(old).filter(|_| !inbox.is_null()) {
                context.set_inbox(member, inbox);
                self.inboxes[inbox].source = member;
            }
        }
    }

    fn waiting_in(&self, inbox: InboxId) -> Vec<RecvId> {
        let inbox = &self.inboxes[inbox];
        let in_order = inbox.in_order.iter(&self.receives).map(|(id, _)| id).collect();
        [inbox.posted.in_call_order(&self.receives), inbox.probes.in_call_order(&self.receives), in_order].concat()
    }

    /// Nothing new will come from the inbox's sender. What has come stays readable.
    pub fn end_inbox(&mut self, conns: &mut Connections, inbox: InboxId, error: &Error) {
        let error = self.inboxes[inbox].ended.get_or_insert_with(|| error.clone()).clone();
        let Inbox { conn, wire, .. } = self.inboxes[inbox];
        if context::is_requests(wire) {
            let (conn, out) = conns.with_output(conn);
            conn.unanswered.cancel_all(out, wire);
        }
        self.waiting_in(inbox).into_iter().for_each(|id| self.fail_receive(conns, id, error.clone()));
    }

    /// This end reads nothing more from the inbox: its operations fail with `error`, and its messages are refused.
    pub fn close_inbox(&mut self, conns: &mut Connections, inbox: InboxId, error: &Error, why: Refusal) {
        self.inboxes[inbox].ended = Some(error.clone());
        self.end_inbox(conns, inbox, error);
        self.purge(conns, inbox, why);
    }

    /// The same for a whole context.
    pub fn close_context(&mut self, conns: &mut Connections, id: ContextId, error: &Error, why: Refusal) {
        let context = &mut self.contexts[id.index()];
        (context.closed, context.refusal) = (Some(error.clone()), Some(why));
        context.deaths.clear();
        let any_source = context.any_source_queues().map(|queue| queue.in_call_order(&self.receives)).concat();
        any_source.into_iter().for_each(|receive| self.fail_receive(conns, receive, error.clone()));
        self.context(id).all_inboxes().into_iter().for_each(|inbox| self.close_inbox(conns, inbox, error, why));
    }

    /// Forgets the receives of a context of collectives without a word, and throws its messages away from now on.
    pub fn halt_context(&mut self, conns: &mut Connections, id: ContextId) {
        self.contexts[id.index()].refusal = Some(Refusal::Discarded);
        for inbox in self.context(id).all_inboxes() {
            self.purge(conns, inbox, Refusal::Discarded);
            for receive in self.waiting_in(inbox) {
                self.unlist_receive(receive);
                self.receives.remove(receive);
            }
        }
        for task in &self.tasks {
            if let &Task::Rematch(_, orphan) = task
                && self.receives.get(orphan).is_some_and(|receive| receive.context == id)
            {
                self.receives.remove(orphan);
            }
        }
    }

    /// The inbox's messages that have not been received, oldest first.
    fn messages_in(&self, conns: &Connections, id: InboxId) -> Vec<MessageId> {
        let inbox = &self.inboxes[id];
        let calls = conns[inbox.conn].calls.values().copied().filter(|_| inbox.wire == context::REQUEST);
        let mut all: Vec<_> = (inbox.unexpected.iter().map(|entry| entry.id))
            .chain(inbox.bound.iter(&self.messages).map(|(id, _)| id))
            .chain(calls.filter(|&call| self.messages[call].claim == Claim::OutOfTurn))
            .collect();
        all.sort_unstable_by_key(|&id| self.messages[id].order);
        all
    }

    /// Throws the inbox's messages away, and all that come later.
    pub fn purge(&mut self, conns: &mut Connections, inbox: InboxId, why: Refusal) {
        self.inboxes[inbox].refusal = Some(why);
        self.messages_in(conns, inbox).into_iter().for_each(|id| self.discard(conns, id, why));
    }

    /// Throws away the first message that the inbox's sender will never finish, and all behind it. Otherwise a receive
    /// would take one of those for the missing one. A sender that `withdraws` its offers takes back whole ones too.
    pub fn cut_short(&mut self, conns: &mut Connections, inbox: InboxId, withdraws: bool) {
        let all = self.messages_in(conns, inbox);
        let stays = |message: &Message| message.stage == Stage::Whole && !(withdraws && message.offer.is_some());
        let count = all.iter().take_while(|&&id| stays(&self.messages[id])).count();
        all[count..].iter().for_each(|&id| self.discard(conns, id, Refusal::Discarded));
    }

    /// Forgets the transfers of a connection that has ended.
    pub fn end_connection(&mut self, conns: &mut Connections, conn: ConnId) {
        conns[conn].inboxes().into_iter().for_each(|inbox| self.cut_short(conns, inbox, false));
        let mut offered: Vec<_> = conns[conn].offers.values().copied().collect();
        offered.sort_unstable();
        for id in offered {
            if self.messages[id].stage == Stage::Whole {
                self.close_offer(conns, id);
            } else {
                self.detach(conns, id);
                self.refuse(conns, id, Refusal::Discarded);
            }
        }
    }

    /// One any-source receive of the context is to fail with `error`, behind the messages that came before.
    pub fn note_death(&mut self, id: ContextId, member: usize, error: Error) {
        let (order, context) = (self.next_order(), &mut self.contexts[id.index()]);
        if context.closed.is_none() {
            context.deaths.push_back(Death { order, member, error });
            self.tasks.push(Task::Review(id));
        }
    }

    /// Any-source receives that find no message are to fail with `error`.
    pub fn note_deserted(&mut self, id: ContextId, error: Error) {
        self.contexts[id.index()].deserted = Some(error);
        self.tasks.push(Task::Review(id));
    }

    /// The channels of one sender's inbox, or with no member those of the whole context.
    pub fn channels(&mut self, route: Route) -> &mut Channels {
        let context = &mut self.contexts[route.context.index()];
        let channels = match route.member.and_then(|member| context.inbox(member)) {
            Some(inbox) => &mut self.inboxes[inbox].channels,
            None => &mut context.channels,
        };
        channels.as_mut().expect("the context has channels")
    }

    fn inboxes_on(&self, route: Route) -> Vec<InboxId> {
        let context = self.context(route.context);
        route.member.map_or_else(|| context.all_inboxes(), |member| context.inbox(member).into_iter().collect())
    }

    /// Throws away what has come, and will come, for a channel that has no receive left.
    pub fn close_channel(&mut self, conns: &mut Connections, route: Route, tag: u64) {
        self.channels(route).close(tag);
        for inbox in self.inboxes_on(route) {
            while let Some(entry) = self.inboxes[inbox].unexpected.first(Filter::exact(tag)) {
                self.discard(conns, entry.id, Refusal::Discarded);
            }
        }
    }

    /// Throws away what has come, and will come, for the context's channels that have not been opened.
    pub fn seal_channels(&mut self, conns: &mut Connections, context: ContextId) {
        let route = Route { context, member: None };
        self.channels(route).seal();
        for inbox in self.inboxes_on(route) {
            for entry in self.inboxes[inbox].unexpected.iter().collect::<Vec<_>>() {
                if self.channels(route).is_over(entry.tag) {
                    self.discard(conns, entry.id, Refusal::Discarded);
                }
            }
        }
    }

    /// Whether a message that `filter` fits waits in the inbox.
    pub fn has_unexpected(&mut self, inbox: InboxId, filter: Filter) -> bool {
        self.inboxes[inbox].unexpected.first(filter).is_some()
    }

    /// Moves the `wanted` ones among the whole messages of `from` to the inbox `to`, and throws the others away if the
    /// two are the same.
    pub fn keep_leftovers(
        &mut self,
        conns: &mut Connections,
        from: InboxId,
        to: InboxId,
        wanted: impl Fn(u64) -> bool,
    ) {
        for entry in self.inboxes[from].unexpected.iter().collect::<Vec<_>>() {
            if !wanted(entry.tag) {
                self.discard(conns, entry.id, Refusal::Closed);
            } else if from != to && self.messages[entry.id].stage == Stage::Whole {
                self.unlist_message(conns, entry.id);
                self.release_charge(conns, entry.id);
                self.release_allocation(entry.id);
                self.release_sender(conns, entry.id);
                let message = &mut self.messages[entry.id];
                (message.conn, message.inbox) = (self.inboxes[to].conn, to);
                message.former_peer = Some(self.inboxes[from].source);
                self.give_back(conns, entry.id);
            }
        }
    }

    pub fn take_transfers(&mut self) -> impl Sized + use<> {
        (std::mem::take(&mut self.receives), std::mem::take(&mut self.messages))
    }

    /// Frees the tables that a past burst left empty.
    pub fn trim(&mut self, conns: &Connections) {
        if self.receives.is_empty() {
            self.receives = Default::default();
        }
        // A parser may remember a message that is gone. In a new table, its id could name another.
        if self.messages.is_empty() && conns.iter().all(|(_, conn)| conn.parser.body().is_none()) {
            self.messages = Default::default();
        }
        self.budget.trim();
        for inbox in self.inboxes.values_mut() {
            [&mut inbox.posted, &mut inbox.probes].into_iter().for_each(|queue| queue.trim());
            inbox.unexpected.trim();
        }
        for (_, context) in &mut self.contexts {
            [&mut context.posted, &mut context.first_whole, &mut context.probes].into_iter().for_each(|it| it.trim());
            context.heads.trim();
        }
    }
}
