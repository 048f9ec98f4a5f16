//! The stage: where long contributions go piece by piece, so that each is written once and read by all who want it.
//!
//! It has layers, which rounds use in turn, and in each a share for every rank. In a broadcast or an all-gather, a
//! rank that posts a piece says in its slot how many bytes it has left, those of the piece included. In an all-to-all its
//! slot has the table of its parts, and its pieces are cut from those parts laid end to end.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;

use super::contents::{no_memory, part_among, place_among, put_table, table_bytes};
use super::staged_reduction::Cuts;
use super::{ADDRESSES, Board, LINE, LONG, Origin, PIECE, Way};
use crate::Result;
use crate::collectives::call::{Call, Member, make_room};
use crate::collectives::execution::malformed;
use crate::collectives::plan::Tuning;
use crate::collectives::signature::Kind;
use crate::memory::LONG_RUN_BYTES;

/// A broadcast's root fills so many shares at most, since the others wait for its first piece.
const BROADCAST_SHARES: usize = 4;
/// Where ranks share cores, each round costs every rank a turn on one. So shares are then up to so many times as long.
const MOST_WIDENING: usize = 4;

/// What the stage has for each rank, in all layers together. Two layers would do, but a small group's stage is as long
/// as a link's two rings, for their reason.
pub(super) fn bytes_for_each(member: &Member, lap_bytes: usize) -> usize {
    (2 * lap_bytes / Tuning::DEFAULT.share_bytes / member.size().next_power_of_two()).max(2) * member.tuning.share_bytes
}

/// What it has for each rank in one layer.
pub(super) fn share_bytes(member: &Member, bytes_for_each: usize) -> usize {
    let widening = if member.layout.is_crowded() { MOST_WIDENING } else { 1 };
    (widening * member.tuning.share_bytes).min(bytes_for_each / 2)
}

/// With parts that average more than this, a broadcast, all-gather or all-to-all touches more than the cache would keep.
pub(super) fn longest_cached(call: &Call, member: &Member) -> usize {
    let parts_of_rank = match (call.parts_for_each(), &call.parts) {
        (Some(_), _) => 2 * (member.size() - 1),
        (None, Some(_)) => member.size(),
        (None, None) => 1,
    };
    // A host with a core for each of many ranks has more cache too.
    let ranks = if member.layout.is_crowded() { member.size() } else { 2 };
    member.tuning.cache_bytes / (parts_of_rank * ranks)
}

/// What a round has for this rank from one other.
pub(super) struct Piece<'a> {
    pub source: Source<'a>,
    /// Of all that is still to come from there, these bytes included.
    pub left: usize,
    /// That rank has nothing more for anybody.
    pub is_last: bool,
}

