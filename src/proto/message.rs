//! Incoming messages that could not be delivered on the spot: unasked, half arrived, or only offered.

use slab::Slab;

use super::matching::Address;
use super::parse::Fault;
use super::receive::{RecvState, Sink};
use super::wire::{Frame, Label, OVERHEAD_BYTES, Refusal, USER_LANE, ZeroCopy, lane_of};
use super::{Combine, ConnId, Engine, Range};
use crate::memory::{Storage, cache};

/// What keeping a message of `len` bytes takes of the budget.
pub fn cost_of(len: usize) -> usize {
    cache::footprint(len).saturating_add(OVERHEAD_BYTES)
}

/// Where a message's bytes go.
#[derive(Debug)]
pub enum Place {
    /// Nowhere: they are not coming yet, the link has the storage, or they are thrown away.
    None,
    Own(Storage),
    Range(Range, Option<Combine>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Still with its sender.
    Offered,
    /// Matched, but waiting for leave to allocate.
    Starved,
    /// Coming as an eager body or as data frames.
    Copying,
    /// The sender was asked to register it.
    Exposing,
    /// The link is reading or viewing it, or is about to.
    Fetching,
    Complete,
}

#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub id: u64,
    pub sync: bool,
    pub zero_copy: ZeroCopy,
}

/// Who gets a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// It is in `Engine::unexpected`, or on its way there.
    Unasked,
    Receive(u32),
    Discard,
}

#[derive(Debug)]
pub struct Message {
    pub conn: ConnId,
    pub label: Label,
    pub order: u64,
    pub len: usize,
    pub arrived: usize,
    pub place: Place,
    pub stage: Stage,
    pub claim: Claim,
    /// Set while the offer is open.
    pub offer: Option<Offer>,
    /// What it takes of the window or the budget while it is unasked.
    pub charged_bytes: usize,
    /// It counts in `Budget::arriving_bytes`.
    pub admitted: bool,
    /// So much arrives with it that the cache would not keep it.
    pub outruns_cache: bool,
    /// The start of an element whose end has not arrived.
    carry: [u8; 16],
}

impl Message {
    pub fn new(conn: ConnId, label: Label, order: u64, len: usize, stage: Stage) -> Message {
        let (place, claim, carry) = (Place::None, Claim::Unasked, [0; 16]);
        Message {
            conn,
            label,
            order,
            len,
            arrived: 0,
            place,
            stage,
            claim,
            offer: None,
            charged_bytes: 0,
            admitted: false,
            outruns_cache: false,
            carry,
        }
    }

    pub fn address(&self) -> Address {
        Address { context: self.label.context, tag: self.label.tag, source: self.conn }
    }

    /// Puts `bytes` behind those that have arrived. The caller counts them.
    pub fn fill(&mut self, arena: &mut Slab<Storage>, mut bytes: &[u8]) {
        match &mut self.place {
            Place::None => {}
            Place::Own(storage) if self.outruns_cache => storage.extend_past_cache(bytes),
            Place::Own(storage) => storage.extend(bytes),
            Place::Range(range, None) => range.land(arena, self.arrived, bytes, None),
            &mut Place::Range(range, combine @ Some(Combine { unit, .. })) => {
                let carried = self.arrived % unit;
                let mut at = self.arrived - carried;
                if carried > 0 {
                    let (run, rest) = bytes.split_at(bytes.len().min(unit - carried));
                    self.carry[carried..][..run.len()].copy_from_slice(run);
                    if carried + run.len() < unit {
                        return;
                    }
                    range.land(arena, at, &self.carry[..unit], combine);
                    (at, bytes) = (at + unit, rest);
                }
                let (whole, tail) = bytes.split_at(bytes.len() - bytes.len() % unit);
                range.land(arena, at, whole, combine);
                self.carry[..tail.len()].copy_from_slice(tail);
            }
        }
    }
}

impl Engine {
    /// Finds a receive or a place for the new eager message `key`, and accounts for its credit.
    pub(super) fn keep_eager(&mut self, key: u32) -> Result<(), Fault> {
        let Message { conn, label, len, .. } = self.messages[key as usize];
        let (lane, window_cost) = (lane_of(label.context), len + OVERHEAD_BYTES);
        if !self.find_claim(key, true) {
            self.owe(conn, lane, window_cost);
            return Ok(());
        }
        let message = &mut self.messages[key as usize];
        message.place = Place::Own(Storage::allocate(len).ok_or(Fault::NoMemory(len))?);
        message.charged_bytes = if lane == USER_LANE { cost_of(len) } else { window_cost };
        let rounding = message.charged_bytes - window_cost;
        self.charge(conn, rounding);
        self.hold(conn, lane, window_cost);
        Ok(())
    }

