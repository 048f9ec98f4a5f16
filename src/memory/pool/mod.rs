//! The buffers of `Worker::alloc`: equal blocks in regions of shared memory, which other processes can be shown.
//!
//! Invariants:
//! - A block is in one place: with a [`Lease`], on its shelf's free or lent list, or not yet used.
//! - A block that was lent is not written, reused or freed until all its borrowers have cleared their flags. If one's
//!   connection ends first, the pool lets go of the whole region, and the kernel frees it with the last mapping.
//! - Nothing here takes a worker's lock, so buffers and views may be dropped anywhere.

mod buffer;
mod loans;
mod region;
mod warming;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(super) use buffer::Memory;
pub use buffer::{Buffer, Lease};
pub use loans::LoanId;
use loans::{Borrowers, MAX_LOANS};
#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
pub use region::PoolBlock;
pub use region::{Borrowed, Place, Region};
use warming::Warming;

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
/// Under a limit, a region of several blocks takes at most one in this many of its bytes, which leaves room for other sizes.
const LIMIT_SHARE: usize = 8;
/// The same for the first region of each size, of which there may be dozens that hold one buffer each.
const FIRST_LIMIT_SHARE: usize = 256;
/// A busy region retires once lost connections have one in this many of its used blocks. Any sooner, and one long-lived
/// buffer could keep far more memory idle than they do.
const STRANDED_SHARE: usize = 4;

/// Lends the pool's blocks to the other end of one connection, and lives for as long as that does.
#[derive(Debug)]
pub struct Lender {
    pool: Pool,
    connection: Arc<()>,
}

impl Lender {
    pub fn new(pool: &Pool) -> Lender {
        Lender { pool: pool.clone(), connection: Arc::default() }
    }

    /// The region of `bytes`, if they are part of a buffer of this pool that has been frozen or sent.
    pub fn region_of(&self, bytes: &[u8]) -> Option<Arc<Region>> {
        self.pool.region_of(bytes)
    }

    /// Keeps the block of `bytes` from reuse until the view that the other end makes of them is dropped.
    pub fn lend(&self, region: &Region, bytes: &[u8]) -> Option<(LoanId, Place)> {
        region.lend(bytes, Arc::downgrade(&self.connection)).inspect(|_| self.pool.plan_warming(region, bytes.len()))
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        drop(std::mem::take(&mut self.connection));
        self.pool.0.has_lost_connection.store(true, SeqCst);
    }
}

/// What a buffer on the heap takes of its pool's limit.
pub struct HeapShare(Pool, usize);

impl Drop for HeapShare {
    fn drop(&mut self) {
        self.0.0.heap_bytes.fetch_sub(self.1, Relaxed);
    }
}

/// A region, and where its blocks are.
#[derive(Debug)]
struct Shelf {
    region: Arc<Region>,
    /// Blocks from here on have never been handed out.
    used: usize,
    /// The warmest is last.
    free: Vec<usize>,
    lent: VecDeque<usize>,
    /// Lost connections have many of its blocks. It hands out no more while the pool can grow, and goes as soon as it is unused.
    is_retiring: bool,
    warming: Warming,
}

impl Shelf {
    fn serves(&self, block_bytes: usize) -> bool {
        self.region.block_bytes() == block_bytes && !self.is_retiring
    }

    /// A block that was used before, looking at no more than `patience` lent ones.
    fn reuse(&mut self, patience: usize) -> Option<usize> {
        self.warming = Warming::default();
        self.free
            .pop()
            .or_else(|| {
                let back =
                    self.lent.iter().take(patience).position(|&block| self.region.borrowers(block) == Borrowers::None);
                self.lent.rotate_left(back.unwrap_or(patience.min(self.lent.len())));
                back.and_then(|_| self.lent.pop_front())
            })
            .inspect(|&block| self.region.loans().unseal(block))
    }

    fn untouched(&mut self) -> Option<usize> {
        (self.used < self.region.blocks()).then(|| {
            self.used += 1;
            self.used - 1
        })
    }

    /// Whether no block is with the user or with a connection that still exists.
    fn is_unused(&mut self) -> bool {
        let mut stranded = 0;
        for block in std::mem::take(&mut self.lent) {
            let borrowers = self.region.borrowers(block);
            stranded += usize::from(borrowers == Borrowers::Lost);
            if borrowers == Borrowers::None { self.free.push(block) } else { self.lent.push_back(block) }
        }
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
    /// A [`Lender`] has gone since the shelves were last checked for its loans.
    has_lost_connection: AtomicBool,
    /// Some shelf may have a block to warm.
    wants_warming: AtomicBool,
    /// For the regions and `heap_bytes` together.
    limit: Option<usize>,
    /// The buffers on the heap, counted only under a limit.
    heap_bytes: AtomicUsize,
}

impl Pool {
    pub fn new(limit: Option<usize>) -> Pool {
        Pool(Arc::new(Stock { limit, ..Stock::default() }))
    }

    fn shelves(&self) -> MutexGuard<'_, Vec<Shelf>> {
        self.0.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn region_of(&self, bytes: &[u8]) -> Option<Arc<Region>> {
        self.shelves().iter().map(|shelf| &shelf.region).find(|region| region.can_lend(bytes)).cloned()
    }