pub(super) enum Source<'a> {
    Board(&'a [u8]),
    Remote { origin: Origin, address: u64, len: usize },
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl Board {
    /// How often the rounds have been through all layers.
    pub(super) fn lap(&self) -> usize {
        self.round() / self.depth
    }

    /// In this round's layer: the `len` bytes that are used of the `room` behind the start of the share of `rank`. They
    /// lie further on with each `turn`, so that short pieces too go through all of the stage.
    pub(super) fn on_stage(
        &self,
        member: &Member,
        rank: usize,
        room: Range<usize>,
        len: usize,
        turn: usize,
    ) -> NonNull<[u8]> {
        let (share, stride) = (self.round() % self.depth * member.size() + rank, len.max(1).next_multiple_of(LINE));
        let shift = turn.checked_rem(room.len() / stride).unwrap_or(0) * stride;
        let offset = Board::stage_offset(member) + share * self.share_bytes + room.start + shift;
        assert!(len <= room.len() && offset + len <= self.segment.len());
        // SAFETY: it lies within the segment.
        NonNull::slice_from_raw_parts(unsafe { self.segment.start().add(offset) }, len)
    }

    /// Of a whole piece, in any call but a reduction.
    fn piece_bytes(&self, call: &Call, member: &Member) -> usize {
        let shares = if call.signature.is(Kind::Broadcast) { member.size().min(BROADCAST_SHARES) } else { 1 };
        shares * self.share_bytes
    }

    /// Where `rank` puts its piece of any call but a reduction, if it has so many bytes `left`.
    fn place_of(&self, rank: usize, left: usize, call: &Call, member: &Member) -> NonNull<[u8]> {
        let (first, room) = (if call.signature.is(Kind::Broadcast) { 0 } else { rank }, self.piece_bytes(call, member));
        self.on_stage(member, first, 0..room, left.min(room), self.lap())
    }

    /// Returns `PIECE`, or `LONG` if the call has no use for the stage.
    pub(super) fn put_piece(&mut self, call: &Call, member: &Member, slot: &mut [MaybeUninit<u8>]) -> usize {
        match (Cuts::of(call, member, self.share_bytes), call.bytes_for_all(member)) {
            (Some(cuts), _) => self.put_operands(&cuts, call, member),
            (None, Some(all)) => {
                let posted =
                    if all.len() <= slot.len() { all.len() } else { self.pieces * self.piece_bytes(call, member) };
                let rest = &all[posted.min(all.len())..];
                let (left, place) = (rest.len(), self.place_of(self.rank, rest.len(), call, member));
                slot[..size_of::<usize>()].write_copy_of_slice(&left.to_ne_bytes());
                // SAFETY: in this round only this rank has bytes for the place.
                unsafe { self.put(place, &rest[..place.len()]) };
            }
            (None, None) => {
                return self.put_parts(call, member, slot).map_or(LONG, |()| PIECE);
            }
        }
        PIECE
    }

    /// The bytes that this round has of a table and its parts, which end at `end`. Those that fit the slot came there.
    fn window(&self, end: usize, member: &Member) -> Range<usize> {
        let edge = |round: usize| end.min(table_bytes(member.size()) + round * self.share_bytes);
        if end <= self.capacity_bytes { end..end } else { edge(self.pieces)..edge(self.pieces + 1) }
    }

    /// `None` unless it is an all-to-all whose parts are each in one piece, and together not too long for a table.
    fn put_parts(&mut self, call: &Call, member: &Member, slot: &mut [MaybeUninit<u8>]) -> Option<()> {
        let parts = call.parts_for_each()?;
        let window = self.window(put_table(slot, parts, member.size())?, member);
        let piece = self.place_of(self.rank, window.len(), call, member).cast::<u8>();
        let each = (1..member.size()).flat_map(|distance| parts.own(distance));
        let mut start = table_bytes(member.size());
        for part in each {
            let here = overlap(&window, &(start..start + part.len()));
            if !here.is_empty() {
                // SAFETY: the place lies within the piece, and that in this rank's share.
                unsafe {
                    let place = NonNull::slice_from_raw_parts(piece.add(here.start - window.start), here.len());
                    self.put(place, &part[here.start - start..here.end - start]);
                }
            }
            start += part.len();
        }
        Some(())
    }

    /// Of the rank `distance` behind. A short contribution is here in full. `None` if the post is malformed.
    fn piece(&self, distance: usize, call: &Call, member: &Member) -> Option<Piece<'_>> {
        let (rank, size, has_table) = (member.behind(distance), member.size(), call.parts_for_each().is_some());
        let slot = self.contribution(rank);
        match self.posted_len(rank) {
            PIECE => {}
            ADDRESSES => return self.piece_at_origin(slot, distance, member),
            _ => {
                let bytes = if has_table && distance > 0 { part_among(slot, distance, size)? } else { slot };
                return Some(Piece { source: Source::Board(bytes), left: bytes.len(), is_last: true });
            }
        }
        // SAFETY: its rank leaves it alone until this one has posted again.
        let place = |left| unsafe { self.place_of(rank, left, call, member).as_ref() };
        if !has_table {
            let left = usize::from_ne_bytes(*slot.first_chunk()?);
            let bytes = place(left);
            return Some(Piece { source: Source::Board(bytes), left, is_last: left == bytes.len() });
        }
        let end = place_among(slot, size - 1, size)?.end;
        let (window, part) = (self.window(end, member), place_among(slot, distance.max(1), size)?);
        let here = overlap(&window, &part);
        let bytes = if here.is_empty() {
            &[]
        } else {
            &place(window.len())[here.start - window.start..here.end - window.start]
        };
        Some(Piece {
            source: Source::Board(bytes),
            left: part.end.saturating_sub(here.start),
            is_last: window.end == end,
        })
    }

    /// Says whether the result is whole.
    pub(super) fn take_copies(&mut self, call: &mut Call, member: &Member) -> Result<bool> {
        let (root, is_broadcast, mut is_whole) = (call.root(), call.signature.is(Kind::Broadcast), true);
        let givers = (0..member.size()).filter(|&distance| !is_broadcast || member.behind(distance) == root);
        if self.pieces == 0 {
            let pieces = givers.clone().filter(|&distance| distance > 0).flat_map(|at| self.piece(at, call, member));
            let (count, total) =
                pieces.fold((0, 0), |(count, total), piece| (count + 1, piece.left.saturating_add(total)));
            self.outruns_cache = total > longest_cached(call, member).saturating_mul(count);
        }
        for distance in givers {
            let from = member.behind(distance);
            let Piece { source, left, is_last } = self.piece(distance, call, member).ok_or_else(|| malformed(from))?;
            is_whole &= is_last;
            let result = match (&mut call.vector, &mut call.parts) {
                _ if distance == 0 => continue,
                (Some(vector), _) if self.pieces == 0 => make_room(vector, left).then_some(vector),
                (Some(vector), _) => Some(vector),
                (_, parts) => parts.as_mut().and_then(|parts| parts.arriving(distance, left)),
            };
            let result = result.ok_or_else(|| no_memory(member.rank))?;
            let len = result.as_slice().len().saturating_add(left);
            if result.spare().len() < left || !len.is_multiple_of(result.unit()) {
                return Err(malformed(from));
            }
            let way = if let Source::Board(_) = source { Way::Stage } else { Way::Addresses };
            match source {
                Source::Board(bytes) if self.outruns_cache && !bytes.is_empty() => result.extend_past_cache(bytes),
                Source::Board(bytes) => result.extend(bytes),
                Source::Remote { len: 0, .. } => {}
                Source::Remote { origin, address, len } => {
                    if let Err(cause) = self.system.read(origin, address, len, result) {
                        (self.way, self.refusal) = (Way::Retreat, Some((from, cause)));
                        return Ok(false);
                    }
                }
            }
            if from == 0 && self.pieces == 0 && left >= member.tuning.shortest_read_bytes {
                self.choice.follow(way);
            }
        }
        call.parts.iter_mut().filter(|_| is_whole).for_each(|parts| parts.hold_arrived());
        Ok(is_whole)
    }

    /// # Safety
    /// `place` is on the stage, in the layer of a round that this rank is about to post, and no other rank writes there.
    pub(super) unsafe fn put(&mut self, place: NonNull<[u8]>, bytes: &[u8]) {
        assert!(bytes.len() <= place.len());
        let to = place.cast::<u8>().as_ptr();
        // SAFETY: all have read what the layer held, two or more rounds ago, and nobody reads it before the post.
        unsafe {
            match bytes.len() {
                ..LONG_RUN_BYTES => to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
                _ => self.copier.copy(bytes, to),
            }
        }
    }
}
