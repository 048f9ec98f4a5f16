//! What each kind of call puts on the board, and how its result follows from what all have put there.
//!
//! A vector or a single part stands as it is. Parts for several ranks stand in the order of their distance, behind a
//! table with the `u32` offset at which each ends.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::Board;
use crate::collectives::call::{Call, Member, make_room};
use crate::collectives::execution::malformed;
use crate::collectives::kernels::Kernel;
use crate::collectives::parts::Parts;
use crate::collectives::plan::Algorithm;
use crate::collectives::reduction::Reducer;
use crate::collectives::signature::Kind;
use crate::memory::{self, Storage};
use crate::{Error, ErrorKind, Result};

/// Each rank combines all vectors by itself, which pays only up to this many slots' worth of bytes.
const MOST_COMBINED_SLOTS: usize = 4;
const OFFSET_BYTES: usize = size_of::<u32>();

type Room = [MaybeUninit<u8>];

#[inline(always)]
fn put(room: &mut Room, bytes: &[u8]) -> Option<usize> {
    memory::copy(room.get_mut(..bytes.len())?, bytes);
    Some(bytes.len())
}

/// Writes the table alone, and returns where the last part ends.
pub(super) fn put_table(room: &mut Room, parts: &Parts, size: usize) -> Option<usize> {
    let mut end = table_bytes(size);
    for distance in 1..size {
        end += parts.own(distance)?.len();
        put(room.get_mut((distance - 1) * OFFSET_BYTES..)?, &u32::try_from(end).ok()?.to_ne_bytes())?;
    }
    Some(end)
}

fn put_each(room: &mut Room, parts: &Parts, size: usize) -> Option<usize> {
    put_table(room, parts, size).filter(|&end| end <= room.len())?;
    (1..size).try_fold(table_bytes(size), |end, distance| Some(end + put(&mut room[end..], parts.own(distance)?)?))
}

pub(super) fn table_bytes(size: usize) -> usize {
    (size - 1) * OFFSET_BYTES
}

/// Where the table at the start of `all` has the part for the rank `distance` ahead.
pub(super) fn place_among(all: &[u8], distance: usize, size: usize) -> Option<Range<usize>> {
    let (ends, _) = all.get(..table_bytes(size))?.as_chunks();
    let end = |distance: usize| u32::from_ne_bytes(ends[distance - 1]) as usize;
    Some(if distance == 1 { table_bytes(size) } else { end(distance - 1) }..end(distance))
}

/// The part that [`put_each`] put there for the rank `distance` ahead.
pub(super) fn part_among(all: &[u8], distance: usize, size: usize) -> Option<&[u8]> {
    all.get(place_among(all, distance, size)?)
}

impl Call {
    /// Writes this rank's contribution and returns its length, unless the call has to go by its plan.
    #[inline(always)]
    pub(super) fn contribute(&self, member: &Member, room: &mut Room) -> Option<usize> {
        if self.vector.is_none() && self.parts.is_none() { Some(0) } else { self.contribute_data(member, room) }
    }

    #[inline(never)]
    fn contribute_data(&self, member: &Member, room: &mut Room) -> Option<usize> {
        let (rank, size, root) = (member.rank, member.size(), self.root());
        let vector = self.vector.as_ref().map_or(&[][..], Storage::as_slice);
        match (&self.reducer, self.parts.as_deref()) {
            (Some(Reducer::Kernel(_)), _) if vector.len() * size <= MOST_COMBINED_SLOTS * room.len() => {
                Grouping::of(self.algorithm).and_then(|_| put(room, vector))
            }
            (Some(_), _) => None,
            (None, None) => put(room, if rank == root { vector } else { &[] }),
            (None, Some(parts)) => match Routing::of(self) {
                Routing::ToAll => put(room, parts.own(0)?),
                Routing::ToRoot if rank != root => put(room, parts.own(member.distance_to(root))?),
                Routing::Pairwise => put_each(room, parts, size),
                Routing::FromRoot if rank == root => put_each(room, parts, size),
                Routing::ToRoot | Routing::FromRoot => Some(0),
            },
        }
    }

    /// This rank's contribution, if every other rank is to get all of it.
    pub(super) fn bytes_for_all(&self, member: &Member) -> Option<&[u8]> {
        match (&self.reducer, &self.vector, &self.parts) {
            (None, Some(vector), None) => Some(if member.rank == self.root() { vector.as_slice() } else { &[] }),
            (None, None, Some(parts)) if matches!(Routing::of(self), Routing::ToAll) => parts.own(0),
            _ => None,
        }
    }

    /// This rank's parts, if every rank gets one of them.
    pub(super) fn parts_for_others(&self) -> Option<&Parts> {
        self.parts.as_deref().filter(|_| matches!(Routing::of(self), Routing::ToAll | Routing::Pairwise))
    }

    /// This rank's parts, if every rank has one for each other.
    pub(super) fn parts_for_each(&self) -> Option<&Parts> {
        self.parts.as_deref().filter(|_| matches!(Routing::of(self), Routing::Pairwise))
    }

    /// Takes this rank's result from a board on which the call is complete.
    #[inline(always)]
    pub(in crate::collectives) fn conclude(&mut self, board: &Board, member: &Member) -> Result<()> {
        if self.vector.is_none() && self.parts.is_none() { Ok(()) } else { self.conclude_data(board, member) }
    }

