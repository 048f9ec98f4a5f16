//! The handles and futures that users hold.
//!
//! A call starts its operation under the worker's lock and returns a future that only waits. The future keeps its
//! peer or group open, and dropping it tells the engine that nobody waits any more.

mod close;
mod collective_future;
mod collectives;
mod connect;
mod group;
mod handle;
mod listener;
mod message;
mod peer;
mod recv;
mod send;
mod shuffle;
mod worker;

pub use close::CloseFuture;
pub use collective_future::CollectiveFuture;
pub use connect::init;
pub use group::Group;
pub use listener::Listener;
pub use message::{Envelope, Message, Source, TagFilter};
pub use peer::Peer;
pub use recv::{ProbeFuture, RecvFuture, RecvIntoFuture};
pub use send::SendFuture;
pub use shuffle::{ShuffleFuture, ShuffleReceiver, ShuffleSender};
pub use worker::Worker;
