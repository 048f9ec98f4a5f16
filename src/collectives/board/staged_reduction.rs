//! A long all-reduce over the stage, in one pass over the vector.
//!
//! Each rank reduces one block, and has a cell for every block in its share. In round `k` it puts piece `k` of each
//! other block into that block's cell, and the finished piece `k - 1` of its own into its own. The blocks, and the order
//! of their operands, are those of [`Algorithm::Ring`], so a sum has the same bits either way.

use std::borrow::Cow;
use std::ops::Range;
use std::ptr::NonNull;

use super::Board;
use crate::collectives::call::{Call, Member};
use crate::collectives::kernels::Kernel;
use crate::collectives::plan::{Algorithm, Span};
use crate::collectives::reduction::Reducer;

/// How a vector is cut: into segments, each of those into blocks, and each of those into pieces.
pub(super) struct Cuts {
    kernel: Kernel,
    size: usize,
    vector_bytes: usize,
    segment_bytes: usize,
    cell_bytes: usize,
    element_bytes: usize,
    /// Of each block: in a whole segment, and in all segments together.
    pieces_in_segment: usize,
    piece_count: usize,
}

impl Cuts {
    /// `None` for any other call.
    pub fn of(call: &Call, member: &Member, share_bytes: usize) -> Option<Cuts> {
        let (Algorithm::Ring, &Some(Reducer::Kernel(kernel))) = (call.algorithm, &call.reducer) else { return None };
        let (size, element_bytes) = (member.size(), call.element_bytes as usize);
        let vector_bytes = call.vector.as_ref()?.as_slice().len();
        let segment_bytes = call.algorithm.segment_bytes(size, member.tuning)?.next_multiple_of(element_bytes);
        let cell_bytes = Some(share_bytes / size.next_power_of_two()).filter(|&it| it >= element_bytes)?;
        // Those of the longest block.
        let pieces_in = |bytes: usize| (bytes.div_ceil(size * element_bytes) * element_bytes).div_ceil(cell_bytes);
        let pieces_in_segment = pieces_in(segment_bytes);
        let piece_count = vector_bytes / segment_bytes * pieces_in_segment + pieces_in(vector_bytes % segment_bytes);
        Some(Cuts {
            kernel,
            size,
            vector_bytes,
            segment_bytes,
            cell_bytes,
            element_bytes,
            pieces_in_segment,
            piece_count,
        })
    }

    /// Its place in the vector, counting on through the segments. Empty for `None`, and beyond the last.
    fn piece(&self, block: usize, number: Option<usize>) -> Range<usize> {
        let Some(number) = number.filter(|&number| number < self.piece_count) else { return 0..0 };
        let per_segment = self.pieces_in_segment;
        let start = number / per_segment * self.segment_bytes;
        let segment = start..self.vector_bytes.min(start + self.segment_bytes);
        let block = Span::block(block, self.size).within(segment, self.element_bytes);
        let edge = |index: usize| block.end.min(block.start + index * self.cell_bytes);
        edge(number % per_segment)..edge(number % per_segment + 1)
    }
}

impl Board {
    /// The `len` bytes that `rank` has for `block` in this round. A call's first and last rounds leave cells empty, so
    /// the blocks take turns at them.
    fn cell(&self, cuts: &Cuts, member: &Member, rank: usize, block: usize, len: usize) -> NonNull<[u8]> {
        let lap = self.lap();
        let start = (block + lap) % cuts.size * cuts.cell_bytes;
        self.on_stage(member, rank, start..start + cuts.cell_bytes, len, lap / cuts.size)
    }

    pub(super) fn put_operands(&mut self, cuts: &Cuts, call: &Call, member: &Member) {
        let vector = call.vector.as_ref().expect("it was cut").as_slice();
        for block in 0..cuts.size {
            let piece = cuts.piece(block, self.pieces.checked_sub(usize::from(block == self.rank)));
            let cell = self.cell(cuts, member, self.rank, block, piece.len());
            // SAFETY: the cell lies in this rank's share.
            unsafe { self.put(cell, &vector[piece]) };
        }
    }

    /// Says whether the result is whole.
    pub(super) fn take_operands(&self, cuts: &Cuts, call: &mut Call, member: &Member) -> bool {
        let vector = call.vector.as_mut().expect("it was cut").as_mut_slice();
        // SAFETY: every rank has posted, and leaves its share alone until this one has posted again.
        let cell = |rank, block: usize, len| unsafe { self.cell(cuts, member, rank, block, len).as_ref() };
        let others = (1..cuts.size).rev().map(|distance| member.behind(distance));
        for rank in others.clone() {
            let finished = &mut vector[cuts.piece(rank, self.pieces.checked_sub(1))];
            finished.copy_from_slice(cell(rank, rank, finished.len()));
        }
        let own = &mut vector[cuts.piece(self.rank, Some(self.pieces))];
        if !own.is_empty() {
            let mut operands = others.map(|rank| cell(rank, self.rank, own.len()));
            let mut sum = Cow::from(operands.next().expect("there are other ranks"));
            operands.for_each(|operand| (cuts.kernel)(sum.to_mut(), operand));
            (cuts.kernel)(own, &sum);
        }
        self.pieces == cuts.piece_count
    }
}
