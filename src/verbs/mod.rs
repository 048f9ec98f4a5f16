//! The RDMA link: reliable connections over InfiniBand or RoCE, through a libibverbs that is loaded at run time.
//!
//! A worker has one [`Fabric`], with the queues that all its connections share, and a [`Link`] for each peer. Both are
//! behind traits, so that the rest of the crate is the same with and without the features `verbs` and
//! `verbs-bundled`. `adapter` owns the library's objects; `link` builds streams from them.
//!
//! The handshake's socket stays open and silent beside each queue pair, which by itself would never tell a reader
//! that its peer has died.

#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
mod adapter;
#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
mod link;
mod port;
mod report;
mod transport;

use std::{fmt::Debug, io, net::IpAddr, os::fd::BorrowedFd, sync::Arc};

pub use port::Port;
pub use report::PortReport;
use tokio::sync::oneshot;
pub use transport::Link;

#[cfg(not(any(feature = "verbs", feature = "verbs-bundled")))]
pub use self::absent::{open, survey};
#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
pub use self::link::{open, survey};
use crate::{
    memory::{Payload, Storage, WindowMemory},
    proto::{AccessToken, Accessed, ConnId, OneSided, wire::Remote},
};

/// In a build without RDMA, how to get it.
pub const NOT_BUILT: Option<&str> = if cfg!(any(feature = "verbs", feature = "verbs-bundled")) {
    None
} else {
    Some("tagwire was built without it; turn on the feature `verbs`, or with libclang 16 or later `verbs-bundled`")
};

/// `TAGWIRE_DEVICES`: names, each perhaps with a port. An empty list allows all.
pub type Wishes = [(String, Option<u8>)];

/// What has happened on a connection.
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-bundled")), expect(dead_code, reason = "nothing reports"))]
pub enum Event<'a> {
    /// The stream's next bytes.
    Bytes(&'a [u8]),
    /// The read with this id has filled its storage.
    Fetched(u64, Storage),
    /// An access to the peer's window has ended.
    Accessed(AccessToken, Accessed),
    /// There is room to write again.
    Room,
    /// Nothing more will come, for this reason.
    Lost(&'a str),
}

/// A worker's RDMA port. Errors are reasons with their remedy.
pub trait Fabric: Debug + Send + Sync {
    /// Starts a connection, and returns the card that the peer needs. `reached_at` is our address on the socket.
    fn begin(self: Arc<Self>, reached_at: Option<IpAddr>) -> Result<(Box<dyn Channel>, Vec<u8>), String>;

    /// Handles one batch of completions, and says whether there was anything. When idle it makes no system call.
    fn poll(&self, report: &mut dyn FnMut(ConnId, Event<'_>)) -> bool;

    /// Shows each descriptor, with its number. Call [`Fabric::wake`] with that whenever it is readable.
    fn descriptors(&self, visit: &mut dyn FnMut(u64, BorrowedFd<'_>) -> io::Result<()>) -> io::Result<()>;

    /// Makes the next completion show on a descriptor. Earlier ones do not, so poll once more before sleeping.
    fn arm(&self);

    fn wake(&self, descriptor: u64);

    /// Ends the registrations of memory that the pool has given up.
    fn trim(&self);

    /// Whether the device has failed. Holding on to it would keep the kernel from removing it.
    fn is_broken(&self) -> bool;
}

/// A queue pair of a [`Fabric`]. After the three steps of set-up, its methods are those of
/// [`Links`](crate::proto::Links).
pub trait Channel: Debug + Send + Sync {
    fn connect(&self, card: &[u8]) -> Result<(), String>;

    /// Sends a probe to the peer, which must have connected, and tells whether its adapter acknowledged it.
    fn prove(&self) -> oneshot::Receiver<Result<(), String>>;

    /// Lets the peer send. Events are reported for `conn`.
    fn attach(&self, conn: ConnId);

    /// If it does not take all, [`Event::Room`] follows.
    fn write(&self, head: &[u8], body: &[u8]) -> usize;

    /// Leaves no backlog.
    fn flush(&self);

    fn backlog(&self) -> usize;

    fn undelivered(&self) -> usize;

    /// A trusted peer gets the lasting key of a pool block; any other key ends with its transfer.
    fn register(&self, id: u64, payload: Payload, is_trusted: bool) -> Result<Remote, Payload>;

    fn deregister(&self, id: u64) -> Option<Payload>;

    fn fetch(&self, id: u64, at: Remote, len: usize, storage: Storage) -> Result<(), Storage>;

    fn register_window(&self, context: u64, memory: &Arc<WindowMemory>) -> Option<Remote>;

    fn deregister_window(&self, context: u64);

    fn access(&self, token: AccessToken, at: Remote, what: OneSided) -> Result<(), OneSided>;

    /// Returns every payload that the queue pair still has.
    fn deregister_all(&self) -> Vec<Payload>;

    /// Ends all traffic. What had arrived is reported, and then the loss.
    fn stop(&self, why: &str);
}

#[cfg(not(any(feature = "verbs", feature = "verbs-bundled")))]
mod absent {
    use super::{Arc, Fabric, NOT_BUILT, PortReport, Wishes};

    pub fn open(_: &Wishes) -> Result<Arc<dyn Fabric>, String> {
        Err(NOT_BUILT.unwrap_or_default().into())
    }

    pub fn survey(_: &Wishes) -> Vec<PortReport> {
        Vec::new()
    }
}
