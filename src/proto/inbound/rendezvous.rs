//! The receiver's side of a rendezvous: a message is offered, the receiver pulls it, and its bytes are copied or read.

use slotmap::Key;

use super::message::{Allocation, Claim, Message, Place, Stage};
use super::receive::{Filter, Lent, RecvState, RecvTarget};
use super::state::{Inbound, Task};
use crate::memory::CACHE_BYTES;
use crate::memory::Storage;
use crate::proto::connection::Connections;
use crate::proto::fault::Fault;
use crate::proto::ids::{ConnId, InboxId, MessageId, RecvId};
use crate::proto::link::Links;
use crate::proto::output::Notice;
use crate::proto::wire::{CHANNEL_OFFERS, Envelope, Frame, MAX_CALL_OFFERS, MAX_OFFERS, Offer, Refusal, Remote};
use crate::proto::wire::{Version, ZeroCopy, context};

impl Inbound {
    pub fn on_offer(
        &mut self,
        conns: &mut Connections,
        (conn, inbox): (ConnId, InboxId),
        envelope: Envelope,
        len: usize,
        offer: Offer,
    ) -> Result<(), Fault> {
        if conns[conn].offers.contains_key(&offer.id) {
            return Err(Fault::stray("a second offer", offer.id));
        }
        let mut message = Message::new(conn, inbox, envelope, self.next_order(), len, Stage::Offered);
        message.offer = Some(offer);
        let (order, id) = (message.order, self.messages.insert(message));
        conns[conn].offers.insert(offer.id, id);
        self.inboxes[inbox].open_offers += 1;
        if offer.out_of_turn && envelope.context == context::REQUEST {
            self.messages[id].claim = Claim::OutOfTurn;
            self.out_of_turn.insert((envelope.tag, order), id);
            self.list_call(conns, id);
            let (own, any) = (&self.inboxes[inbox], &self.contexts[self.inboxes[inbox].context.index()]);
            if [&own.posted, &any.posted, &any.first_whole].iter().any(|it| it.asks_for(&self.receives, envelope.tag)) {
                self.admit_out_of_turn(conns, inbox, Filter::exact(envelope.tag));
            }
        } else {
            self.give_back(conns, id);
        }
        self.check_offer_count(conns, inbox)
    }

    fn check_offer_count(&self, conns: &Connections, inbox: InboxId) -> Result<(), Fault> {
        let inbox = &self.inboxes[inbox];
        let conn = &conns[inbox.conn];
        let (open, most) = match (conn.agreement().version, inbox.wire, &inbox.channels) {
            (Version::V1, ..) => (conn.offers.len(), MAX_OFFERS),
            (_, wire, _) if context::is_requests(wire) => (inbox.open_offers, MAX_CALL_OFFERS),
            (.., Some(streams)) => (inbox.open_offers, MAX_OFFERS + CHANNEL_OFFERS * streams.open_count()),
            // A rank may be any number of shuffles ahead, and has spent more memory on each than we do.
            (_, wire, _) if context::is_shuffles(wire) => return Ok(()),
            _ => (inbox.open_offers, MAX_OFFERS),
        };
        if open <= most { Ok(()) } else { Err(format!("more than {most} offers at once").into()) }
    }

    /// A receive has asked for these methods in particular, so their calls need not wait for their turn. A null
    /// `inbox` stands for all.
    pub(super) fn admit_out_of_turn(&mut self, conns: &mut Connections, inbox: InboxId, filter: Filter) {
        let candidates = self.out_of_turn.range((filter.tag, 0)..=(filter.tag | !filter.mask, u64::MAX));
        let wanted = |&(&(tag, _), &id): &(&(u64, u64), &MessageId)| {
            filter.matches(tag) && (inbox.is_null() || self.messages[id].inbox == inbox)
        };
        let mut calls: Vec<_> = candidates.filter(wanted).map(|(key, &id)| (key.1, id)).collect();
        calls.sort_unstable();
        calls.into_iter().for_each(|(_, id)| self.take_in_turn(conns, id));
    }

    pub fn on_in_turn(&mut self, conns: &mut Connections, conn: ConnId, offer: u64) {
        if let Some(&id) = conns[conn].offers.get(&offer).filter(|&&id| self.messages[id].claim == Claim::OutOfTurn) {
            self.take_in_turn(conns, id);
        }
    }

    /// A call that was offered out of turn arrives now, as far as matching goes.
    fn take_in_turn(&mut self, conns: &mut Connections, id: MessageId) {
        self.unlist_message(conns, id);
        self.messages[id].order = self.next_order();
        self.give_back(conns, id);
    }

