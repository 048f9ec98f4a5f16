//! The RDMA link: reliable connections over InfiniBand or RoCE, through a libibverbs that is loaded at run time.
//!
//! A worker has one [`Fabric`], with the ports that all its connections share, and a [`Link`] for each peer. Both are
//! behind traits, so that the rest of the crate is the same with and without the features `verbs` and
//! `verbs-bundled`. `adapter` owns the library's objects; `link` builds streams from them.
//!
//! The handshake's socket stays open and silent beside each queue pair, which by itself would never tell a reader
//! that its peer has died.

#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
mod adapter;
mod history;
#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
mod link;
pub mod pairing;
mod port;
mod report;
mod stats;
mod transport;

use std::{any::Any, fmt::Debug, io, net::IpAddr, sync::Arc};

pub use history::{History, Way};
pub use port::Port;
pub use report::PortReport;
pub use stats::PortStats;
use tokio::sync::oneshot;
pub use transport::Link;

#[cfg(not(any(feature = "verbs", feature = "verbs-bundled")))]
pub use self::absent::{lacking_setting, obstacle, open, survey};
#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
pub use self::link::{lacking_setting, obstacle, open, survey};
use crate::{
    memory::{Payload, Storage, WindowMemory, pool::Pool},
    proto::{AccessToken, Accessed, ConnId, OneSided, wire::Remote},
    transport::Poller,
};

/// In a build without RDMA, how to get it.
pub const NOT_BUILT: Option<&str> = if cfg!(any(feature = "verbs", feature = "verbs-bundled")) {
    None
} else {
    Some("tagwire was built without it; turn on the feature `verbs`, or with libclang 16 or later `verbs-bundled`")
};

/// What has happened on a connection.
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-bundled")), expect(dead_code, reason = "nothing reports"))]
pub enum Event<'a> {
    /// The stream's next bytes.
    Bytes(&'a [u8]),
    /// The registration with this id, which took a while, has ended.
    Registered(u64, Result<Remote, Payload>),
    /// The read with this id has filled its storage, or has left it empty for lack of a registration.
    Fetched(u64, Storage),
    /// An access to the peer's window has ended.
    Accessed(AccessToken, Accessed),
    /// There is room to write again.
    Room,
    /// Something takes a slower way, as this line for the log says.
    Fallback(String),
    /// Nothing more will come, for this reason.
    Lost(&'a str),
}

/// This end of a queue pair that is to be made.
#[derive(Clone, Debug, Default)]
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-bundled")), expect(dead_code, reason = "none is made"))]
pub struct Choice {
    /// The name on a [`PortCard`](pairing::PortCard).
    pub port: String,
    /// `None`: the best that the peer has too.
    pub gid_class: Option<u8>,
    /// `None`: the port's first.
    pub partition: Option<u16>,
    /// Our address on the socket.
    pub reached_at: Option<IpAddr>,
    /// See [`History::spread`].
    pub spread: usize,
}

/// A worker's RDMA ports, each opened when a connection first needs it. Errors are reasons with their remedy.
pub trait Fabric: Debug + Send + Sync {
    /// Those that can be used, the best first. Equal ones are rotated by `spread`.
    fn ports(&self, spread: usize) -> Result<Vec<pairing::PortCard>, String>;

    /// Starts a connection, and returns the address that the peer needs. [`Fabric::watch`] must follow.
    fn begin(self: Arc<Self>, choice: &Choice) -> Result<(Box<dyn Channel>, Vec<u8>), String>;

    /// Adds to `poller` the descriptors that are not in it yet. Call [`Fabric::wake`] with the number of any that is readable.
    fn watch(&self, poller: &Poller) -> io::Result<()>;

    fn unwatch(&self, poller: &Poller);

    /// Handles one batch of completions, and says whether there was anything. When idle it makes no system call.
    fn poll(&self, report: &mut dyn FnMut(ConnId, Event<'_>)) -> bool;

    /// Makes the next completion show on a descriptor. Earlier ones do not, so poll once more before sleeping.
    fn arm(&self);

    fn wake(&self, descriptor: u64);

    /// Closes the ports that have failed. Holding on to one would keep the kernel from removing its device.
    fn close_broken(&self, poller: &Poller);

    /// Whether more memory stays registered than an idle worker keeps, so that it needs a [`Fabric::trim`] now and then.
    fn is_oversized(&self) -> bool;

    fn trim(&self);

    fn stats(&self) -> Vec<PortStats>;
}

/// The step of set-up that may block for seconds.
pub type Routing = Box<dyn FnOnce() -> Result<(), String> + Send>;

/// A connection of a [`Fabric`]. After set-up, its methods are those of [`Links`](crate::proto::Links).
pub trait Channel: Any + Debug + Send + Sync {
    /// Returns what points the queue pair at the peer's.
    fn route(&self, address: &[u8]) -> Result<Routing, String>;

    /// Sends a probe to the peer, which must have done so too, and tells whether its adapter acknowledged it.
    fn prove(&self) -> oneshot::Receiver<Result<(), String>>;

    /// Takes over a proven channel on another port, which then does half of each long read.
    fn add_rail(&self, other: Box<dyn Channel>);

    /// The peer may keep the keys of the library's own memory, that of `pool` included.
    fn trust(&self, pool: &Pool);

    /// Lets the peer send. Events are reported for `conn`.
    fn attach(&self, conn: ConnId);

    /// If it does not take all, [`Event::Room`] follows.
    fn write(&self, head: &[u8], body: &[u8]) -> usize;

    /// Leaves no backlog.
    fn flush(&self);

    fn backlog(&self) -> usize;

    fn undelivered(&self) -> usize;

    /// Whether reading `payload` costs less than copying it through the stream.
    fn is_worth_reading(&self, payload: &Payload) -> bool;

    fn is_registered(&self, payload: &Payload) -> bool;

    fn stage(&self, bytes: &[u8]) -> Option<Payload>;

    fn register(&self, id: u64, payload: Payload) -> Result<Option<Remote>, Payload>;

    fn deregister(&self, id: u64, taken: bool) -> Option<Payload>;

    fn fetch(&self, id: u64, at: Remote, len: usize, storage: Storage) -> Result<(), Storage>;

    fn register_window(&self, context: u64, memory: &Arc<WindowMemory>) -> Option<Remote>;

    fn deregister_window(&self, context: u64);

    fn access(&self, token: AccessToken, at: Remote, what: OneSided) -> Result<(), OneSided>;

    /// Ends all traffic. What had arrived is reported, and then the loss.
    fn stop(&self, why: &str);
}

#[cfg(not(any(feature = "verbs", feature = "verbs-bundled")))]
mod absent {
    use super::{Arc, Fabric, NOT_BUILT, PortReport};
    use crate::config::Config;

    pub fn open(_: &Config) -> Result<Arc<dyn Fabric>, String> {
        Err(NOT_BUILT.unwrap_or_default().into())
    }

    pub fn obstacle(_: &Config) -> Option<String> {
        NOT_BUILT.map(String::from)
    }

    pub fn lacking_setting(_: &Config) -> Option<String> {
        None
    }

    pub fn survey(_: &Config) -> Vec<PortReport> {
        Vec::new()
    }
}
