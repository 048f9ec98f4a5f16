//! The streaming all-to-all.
//!
//! A shuffle's messages are ordinary ones, on a channel of their own, so the receive budget holds senders back and shares
//! room among them. A sender ends with a marker that counts its messages. Sending starts at once, but nothing is handed
//! out until a barrier has shown that every rank made the same call.
//!
//! In a small group every rank gets a marker from every other. In a large one only those that were sent to get one, and
//! the `relay` tells each rank whose markers to wait for. Where the relay breaks, because a rank on its way has left, a
//! reader asks every rank for a marker.

mod reader;
mod relay;

use std::collections::BTreeMap;

use self::reader::{ABORT, DATA, END, Reader};
use self::relay::{Pair, Relay};
use super::call::Member;
use crate::proto::wire::{MAX_CONTROL_BYTES, context};
use crate::proto::{ContextId, Delivery, Engine, GroupId, Links, Outgoing, Owner, Route, SendTicket};
use crate::proto::{Unfinished, WaiterId};
use crate::{Error, ErrorKind, Payload, Result};

/// A rank that is so many collectives ahead of the slowest waits for it.
const MOST_AHEAD: u64 = 4096;

/// The second word of a note; the first is the shuffle's number.
mod note {
    pub const ASK_FOR_MARKER: u64 = 0;
    pub const TOKEN_PART: u64 = 1;
    pub const TOKEN_END: u64 = 2;
    /// In place of a token.
    pub const RELAY_BROKEN: u64 = 3;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ShuffleId {
    pub group: GroupId,
    /// Its number among the group's collectives.
    number: u64,
    /// The sends of a shuffle that is far ahead should wait for its check.
    pub is_far_ahead: bool,
}

#[derive(Debug)]
enum Sending {
    /// With the number of messages for each rank that has had any, and the ranks that have asked for a marker.
    Open {
        counts: BTreeMap<usize, u64>,
        askers: Vec<usize>,
    },
    Over,
}

#[derive(Debug, PartialEq, Eq)]
enum Life {
    /// Only other ranks have called it so far.
    Announced,
    Held,
    /// It has no handle, and stays only for the relay's sake.
    Released,
}

#[derive(Debug)]
struct Shuffle {
    life: Life,
    /// How the barrier ended.
    check: Option<Result<()>>,
    sending: Sending,
    reader: Option<Reader>,
    /// `None` in a small group, and once it has ended or broken.
    relay: Option<Relay>,
    waiters: Vec<WaiterId>,
}

/// The shuffles of one group.
#[derive(Debug)]
pub(crate) struct Shuffles {
    place: Place,
    by_number: BTreeMap<u64, Shuffle>,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    group: GroupId,
    rank: usize,
    size: usize,
    uses_relay: bool,
}

impl Place {
    /// The next ranks first, so that the markers of all senders do not fall on one rank at once.
    fn all_ranks(self) -> impl Iterator<Item = usize> {
        (self.rank..self.size).chain(0..self.rank)
    }

    fn context(self, engine: &Engine) -> ContextId {
        engine.shuffle_context(self.group).expect("a shuffle that is held has its context")
    }

    fn send_marker(
        self,
        engine: &mut Engine,
        links: &mut impl Links,
        (number, to): (u64, usize),
        aux: u64,
    ) -> SendTicket {
        let route = Route { context: self.context(engine), member: Some(to) };
        engine.send(links, route, &mut Outgoing::new(tag_of(number), aux, Payload::default()), Owner::Future)
    }

    fn send_and_forget(self, engine: &mut Engine, links: &mut impl Links, number_and_rank: (u64, usize), aux: u64) {
        let ticket = self.send_marker(engine, links, number_and_rank, aux);
        engine.abandon_send(&ticket);
    }
}

/// Channels are opened in rising order among the even tags.
fn tag_of(number: u64) -> u64 {
    number << 1
}

impl Shuffle {
    fn new(place: Place) -> Shuffle {
        Shuffle {
            life: Life::Announced,
            check: None,
            sending: Sending::Open { counts: BTreeMap::new(), askers: Vec::new() },
            reader: None,
            relay: place.uses_relay.then(|| Relay::new(place.rank, place.size)),
            waiters: Vec::new(),
        }
    }

    fn wake(&mut self, engine: &mut Engine) {
        engine.output_mut().woken.append(&mut self.waiters);
    }

