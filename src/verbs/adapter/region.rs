//! Registered memory.

use std::{
    ffi::c_int,
    io,
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    slice,
    sync::Arc,
};

use rustix::{
    mm::{self, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use super::{
    Domain,
    ffi::{made, sys},
};
use crate::{
    memory::{Payload, Storage, WindowMemory, pool},
    proto::wire::Remote,
};

/// The size of every send and receive buffer, and so of the largest message on a queue pair. Both ends must agree.
pub const SLOT_BYTES: usize = 8 << 10;

/// How many bytes this process may register.
pub fn lockable_bytes() -> usize {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if is_exempt { usize::MAX } else { locked_memory_limit() }
}

/// `ulimit -l`, in bytes.
pub(super) fn locked_memory_limit() -> usize {
    getrlimit(Resource::Memlock).current.map_or(usize::MAX, |bytes| bytes.try_into().unwrap_or(usize::MAX))
}

struct Registration {
    raw: NonNull<sys::ibv_mr>,
    domain: Arc<Domain>,
}

// SAFETY: libibverbs' objects belong to no thread, and a registration is only read.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: it is registered. The call fails only with memory windows, which we never bind, or once the device
        // is gone, and then nothing touches the memory either.
        unsafe { (self.domain.device.api.dereg_mr)(self.raw.as_ptr()) };
    }
}

/// The memory of an `Owner`, lent to the adapter. Its keys end when the owner is taken back or dropped.
pub struct Region<Owner> {
    // Dropped before the owner.
    registration: Registration,
    /// Boxed, so that bytes inside it stay where they were registered.
    owner: Box<Owner>,
}

impl Region<Payload> {
    /// Lets peers that are told the key read the payload's first run of bytes, and nothing else.
    pub fn readable(domain: &Arc<Domain>, payload: Payload) -> Result<Region<Payload>, (Payload, io::Error)> {
        let payload = Box::new(payload);
        let bytes = ptr::from_ref(payload.run_at(0)).cast_mut();
        Region::register(domain, payload, bytes, sys::ibv_access_flags::IBV_ACCESS_REMOTE_READ)
    }

    /// Lets our own adapter, and no peer, read that run.
    pub(super) fn source(domain: &Arc<Domain>, payload: Payload) -> Result<Region<Payload>, (Payload, io::Error)> {
        let payload = Box::new(payload);
        let bytes = ptr::from_ref(payload.run_at(0)).cast_mut();
        Region::register(domain, payload, bytes, sys::ibv_access_flags(0))
    }
}

impl Region<Arc<WindowMemory>> {
    /// Lets peers that are told the key read and write the window.
    pub fn of_window(domain: &Arc<Domain>, memory: &Arc<WindowMemory>) -> io::Result<Self> {
        use sys::ibv_access_flags as Flags;
        let access =
            Flags::IBV_ACCESS_LOCAL_WRITE.0 | Flags::IBV_ACCESS_REMOTE_READ.0 | Flags::IBV_ACCESS_REMOTE_WRITE.0;
        Region::register(domain, Box::new(memory.clone()), memory.as_raw().as_ptr(), Flags(access))
            .map_err(|(_, error)| error)
    }
}

impl Region<Arc<pool::Region>> {
    /// Lets peers that are told the key read the lease's bytes, and whatever is put there after it.
    pub fn of_block(domain: &Arc<Domain>, lease: &pool::Lease) -> io::Result<Self> {
        let (owner, bytes) = (Box::new(lease.region().clone()), ptr::from_ref(lease.as_slice()).cast_mut());
        Region::register(domain, owner, bytes, sys::ibv_access_flags::IBV_ACCESS_REMOTE_READ)
            .map_err(|(_, error)| error)
    }

    pub fn pool_region(&self) -> &pool::Region {
        &self.owner
    }
}

impl Region<Storage> {
    /// Lets our own adapter, and no peer, write the first `len` spare bytes of the storage.
    pub(super) fn writable(
        domain: &Arc<Domain>,
        storage: Storage,
        len: usize,
    ) -> Result<Region<Storage>, (Storage, io::Error)> {
        let mut storage = Box::new(storage);
        let bytes = ptr::from_mut(storage.spare().get_mut(..len).unwrap_or_default()) as *mut [u8];
        Region::register(domain, storage, bytes, sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)
    }
}

impl<Owner> Region<Owner> {
    fn register(
        domain: &Arc<Domain>,
        owner: Box<Owner>,
        bytes: *mut [u8],
        access: sys::ibv_access_flags,
    ) -> Result<Region<Owner>, (Owner, io::Error)> {
        if bytes.is_empty() || bytes.len() as u64 > domain.device.limits.region_bytes {
            return Err((*owner, io::ErrorKind::InvalidInput.into()));
        }
        let register = domain.device.api.reg_mr;
        // SAFETY: `owner` keeps `bytes` allocated until the registration has ended. If they may be written, nobody has
        // a reference to them before that.
        match made(unsafe { register(domain.raw.as_ptr(), bytes.cast(), bytes.len(), access.0 as c_int) }) {
            Ok(raw) => Ok(Region { registration: Registration { raw, domain: domain.clone() }, owner }),
            Err(error) => Err((*owner, error)),
        }
    }

    fn raw(&self) -> &sys::ibv_mr {
        // SAFETY: it is registered, and the library does not change it meanwhile.
        unsafe { self.registration.raw.as_ref() }
    }

    pub(super) fn address(&self) -> u64 {
        self.raw().addr as u64
    }

    pub fn len(&self) -> usize {
        self.raw().length
    }

    pub fn remote(&self) -> Remote {
        Remote { address: self.address(), key: self.raw().rkey.into() }
    }

    pub(super) fn local_key(&self) -> u32 {
        self.raw().lkey
    }

    /// Ends the registration.
    pub fn release(self) -> Owner {
        drop(self.registration);
        *self.owner
    }
}

/// Whole pages of their own, since the limit on locked memory counts every page that a region touches.
struct Pages(NonNull<[u8]>);

// SAFETY: it only unmaps; the bytes are reached through slots.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its slots and its registration are gone.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// A registered buffer of [`SLOT_BYTES`]. Posting one takes it by value, so whoever holds it has it alone.
pub struct Slot {
    start: NonNull<u8>,
    block: Arc<Region<Pages>>,
}

// SAFETY: a slot owns its bytes as a `Box` does.
unsafe impl Send for Slot {}

impl Slot {
    /// Registers `count` slots as one region.
    pub fn allocate(domain: &Arc<Domain>, count: usize) -> io::Result<Vec<Slot>> {
        let (len, protection) = (count * SLOT_BYTES, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = made(unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?)?.cast();
        let bytes = NonNull::slice_from_raw_parts(start, len);
        let access = sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        let block = Region::register(domain, Box::new(Pages(bytes)), bytes.as_ptr(), access);
        let block = Arc::new(block.map_err(|(_, error)| error)?);
        // SAFETY: each offset is inside the mapping.
        let slot = |index| Slot { start: unsafe { start.add(index * SLOT_BYTES) }, block: block.clone() };
        Ok((0..count).map(slot).collect())
    }

    pub(super) fn entry(&self, len: usize) -> sys::ibv_sge {
        let length = len.min(SLOT_BYTES) as u32;
        sys::ibv_sge { addr: self.start.as_ptr() as u64, length, lkey: self.block.local_key() }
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
