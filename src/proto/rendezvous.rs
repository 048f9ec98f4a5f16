//! Rendezvous: a message is offered, the receiver pulls it, and its bytes are copied or registered.

use super::message::{Claim, Message, Offer, Place, Stage};
use super::parse::Fault;
use super::receive::Sink;
use super::send::SendState;
use super::wire::{Frame, Label, MAX_OFFERS, Refusal, Remote, USER_LANE, ZeroCopy, lane_of};
use super::{Body, ConnId, Deferred, Engine, Links};
use crate::memory::Storage;

/// About what a core can count on of the last cache.
const CACHE_BYTES: usize = 16 << 20;

/// A step that needs the link, for the offer with this id.
#[derive(Debug)]
pub enum Chore {
    Register(u64),
    Deregister { id: u64, taken: bool },
    Fetch(u64, Remote),
}

fn stray(frame: &str, id: u64) -> Fault {
    format!("{frame} for the transfer {id}, which expects none").into()
}

/// The sender's side.
impl Engine {
    pub(super) fn on_pull(&mut self, conn: ConnId, id: u64, registered: bool) -> Result<(), Fault> {
        let tx = &mut self.conns[conn].tx;
        let key = *tx.offers.get(&id).ok_or_else(|| stray("a pull", id))?;
        let state = &mut self.sends[key as usize].state;
        *state = match (&*state, registered) {
            (SendState::Offered, false) => {
                tx.bulk.push_back(key);
                SendState::Pulled
            }
            (SendState::Offered, true) => {
                tx.chores.push(Chore::Register(id));
                SendState::Pulled
            }
            (SendState::Registered, false) => {
                tx.chores.push(Chore::Deregister { id, taken: false });
                SendState::Pulled
            }
            _ => return Err(stray("a pull", id)),
        };
        self.mark_dirty(conn);
        Ok(())
    }

    pub(super) fn on_done(&mut self, conn: ConnId, id: u64) -> Result<(), Fault> {
        let key = self.offered_send(conn, id, |state| matches!(state, SendState::Registered), "an acknowledgement")?;
        self.sends[key as usize].state = SendState::Pulled;
        self.conns[conn].tx.chores.push(Chore::Deregister { id, taken: true });
        self.mark_dirty(conn);
        Ok(())
    }

    pub(super) fn on_refuse(&mut self, conn: ConnId, id: u64, why: Refusal) -> Result<(), Fault> {
        let key = self.offered_send(conn, id, |state| matches!(state, SendState::Offered), "a refusal")?;
        let result = match why {
            Refusal::Discarded => Ok(()),
            _ => Err(self.departure_error(conn, self.sends[key as usize].label.context, why == Refusal::Dropped)),
        };
        self.finish_send(key, result);
        Ok(())
    }

    fn offered_send(&self, conn: ConnId, id: u64, ready: fn(&SendState) -> bool, frame: &str) -> Result<u32, Fault> {
        let key = self.conns[conn].tx.offers.get(&id).copied();
        key.filter(|&key| ready(&self.sends[key as usize].state)).ok_or_else(|| stray(frame, id))
    }

    pub(super) fn run_chores(&mut self, links: &mut impl Links, conn: ConnId) {
        for chore in std::mem::take(&mut self.conns[conn].tx.chores) {
            match chore {
                _ if !self.conns[conn].is_open() => {}
                Chore::Register(id) => self.register(links, conn, id),
                Chore::Deregister { id, taken } => self.deregister(links, conn, id, taken),
                Chore::Fetch(id, remote) => self.fetch(links, conn, id, remote),
            }
        }
    }

    /// The connection has ended before its chores could run. What the other end said it took has still been sent.
    pub(super) fn finish_acknowledged(&mut self, conn: ConnId) {
        for chore in std::mem::take(&mut self.conns[conn].tx.chores) {
            if let Chore::Deregister { id, taken: true } = chore {
                self.conns[conn].stats.sent.zero_copy += 1;
                self.finish_send(self.conns[conn].tx.offers[&id], Ok(()));
            }
        }
    }

    fn register(&mut self, links: &mut impl Links, conn: ConnId, id: u64) {
        let send = &mut self.sends[self.conns[conn].tx.offers[&id] as usize];
        let registered = match send.body.take() {
            Body::Owned(payload) => links.register(conn, id, payload).map_err(Body::Owned),
            range => Err(range),
        };
        let remote = registered.map_err(|body| send.body = body).ok();
        send.state = if remote.is_some() { SendState::Registered } else { SendState::Offered };
        self.post(conn, &Frame::Registered { id, remote });
    }

    fn deregister(&mut self, links: &mut impl Links, conn: ConnId, id: u64, taken: bool) {
        let key = self.conns[conn].tx.offers[&id];
        let payload = links.deregister(conn, id, taken);
        if taken {
            self.conns[conn].stats.sent.zero_copy += 1;
            self.outbox.deferred.extend(payload.map(Deferred::DropPayload));
            return self.finish_send(key, Ok(()));
        }
        self.sends[key as usize].body = Body::Owned(payload.expect("a link returns what the other end declined"));
        self.conns[conn].tx.bulk.push_back(key);
    }
}