    /// Sends the tokens that can go, and tells the reader if that ends the relay.
    fn advance_relay(&mut self, engine: &mut Engine, place: Place, number: u64) {
        let Some(relay) = &mut self.relay else { return };
        while let Some((to, pairs)) = relay.next_token() {
            let body: Vec<u8> = pairs.into_iter().flatten().flat_map(u32::to_le_bytes).collect();
            let parts = body.chunks(MAX_CONTROL_BYTES).map(|part| (note::TOKEN_PART, part));
            for (kind, part) in parts.chain([(note::TOKEN_END, &[][..])]) {
                engine.contact(place.group, to, Some(([number, kind], part)));
            }
        }
        let Some(senders) = relay.senders() else { return };
        let senders: Vec<_> = senders.collect();
        if let Some(reader) = &mut self.reader {
            // As a rule they are connected. One that could not connect is found out only by dialling it.
            let missing = reader.expect(engine, place.group, senders.into_iter());
            missing.iter().for_each(|&rank| engine.contact(place.group, rank, None));
        }
        self.relay = None;
        self.wake(engine);
    }

    fn break_relay(&mut self, engine: &mut Engine, place: Place, number: u64) {
        let Some(relay) = self.relay.take() else { return };
        relay
            .owed()
            .into_iter()
            .for_each(|to| engine.contact(place.group, to, Some(([number, note::RELAY_BROKEN], &[]))));
        self.expect_all(engine, place, number);
    }

    /// Has the reader wait for the marker of every rank.
    fn expect_all(&mut self, engine: &mut Engine, place: Place, number: u64) {
        let Some(reader) = &mut self.reader else { return };
        let missing = reader.expect(engine, place.group, place.all_ranks());
        for &rank in missing.iter().filter(|&&rank| place.uses_relay && rank != place.rank) {
            engine.contact(place.group, rank, Some(([number, note::ASK_FOR_MARKER], &[])));
        }
        self.wake(engine);
    }

    fn is_spent(&self) -> bool {
        self.life == Life::Released && self.relay.is_none()
    }
}

impl Shuffles {
    pub(super) fn new(group: GroupId, member: &Member) -> Shuffles {
        let (rank, size) = (member.rank, member.size());
        Shuffles {
            place: Place { group, rank, size, uses_relay: size > member.tuning.marker_ranks },
            by_number: BTreeMap::new(),
        }
    }

    fn get(&mut self, id: ShuffleId) -> &mut Shuffle {
        self.by_number.get_mut(&id.number).expect("a shuffle stays while it is held")
    }

    /// The shuffle is held until [`Shuffles::release`].
    pub(super) fn start(&mut self, engine: &mut Engine, number: u64) -> ShuffleId {
        let (place, context) = (self.place, engine.hold_shuffles(self.place.group));
        let shuffle = self.by_number.entry(number).or_insert_with(|| Shuffle::new(place));
        (shuffle.life, shuffle.reader) = (Life::Held, Some(Reader::open(engine, context, tag_of(number))));
        match shuffle.relay.as_ref().map(Relay::awaited) {
            None => shuffle.expect_all(engine, place, number),
            Some(awaited) if awaited.iter().any(|&rank| engine.shuffle_departure(place.group, rank).is_some()) => {
                shuffle.break_relay(engine, place, number);
            }
            Some(awaited) => awaited.into_iter().for_each(|rank| engine.contact(place.group, rank, None)),
        }
        let is_far_ahead = number - engine.collective_counts(place.group).1 >= MOST_AHEAD;
        ShuffleId { group: place.group, number, is_far_ahead }
    }

    /// `message` has the payload, and keeps it if the link takes it at once.
    pub fn send(
        &mut self,
        engine: &mut Engine,
        links: &mut impl Links,
        id: ShuffleId,
        to: usize,
        message: &mut Outgoing,
    ) -> SendTicket {
        if let Sending::Over = self.get(id).sending {
            return SendTicket::Failed(self.aborted());
        }
        (message.tag, message.aux) = (tag_of(id.number), DATA);
        let ticket =
            engine.send(links, Route { context: self.place.context(engine), member: Some(to) }, message, Owner::Future);
        if let (Sending::Open { counts, .. }, false) =
            (&mut self.get(id).sending, matches!(ticket, SendTicket::Failed(_)))
        {
            *counts.entry(to).or_default() += 1;
        }
        ticket
    }

