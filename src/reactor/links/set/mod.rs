//! Keeps track of which links are hot, unflushed or in need of upkeep, and passes each call on to the right one.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::conn_set::ConnSet;
use super::link::{Link, with_transport};
use crate::memory::Payload;
use crate::proto::{ConnId, Links};
use crate::transport::{Common, Context, Job, Jobs, Meter, Poller, Token, Transport};
use crate::{IoDriver, Result, shm, tcp, verbs};

#[derive(Debug)]
struct Slot {
    link: Link,
    /// Stays known after the link has gone.
    transport: Option<crate::Transport>,
    quiet_ticks: u8,
    /// Written to since the last housekeeping, and so a member of `LinkSet::tended`.
    written: bool,
    /// It is both that and hot, so that a write has no set to add it to.
    is_busy: bool,
}

impl Slot {
    fn new(link: Link) -> Slot {
        Slot { transport: link.transport(), link, quiet_ticks: 0, written: false, is_busy: false }
    }
}

/// By connection.
#[derive(Debug, Default)]
struct Slots(Vec<Slot>);

impl tcp::Table for Slots {
    fn get(&self, conn: ConnId) -> Option<&tcp::Link> {
        if let Link::Tcp(link) = &self.0[conn.index()].link { Some(link) } else { None }
    }

    fn get_mut(&mut self, conn: ConnId) -> Option<&mut tcp::Link> {
        if let Link::Tcp(link) = &mut self.0[conn.index()].link { Some(link) } else { None }
    }
}

#[derive(Debug)]
pub struct LinkSet {
    slots: Slots,
    hot: ConnSet,
    /// The link of the latest write, if that has not been flushed. A lone write needs no other record.
    last_written: Option<ConnId>,
    /// The links of earlier writes that have not been flushed.
    unflushed: ConnSet,
    /// Links that were written to, and have since been neither shrunk nor seen to deliver.
    tended: ConnSet,
    common: Common,
    sockets: tcp::Sockets,
    port: verbs::Port,
    flushes: u64,
}

/// Evaluates `$body` with `$link` bound to the [`Transport`] of `$conn`, and `$cx` to its [`Context`].
macro_rules! dispatch {
    ($set:ident, $conn:ident, |$link:ident, $cx:ident| $body:expr) => {
        match &mut $set.slots.0[$conn.index()].link {
            Link::Shm($link) => dispatch!(@call $set, $conn, $cx, shm::HotLinks($set.hot.len()), $body),
            Link::Tcp($link) => dispatch!(@call $set, $conn, $cx, $set.sockets, $body),
            Link::Verbs($link) => dispatch!(@call $set, $conn, $cx, $set.port, $body),
            Link::Loopback($link) => dispatch!(@call $set, $conn, $cx, (), $body),
            Link::Gone($link) => dispatch!(@call $set, $conn, $cx, (), $body),
        }
    };
    (@call $set:ident, $conn:ident, $cx:ident, $shared:expr, $body:expr) => {{
        let $cx = Context { conn: $conn, shared: &mut $shared, common: &mut $set.common };
        $body
    }};
}

// After the macro, which they use.
mod polling;
mod writing;

pub use polling::Alarm;

impl LinkSet {
    pub fn new(io: Option<IoDriver>) -> Result<LinkSet> {
        let poller = Poller::new().map_err(|cause| crate::Error::io("cannot start a worker", cause))?;
        Ok(LinkSet {
            slots: Slots::default(),
            hot: ConnSet::default(),
            last_written: None,
            unflushed: ConnSet::default(),
            tended: ConnSet::default(),
            common: Common { poller, meter: Meter::default(), jobs: Jobs::default() },
            sockets: tcp::Sockets::new(io)?,
            port: verbs::Port::default(),
            flushes: 0,
        })
    }

    /// `conn` must have no link.
    pub fn add(&mut self, conn: ConnId, link: Link) -> io::Result<()> {
        if self.slots.0.len() <= conn.index() {
            self.slots.0.resize_with(conn.index() + 1, || Slot::new(Link::gone(0)));
        }
        if let Some(fd) = with_transport!(&link, |link| link.descriptor()) {
            self.common.poller.add(fd, Token::Link(conn), false)?;
        }
        self.slots.0[conn.index()] = Slot::new(link);
        dispatch!(self, conn, |link, cx| link.start(cx));
        self.warm(conn);
        Ok(())
    }

