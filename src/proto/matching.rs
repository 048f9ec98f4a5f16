//! Tag matching: the oldest receive for a message, and the oldest message for a receive.
//!
//! Both sides wait in a plain queue first, so traffic that comes in order is never hashed. What a search passes over
//! is filed, once, in queues by source and tag. Exact tags thus take constant time, with any source or one; a masked
//! tag scans the entries of its source.

use std::collections::VecDeque;

use super::ConnId;
use super::queues::{NodeId, Queues};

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

    /// Which of [`Address::keys`] leads to this pattern.
    #[inline]
    fn class(&self) -> usize {
        usize::from(self.source == ConnId::ANY) | usize::from(self.mask != u64::MAX) << 1
    }

    #[inline]
    fn key(&self) -> Key {
        key(self.context, self.source, (self.mask == u64::MAX).then_some(self.tag))
    }
}

impl Address {
    #[inline]
    fn keys(&self) -> [Key; 4] {
        let Address { context, tag, source } = *self;
        [(source, Some(tag)), (ConnId::ANY, Some(tag)), (source, None), (ConnId::ANY, None)]
            .map(|(source, tag)| key(context, source, tag))
    }
}

type Key = (u64, u64, u64);

#[inline]
fn key(context: u64, source: ConnId, tag: Option<u64>) -> Key {
    (context, tag.unwrap_or(0), (source.index() as u64) << 1 | u64::from(tag.is_some()))
}

/// Something that is filed under `N` keys.
pub trait Filed<const N: usize>: Copy {
    fn filed_under(&self) -> [Key; N];
    /// A bit for the class of each key.
    fn classes(&self) -> u8;
}

impl Filed<1> for Pattern {
    #[inline]
    fn filed_under(&self) -> [Key; 1] {
        [self.key()]
    }

    #[inline]
    fn classes(&self) -> u8 {
        1 << self.class()
    }
}

impl Filed<4> for Address {
    fn filed_under(&self) -> [Key; 4] {
        self.keys()
    }

    fn classes(&self) -> u8 {
        0b1111
    }
}

/// Entries that wait for a match. Each has an `order`, lowest first, and a small unique `id`.
#[derive(Debug)]
pub struct Waiting<E, const N: usize> {
    /// Younger than all that is filed.
    fresh: VecDeque<(E, u64, u32)>,
    /// By id.
    filed: Vec<Option<(E, [NodeId; N])>>,
    queues: Queues<Key>,
    /// A bit for each class of pattern that was filed since the queues were last empty.
    classes: u8,
}

/// Receives that no message has matched.
pub type Posted = Waiting<Pattern, 1>;
/// Messages that no receive has matched.
pub type Unexpected = Waiting<Address, 4>;

impl<E, const N: usize> Default for Waiting<E, N> {
    fn default() -> Self {
        Waiting { fresh: VecDeque::new(), filed: Vec::new(), queues: Queues::default(), classes: 0 }
    }
}

impl<E: Filed<N>, const N: usize> Waiting<E, N> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.queues.is_empty()
    }

    /// Adds an entry that is younger than all others.
    #[inline]
    pub fn push(&mut self, entry: E, order: u64, id: u32) {
        self.fresh.push_back((entry, order, id));
    }

    /// Puts an entry of any age in its place.
    pub fn restore(&mut self, entry: E, order: u64, id: u32) {
        self.file_all();
        self.file(entry, order, id);
    }

    #[inline]
    pub fn remove(&mut self, id: u32) {
        if self.fresh.pop_front_if(|entry| entry.2 == id).is_some()
            || self.fresh.pop_back_if(|entry| entry.2 == id).is_some()
        {
            return;
        }
        if !matches!(self.filed.get(id as usize), Some(Some(_))) {
            self.file_all();
        }
        self.unfile(id);
    }

    fn file_all(&mut self) {
        while let Some((entry, order, id)) = self.fresh.pop_front() {
            self.file(entry, order, id);
        }
    }

    #[inline]
    fn file(&mut self, entry: E, order: u64, id: u32) {
        if self.filed.len() <= id as usize {
            self.filed.resize(id as usize + 1, None);
        }
        if self.queues.is_empty() {
            self.classes = 0;
        }
        self.classes |= entry.classes();
        self.filed[id as usize] = Some((entry, entry.filed_under().map(|key| self.queues.insert(key, order, id))));
    }

    #[inline]
    fn unfile(&mut self, id: u32) {
        let (entry, nodes) = self.filed[id as usize].take().expect("only waiting entries are removed");
        for (key, node) in entry.filed_under().into_iter().zip(nodes) {
            self.queues.remove(key, node);
        }
    }

    #[inline]
    fn first_filed(&self, key: &Key, wanted: impl Fn(&E) -> bool) -> Option<(u64, u32)> {
        self.queues.first(key, |id| self.filed[id as usize].as_ref().is_some_and(|(entry, _)| wanted(entry)))
    }

    /// Files fresh entries until a wanted one is at the front.
    #[inline]
    fn first_fresh(&mut self, wanted: impl Fn(&E) -> bool) -> Option<(u64, u32)> {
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
    /// Removes and returns the oldest receive that matches.
    #[inline]
    pub fn take(&mut self, address: &Address) -> Option<u32> {
        if !self.queues.is_empty()
            && let Some(id) = self.take_filed(address)
        {
            return Some(id);
        }
        let (_, id) = self.first_fresh(|pattern| pattern.matches(address))?;
        self.fresh.pop_front();
        Some(id)
    }

    fn take_filed(&mut self, address: &Address) -> Option<u32> {
        let keys = address.keys();
        let in_use = (0..4).filter(|class| self.classes >> class & 1 == 1);
        let (_, id) = in_use.filter_map(|class| self.first_filed(&keys[class], |it| it.matches(address))).min()?;
        self.unfile(id);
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
        let filed = if self.queues.is_empty() { None } else { self.first_filed(&pattern.key(), wanted) };
        filed.or_else(|| self.first_fresh(wanted))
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
