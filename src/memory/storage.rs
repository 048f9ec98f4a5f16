//! The buffer that a message lands in.

use std::fmt;
use std::mem::MaybeUninit;

use bytemuck::Pod;
use bytes::{Buf, Bytes, BytesMut};

use super::block::Block;
use super::{LoanMut, cache};

/// What the library promises of a payload that it allocates.
#[inline]
fn alignment(len: usize) -> u32 {
    if len < 1024 { 8 } else { 64 }
}

/// A short byte vector, if it happens to be aligned, as it is with most allocators. It becomes `Bytes` without a second
/// allocation.
#[inline(always)]
fn plain_block(len: usize) -> Option<Block> {
    let block = if alignment(len) == 8 { Block::allocate(len, 1, 1)? } else { return None };
    if block.as_slice().as_ptr().addr().is_multiple_of(8) { Some(block) } else { None }
}

/// A buffer that is filled from its start: a user's, or one of the library's.
pub struct Storage(Kind);

enum Kind {
    Block(Block),
    Cached(Cached),
    Bytes(BytesMut),
    /// Complete from the start, and read-only.
    View(Bytes),
    /// With the length of the filled part. Only a link gets such storage, and only to fill it.
    Lent(LoanMut, usize),
}

/// A block that goes back to the cache when it is dropped.
struct Cached(Block);

impl Drop for Cached {
    fn drop(&mut self) {
        cache::put(std::mem::replace(&mut self.0, Block::from_vec(Vec::<u8>::new())));
    }
}

impl Storage {
    /// An empty, aligned buffer with room for `len` bytes, or `None` if there is no such memory.
    #[inline(always)]
    pub(crate) fn allocate(len: usize) -> Option<Storage> {
        match plain_block(len) {
            Some(block) => Some(Storage(Kind::Block(block))),
            None => Storage::allocate_aligned(len),
        }
    }

    #[inline(never)]
    fn allocate_aligned(len: usize) -> Option<Storage> {
        if len >= cache::SMALLEST_BYTES {
            return Some(Storage(Kind::Cached(Cached(cache::take(len, alignment(len))?))));
        }
        Some(Storage(Kind::Block(Block::allocate_padded(len, alignment(len))?)))
    }

    /// An aligned copy of `bytes`, or `None` if there is no memory for one.
    #[inline(always)]
    pub(crate) fn copy_of(bytes: &[u8]) -> Option<Storage> {
        if let Some(mut block) = plain_block(bytes.len()) {
            block.overwrite(bytes);
            return Some(Storage(Kind::Block(block)));
        }
        let mut storage = Storage::allocate_aligned(bytes.len())?;
        storage.refill(bytes).then_some(storage)
    }

    /// `len` aligned bytes, or `None` if there is no such memory.
    ///
    /// # Safety
    /// `fill` writes all the bytes that it is given.
    #[inline(always)]
    pub(crate) unsafe fn bytes_filled_by(len: usize, fill: impl FnOnce(&mut [MaybeUninit<u8>])) -> Option<Bytes> {
        // Two branches to the end, so that a short block stays in registers.
        if len > 0
            && let Some(mut block) = plain_block(len)
        {
            fill(block.spare());
            // SAFETY: promised by the caller.
            unsafe { block.advance(len) };
            return Some(block.take_vec::<u8>().into_boxed_slice().into());
        }
        let mut storage = Storage::allocate_aligned(len)?;
        fill(&mut storage.spare()[..len]);
        // SAFETY: promised by the caller.
        unsafe { storage.advance(len) };
        Some(storage.align_as_bytes())
    }

    /// Bytes that are already in place.
    pub(crate) fn view(bytes: Bytes) -> Storage {
        Storage(Kind::View(bytes))
    }

    /// An empty buffer in memory whose lender [waits for its return](LoanMut::is_awaited).
    pub(crate) fn over(loan: LoanMut) -> Storage {
        Storage(Kind::Lent(loan, 0))
    }

