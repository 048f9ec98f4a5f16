//! The buffers of `Worker::alloc`: equal blocks in regions of shared memory, which other processes can be shown.
//!
//! Invariants:
//! - A block is in one place: with a [`Lease`], on its shelf's free or lent list, or not yet used.
//! - A block that was lent is not written, reused or freed until its borrower clears its flag. If that never happens,
//!   the pool lets go of the whole region, and the kernel frees it with the last mapping.
//! - Nothing here takes a worker's lock, so buffers and views may be dropped anywhere.

mod buffer;
mod region;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

pub(super) use buffer::Memory;
pub use buffer::{Buffer, Lease};
pub use region::{Borrowed, Place, Region};

use crate::{Error, ErrorKind, Result};

/// Smaller buffers come from the heap: copying them is cheaper than any handshake.
const SMALLEST_BYTES: usize = 4 << 10;
/// Each region takes a descriptor, so those of one block size double from the first size to the second.
const REGION_BYTES: (usize, usize) = (2 << 20, 256 << 20);
/// Unused regions that an idle worker keeps, with their pages and registrations.
const KEPT_BYTES: usize = 32 << 20;
/// All pools of a process together take no more than one in this many of the descriptors that it may open.
const DESCRIPTOR_SHARE: u64 = 8;
/// How many lent blocks are looked at before an untouched one is preferred.
const QUICK_SEARCH_BLOCKS: usize = 32;

/// Lives for as long as the connection that blocks were lent on.
#[derive(Debug, Default)]
pub struct Borrower(Arc<()>);

/// A region, and where its blocks are.
#[derive(Debug)]
struct Shelf {
    region: Arc<Region>,
    /// Blocks from here on have never been handed out.
    used: usize,
    /// The warmest is last.
    free: Vec<usize>,
    lent: VecDeque<(usize, Weak<()>)>,
}

impl Shelf {
    /// A block that was used before, looking at no more than `patience` lent ones.
    fn reuse(&mut self, patience: usize) -> Option<usize> {
        self.free.pop().or_else(|| {
            let back = self.lent.iter().take(patience).position(|&(block, _)| !self.region.is_lent(block));
            self.lent.rotate_left(back.unwrap_or(patience.min(self.lent.len())));
            back.and_then(|_| self.lent.pop_front()).map(|(block, _)| block)
        })
    }

    fn untouched(&mut self) -> Option<usize> {
        (self.used < self.region.blocks()).then(|| {
            self.used += 1;
            self.used - 1
        })
    }

    /// Whether no block is with the user or with a connection that still exists.
    fn is_unused(&mut self) -> bool {
        self.lent.retain(|&(block, _)| self.region.is_lent(block) || (self.free.push(block), false).1);
        let stranded = self.lent.iter().filter(|(_, borrower)| borrower.strong_count() == 0).count();
        self.free.len() + stranded == self.used
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        self.region.retire();
    }
}

/// One worker's pool. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Pool(Arc<Stock>);

#[derive(Debug, Default)]
struct Stock {
    shelves: Mutex<Vec<Shelf>>,
    /// See [`Pool::take_outgrown`].
    has_outgrown: AtomicBool,
}

