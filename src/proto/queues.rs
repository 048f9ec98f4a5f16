//! Entries in hash buckets, each bucket in the order of age, with removal from the middle in constant time.
//!
//! A bucket may hold entries of other keys, which a search passes over. There are at least as many buckets as
//! filings, and the hash is seeded, so on average that is less than one entry.

const NONE: u32 = u32::MAX;

/// One of an entry's filings. Its number is the entry's id times `N`, plus its place in the entry.
#[derive(Clone, Copy, Debug)]
struct Node {
    hash: u32,
    prev: u32,
    next: u32,
}

#[derive(Clone, Copy, Debug)]
struct Filed<E, const N: usize> {
    entry: E,
    order: u64,
    nodes: [Node; N],
}

/// Entries that are each filed under `N` hashes.
#[derive(Debug)]
pub struct Queues<E, const N: usize> {
    /// By id.
    entries: Vec<Option<Filed<E, N>>>,
    /// The first and last node of each; a power of two of them, or none.
    buckets: Vec<[u32; 2]>,
    len: usize,
}

impl<E, const N: usize> Default for Queues<E, N> {
    fn default() -> Self {
        Queues { entries: Vec::new(), buckets: Vec::new(), len: 0 }
    }
}

impl<E: Copy, const N: usize> Queues<E, N> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn contains(&self, id: u32) -> bool {
        matches!(self.entries.get(id as usize), Some(Some(_)))
    }

    #[inline(always)]
    fn filed(&self, node: u32) -> &Filed<E, N> {
        self.entries[node as usize / N].as_ref().expect("linked entries are filed")
    }

    #[inline(always)]
    fn node(&mut self, node: u32) -> &mut Node {
        &mut self.entries[node as usize / N].as_mut().expect("linked entries are filed").nodes[node as usize % N]
    }

    #[inline(always)]
    fn bucket(&self, hash: u32) -> usize {
        hash as usize & self.buckets.len().wrapping_sub(1)
    }

    /// Takes constant time for an entry that is the oldest or the youngest in its buckets.
    #[inline(always)]
    pub fn insert(&mut self, entry: E, order: u64, id: u32, hashes: [u32; N]) {
        self.len += 1;
        if self.entries.len() <= id as usize || self.buckets.len() < 2 * N * self.len {
            self.grow(id);
        }
        let nodes = hashes.map(|hash| Node { hash, prev: NONE, next: NONE });
        self.entries[id as usize] = Some(Filed { entry, order, nodes });
        for (place, hash) in hashes.into_iter().enumerate() {
            let (node, bucket) = (id * N as u32 + place as u32, self.bucket(hash));
            match self.buckets[bucket] {
                [NONE, _] => self.buckets[bucket] = [node; 2],
                _ => self.link(node, bucket, order),
            }
        }
    }

    fn link(&mut self, node: u32, bucket: usize, order: u64) {
        let [first, last] = self.buckets[bucket];
        let (mut prev, mut next) = (last, NONE);
        if prev != NONE && self.filed(prev).order > order {
            (prev, next) = (NONE, first);
            while self.filed(next).order < order {
                (prev, next) = (next, self.node(next).next);
            }
        }
        self.join(bucket, prev, node);
        self.join(bucket, node, next);
    }

    /// Makes `next` follow `prev`; either may be the bucket's end.
    #[inline(always)]
    fn join(&mut self, bucket: usize, prev: u32, next: u32) {
        *(if prev == NONE { &mut self.buckets[bucket][0] } else { &mut self.node(prev).next }) = next;
        *(if next == NONE { &mut self.buckets[bucket][1] } else { &mut self.node(next).prev }) = prev;
    }

    #[cold]
    fn grow(&mut self, id: u32) {
        self.entries.resize(self.entries.len().max(id as usize + 1), None);
        let wanted = (2 * N * self.len).next_power_of_two();
        if self.buckets.len() >= wanted {
            return;
        }
        for [mut node, _] in std::mem::replace(&mut self.buckets, vec![[NONE; 2]; wanted]) {
            while node != NONE {
                let Node { hash, next, .. } = *self.node(node);
                self.link(node, self.bucket(hash), self.filed(node).order);
                node = next;
            }
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, id: u32) {
        for place in 0..N as u32 {
            let Node { hash, prev, next } = *self.node(id * N as u32 + place);
            self.join(self.bucket(hash), prev, next);
        }
        self.entries[id as usize] = None;
        self.len -= 1;
    }

    /// The order and id of the oldest `wanted` entry in the bucket of `hash`.
    #[inline(always)]
    pub fn first(&self, hash: u32, wanted: impl Fn(&E) -> bool) -> Option<(u64, u32)> {
        let mut node = self.buckets.get(self.bucket(hash))?[0];
        while node != NONE {
            let filed = self.filed(node);
            if wanted(&filed.entry) {
                return Some((filed.order, node / N as u32));
            }
            node = filed.nodes[node as usize % N].next;
        }
        None
    }
}