    /// A buffer in shared memory, or on the heap where that is refused.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        if let Some(lease) = (len >= SMALLEST_BYTES).then(|| self.lease(len)).flatten() {
            return Ok(Buffer::shared(lease));
        }
        let share = self.0.limit.map(|limit| self.take_heap_share(len, limit)).transpose()?;
        Buffer::private(len, share).ok_or_else(|| {
            let text = format!("no memory for a buffer of {len} bytes; free some, or raise ulimit -v");
            Error::new(ErrorKind::TooLarge, text)
        })
    }

    fn take_heap_share(&self, len: usize, limit: usize) -> Result<HeapShare> {
        let mut shelves = self.shelves();
        if self.room(&shelves) < len {
            trim(&mut shelves, 0);
        }
        let room = self.room(&shelves);
        if room < len {
            let text = format!(
                "no room for a buffer of {len} bytes: the pool holds {} of the {limit} that TAGWIRE_POOL_LIMIT allows; \
                 drop some buffers or their views, or raise it",
                limit - room
            );
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        self.0.heap_bytes.fetch_add(len, Relaxed);
        Ok(HeapShare(self.clone(), len))
    }

    /// What the limit leaves.
    fn room(&self, shelves: &[Shelf]) -> usize {
        self.0
            .limit
            .map_or(usize::MAX, |limit| limit.saturating_sub(total_bytes(shelves) + self.0.heap_bytes.load(Relaxed)))
    }

    /// Lets go of the regions that lost connections have much of, as far as those are unused otherwise.
    fn retire_stranded(&self, shelves: &mut Vec<Shelf>) {
        let has_news = self.0.has_lost_connection.load(Relaxed) && self.0.has_lost_connection.swap(false, SeqCst);
        shelves.retain_mut(|shelf| {
            shelf.is_retiring =
                (has_news || shelf.is_retiring) && STRANDED_SHARE * shelf.region.stranded_blocks() >= shelf.used;
            !(shelf.is_retiring && shelf.is_unused())
        });
    }

    fn lease(&self, len: usize) -> Option<Lease> {
        // Four sizes to each doubling, so that blocks fit again and little is registered in vain.
        let block_bytes = len.checked_next_multiple_of((1 << (len.ilog2() - 2)).max(SMALLEST_BYTES))?;
        let mut shelves = self.shelves();
        self.retire_stranded(&mut shelves);
        let mut find = |take: fn(&mut Shelf) -> Option<usize>| {
            let mut fitting = shelves.iter_mut().filter(|shelf| shelf.serves(block_bytes));
            fitting.find_map(|shelf| Some((take(shelf)?, shelf.region.clone())))
        };
        let found = find(|shelf| shelf.reuse(QUICK_SEARCH_BLOCKS))
            .or_else(|| find(Shelf::untouched))
            .or_else(|| find(|shelf| shelf.reuse(usize::MAX)));
        let found = found.or_else(|| {
            let region = self.grow(&mut shelves, block_bytes)?;
            self.0.has_outgrown.fetch_or(total_bytes(&shelves) > KEPT_BYTES, Relaxed);
            Some((0, region))
        });
        let (block, region) = found.or_else(|| {
            let mut retiring = shelves.iter_mut().filter(|shelf| shelf.region.block_bytes() == block_bytes);
            retiring
                .find_map(|shelf| Some((shelf.reuse(usize::MAX).or_else(|| shelf.untouched())?, shelf.region.clone())))
        })?;
        Some(Lease::new(Arc::downgrade(&self.0), region, block, len))
    }

    /// Adds a region, whose first block is the caller's.
    fn grow(&self, shelves: &mut Vec<Shelf>, block_bytes: usize) -> Option<Arc<Region>> {
        // A program that is never idle, and whose sizes drift, must not keep every size for ever.
        trim(shelves, block_bytes.saturating_mul(4).max(REGION_BYTES.1));
        if is_out_of_descriptors() || self.room(shelves) < block_bytes {
            trim(shelves, 0);
        }
        if is_out_of_descriptors() {
            tracing::debug!(
                block_bytes,
                "the pool has its share of descriptors (ulimit -n), so a buffer will be copied"
            );
            return None;
        }
        let alike = shelves.iter().filter(|shelf| shelf.serves(block_bytes)).map(|shelf| shelf.region.bytes());
        let limit = self.0.limit.unwrap_or(usize::MAX);
        let (least, most) = (REGION_BYTES.0.min(limit / FIRST_LIMIT_SHARE), REGION_BYTES.1.min(limit / LIMIT_SHARE));
        let bytes = alike.sum::<usize>().clamp(least, most);
        let blocks = (bytes / block_bytes).clamp(1, MAX_LOANS).min(self.room(shelves) / block_bytes);
        let region = (blocks > 0).then(|| Region::create(block_bytes, blocks))?.inspect_err(
            |cause| tracing::debug!(%cause, block_bytes, "no shared memory for a buffer, so it will be copied"),
        );
        let region = Arc::new(region.ok()?);
        shelves.push(Shelf {
            region: region.clone(),
            used: 1,
            free: Vec::new(),
            lent: VecDeque::new(),
            is_retiring: false,
            warming: Warming::default(),
        });
        Some(region)
    }

    /// A lease has ended.
    fn take_back(&self, region: &Arc<Region>, block: usize) {
        let mut shelves = self.shelves();
        let Some(shelf) = shelves.iter_mut().find(|shelf| Arc::ptr_eq(&shelf.region, region)) else { return };
        if region.borrowers(block) == Borrowers::None { shelf.free.push(block) } else { shelf.lent.push_back(block) }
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
mod tests;