    /// A send to `to` that had started has failed, and the user has been told.
    pub fn uncount(&mut self, id: ShuffleId, to: usize) {
        if let Sending::Open { counts, .. } = &mut self.get(id).sending {
            counts.entry(to).and_modify(|count| *count -= 1);
        }
    }

    /// Ends this rank's messages, and returns the sends of the markers.
    pub fn finish(&mut self, engine: &mut Engine, links: &mut impl Links, id: ShuffleId) -> Vec<SendTicket> {
        let (place, shuffle) = (self.place, self.get(id));
        let Sending::Open { mut counts, askers } = std::mem::replace(&mut shuffle.sending, Sending::Over) else {
            return Vec::new();
        };
        counts.entry(place.rank).or_default();
        shuffle.relay.iter_mut().for_each(|relay| relay.finish(counts.keys().copied()));
        let others = if place.uses_relay { askers } else { place.all_ranks().collect() };
        others.into_iter().for_each(|rank| _ = counts.entry(rank).or_default());
        let in_turn = counts.range(place.rank..).chain(counts.range(..place.rank));
        let markers =
            in_turn.map(|(&to, count)| place.send_marker(engine, links, (id.number, to), count * 4 + END)).collect();
        shuffle.advance_relay(engine, place, id.number);
        markers
    }

    /// Fails every rank's reader, unless this rank has finished.
    pub fn abort(&mut self, engine: &mut Engine, links: &mut impl Links, id: ShuffleId) {
        let (place, shuffle) = (self.place, self.get(id));
        if let Sending::Open { .. } = std::mem::replace(&mut shuffle.sending, Sending::Over) {
            place.all_ranks().for_each(|to| place.send_and_forget(engine, links, (id.number, to), ABORT));
            shuffle.break_relay(engine, place, id.number);
        }
    }

    /// The error for the other clones of a sender that was aborted.
    pub fn aborted(&self) -> Error {
        let why = "the shuffle has failed: a clone of this sender was dropped unfinished";
        Error::new(ErrorKind::PeerLost, why).with_rank(self.place.rank)
    }

    /// The group is about to close, after which the process may end. While any shuffle is held, this rank would then
    /// pass for lost in every finished one to the ranks that have not heard from the relay, so they get markers.
    pub fn prepare_close(&mut self, engine: &mut Engine, links: &mut impl Links) {
        let place = self.place;
        let holds_any = self.by_number.values().any(|it| it.life == Life::Held);
        let is_exposed = |it: &Shuffle| place.uses_relay && holds_any && matches!(it.sending, Sending::Over);
        let may_be_asked = |it: &Shuffle| it.reader.is_some() || it.relay.is_some();
        for (&number, _) in self.by_number.iter().filter(|(_, it)| is_exposed(it) && may_be_asked(it)) {
            place.all_ranks().for_each(|to| place.send_and_forget(engine, links, (number, to), END));
        }
    }

    /// How the barrier ended that shows whether every rank made the same call.
    pub fn check(&mut self, id: ShuffleId) -> Option<Result<()>> {
        self.get(id).check.clone()
    }

    /// The next message, the end of the stream, or its failure; `None` if the reader has to wait.
    pub fn next(&mut self, engine: &mut Engine, id: ShuffleId) -> Option<Result<Option<Delivery>>> {
        if let Some(error) = engine.revocation(id.group) {
            return Some(Err(error));
        }
        let shuffle = self.get(id);
        match (shuffle.check.as_ref()?, &mut shuffle.reader) {
            (Err(error), _) => Some(Err(error.clone())),
            (Ok(()), reader) => reader.as_mut().map_or(Some(Ok(None)), |reader| reader.next(engine, id.group)),
        }
    }

    /// Has `waiter` woken when [`Shuffles::check`] may have an answer; with `reads`, when [`Shuffles::next`] may.
    pub fn park(&mut self, engine: &mut Engine, id: ShuffleId, waiter: WaiterId, reads: bool) {
        let shuffle = self.get(id);
        if reads {
            shuffle.reader.iter().for_each(|reader| reader.park(engine, waiter));
        }
        // A reader has a new waiter for each message, and only its latest counts once the check has passed.
        if shuffle.check.is_some() {
            shuffle.waiters.clear();
        }
        shuffle.waiters.push(waiter);
    }

    /// Discards what is left to read, and all that comes.
    pub fn stop_reading(&mut self, engine: &mut Engine, id: ShuffleId) {
        self.get(id).reader.take().into_iter().for_each(|reader| reader.close(engine));
    }

