//! What one rank does in one collective: rounds of sends and receives, as plain data.
//!
//! Invariants, which every algorithm keeps by going through [`ScheduleBuilder`]:
//! - Rounds are numbered alike on all ranks, and a send stands in the same round as its receive. So no plan
//!   deadlocks, even if each send waits for its receive.
//! - The first round sends to the next rank and receives from the one before. If any two ranks' calls differ, then
//!   two neighbours' calls differ, and they find out without a timer.
//! - No rank reaches the end before it has heard from every rank, directly or through others. So a call that differs
//!   somewhere succeeds nowhere.
//! - A plan knows no lengths, so one plan serves every call that picks its [`Algorithm`].

mod builder;
mod cache;
mod choice;
mod layout;
mod parts;
mod vectors;

use std::ops::Range;

use builder::ScheduleBuilder;
pub(crate) use cache::Plans;
pub(crate) use choice::{Algorithm, Tuning};
pub(crate) use layout::Layout;

/// One rank's steps. Within a round the sends come first; a round starts once the one before it has finished.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub steps: Vec<Step>,
    /// The slot lists that [`Contents::Bundle`] points into.
    pub bundles: Vec<Vec<u32>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub peer: u32,
    pub direction: Direction,
    pub contents: Contents,
    pub ends_round: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// What a message carries. Slots are those of [`Parts`](super::parts::Parts).
#[derive(Clone, Copy, Debug)]
pub(crate) enum Contents {
    /// Nothing but the call's signature. A plan that runs once for each segment sends it with the first only.
    Check,
    /// A piece of the vector's current segment. The placement matters to the receiver alone.
    Span(Span, Placement),
    /// A slot's part, unless a bundle took it.
    Part(u32),
    /// A slot's part, which the sender keeps as well.
    Copy(u32),
    /// As `Copy`, unless a bundle took it.
    CopyIfLarge(u32),
    /// The small ones among the parts in some slots, as one message.
    Bundle(u32),
}

/// The blocks `first..end` of a segment that is cut into `of` nearly equal blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    first: u32,
    end: u32,
    of: u32,
}

impl Span {
    pub const WHOLE: Span = Span { first: 0, end: 1, of: 1 };

    pub fn blocks(blocks: Range<usize>, of: usize) -> Span {
        Span { first: blocks.start as u32, end: blocks.end as u32, of: of as u32 }
    }

    pub fn block(index: usize, of: usize) -> Span {
        Span::blocks(index..index + 1, of)
    }

    /// The span's place within `segment`, cut only at multiples of `unit`.
    #[inline]
    pub fn within(self, segment: Range<usize>, unit: usize) -> Range<usize> {
        if self.of == 1 {
            return segment;
        }
        let units = (segment.len() / unit) as u128;
        let edge = |block: u32| segment.start + (units * u128::from(block) / u128::from(self.of)) as usize * unit;
        edge(self.first)..edge(self.end)
    }

    fn overlaps(self, other: Span) -> bool {
        let starts_before_end =
            |a: Span, b: Span| u64::from(a.first) * u64::from(b.of) < u64::from(b.end) * u64::from(a.of);
        starts_before_end(self, other) && starts_before_end(other, self)
    }
}

/// How a received span enters the vector.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub merge: Merge,
    pub shared_with: Sharing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Merge {
    Replace,
    /// What arrives stands for lower ranks, so it is the left operand.
    Before,
    /// What arrives stands for higher ranks.
    After,
}

/// What else in the same round touches a received span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    Nothing,
    /// It may land at once only if the round's sends have already left.
    Sends,
    /// It is merged when the round ends, in the order of the steps, so that timing cannot change a sum.
    Receives,
}
