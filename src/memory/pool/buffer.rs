//! A buffer in the user's hands, or on its way out.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::{HeapShare, Pool, Region, Stock};
use crate::memory::block::Block;

/// The sole right to one block, until it is sealed.
#[derive(Debug)]
pub struct Lease {
    pool: Weak<Stock>,
    region: Arc<Region>,
    block: usize,
    /// At most the block's size.
    len: usize,
}

impl Lease {
    pub(super) fn new(pool: Weak<Stock>, region: Arc<Region>, block: usize, len: usize) -> Lease {
        assert!(block < region.blocks() && len <= region.block_bytes());
        Lease { pool, region, block, len }
    }

    #[cfg(test)]
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    fn offset(&self) -> usize {
        self.block * self.region.block_bytes()
    }

    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the block lies within the mapping, which starts zeroed, and only this lease may write to it.
        unsafe { std::slice::from_raw_parts(self.region.start().add(self.offset()).as_ptr(), self.len) }
    }

    /// Only for a [`Buffer`], which has never been sealed.
    pub(super) fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_slice`; the borrow is exclusive, and the pool hands out no block that a view is left of.
        unsafe { std::slice::from_raw_parts_mut(self.region.start().add(self.offset()).as_ptr(), self.len) }
    }

    /// Nothing will be written to the block any more, so it may be lent.
    pub(in crate::memory) fn seal(&self) {
        if !self.region.is_inherited() {
            self.region.loans().seal(self.block);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(stock) = self.pool.upgrade().filter(|_| !self.region.is_inherited()) {
            Pool(stock).take_back(&self.region, self.block);
        }
    }
}

/// Memory from [`Worker::alloc`](crate::Worker::alloc), to fill and then send. It derefs to its bytes, and is 64-byte
/// aligned.
///
/// It returns to the pool when it is dropped, when it has been sent, or when the receiver drops its view of it.
pub struct Buffer(pub(in crate::memory) Memory);

pub(in crate::memory) enum Memory {
    Shared(Box<Lease>),
    /// With its share of the pool's limit, if there is one.
    Private(Block, Option<HeapShare>),
}

impl Buffer {
    pub(super) fn shared(lease: Lease) -> Buffer {
        Buffer(Memory::Shared(Box::new(lease)))
    }

    pub(super) fn private(len: usize, share: Option<HeapShare>) -> Option<Buffer> {
        let mut block = Block::allocate_dense(len, 64)?;
        block.spare().fill(std::mem::MaybeUninit::new(0));
        // SAFETY: just written.
        unsafe { block.advance(len) };
        Some(Buffer(Memory::Private(block, share)))
    }

    /// The same memory, no longer writable. Its clones and slices reach any number of trusted ends as views, as long as
    /// they are sent through the worker that allocated it. It returns to the pool when all of these are dropped.
    pub fn freeze(self) -> Bytes {
        if let Memory::Shared(lease) = &self.0 {
            lease.seal();
        }
        Bytes::from_owner(self)
    }

    /// Shortens the buffer to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        match &mut self.0 {
            Memory::Shared(lease) => lease.len = lease.len.min(len),
            Memory::Private(block, _) => block.truncate(len),
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Memory::Shared(lease) => lease.as_slice(),
            Memory::Private(block, _) => block.as_slice(),
        }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Memory::Shared(lease) => lease.as_mut_slice(),
            Memory::Private(block, _) => block.as_mut_slice(),
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish()
    }
}