/// The receiver's side.
impl Engine {
    pub(super) fn on_offer(&mut self, conn: ConnId, label: Label, len: u64, offer: Offer) -> Result<(), Fault> {
        let (order, key, lane) = (self.next_order(), self.messages.vacant_key() as u32, lane_of(label.context));
        let len = usize::try_from(len).map_err(|_| Fault::NoMemory(usize::MAX))?;
        let rx = &mut self.conns[conn].rx;
        if rx.lanes[lane].open_offers >= MAX_OFFERS {
            return Err(format!("more than {MAX_OFFERS} offers at once").into());
        }
        if rx.offers.contains_key(&offer.id) {
            return Err(stray("a second offer", offer.id));
        }
        rx.offers.insert(offer.id, key);
        rx.lanes[lane].open_offers += 1;
        let received = &mut self.conns[conn].stats.received;
        received.count(len);
        received.rendezvous += 1;
        let mut message = Message::new(conn, label, order, len, Stage::Offered);
        message.offer = Some(offer);
        self.messages.insert(message);
        if self.find_claim(key, true) && lane == USER_LANE && !offer.sync {
            self.await_room(conn, offer.id, len);
        }
        Ok(())
    }

    /// Pulls a matched offer, now or once there is leave to allocate for it; `false` without memory.
    pub(super) fn pull_when_admitted(&mut self, key: u32, receive: u32) -> bool {
        let message = &self.messages[key as usize];
        // A view counts too, since either end may yet turn it into a copy.
        let allocates = match &mut self.receives[receive as usize].sink {
            // A collective must never wait for another's memory, which may be waiting for it.
            _ if lane_of(message.label.context) != USER_LANE => false,
            Sink::Buffer(storage) => !storage.clear_for(message.len),
            _ => true,
        };
        if allocates && !(self.budget.starved.is_empty() && self.enter_admission(key)) {
            self.messages[key as usize].stage = Stage::Starved;
            self.budget.starved.push_back(key);
            return true;
        }
        let pulled = self.pull(key);
        if !pulled {
            self.leave_admission(key);
        }
        pulled
    }

    fn enter_admission(&mut self, key: u32) -> bool {
        let message = &mut self.messages[key as usize];
        if message.len <= self.limits.budget_bytes - self.budget.arriving_bytes {
            self.budget.arriving_bytes += message.len;
            message.admitted = true;
            return true;
        }
        *self.budget.exempt.get_or_insert(key) == key
    }

    /// The message no longer waits for, or counts against, the cap on half-arrived messages.
    pub(super) fn leave_admission(&mut self, key: u32) {
        let message = &mut self.messages[key as usize];
        if std::mem::take(&mut message.admitted) {
            self.budget.arriving_bytes -= message.len;
        }
        self.budget.exempt.take_if(|exempt| *exempt == key);
        if message.stage == Stage::Starved {
            message.stage = Stage::Offered;
            self.budget.starved.retain(|&starved| starved != key);
        }
    }

    /// Pulls the starved messages that now fit.
    pub(super) fn feed_starved(&mut self) {
        while let Some(&key) = self.budget.starved.front()
            && self.enter_admission(key)
        {
            self.budget.starved.pop_front();
            let message = &mut self.messages[key as usize];
            message.stage = Stage::Offered;
            if let (Claim::Receive(receive), len) = (message.claim, message.len)
                && !self.pull(key)
            {
                self.fail_for_memory(receive, len);
                self.leave_admission(key);
                self.find_claim(key, false);
            }
        }
    }

    /// Asks the sender for an offered message; `false`, and nothing asked, without memory.
    pub(super) fn pull(&mut self, key: u32) -> bool {
        let message = &self.messages[key as usize];
        let (conn, offer) = (message.conn, message.offer.expect("only offers are pulled"));
        if offer.zero_copy != ZeroCopy::View && !self.provision(key) {
            return false;
        }
        let message = &mut self.messages[key as usize];
        let registered = match offer.zero_copy {
            ZeroCopy::None => false,
            ZeroCopy::Read => matches!(message.place, Place::Own(_)),
            ZeroCopy::View => true,
        };
        message.stage = if registered { Stage::Exposing } else { Stage::Copying };
        self.post(conn, &Frame::Pull { id: offer.id, registered });
        true
    }

    fn offered_message(&self, conn: ConnId, id: u64, stage: Stage, frame: &str) -> Result<u32, Fault> {
        let key = self.conns[conn].rx.offers.get(&id).copied();
        key.filter(|&key| self.messages[key as usize].stage == stage).ok_or_else(|| stray(frame, id))
    }

    pub(super) fn on_data(&mut self, conn: ConnId, id: u64, len: usize) -> Result<(), Fault> {
        let key = self.offered_message(conn, id, Stage::Copying, "data")?;
        let message = &mut self.messages[key as usize];
        // The connection's other transfers are taken to be of the same size.
        message.outruns_cache |= message.len.saturating_mul(self.conns[conn].rx.offers.len()) >= CACHE_BYTES;
        if len > message.len - message.arrived {
            return Err(format!("more data for the transfer {id} than the {} bytes offered", message.len).into());
        }
        self.expect_body(conn, key, len);
        Ok(())
    }