    /// Asks the sender for an offered message; `false`, and nothing asked, without memory.
    pub(super) fn pull(&mut self, conns: &mut Connections, id: MessageId, receive: Option<RecvId>) -> bool {
        let offer = self.messages[id].offer.expect("only offers are pulled");
        let is_discarded = matches!(self.messages[id].claim, Claim::Discard(_));
        if offer.zero_copy != ZeroCopy::View && !is_discarded && !self.provision(id, receive) {
            return false;
        }
        let message = &mut self.messages[id];
        let registered = match offer.zero_copy {
            ZeroCopy::None => false,
            ZeroCopy::Read => message.place.suits_a_link(),
            ZeroCopy::View => true,
        };
        // A message beyond the cap may have to make way again, and a synchronous one may yet be passed over.
        let is_provisional = message.allocation == Allocation::Exempt || (offer.sync && receive.is_none());
        message.kept |= is_provisional && conns[message.conn].agreement().version >= Version::V2;
        let stage = match message.offer.as_mut().and_then(|offer| offer.at.take()) {
            Some(at) if registered && !message.kept => {
                conns.out().notices.push_back(Notice::Fetch(message.conn, offer.id, at));
                Stage::Fetching
            }
            _ => {
                conns.post(message.conn, &Frame::Pull { id: offer.id, registered, keep: message.kept });
                if registered { Stage::Registering } else { Stage::Copying }
            }
        };
        self.set_stage(id, stage);
        true
    }

    /// A link may report on a read after its connection is gone.
    fn offered(&self, conns: &Connections, conn: ConnId, offer: u64, stage: Stage) -> Option<MessageId> {
        conns.get(conn)?.offers.get(&offer).copied().filter(|&id| self.messages[id].stage == stage)
    }

    pub fn on_data(
        &mut self,
        conns: &mut Connections,
        conn: ConnId,
        offer: u64,
        offset: u64,
        len: usize,
    ) -> Result<(), Fault> {
        let id = self.offered(conns, conn, offer, Stage::Copying).ok_or_else(|| Fault::stray("data", offer))?;
        let message = &mut self.messages[id];
        // The connection's other transfers are taken to be of the same size.
        message.outruns_cache |= message.len.saturating_mul(conns[conn].offers.len()) >= CACHE_BYTES;
        if len > message.len - message.arrived {
            return Err(format!("more data for the transfer {offer} than the {} bytes offered", message.len).into());
        }
        if conns[conn].agreement().version >= Version::V2 && offset != message.arrived as u64 {
            return Err(format!("data for the transfer {offer} at {offset}, not at {}", message.arrived).into());
        }
        conns[conn].parser.expect_body(id, len);
        self.on_direct(conns, conn, 0);
        Ok(())
    }

    pub fn on_registered(
        &mut self,
        conns: &mut Connections,
        conn: ConnId,
        offer: u64,
        remote: Option<Remote>,
    ) -> Result<(), Fault> {
        let id = self.offered(conns, conn, offer, Stage::Registering);
        let id = id.ok_or_else(|| Fault::stray("an address", offer))?;
        let Some(remote) = remote else { return self.pull_copy(conns, id) };
        self.set_stage(id, Stage::Fetching);
        conns.out().notices.push_back(Notice::Fetch(conn, offer, remote));
        Ok(())
    }

    /// The transfer without a copy has not worked out: asks for data frames.
    fn pull_copy(&mut self, conns: &mut Connections, id: MessageId) -> Result<(), Fault> {
        let message = &mut self.messages[id];
        if message.is_withdrawn {
            self.drop_withdrawn(conns, id);
            return Ok(());
        }
        message.offer.as_mut().expect("only offers are pulled").zero_copy = ZeroCopy::None;
        let (len, receive) = (message.len, if let Claim::Receive(it) = message.claim { Some(it) } else { None });
        if self.pull(conns, id, receive) { Ok(()) } else { Err(Fault::NoMemory(len)) }
    }

    /// Has the link read or view what the sender has registered.
    pub fn fetch(
        &mut self,
        conns: &mut Connections,
        links: &mut impl Links,
        (conn, offer): (ConnId, u64),
        remote: Remote,
    ) -> Result<(), Fault> {
        let Some(id) = self.offered(conns, conn, offer, Stage::Fetching) else {
            return Ok(());
        };
        let message = &mut self.messages[id];
        let fetched = match std::mem::take(&mut message.place) {
            Place::Own(storage) => links.fetch(conn, offer, remote, message.len, storage).err(),
            Place::Lent(lent) => links.fetch(conn, offer, remote, message.len, Storage::over(lent.bytes)).err(),
            _ if message.offer.is_some_and(|offer| offer.zero_copy == ZeroCopy::View) => {
                match links.view(conn, remote, message.len) {
                    Some(bytes) => Some(Storage::view(bytes)),
                    None => return self.pull_copy(conns, id),
                }
            }
            // It was thrown away meanwhile, so there is nothing to read.
            _ => {
                self.acknowledge(conns, id);
                None
            }
        };
        fetched.map_or(Ok(()), |storage| self.on_fetched(conns, conn, offer, storage))
    }

