//! Tag matching: the oldest receive for a message, and the oldest message for a receive.
//!
//! Both sides wait in a plain queue first, so traffic that comes in order is never hashed. What a search passes over
//! is filed, once, in queues by source and tag. Exact tags thus take constant time, with any source or one; a masked
//! tag scans the entries of its source.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use super::ConnId;
use super::queues::Queues;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub context: u64,
    pub tag: u64,
    pub source: ConnId,
}

/// What a receive asks for. The source may be [`ConnId::ANY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub context: u64,
    pub tag: u64,
    /// The bits of the tag that count.
    pub mask: u64,
    pub source: ConnId,
}

impl Pattern {
    #[inline]
    pub fn matches(&self, address: &Address) -> bool {
        self.context == address.context
            && (self.tag ^ address.tag) & self.mask == 0
            && (self.source == address.source || self.source == ConnId::ANY)
    }

    /// Bit 0 is set for any source, and bit 1 for a masked tag.
    #[inline]
    fn class(&self) -> u8 {
        u8::from(self.source == ConnId::ANY) | u8::from(self.mask != u64::MAX) << 1
    }
}

/// The bucket that patterns of `class` share with the messages that they might match.
#[inline(always)]
fn hash(seed: &RandomState, class: u8, context: u64, source: ConnId, tag: u64) -> u32 {
    let source = if class & 1 == 0 { source } else { ConnId::ANY };
    let place = context.wrapping_add((source.index() as u64) << 2 | u64::from(class));
    seed.hash_one((place, if class & 2 == 0 { tag } else { 0 })) as u32
}

/// Something that is filed under `N` classes.
pub trait Filed<const N: usize>: Copy {
    fn classes(&self) -> [u8; N];
    fn hash(&self, seed: &RandomState, class: u8) -> u32;
}

impl Filed<1> for Pattern {
    #[inline(always)]
    fn classes(&self) -> [u8; 1] {
        [self.class()]
    }

    #[inline(always)]
    fn hash(&self, seed: &RandomState, class: u8) -> u32 {
        hash(seed, class, self.context, self.source, self.tag)
    }
}

impl Filed<4> for Address {
    #[inline(always)]
    fn classes(&self) -> [u8; 4] {
        [0, 1, 2, 3]
    }

    #[inline(always)]
    fn hash(&self, seed: &RandomState, class: u8) -> u32 {
        hash(seed, class, self.context, self.source, self.tag)
    }
}

/// Entries that wait for a match. Each has an `order`, lowest first, and a small unique `id`.
#[derive(Debug)]
pub struct Waiting<E, const N: usize> {
    /// Younger than all that is filed.
    fresh: VecDeque<(E, u64, u32)>,
    filed: Queues<E, N>,
    seed: RandomState,
    /// A bit for each class that was filed since nothing last was.
    classes: u8,
}

/// Receives that no message has matched.
pub type Posted = Waiting<Pattern, 1>;
/// Messages that no receive has matched.
pub type Unexpected = Waiting<Address, 4>;

impl<E, const N: usize> Default for Waiting<E, N> {
    fn default() -> Self {
        Waiting { fresh: VecDeque::new(), filed: Queues::default(), seed: RandomState::default(), classes: 0 }
    }
}

impl<E: Filed<N>, const N: usize> Waiting<E, N> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.filed.is_empty()
    }

    /// Adds an entry that is younger than all others.
    #[inline(always)]
    pub fn push(&mut self, entry: E, order: u64, id: u32) {
        self.fresh.push_back((entry, order, id));
    }

    /// Puts an entry of any age in its place.
    pub fn restore(&mut self, entry: E, order: u64, id: u32) {
        self.file_until(|_| false);
        self.file(entry, order, id);
    }

    #[inline]
    pub fn remove(&mut self, id: u32) {
        if self.fresh.pop_front_if(|entry| entry.2 == id).is_some()
            || self.fresh.pop_back_if(|entry| entry.2 == id).is_some()
        {
            return;
        }
        if !self.filed.contains(id) {
            self.file_until(|_| false);
        }
        self.filed.remove(id);
    }

    #[inline(always)]
    fn file(&mut self, entry: E, order: u64, id: u32) {
        let known = if self.filed.is_empty() { 0 } else { self.classes };
        self.classes = entry.classes().iter().fold(known, |classes, class| classes | 1 << class);
        self.filed.insert(entry, order, id, entry.classes().map(|class| entry.hash(&self.seed, class)));
    }

    /// Files fresh entries until a wanted one is at the front, and returns its order and id.
    #[inline]
    fn file_until(&mut self, wanted: impl Fn(&E) -> bool) -> Option<(u64, u32)> {
        loop {
            let &(entry, order, id) = self.fresh.front()?;
            if wanted(&entry) {
                return Some((order, id));
            }
            self.fresh.pop_front();
            self.file(entry, order, id);
        }
    }
}

