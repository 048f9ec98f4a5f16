//! The protocol: frames, tag matching, eager and rendezvous transfer, credit, closing, and failure notices.
//!
//! There is no I/O, clock, waker or `unsafe` here. The [`Engine`] takes calls and incoming bytes, writes through
//! [`Links`], and leaves all else that must happen in its [`Output`].
//!
//! Each module uses only those above it in this table.
//!
//! | module | owns |
//! |---|---|
//! | `ids`, `wire`, `link`, `output`, `timers` and other small ones | the words that the rest is written in |
//! | `connection` | for each connection: the parser, the queues of sends, the credit, and the transfers under way |
//! | `inbound` | for each context: the posted receives and the unexpected messages; and the budget |
//! | `closing` | how a close makes sure of delivery |
//! | `peers`, `job` | the handles and the health of peers, and of a job's ranks and groups |
//! | `engine` | nothing: it routes calls and frames to the above |
//!
//! Invariants:
//! - Messages of one channel of a connection are announced, and so matched, in call order.
//! - Every id that comes from the wire is looked up and its stage checked. What fails ends that one connection.
#![forbid(unsafe_code)]

mod closing;
mod connection;
mod engine;
mod fault;
pub mod handshake;
mod ids;
mod inbound;
mod job;
mod link;
mod list;
mod output;
mod peers;
mod stats;
mod timers;
pub mod wire;

pub use connection::{Agreement, Body, Outgoing, SendTicket};
pub use engine::{Engine, Limits};
pub use ids::{ConnId, ContextId, Endpoint, GroupId, RecvId, Route, WaiterId};
pub use inbound::{Combine, Delivery, Filter, Lent, RecvTarget, Wanted};
pub use link::{AccessToken, Accessed, DirectTarget, Links, OneSided};
pub use output::{Decision, Deferred, Event, LinkAction, Owner};
pub use stats::{PeerStats, Traffic, Unfinished, WaitKind};

/// The same `cases` in every run.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