    /// Drops the link of `conn`, if it has one, in constant time. Returns the payloads that it still had registered.
    #[must_use = "payloads must be dropped outside the lock"]
    pub fn remove(&mut self, conn: ConnId) -> Vec<Payload> {
        if conn.index() >= self.slots.0.len() {
            return Vec::new();
        }
        let registered = dispatch!(self, conn, |link, cx| link.stop(cx));
        let gone = Link::gone(self.backlog(conn));
        let slot = &mut self.slots.0[conn.index()];
        let old = std::mem::replace(slot, Slot { transport: slot.transport, ..Slot::new(gone) });
        if let Some(fd) = with_transport!(&old.link, |link| link.descriptor()) {
            self.common.poller.remove(fd);
        }
        self.last_written.take_if(|last| *last == conn);
        [&mut self.hot, &mut self.unflushed, &mut self.tended].into_iter().for_each(|set| set.remove(conn));
        if let Link::Loopback(link) = old.link
            && let Some(twin) = link.twin()
        {
            self.slots.0[twin.index()].link = Link::Loopback(link.into_orphan());
            self.warm(twin);
        }
        registered
    }

    /// Makes two loopback links lead to each other.
    pub fn cross_over(&mut self, [first, second]: [ConnId; 2]) {
        for (conn, twin) in [(first, second), (second, first)] {
            let Link::Loopback(link) = &mut self.slots.0[conn.index()].link else { unreachable!("it is no loopback") };
            link.lead_to(twin);
        }
    }

    /// As [`LinkSet::remove`] for every link. Also closes the RDMA port.
    #[must_use = "payloads must be dropped outside the lock"]
    pub fn remove_all(&mut self) -> Vec<Payload> {
        let registered = (0..self.slots.0.len()).flat_map(|index| self.remove(ConnId::new(index))).collect();
        self.port.close(&self.common.poller);
        registered
    }

    /// In a forked child, whose copies of the sockets would hide its parent's death.
    ///
    /// # Safety
    /// No link is used or dropped afterwards.
    pub unsafe fn close_descriptors(&self) {
        let descriptors = self.slots.0.iter().filter_map(|slot| with_transport!(&slot.link, |link| link.descriptor()));
        let descriptors = descriptors.map(|fd| fd.as_raw_fd()).chain(self.sockets.descriptor());
        // SAFETY: passed on from the caller.
        descriptors.for_each(|fd| unsafe { rustix::io::close(fd) });
    }

    pub fn fabric(&self) -> Option<Arc<dyn verbs::Fabric>> {
        self.port.fabric()
    }

    /// Takes charge of the worker's RDMA fabric, and of the ports that it has opened since the last call.
    pub fn watch_fabric(&mut self, fabric: Arc<dyn verbs::Fabric>) -> io::Result<()> {
        self.port.watch(fabric, &self.common.poller)
    }

    /// The queue pair of `conn`, if that is its link.
    fn adapter(&self, conn: ConnId) -> Option<&dyn verbs::Channel> {
        if let Link::Verbs(link) = &self.slots.0.get(conn.index())?.link { Some(link.channel()) } else { None }
    }

    pub fn poller(&self) -> &Poller {
        &self.common.poller
    }

    pub fn io_driver(&mut self) -> IoDriver {
        self.sockets.io_driver()
    }

    pub fn transport(&self, conn: ConnId) -> Option<crate::Transport> {
        self.slots.0.get(conn.index())?.transport
    }

    #[inline]
    pub fn meter(&self) -> Meter {
        self.common.meter
    }

    /// Leaves `work` for [`LinkSet::take_jobs`].
    pub fn defer(&mut self, work: impl FnOnce() + Send + 'static) {
        self.common.jobs.defer(work);
    }

    /// What must be run once the lock is free. None of it is urgent.
    pub fn take_jobs(&mut self) -> impl Iterator<Item = Job> {
        self.common.jobs.drain().chain(self.sockets.take_jobs())
    }
}
