//! Async tagged messaging between processes.

mod api;
mod availability;
mod bootstrap;
mod collectives;
mod config;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
#[doc(hidden)]
pub mod internals;
mod memory;
mod proto;
mod reactor;
mod setup;
mod shm;
#[cfg(test)]
mod sim;
mod tcp;
mod verbs;
#[cfg(test)]
mod wire_v1;

pub use api::{ByteStream, CallFuture, Incoming, MessageSink, MessageStream, ReplyFuture, Request, RequestStream};
pub use api::{
    CloseFuture, Envelope, Group, Listener, Message, Peer, ProbeFuture, RecvFuture, RecvIntoFuture, SendFuture, Source,
    TagFilter, Worker, init,
};
pub use api::{CollectiveFuture, ShuffleFuture, ShuffleReceiver, ShuffleSender};
pub use api::{Snapshot, Stats, Waiting};
pub use collectives::{Op, Reduction};
pub use config::{Builder, IoDriver, Transport};
pub use error::{Error, ErrorKind, Result};
pub use memory::{Buffer, Element, Payload, RecvBuffer};
pub use proto::{PeerStats, Traffic, WaitKind};
