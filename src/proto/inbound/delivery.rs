//! Gets a message's bytes to the receive that has matched it, and the receive's result to its owner.

use slotmap::Key;

use super::message::{Allocation, Claim, Message, Place, Stage};
use super::receive::{Delivery, LongCopy, Matching, Receive, RecvState, RecvTarget};
use super::state::{Inbound, Task};
use crate::memory::Storage;
use crate::proto::connection::Connections;
use crate::proto::fault::Fault;
use crate::proto::ids::{ConnId, GroupId, InboxId, MessageId, RecvId, WaiterId};
use crate::proto::link::DirectTarget;
use crate::proto::output::{Event, Output, Owner};
use crate::proto::wire::{Envelope, Lane, MAX_EAGER_BYTES, OVERHEAD_BYTES, ZeroCopy};
use crate::{Error, ErrorKind, Result};

/// A longer copy from one buffer to another is left to the receive's owner, who makes it with the worker unlocked.
const LONGEST_COPY_BYTES: usize = MAX_EAGER_BYTES;

impl Inbound {
    /// Gives a whole eager message to the receive that waits for it. `false` means that it must be kept.
    #[inline(always)]
    pub fn deliver(&mut self, out: &mut Output, inbox: InboxId, envelope: Envelope, body: &[u8]) -> bool {
        let Some((id, source)) = self.take_receive(inbox, envelope) else { return false };
        let (order, receive) = (self.next_order(), &mut self.receives[id]);
        if !(receive.accepts(&envelope, body.len()) && receive.target.fill(body)) {
            // It fails when the message is filed.
            self.list_receive(id);
            return false;
        }
        if let Some((group, step)) = receive.finish(out, (inbox, source), envelope, order) {
            self.finish_step(out, id, group, step);
        }
        true
    }

    /// Files an eager message of `len` bytes, which is within its credit. Takes its bytes off the front of `rest` if
    /// they are all there; otherwise the connection's parser expects them.
    pub fn keep_eager(
        &mut self,
        conns: &mut Connections,
        (conn, inbox): (ConnId, InboxId),
        envelope: Envelope,
        len: usize,
        rest: &mut &[u8],
    ) -> Result<(), Fault> {
        let mut message = Message::new(conn, inbox, envelope, self.next_order(), len, Stage::Copying);
        let body = rest.split_off(..len);
        if let Some(body) = body {
            message.place = Place::Own(Storage::copy_of(body).ok_or(Fault::NoMemory(len))?);
            (message.arrived, message.stage) = (len, Stage::Whole);
        }
        let (lane, id) = (message.lane(), self.messages.insert(message));
        if body.is_none() {
            conns[conn].parser.expect_body(id, len);
        }
        if !self.file(conns, id) {
            free_window(conns, conn, lane, len);
        } else if self.provision(id, None) {
            self.charge_eager(conns, id);
        } else {
            return Err(Fault::NoMemory(len));
        }
        self.serve(conns);
        Ok(())
    }

    /// Takes the next bytes of the body that the connection's parser expects off the front of `bytes`.
    pub fn on_body(&mut self, conns: &mut Connections, conn: ConnId, bytes: &mut &[u8]) {
        let Some((id, left)) = conns[conn].parser.body() else { return };
        let run = bytes.split_off(..left.min(bytes.len())).unwrap_or_default();
        self.messages.get_mut(id).into_iter().for_each(|message| message.fill(run));
        self.on_direct(conns, conn, run.len());
    }

