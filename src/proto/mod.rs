//! The protocol: frames, tag matching, eager and rendezvous transfer, credits, closing and news of failures.
//!
//! There is no I/O, clock or `unsafe` here. The [`Engine`] takes calls and incoming bytes, writes through [`Links`],
//! and leaves all else that must happen in its [`Outbox`].
//!
//! A message goes through `send` and `transmit` on one side, and `parse`, `message` and `receive` on the other.
//!
//! Invariants:
//! - Messages of one lane of a connection are announced, and so matched, in call order.
//! - A message belongs to the engine, not to its receive, until the receive's owner collects it.
//! - Every id that comes from the wire is looked up and its stage checked. What fails ends that one connection.
#![forbid(unsafe_code)]

#[cfg(any(test, fuzzing))]
mod audit;
mod budget;
mod close;
mod conn;
mod engine;
mod express;
pub mod handshake;
mod inspect;
mod link;
mod matching;
mod message;
mod news;
mod outbox;
mod parse;
mod parts;
mod queues;
mod receive;
mod rendezvous;
mod scope;
mod send;
mod services;
mod table;
mod transmit;
pub mod wire;

pub use close::Endpoint;
pub use conn::ConnId;
pub use engine::{Engine, Limits, Route};
pub use inspect::{PeerStats, Traffic, Unfinished, WaitKind};
pub use link::{DirectTarget, Links};
pub use outbox::{Deferred, Outbox, Owner, Request};
pub use parts::{Combine, PartEvent, Range, Target};
pub use receive::{Delivery, RecvId, Sink, Wanted};
pub use scope::ScopeId;
pub use send::{Body, Outbound, Ticket};
pub use services::context;
pub use table::Table;

/// The same `cases` in every run.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
