//! A heap allocation whose element type has been forgotten.

use std::alloc::{self, Layout};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;

use super::Element;

/// A `Vec<T>` seen as bytes, or bytes allocated with a chosen alignment.
pub struct Block {
    /// Aligned to `align`; from the global allocator with exactly `capacity` and `align`, unless `capacity` is 0.
    start: NonNull<u8>,
    /// The first `len` bytes are initialised; at most `capacity`.
    len: usize,
    capacity: usize,
    align: u8,
    /// The size of an element; divides `capacity`.
    unit: u8,
}

// SAFETY: a block owns its bytes alone, as a `Vec<u8>` does.
unsafe impl Send for Block {}
// SAFETY: shared references only read.
unsafe impl Sync for Block {}

impl Block {
    /// An empty block with room for `capacity` bytes, or `None` if there is no such memory.
    #[inline]
    pub fn allocate(capacity: usize, align: u8, unit: u8) -> Option<Block> {
        let capacity = capacity.checked_next_multiple_of(unit.into())?;
        let layout = Layout::from_size_align(capacity, align.into()).ok()?;
        let start = match capacity {
            0 => std::ptr::without_provenance_mut(layout.align()),
            // SAFETY: the layout's size is not zero.
            _ => unsafe { alloc::alloc(layout) },
        };
        Some(Block { start: NonNull::new(start)?, len: 0, capacity, align, unit })
    }

    /// An empty block for the same element type.
    pub fn allocate_alike(&self, capacity: usize) -> Option<Block> {
        Block::allocate(capacity, self.align, self.unit)
    }

    #[inline]
    pub fn from_vec<T: Element>(vec: Vec<T>) -> Block {
        let mut vec = ManuallyDrop::new(vec);
        Block {
            start: NonNull::new(vec.as_mut_ptr().cast()).expect("a vector's pointer is never null"),
            len: vec.len() * size_of::<T>(),
            capacity: vec.capacity() * size_of::<T>(),
            align: align_of::<T>() as u8,
            unit: size_of::<T>() as u8,
        }
    }

    /// Whether the block was allocated as a `Vec<T>` would be.
    #[inline(always)]
    pub fn holds<T: Element>(&self) -> bool {
        usize::from(self.align) == align_of::<T>() && usize::from(self.unit) == size_of::<T>()
    }

    /// Takes the whole elements of a block that [holds](Block::holds) them, and leaves it without room.
    #[inline(always)]
    pub fn take_vec<T: Element>(&mut self) -> Vec<T> {
        assert!(self.holds::<T>());
        let start = std::mem::replace(&mut self.start, NonNull::<T>::dangling().cast());
        let (len, capacity) = (std::mem::take(&mut self.len), std::mem::take(&mut self.capacity));
        // SAFETY: size and alignment are those of that many elements, and any initialised bytes are a valid `T`.
        unsafe { Vec::from_raw_parts(start.as_ptr().cast(), len / size_of::<T>(), capacity / size_of::<T>()) }
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    pub fn unit(&self) -> usize {
        self.unit.into()
    }

    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the first `len` bytes are initialised and ours.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    #[inline]
    pub fn as_raw(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }

    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_slice`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }

    #[inline]
    pub fn spare(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the range lies within the allocation, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().add(self.len).cast(), self.capacity - self.len) }
    }

    /// Whether it has bytes, and room for no more.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len == self.capacity && self.len > 0
    }

    /// Makes `bytes` the contents, if they fit.
    #[inline(always)]
    pub fn overwrite(&mut self, bytes: &[u8]) -> bool {
        if bytes.len() > self.capacity {
            return false;
        }
        // SAFETY: that many bytes lie within the allocation, and the borrow is exclusive.
        super::copy(unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().cast(), bytes.len()) }, bytes);
        self.len = bytes.len();
        true
    }

    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// # Safety
    /// The first `count` bytes of [`Block::spare`] have been written.
    #[inline]
    pub unsafe fn advance(&mut self, count: usize) {
        self.len += count;
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if self.capacity > 0 {
            // SAFETY: this is the layout that the block was allocated with.
            unsafe {
                let layout = Layout::from_size_align_unchecked(self.capacity, self.align.into());
                alloc::dealloc(self.start.as_ptr(), layout);
            }
        }
    }
}
