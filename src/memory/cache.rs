//! Large receive buffers, kept for reuse: faulting in fresh pages costs more than copying a message into them.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::block::Block;

/// Smaller blocks come back quickly enough from the allocator's own free lists. A few of these, freed together, already
/// make it return their pages to the system.
pub(super) const SMALLEST_BYTES: usize = 16 << 10;
const LIMIT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct Cache {
    /// Oldest first.
    blocks: VecDeque<Block>,
    bytes: usize,
}

/// One serves all workers, since messages outlive them.
static CACHE: Mutex<Cache> = Mutex::new(Cache { blocks: VecDeque::new(), bytes: 0 });

pub(crate) type Guard = MutexGuard<'static, Cache>;

pub(crate) fn lock() -> Guard {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The bytes that a library buffer for `len` bytes takes: sizes come in classes, so that blocks fit again.
pub(crate) fn footprint(len: usize) -> usize {
    match len {
        SMALLEST_BYTES..=LIMIT_BYTES => size_class(len).unwrap_or(len),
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
    let mut cache = lock();
    let Some(at) = cache.blocks.iter().rposition(|block| block.capacity() == capacity) else {
        return Block::allocate_dense(capacity, align);
    };
    cache.bytes -= capacity;
    cache.blocks.remove(at)
}

pub(super) fn put(mut block: Block) {
    if block.capacity() > LIMIT_BYTES {
        return;
    }
    block.clear();
    let mut cache = lock();
    cache.bytes += block.capacity();
    cache.blocks.push_back(block);
    while cache.bytes > LIMIT_BYTES {
        cache.bytes -= cache.blocks.pop_front().map_or(0, |oldest| oldest.capacity());
    }
}

/// Gives the cached memory back to the system.
pub(crate) fn trim() {
    let cached = std::mem::take(&mut *lock());
    drop(cached);
}
