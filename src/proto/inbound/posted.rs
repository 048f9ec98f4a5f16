//! Receives that wait for a message, found by the message's tag.
//!
//! They are hashed by their filter, and each bucket is in call order. A message takes one look-up for each distinct
//! mask that is in use, however many receives wait.

use super::receive::{Filter, Receives};
use crate::proto::ids::RecvId;
use crate::proto::list::List;

/// The mask of a receive for one tag. Most are such, so they are looked for without being counted.
const EXACT: u64 = u64::MAX;

#[derive(Debug, Default)]
pub struct Posted {
    /// A power of two of them, at least as many as there are receives; or none.
    buckets: Vec<List<RecvId>>,
    /// Each mask in use but [`EXACT`], with its number of receives.
    masks: Vec<(u64, usize)>,
    len: usize,
}

/// A Bloom filter of one word over the filters of some receives, for ruling a tag out without a look at them.
#[derive(Clone, Copy, Debug, Default)]
pub struct WantedTags(u64);

impl WantedTags {
    pub fn add(&mut self, filter: Filter) {
        self.0 |= filter.bloom_bits();
    }

    #[inline(always)]
    pub fn may_include(self, tag: u64) -> bool {
        self.0 != 0 && self.0 & Filter::exact(tag).bloom_bits() != 0
    }
}

impl Posted {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn has_mask(&self, mask: u64) -> bool {
        match mask {
            EXACT => self.len > self.masks.iter().map(|known| known.1).sum(),
            _ => self.masks.iter().any(|known| known.0 == mask),
        }
    }

    /// Fibonacci hashing. It needs no secret seed, since only this process chooses what is stored.
    #[inline]
    fn bucket(&self, filter: Filter) -> usize {
        let hash = (filter.tag ^ filter.mask).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((u128::from(hash) * self.buckets.len() as u128) >> 64) as usize
    }

    /// Adds a receive that is younger than all others.
    #[inline(always)]
    pub fn push(&mut self, receives: &mut Receives, id: RecvId, filter: Filter) {
        self.count(receives, filter.mask);
        let bucket = self.bucket(filter);
        self.buckets[bucket].push_back(receives, id);
    }

    /// Puts a receive of any age in its place.
    pub fn insert(&mut self, receives: &mut Receives, id: RecvId) {
        self.count(receives, receives[id].filter.mask);
        self.link(receives, id);
    }

    #[inline(always)]
    fn count(&mut self, receives: &mut Receives, mask: u64) {
        if self.len == self.buckets.len() {
            self.grow(receives);
        }
        self.len += 1;
        if mask != EXACT {
            self.count_mask(mask);
        }
    }

    fn count_mask(&mut self, mask: u64) {
        match self.masks.iter_mut().find(|known| known.0 == mask) {
            Some(known) => known.1 += 1,
            None => self.masks.push((mask, 1)),
        }
    }

    fn link(&mut self, receives: &mut Receives, id: RecvId) {
        let (order, bucket) = (receives[id].order, self.bucket(receives[id].filter));
        let bucket = &mut self.buckets[bucket];
        let is_youngest = bucket.last().is_none_or(|last| receives[last].order < order);
        match (!is_youngest).then(|| bucket.iter(receives).find(|(_, other)| other.order > order)).flatten() {
            Some((younger, _)) => bucket.insert_before(receives, younger, id),
            None => bucket.push_back(receives, id),
        }
    }

    #[cold]
    fn grow(&mut self, receives: &mut Receives) {
        let all = self.in_call_order(receives);
        self.buckets = vec![List::default(); (4 * self.buckets.len()).max(2)];
        all.into_iter().for_each(|id| self.link(receives, id));
    }

    pub fn remove(&mut self, receives: &mut Receives, id: RecvId) {
        let filter = receives[id].filter;
        let bucket = self.bucket(filter);
        self.buckets[bucket].remove(receives, id);
        self.len -= 1;
        if let Some(at) = self.masks.iter().position(|known| known.0 == filter.mask) {
            self.masks[at].1 -= 1;
            if self.masks[at].1 == 0 {
                self.masks.swap_remove(at);
            }
        }
    }

    /// Whether every receive is for one tag.
    #[inline]
    pub fn is_exact(&self) -> bool {
        self.masks.is_empty()
    }

    /// Removes the oldest receive for `tag`. All must be [exact](Posted::is_exact).
    #[inline(always)]
    pub fn take_exact(&mut self, receives: &mut Receives, tag: u64) -> Option<RecvId> {
        let bucket = self.bucket(Filter::exact(tag));
        let id = self.buckets.get_mut(bucket)?.take_first(receives, |receive| receive.filter.tag == tag)?;
        self.len -= 1;
        Some(id)
    }

    /// The order and id of the oldest receive with exactly this filter.
    #[inline]
    pub fn oldest_with(&self, receives: &Receives, filter: Filter) -> Option<(u64, RecvId)> {
        let mut bucket = self.buckets.get(self.bucket(filter))?.iter(receives);
        bucket.find(|(_, receive)| receive.filter == filter).map(|(id, receive)| (receive.order, id))
    }

    /// The order and id of the oldest receive that `tag` fits.
    #[inline]
    pub fn oldest(&self, receives: &Receives, tag: u64) -> Option<(u64, RecvId)> {
        let mut oldest = self.oldest_with(receives, Filter::exact(tag));
        for &(mask, _) in &self.masks {
            oldest = older(oldest, self.oldest_with(receives, Filter::new(tag, mask)));
        }
        oldest
    }

    /// Whether a receive that `tag` fits asks for anything less than every tag.
    pub fn asks_for(&self, receives: &Receives, tag: u64) -> bool {
        let mut masks = self.masks.iter().map(|known| known.0).filter(|&mask| mask != 0).chain([EXACT]);
        masks.any(|mask| self.oldest_with(receives, Filter::new(tag, mask)).is_some())
    }

    pub fn in_call_order(&self, receives: &Receives) -> Vec<RecvId> {
        let buckets = if self.is_empty() { &[] } else { &self.buckets[..] };
        let mut all: Vec<_> = buckets.iter().flat_map(|bucket| bucket.iter(receives)).map(|(id, _)| id).collect();
        all.sort_unstable_by_key(|&id| receives[id].order);
        all
    }

    /// Frees the table that a past burst left empty.
    pub fn trim(&mut self) {
        if self.is_empty() {
            *self = Posted::default();
        }
    }
}

/// The one with the lower order.
#[inline]
pub fn older<T>(a: Option<(u64, T)>, b: Option<(u64, T)>) -> Option<(u64, T)> {
    match (a, b) {
        (Some(a), Some(b)) => Some(if a.0 < b.0 { a } else { b }),
        (a, b) => a.or(b),
    }
}
