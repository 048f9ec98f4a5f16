//! How a message is cut for a direct copy, so that its reader and the helping sender finish together.

use std::ops::Range;

/// The usual length of a piece is at most this, since the worker is locked while one is copied.
const PIECE_BYTES: usize = 512 << 10;
const PAGE_BYTES: usize = 4 << 10;
/// The number of a piece has no more bits.
pub const INDEX_BITS: u32 = 24;
/// A [`Lean`] counts such parts of a piece, and so is at most a quarter of one.
const PARTS: isize = 512;

/// By how much the first piece, which is the reader's, is shorter than the others, and the last one longer.
///
/// Reads and writes are not equally quick, and neither are cores. So the cuts creep towards the end that finishes last.
/// They must not jump, since a page that changes sides has to come out of the other core's cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lean(pub i8);

/// Which end finished its pieces last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slower {
    Reader,
    Helper,
}

impl Lean {
    pub fn handle_copy(&mut self, slower: Slower) {
        self.0 = self.0.saturating_add(if slower == Slower::Reader { 1 } else { -1 });
    }
}

/// There is an even number of them as a rule, so that two ends can take as many each.
#[derive(Clone, Copy, Debug)]
pub struct Pieces {
    len: usize,
    piece_bytes: usize,
    lean: Lean,
}

impl Pieces {
    pub fn of(len: usize, lean: Lean) -> Pieces {
        let count = len.div_ceil(PIECE_BYTES).next_multiple_of(2).clamp(2, 1 << (INDEX_BITS - 1));
        Pieces { len, piece_bytes: len.div_ceil(count).next_multiple_of(PAGE_BYTES).max(PAGE_BYTES), lean }
    }

    pub fn count(self) -> usize {
        self.len.div_ceil(self.piece_bytes)
    }

    pub fn lean(self) -> Lean {
        self.lean
    }

    /// How many may be copied at once.
    pub fn per_step(self) -> usize {
        (PIECE_BYTES / self.piece_bytes).max(1)
    }

    /// Empty beyond the last.
    pub fn bytes(self, pieces: Range<usize>) -> Range<usize> {
        let pages = (self.piece_bytes / PAGE_BYTES) as isize * isize::from(self.lean.0) / PARTS;
        let edge = |index: usize| match index {
            _ if index >= self.count() => self.len,
            0 => 0,
            _ => (index * self.piece_bytes).wrapping_sub_signed(pages * PAGE_BYTES as isize).min(self.len - 1),
        };
        edge(pieces.start)..edge(pieces.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_a_message_and_none_is_long() {
        for len in [1, 4097, 65_536, 262_144, 524_289, 1 << 20, 3_000_001, (200 << 20) + 1, 1 << 32] {
            for (lean, longest) in [(0, PIECE_BYTES), (i8::MIN, PIECE_BYTES / 4 * 5), (i8::MAX, PIECE_BYTES / 4 * 5)] {
                let pieces = Pieces::of(len, Lean(lean));
                let all: Vec<_> = (0..pieces.count()).map(|index| pieces.bytes(index..index + 1)).collect();
                assert!(all.iter().all(|piece| (1..=longest).contains(&piece.len())), "{len}, {lean}");
                assert!(all.windows(2).all(|pair| pair[0].end == pair[1].start));
                assert_eq!((all[0].start, all[all.len() - 1].end), (0, len));
            }
        }
    }

    #[test]
    fn the_cut_follows_the_speeds_of_the_two_ends() {
        let (len, mut lean) = (1 << 20, Lean::default());
        for (reader_speed, helper_speed) in [(9, 11), (11, 9), (1, 1)] {
            let cut = |lean| Pieces::of(len, lean).bytes(0..1).end;
            for _ in 0..200 {
                let is_late = cut(lean) * helper_speed > (len - cut(lean)) * reader_speed;
                lean.handle_copy(if is_late { Slower::Reader } else { Slower::Helper });
            }
            assert!(cut(lean).abs_diff(len * reader_speed / (reader_speed + helper_speed)) <= PAGE_BYTES);
        }
    }
}