impl Pool {
    fn shelves(&self) -> MutexGuard<'_, Vec<Shelf>> {
        self.0.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A buffer in shared memory, or on the heap where that is refused.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        let shared = (len >= SMALLEST_BYTES).then(|| self.lease(len)).flatten();
        shared.map(Buffer::shared).or_else(|| Buffer::private(len)).ok_or_else(|| {
            let text = format!("no memory for a buffer of {len} bytes; free some, or raise ulimit -v");
            Error::new(ErrorKind::TooLarge, text)
        })
    }

    fn lease(&self, len: usize) -> Option<Lease> {
        // Four sizes to each doubling, so that blocks fit again and little is registered in vain.
        let block_bytes = len.checked_next_multiple_of((1 << (len.ilog2() - 2)).max(SMALLEST_BYTES))?;
        let mut shelves = self.shelves();
        let mut find = |take: fn(&mut Shelf) -> Option<usize>| {
            let mut fitting = shelves.iter_mut().filter(|shelf| shelf.region.block_bytes() == block_bytes);
            fitting.find_map(|shelf| Some((take(shelf)?, shelf.region.clone())))
        };
        let found = find(|shelf| shelf.reuse(QUICK_SEARCH_BLOCKS))
            .or_else(|| find(Shelf::untouched))
            .or_else(|| find(|shelf| shelf.reuse(usize::MAX)));
        let (block, region) = found.or_else(|| {
            let region = grow(&mut shelves, block_bytes)?;
            self.0.has_outgrown.fetch_or(total_bytes(&shelves) > KEPT_BYTES, Relaxed);
            Some((0, region))
        })?;
        Some(Lease::new(Arc::downgrade(&self.0), region, block, len))
    }

    /// A lease has ended.
    fn take_back(&self, region: &Arc<Region>, block: usize, borrower: Option<Weak<()>>) {
        let mut shelves = self.shelves();
        let Some(shelf) = shelves.iter_mut().find(|shelf| Arc::ptr_eq(&shelf.region, region)) else { return };
        match borrower {
            Some(borrower) => shelf.lent.push_back((block, borrower)),
            None => shelf.free.push(block),
        }
    }

    /// Gives unused regions back to the system, but for a few.
    pub fn trim(&self) {
        trim(&mut self.shelves(), KEPT_BYTES);
    }

    /// The size of all regions, touched or not.
    pub fn bytes(&self) -> usize {
        total_bytes(&self.shelves())
    }

    /// Whether it holds more than an idle pool keeps, and so needs a [`Pool::trim`] from time to time.
    pub fn is_oversized(&self) -> bool {
        self.bytes() > KEPT_BYTES
    }

    /// Whether, since the last call, it has added a region that left it oversized.
    pub fn take_outgrown(&self) -> bool {
        self.0.has_outgrown.load(Relaxed) && self.0.has_outgrown.swap(false, Relaxed)
    }
}

fn total_bytes(shelves: &[Shelf]) -> usize {
    shelves.iter().map(|shelf| shelf.region.bytes()).sum()
}

/// Whether the pools of this process have taken their share of its descriptors.
fn is_out_of_descriptors() -> bool {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.is_some_and(|limit| Region::count() >= limit / DESCRIPTOR_SHARE)
}

/// Adds a region, whose first block is the caller's.
fn grow(shelves: &mut Vec<Shelf>, block_bytes: usize) -> Option<Arc<Region>> {
    // A program that is never idle, and whose sizes drift, must not keep every size for ever.
    trim(shelves, block_bytes.saturating_mul(4).max(REGION_BYTES.1));
    if is_out_of_descriptors() {
        trim(shelves, 0);
        if is_out_of_descriptors() {
            tracing::debug!(
                block_bytes,
                "the pool has its share of descriptors (ulimit -n), so a buffer will be copied"
            );
            return None;
        }
    }
    let alike = shelves.iter().map(|shelf| &shelf.region).filter(|region| region.block_bytes() == block_bytes);
    let bytes = alike.map(|region| region.bytes()).sum::<usize>().clamp(REGION_BYTES.0, REGION_BYTES.1);
    let region = Region::create(block_bytes, (bytes / block_bytes).clamp(1, region::MAX_BLOCKS)).inspect_err(
        |cause| tracing::debug!(%cause, block_bytes, "no shared memory for a buffer, so it will be copied"),
    );
    let region = Arc::new(region.ok()?);
    shelves.push(Shelf { region: region.clone(), used: 1, free: Vec::new(), lent: VecDeque::new() });
    Some(region)
}