    /// Gives a message to the oldest receive that takes it, or throws it away if its group is closed. Otherwise it
    /// joins the unexpected ones, and the answer is `true`.
    pub(super) fn find_claim(&mut self, key: u32, is_new: bool) -> bool {
        let message = &mut self.messages[key as usize];
        message.claim = Claim::Unasked;
        let (address, order) = (message.address(), message.order);
        while let Some(receive) = self.posted.take(&address) {
            if self.bind(key, receive, false) {
                return false;
            }
        }
        let unwanted = || self.is_unwanted(&address).then_some(Refusal::Discarded);
        if let Some(why) = self.refusal(address.source, address.context).or_else(unwanted) {
            self.discard(key, why);
            return false;
        }
        match is_new {
            true => self.unexpected.push(address, order, key),
            false => self.unexpected.restore(address, order, key),
        }
        self.answer_probes(key);
        true
    }

    /// Takes a message back from its receive. Its memory counts as unasked again, over the budget if need be.
    pub(super) fn give_back(&mut self, key: u32) {
        self.leave_admission(key);
        let still_unasked = self.find_claim(key, false);
        if still_unasked {
            let message = &mut self.messages[key as usize];
            match (message.stage, message.offer, message.conn) {
                (Stage::Offered, Some(offer), conn) if !offer.sync => {
                    let len = message.len;
                    self.await_room(conn, offer.id, len);
                }
                (Stage::Offered, ..) => {}
                (.., conn) => {
                    let cost = cost_of(message.len);
                    message.charged_bytes = cost;
                    self.charge(conn, cost);
                }
            }
        }
        self.feed_starved();
    }

    /// Joins a message to the receive that matched it. If the receive cannot take it, the receive fails, the message
    /// stays as it was, and the answer is `false`.
    pub(super) fn bind(&mut self, key: u32, receive: u32, is_unexpected: bool) -> bool {
        let Message { conn, label, len, stage, charged_bytes, .. } = self.messages[key as usize];
        if !self.accepts(receive, conn, &label, len) {
            return false;
        }
        self.receives[receive as usize].state = RecvState::Bound(key);
        self.messages[key as usize].claim = Claim::Receive(receive);
        let has_memory = match stage {
            Stage::Offered => self.pull_when_admitted(key, receive),
            Stage::Copying => self.provision(key),
            Stage::Complete => self.hand_over(key, receive),
            Stage::Starved | Stage::Exposing | Stage::Fetching => true,
        };
        if !has_memory {
            self.messages[key as usize].claim = Claim::Unasked;
            self.fail_for_memory(receive, len);
            return false;
        }
        if is_unexpected {
            self.unexpected.remove(key);
        }
        if charged_bytes > 0 {
            self.messages[key as usize].charged_bytes = 0;
            self.release(conn, lane_of(label.context), charged_bytes);
        }
        if stage == Stage::Complete {
            self.messages.remove(key as usize);
        }
        true
    }

    /// Gives the message the best place for its bytes, and moves those that have arrived; `false` without memory.
    pub(super) fn provision(&mut self, key: u32) -> bool {
        let message = &mut self.messages[key as usize];
        let sink = match message.claim {
            Claim::Receive(receive) => Some(&mut self.receives[receive as usize].sink),
            Claim::Unasked => None,
            Claim::Discard => return true,
        };
        let place = match sink {
            Some(Sink::Range(range, combine)) => Place::Range(*range, *combine),
            Some(sink @ Sink::Buffer(_)) => match sink.lend(message.len) {
                Some(storage) => Place::Own(storage),
                None => return false,
            },
            _ if !matches!(message.place, Place::None) => return true,
            _ => match Storage::allocate(message.len) {
                Some(storage) => Place::Own(storage),
                None => return false,
            },
        };
        if let Place::Own(early) = std::mem::replace(&mut message.place, place) {
            message.arrived = 0;
            message.fill(&mut self.arena, early.as_slice());
            message.arrived = early.as_slice().len();
        }
        true
    }

