//! Collectives: each algorithm as a plan of sends, receives and reductions, and the runner that carries plans out.
//!
//! All I/O, and all time that decides what ranks exchange, comes through [`Segments`]. A call is checked and packed in
//! `call`, queued by `runner`, and stepped through its `plan` by `execution`, whose messages `port` hands to the engine.
//! On one host, most calls go by the `board` instead.
//!
//! Invariants:
//! - A group's calls run one after another, so messages between two ranks pair up by their order alone. Each carries
//!   its call's `signature`, and is taken only by a call with the same one.
//! - The order in which operands are combined depends on ranks, placement and length, never on timing.
//! - No code of a user's runs here under the worker's lock: functions and destructors become [`DeferredWork`].

mod board;
mod call;
mod execution;
mod flat;
mod kernels;
mod parts;
mod plan;
mod port;
mod reduction;
mod runner;
mod shuffle;
mod signature;
mod split;
#[cfg(test)]
mod tests;
pub(crate) mod window;

pub(crate) use board::{Origin, SegmentName, Segments};
pub(crate) use call::{Call, Member};
pub(crate) use parts::Parts;
pub(crate) use plan::Layout;
#[cfg(test)]
pub(crate) use plan::Tuning;
pub use reduction::{BuiltIn, Op, Reduction};
pub(crate) use runner::{CallId, Computed, DeferredWork, Purpose, Runner};
pub(crate) use shuffle::ShuffleId;
pub(crate) use signature::{Kind, Signature};
#[cfg(test)]
pub(crate) use tests::system::Refusing;
