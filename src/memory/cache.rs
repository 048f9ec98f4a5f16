//! Large receive buffers, kept for reuse: faulting in fresh pages costs more than copying a message into them.
//!
//! The cache has a limit. That grows when a program asks again for what the cache had no room for, and shrinks by what
//! lies unused.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::block::Block;

/// Smaller blocks come back quickly enough from the allocator's own free lists. A few of these, freed together, already
/// make it return their pages to the system.
pub(super) const SMALLEST_BYTES: usize = 16 << 10;
/// The least limit, and the largest block that is kept.
const LEAST_LIMIT_BYTES: usize = 32 << 20;
const MOST_LIMIT_BYTES: usize = 256 << 20;
/// Of the blocks that had to make room, so many are remembered.
const MOST_EVICTED: usize = 64;
/// From one ageing to the next, however many workers ask for it.
const SHORTEST_AGE: Duration = Duration::from_millis(200);

pub(crate) struct Cache {
    /// Oldest first.
    blocks: VecDeque<Block>,
    bytes: usize,
    limit_bytes: usize,
    /// The limit may grow only while somebody is bound to call [`age`] or [`trim`].
    is_tended: bool,
    last_aged: Option<Instant>,
    /// The least that `bytes` has been since [`age`] was last called.
    unused_bytes: usize,
    /// The capacities of the blocks that have made room, oldest first.
    evicted: VecDeque<usize>,
}

impl Cache {
    const EMPTY: Cache = Cache {
        blocks: VecDeque::new(),
        bytes: 0,
        limit_bytes: LEAST_LIMIT_BYTES,
        is_tended: false,
        last_aged: None,
        unused_bytes: 0,
        evicted: VecDeque::new(),
    };

    fn take(&mut self, capacity: usize) -> Option<Block> {
        let Some(at) = self.blocks.iter().rposition(|block| block.capacity() == capacity) else {
            self.evicted.remove(self.evicted.iter().rposition(|&evicted| evicted == capacity)?);
            if self.is_tended {
                self.limit_bytes = (self.limit_bytes + capacity).min(MOST_LIMIT_BYTES);
            }
            return None;
        };
        self.bytes -= capacity;
        self.unused_bytes = self.unused_bytes.min(self.bytes);
        self.blocks.remove(at)
    }

    fn put(&mut self, block: Block) {
        self.bytes += block.capacity();
        self.blocks.push_back(block);
        while let Some(oldest) = self.pop_surplus() {
            self.evicted.drain(..(self.evicted.len() + 1).saturating_sub(MOST_EVICTED));
            self.evicted.push_back(oldest.capacity());
        }
    }

    fn pop_surplus(&mut self) -> Option<Block> {
        let oldest = self.blocks.pop_front_if(|_| self.bytes > self.limit_bytes)?;
        self.bytes -= oldest.capacity();
        Some(oldest)
    }

    /// Returns the blocks that are no longer kept.
    fn age(&mut self, now: Instant) -> Vec<Block> {
        if self.last_aged.is_some_and(|last| now < last + SHORTEST_AGE) {
            return Vec::new();
        }
        self.last_aged = Some(now);
        self.lower_limit(self.unused_bytes)
    }

    fn lower_limit(&mut self, by_bytes: usize) -> Vec<Block> {
        self.limit_bytes = self.limit_bytes.saturating_sub(by_bytes).max(LEAST_LIMIT_BYTES);
        let surplus = std::iter::from_fn(|| self.pop_surplus()).collect();
        self.unused_bytes = self.bytes;
        surplus
    }
}

/// One serves all workers, since messages outlive them.
static CACHE: Mutex<Cache> = Mutex::new(Cache::EMPTY);

pub(crate) type Guard = MutexGuard<'static, Cache>;

pub(crate) fn lock() -> Guard {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The bytes that a library buffer for `len` bytes takes: sizes come in classes, so that blocks fit again.
pub(crate) fn footprint(len: usize) -> usize {
    match len {
        SMALLEST_BYTES..=LEAST_LIMIT_BYTES => size_class(len).unwrap_or(len),
        _ => len,
    }
}

/// `len`, rounded up to one of eight sizes in each doubling.
#[inline]
pub(crate) fn size_class(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(1 << (len.max(SMALLEST_BYTES).ilog2() - 3))
}

pub(super) fn take(len: usize, align: u32) -> Option<Block> {
    let capacity = footprint(len);
    let cached = lock().take(capacity);
    cached.or_else(|| Block::allocate_dense(capacity, align))
}

pub(super) fn put(mut block: Block) {
    if block.capacity() <= LEAST_LIMIT_BYTES {
        block.clear();
        lock().put(block);
    }
}

/// The caller will call [`age`], [`trim`] or [`abandon`] before long.
pub(crate) fn tend() {
    lock().is_tended = true;
}

/// Lowers the limit by what has lain unused since the last time. The caller goes on tending the cache.
pub(crate) fn age() {
    let surplus = lock().age(Instant::now());
    drop(surplus);
}

/// Nobody may be left to tend the cache, so its limit goes back to the least.
pub(crate) fn abandon() {
    let mut cache = lock();
    cache.is_tended = false;
    let surplus = cache.lower_limit(usize::MAX);
    drop((cache, surplus));
}

/// Gives the cached memory back to the system.
pub(crate) fn trim() {
    let cached = std::mem::replace(&mut *lock(), Cache::EMPTY);
    drop(cached);
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCK_BYTES: usize = 16 << 20;

    /// Takes `count` blocks and puts them all back. Returns how many had to be allocated.
    fn misses(cache: &mut Cache, count: usize) -> usize {
        let taken: Vec<_> = (0..count).map(|_| cache.take(BLOCK_BYTES)).collect();
        let misses = taken.iter().filter(|block| block.is_none()).count();
        taken.into_iter().for_each(|block| cache.put(block.or_else(|| Block::allocate(BLOCK_BYTES, 64, 1)).unwrap()));
        misses
    }

    #[test]
    fn the_limit_grows_for_a_burst_that_repeats_but_only_while_tended_and_not_without_bound() {
        let mut cache = Cache::EMPTY;
        assert_eq!(([(); 3].map(|()| misses(&mut cache, 7)), cache.bytes), ([7, 5, 5], LEAST_LIMIT_BYTES));
        cache.is_tended = true;
        assert_eq!([(); 2].map(|()| misses(&mut cache, 7)), [5, 0]);
        assert_eq!([(); 3].map(|()| misses(&mut cache, 20)), [13, 13, 4]);
        assert_eq!(cache.bytes, MOST_LIMIT_BYTES);
    }

    #[test]
    fn the_limit_shrinks_by_what_lies_unused() {
        let (mut cache, mut now) = (Cache { is_tended: true, ..Cache::EMPTY }, Instant::now());
        let freed = [7, 7, 7, 4, 4, 0].map(|count| {
            misses(&mut cache, count);
            now += SHORTEST_AGE;
            // The second is another worker's.
            cache.age(now).len() + cache.age(now).len()
        });
        assert_eq!((freed, cache.bytes), ([0, 0, 0, 3, 0, 2], LEAST_LIMIT_BYTES));
    }
}