impl Posted {
    /// The oldest receive that matches, which [`Posted::pop_oldest`] then removes.
    #[inline(always)]
    pub fn oldest_matching(&mut self, address: &Address) -> Option<u32> {
        match self.fresh.front() {
            Some((pattern, _, id)) if self.filed.is_empty() && pattern.matches(address) => Some(*id),
            _ => self.search(address.context, address.tag, address.source),
        }
    }

    #[inline(never)]
    fn search(&mut self, context: u64, tag: u64, source: ConnId) -> Option<u32> {
        let address = Address { context, tag, source };
        let wanted = |pattern: &Pattern| pattern.matches(&address);
        let oldest_of = |class| self.filed.first(address.hash(&self.seed, class), wanted);
        let filed = match self.classes {
            _ if self.filed.is_empty() => None,
            1 => oldest_of(0),
            classes => (0..4).filter(|class| classes >> class & 1 == 1).filter_map(oldest_of).min(),
        };
        filed.or_else(|| self.file_until(wanted)).map(|(_, id)| id)
    }

    #[inline(always)]
    pub fn pop_oldest(&mut self, id: u32) {
        if self.fresh.pop_front_if(|entry| entry.2 == id).is_none() {
            self.unfile(id);
        }
    }

    #[inline(never)]
    fn unfile(&mut self, id: u32) {
        self.filed.remove(id);
    }

    /// Removes and returns the oldest receive that matches.
    #[inline(always)]
    pub fn take(&mut self, address: &Address) -> Option<u32> {
        let id = self.oldest_matching(address)?;
        self.pop_oldest(id);
        Some(id)
    }
}

impl Unexpected {
    /// The order and id of the oldest message that matches.
    #[inline]
    pub fn find(&mut self, pattern: &Pattern) -> Option<(u64, u32)> {
        if self.is_empty() {
            return None;
        }
        let wanted = |address: &Address| pattern.matches(address);
        let filed =
            (!self.filed.is_empty()).then(|| self.filed.first(pattern.hash(&self.seed, pattern.class()), wanted));
        filed.flatten().or_else(|| self.file_until(wanted))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Arrive(Address),
        Post(Pattern),
        Withdraw(usize),
        GiveBack(usize),
    }

    fn step() -> impl Strategy<Value = Step> {
        let address = (0..2u64, 0..4u64, 0..3usize);
        let mask = prop::sample::select(vec![u64::MAX, u64::MAX, 0, 1, 2]);
        prop_oneof![
            3 => address.clone().prop_map(|(context, tag, source)| {
                Step::Arrive(Address { context, tag, source: ConnId::new(source) })
            }),
            3 => (address, mask, any::<bool>()).prop_map(|((context, tag, source), mask, any)| {
                Step::Post(Pattern { context, tag, mask, source: if any { ConnId::ANY } else { ConnId::new(source) } })
            }),
            1 => any::<usize>().prop_map(Step::Withdraw),
            1 => any::<usize>().prop_map(Step::GiveBack),
        ]
    }

    proptest! {
        #![proptest_config(crate::proto::seeded(300))]

        #[test]
        fn matching_equals_a_scan_in_order(steps in prop::collection::vec(step(), 0..200)) {
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            let mut model_posted: Vec<(Pattern, u32)> = Vec::new();
            let mut model_unexpected: Vec<(Address, u32)> = Vec::new();
            let mut taken: Vec<(Address, u32)> = Vec::new();
            for (id, step) in (0u32..).zip(steps) {
                match step {
                    Step::Arrive(address) => {
                        let at = model_posted.iter().position(|(pattern, _)| pattern.matches(&address));
                        prop_assert_eq!(posted.take(&address), at.map(|at| model_posted.remove(at).1));
                        if at.is_none() {
                            unexpected.push(address, id.into(), id);
                            model_unexpected.push((address, id));
                        }
                    }
                    Step::Post(pattern) => {
                        let at = model_unexpected.iter().position(|(address, _)| pattern.matches(address));
                        let expected = at.map(|at| model_unexpected.remove(at));
                        prop_assert_eq!(unexpected.find(&pattern).map(|found| found.1), expected.map(|found| found.1));
                        if let Some(message) = expected {
                            unexpected.remove(message.1);
                            taken.push(message);
                        } else {
                            posted.push(pattern, id.into(), id);
                            model_posted.push((pattern, id));
                        }
                    }
                    Step::Withdraw(at) if !model_posted.is_empty() => {
                        posted.remove(model_posted.remove(at % model_posted.len()).1);
                    }
                    Step::GiveBack(at) if !taken.is_empty() => {
                        let (address, id) = taken.remove(at % taken.len());
                        unexpected.restore(address, id.into(), id);
                        model_unexpected.push((address, id));
                        model_unexpected.sort_by_key(|message| message.1);
                    }
                    _ => {}
                }
                prop_assert_eq!(posted.is_empty(), model_posted.is_empty());
                prop_assert_eq!(unexpected.is_empty(), model_unexpected.is_empty());
            }
        }
    }
}