    /// The last byte has arrived.
    pub(super) fn complete(&mut self, key: u32) {
        self.close_offer(key);
        self.leave_admission(key);
        let message = &mut self.messages[key as usize];
        message.stage = Stage::Complete;
        match (message.claim, message.len) {
            (Claim::Unasked, _) => {}
            (Claim::Receive(receive), len) if !self.hand_over(key, receive) => {
                self.fail_for_memory(receive, len);
                self.give_back(key);
            }
            _ => drop(self.messages.remove(key as usize)),
        }
        self.feed_starved();
    }

    /// Completes `receive` with the complete message `key`, which the caller then removes; `false` without memory.
    fn hand_over(&mut self, key: u32, receive: u32) -> bool {
        let message = &mut self.messages[key as usize];
        let sink = &mut self.receives[receive as usize].sink;
        if let Place::Own(storage) = std::mem::replace(&mut message.place, Place::None) {
            if matches!(sink, Sink::Fresh | Sink::Lent(_)) {
                *sink = Sink::Buffer(storage);
            } else if !sink.copy_from(&mut self.arena, storage.as_slice()) {
                message.place = Place::Own(storage);
                return false;
            }
        }
        let Message { conn, label, order, .. } = *message;
        self.finish_receive(receive, conn, label, order);
        true
    }

    /// Throws away a message that is neither unexpected nor charged. Bytes that are under way still have to pass.
    pub(super) fn discard(&mut self, key: u32, why: Refusal) {
        self.leave_admission(key);
        let message = &mut self.messages[key as usize];
        (message.claim, message.place) = (Claim::Discard, Place::None);
        let (conn, stage) = (message.conn, message.stage);
        if let (Stage::Offered, Some(offer)) = (stage, message.offer) {
            self.post(conn, &Frame::Refuse { id: offer.id, why });
        }
        if matches!(stage, Stage::Offered | Stage::Complete) {
            self.close_offer(key);
            self.messages.remove(key as usize);
        }
    }

    /// Frees a message from its claim and its charge. The receive that had it becomes an orphan.
    fn detach(&mut self, key: u32) {
        let message = &mut self.messages[key as usize];
        let (conn, lane, charged) = (message.conn, lane_of(message.label.context), message.charged_bytes);
        message.charged_bytes = 0;
        let claim = std::mem::replace(&mut message.claim, Claim::Discard);
        self.release(conn, lane, charged);
        match claim {
            Claim::Unasked => self.unexpected.remove(key),
            Claim::Receive(receive) => {
                let state = &mut self.receives[receive as usize];
                state.state = RecvState::Orphaned;
                if let Sink::Lent(empty) = &state.sink {
                    state.sink = Sink::Buffer(empty.empty_alike());
                }
            }
            Claim::Discard => {}
        }
    }

    fn messages_where(&self, chosen: impl Fn(&Message) -> bool) -> Vec<u32> {
        let mut keys: Vec<_> = self.messages.iter().filter(|(_, it)| chosen(it)).map(|(key, _)| key as u32).collect();
        keys.sort_unstable_by_key(|&key| self.messages[key as usize].order);
        keys
    }

    /// Throws the chosen messages away. The caller must see to the orphans.
    pub(super) fn purge(&mut self, why: Refusal, chosen: impl Fn(&Message) -> bool) {
        for key in self.messages_where(chosen) {
            self.detach(key);
            self.discard(key, why);
        }
        self.feed_starved();
    }

    /// Forgets what an ended connection will never finish. The caller must see to the orphans.
    pub(super) fn drop_unfinished_messages(&mut self, conn: ConnId) {
        // Unasked messages behind such a one go too, or a receive would take one of them for the next.
        let mut cut_contexts = foldhash::HashSet::default();
        for key in self.messages_where(|message| message.conn == conn) {
            let Message { stage, claim, label, .. } = self.messages[key as usize];
            if stage != Stage::Complete && claim != Claim::Discard {
                cut_contexts.insert(label.context);
            } else if stage == Stage::Complete && !cut_contexts.contains(&label.context) {
                continue;
            }
            self.detach(key);
            self.leave_admission(key);
            self.close_offer(key);
            self.messages.remove(key as usize);
        }
        self.feed_starved();
    }
}
