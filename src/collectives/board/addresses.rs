//! Long parts of an all-gather or all-to-all that stay where they are, for the other ranks to read: one copy, not two.
//!
//! A rank posts its [`Origin`] and, for each distance, the address and the length of its part. The others read it piece by
//! piece: one in each round, or, if all have posted addresses, without rounds between. One more round follows the last
//! piece, and tells it that they are done.
//!
//! A rank that cannot read posts `RETREAT` in the next round. All then begin the call anew, and post no more
//! addresses. The parts of a call that has failed may be freed at any time; their proof goes first.

use std::mem::MaybeUninit;

use super::stage::{Piece, Source};
use super::{ADDRESSES, Board, Way};
use crate::collectives::call::Member;
use crate::collectives::parts::Parts;

const WORD_BYTES: usize = size_of::<u64>();
const ORIGIN_WORDS: usize = 3;
/// A piece from each rank together have about so many shares' bytes, since the worker is locked while they are read.
const MOST_SHARES_AT_ONCE: usize = 32;

/// A process, and a word that only it has at that address, for as long as it keeps its parts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub process: u64,
    pub proof_address: u64,
    pub proof: u64,
}

fn table_bytes(size: usize) -> usize {
    (ORIGIN_WORDS + 2 * (size - 1)) * WORD_BYTES
}

fn piece_bytes(member: &Member) -> usize {
    (MOST_SHARES_AT_ONCE / member.size()).max(1) * member.tuning.share_bytes
}

impl Board {
    /// The average length of `parts`, if they are long enough for a system call each, and the others could read them at all.
    pub(super) fn length_to_read(&self, parts: &Parts, member: &Member) -> Option<usize> {
        let total = (1..member.size()).map(|distance| parts.own(distance).map(<[u8]>::len)).sum::<Option<usize>>()?;
        let len = total / (member.size() - 1);
        (len >= member.tuning.shortest_read_bytes && table_bytes(member.size()) <= self.capacity_bytes).then_some(len)
    }

    pub(super) fn put_addresses(&self, parts: &Parts, member: &Member, slot: &mut [MaybeUninit<u8>]) {
        let [process, secret] = self.identity;
        let proof = (secret ^ (self.first_round as u64) << 1) | 1;
        let places = (1..member.size()).flat_map(|distance| parts.own(distance));
        let places = places.flat_map(|part| [part.as_ptr().expose_provenance() as u64, part.len() as u64]);
        let words = [process, parts.set_proof(proof), proof].into_iter().chain(places);
        slot.chunks_exact_mut(WORD_BYTES)
            .zip(words)
            .for_each(|(to, word)| _ = to.write_copy_of_slice(&word.to_ne_bytes()));
    }

    /// Whether the next pieces can be read with no round before them. Only a rank that retreats finds otherwise than the rest.
    pub(super) fn can_read_on(&self, member: &Member) -> bool {
        let has_more = |distance| {
            let slot = self.contribution(member.behind(distance));
            self.piece_at_origin(slot, distance, member).is_some_and(|piece| !piece.is_last)
        };
        self.way == Way::Addresses
            && (0..member.size()).all(|rank| self.posted_len(rank) == ADDRESSES)
            && (0..member.size()).any(has_more)
    }

    /// Of the rank `distance` behind, which has posted the addresses in `slot`. `None` if they are malformed.
    pub(super) fn piece_at_origin(&self, slot: &[u8], distance: usize, member: &Member) -> Option<Piece<'static>> {
        let (words, _) = slot.get(..table_bytes(member.size()))?.as_chunks();
        let word = |at: usize| u64::from_ne_bytes(words[at]);
        let place = |distance: usize| [0, 1].map(|at| word(ORIGIN_WORDS + 2 * (distance - 1) + at));
        let (read, [address, len]) = (self.pieces * piece_bytes(member), place(distance.max(1)));
        let left = usize::try_from(len).ok()?.saturating_sub(read);
        let source = Source::Remote {
            origin: Origin { process: word(0), proof_address: word(1), proof: word(2) },
            address: address.wrapping_add(read as u64),
            len: left.min(piece_bytes(member)),
        };
        Some(Piece { source, left, is_last: (1..member.size()).all(|distance| place(distance)[1] <= read as u64) })
    }
}
