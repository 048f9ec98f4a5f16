//! The handles and futures that users hold.
//!
//! A call starts its operation under the worker's lock and returns a future that only waits. The future keeps its
//! peer or group open, and dropping it tells the engine that nobody waits any more.

mod any_peer;
mod byte_stream;
mod call;
mod client;
mod close;
mod collective_future;
mod collectives;
mod connect;
pub(crate) mod forming;
mod group;
mod handle;
pub(crate) mod in_place;
mod inspect;
mod join;
mod listener;
mod message;
mod peer;
mod pending;
mod publisher;
mod recovery;
mod recv;
mod request;
mod scope;
mod send;
mod serve;
mod shuffle;
mod stall_report;
mod stream;
pub(crate) mod transfer;
pub(crate) mod watch;
mod window;
mod worker;

pub use byte_stream::ByteStream;
pub use call::{CallFuture, RequestStream};
pub use client::Client;
pub use close::CloseFuture;
pub use collective_future::CollectiveFuture;
pub use group::Group;
pub use inspect::{Snapshot, Stats, Waiting};
pub use join::{init, local_job};
pub use listener::{Incoming, Listener};
pub use message::{Envelope, Message, Source, TagFilter};
pub use peer::Peer;
pub use publisher::{Publisher, WhenBehind};
pub use recv::{ProbeFuture, RecvFuture, RecvIntoFuture, RecvSliceFuture};
pub use request::{ReplyFuture, Request};
pub use scope::Scope;
pub use send::SendFuture;
pub use shuffle::{ShuffleFuture, ShuffleReceiver, ShuffleSender};
pub use stream::{MessageSink, MessageStream};
pub use window::{Window, WindowFuture};
pub use worker::Worker;
