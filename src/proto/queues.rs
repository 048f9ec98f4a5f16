//! Many ordered queues in one table, with removal from the middle in constant time.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;
use slab::Slab;

const NONE: u32 = u32::MAX;

/// A place in a queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeId(u32);

#[derive(Debug)]
struct Node {
    order: u64,
    value: u32,
    prev: u32,
    next: u32,
}

/// One doubly linked queue for each key, sorted by `order`. Empty queues take no room.
#[derive(Debug)]
pub struct Queues<K> {
    ends: HashMap<K, (u32, u32)>,
    nodes: Slab<Node>,
}

impl<K> Default for Queues<K> {
    fn default() -> Self {
        Queues { ends: HashMap::default(), nodes: Slab::new() }
    }
}

impl<K: Hash + Eq> Queues<K> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Takes constant time at either end of the queue.
    #[inline]
    pub fn insert(&mut self, key: K, order: u64, value: u32) -> NodeId {
        let id = self.nodes.vacant_key() as u32;
        let (head, tail) = self.ends.entry(key).or_insert((NONE, NONE));
        let (mut prev, mut next) = (*tail, NONE);
        if prev != NONE && self.nodes[prev as usize].order > order {
            (prev, next) = (NONE, *head);
            while self.nodes[next as usize].order < order {
                (prev, next) = (next, self.nodes[next as usize].next);
            }
        }
        *(if prev == NONE { head } else { &mut self.nodes[prev as usize].next }) = id;
        *(if next == NONE { tail } else { &mut self.nodes[next as usize].prev }) = id;
        self.nodes.insert(Node { order, value, prev, next });
        NodeId(id)
    }

    #[inline]
    pub fn remove(&mut self, key: K, node: NodeId) {
        let Node { prev, next, .. } = self.nodes.remove(node.0 as usize);
        let Entry::Occupied(mut ends) = self.ends.entry(key) else { unreachable!("a node is in its queue") };
        if (prev, next) == (NONE, NONE) {
            ends.remove();
            return;
        }
        let (head, tail) = ends.get_mut();
        *(if prev == NONE { head } else { &mut self.nodes[prev as usize].next }) = next;
        *(if next == NONE { tail } else { &mut self.nodes[next as usize].prev }) = prev;
    }

    /// The order and value of the first entry under `key` whose value is `wanted`.
    #[inline]
    pub fn first(&self, key: &K, wanted: impl Fn(u32) -> bool) -> Option<(u64, u32)> {
        let mut node = &self.nodes[self.ends.get(key)?.0 as usize];
        while !wanted(node.value) {
            node = self.nodes.get(node.next as usize)?;
        }
        Some((node.order, node.value))
    }
}
