//! A heap allocation whose element type has been forgotten.

use std::alloc::{self, Layout};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;

use bytemuck::Pod;
use rustix::mm::{self, Advice};

use super::record_bytes;

/// On x86-64, and on ARM with pages of 4 KiB.
const HUGE_PAGE_BYTES: usize = 2 << 20;
const PAGE_BYTES: u32 = 4 << 10;
/// From here on, a dense block starts on a page. An allocator puts a long vector a few bytes into a page, and some
/// processors copy at half the speed to a place that is just a few bytes further into one.
const WHOLE_PAGES_BYTES: usize = 64 << 10;

/// A `Vec<T>` seen as bytes, or bytes allocated with a chosen alignment.
pub struct Block {
    /// Aligned to `align`. Unless `capacity` is 0 it is from the global allocator: with exactly `capacity` and `align`,
    /// or else `padding` into `capacity + align` unaligned bytes.
    start: NonNull<u8>,
    /// The first `len` bytes are initialised; at most `capacity`.
    len: usize,
    capacity: usize,
    /// As a power of two.
    align: u8,
    padding: u8,
    /// The size of an element; divides `capacity`.
    unit: u32,
}

// SAFETY: a block owns its bytes alone, as a `Vec<u8>` does.
unsafe impl Send for Block {}
// SAFETY: shared references only read.
unsafe impl Sync for Block {}

impl Block {
    /// An empty block with room for `capacity` bytes, or `None` if there is no such memory.
    #[inline]
    pub fn allocate(capacity: usize, align: u32, unit: u32) -> Option<Block> {
        let capacity = capacity.checked_next_multiple_of(unit as usize)?;
        let layout = Layout::from_size_align(capacity, align as usize).ok()?;
        let start = match capacity {
            0 => std::ptr::without_provenance_mut(layout.align()),
            // SAFETY: the layout's size is not zero.
            _ => unsafe { alloc::alloc(layout) },
        };
        Some(Block { start: NonNull::new(start)?, len: 0, capacity, align: align.ilog2() as u8, padding: 0, unit })
    }

    /// As [`Block::allocate`], for bytes with an `align` of at most 128. Allocators take several times as long over
    /// such a request as over a plain one that is a little longer.
    #[inline]
    pub fn allocate_padded(capacity: usize, align: u32) -> Option<Block> {
        if capacity == 0 {
            return Block::allocate(0, align, 1);
        }
        let most = usize::from(u8::try_from(align).expect("a small alignment"));
        let plain = ManuallyDrop::new(Block::allocate(capacity.checked_add(most)?, 1, 1)?);
        let padding = most - plain.start.addr().get() % most;
        // SAFETY: the allocation is longer than that.
        let start = unsafe { plain.start.add(padding) };
        Some(Block { start, len: 0, capacity, align: align.ilog2() as u8, padding: padding as u8, unit: 1 })
    }

    /// As [`Block::allocate`], for bytes that will all be written. A large one asks for huge pages, which are quicker to
    /// fault in, and for the kernel to copy to and from.
    pub fn allocate_dense(capacity: usize, align: u32) -> Option<Block> {
        if capacity < HUGE_PAGE_BYTES {
            return Block::allocate(capacity, if capacity < WHOLE_PAGES_BYTES { align } else { PAGE_BYTES }, 1);
        }
        let block = Block::allocate(capacity, HUGE_PAGE_BYTES as u32, 1)?;
        let whole_pages = capacity - capacity % HUGE_PAGE_BYTES;
        // SAFETY: the range lies within the block, and the advice changes no contents. A refusal only costs speed.
        let _ = unsafe { mm::madvise(block.start.as_ptr().cast(), whole_pages, Advice::LinuxHugepage) };
        Some(block)
    }

    /// An empty block for the same element type.
    pub fn allocate_alike(&self, capacity: usize) -> Option<Block> {
        Block::allocate(capacity, 1 << self.align, self.unit)
    }

    #[inline]
    pub fn from_vec<T: Pod>(vec: Vec<T>) -> Block {
        let mut vec = ManuallyDrop::new(vec);
        Block {
            start: NonNull::new(vec.as_mut_ptr().cast()).expect("a vector's pointer is never null"),
            len: vec.len() * size_of::<T>(),
            capacity: vec.capacity() * size_of::<T>(),
            align: align_of::<T>().ilog2() as u8,
            padding: 0,
            unit: record_bytes::<T>() as u32,
        }
    }

    /// Whether the block was allocated as a `Vec<T>` would be.
    #[inline(always)]
    pub fn holds<T: Pod>(&self) -> bool {
        (self.align, self.padding) == (align_of::<T>().ilog2() as u8, 0) && self.unit() == size_of::<T>()
    }

    /// Takes the whole elements of a block that [holds](Block::holds) them, and leaves it without room.
    #[inline(always)]
    pub fn take_vec<T: Pod>(&mut self) -> Vec<T> {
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
        self.unit as usize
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
            let align = 1 << self.align;
            let (size, align) = if self.padding == 0 { (self.capacity, align) } else { (self.capacity + align, 1) };
            // SAFETY: this is the address and the layout that the block was allocated with.
            unsafe {
                let layout = Layout::from_size_align_unchecked(size, align);
                alloc::dealloc(self.start.as_ptr().sub(self.padding.into()), layout);
            }
        }
    }
}

#[test]
fn large_block_asks_for_huge_pages() {
    if !std::fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap() {
        return eprintln!("skipped: this kernel has no huge pages");
    }
    let block = Block::allocate_dense(5 << 20, 64).unwrap();
    let (maps, start) = (std::fs::read_to_string("/proc/self/smaps").unwrap(), block.start.addr().get());
    let holds_start = |line: &&str| {
        let edges = line.split([' ', '-']).take(2).map_while(|edge| usize::from_str_radix(edge, 16).ok());
        matches!(edges.collect::<Vec<_>>()[..], [first, end] if (first..end).contains(&start))
    };
    let flags = maps.lines().skip_while(|line| !holds_start(line)).find(|line| line.starts_with("VmFlags")).unwrap();
    assert!(start.is_multiple_of(HUGE_PAGE_BYTES) && flags.contains(" hg"), "{flags}");
}
