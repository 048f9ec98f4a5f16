//! The memory that stays registered from one message to the next: blocks of `Worker::alloc`, and the link's own, in which
//! long messages arrive. A user's memory never does, since nothing tells when its address comes to mean other pages.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    memory::{
        cache,
        pool::{self, PoolBlock},
    },
    verbs::adapter::{Block, Domain, Lease, Memory, Region},
};

/// Beyond these, what was used longest ago makes way for a new block.
const MOST_BLOCKS: usize = 1024;
const MOST_BYTES: usize = 256 << 20;
/// But there is room for so many of any size: one being sent, one received, and one that the user has.
const LEAST_BLOCKS: usize = 4;
/// An idle worker keeps this much, and all that it has used lately: its program may be computing between two steps.
const KEPT_BYTES: usize = 32 << 20;
const LATELY: Duration = Duration::from_secs(10);

enum Owner {
    Link(Block),
    Pool(Arc<pool::Region>),
}

/// It shares its memory, so that the address cannot come to mean any other.
pub struct Entry {
    owner: Owner,
    pub memory: Arc<dyn Memory>,
    /// At most one in each domain.
    pub regions: Vec<Arc<Region>>,
    last_use: Instant,
}

pub struct Lasting {
    by_address: BTreeMap<usize, Entry>,
    bytes: usize,
    /// What the limit on locked memory allows.
    affordable_bytes: usize,
    /// Given up, and to be dropped where that holds nobody up.
    pub evicted: Vec<Entry>,
}

impl Lasting {
    pub fn new(affordable_bytes: usize) -> Lasting {
        Lasting { by_address: BTreeMap::new(), bytes: 0, affordable_bytes, evicted: Vec::new() }
    }

    /// The entry in whose memory `bytes` start.
    pub fn find(&mut self, bytes: &[u8]) -> Option<&mut Entry> {
        let address = bytes.as_ptr().addr();
        let (start, entry) = self.by_address.range_mut(..=address).next_back()?;
        (address - start < entry.memory.bytes().len()).then(|| {
            entry.last_use = Instant::now();
            entry
        })
    }

    /// Makes an entry for `block`, which has none, unless that would lock too much.
    pub fn adopt(&mut self, block: PoolBlock) {
        if self.make_room(block.as_raw().len()) {
            self.insert(Owner::Pool(block.region.clone()), Arc::new(block));
        }
    }

    /// `len` bytes of the link's own, which hold anything; `None` if they would lock too much.
    pub fn lease(&mut self, len: usize) -> Option<Lease> {
        let size = cache::size_class(len)?;
        let fitting = self.by_address.values_mut().filter(|entry| entry.memory.bytes().len() == size);
        let mut blocks =
            fitting.filter_map(|it| if let Owner::Link(block) = &mut it.owner { Some(block) } else { None });
        blocks.find_map(|block| block.lease(len)).or_else(|| {
            let mut block = self.make_room(size).then(|| Block::new(size))?.ok()?;
            let (lease, memory) = (block.lease(len), block.memory());
            self.insert(Owner::Link(block), memory);
            lease
        })
    }

    fn insert(&mut self, owner: Owner, memory: Arc<dyn Memory>) {
        let (bytes, last_use) = (memory.bytes(), Instant::now());
        self.bytes += bytes.len();
        self.by_address.insert(bytes.addr().get(), Entry { owner, memory, regions: Vec::new(), last_use });
    }

    fn make_room(&mut self, len: usize) -> bool {
        let most_bytes = MOST_BYTES.max(len.saturating_mul(LEAST_BLOCKS)).min(self.affordable_bytes);
        most_bytes.checked_sub(len).map(|left| self.shrink_to(left, |_| true)).is_some()
    }

    fn shrink_to(&mut self, bytes: usize, may_go: impl Fn(&Entry) -> bool) {
        let is_retired = |entry: &Entry| matches!(&entry.owner, Owner::Pool(region) if region.is_retired());
        let retired: Vec<_> =
            self.by_address.iter().filter(|(_, entry)| is_retired(entry)).map(|(&at, _)| at).collect();
        retired.into_iter().for_each(|address| self.evict(address));
        while (self.bytes > bytes || self.by_address.len() >= MOST_BLOCKS)
            && let Some((&oldest, entry)) = self.by_address.iter().min_by_key(|(_, entry)| entry.last_use)
            && may_go(entry)
        {
            self.evict(oldest);
        }
    }

    /// The block at `address`, if there is one, is not used again. A lease of it stays valid.
    pub fn evict(&mut self, address: usize) {
        if let Some(entry) = self.by_address.remove(&address) {
            self.bytes -= entry.memory.bytes().len();
            self.evicted.push(entry);
        }
    }

    /// Keeps `region` if it is of lasting memory, in place of one that allows less.
    pub fn keep(&mut self, region: &Arc<Region>) {
        let Some(entry) = self.by_address.get_mut(&(region.address() as usize)) else { return };
        // A user's buffer may be a received message, and so start where a block does.
        if Arc::ptr_eq(&entry.memory, &region.memory) {
            match entry.regions.iter_mut().find(|kept| Arc::ptr_eq(&kept.domain, &region.domain)) {
                Some(kept) if kept.access < region.access => *kept = region.clone(),
                Some(_) => {}
                None => entry.regions.push(region.clone()),
            }
        }
    }

    /// Gives up all that is registered in `domain`.
    pub fn leave(&mut self, domain: &Arc<Domain>) {
        let is_there = |entry: &Entry| entry.regions.iter().any(|region| Arc::ptr_eq(&region.domain, domain));
        let there: Vec<_> = self.by_address.iter().filter(|(_, entry)| is_there(entry)).map(|(&at, _)| at).collect();
        there.into_iter().for_each(|address| self.evict(address));
    }

    pub fn is_oversized(&self) -> bool {
        self.bytes > KEPT_BYTES
    }

    pub fn trim(&mut self, now: Instant) {
        self.shrink_to(KEPT_BYTES, |entry| now - entry.last_use >= LATELY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(lease: &Lease) -> usize {
        lease.as_ref().as_ptr().addr()
    }

    #[test]
    fn block_of_any_size_comes_back_once_its_lease_has_ended() {
        let mut lasting = Lasting::new(usize::MAX);
        for len in [40_000, 1 << 20, 300 << 20] {
            let (first, second) = (lasting.lease(len).unwrap(), lasting.lease(len).unwrap());
            let freed = address(&first);
            assert_ne!(freed, address(&second));
            drop(first);
            let third = lasting.lease(len - 1).unwrap();
            assert_eq!(address(&third), freed);
            assert!([&second, &third].iter().all(|lease| lasting.find(&lease.as_ref()[9..]).is_some()));
        }
        let last_use = lasting.by_address.values().map(|entry| entry.last_use).min().unwrap();
        lasting.trim(last_use);
        assert!(lasting.is_oversized());
        lasting.trim(Instant::now() + LATELY);
        assert!(!lasting.is_oversized());
    }

    #[test]
    fn what_was_used_longest_ago_makes_way_and_its_lease_stays_whole() {
        let mut lasting = Lasting::new(2 << 20);
        let [first, mut second] = [(); 2].map(|()| lasting.lease(1 << 20).unwrap());
        second.as_mut().fill(7);
        lasting.find(first.as_ref()).unwrap();
        assert!(lasting.lease(1 << 20).is_some() && lasting.lease(3 << 20).is_none());
        lasting.evicted.clear();
        assert!(lasting.find(first.as_ref()).is_some() && lasting.find(second.as_ref()).is_none());
        assert!(second.as_ref().iter().all(|&byte| byte == 7));
    }
}
