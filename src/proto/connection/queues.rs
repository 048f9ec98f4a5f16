//! Which of a connection's sends is announced next.
//!
//! A *channel* is a run of messages that must stay in order: a context, or within one a single byte stream, shuffle or
//! method. Sends go in call order across channels, except that a channel which may open no more offers is passed over.
//! So a backlog holds up only its own channel.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::send::{IN_CALL_ORDER, IN_CHANNEL, Sends};
use crate::proto::ids::SendId;
use crate::proto::list::List;
use crate::proto::wire::{CHANNEL_OFFERS, Envelope, Lane, MAX_CALL_OFFERS, MAX_OFFERS, Version, context};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChannelKey {
    context: u64,
    /// `None` if the context is a single channel.
    tag: Option<u64>,
}

/// Where a channel is listed, under the sequence number of its oldest queued send.
#[derive(Clone, Copy, Debug, Default)]
enum Listing {
    #[default]
    Idle,
    Ready(u64),
    Blocked(u64),
}

#[derive(Debug, Default)]
struct Channel {
    queued: List<SendId, IN_CHANNEL>,
    /// Announced, and not finished.
    started: List<SendId, IN_CHANNEL>,
    open_offers: usize,
    /// Grows whenever one of its sends moves.
    progress: u64,
    listing: Listing,
}

#[derive(Debug)]
pub struct Queues {
    version: Version,
    /// Only those that have sends or open offers.
    channels: BTreeMap<ChannelKey, Channel>,
    /// By lane.
    ready: [BTreeMap<u64, ChannelKey>; 2],
    /// By pool of offers, and sequence number.
    blocked: BTreeMap<(u64, u64), ChannelKey>,
    /// How many offers each pool has open.
    pools: BTreeMap<u64, usize>,
    /// The queued calls to a peer, and among them those that were offered out of turn.
    calls: List<SendId, IN_CALL_ORDER>,
    /// The other end has accepted those of our byte streams whose tags are below this.
    accepted: u64,
    /// By lane.
    queued: [usize; 2],
    /// Of all unfinished sends. Many may share one huge payload, so it wraps.
    bytes: usize,
    next_sequence: u64,
}

impl Queues {
    pub fn new(version: Version) -> Queues {
        let (channels, ready, blocked, pools, calls) = Default::default();
        Queues {
            version,
            channels,
            ready,
            blocked,
            pools,
            calls,
            accepted: 0,
            queued: [0; 2],
            bytes: 0,
            next_sequence: 0,
        }
    }

    pub fn key(&self, envelope: &Envelope) -> ChannelKey {
        let Envelope { context, tag, .. } = *envelope;
        let has_channels = matches!(context, context::STREAM_DATA | context::STREAM_CREDIT)
            || context::is_requests(context)
            || context::is_shuffles(context);
        ChannelKey { context, tag: (has_channels && self.version >= Version::V2).then_some(tag) }
    }

    /// The pool that the channel's offers count in.
    fn pool(&self, key: ChannelKey) -> u64 {
        if self.version >= Version::V2 { key.context } else { 0 }
    }

    fn open_offers(&self, key: ChannelKey) -> usize {
        self.pools.get(&self.pool(key)).copied().unwrap_or(0)
    }

    /// How many sends of the lane are not announced.
    #[inline]
    pub fn queued(&self, lane: Lane) -> usize {
        self.queued[lane as usize]
    }

    /// The lengths of the sends that the link has not taken whole.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether [`Queues::next`] or [`Queues::pop_call_in_turn`] may have something.
    pub fn has_work(&self) -> bool {
        self.queued != [0; 2] || !self.calls.is_empty()
    }

