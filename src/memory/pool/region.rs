//! A region of the pool, as its owner and as a borrower see it: a header of flags, then the blocks.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;

use super::loans::{Borrowers, Flags, LoanId, Loans, MAX_LOANS};
use crate::memory::Segment;

/// A whole number of pages, whatever their size.
const HEADER_BYTES: usize = 64 << 10;

/// The regions that exist in this process.
static COUNT: AtomicU64 = AtomicU64::new(0);

#[repr(C)]
struct Header {
    /// No other region of the owner's process has it.
    id: AtomicU64,
    /// Not zero once the pool hands out no more of its blocks.
    retired: AtomicU64,
    lent: Flags,
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES);

fn header(segment: &Segment) -> &Header {
    // SAFETY: both constructors make sure of a segment that holds a header, which is all atomics.
    unsafe { segment.start().cast().as_ref() }
}

/// Where in its region lent bytes are.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// The number of the loan's flag.
    pub flag: usize,
    /// From the first block.
    pub offset: usize,
}

/// Blocks of one size. The mapping stays for as long as this does.
#[derive(Debug)]
pub struct Region {
    segment: Segment,
    memfd: OwnedFd,
    id: u64,
    block_bytes: usize,
    blocks: usize,
    loans: Mutex<Loans>,
}

impl Region {
    pub(super) fn create(block_bytes: usize, blocks: usize) -> io::Result<Region> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let len = block_bytes.checked_mul(blocks).and_then(|bytes| bytes.checked_add(HEADER_BYTES));
        let (segment, memfd) = Segment::create(len.ok_or(io::ErrorKind::OutOfMemory)?)?;
        let id = NEXT_ID.fetch_add(1, Relaxed);
        header(&segment).id.store(id, Relaxed);
        COUNT.fetch_add(1, Relaxed);
        Ok(Region { segment, memfd, id, block_bytes, blocks, loans: Mutex::default() })
    }

    /// How many exist in this process. Each holds a descriptor.
    pub(super) fn count() -> u64 {
        COUNT.load(Relaxed)
    }

    /// A number that no other region of this process has, or ever had.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// What another process passes to [`Borrowed::open`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.memfd.as_fd()
    }

    /// The first block.
    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: the segment is longer than its header.
        unsafe { self.segment.start().add(HEADER_BYTES) }
    }

    /// The size of all blocks together.
    pub fn bytes(&self) -> usize {
        self.block_bytes * self.blocks
    }

    /// In a forked child it can only be dropped.
    pub(super) fn is_inherited(&self) -> bool {
        self.segment.is_inherited()
    }

    pub(super) fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub(super) fn blocks(&self) -> usize {
        self.blocks
    }

    pub(super) fn retire(&self) {
        header(&self.segment).retired.store(1, Relaxed);
    }

    /// Whether the pool has let go of it, as should whoever else remembers it.
    pub fn is_retired(&self) -> bool {
        header(&self.segment).retired.load(Relaxed) != 0
    }

    /// Where `bytes` start, if they lie in this region.
    fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        bytes.as_ptr().addr().checked_sub(self.start().addr().get()).filter(|&offset| offset < self.bytes())
    }

    pub(super) fn loans(&self) -> MutexGuard<'_, Loans> {
        self.loans.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether `bytes` lie in one of its blocks that may be lent.
    pub(super) fn can_lend(&self, bytes: &[u8]) -> bool {
        self.offset_of(bytes).is_some_and(|offset| self.loans().is_sealed(offset / self.block_bytes))
    }

    /// Keeps the block of `bytes` from reuse until the view that is made of them is dropped.
    pub(super) fn lend(&self, bytes: &[u8], connection: Weak<()>) -> Option<(LoanId, Place)> {
        let offset = self.offset_of(bytes)?;
        let (id, flag) = self.loans().lend(&header(&self.segment).lent, offset / self.block_bytes, connection)?;
        Some((id, Place { flag, offset }))
    }

    /// The other end has made no view after all.
    pub fn recall(&self, loan: LoanId) {
        self.loans().recall(&header(&self.segment).lent, loan);
    }

    pub(super) fn borrowers(&self, block: usize) -> Borrowers {
        self.loans().borrowers(&header(&self.segment).lent, block)
    }

    pub(super) fn stranded_blocks(&self) -> usize {
        self.loans().stranded_blocks(&header(&self.segment).lent)
    }
}

