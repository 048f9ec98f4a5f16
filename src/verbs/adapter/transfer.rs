//! A read of a peer's memory, or a write to it, on one queue pair.

use std::sync::Arc;

use super::{QueuePair, Region, Slot, ffi::sys};
use crate::proto::wire::Remote;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// This end's memory, which the transfer keeps registered.
pub enum Local {
    /// From this address on.
    Region(Arc<Region>, u64),
    Slot(Slot),
    /// For an empty write, which touches no memory at either end.
    Nothing,
}

pub struct Transfer {
    pub direction: Direction,
    local: Local,
    pub len: usize,
    remote: Remote,
    posted_bytes: usize,
    /// `None` until its last piece is posted.
    last_request: Option<u64>,
}

impl Transfer {
    /// The key is the low half of `remote`'s. The adapter checks the bounds at both ends.
    pub fn new(direction: Direction, local: Local, len: usize, remote: Remote) -> Transfer {
        Transfer { direction, local, len, remote, posted_bytes: 0, last_request: None }
    }

    /// Its slot, if it has one.
    pub fn into_slot(self) -> Option<Slot> {
        if let Local::Slot(slot) = self.local { Some(slot) } else { None }
    }

    pub fn is_posted(&self) -> bool {
        self.last_request.is_some()
    }

    /// Both ends of the next piece, of at most `most` bytes.
    pub(super) fn next_piece(&self, most: u32) -> (sys::ibv_sge, sys::rdma_t) {
        let (address, lkey) = match &self.local {
            Local::Region(region, address) => (*address, region.local_key()),
            Local::Slot(slot) => (slot.entry(0).addr, slot.entry(0).lkey),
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

    /// Whether all of it, which was posted on `pair`, has been carried out. Stop the pair before dropping one that is not.
    pub fn is_complete(&self, pair: &QueuePair) -> bool {
        self.last_request.is_some_and(|last| last <= pair.finished())
    }
}
