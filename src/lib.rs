//! Async tagged messaging between processes.

mod api;
mod collectives;
mod config;
mod error;
mod memory;
mod proto;
mod reactor;
mod shm;
mod tcp;
mod verbs;

pub use api::{
    CloseFuture, Envelope, Group, Message, Peer, ProbeFuture, RecvFuture, RecvIntoFuture, SendFuture, Source,
    TagFilter, Worker,
};
pub use api::{CollectiveFuture, ShuffleFuture, ShuffleReceiver, ShuffleSender};
pub use collectives::{Op, Reduction};
pub use config::{Builder, IoDriver, Transport};
pub use error::{Error, ErrorKind, Result};
pub use memory::{Element, Payload, RecvBuffer};
