//! Long messages, which the receiver's adapters read from the sender's memory.
//!
//! A [`Remote`]'s key holds the first port's key in its low half. Its high half is the second port's, or 0 for none.

use std::ops::Range;

use bytes::Bytes;

use super::{
    connection::Purpose,
    context::explain,
    pinned::{Pinned, QUICK_BYTES, Sink, Source, WORTH_REGISTERING_BYTES},
    rails::{ChannelId, News, Pair, Rails},
};
use crate::{
    memory::{Payload, Storage, pool::PoolBlock},
    proto::wire::Remote,
    verbs::{
        adapter::{Access, Direction, Transfer},
        stats::Counts,
    },
};

/// A read costs a round trip, so shorter messages are copied through the stream.
const LEAST_READ_BYTES: usize = 32 << 10;
const LEAST_STRIPED_BYTES: usize = 2 * LEAST_READ_BYTES;
const STRIPE_ALIGNMENT: usize = 4 << 10;

pub struct Read {
    pub sink: Pinned<Sink>,
    from: Remote,
    missing_bytes: usize,
}

/// The sender's side.
impl Rails {
    /// Makes the block of `bytes` lasting memory, if it is the pool's and the peer is trusted.
    pub fn adopt_from_pool(&mut self, id: ChannelId, bytes: &[u8]) {
        if let Some(pool) = &self.ends[id].pool
            && self.lasting.find(bytes).is_none()
            && let Some(block) = PoolBlock::around(pool, bytes)
        {
            self.lasting.adopt(block);
            self.drop_evicted();
        }
    }

    pub fn is_worth_reading(&mut self, id: ChannelId, payload: &Payload) -> bool {
        let (run, len) = payload.first_run();
        if run.len() < len || len < LEAST_READ_BYTES {
            return false;
        }
        self.adopt_from_pool(id, run);
        len >= WORTH_REGISTERING_BYTES || (self.ends[id].pool.is_some() && self.lasting.find(run).is_some())
    }

    pub fn is_registered(&mut self, id: ChannelId, payload: &Payload) -> bool {
        let end = &self.ends[id];
        end.pool.is_some()
            && Pinned::lasting(&mut self.lasting, payload.run_at(0), &end.terms()).is_some_and(|it| it.is_registered())
    }

    pub fn stage(&mut self, id: ChannelId, bytes: &[u8]) -> Option<Payload> {
        let is_wanted = self.ends[id].pool.is_some() && (LEAST_READ_BYTES..=QUICK_BYTES).contains(&bytes.len());
        let mut copy = is_wanted.then(|| self.lasting.lease(bytes.len()))??;
        let mut pinned = Pinned::lasting(&mut self.lasting, copy.as_ref(), &self.ends[id].terms())?.register();
        self.note_registered(id, &mut pinned);
        pinned.is_registered().then(|| {
            copy.as_mut().copy_from_slice(bytes);
            Bytes::from_owner(copy).into()
        })
    }

    pub fn register(&mut self, id: ChannelId, offer: u64, payload: Payload) -> Result<Option<Remote>, Payload> {
        if !self.is_worth_reading(id, &payload) || self.ends[id].lent.contains_key(&offer) {
            return Err(payload);
        }
        let end = &self.ends[id];
        let lasting = end.pool.is_some().then_some(&mut self.lasting);
        let source = Pinned::source(payload, lasting, (end.terms().0, Access::Read));
        if !source.is_registered() {
            Counts::add(&end.pairs[0].domain.counts.round_trips, 1);
            if source.is_long() {
                self.registrar.run(move || (id, News::SourceRegistered(offer, source.register())));
                return Ok(None);
            }
        }
        self.lend(id, offer, source.register()).map(Some)
    }

    /// Keeps a payload that has been registered, as far as it could be, until the peer has read it.
    pub fn lend(&mut self, id: ChannelId, offer: u64, mut source: Pinned<Source>) -> Result<Remote, Payload> {
        self.note_registered(id, &mut source);
        let end = &mut self.ends[id];
        let key = |at: usize| Some(u64::from(source.region(&end.pairs.get(at)?.domain)?.remote_key()));
        let (Some(first), second) = (key(0), key(1).unwrap_or(0)) else { return Err(source.release()) };
        let remote = Remote { address: source.address, key: first | second << 32 };
        end.lent.insert(offer, source);
        Ok(remote)
    }

    pub fn deregister(&mut self, id: ChannelId, offer: u64, taken: bool) -> Option<Payload> {
        let source = self.ends[id].lent.remove(&offer)?;
        if taken && source.is_long() && !source.is_lasting() {
            self.registrar.discard(source);
            return None;
        }
        Some(source.release())
    }

