//! The kinds of memory that can be registered.

use std::{
    io,
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    slice,
    sync::Arc,
};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{
    Access, Domain, Region,
    ffi::{made, sys},
};
use crate::memory::{Payload, Storage, WindowMemory, pool::PoolBlock};

/// The size of every send and receive buffer, and so of the largest message on a queue pair. Both ends must agree.
pub const SLOT_BYTES: usize = 8 << 10;

/// # Safety
/// The bytes stay allocated, and where they are, for as long as this lives.
pub unsafe trait Memory: Send + Sync {
    fn bytes(&self) -> NonNull<[u8]>;

    /// Whether an adapter may write them.
    fn is_writable(&self) -> bool {
        true
    }
}

// SAFETY: it owns its mapping.
unsafe impl Memory for WindowMemory {
    fn bytes(&self) -> NonNull<[u8]> {
        self.as_raw()
    }
}

// SAFETY: it shares the region that owns the mapping.
unsafe impl Memory for PoolBlock {
    fn bytes(&self) -> NonNull<[u8]> {
        self.as_raw()
    }

    fn is_writable(&self) -> bool {
        false
    }
}

/// A user's buffer, out of reach for as long as a region has it.
pub struct Held<T> {
    /// Boxed, so that bytes inside it stay where they were registered.
    owner: Box<T>,
    bytes: NonNull<[u8]>,
    is_writable: bool,
}

// SAFETY: the pointer is into what `owner` owns.
unsafe impl<T: Send> Send for Held<T> {}
// SAFETY: a shared reference gives no access to `owner`.
unsafe impl<T: Send> Sync for Held<T> {}

// SAFETY: payloads and storage keep their bytes in place until they are used, which takes `Held::release`.
unsafe impl<T: Send> Memory for Held<T> {
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    fn is_writable(&self) -> bool {
        self.is_writable
    }
}

impl Held<Payload> {
    /// Its first run of bytes.
    pub fn payload(payload: Payload) -> Arc<Held<Payload>> {
        let owner = Box::new(payload);
        Arc::new(Held { bytes: owner.run_at(0).into(), owner, is_writable: false })
    }
}

impl Held<Storage> {
    /// Its first `len` spare bytes, or none if it has fewer.
    pub fn storage(storage: Storage, len: usize) -> Arc<Held<Storage>> {
        let mut owner = Box::new(storage);
        let spare = NonNull::from(owner.spare().get_mut(..len).unwrap_or_default());
        Arc::new(Held { bytes: NonNull::slice_from_raw_parts(spare.cast(), spare.len()), owner, is_writable: true })
    }
}

impl<T> Held<T> {
    /// No region of it may be left.
    pub fn release(self: Arc<Self>) -> T {
        *Arc::into_inner(self).expect("its registrations have ended").owner
    }
}

/// Whole pages of their own, since the limit on locked memory counts every page that a region touches.
struct Pages(NonNull<[u8]>);

// SAFETY: it only unmaps; the bytes are reached through slots and leases.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

// SAFETY: it owns its mapping.
unsafe impl Memory for Pages {
    fn bytes(&self) -> NonNull<[u8]> {
        self.0
    }
}

impl Pages {
    fn new(len: usize) -> io::Result<Arc<Pages>> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = made(unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?)?;
        // SAFETY: the advice changes no contents. Huge pages are far quicker to register; a refusal only costs that.
        let _ = unsafe { mm::madvise(start.as_ptr(), len, Advice::LinuxHugepage) };
        Ok(Arc::new(Pages(NonNull::slice_from_raw_parts(start.cast(), len))))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its slots, leases and registrations are gone.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// Memory for one long message after another.
pub struct Block {
    pages: Arc<Pages>,
    /// Shared with the lease, while there is one.
    turn: Arc<()>,
}

/// The sole use of a block's first bytes. It may outlive the block, and be dropped anywhere.
pub struct Lease {
    pages: Arc<Pages>,
    len: usize,
    _turn: Arc<()>,
}

impl Block {
    pub fn new(len: usize) -> io::Result<Block> {
        Ok(Block { pages: Pages::new(len)?, turn: Arc::default() })
    }

    pub fn memory(&self) -> Arc<dyn Memory> {
        self.pages.clone()
    }

    /// `None` if it is in use, or too short.
    pub fn lease(&mut self, len: usize) -> Option<Lease> {
        let is_free = len <= self.pages.0.len() && Arc::get_mut(&mut self.turn).is_some();
        is_free.then(|| Lease { pages: self.pages.clone(), len, _turn: self.turn.clone() })
    }
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised and this lease's alone. Whoever has an adapter fill them leaves the
        // lease alone meanwhile.
        unsafe { slice::from_raw_parts(self.pages.0.as_ptr().cast(), self.len) }
    }
}

impl AsMut<[u8]> for Lease {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.pages.0.as_ptr().cast(), self.len) }
    }
}

/// A registered buffer of [`SLOT_BYTES`]. Posting one takes it by value, so whoever holds it has it alone.
pub struct Slot {
    start: NonNull<u8>,
    region: Arc<Region>,
}

// SAFETY: a slot owns its bytes as a `Box` does.
unsafe impl Send for Slot {}

impl Slot {
    /// Registers `count` slots as one region.
    pub fn allocate(domain: &Arc<Domain>, count: usize) -> io::Result<Vec<Slot>> {
        let region = Region::new(domain, Pages::new(count * SLOT_BYTES)?, Access::None)?;
        let first = region.memory.bytes().cast::<u8>();
        // SAFETY: each offset is inside the mapping.
        let slot = |index| Slot { start: unsafe { first.add(index * SLOT_BYTES) }, region: region.clone() };
        Ok((0..count).map(slot).collect())
    }

    pub(super) fn entry(&self, len: usize) -> sys::ibv_sge {
        let length = len.min(SLOT_BYTES) as u32;
        sys::ibv_sge { addr: self.start.as_ptr() as u64, length, lkey: self.region.local_key() }
    }
}

impl Deref for Slot {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised and this slot's alone, and it is not posted.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), SLOT_BYTES) }
    }
}

impl DerefMut for Slot {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), SLOT_BYTES) }
    }
}
