//! One sender's messages that no receive has matched, found by a receive's filter.
//!
//! They wait in a plain queue first, so messages that are received in about the order of their arrival are never
//! indexed. What a long search passes over is indexed, once, under each mask that searches use.

use std::collections::{BTreeMap, VecDeque};

use super::receive::Filter;
use crate::proto::ids::MessageId;

/// A search passes over this many messages without indexing them.
const SHORT_SEARCH: usize = 8;
/// With this many masks, the index starts afresh.
const MOST_MASKS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub order: u64,
    pub tag: u64,
    pub id: MessageId,
}

#[derive(Debug, Default)]
pub struct Unexpected {
    /// Younger than all that is indexed.
    recent: VecDeque<Entry>,
    /// Each entry stands here under [`Filter::ANY`], and once more for each of `masks`.
    index: BTreeMap<(Filter, u64), Entry>,
    masks: Vec<u64>,
    /// A Bloom filter of one word: each entry has set the bit of its tag. Stale bits go when the queue is empty, or
    /// is short and was searched in vain.
    tag_bits: u64,
    newest_order: u64,
    len: usize,
}

impl Entry {
    #[inline]
    fn bloom_bit(&self) -> u64 {
        Filter::exact(self.tag).bloom_bits()
    }
}

impl Unexpected {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Puts an entry of any age in its place.
    pub fn insert(&mut self, entry: Entry) {
        self.len += 1;
        self.tag_bits |= entry.bloom_bit();
        if entry.order > self.newest_order {
            self.newest_order = entry.order;
            return self.recent.push_back(entry);
        }
        self.index_recent(self.recent.partition_point(|recent| recent.order < entry.order));
        self.add_to_index(entry);
    }

    pub fn remove(&mut self, order: u64, tag: u64) {
        self.len -= 1;
        if self.len == 0 {
            self.tag_bits = 0;
        }
        if self.recent.pop_front_if(|first| first.order == order).is_some() {
            return;
        }
        if let Ok(at) = self.recent.binary_search_by_key(&order, |recent| recent.order) {
            if at.min(self.recent.len() - 1 - at) > SHORT_SEARCH {
                self.index_recent(at);
            }
            self.recent.remove(self.recent.partition_point(|recent| recent.order < order));
            return;
        }
        for &mask in [0].iter().chain(&self.masks) {
            self.index.remove(&(Filter::new(tag, mask), order));
        }
        if self.index.is_empty() {
            self.masks.clear();
        }
    }

    /// The oldest entry that `filter` fits.
    #[inline]
    pub fn first(&mut self, filter: Filter) -> Option<Entry> {
        if self.tag_bits == 0 || self.tag_bits & filter.bloom_bits() == 0 { None } else { self.search(filter) }
    }

    fn search(&mut self, filter: Filter) -> Option<Entry> {
        if !self.index.is_empty()
            && let Some(entry) = self.search_index(filter)
        {
            return Some(entry);
        }
        let at = self.recent.iter().position(|entry| filter.matches(entry.tag));
        let (found, passed) = (at.map(|at| self.recent[at]), at.unwrap_or(self.recent.len()));
        if passed > SHORT_SEARCH {
            self.index_recent(passed);
        } else if found.is_none() && self.index.is_empty() {
            self.tag_bits = self.recent.iter().fold(0, |bits, entry| bits | entry.bloom_bit());
        }
        found
    }

    #[inline(never)]
    fn search_index(&mut self, filter: Filter) -> Option<Entry> {
        self.index_mask(filter.mask);
        self.indexed(filter).next()
    }

    fn indexed(&self, filter: Filter) -> impl Iterator<Item = Entry> {
        self.index.range((filter, 0)..=(filter, u64::MAX)).map(|(_, &entry)| entry)
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = Entry> {
        self.indexed(Filter::ANY).chain(self.recent.iter().copied())
    }

    #[inline(never)]
    fn index_recent(&mut self, count: usize) {
        for _ in 0..count {
            self.recent.pop_front().into_iter().for_each(|entry| self.add_to_index(entry));
        }
    }

    fn add_to_index(&mut self, entry: Entry) {
        for &mask in [0].iter().chain(&self.masks) {
            self.index.insert((Filter::new(entry.tag, mask), entry.order), entry);
        }
    }

    fn index_mask(&mut self, mask: u64) {
        if mask == 0 || self.masks.contains(&mask) {
            return;
        }
        if self.masks.len() == MOST_MASKS {
            self.masks.clear();
            self.index.retain(|(filter, _), _| filter.mask == 0);
        }
        self.masks.push(mask);
        let all: Vec<_> = self.indexed(Filter::ANY).collect();
        self.index.extend(all.into_iter().map(|entry| ((Filter::new(entry.tag, mask), entry.order), entry)));
    }

    /// Frees the room that a past burst took.
    pub fn trim(&mut self) {
        self.recent.shrink_to(2 * self.recent.len());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::proto::seeded(300))]

        #[test]
        fn searches_equal_a_scan_in_order(steps in prop::collection::vec((0..8u8, 0..40u64, any::<usize>()), 0..300)) {
            let (mut queue, mut model, mut taken) = (Unexpected::default(), Vec::<Entry>::new(), Vec::new());
            for (order, (action, tag, pick)) in (1..).zip(steps) {
                let filter = Filter::new(tag, [u64::MAX, u64::MAX, 0, 3, pick as u64 % 128][pick % 5]);
                let arrival = match action {
                    0..4 => Some(Entry { order, tag, id: MessageId::default() }),
                    4 if !taken.is_empty() => Some(taken.swap_remove(pick % taken.len())),
                    _ => None,
                };
                if let Some(entry) = arrival {
                    queue.insert(entry);
                    model.insert(model.partition_point(|other| other.order < entry.order), entry);
                    continue;
                }
                let found = model.iter().position(|entry| filter.matches(entry.tag));
                prop_assert_eq!(queue.first(filter), found.map(|at| model[at]));
                if let Some(at) = if action == 7 { pick.checked_rem(model.len()) } else { found } {
                    queue.remove(model[at].order, model[at].tag);
                    taken.push(model.remove(at));
                }
                prop_assert_eq!((queue.len(), queue.iter().collect::<Vec<_>>()), (model.len(), model.clone()));
            }
        }
    }
}