    /// A read has ended. Storage that is still empty means that the link declined.
    pub fn on_fetched(
        &mut self,
        conns: &mut Connections,
        conn: ConnId,
        offer: u64,
        storage: Storage,
    ) -> Result<(), Fault> {
        let Some(id) = self.offered(conns, conn, offer, Stage::Fetching) else { return Ok(()) };
        let message = &mut self.messages[id];
        let is_whole = storage.as_slice().len() == message.len;
        if !matches!(message.claim, Claim::Discard(_)) {
            message.place =
                storage.into_loan().map_or_else(Place::Own, |bytes| Place::Lent(Lent { bytes, combine: None }));
        }
        if !is_whole {
            return self.pull_copy(conns, id);
        }
        self.acknowledge(conns, id);
        Ok(())
    }

    fn acknowledge(&mut self, conns: &mut Connections, id: MessageId) {
        let message = &mut self.messages[id];
        message.arrived = message.len;
        conns[message.conn].received.zero_copy += 1;
        if let Some(offer) = message.offer.filter(|_| !message.kept) {
            conns.post(message.conn, &Frame::Done { id: offer.id });
        }
        self.complete(conns, id);
    }

    /// Tells the sender that it need not keep a whole message any longer.
    pub(super) fn release_sender(&mut self, conns: &mut Connections, id: MessageId) {
        if let Some(offer) = self.close_offer(conns, id) {
            conns.post(self.messages[id].conn, &Frame::Done { id: offer });
        }
    }

    /// The same for an unexpected message that is within the budget, if it is whole and waits for no receive.
    pub(super) fn release_sender_unless_sync(&mut self, conns: &mut Connections, id: MessageId) {
        if self.messages[id].stage == Stage::Whole && !self.messages[id].is_sync() {
            self.release_sender(conns, id);
        }
    }

    /// Returns the offer's id, if it was open.
    pub(super) fn close_offer(&mut self, conns: &mut Connections, id: MessageId) -> Option<u64> {
        let message = &mut self.messages[id];
        let offer = message.offer.take()?;
        conns[message.conn].offers.remove(&offer.id);
        self.inboxes.get_mut(message.inbox).into_iter().for_each(|inbox| inbox.open_offers -= 1);
        Some(offer.id)
    }

    /// Throws a message away. Its receive, if it has one, is matched anew. Bytes that are under way still have to pass.
    pub(super) fn discard(&mut self, conns: &mut Connections, id: MessageId, why: Refusal) {
        self.detach(conns, id);
        let message = &mut self.messages[id];
        match message.stage {
            Stage::Copying | Stage::Registering | Stage::Fetching if message.offer.is_some() => {
                message.claim = Claim::Discard(why);
            }
            _ => self.refuse(conns, id, why),
        }
    }

    /// Frees a message from its queue, its receive, its memory and its charges.
    pub(super) fn detach(&mut self, conns: &mut Connections, id: MessageId) {
        let (orphan, Message { conn, envelope, .. }) = (self.unlist_message(conns, id), &self.messages[id]);
        if context::is_requests(envelope.context) {
            conns.finish_call(*conn, envelope.aux);
        }
        if self.messages[id].stage == Stage::AwaitingAllocation {
            self.set_stage(id, Stage::Offered);
        }
        self.release_charge(conns, id);
        self.release_allocation(id);
        let place = std::mem::take(&mut self.messages[id].place);
        let Some(orphan) = orphan else { return };
        let receive = &mut self.receives[orphan];
        receive.state = RecvState::Unlisted;
        // A scope that has failed waits for the moment at which it can withdraw the receive.
        conns.out().wake(receive.owner);
        receive.target = match (receive.target.take(), place) {
            // The next message may have another length. Its owner will copy it to the lent memory.
            _ if receive.is_fitted => RecvTarget::Fresh,
            (_, Place::Lent(lent)) => RecvTarget::Lent(lent),
            (RecvTarget::Filling(empty), _) => RecvTarget::Buffer(empty),
            (target, _) => target,
        };
        self.tasks.push(Task::Rematch(receive.order, orphan));
    }

    /// Forgets a detached message, and tells its sender if that still waits for an answer.
    pub(super) fn refuse(&mut self, conns: &mut Connections, id: MessageId, why: Refusal) {
        if let Some(offer) = self.close_offer(conns, id) {
            conns.post(self.messages[id].conn, &Frame::Refuse { id: offer, why });
        }
        self.messages.remove(id);
    }

    /// The sender has taken an offer back. If it is not open, our last word on it has crossed the sender's.
    pub fn on_withdraw(&mut self, conns: &mut Connections, conn: ConnId, offer: u64) {
        let Some(&id) = conns[conn].offers.get(&offer) else { return };
        // The sender keeps its memory until our answer, which must not come while a link may be reading that.
        self.messages[id].is_withdrawn = true;
        if self.messages[id].stage != Stage::Fetching {
            self.drop_withdrawn(conns, id);
        }
    }

    fn drop_withdrawn(&mut self, conns: &mut Connections, id: MessageId) {
        self.detach(conns, id);
        self.refuse(conns, id, Refusal::Discarded);
    }
}
