//! A region of the pool, as its owner and as a borrower see it: a header of flags, then the blocks.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytes::Bytes;

use crate::memory::Segment;

pub const MAX_BLOCKS: usize = 4096;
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
    /// Set by the owner when it lends a block, and cleared by the borrower.
    lent: [AtomicU32; MAX_BLOCKS],
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES);

fn header(segment: &Segment) -> &Header {
    // SAFETY: both constructors make sure of a segment that holds a header, which is all atomics.
    unsafe { segment.start().cast().as_ref() }
}

/// Where in its region a lent block is.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub block: usize,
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
}

impl Region {
    pub(super) fn create(block_bytes: usize, blocks: usize) -> io::Result<Region> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let len = block_bytes.checked_mul(blocks).and_then(|bytes| bytes.checked_add(HEADER_BYTES));
        let (segment, memfd) = Segment::create(len.ok_or(io::ErrorKind::OutOfMemory)?)?;
        let id = NEXT_ID.fetch_add(1, Relaxed);
        header(&segment).id.store(id, Relaxed);
        COUNT.fetch_add(1, Relaxed);
        Ok(Region { segment, memfd, id, block_bytes, blocks })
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

    /// The frame that names the block publishes this.
    pub(super) fn set_lent(&self, block: usize, lent: bool) {
        header(&self.segment).lent[block].store(lent.into(), Relaxed);
    }

    pub(super) fn is_lent(&self, block: usize) -> bool {
        // Pairs with the release in `View::drop`: the borrower's reads are over before we write.
        header(&self.segment).lent[block].load(Acquire) != 0
    }
}

/// Frees the pages that no view needs, which a borrower's mapping would otherwise keep.
impl Drop for Region {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
        if self.is_inherited() {
            return;
        }
        let lent: Vec<bool> = (0..self.blocks).map(|block| self.is_lent(block)).collect();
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
        let segment = Segment::open(memfd, len)?;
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
        let exists = place.block < MAX_BLOCKS && place.offset.checked_add(len)? <= self.bytes;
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
        // Pairs with the acquire in `Region::is_lent`.
        header(&self.region.segment).lent[self.place.block].store(0, Release);
    }
}