    pub(super) fn on_exposed(&mut self, conn: ConnId, id: u64, remote: Option<Remote>) -> Result<(), Fault> {
        let key = self.offered_message(conn, id, Stage::Exposing, "an address")?;
        let Some(remote) = remote else { return self.pull_copy(key) };
        self.messages[key as usize].stage = Stage::Fetching;
        self.conns[conn].tx.chores.push(Chore::Fetch(id, remote));
        self.mark_dirty(conn);
        Ok(())
    }

    /// ZeroCopy has not worked out: asks for data frames.
    fn pull_copy(&mut self, key: u32) -> Result<(), Fault> {
        let message = &mut self.messages[key as usize];
        let len = message.len;
        message.offer.as_mut().expect("only offers are pulled").zero_copy = ZeroCopy::None;
        if self.pull(key) { Ok(()) } else { Err(Fault::NoMemory(len)) }
    }

    fn fetch(&mut self, links: &mut impl Links, conn: ConnId, id: u64, remote: Remote) {
        let Some(&key) = self.conns[conn].rx.offers.get(&id) else { return };
        let message = &mut self.messages[key as usize];
        match std::mem::replace(&mut message.place, Place::None) {
            Place::Own(storage) => {
                if let Err(storage) = links.fetch(conn, id, remote, message.len, storage) {
                    self.fetched(conn, id, storage);
                }
            }
            _ if message.offer.is_some_and(|offer| offer.zero_copy == ZeroCopy::View) => {
                match links.view(conn, remote, message.len) {
                    Some(bytes) => self.fetched(conn, id, Storage::view(bytes)),
                    None => self.fall_back(conn, key),
                }
            }
            // It was thrown away meanwhile, so there is nothing to read.
            _ => self.acknowledge(conn, id, key),
        }
    }

    /// A read has ended. Storage that is still empty means that the link declined.
    pub fn fetched(&mut self, conn: ConnId, id: u64, storage: Storage) {
        let Ok(key) = self.offered_message(conn, id, Stage::Fetching, "") else { return };
        let message = &mut self.messages[key as usize];
        let whole = storage.as_slice().len() == message.len;
        message.place = Place::Own(storage);
        if whole { self.acknowledge(conn, id, key) } else { self.fall_back(conn, key) }
    }

    fn acknowledge(&mut self, conn: ConnId, id: u64, key: u32) {
        self.conns[conn].stats.received.zero_copy += 1;
        self.post(conn, &Frame::Done { id });
        self.complete(key);
    }

    fn fall_back(&mut self, conn: ConnId, key: u32) {
        if let Err(fault) = self.pull_copy(key) {
            self.end_for(conn, fault);
        }
    }

    pub(super) fn close_offer(&mut self, key: u32) {
        let message = &mut self.messages[key as usize];
        if let Some(offer) = message.offer.take() {
            let rx = &mut self.conns[message.conn].rx;
            rx.offers.remove(&offer.id);
            rx.lanes[lane_of(message.label.context)].open_offers -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::{Limits, Outbound, Route};
    use super::*;
    use crate::memory::Payload;

    /// Takes all bytes, and registers any payload.
    struct Window;

    impl Links for Window {
        fn write(&mut self, _: ConnId, head: &[u8], body: &[u8]) -> usize {
            head.len() + body.len()
        }

        fn backlog(&self, _: ConnId) -> usize {
            0
        }

        fn undelivered(&mut self, _: ConnId) -> usize {
            0
        }

        fn register(&mut self, _: ConnId, _: u64, _: Payload) -> Result<Remote, Payload> {
            Ok(Remote { address: 0, key: 0 })
        }
    }

    #[test]
    fn exposed_send_succeeds_if_and_only_if_it_was_acknowledged_before_the_hang_up() {
        for acknowledged in [true, false] {
            let mut engine = Engine::new(Limits { eager_bytes: 0, budget_bytes: 0, close_timeout: Duration::MAX });
            let conn = engine.add_peer(String::new(), 100);
            let feed = |engine: &mut Engine, frame: Frame| {
                let mut bytes = Vec::new();
                frame.encode(&mut bytes);
                engine.receive(conn, &bytes);
            };
            let mut message = Outbound { tag: 0, aux: 0, sync: false, body: Body::Owned("view".into()) };
            let ticket = engine.send(&mut Window, Route::Peer { conn, context: 0 }, &mut message);
            engine.transmit(&mut Window, conn);
            feed(&mut engine, Frame::Pull { id: 0, registered: true });
            engine.transmit(&mut Window, conn);
            if acknowledged {
                feed(&mut engine, Frame::Done { id: 0 });
            }
            engine.link_ended(conn, "it hung up");
            assert_eq!(engine.collect_send(&ticket).is_ok(), acknowledged);
        }
    }
}
