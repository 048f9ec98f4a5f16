//! Parts of arrays with several dimensions.

use super::Shape;
use crate::abi;
use crate::error::Result;

/// The indices that are taken in one dimension: blocks of `block` indices, one every `period`, from `start` up to
/// `end`.
pub struct Selection {
    len: i64,
    start: i64,
    end: i64,
    block: i64,
    period: i64,
}

impl Selection {
    /// `count` indices from `start` on, of `len`.
    pub fn range(len: i64, start: i64, count: i64) -> Result<Selection> {
        let fits = len > 0 && (0..=len).contains(&count) && (0..=len - count).contains(&start);
        ensure!(fits, ERR_ARG, "{count} elements from index {start} on do not lie within a dimension of {len}");
        Ok(Selection { len, start, end: start + count, block: len, period: len })
    }

    /// What the process at `place` gets, of `len` indices that are dealt to so many `processes`.
    pub fn dealt(len: i64, distribution: i32, block: i32, place: i64, processes: i64) -> Result<Selection> {
        ensure!(len > 0, ERR_ARG, "a dimension has {len} elements, but needs at least one");
        let given = (block != abi::DISTRIBUTE_DFLT_DARG).then_some(i64::from(block));
        let even = (len - 1) / processes + 1;
        let block = match distribution {
            abi::DISTRIBUTE_NONE => even,
            abi::DISTRIBUTE_BLOCK => given.unwrap_or(even),
            abi::DISTRIBUTE_CYCLIC => given.unwrap_or(1),
            _ => return Err(error!(ERR_ARG, "{distribution} is no distribution")),
        };
        let covers = block >= if distribution == abi::DISTRIBUTE_BLOCK { even } else { 1 };
        ensure!(covers, ERR_ARG, "{processes} blocks of {block} do not cover a dimension of {len}");
        Ok(Selection { len, start: (place * block).min(len), end: len, block, period: block * processes })
    }

    fn apply(&self, row: &Shape) -> Result<Shape> {
        let (whole, rest) = ((self.end - self.start) / self.period, (self.end - self.start) % self.period);
        let mut shape = Shape::default();
        if whole > 0 {
            shape.add_block(row.extents(self.start)?, 1, &row.vector(whole, self.block, row.extents(self.period)?)?)?;
        }
        shape.add_block(row.extents(self.end - rest)?, rest.min(self.block), row)?;
        shape.resized(0, row.extents(self.len)?)
    }
}

/// The selected elements of an array, with the extent of all of it.
pub fn select(mut dimensions: Vec<Selection>, order: i32, element: &Shape) -> Result<Shape> {
    ensure!(!dimensions.is_empty(), ERR_ARG, "an array needs at least one dimension");
    match order {
        abi::ORDER_C => dimensions.reverse(),
        abi::ORDER_FORTRAN => {}
        _ => return Err(error!(ERR_ARG, "the order is {order}, not MPI_ORDER_C or MPI_ORDER_FORTRAN")),
    }
    dimensions.iter().try_fold(element.clone(), |row, selection| selection.apply(&row))
}