    /// Takes in a send: a queued one, or one whose eager frame has begun.
    pub fn add(&mut self, sends: &mut Sends, id: SendId) {
        let send = &mut sends[id];
        let key = self.key(&send.envelope);
        send.sequence = self.next_sequence;
        self.next_sequence += 1;
        self.bytes = self.bytes.wrapping_add(send.len);
        let channel = self.channels.entry(key).or_default();
        if !send.is_queued() {
            return channel.started.push_back(sends, id);
        }
        if key.context == context::REQUEST && key.tag.is_some() {
            send.has_call_order = true;
            self.calls.push_back(sends, id);
        }
        let was_idle = channel.queued.is_empty();
        channel.queued.push_back(sends, id);
        self.queued[Lane::of(key.context) as usize] += 1;
        if was_idle {
            self.relist(sends, key);
        }
    }

    /// The oldest send of the lane whose channel is not blocked.
    pub fn next(&self, lane: Lane) -> Option<SendId> {
        self.channels[self.ready[lane as usize].first_key_value()?.1].queued.first()
    }

    /// Whether the send is a call that would overtake an earlier one.
    pub fn is_out_of_turn(&self, sends: &Sends, id: SendId) -> bool {
        sends[id].has_call_order && self.calls.first() != Some(id)
    }

    /// A call that was offered out of turn, and is now behind no queued one.
    pub fn pop_call_in_turn(&mut self, sends: &mut Sends) -> Option<SendId> {
        let id = self.calls.first().filter(|&id| !sends[id].is_queued())?;
        self.drop_call_order(sends, id);
        Some(id)
    }

    fn drop_call_order(&mut self, sends: &mut Sends, id: SendId) {
        if std::mem::take(&mut sends[id].has_call_order) {
            self.calls.remove(sends, id);
        }
    }

    /// Counts an offer of the channel as open, if it may have one more. If not, the channel is passed over until it may.
    pub fn open_offer(&mut self, key: ChannelKey) -> bool {
        let (pool, open) = (self.pool(key), self.open_offers(key));
        let has_own = match (key.context, key.tag) {
            (_, None) => false,
            (wire, _) if context::is_requests(wire) => open < MAX_CALL_OFFERS,
            // A stream that has not been accepted has no reader to hold up, and would cost the other end memory.
            (context::STREAM_DATA | context::STREAM_CREDIT, Some(tag)) => tag & 1 == 0 || tag < self.accepted,
            _ => true,
        };
        let channel = self.channels.get_mut(&key).expect("a queued send has its channel");
        if open < MAX_OFFERS || (has_own && channel.open_offers < CHANNEL_OFFERS) {
            channel.open_offers += 1;
            self.pools.insert(pool, open + 1);
            return true;
        }
        if let Listing::Ready(sequence) = channel.listing {
            self.ready[Lane::of(key.context) as usize].remove(&sequence);
            self.blocked.insert((pool, sequence), key);
            channel.listing = Listing::Blocked(sequence);
        }
        false
    }

    pub fn close_offer(&mut self, sends: &Sends, key: ChannelKey) {
        let (pool, open) = (self.pool(key), self.open_offers(key) - 1);
        if open == 0 {
            self.pools.remove(&pool)
        } else {
            self.pools.insert(pool, open)
        };
        self.channels.get_mut(&key).expect("an open offer has its channel").open_offers -= 1;
        self.relist(sends, key);
    }

    /// The send that [`Queues::next`] gave is being announced. Says whether its channel has no other queued.
    pub fn start(&mut self, sends: &mut Sends, id: SendId) -> bool {
        if !self.is_out_of_turn(sends, id) {
            self.drop_call_order(sends, id);
        }
        let key = self.key(&sends[id].envelope);
        let channel = self.channels.get_mut(&key).expect("a queued send has its channel");
        channel.queued.remove(sends, id);
        channel.started.push_back(sends, id);
        channel.progress += 1;
        self.queued[Lane::of(key.context) as usize] -= 1;
        let was_last = channel.queued.is_empty();
        self.relist(sends, key);
        was_last
    }

    /// Forgets a send that has ended. Says whether its channel has no other queued.
    pub fn remove(&mut self, sends: &mut Sends, id: SendId) -> bool {
        self.drop_call_order(sends, id);
        self.bytes = self.bytes.wrapping_sub(sends[id].len);
        let key = self.key(&sends[id].envelope);
        let channel = self.channels.get_mut(&key).expect("an unfinished send has its channel");
        channel.progress += 1;
        if sends[id].is_queued() {
            channel.queued.remove(sends, id);
            self.queued[Lane::of(key.context) as usize] -= 1;
        } else {
            channel.started.remove(sends, id);
        }
        let was_last = channel.queued.is_empty();
        self.relist(sends, key);
        was_last
    }