    /// Whether it is a long buffer of the library's, for which any other would do.
    #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
    pub(crate) fn is_replaceable(&self) -> bool {
        matches!(self.0, Kind::Cached(_))
    }

    /// Undoes [`Storage::over`].
    pub(crate) fn into_loan(self) -> Result<LoanMut, Storage> {
        if let Kind::Lent(loan, _) = self.0 { Ok(loan) } else { Err(self) }
    }

    pub(super) fn from_block(block: Block) -> Storage {
        Storage(Kind::Block(block))
    }

    #[inline]
    pub(crate) fn from_vec<T: Pod>(vec: Vec<T>) -> Storage {
        Storage(Kind::Block(Block::from_vec(vec)))
    }

    /// The whole elements. This copies only if the storage did not begin as such a vector.
    #[inline]
    pub(crate) fn into_vec<T: Pod>(mut self) -> Vec<T> {
        Vec::take_from(&mut self)
    }

    /// The contents, without a copy.
    pub(crate) fn into_bytes(self) -> Bytes {
        match self.0 {
            Kind::View(bytes) => bytes,
            Kind::Bytes(bytes) => bytes.freeze(),
            Kind::Block(mut block) if block.holds::<u8>() => block.take_vec::<u8>().into(),
            other => Bytes::from_owner(Storage(other)),
        }
    }

    /// The contents with the promised alignment. This copies only what lies in a buffer that a user gave.
    #[inline(always)]
    pub(crate) fn into_aligned_bytes(self) -> Bytes {
        let is_aligned = |bytes: &[u8]| bytes.as_ptr().addr().is_multiple_of(alignment(bytes.len()) as usize);
        match self.0 {
            Kind::Block(mut block) if block.holds::<u8>() && block.is_full() && is_aligned(block.as_slice()) => {
                block.take_vec::<u8>().into_boxed_slice().into()
            }
            other => Storage(other).align_as_bytes(),
        }
    }

    #[inline(never)]
    fn align_as_bytes(self) -> Bytes {
        static EMPTY: [u64; 0] = [];
        let bytes = self.as_slice();
        if bytes.is_empty() {
            return Bytes::from_static(bytemuck::cast_slice(&EMPTY));
        }
        if !bytes.as_ptr().addr().is_multiple_of(alignment(bytes.len()) as usize)
            && let Some(aligned) = Storage::copy_of(bytes)
        {
            return aligned.into_bytes();
        }
        self.into_bytes()
    }

    /// The size of the elements that the owner expects.
    #[inline]
    pub(crate) fn unit(&self) -> usize {
        match &self.0 {
            Kind::Block(block) => block.unit(),
            _ => 1,
        }
    }

    /// Empties the buffer, and says whether it holds `len` bytes without growing.
    #[inline]
    pub(crate) fn clear_for(&mut self, len: usize) -> bool {
        match &mut self.0 {
            Kind::Block(block) | Kind::Cached(Cached(block)) => {
                block.clear();
                block.capacity() >= len
            }
            Kind::Bytes(bytes) => {
                bytes.clear();
                bytes.try_reclaim(len)
            }
            Kind::View(_) | Kind::Lent(..) => false,
        }
    }

    /// Empties the buffer and makes room for `len` bytes; `false` if there is no such memory.
    #[inline]
    pub(crate) fn prepare(&mut self, len: usize) -> bool {
        self.clear_for(len) || self.allocate_alike(len).map(|grown| *self = grown).is_some()
    }

    /// A buffer for the same owner, with no room.
    pub(crate) fn empty_alike(&self) -> Storage {
        match &self.0 {
            Kind::Block(block) => Storage(Kind::Block(block.allocate_alike(0).expect("no bytes need no memory"))),
            _ => Storage(Kind::Bytes(BytesMut::new())),
        }
    }

