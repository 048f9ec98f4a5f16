//! The parts of a gather, scatter or all-to-all while they are on their way, and the bundles that carry small ones.
//!
//! A bundle holds, for each of its slots, a little-endian `u64` length and then the part, padded to eight bytes.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytes::Bytes;

use super::call::Member;
use super::plan::Tuning;
use crate::memory::{LoanMut, Payload, Storage};

/// In place of a length: the part is large, and follows by itself.
const GAP: u64 = u64::MAX;

/// Indexed by slot: the distance from the rank that a part came from up to the rank that it is for.
#[derive(Default)]
pub(crate) struct Parts {
    /// It comes first, and so is dropped before the parts are.
    proof: Proof,
    /// What has arrived, and what this rank passes on.
    held: Vec<Option<Bytes>>,
    /// What this rank sends straight to its destination. Without any, that is its own part for each.
    outgoing: Vec<Option<Payload>>,
    /// What is coming in pieces, on a board.
    arriving: Vec<Option<Storage>>,
    /// The caller's memory for parts that are to come. A part that arrives there is not held.
    rooms: Vec<Option<LoanMut>>,
    /// Parts below this length travel in bundles; zero in a group that does without.
    bundled_bytes: usize,
}

/// A word that shows a rank which has read the parts from another process that they were still there.
#[derive(Default)]
struct Proof(AtomicU64);

impl Proof {
    #[inline]
    fn withdraw(&mut self) {
        if *self.0.get_mut() != 0 {
            self.0.store(0, SeqCst);
        }
    }
}

impl Drop for Proof {
    #[inline]
    fn drop(&mut self) {
        self.withdraw();
    }
}

thread_local! {
    /// The emptied box of this thread's last call. A new one would cost a short call a tenth of its time.
    static SPARE: Cell<Option<Box<Parts>>> = const { Cell::new(None) };
}

impl Parts {
    #[inline]
    fn new(size: usize, outgoing_count: usize, tuning: &Tuning) -> Box<Parts> {
        let mut parts = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default();
        parts.bundled_bytes = if tuning.bundles(size) { tuning.bundled_bytes } else { 0 };
        parts.held.resize_with(size, || None);
        parts.outgoing.resize_with(outgoing_count, || None);
        parts
    }

    /// What the root of a broadcast says first: its vector's length, and the vector itself if that may go with it.
    pub fn announcement(root_vector: Option<&[u8]>, member: &Member) -> Box<Parts> {
        let text = root_vector.map(|bytes| {
            let inline = if member.tuning.announces(bytes.len(), &member.layout) { bytes } else { &[] };
            Bytes::from([&(bytes.len() as u64).to_le_bytes(), inline].concat())
        });
        Box::new(Parts { held: vec![text], ..Parts::default() })
    }

    /// One part for all ranks.
    pub fn for_all(part: Payload, size: usize, tuning: &Tuning) -> Box<Parts> {
        let mut parts = Parts::new(size, 0, tuning);
        parts.held[0] = Some(part.into_bytes());
        parts
    }

    /// One part for the rank `distance` ahead.
    pub fn for_one(part: Payload, distance: usize, size: usize, tuning: &Tuning) -> Box<Parts> {
        let mut parts = Parts::new(size, size, tuning);
        if distance == 0 || part.len() < parts.bundled_bytes {
            parts.held[0] = Some(part.into_bytes());
        } else {
            parts.outgoing[distance] = Some(part);
        }
        parts
    }

    /// A part for each rank in rank order, or none at all.
    pub fn for_each(each: Vec<impl Into<Payload>>, member: &Member) -> Box<Parts> {
        let mut parts = Parts::new(member.size(), member.size(), member.tuning);
        for (to, part) in each.into_iter().enumerate() {
            let slot = member.distance_to(to);
            let (held, outgoing) = (&mut parts.held[slot], &mut parts.outgoing[slot]);
            if slot == 0 {
                held.get_or_insert_with(|| part.into().into_bytes());
            } else if outgoing.get_or_insert_with(|| part.into()).len() < parts.bundled_bytes {
                // A copy, since the slot is overwritten under the worker's lock, where no user's destructor may run.
                *held = outgoing.take().map(|part| Bytes::copy_from_slice(&part.into_bytes()));
            }
        }
        parts
    }

    /// Before anything has moved: this rank's part for the rank `distance` ahead, unless it is in several pieces.
    #[inline]
    pub fn own(&self, distance: usize) -> Option<&[u8]> {
        match self.outgoing.get(distance).and_then(Option::as_ref) {
            Some(payload) => Some(payload.first_run()).filter(|&(run, len)| run.len() == len).map(|(run, _)| run),
            None => self.held[distance].as_ref().or(self.held[0].as_ref()).map(|part| &part[..]),
        }
    }