    /// After a change to a channel: gives it another try, and so the longest blocked one if their pool has room.
    fn relist(&mut self, sends: &Sends, key: ChannelKey) {
        self.make_ready(sends, key);
        let pool = self.pool(key);
        if let Some((_, &oldest)) = self.blocked.range((pool, 0)..=(pool, u64::MAX)).next()
            && self.open_offers(key) < MAX_OFFERS
        {
            self.make_ready(sends, oldest);
        }
    }

    fn make_ready(&mut self, sends: &Sends, key: ChannelKey) {
        let pool = self.pool(key);
        let (Some(channel), ready) = (self.channels.get_mut(&key), &mut self.ready[Lane::of(key.context) as usize])
        else {
            return;
        };
        match std::mem::take(&mut channel.listing) {
            Listing::Idle => None,
            Listing::Ready(sequence) => ready.remove(&sequence),
            Listing::Blocked(sequence) => self.blocked.remove(&(pool, sequence)),
        };
        if let Some(oldest) = channel.queued.first() {
            channel.listing = Listing::Ready(sends[oldest].sequence);
            ready.insert(sends[oldest].sequence, key);
        } else if channel.started.is_empty() && channel.open_offers == 0 {
            self.channels.remove(&key);
        }
    }

    /// Small messages may go eagerly again, so every blocked channel gets another try.
    pub fn unblock_all(&mut self, sends: &Sends) {
        while let Some((_, &key)) = self.blocked.first_key_value() {
            self.make_ready(sends, key);
        }
    }

    /// The other end has accepted the byte stream that we send to under `tag`, and all before it.
    pub fn accept_stream(&mut self, sends: &Sends, tag: u64) {
        self.accepted = self.accepted.max(tag.saturating_add(1));
        for context in [context::STREAM_DATA, context::STREAM_CREDIT] {
            self.make_ready(sends, ChannelKey { context, tag: Some(tag) });
        }
    }

    /// Bytes of a send were written.
    pub fn note_progress(&mut self, envelope: &Envelope) {
        self.channels.entry(self.key(envelope)).and_modify(|channel| channel.progress += 1);
    }

    fn channels_in(&self, contexts: &RangeInclusive<u64>) -> impl Iterator<Item = &Channel> {
        let first = ChannelKey { context: *contexts.start(), tag: None };
        self.channels.range(first..=ChannelKey { context: *contexts.end(), tag: Some(u64::MAX) }).map(|entry| entry.1)
    }

    pub fn has_queued(&self, contexts: &RangeInclusive<u64>) -> bool {
        self.channels_in(contexts).any(|channel| !channel.queued.is_empty())
    }

    pub fn has_unfinished(&self, contexts: &RangeInclusive<u64>) -> bool {
        self.channels_in(contexts).any(|channel| !(channel.queued.is_empty() && channel.started.is_empty()))
    }

    /// The unfinished sends in these contexts; within each channel, oldest first.
    pub fn unfinished(&self, sends: &Sends, contexts: &RangeInclusive<u64>) -> Vec<SendId> {
        let of_channel = |channel: &Channel| channel.started.iter(sends).chain(channel.queued.iter(sends));
        self.channels_in(contexts).flat_map(of_channel).map(|(id, _)| id).collect()
    }

    /// A number that changes whenever a send in these contexts moves.
    pub fn progress(&self, contexts: &RangeInclusive<u64>) -> u64 {
        self.channels_in(contexts).map(|channel| channel.progress + 1).sum()
    }

    /// Whether nothing is kept about any send.
    #[cfg(any(test, fuzzing))]
    pub fn is_empty(&self) -> bool {
        self.channels.is_empty() && self.pools.is_empty() && self.blocked.is_empty() && self.calls.is_empty()
    }
}
