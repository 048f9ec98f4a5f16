//! A datatype's type map: its bytes and its bounds. Every constructor is made of [`Shape::add`] and [`Shape::resized`].

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::layout::Layout;
use super::signature::Signature;
use crate::error::Result;

/// The least and the greatest offset seen so far.
#[derive(Clone, Copy, Default)]
struct Limits {
    lower: Option<i64>,
    upper: Option<i64>,
}

impl Limits {
    fn of(range: Range<i64>) -> Limits {
        Limits { lower: Some(range.start), upper: Some(range.end) }
    }

    /// Takes in copies of `part` at the offsets from `first` to `last`; `None` on overflow.
    fn include(&mut self, part: Limits, first: i64, last: i64) -> Option<()> {
        if let Some(lower) = part.lower {
            self.lower = Some(lower.checked_add(first.min(last))?.min(self.lower.unwrap_or(i64::MAX)));
        }
        if let Some(upper) = part.upper {
            self.upper = Some(upper.checked_add(first.max(last))?.max(self.upper.unwrap_or(i64::MIN)));
        }
        Some(())
    }
}

#[derive(Clone, Default)]
pub struct Shape {
    layout: Arc<Layout>,
    signature: Arc<Signature>,
    /// Of the bytes themselves.
    data: Limits,
    /// The same with the padding of structures.
    padded: Limits,
    /// Those that were set on purpose, here or in a part. They win.
    marked: Limits,
    alignment: i64,
    /// The predefined datatype of all its data, if that is all of one.
    element: Option<i32>,
}

impl Shape {
    pub(super) fn basic(handle: i32, size: i64, alignment: i64) -> Shape {
        let (layout, signature) = (Layout::run(size as u64).into(), Signature::basic(size as u64).into());
        let data = Limits::of(0..size);
        Shape { layout, signature, data, padded: data, marked: Limits::default(), alignment, element: Some(handle) }
    }

    /// That of `MPI_LB` or `MPI_UB`.
    pub(super) fn marker(lower: Option<i64>, upper: Option<i64>) -> Shape {
        Shape { marked: Limits { lower, upper }, padded: Limits::of(0..0), ..Shape::default() }
    }

    /// The same, as the predefined datatype `handle`.
    pub(super) fn named(self, handle: i32) -> Shape {
        Shape { element: Some(handle), ..self }
    }

    /// Appends `count` copies of `part`, `stride` bytes apart, of which the first is at `offset`.
    pub fn add(&mut self, offset: i64, count: i64, stride: i64, part: &Shape) -> Result<()> {
        ensure!(count >= 0, ERR_COUNT, "a count or block length is {count}, but must not be negative");
        if count == 0 {
            return Ok(());
        }
        let mut widen = || {
            let last = (count - 1).checked_mul(stride)?.checked_add(offset)?;
            count.checked_mul(part.size() as i64)?.checked_add(self.size() as i64)?;
            self.data.include(part.data, offset, last)?;
            self.padded.include(part.padded, offset, last)?;
            self.marked.include(part.marked, offset, last)?;
            self.bounds().end.checked_sub(self.bounds().start)
        };
        widen().ok_or_else(too_large)?;
        if part.size() > 0 {
            self.element = part.element.filter(|_| self.size() == 0 || self.element == part.element);
        }
        self.alignment = self.alignment.max(part.alignment);
        Arc::make_mut(&mut self.layout).add(offset, count as u64, stride, &part.layout);
        Arc::make_mut(&mut self.signature).add(count as u64, &part.signature);
        Ok(())
    }

    /// Appends `count` adjoining copies of `part`.
    pub fn add_block(&mut self, offset: i64, count: i64, part: &Shape) -> Result<()> {
        self.add(offset, count, part.extent(), part)
    }

    /// `count` blocks of `block_len` copies each, `stride` bytes apart.
    pub fn vector(&self, count: i64, block_len: i64, stride: i64) -> Result<Shape> {
        let (mut block, mut vector) = (Shape::default(), Shape::default());
        block.add_block(0, block_len, self)?;
        vector.add(0, count, stride, &block).map(|()| vector)
    }

    /// With its extent rounded up as a C compiler would, unless its upper bound was set.
    pub fn padded(mut self) -> Shape {
        let excess = self.extent().rem_euclid(self.alignment.max(1));
        if excess > 0 {
            self.padded.upper = self.padded.upper.map(|upper| upper.saturating_add(self.alignment - excess));
        }
        self
    }

    pub fn resized(&self, lower: i64, extent: i64) -> Result<Shape> {
        let bounds = Limits::of(lower..lower.checked_add(extent).ok_or_else(too_large)?);
        Ok(Shape { marked: bounds, padded: bounds, ..self.clone() })
    }

    /// `count` extents, in bytes.
    pub fn extents(&self, count: i64) -> Result<i64> {
        count.checked_mul(self.extent()).ok_or_else(too_large)
    }

    /// In bytes, when packed.
    #[inline]
    pub fn size(&self) -> u64 {
        self.layout.size()
    }

    #[inline]
    pub fn bounds(&self) -> Range<i64> {
        self.marked.lower.or(self.padded.lower).unwrap_or(0)..self.marked.upper.or(self.padded.upper).unwrap_or(0)
    }

    #[inline]
    pub fn extent(&self) -> i64 {
        self.bounds().end - self.bounds().start
    }

    pub fn true_bounds(&self) -> Range<i64> {
        self.data.lower.unwrap_or(0)..self.data.upper.unwrap_or(0)
    }

    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    pub fn element(&self) -> Option<i32> {
        self.element
    }

    /// Where `count` adjoining copies begin, if their bytes are one run.
    #[inline]
    pub fn single_run(&self, count: u64) -> Option<i64> {
        self.layout.single_run().filter(|_| count == 1 || self.extent() == self.size() as i64)
    }

    /// Of endless adjoining copies, visits the offset and length of each run that holds these packed bytes.
    #[inline]
    pub fn for_each_run(&self, packed: Range<u64>, mut visit: impl FnMut(i64, u64) -> ControlFlow<()>) {
        if packed.is_empty() || self.size() == 0 {
            return;
        }
        let mut left = packed.end - packed.start;
        if let Some(start) = self.single_run(u64::MAX) {
            let _ = visit(start + packed.start as i64, left);
            return;
        }
        let mut visit = |offset, len: u64| {
            visit(offset, len.min(left))?;
            left = left.saturating_sub(len);
            if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let (mut copy, mut skip, extent) = (packed.start / self.size(), packed.start % self.size(), self.extent());
        while self.layout.walk(copy as i64 * extent, &mut skip, &mut visit).is_continue() {
            copy += 1;
        }
    }
}

fn too_large() -> crate::error::Error {
    error!(ERR_ARG, "the datatype would exceed the address space")
}
