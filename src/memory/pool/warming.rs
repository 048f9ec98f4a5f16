//! Brings the block that will be handed out next back into this core's cache, while the worker has nothing else to do.
//!
//! A borrower's core keeps the lines that it has read, and the first write to each has to take it away again. Where the
//! two cores share no cache, that makes filling a buffer several times as slow, and a view no faster than a copy.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::{Borrowers, Pool, Region, Shelf};

/// What one step writes to. A message that comes meanwhile waits for some microseconds.
const STEP_BYTES: usize = 16 << 10;
/// Of a longer block only the start is warmed, since the rest would push that out of the cache.
const MOST_BYTES: usize = 4 << 20;
const LINE_BYTES: usize = 64;

/// What is left to warm of a shelf's next block. Handing that out ends it.
#[derive(Debug, Default)]
pub(super) struct Warming(Range<usize>);

impl Shelf {
    /// The block that [`Shelf::reuse`] would give, if that takes no search.
    fn next_block(&self) -> Option<usize> {
        let is_back = |&block: &usize| self.region.borrowers(block) == Borrowers::None;
        self.free.last().copied().or_else(|| self.lent.front().copied().filter(is_back))
    }

    /// Says whether there was a block, and something left of it.
    fn warm(&mut self) -> bool {
        let Some(block) = (!self.warming.0.is_empty()).then(|| self.next_block()).flatten() else { return false };
        let Range { start, end } = self.warming.0;
        self.warming.0.start = end.min(start + STEP_BYTES);
        for offset in (start..self.warming.0.start).step_by(LINE_BYTES) {
            // SAFETY: the byte lies in a block that neither a lease nor a view has, or can get while the shelves are
            // locked. It is a write because some processors ignore a prefetch of a line that they share.
            unsafe {
                let byte = self.region.start().add(block * self.region.block_bytes() + offset);
                byte.write_volatile(byte.read_volatile());
            }
        }
        true
    }
}

impl Pool {
    /// So many bytes of `region` have been lent. The next buffer is taken to be as long.
    pub(super) fn plan_warming(&self, region: &Region, len: usize) {
        if let Some(shelf) = self.shelves().iter_mut().find(|shelf| shelf.region.id() == region.id()) {
            shelf.warming = Warming(0..len.min(region.block_bytes()).min(MOST_BYTES));
            self.0.wants_warming.store(true, Relaxed);
        }
    }

    /// Takes one short step, and says whether there was one to take.
    pub fn warm(&self) -> bool {
        self.0.wants_warming.load(Relaxed) && {
            let mut shelves = self.shelves();
            self.0.wants_warming.store(shelves.iter().any(|shelf| !shelf.warming.0.is_empty()), Relaxed);
            shelves.iter_mut().any(Shelf::warm)
        }
    }
}