/// Drops the unused regions that lost connections have blocks of, and all but `kept_bytes` of the other unused ones.
fn trim(shelves: &mut Vec<Shelf>, mut kept_bytes: usize) {
    shelves.retain_mut(|shelf| {
        if !shelf.is_unused() {
            return true;
        }
        let rest = kept_bytes.checked_sub(shelf.region.bytes()).filter(|_| shelf.lent.is_empty());
        rest.map(|rest| kept_bytes = rest).is_some()
    });
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    const LEN: usize = 1 << 20;

    /// Lends a buffer full of `fill`, and returns where it was and the borrower's view.
    fn lend(pool: &Pool, borrower: &Borrower, fill: u8) -> (*const u8, Bytes) {
        let mut lease = pool.lease(LEN).unwrap();
        lease.as_mut_slice().fill(fill);
        let place = lease.lend(borrower);
        let borrowed = Arc::new(Borrowed::open(lease.region().descriptor()).unwrap());
        (lease.as_slice().as_ptr(), borrowed.view(place, LEN).unwrap())
    }

    #[test]
    fn a_lent_block_is_reused_only_after_its_view_is_dropped() {
        let (pool, borrower) = (Pool::default(), Borrower::default());
        let (start, view) = lend(&pool, &borrower, 1);
        let others: Vec<_> = (0..5).map(|_| pool.alloc(LEN).unwrap()).collect();
        assert!(others.iter().all(|other| other.as_ptr() != start));
        drop(view);
        assert_eq!(pool.alloc(LEN).unwrap().as_ptr(), start);
    }

    #[test]
    fn a_view_outlives_its_connection_and_the_pool_lets_go_of_the_region() {
        let (pool, borrower) = (Pool::default(), Borrower::default());
        let (_, view) = lend(&pool, &borrower, 7);
        pool.trim();
        assert!(pool.bytes() > 0);
        let lent_from = pool.shelves()[0].region.id();
        drop(borrower);
        pool.alloc(LEN).unwrap().fill(8);
        pool.trim();
        assert!(pool.shelves().iter().all(|shelf| shelf.region.id() != lent_from));
        assert!(view.iter().all(|&byte| byte == 7));
    }

    #[test]
    fn an_idle_pool_keeps_little() {
        let pool = Pool::default();
        let buffers: Vec<_> = (0..200).map(|_| pool.alloc(LEN).unwrap()).collect();
        assert!(pool.shelves().len() < 10);
        pool.trim();
        assert!(pool.bytes() >= 200 * LEN);
        drop(buffers);
        pool.trim();
        assert!(pool.bytes() <= KEPT_BYTES);
    }

    #[test]
    fn most_descriptors_are_left_to_others() {
        const LIMIT: u64 = 64;
        // The limit holds for a whole process, so the test runs itself again in one of its own.
        if rustix::process::getrlimit(rustix::process::Resource::Nofile).current != Some(LIMIT) {
            let script = format!("ulimit -n {LIMIT} && exec \"$0\" most_descriptors_are_left_to_others");
            let run =
                std::process::Command::new("sh").args(["-c", &script]).arg(std::env::current_exe().unwrap()).output();
            let report = String::from_utf8(run.unwrap().stdout).unwrap();
            return assert!(report.contains("ok. 1 passed"), "{report}");
        }
        let pools = [Pool::default(), Pool::default()];
        let sizes = (12..22).flat_map(|power| [4, 5, 6, 7].map(|quarters| quarters << (power - 2)));
        let buffers: Vec<_> = sizes.flat_map(|len| pools.each_ref().map(|pool| pool.alloc(len).unwrap())).collect();
        assert_eq!(Region::count(), LIMIT / DESCRIPTOR_SHARE);
        drop(buffers);
        assert!(pools[0].lease(8 * LEN).is_some(), "unused regions make way for a new size");
    }

    #[test]
    fn a_view_that_leaves_its_region_is_refused() {
        let lease = Pool::default().lease(LEN).unwrap();
        let borrowed = Arc::new(Borrowed::open(lease.region().descriptor()).unwrap());
        for (block, offset, len) in
            [(0, 0, usize::MAX), (0, usize::MAX, 2), (0, 2 * LEN, 1), (region::MAX_BLOCKS, 0, 1)]
        {
            assert!(borrowed.view(Place { block, offset }, len).is_none());
        }
    }

    #[test]
    fn buffers_have_the_length_asked_for_or_are_refused() {
        let pool = Pool::default();
        for len in [0, 1, 4095, 4096, 4097, 1_000_001] {
            let buffer = pool.alloc(len).unwrap();
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % 64), (len, 0));
        }
        for len in [usize::MAX, usize::MAX / 2, usize::MAX / 4] {
            assert_eq!(pool.alloc(len).unwrap_err().kind(), ErrorKind::TooLarge);
        }
    }
}