    /// Where the next bytes of `conn` belong, if at least `worthwhile` of them can go there as they are.
    pub fn direct_target(&mut self, conns: &Connections, conn: ConnId, worthwhile: usize) -> Option<DirectTarget<'_>> {
        let (id, left) = conns.get(conn)?.parser.body().filter(|body| body.1 >= worthwhile && conns[conn].is_open())?;
        let message = self.messages.get_mut(id)?;
        match &mut message.place {
            Place::Own(storage) => Some(DirectTarget::Append(storage, left)),
            Place::Lent(lent) if lent.combine.is_none() => {
                Some(DirectTarget::Overwrite(&mut lent.bytes[message.arrived..][..left]))
            }
            _ => None,
        }
    }

    /// The next `count` bytes of the body are in their place.
    pub fn on_direct(&mut self, conns: &mut Connections, conn: ConnId, count: usize) {
        let id = conns[conn].parser.advance_body(count);
        let Some(message) = self.messages.get_mut(id) else { return };
        message.arrived += count;
        if message.arrived == message.len {
            self.complete(conns, id);
            self.serve(conns);
        }
    }

    /// Joins an unexpected message to the receive that matches it. If the receive cannot take it, the receive fails and
    /// the message stays as it was.
    pub(super) fn bind(&mut self, conns: &mut Connections, id: MessageId, receive: RecvId) {
        self.unlist_receive(receive);
        let Message { inbox, envelope, len, stage, .. } = self.messages[id];
        let can_take = self.receives[receive].accepts(&envelope, len)
            && match stage {
                Stage::Offered | Stage::AwaitingAllocation => self.pull_for(conns, id, receive),
                Stage::Copying => self.provision(id, Some(receive)),
                Stage::Registering | Stage::Fetching => true,
                Stage::Whole => self.move_bytes(id, receive),
            };
        if !can_take {
            return self.refuse_receive(conns, receive, inbox, &envelope, len);
        }
        self.unlist_message(conns, id);
        self.release_charge(conns, id);
        if stage == Stage::Whole {
            return self.hand_over(conns, id, receive);
        }
        self.receives[receive].state = RecvState::Bound(id);
        self.messages[id].claim = Claim::Receive(receive);
        self.inboxes[inbox].bound.push_back(&mut self.messages, id);
    }

    /// Gives the message the best place for its bytes; `false` without memory.
    pub(super) fn provision(&mut self, id: MessageId, receive: Option<RecvId>) -> bool {
        let message = &mut self.messages[id];
        let has_place = !matches!(message.place, Place::None);
        let is_ready_to_read =
            message.offer.is_some_and(|offer| offer.zero_copy == ZeroCopy::Read && offer.at.is_some());
        let target = receive.map(|receive| &mut self.receives[receive].target);
        // A link may not have every loan. It then reads to a buffer of the library's, and the bytes go on from there.
        let needs_buffer = |target: &&mut RecvTarget| {
            is_ready_to_read && matches!(target, RecvTarget::Lent(lent) if !lent.bytes.is_awaited())
        };
        let place = match target.filter(|target| !needs_buffer(target)) {
            Some(target @ RecvTarget::Lent(_)) => {
                let RecvTarget::Lent(lent) = std::mem::replace(target, RecvTarget::Exact(message.len)) else {
                    unreachable!("it was just seen")
                };
                Place::Lent(lent)
            }
            Some(target @ RecvTarget::Buffer(_)) if message.arrived <= LONGEST_COPY_BYTES => {
                let mut storage = target.take().into_storage();
                if !storage.prepare(message.len) {
                    *target = RecvTarget::Buffer(storage);
                    return false;
                }
                *target = RecvTarget::Filling(storage.empty_alike());
                Place::Own(storage)
            }
            _ if has_place => return true,
            _ => match Storage::allocate(message.len) {
                Some(storage) => Place::Own(storage),
                None => return false,
            },
        };
        message.move_to(place);
        true
    }

    /// The last byte has arrived.
    pub(super) fn complete(&mut self, conns: &mut Connections, id: MessageId) {
        self.set_stage(id, Stage::Whole);
        let Message { conn, len, claim, kept, .. } = self.messages[id];
        if !kept {
            self.close_offer(conns, id);
        }
        match claim {
            Claim::Receive(receive) => {
                self.unlist_message(conns, id);
                if self.move_bytes(id, receive) {
                    return self.hand_over(conns, id, receive);
                }
                self.fail_for_memory(conns, receive, len);
                self.give_back(conns, id);
            }
            Claim::Discard(why) => self.discard(conns, id, why),
            _ if self.messages[id].allocation == Allocation::None => self.release_sender_unless_sync(conns, id),
            _ => self.tasks.push(Task::Allocate(conn)),
        }
    }

    /// Moves a whole message's bytes to the receive's target; `false` without memory.
    fn move_bytes(&mut self, id: MessageId, receive: RecvId) -> bool {
        let (message, Receive { target, matching, .. }) = (&mut self.messages[id], &mut self.receives[receive]);
        let Place::Own(storage) = std::mem::take(&mut message.place) else { return true };
        let is_long = message.len > LONGEST_COPY_BYTES;
        let moved = match target {
            RecvTarget::Lent(_) if !is_long || *matching == Matching::InOrder => target.fill(storage.as_slice()),
            RecvTarget::Fresh | RecvTarget::Exact(_) | RecvTarget::Filling(_) | RecvTarget::Lent(_) => {
                *target = RecvTarget::Buffer(storage);
                return true;
            }
            RecvTarget::Buffer(buffer) if is_long => {
                if buffer.prepare(message.len) {
                    *target = RecvTarget::ToCopy(Box::new(LongCopy {
                        message: storage,
                        buffer: target.take().into_storage(),
                    }));
                    return true;
                }
                false
            }
            _ => target.fill(storage.as_slice()),
        };
        message.place = Place::Own(storage);
        moved
    }

    /// Ends `receive`, which has the bytes of the unlisted message.
    fn hand_over(&mut self, conns: &mut Connections, id: MessageId, receive: RecvId) {
        self.release_allocation(id);
        self.release_sender(conns, id);
        let message = self.messages.remove(id).expect("the message exists");
        self.finish_receive(conns, receive, (message.inbox, message.former_peer), &message.envelope, message.order);
    }

    pub(super) fn answer_probe(&mut self, conns: &mut Connections, probe: RecvId, id: MessageId) {
        self.unlist_receive(probe);
        let Message { inbox, former_peer, envelope, order, len, .. } = self.messages[id];
        self.messages[id].was_probed = true;
        self.refresh_heads_for(id);
        self.receives[probe].target = RecvTarget::Probe(len);
        self.finish_receive(conns, probe, (inbox, former_peer), &envelope, order);
    }

    /// The target of a receive that is in no queue has a message that was kept.
    fn finish_receive(
        &mut self,
        conns: &mut Connections,
        id: RecvId,
        (inbox, former_peer): (InboxId, Option<usize>),
        envelope: &Envelope,
        order: u64,
    ) {
        let source = former_peer.unwrap_or_else(|| self.inboxes[inbox].source);
        if let Some((group, step)) = self.receives[id].finish(conns.out(), (inbox, source), *envelope, order) {
            self.finish_step(conns.out(), id, group, step);
        }
    }

    /// Nobody collects a collective's receive: its result goes out as an event.
    #[inline(never)]
    fn finish_step(&mut self, out: &mut Output, id: RecvId, group: GroupId, step: u32) {
        let target = self.receives.remove(id).map(|receive| receive.target);
        let storage = if let Some(RecvTarget::Buffer(storage)) = target { Some(storage) } else { None };
        out.events.push_back((group, Event::Received(step, storage)));
    }

    /// Fails a receive that is in no queue, and that cannot take this message or has no memory for it.
    #[cold]
    fn refuse_receive(&mut self, conns: &mut Connections, id: RecvId, inbox: InboxId, envelope: &Envelope, len: usize) {
        let receive = &mut self.receives[id];
        receive.state = RecvState::Unlisted;
        match (receive.owner, &receive.target) {
            _ if receive.accepts(envelope, len) => self.fail_for_memory(conns, id, len),
            (Owner::Collective(group, _), _) => {
                let (from, signature) = (self.inboxes[inbox].source, [envelope.tag, envelope.aux]);
                conns.out().events.push_back((group, Event::Differs { from, signature }));
                self.receives.remove(id);
            }
            (_, target) => {
                let wanted = match target {
                    RecvTarget::Buffer(storage) => format!("no whole number of {}-byte elements", storage.unit()),
                    RecvTarget::Lent(lent) => format!("not as long as its slice of {} bytes", lent.bytes.len()),
                    RecvTarget::Exact(len) => format!("not as long as its slice of {len} bytes"),
                    _ => unreachable!("it takes any length"),
                };
                let text = format!("a message of {len} bytes is {wanted}; it stays queued");
                self.fail_receive(conns, id, Error::new(ErrorKind::Mismatch, text));
            }
        }
    }

    #[cold]
    pub(super) fn fail_for_memory(&mut self, conns: &mut Connections, id: RecvId, len: usize) {
        let text = format!("no memory for a message of {len} bytes, which stays queued; free some, or raise ulimit -v");
        self.fail_receive(conns, id, Error::new(ErrorKind::TooLarge, text));
    }

    /// Fails a receive that no message is bound to.
    pub(super) fn fail_receive(&mut self, conns: &mut Connections, id: RecvId, error: Error) {
        self.unlist_receive(id);
        let receive = &mut self.receives[id];
        if let Owner::Collective(group, _) = receive.owner {
            self.receives.remove(id);
            return conns.out().events.push_back((group, Event::Failed(error)));
        }
        receive.state = RecvState::Failed(error);
        conns.out().wake(receive.owner);
    }

    #[inline]
    pub fn is_received(&self, id: RecvId) -> bool {
        self.receives[id].has_ended()
    }

    /// Whether no message has matched the receive, and it has not failed.
    pub fn is_unmatched(&self, id: RecvId) -> bool {
        matches!(self.receives[id].state, RecvState::Posted)
    }

    /// Has `waiter` woken when the receive ends.
    pub fn park(&mut self, id: RecvId, waiter: WaiterId) {
        self.receives[id].owner = Owner::Parked(waiter);
    }

    /// The one connection that the receive waits on, if there is such.
    #[inline]
    pub fn source_conn(&self, id: RecvId) -> Option<ConnId> {
        self.inboxes.get(self.receives[id].inbox).map(|inbox| inbox.conn)
    }

    /// The result of a receive that has ended. The id is spent. `take` must leave no memory in the target.
    #[inline(always)]
    pub fn collect<T>(&mut self, id: RecvId, take: impl FnOnce(&mut RecvTarget) -> T) -> Result<Delivery<T>> {
        let receive = &mut self.receives[id];
        let RecvState::Done { source } = receive.state else { return Err(self.collect_failure(id)) };
        let (tag, aux, contents) = (receive.filter.tag, receive.aux, take(&mut receive.target));
        // Nothing in it is left to drop, and finding that out would mean copying it out of its slot.
        std::mem::forget(self.receives.remove(id));
        Ok(Delivery { tag, aux, source, contents })
    }

    #[cold]
    fn collect_failure(&mut self, id: RecvId) -> Error {
        match self.receives.remove(id).map(|receive| receive.state) {
            Some(RecvState::Failed(error)) => error,
            Some(RecvState::Reporting(death)) => death.error,
            _ => unreachable!("only ended receives are collected"),
        }
    }

    /// Withdraws a receive. Whatever it had got goes back to its place in the order of arrival; if its sender's inbox is
    /// gone, to that of `former_peers`.
    pub fn cancel(&mut self, conns: &mut Connections, id: RecvId, former_peers: InboxId) {
        self.unlist_receive(id);
        let Some(Receive { filter, aux, order, context, inbox, target, state, .. }) = self.receives.remove(id) else {
            return;
        };
        match (state, target) {
            (RecvState::Bound(message), _) => {
                self.unlist_message(conns, message);
                self.give_back(conns, message);
            }
            (RecvState::Done { source }, target @ (RecvTarget::Buffer(_) | RecvTarget::ToCopy(_))) => {
                let storage = match target {
                    RecvTarget::ToCopy(copy) => copy.message,
                    target => target.into_storage(),
                };
                let inbox = if self.inboxes.contains_key(inbox) { inbox } else { former_peers };
                if !inbox.is_null() && self.inboxes[inbox].context == context {
                    let envelope = Envelope { context: self.inboxes[inbox].wire, tag: filter.tag, aux };
                    let mut message = Message::whole(self.inboxes[inbox].conn, inbox, envelope, order, storage);
                    message.former_peer = (inbox == former_peers).then_some(source);
                    let message = self.messages.insert(message);
                    self.give_back(conns, message);
                }
            }
            (RecvState::Reporting(death), _) if self.contexts[context.index()].closed.is_none() => {
                self.contexts[context.index()].deaths.push_front(*death);
                self.tasks.push(Task::Review(context));
            }
            _ => {}
        }
        self.serve(conns);
    }
}

