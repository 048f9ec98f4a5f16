//! A buffer that adapters are to read or fill, with its registrations.

use std::{io, sync::Arc};

use bytes::Bytes;

use super::lasting::Lasting;
use crate::{
    memory::{Payload, Storage},
    verbs::adapter::{Access, Domain, Held, Lease, Local, Memory, Region},
};

/// From here on, registering a user's buffer for one transfer is taken to cost less than copying it. UCX puts a
/// registration at 16 µs and 0.06 ns a byte, which is paid again to end it, and a copy at 0.17 ns a byte.
pub const WORTH_REGISTERING_BYTES: usize = 1 << 20;
/// A registration of up to this much is made on the spot.
pub const QUICK_BYTES: usize = 2 << 20;

pub enum Source {
    /// It lies in lasting memory.
    Lasting(Payload),
    /// A copy of it does.
    Copied { _copy: Lease, original: Payload },
    /// It is registered for this transfer.
    Once(Arc<Held<Payload>>),
}

pub enum Sink {
    /// The bytes go on to the storage, unless the block can take its place.
    Lasting(Lease, Storage),
    Once(Arc<Held<Storage>>),
}

pub struct Pinned<B> {
    pub address: u64,
    pub len: usize,
    /// The ports on which it is wanted. It can do without any but the first.
    domains: Vec<Arc<Domain>>,
    access: Access,
    memory: Arc<dyn Memory>,
    pub regions: Vec<Arc<Region>>,
    /// Why it could not be registered on some port.
    pub failure: Option<io::Error>,
    buffer: B,
}

/// Where a buffer is to be registered, and what peers may then do with it.
pub type Terms = (Vec<Arc<Domain>>, Access);

impl<B> Pinned<B> {
    fn once(memory: Arc<dyn Memory>, buffer: B, (domains, access): Terms) -> Pinned<B> {
        let (address, len) = (memory.bytes().addr().get() as u64, memory.bytes().len());
        Pinned { address, len, domains, access, memory, regions: Vec::new(), failure: None, buffer }
    }

    pub fn region(&self, domain: &Arc<Domain>) -> Option<&Arc<Region>> {
        self.regions.iter().find(|region| Arc::ptr_eq(&region.domain, domain))
    }

    /// Its bytes from `offset` on, for a transfer in `domain`.
    pub fn local(&self, domain: &Arc<Domain>, offset: usize) -> Option<Local> {
        Some(Local::Region(self.region(domain)?.clone(), self.address + offset as u64))
    }

    pub fn is_registered(&self) -> bool {
        self.domains.iter().all(|domain| self.region(domain).is_some())
    }

    /// Whether making or ending its registrations takes long.
    pub fn is_long(&self) -> bool {
        self.memory.bytes().len() > QUICK_BYTES
    }

    /// Makes the registrations that are missing.
    pub fn register(mut self) -> Pinned<B> {
        for domain in &self.domains {
            if self.failure.is_none() && self.region(domain).is_none() {
                match Region::new(domain, self.memory.clone(), self.access) {
                    Ok(region) => self.regions.push(region),
                    Err(error) => self.failure = Some(error),
                }
            }
        }
        self
    }

    /// Ends the registrations that were made for it alone. No transfer of it may be left.
    fn unpin(self) -> B {
        self.buffer
    }
}

impl Pinned<()> {
    fn of<B>(self, buffer: B) -> Pinned<B> {
        let Pinned { address, len, domains, access, memory, regions, failure, buffer: () } = self;
        Pinned { address, len, domains, access, memory, regions, failure, buffer }
    }

    /// For `bytes`, if they lie in lasting memory, with the registrations that it has already.
    pub fn lasting(lasting: &mut Lasting, bytes: &[u8], terms: &Terms) -> Option<Pinned<()>> {
        let entry = lasting.find(bytes)?;
        let regions = entry.regions.iter().filter(|region| region.access >= terms.1).cloned().collect();
        let (address, len) = (bytes.as_ptr().addr() as u64, bytes.len());
        Some(Pinned { address, len, regions, ..Pinned::once(entry.memory.clone(), (), terms.clone()) })
    }
}

impl Pinned<Source> {
    /// For a payload in one run. Without `lasting` its keys end with it.
    pub fn source(payload: Payload, lasting: Option<&mut Lasting>, terms: Terms) -> Pinned<Source> {
        match lasting.and_then(|lasting| Pinned::lasting(lasting, payload.run_at(0), &terms)) {
            Some(pinned) => pinned.of(Source::Lasting(payload)),
            None => {
                let held = Held::payload(payload);
                Pinned::once(held.clone(), Source::Once(held), terms)
            }
        }
    }

    /// As [`Pinned::source`], but of a copy in lasting memory where that costs less.
    pub fn source_or_copy(payload: Payload, lasting: &mut Lasting, terms: Terms) -> Pinned<Source> {
        let bytes = payload.run_at(0);
        if bytes.len() < WORTH_REGISTERING_BYTES
            && lasting.find(bytes).is_none()
            && let Some(mut copy) = lasting.lease(bytes.len())
            && let Some(pinned) = Pinned::lasting(lasting, copy.as_ref(), &terms)
        {
            copy.as_mut().copy_from_slice(bytes);
            return pinned.of(Source::Copied { _copy: copy, original: payload });
        }
        Pinned::source(payload, Some(lasting), terms)
    }

    pub fn is_lasting(&self) -> bool {
        !matches!(self.buffer, Source::Once(_))
    }

    pub fn release(self) -> Payload {
        match self.unpin() {
            Source::Lasting(payload) | Source::Copied { original: payload, .. } => payload,
            Source::Once(held) => held.release(),
        }
    }
}

impl Pinned<Sink> {
    /// For `len` bytes that belong in the empty `storage`. The terms' access is for lasting memory, which may be sent on.
    pub fn sink(storage: Storage, len: usize, lasting: &mut Lasting, terms: Terms) -> Pinned<Sink> {
        if (storage.is_replaceable() || len < WORTH_REGISTERING_BYTES)
            && let Some(lease) = lasting.lease(len)
            && let Some(pinned) = Pinned::lasting(lasting, lease.as_ref(), &terms)
        {
            return pinned.of(Sink::Lasting(lease, storage));
        }
        let held = Held::storage(storage, len);
        Pinned::once(held.clone(), Sink::Once(held), (terms.0, Access::None))
    }

    pub fn is_lasting(&self) -> bool {
        matches!(self.buffer, Sink::Lasting(..))
    }

    /// The storage as it was given.
    pub fn release_empty(self) -> Storage {
        match self.unpin() {
            Sink::Lasting(_, storage) => storage,
            Sink::Once(held) => held.release(),
        }
    }

    /// # Safety
    /// Reads that have succeeded cover all of it.
    pub unsafe fn release_filled(self) -> Storage {
        let len = self.len;
        match self.unpin() {
            Sink::Lasting(lease, storage) if storage.is_replaceable() => Storage::view(Bytes::from_owner(lease)),
            Sink::Lasting(lease, mut storage) => {
                storage.extend(lease.as_ref());
                storage
            }
            Sink::Once(held) => {
                let mut storage = held.release();
                // SAFETY: it was the start of the spare bytes, which the caller knows to be written.
                unsafe { storage.advance(len) };
                storage
            }
        }
    }
}