/// One block of a region, whoever has it.
#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
pub struct PoolBlock {
    pub region: Arc<Region>,
    offset: usize,
}

#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
impl PoolBlock {
    /// The one in which `bytes` lie, if they are part of a buffer of `pool` that has been frozen or sent.
    pub fn around(pool: &super::Pool, bytes: &[u8]) -> Option<PoolBlock> {
        let region = pool.region_of(bytes)?;
        let offset = region.offset_of(bytes)?;
        Some(PoolBlock { offset: offset - offset % region.block_bytes, region })
    }

    pub fn as_raw(&self) -> NonNull<[u8]> {
        // SAFETY: the offset is that of a block.
        NonNull::slice_from_raw_parts(unsafe { self.region.start().add(self.offset) }, self.region.block_bytes)
    }
}

/// Frees the pages that no view needs, which a borrower's mapping would otherwise keep.
impl Drop for Region {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
        if self.is_inherited() {
            return;
        }
        let lent: Vec<bool> = (0..self.blocks).map(|block| self.borrowers(block) != Borrowers::None).collect();
        let (page, mut start) = (rustix::param::page_size(), HEADER_BYTES);
        for run in lent.chunk_by(bool::eq) {
            let end = start + run.len() * self.block_bytes;
            // Pages may be larger than blocks.
            let (first, last) = (start.next_multiple_of(page), end - end % page);
            if !run[0] && first < last {
                self.segment.release(first, last - first);
            }
            start = end;
        }
    }
}

/// Another process's region, with its blocks mapped read-only.
#[derive(Debug)]
pub struct Borrowed {
    segment: Segment,
    bytes: usize,
}

impl Borrowed {
    pub fn open(memfd: BorrowedFd<'_>) -> io::Result<Borrowed> {
        let len = usize::try_from(rustix::fs::fstat(memfd)?.st_size).map_err(io::Error::other)?;
        let bytes = len.checked_sub(HEADER_BYTES).ok_or(io::ErrorKind::InvalidData)?;
        let segment = Segment::open(memfd, &[len])?;
        segment.forbid_writes_from(HEADER_BYTES)?;
        Ok(Borrowed { segment, bytes })
    }

    /// The owner's [`Region::id`].
    pub fn id(&self) -> u64 {
        header(&self.segment).id.load(Relaxed)
    }

    /// Whether the owner will lend no more of it.
    pub fn is_retired(&self) -> bool {
        header(&self.segment).retired.load(Relaxed) != 0
    }

    /// The `len` bytes of a lent block, which goes back when they are dropped; `None` if there is no such place.
    pub fn view(self: &Arc<Self>, place: Place, len: usize) -> Option<Bytes> {
        let exists = place.flag < MAX_LOANS && place.offset.checked_add(len)? <= self.bytes;
        exists.then(|| Bytes::from_owner(View { region: self.clone(), place, len }))
    }
}

struct View {
    region: Arc<Borrowed>,
    place: Place,
    len: usize,
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `Borrowed::view` checked the range, the mapping lives as long as `region`, and its size is sealed.
        // The owner, which is trusted, leaves the block alone until its flag is cleared.
        unsafe {
            let start = self.region.segment.start().add(HEADER_BYTES + self.place.offset);
            std::slice::from_raw_parts(start.as_ptr(), self.len)
        }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        if self.region.segment.is_inherited() {
            return;
        }
        // Pairs with the acquire in `loans::end_returned`.
        header(&self.region.segment).lent[self.place.flag].store(0, Release);
    }
}