impl Receive {
    /// Its target has the message. Tells its future, or returns the collective's step that it belongs to.
    #[inline(always)]
    fn finish(
        &mut self,
        out: &mut Output,
        (inbox, source): (InboxId, usize),
        envelope: Envelope,
        order: u64,
    ) -> Option<(GroupId, u32)> {
        (self.filter.tag, self.aux, self.order, self.inbox) = (envelope.tag, envelope.aux, order, inbox);
        self.state = RecvState::Done { source };
        out.wake(self.owner);
        if let Owner::Collective(group, step) = self.owner { Some((group, step)) } else { None }
    }

    /// Whether it can take such a message.
    #[inline(always)]
    fn accepts(&self, envelope: &Envelope, len: usize) -> bool {
        let fits = match &self.target {
            RecvTarget::Buffer(storage) => len.is_multiple_of(storage.unit()),
            RecvTarget::Exact(wanted) => len == *wanted,
            RecvTarget::Lent(lent) => len == lent.bytes.len(),
            _ => true,
        };
        fits && (self.matching != Matching::InOrder || (envelope.tag, envelope.aux) == (self.filter.tag, self.aux))
    }
}

/// An eager message of `len` bytes needs its credit no more.
#[inline]
pub fn free_window(conns: &mut Connections, conn: ConnId, lane: Lane, len: usize) {
    if conns[conn].window(lane).free(len + OVERHEAD_BYTES) {
        conns.report_credit(conn, lane);
    }
}
