//! Protection domains, and the memory that is registered in them.

use std::{
    ffi::{c_int, c_uint},
    io,
    ptr::NonNull,
    sync::Arc,
};

use sys::ibv_access_flags as Flags;

use super::{
    Device, Memory,
    ffi::{made, sys},
};
use crate::verbs::stats::Counts;

/// `IBV_ACCESS_RELAXED_ORDERING`, which older headers lack.
const RELAXED_ORDERING: c_uint = 1 << 20;

/// A protection domain.
pub struct Domain {
    pub(super) raw: NonNull<sys::ibv_pd>,
    pub device: Device,
    pub counts: Arc<Counts>,
    relaxes_ordering: bool,
}

// SAFETY: libibverbs' objects belong to no thread, and its calls do their own locking.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(device: Device, relaxes_ordering: bool, counts: Arc<Counts>) -> io::Result<Arc<Domain>> {
        // SAFETY: the context is open.
        let raw = made(unsafe { (device.api.alloc_pd)(device.context.as_ptr()) })?;
        Ok(Arc::new(Domain { raw, device, counts, relaxes_ordering }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain shared it, and so is gone.
        unsafe { (self.device.api.dealloc_pd)(self.raw.as_ptr()) };
    }
}

/// What peers that know a region's key may do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    None,
    Read,
    ReadAndWrite,
}

/// Memory that is lent to an adapter. Its keys end when this is dropped.
pub struct Region {
    raw: NonNull<sys::ibv_mr>,
    pub access: Access,
    pub domain: Arc<Domain>,
    pub memory: Arc<dyn Memory>,
}

// SAFETY: libibverbs' objects belong to no thread, and a registration is only read.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// This takes time for each page.
    pub fn new(domain: &Arc<Domain>, memory: Arc<dyn Memory>, access: Access) -> io::Result<Arc<Region>> {
        let (api, start, len) = (domain.device.api, memory.bytes().as_ptr().cast(), memory.bytes().len());
        if len == 0 || len as u64 > domain.device.limits.region_bytes {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let flags = flags(memory.is_writable(), access, domain.relaxes_ordering && api.reg_mr_iova2.is_some());
        Counts::add(&domain.counts.registrations, 1);
        // SAFETY: the region keeps `memory`, which keeps its bytes allocated, until the registration has ended.
        let raw = made(unsafe {
            match api.reg_mr_iova2 {
                Some(register) => register(domain.raw.as_ptr(), start, len, start as u64, flags),
                None => (api.reg_mr)(domain.raw.as_ptr(), start, len, flags as c_int),
            }
        })?;
        Ok(Arc::new(Region { raw, access, domain: domain.clone(), memory }))
    }

    fn raw(&self) -> &sys::ibv_mr {
        // SAFETY: it is registered, and the library does not change it meanwhile.
        unsafe { self.raw.as_ref() }
    }

    pub fn address(&self) -> u64 {
        self.memory.bytes().addr().get() as u64
    }

    pub fn remote_key(&self) -> u32 {
        self.raw().rkey
    }

    pub(super) fn local_key(&self) -> u32 {
        self.raw().lkey
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is registered. The call fails only with memory windows, which we never bind, or once the device
        // is gone, and then nothing touches the memory either.
        unsafe { (self.domain.device.api.dereg_mr)(self.raw.as_ptr()) };
    }
}

/// With relaxed ordering the bus may reorder the adapter's writes, though not past their completion. A peer's writes have
/// no completion at this end, so memory that takes them stays strict.
fn flags(is_writable: bool, access: Access, may_relax: bool) -> c_uint {
    let each = [
        (is_writable, Flags::IBV_ACCESS_LOCAL_WRITE.0),
        (access >= Access::Read, Flags::IBV_ACCESS_REMOTE_READ.0),
        (access == Access::ReadAndWrite, Flags::IBV_ACCESS_REMOTE_WRITE.0),
        (may_relax && access != Access::ReadAndWrite, RELAXED_ORDERING),
    ];
    each.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum()
}

#[test]
fn ordering_is_relaxed_unless_it_is_off_or_peers_write_the_memory() {
    assert_eq!([flags(true, Access::None, true), flags(false, Access::Read, true)], [1 << 20 | 1, 1 << 20 | 4]);
    assert_eq!([flags(true, Access::Read, false), flags(true, Access::ReadAndWrite, true)], [5, 7]);
}