    /// Keeps what is lasting of a buffer's registrations, and has a failure logged.
    pub fn note_registered<B>(&mut self, id: ChannelId, pinned: &mut Pinned<B>) {
        // A port may have been closed while the registrar worked.
        let is_in_use = |domain| self.ends[id].pairs.iter().any(|pair| std::sync::Arc::ptr_eq(&pair.domain, domain));
        pinned.regions.iter().filter(|region| is_in_use(&region.domain)).for_each(|region| self.lasting.keep(region));
        let line = pinned.failure.take().map(|error| explain("cannot register a buffer, so it may be copied", error));
        self.news.extend(line.map(|line| (id, News::Fallback(line))));
        self.drop_evicted();
    }
}

/// The receiver's side.
impl Rails {
    /// Starts to read `len` bytes that the peer has registered.
    pub fn fetch(&mut self, id: ChannelId, offer: u64, from: Remote, len: usize, into: Storage) -> Result<(), Storage> {
        let (context, key) = self.stream(id);
        if !context.can_read(key) || len == 0 || self.ends[id].reads.contains_key(&offer) {
            return Err(into);
        }
        let sink = Pinned::sink(into, len, &mut self.lasting, self.ends[id].terms());
        let is_slow = sink.is_long() && !sink.is_registered();
        let register = move || Read { sink: sink.register(), from, missing_bytes: len };
        if !is_slow {
            return self.read(id, offer, register());
        }
        self.registrar.run(move || (id, News::SinkRegistered(offer, register())));
        Ok(())
    }

    /// Goes on with a read whose sink has been registered, as far as it could be.
    pub fn read(&mut self, id: ChannelId, offer: u64, mut read: Read) -> Result<(), Storage> {
        self.note_registered(id, &mut read.sink);
        let (pairs, len) = (self.ends[id].pairs.clone(), read.sink.len);
        if read.sink.region(&pairs[0].domain).is_none() {
            return Err(read.sink.release_empty());
        }
        let is_striped = len >= LEAST_STRIPED_BYTES
            && read.from.key >> 32 != 0
            && pairs
                .get(1)
                .is_some_and(|it| read.sink.region(&it.domain).is_some() && self.context(it.rail).can_read(it.key));
        self.ends[id].reads.insert(offer, read);
        let middle = if is_striped { (len / 2).next_multiple_of(STRIPE_ALIGNMENT) } else { len };
        for (at, part) in [0..middle, middle..len].into_iter().enumerate().filter(|(_, part)| !part.is_empty()) {
            self.read_part(id, at, offer, part);
        }
        Ok(())
    }

    /// With the queue pair at this place among the connection's.
    fn read_part(&mut self, id: ChannelId, at: usize, offer: u64, part: Range<usize>) {
        let (Pair { rail, key, domain }, Read { sink, from, .. }) =
            (&self.ends[id].pairs[at], &self.ends[id].reads[&offer]);
        let local = sink.local(domain, part.start).expect("the sink is registered on that port");
        let remote = Remote { address: from.address.wrapping_add(part.start as u64), key: from.key >> (32 * at) };
        let (rail, key, transfer) = (*rail, *key, Transfer::new(Direction::Read, local, part.len(), remote));
        self.context(rail).start_transfer(key, Purpose::Part(offer, part), transfer);
    }

    /// A part has arrived, and its transfer is gone. Returns the message, if that is ready now.
    pub fn finish_part(&mut self, id: ChannelId, offer: u64, len: usize) -> Option<Storage> {
        let reads = &mut self.ends[id].reads;
        let read = reads.get_mut(&offer)?;
        read.missing_bytes -= len;
        let sink = (read.missing_bytes == 0).then(|| reads.remove(&offer))??.sink;
        let is_slow = sink.is_long() && !sink.is_lasting();
        // SAFETY: no byte is missing.
        let release = move || unsafe { sink.release_filled() };
        if !is_slow {
            return Some(release());
        }
        self.registrar.run(move || (id, News::SinkReleased(offer, release())));
        None
    }

    /// The second queue pair has failed, so the first does its reads.
    pub fn drop_second_pair(&mut self, id: ChannelId) {
        let Some(Pair { rail, key, .. }) = self.ends[id].pairs.drain(1..).next() else { return };
        for purpose in self.context(rail).close(key) {
            if let Purpose::Part(offer, part) = purpose {
                self.read_part(id, 0, offer, part);
            }
        }
    }
}
