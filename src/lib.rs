//! Async tagged messaging and collectives between processes, over shared memory, TCP and RDMA.
//!
//! | to | start with |
//! |---|---|
//! | be one of a job's ranks | [`init`], which gives a [`Group`] |
//! | answer calls, or make them | [`Listener::serve`] and [`Worker::client`] |
//! | serve or reach peers that come and go | [`Worker::listen`] and [`Worker::connect`], which give a [`Peer`] |
//! | change a setting | [`Worker::builder`] |
//!
//! ```
//! use tagwire::{Op, Source};
//!
//! #[tokio::main]
//! async fn main() -> tagwire::Result<()> {
//!     let world = tagwire::init().await?; // from the launcher's environment; alone, a group of one
//!     world.send((world.rank() + 1) % world.size(), 7, "hello").await?;
//!     let message = world.recv(Source::Any, 7).await?;
//!     let total = world.all_reduce(vec![message.len()], Op::Sum).await?;
//!     assert_eq!(total[0], 5 * world.size());
//!     world.close().await
//! }
//! ```
//!
//! A call starts its operation, and its future only waits; so a disabled `select!` branch still makes its call. Futures
//! work on any executor, and dropping one loses no message. The manual is in the package's `docs` folder.

mod api;
mod availability;
mod bootstrap;
mod collectives;
mod config;
mod error;
mod fork;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
#[doc(hidden)]
pub mod internals;
mod memory;
mod panics;
mod proto;
mod reactor;
mod services;
mod setup;
mod shm;
mod signals;
#[cfg(test)]
mod sim;
mod tcp;
mod tls;
mod transport;
mod verbs;
#[cfg(test)]
mod wire_v1;
#[cfg(test)]
mod wire_v2;

pub use api::{ByteStream, CallFuture, Incoming, MessageSink, MessageStream, ReplyFuture, Request, RequestStream};
pub use api::{Client, Publisher, WhenBehind};
pub use api::{
    CloseFuture, Envelope, Group, Listener, Message, Peer, ProbeFuture, RecvFuture, RecvIntoFuture, SendFuture, Source,
    TagFilter, Worker, init, local_job,
};
pub use api::{CollectiveFuture, ShuffleFuture, ShuffleReceiver, ShuffleSender};
pub use api::{RecvSliceFuture, Scope, Window, WindowFuture};
pub use api::{Snapshot, Stats, Waiting};
#[doc(no_inline)]
pub use bytemuck::Pod;
#[doc(no_inline)]
pub use bytes::{Bytes, BytesMut};
pub use collectives::{Op, Reduction};
pub use config::{Builder, IoDriver, Spin, Transport};
pub use error::{Error, ErrorKind, Result};
pub use memory::{Buffer, Element, Payload, RecvBuffer};
pub use proto::{PeerStats, Traffic, WaitKind};
pub use reactor::block_on;
#[cfg(feature = "tls")]
#[doc(no_inline)]
pub use rustls::pki_types::{CertificateDer, PrivateKeyDer};
pub use verbs::PortStats;

/// Compiles and runs the manual's examples.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/services.md")]
    struct Services;
    #[doc = include_str!("../docs/peers.md")]
    struct Peers;
    #[cfg(feature = "tls")]
    #[doc = include_str!("../docs/security.md")]
    struct Security;
    #[doc = include_str!("../docs/collectives.md")]
    struct Collectives;
    #[doc = include_str!("../docs/windows.md")]
    struct Windows;
    #[doc = include_str!("../docs/settings.md")]
    struct Settings;
}