    #[inline(never)]
    fn conclude_data(&mut self, board: &Board, member: &Member) -> Result<()> {
        let (rank, size, root) = (member.rank, member.size(), self.root());
        let routing = Routing::of(self);
        match (&self.reducer, &mut self.vector, &mut self.parts) {
            (&Some(Reducer::Kernel(kernel)), Some(vector), _) => {
                let (grouping, vector) = (Grouping::of(self.algorithm).expect("it was posted"), vector.as_mut_slice());
                let operands = match self.algorithm {
                    Algorithm::DoublingScan { exclusive } => rank + usize::from(!exclusive),
                    Algorithm::TreeReduce { .. } if rank != root => 0,
                    _ => size,
                };
                if operands == 0 { Ok(()) } else { Fold { board, kernel, grouping, size }.combine(vector, 0..operands) }
            }
            (_, Some(vector), _) if rank != root => match board.contribution(root) {
                bytes if !bytes.len().is_multiple_of(self.element_bytes as usize) => Err(malformed(root)),
                bytes => make_room(vector, bytes.len()).then(|| vector.extend(bytes)).ok_or_else(|| no_memory(rank)),
            },
            (_, _, Some(parts)) => (1..size).try_for_each(|distance| {
                let from = member.behind(distance);
                let part = match routing {
                    Routing::ToRoot if rank != root => return Ok(()),
                    Routing::FromRoot if from != root => return Ok(()),
                    Routing::ToAll | Routing::ToRoot => board.contribution(from),
                    _ => part_among(board.contribution(from), distance, size).ok_or_else(|| malformed(from))?,
                };
                Storage::copy_of(part).map(|part| parts.hold(distance as u32, part)).ok_or_else(|| no_memory(rank))
            }),
            _ => Ok(()),
        }
    }
}

#[cold]
pub(super) fn no_memory(rank: usize) -> Error {
    Error::new(ErrorKind::TooLarge, format!("rank {rank} has no memory for a collective's result")).with_rank(rank)
}

/// Who gives parts to whom.
#[derive(Clone, Copy)]
enum Routing {
    ToAll,
    ToRoot,
    FromRoot,
    Pairwise,
}

impl Routing {
    #[inline]
    fn of(call: &Call) -> Routing {
        match call.algorithm {
            Algorithm::Gather { .. } => Routing::ToRoot,
            Algorithm::Scatter { .. } => Routing::FromRoot,
            _ if call.signature.is(Kind::AllToAll) => Routing::Pairwise,
            _ => Routing::ToAll,
        }
    }
}

/// Where an algorithm sets its brackets. The board sets them alike, so that a sum has the same bits either way.
#[derive(Clone, Copy)]
enum Grouping {
    LeftToRight,
    /// Surplus ranks first pair up, and the rest is halved.
    Halves,
    /// In powers of two, counted from the first operand or from the last.
    FromFirst,
    FromLast,
}

impl Grouping {
    #[inline]
    fn of(algorithm: Algorithm) -> Option<Grouping> {
        match algorithm {
            Algorithm::Star => Some(Grouping::LeftToRight),
            Algorithm::Doubling => Some(Grouping::Halves),
            Algorithm::TreeReduce { .. } => Some(Grouping::FromFirst),
            Algorithm::DoublingScan { .. } => Some(Grouping::FromLast),
            _ => None,
        }
    }

    /// The first rank of the right operand, where more than two `ranks` of `size` are combined.
    fn split(self, ranks: &Range<usize>, size: usize) -> usize {
        let largest_power = 1 << (ranks.len() - 1).ilog2();
        match self {
            Grouping::LeftToRight => ranks.end - 1,
            Grouping::FromFirst => ranks.start + largest_power,
            Grouping::FromLast => ranks.end - largest_power,
            Grouping::Halves => {
                let surplus = size - (1 << size.ilog2());
                let place = |rank: usize| if rank < 2 * surplus { rank / 2 } else { rank - surplus };
                let middle = place(ranks.start).midpoint(place(ranks.end));
                middle + middle.min(surplus)
            }
        }
    }
}

struct Fold<'a> {
    board: &'a Board,
    kernel: Kernel,
    grouping: Grouping,
    size: usize,
}

impl Fold<'_> {
    #[inline(always)]
    fn operand(&self, rank: usize, len: usize) -> Result<&[u8]> {
        Some(self.board.contribution(rank)).filter(|bytes| bytes.len() == len).ok_or_else(|| malformed(rank))
    }

    /// Overwrites `result` with the combination of the vectors of `ranks`, of which there is at least one.
    ///
    /// If this rank is among them, `result` must hold its vector. Its slot would be slow to read, since the cache lines have
    /// gone to the others. That swaps some operands, which changes no [`Kernel`]'s bits.
    fn combine(&self, result: &mut [u8], ranks: Range<usize>) -> Result<()> {
        let middle = if ranks.len() > 2 { self.grouping.split(&ranks, self.size) } else { ranks.start + 1 };
        let (left, right) = (ranks.start..middle, middle..ranks.end);
        let (first, second) = if right.contains(&self.board.rank) { (right, left) } else { (left, right) };
        match first.len() {
            1 if first.start == self.board.rank => {}
            1 => result.copy_from_slice(self.operand(first.start, result.len())?),
            _ => self.combine(result, first)?,
        }
        match second.len() {
            0 => {}
            1 => (self.kernel)(result, self.operand(second.start, result.len())?),
            _ => {
                let mut rest = vec![0; result.len()];
                self.combine(&mut rest, second)?;
                (self.kernel)(result, &rest);
            }
        }
        Ok(())
    }
}