    #[cold]
    fn allocate_alike(&self, len: usize) -> Option<Storage> {
        match &self.0 {
            Kind::Block(block) => Some(Storage(Kind::Block(block.allocate_alike(len)?))),
            Kind::Cached(_) | Kind::View(_) | Kind::Lent(..) => Storage::allocate(len),
            Kind::Bytes(_) => {
                let align = alignment(len) as usize;
                let mut vec = Vec::<u8>::new();
                vec.try_reserve_exact(len.checked_add(align)?).ok()?;
                vec.resize(align - vec.as_ptr().addr() % align, 0);
                let mut bytes = BytesMut::from(Bytes::from(vec));
                bytes.advance(bytes.len());
                Some(Storage(Kind::Bytes(bytes)))
            }
        }
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[u8] {
        match &self.0 {
            Kind::Block(block) | Kind::Cached(Cached(block)) => block.as_slice(),
            Kind::Bytes(bytes) => bytes,
            Kind::View(bytes) => bytes,
            Kind::Lent(loan, len) => loan.start(*len),
        }
    }

    /// The filled part; a view has none that may be written.
    #[inline]
    pub(crate) fn as_mut_slice(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Kind::Block(block) | Kind::Cached(Cached(block)) => block.as_mut_slice(),
            Kind::Bytes(bytes) => bytes,
            Kind::View(_) => &mut [],
            Kind::Lent(loan, len) => &mut loan[..*len],
        }
    }

    /// The room behind the filled part. It stays where it is when the storage moves.
    #[inline(always)]
    pub(crate) fn spare(&mut self) -> &mut [MaybeUninit<u8>] {
        match &mut self.0 {
            Kind::Block(block) | Kind::Cached(Cached(block)) => block.spare(),
            Kind::Bytes(bytes) => bytes.spare_capacity_mut(),
            // SAFETY: the layouts are the same, and links write only initialised bytes.
            Kind::Lent(loan, len) => unsafe { &mut *(&raw mut loan[*len..] as *mut [MaybeUninit<u8>]) },
            Kind::View(_) => &mut [],
        }
    }

    /// # Safety
    /// The first `count` bytes of [`Storage::spare`] have been written.
    #[inline(always)]
    pub(crate) unsafe fn advance(&mut self, count: usize) {
        match &mut self.0 {
            // SAFETY: passed on from the caller.
            Kind::Block(block) | Kind::Cached(Cached(block)) => unsafe { block.advance(count) },
            // SAFETY: passed on from the caller.
            Kind::Bytes(bytes) => unsafe { bytes.set_len(bytes.len() + count) },
            Kind::View(_) => {}
            Kind::Lent(_, len) => *len += count,
        }
    }

    /// Makes `bytes` the contents, growing if need be; `false` if there is no such memory.
    #[inline(always)]
    pub(crate) fn replace(&mut self, bytes: &[u8]) -> bool {
        let fitted = if let Kind::Block(block) = &mut self.0 { block.overwrite(bytes) } else { false };
        fitted || self.refill(bytes)
    }

    #[inline(never)]
    fn refill(&mut self, bytes: &[u8]) -> bool {
        self.prepare(bytes.len()).then(|| self.extend(bytes)).is_some()
    }

    /// The filled part of a vector, without a reference that would end earlier loans of it.
    #[inline]
    pub(crate) fn as_raw(&self) -> Option<std::ptr::NonNull<[u8]>> {
        if let Kind::Block(block) = &self.0 { Some(block.as_raw()) } else { None }
    }

    /// A copy of the whole elements. The buffer's own memory is freed.
    #[cold]
    fn drain<T: Pod>(&mut self) -> Vec<T> {
        let storage = std::mem::replace(self, Storage::from_vec(Vec::<T>::new()));
        storage.as_slice().chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
    }

