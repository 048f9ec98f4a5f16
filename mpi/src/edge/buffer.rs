//! The program's buffers, and packing them.

use std::ptr::{self, NonNull};

use super::Address;
use crate::datatype::{Type, TypeHandle};
use crate::error::Result;

/// `len` zeros, or an error in place of an abort.
fn zeroed(len: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| error!(ERR_NO_MEM, "there is no memory for {len} bytes"))
}

/// Some elements of a datatype in the program's memory.
#[derive(Clone)]
pub struct Buffer {
    base: Address,
    count: u64,
    datatype: Type,
    /// In bytes, when packed.
    len: usize,
}

/// A buffer's bytes in one run.
pub struct Memory(Run);

enum Run {
    /// The program's own.
    Lent(Address, usize),
    Staged(Vec<u8>),
}

impl Buffer {
    #[inline(always)]
    pub fn new(base: Address, count: i64, datatype: Type) -> Result<Buffer> {
        ensure!(count >= 0, ERR_COUNT, "the count is {count}, but must not be negative");
        ensure!(datatype.is_committed(), ERR_TYPE, "the datatype is not committed; call MPI_Type_commit");
        let shape = &datatype.shape;
        let len = count.checked_mul(shape.size() as i64).filter(|_| count.checked_mul(shape.extent()).is_some());
        let len = len.ok_or_else(|| error!(ERR_COUNT, "{count} elements of this datatype exceed the address space"))?;
        if len > 0 {
            ensure!(!base.is_in_place(), ERR_BUFFER, "MPI_IN_PLACE is not allowed for this buffer");
            // A null pointer is also MPI_BOTTOM, from which a datatype's displacements are addresses.
            ensure!(base.0 != 0 || shape.true_bounds().start != 0, ERR_BUFFER, "the buffer is a null pointer");
        }
        Ok(Buffer { base, count: count as u64, datatype, len: len as usize })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn base(&self) -> Address {
        self.base
    }

    pub fn count(&self) -> i64 {
        self.count as i64
    }

    /// `len` bytes, `offset` bytes from `base`.
    pub fn of_bytes(base: Address, offset: i64, len: usize) -> Result<Buffer> {
        ensure!(base.0 != 0 || len == 0, ERR_BUFFER, "the buffer is a null pointer");
        Buffer::new(base.offset(offset), len as i64, TypeHandle::BYTE.get()?)
    }

    /// The memory itself, if its bytes lie in one run.
    #[inline(always)]
    pub fn contiguous(&self) -> Option<Memory> {
        if self.len == 0 {
            return Some(Vec::new().into());
        }
        Some(Memory(Run::Lent(self.base.offset(self.datatype.shape.single_run(self.count)?), self.len)))
    }

    /// What to send: the memory itself, or else a packed copy.
    #[inline(always)]
    pub fn outgoing(&self) -> Result<Memory> {
        self.contiguous().map_or_else(|| self.packed().map(Memory::from), Ok)
    }

    /// Where to receive. [`Buffer::take`] must follow.
    #[inline]
    pub fn room(&self) -> Result<Memory> {
        self.contiguous().map_or_else(|| zeroed(self.len).map(Memory::from), Ok)
    }

    /// The first `len` bytes of its `room` have been filled.
    #[inline]
    pub fn take(&self, room: &Memory, len: usize) {
        if let Run::Staged(bytes) = &room.0 {
            self.unpack(&bytes[..len]);
        }
    }

    pub fn packed(&self) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.len)?;
        self.pack(&mut bytes);
        Ok(bytes)
    }

    /// Fills `into`, which is as long as this buffer.
    pub fn pack(&self, into: &mut [u8]) {
        let start = into.as_mut_ptr();
        // SAFETY: the runs are the program's, and together no longer than `into`.
        self.for_each_run(into.len(), |run, at, len| unsafe { copy(run, start.add(at), len) });
    }

    /// Overwrites the start of this buffer with as much of `bytes` as fits.
    pub fn unpack(&self, bytes: &[u8]) {
        // SAFETY: the runs are the program's, and together no longer than `bytes`.
        self.for_each_run(bytes.len(), |run, at, len| unsafe { copy(bytes.as_ptr().add(at), run, len) });
    }

    /// Gives each run within the first `len` packed bytes, with its place among those and its length.
    #[inline]
    fn for_each_run(&self, len: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
        let mut at = 0;
        self.datatype.shape.for_each_run(0..len.min(self.len) as u64, |offset, len| {
            visit(self.base.offset(offset).pointer(), at, len as usize);
            at += len as usize;
            std::ops::ControlFlow::<()>::Continue(())
        });
    }
}

/// As [`ptr::copy`], with no call for the lengths of the commonest strided elements.
///
/// # Safety
/// As for that function.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: promised by the caller.
    unsafe {
        match len {
            4 => ptr::copy(from, to, 4),
            8 => ptr::copy(from, to, 8),
            _ => ptr::copy(from, to, len),
        }
    }
}

impl From<Vec<u8>> for Memory {
    fn from(bytes: Vec<u8>) -> Memory {
        Memory(Run::Staged(bytes))
    }
}

impl Memory {
    /// The bytes stay where they are when the value moves.
    #[inline(always)]
    pub(super) fn raw(&mut self) -> NonNull<[u8]> {
        match &mut self.0 {
            Run::Lent(start, len) => {
                NonNull::slice_from_raw_parts(NonNull::new(start.pointer()).expect("no buffer begins at null"), *len)
            }
            Run::Staged(bytes) => bytes.as_mut_slice().into(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Run::Lent(_, len) => *len,
            Run::Staged(bytes) => bytes.len(),
        }
    }

    pub fn bytes(&mut self) -> &[u8] {
        // SAFETY: they are this value's own, or the program has lent them.
        unsafe { self.raw().as_ref() }
    }

    /// Only for a buffer that the program has given to be written.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.raw().as_mut() }
    }
}

/// Elements laid out as their datatype says, in the library's own memory: what a program's operator works on.
pub struct Elements {
    buffer: Buffer,
    _memory: Vec<u128>,
}

impl Elements {
    /// `packed` holds whole elements, and at least one.
    pub fn unpack(packed: &[u8], datatype: &Type) -> Result<Elements> {
        let (shape, word) = (&datatype.shape, size_of::<u128>() as i64);
        let count = (packed.len() as u64 / shape.size()) as i64;
        // An operator may copy whole structures, with their padding.
        let (data, whole, last) = (shape.true_bounds(), shape.bounds(), (count - 1) * shape.extent());
        let start = (data.start.min(whole.start) + last.min(0)).div_euclid(word) * word;
        let mut memory = vec![0u128; ((data.end.max(whole.end) + last.max(0) - start) / word + 1) as usize];
        let buffer = Buffer::new(Address::of(memory.as_mut_ptr()).offset(-start), count, datatype.clone())?;
        buffer.unpack(packed);
        Ok(Elements { buffer, _memory: memory })
    }

    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }
}
