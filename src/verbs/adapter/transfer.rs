//! A read of a peer's memory, or a write to it, and the local memory that the adapter uses for that.

use std::{io, sync::Arc};

use super::{Domain, QueuePair, Region, Slot, ffi::sys};
use crate::{
    memory::{Payload, Storage},
    proto::{Accessed, wire::Remote},
};

enum Local {
    Sink(Region<Storage>),
    Source(Region<Payload>),
    /// A short transfer goes through a slot, which is registered already.
    StagedSink(Slot, Storage),
    StagedSource(Slot, Payload),
    /// An empty write, which touches no memory at either end.
    Nothing,
}

pub struct Transfer {
    local: Local,
    len: usize,
    remote: Remote,
    posted_bytes: usize,
    /// `None` until its last piece is posted.
    last_request: Option<u64>,
}

impl Transfer {
    fn new(local: Local, len: usize, remote: Remote) -> Transfer {
        Transfer { local, len, remote, posted_bytes: 0, last_request: None }
    }

    /// Of `len` bytes into the empty `storage`; through `slot` if there is one, which they must fit.
    pub fn read(
        domain: &Arc<Domain>,
        (storage, len): (Storage, usize),
        slot: Option<Slot>,
        from: Remote,
    ) -> Result<Transfer, (Storage, io::Error)> {
        let local = match slot {
            Some(slot) => Local::StagedSink(slot, storage),
            None => Local::Sink(Region::writable(domain, storage, len)?),
        };
        Ok(Transfer::new(local, len, from))
    }

    /// Of a payload in one run; likewise.
    pub fn write(
        domain: &Arc<Domain>,
        payload: Payload,
        slot: Option<Slot>,
        to: Remote,
    ) -> Result<Transfer, (Payload, io::Error)> {
        let len = payload.run_at(0).len();
        let local = match slot {
            Some(mut slot) => {
                slot[..len].copy_from_slice(payload.run_at(0));
                Local::StagedSource(slot, payload)
            }
            None => Local::Source(Region::source(domain, payload)?),
        };
        Ok(Transfer::new(local, len, to))
    }

    /// One that only ends after those before it.
    pub fn nothing() -> Transfer {
        Transfer::new(Local::Nothing, 0, Remote { address: 0, key: 0 })
    }

    pub fn is_posted(&self) -> bool {
        self.last_request.is_some()
    }

    pub(super) fn is_read(&self) -> bool {
        matches!(self.local, Local::Sink(_) | Local::StagedSink(..))
    }

    /// Both ends of the next piece, of at most `most` bytes.
    pub(super) fn next_piece(&self, most: u32) -> (sys::ibv_sge, sys::rdma_t) {
        let (address, lkey) = match &self.local {
            Local::Sink(region) => (region.address(), region.local_key()),
            Local::Source(region) => (region.address(), region.local_key()),
            Local::StagedSink(slot, _) | Local::StagedSource(slot, _) => (slot.entry(0).addr, slot.entry(0).lkey),
            Local::Nothing => (0, 0),
        };
        let (offset, length) = (self.posted_bytes as u64, (self.len - self.posted_bytes).min(most as usize) as u32);
        let remote =
            sys::rdma_t { remote_addr: self.remote.address.wrapping_add(offset), rkey: self.remote.key as u32 };
        (sys::ibv_sge { addr: address + offset, length, lkey }, remote)
    }

    pub(super) fn note_posted(&mut self, length: u32, request: u64) {
        self.posted_bytes += length as usize;
        self.last_request = (self.posted_bytes == self.len).then_some(request);
    }

    /// Whether all of it, which was posted on `pair`, has been carried out.
    pub fn is_complete(&self, pair: &QueuePair) -> bool {
        self.last_request.is_some_and(|last| last <= pair.finished())
    }

    /// Gives the memory back; a read's is filled only if it is complete. Stop the pair before ending one that is not.
    pub fn end(self, pair: &QueuePair, free: &mut Vec<Slot>) -> Accessed {
        let filled = if self.is_complete(pair) { self.len } else { 0 };
        match self.local {
            Local::Sink(region) => {
                let mut storage = region.release();
                // SAFETY: the region was the start of the spare bytes, and successful reads have covered all of it.
                unsafe { storage.advance(filled) };
                Accessed::Read(storage)
            }
            Local::StagedSink(slot, mut storage) => {
                storage.extend(&slot[..filled]);
                free.push(slot);
                Accessed::Read(storage)
            }
            Local::Source(region) => Accessed::Written(region.release()),
            Local::StagedSource(slot, payload) => {
                free.push(slot);
                Accessed::Written(payload)
            }
            Local::Nothing => Accessed::Nothing,
        }
    }
}