    /// Returns the address at which `word` stands until the parts are dropped.
    pub fn set_proof(&self, word: u64) -> u64 {
        self.proof.0.store(word, SeqCst);
        self.proof.0.as_ptr().expose_provenance() as u64
    }

    pub fn take_outgoing(&mut self, slot: u32) -> Option<Payload> {
        self.outgoing.get_mut(slot as usize).map_or_else(|| self.held[0].clone().map(Payload::from), Option::take)
    }

    pub fn add_room(&mut self, slot: usize, room: LoanMut) {
        self.rooms.resize_with(self.held.len(), || None);
        self.rooms[slot] = Some(room);
    }

    pub fn take_room(&mut self, slot: usize) -> Option<LoanMut> {
        self.rooms.get_mut(slot)?.take()
    }

    /// The buffer for a slot's pieces, which is made for `len` bytes at the first. `None` without memory.
    pub fn arriving(&mut self, slot: usize, len: usize) -> Option<&mut Storage> {
        self.arriving.resize_with(self.held.len(), || None);
        if self.arriving[slot].is_none() {
            let room = self.take_room(slot).and_then(|room| room.shortened(len));
            self.arriving[slot] = room.map(Storage::over).or_else(|| Storage::allocate(len));
        }
        self.arriving[slot].as_mut()
    }

    /// The parts are to come anew, into the same rooms.
    pub fn forget_arriving(&mut self) {
        for (slot, part) in std::mem::take(&mut self.arriving).into_iter().enumerate() {
            part.and_then(|part| part.into_loan().ok()).into_iter().for_each(|room| self.add_room(slot, room));
        }
    }

    /// The last pieces have come.
    pub fn hold_arrived(&mut self) {
        for (slot, part) in (0..).zip(std::mem::take(&mut self.arriving)) {
            match part.map(Storage::into_loan) {
                Some(Err(part)) => self.hold(slot, part),
                // The slot may still hold the part that this rank has sent.
                Some(Ok(_)) => self.held[slot as usize] = None,
                None => {}
            }
        }
    }

    pub fn held(&self, slot: u32) -> Option<&Bytes> {
        self.held[slot as usize].as_ref()
    }

    pub fn held_if_large(&self, slot: u32) -> Option<&Bytes> {
        self.held(slot).filter(|part| part.len() >= self.bundled_bytes)
    }

    #[inline]
    pub fn hold(&mut self, slot: u32, part: Storage) {
        self.held[slot as usize] = Some(part.into_aligned_bytes());
    }

    pub fn pack(&self, slots: &[u32]) -> Payload {
        let mut bundle = Vec::new();
        for &slot in slots {
            let part = self.held(slot).filter(|part| part.len() < self.bundled_bytes);
            bundle.extend_from_slice(&part.map_or(GAP, |part| part.len() as u64).to_le_bytes());
            bundle.extend_from_slice(part.map_or(&[], |part| part));
            bundle.resize(bundle.len().next_multiple_of(8), 0);
        }
        bundle.into()
    }

    /// `None` if the bundle is malformed.
    pub fn unpack(&mut self, slots: &[u32], bundle: Storage) -> Option<()> {
        let mut rest = bundle.into_aligned_bytes();
        for &slot in slots {
            let len = u64::from_le_bytes(*rest.first_chunk()?);
            // Splitting keeps an empty part's address, and so its alignment, where slicing would not.
            let mut split = |len: usize| (len <= rest.len()).then(|| rest.split_to(len));
            split(8)?;
            self.held[slot as usize] = match len {
                GAP => None,
                _ if len >= self.bundled_bytes as u64 => return None,
                _ => Some(split((len as usize).next_multiple_of(8))?.split_to(len as usize)),
            };
        }
        rest.is_empty().then_some(())
    }

    /// What each rank sent to `rank`, in rank order.
    pub fn into_received(mut self: Box<Parts>, rank: usize) -> Vec<Bytes> {
        self.proof.withdraw();
        let (up_to_own, after_own) = self.held.split_at_mut(rank + 1);
        let slots = up_to_own.iter_mut().rev().chain(after_own.iter_mut().rev());
        let received = slots.map(|slot| slot.take().unwrap_or_default()).collect();
        self.outgoing.clear();
        if self.arriving.is_empty() && self.rooms.is_empty() {
            let _ = SPARE.try_with(|spare| spare.set(Some(self)));
        }
        received
    }

    pub fn take_slot(&mut self, slot: usize) -> Bytes {
        self.held[slot].take().unwrap_or_default()
    }
}
