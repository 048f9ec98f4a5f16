//! What every kind of link has in common.
//!
//! A link is an ordered, reliable stream of bytes to one peer. It implements [`Transport`], and reports what arrives
//! to a [`Receiver`]. It knows nothing of frames, of the engine, or of other links.

mod contract;
mod jobs;
mod loopback;
mod poller;
mod turn;

pub use contract::{Common, Context, Flush, Followup, Polling, Receiver, Transport, Upkeep};
pub use jobs::{Job, Jobs};
pub use loopback::Loopback;
pub use poller::{Poller, Timer, Token};
pub use turn::{COOLING_TICKS, Meter, Turn, WAKE_BATCH};
