//! Large receive buffers, kept for reuse: faulting in fresh pages costs more than copying a message into them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::block::Block;

/// Smaller blocks come back quickly enough from the allocator's own free lists.
pub(super) const SMALLEST_BYTES: usize = 64 << 10;
const LIMIT_BYTES: usize = 32 << 20;

/// Oldest first. One cache serves all workers, since messages outlive them.
static BLOCKS: Mutex<Vec<Block>> = Mutex::new(Vec::new());

fn blocks() -> MutexGuard<'static, Vec<Block>> {
    BLOCKS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The bytes that a library buffer for `len` bytes takes: sizes come in classes, so that blocks fit again.
pub(crate) fn footprint(len: usize) -> usize {
    match len {
        SMALLEST_BYTES..=LIMIT_BYTES => len.next_multiple_of(1 << (len.ilog2() - 3)),
        _ => len,
    }
}

pub(super) fn take(len: usize, align: u8) -> Option<Block> {
    let capacity = footprint(len);
    let mut blocks = blocks();
    match blocks.iter().rposition(|block| block.capacity() == capacity) {
        Some(at) => Some(blocks.remove(at)),
        None => Block::allocate(capacity, align, 1),
    }
}

pub(super) fn put(mut block: Block) {
    if block.capacity() > LIMIT_BYTES {
        return;
    }
    block.clear();
    let mut blocks = blocks();
    blocks.push(block);
    let mut total: usize = blocks.iter().map(Block::capacity).sum();
    while total > LIMIT_BYTES {
        total -= blocks.remove(0).capacity();
    }
}

/// Gives the cached memory back to the system.
pub(crate) fn trim() {
    let cached = std::mem::take(&mut *blocks());
    drop(cached);
}
