//! The stage: where long contributions go piece by piece, so that each is written once and read by all who want it.
//!
//! It has two halves, which rounds use in turn, and in each a share for every rank. In a broadcast or an all-gather, a
//! rank that posts a piece says in its slot how many bytes it has left, those of the piece included.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::contents::no_memory;
use super::staged_reduction::Cuts;
use super::{Board, LONG, PIECE};
use crate::Result;
use crate::collectives::call::{Call, Member, make_room};
use crate::collectives::execution::malformed;
use crate::collectives::signature::Kind;

/// A broadcast's root fills so many shares at most, since the others wait for its first piece.
const BROADCAST_SHARES: usize = 4;

impl Board {
    /// In this round's half: `len` bytes, which lie `offset` behind the start of the share of `rank`.
    pub(super) fn on_stage(&self, member: &Member, rank: usize, offset: usize, len: usize) -> NonNull<[u8]> {
        let share = self.round() % 2 * member.size() + rank;
        let offset = Board::stage_offset(member) + share * member.tuning.share_bytes + offset;
        assert!(offset + len <= self.segment.len());
        // SAFETY: it lies within the segment.
        NonNull::slice_from_raw_parts(unsafe { self.segment.start().add(offset) }, len)
    }

    /// Where `rank` puts its piece of a broadcast or an all-gather.
    fn place_of(&self, rank: usize, call: &Call, member: &Member) -> NonNull<[u8]> {
        let (first, shares) =
            if call.signature.is(Kind::Broadcast) { (0, member.size().min(BROADCAST_SHARES)) } else { (rank, 1) };
        self.on_stage(member, first, 0, shares * member.tuning.share_bytes)
    }

    /// Returns `PIECE`, or `LONG` if the call has no use for the stage. Between two ranks a message is as good.
    #[inline(never)]
    pub(super) fn put_piece(&self, call: &Call, member: &Member, slot: &mut [MaybeUninit<u8>]) -> usize {
        match (Cuts::of(call, member), call.bytes_for_all(member)) {
            _ if member.size() == 2 => return LONG,
            (Some(cuts), _) => self.put_operands(&cuts, call, member),
            (None, Some(all)) => {
                let place = self.place_of(self.rank, call, member);
                let posted = if all.len() <= slot.len() { all.len() } else { all.len().min(self.pieces * place.len()) };
                let left = all.len() - posted;
                slot[..size_of::<usize>()].write_copy_of_slice(&left.to_ne_bytes());
                // SAFETY: in this round only this rank has bytes for the place.
                unsafe { put(place, &all[posted..][..left.min(place.len())]) };
            }
            (None, None) => return LONG,
        }
        PIECE
    }

    /// After [`Sight::Pieces`](super::Sight::Pieces): brings them into the call's result, and says whether that is whole.
    #[inline(never)]
    pub fn take_pieces(&mut self, call: &mut Call, member: &Member) -> Result<bool> {
        let is_whole = match Cuts::of(call, member) {
            Some(cuts) => self.take_operands(&cuts, call, member),
            None => self.take_copies(call, member)?,
        };
        self.pieces = if is_whole { 0 } else { self.pieces + 1 };
        Ok(is_whole)
    }

    /// The bytes that `rank` has left, and those of them that are here. A short contribution is here in full.
    fn piece(&self, rank: usize, call: &Call, member: &Member) -> (usize, &[u8]) {
        let (header, bytes) = self.slot(rank);
        if header.stamp.load(Relaxed) as usize & LONG != PIECE {
            return (self.contribution(rank).len(), self.contribution(rank));
        }
        // SAFETY: both lie within the segment, aligned, and their rank leaves them alone until this one has posted again.
        let (left, place) = unsafe { (bytes.cast::<usize>().read(), self.place_of(rank, call, member).as_ref()) };
        (left, &place[..left.min(place.len())])
    }

    fn take_copies(&self, call: &mut Call, member: &Member) -> Result<bool> {
        let (root, is_broadcast, mut is_whole) = (call.root(), call.signature.is(Kind::Broadcast), true);
        for distance in (0..member.size()).filter(|&distance| !is_broadcast || member.behind(distance) == root) {
            let from = member.behind(distance);
            let (left, piece) = self.piece(from, call, member);
            is_whole &= piece.len() == left;
            let result = match (&mut call.vector, &mut call.parts) {
                _ if distance == 0 => continue,
                (Some(vector), _) if self.pieces == 0 => make_room(vector, left).then_some(vector),
                (Some(vector), _) => Some(vector),
                (_, parts) => parts.as_mut().and_then(|parts| parts.arriving(distance, left)),
            };
            let result = result.ok_or_else(|| no_memory(member.rank))?;
            if result.spare().len() < left || !(result.as_slice().len() + left).is_multiple_of(result.unit()) {
                return Err(malformed(from));
            }
            result.extend(piece);
        }
        call.parts.iter_mut().filter(|_| is_whole).for_each(|parts| parts.hold_arrived());
        Ok(is_whole)
    }
}

/// # Safety
/// `place` is on the stage, in the half of a round that this rank is about to post, and no other rank writes there.
pub(super) unsafe fn put(place: NonNull<[u8]>, bytes: &[u8]) {
    assert!(bytes.len() <= place.len());
    // SAFETY: all have read what the half held two rounds ago, and nobody reads it before the post.
    unsafe { place.cast::<u8>().copy_from_nonoverlapping(NonNull::from(bytes).cast(), bytes.len()) }
}