    /// Appends `bytes`, for which room has been made.
    #[inline]
    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        super::copy(&mut self.spare()[..bytes.len()], bytes);
        // SAFETY: just written.
        unsafe { self.advance(bytes.len()) }
    }

    /// As [`Storage::extend`], without first reading the memory into the cache.
    pub(crate) fn extend_past_cache(&mut self, bytes: &[u8]) {
        let to = self.spare()[..bytes.len()].as_mut_ptr();
        // SAFETY: the spare room is that long and ours alone, and is written before it counts as filled.
        unsafe {
            super::stream(bytes, to.cast());
            self.advance(bytes.len());
        }
    }
}

impl AsRef<[u8]> for Storage {
    fn as_ref(&self) -> &[u8] {
        self.as_slice()
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage").field("len", &self.as_slice().len()).finish()
    }
}

/// A buffer that `recv_into` can fill: [`BytesMut`], or a `Vec` of numbers or other [`Pod`] records.
///
/// Its contents are replaced, and it grows if it must. The trait is sealed.
pub trait RecvBuffer: Send + Unpin + 'static + Sealed {}

/// Keeps [`RecvBuffer`] closed, and erases its type.
pub trait Sealed: Sized {
    #[doc(hidden)]
    fn into_storage(self) -> Storage;
    /// Leaves no memory in `storage`.
    #[doc(hidden)]
    fn take_from(storage: &mut Storage) -> Self;
}

impl RecvBuffer for BytesMut {}

impl Sealed for BytesMut {
    #[inline]
    fn into_storage(self) -> Storage {
        Storage(Kind::Bytes(self))
    }

    #[inline]
    fn take_from(storage: &mut Storage) -> BytesMut {
        match &mut storage.0 {
            Kind::Bytes(bytes) => std::mem::take(bytes),
            _ => storage.drain::<u8>()[..].into(),
        }
    }
}

impl<T: Pod + Send + Unpin> RecvBuffer for Vec<T> {}

impl<T: Pod> Sealed for Vec<T> {
    #[inline]
    fn into_storage(self) -> Storage {
        Storage::from_vec(self)
    }

    #[inline(always)]
    fn take_from(storage: &mut Storage) -> Vec<T> {
        match &mut storage.0 {
            Kind::Block(block) if block.holds::<T>() => block.take_vec(),
            _ => storage.drain(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn library_buffers_are_aligned_at_every_size() {
        for len in [0, 1, 7, 1023, 1024, 65_535, 65_536, 1_000_001] {
            let pattern: Vec<u8> = (0..len).map(|at| at as u8).collect();
            let mut grown = BytesMut::new().into_storage();
            assert!(grown.prepare(len));
            let mut askew = BytesMut::zeroed(len + 1).split_off(1).into_storage();
            assert!(askew.clear_for(len));
            for mut storage in [Storage::allocate(len).unwrap(), grown, askew] {
                storage.extend(&pattern);
                let bytes = storage.into_aligned_bytes();
                assert_eq!(bytes, pattern);
                assert_eq!(bytes.as_ptr().addr() % if len < 1024 { 8 } else { 64 }, 0, "{len} bytes");
            }
        }
    }

    #[test]
    fn a_vector_comes_back_as_the_same_allocation() {
        let vec = Vec::<u32>::with_capacity(4);
        let start = vec.as_ptr();
        let mut storage = Storage::from_vec(vec);
        assert!(storage.prepare(8));
        storage.extend(bytemuck::cast_slice(&[5u32, 6]));
        let vec = storage.into_vec::<u32>();
        assert_eq!((vec.as_ptr(), &vec[..]), (start, &[5, 6][..]));
    }

    #[test]
    fn impossible_sizes_are_refused_without_aborting() {
        assert!(Storage::allocate(usize::MAX / 2).is_none());
        assert!(!BytesMut::new().into_storage().prepare(usize::MAX / 2));
        assert!(!Storage::from_vec(Vec::<f64>::new()).prepare(usize::MAX - 3));
    }
}