    /// The shuffle's last handle is gone. It has been finished or aborted, and is not read any more.
    pub fn release(&mut self, engine: &mut Engine, id: ShuffleId) {
        self.get(id).life = Life::Released;
        self.forget_if_spent(id.number);
        engine.release_shuffles(id.group);
    }

    fn forget_if_spent(&mut self, number: u64) {
        if self.by_number.get(&number).is_some_and(Shuffle::is_spent) {
            self.by_number.remove(&number);
        }
    }

    pub(super) fn on_check(&mut self, engine: &mut Engine, number: u64, result: &Result<()>) {
        let Some(shuffle) = self.by_number.get_mut(&number) else { return };
        shuffle.check = Some(result.clone());
        if result.is_err() {
            shuffle.reader.take().into_iter().for_each(|reader| reader.close(engine));
            // The barrier may have passed on other ranks.
            shuffle.break_relay(engine, self.place, number);
        }
        shuffle.wake(engine);
        self.forget_if_spent(number);
    }

    /// No further shuffle can be called.
    pub(super) fn on_halted(&mut self) {
        self.by_number.retain(|_, shuffle| shuffle.life != Life::Announced);
    }

    pub(super) fn wake_all(&mut self, engine: &mut Engine) {
        self.by_number.values_mut().for_each(|shuffle| shuffle.wake(engine));
    }

    /// An entry for each rank whose `finish` a reader waits for.
    pub(super) fn unfinished(&self, engine: &Engine) -> Vec<Unfinished> {
        let (Place { group, rank: own, .. }, mut all) = (self.place, Vec::new());
        for (&number, shuffle) in &self.by_number {
            let Some(reader) = &shuffle.reader else { continue };
            let mut add =
                |rank, state| all.push(engine.awaited(group, rank, context::SHUFFLES, [tag_of(number), 0], state));
            let is_sending = matches!(shuffle.sending, Sending::Open { .. });
            if is_sending {
                add(own, "this rank has not called finish");
            }
            reader.missing().filter(|&rank| rank != own).for_each(|rank| add(rank, "its finish is missing"));
            for rank in
                shuffle.relay.iter().filter(|_| !is_sending).flat_map(|relay| relay.awaited().into_iter().next())
            {
                add(rank, "its finish is missing, or that of a rank before it");
            }
        }
        all
    }

    pub(super) fn on_departure(&mut self, engine: &mut Engine, rank: usize) {
        for (&number, shuffle) in &mut self.by_number {
            if shuffle.relay.as_ref().is_some_and(|relay| relay.awaited().contains(&rank)) {
                shuffle.break_relay(engine, self.place, number);
            } else if shuffle.reader.as_mut().is_some_and(|reader| reader.on_departure(rank)) {
                shuffle.wake(engine);
            }
        }
        self.by_number.retain(|_, shuffle| !shuffle.is_spent());
    }

    pub(super) fn on_note(
        &mut self,
        engine: &mut Engine,
        links: &mut impl Links,
        from: usize,
        [number, kind]: [u64; 2],
        body: &[u8],
    ) {
        let place = self.place;
        if engine.shuffle_context(place.group).is_none() {
            return;
        }
        if number >= engine.collective_counts(place.group).0 && !engine.is_halted(place.group) {
            self.by_number.entry(number).or_insert_with(|| Shuffle::new(place));
        }
        match (kind, self.by_number.get_mut(&number)) {
            (note::ASK_FOR_MARKER, Some(Shuffle { sending: Sending::Open { askers, .. }, .. })) => askers.push(from),
            // If there were messages for it, or an abort, those came with a marker of their own before this.
            (note::ASK_FOR_MARKER, _) => place.send_and_forget(engine, links, (number, from), END),
            (note::RELAY_BROKEN, Some(shuffle)) => shuffle.break_relay(engine, place, number),
            (_, Some(shuffle)) => {
                let pairs =
                    body.as_chunks::<8>().0.iter().map(|&pair| bytemuck::cast::<_, Pair>(pair).map(u32::from_le));
                if let Some(relay) = &mut shuffle.relay {
                    relay.on_token(from, pairs, kind == note::TOKEN_END);
                }
                shuffle.advance_relay(engine, place, number);
            }
            (_, None) => {}
        }
        self.forget_if_spent(number);
    }
}
