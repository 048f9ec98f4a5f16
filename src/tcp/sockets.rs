//! What a worker's TCP links share, and how many of them are read or flushed in one batch.
//!
//! Sockets are cold as a rule: the poller says which are ready. One that keeps being the only one is taken out of the
//! poller and read directly, which saves a system call for each message here, and a wake-up in the sender's kernel.
//! Many that are busy at once may leave the poller too, for a [`Multishot`] receive each.

use std::os::fd::RawFd;

use super::driver::{Driver, Op};
use super::multishot::Multishot;
use super::stream::Link;
use crate::proto::{ConnId, DirectTarget};
use crate::transport::{Common, Job, Receiver};
use crate::{IoDriver, Result};

/// The first read of a socket is short, so that most of a large body can go straight to its buffer.
const FIRST_READ_BYTES: usize = 4 << 10;
/// The same for a socket that is read by itself. A body of 16 KiB fits, since a second read would cost more than its copy.
const LONE_READ_BYTES: usize = 17 << 10;
/// The sockets that one system call reads or flushes.
pub const BATCH: usize = 32;
const SCRATCH_BYTES: usize = BATCH * FIRST_READ_BYTES;
/// A socket gets this many reads in a turn.
const TURN_READS: usize = 4;
/// A socket turns hot after this many events in a row.
const STREAK: u32 = 8;
/// The poller is asked in every pass for this many ticks after a cold socket's traffic.
const BUSY_TICKS: u8 = 10;

/// Finds the TCP link of a connection, if it has one.
pub trait Table {
    fn get(&self, conn: ConnId) -> Option<&Link>;

    fn get_mut(&mut self, conn: ConnId) -> Option<&mut Link>;
}

#[derive(Debug)]
pub struct Sockets {
    pub(super) driver: Driver,
    pub(super) multishot: Multishot,
    /// Allocated on first use. The receiver keeps what it needs, so all links share it.
    scratch: Vec<u8>,
    readable: Vec<ConnId>,
    unflushed: Vec<ConnId>,
    /// The socket that was last the only readable one, and how many times in a row.
    streak: (ConnId, u32),
    /// The socket that is read directly. There is at most one, since it costs a system call in every pass.
    hot: Option<ConnId>,
    busy_ticks: u8,
}

impl Sockets {
    pub fn new(io: Option<IoDriver>) -> Result<Sockets> {
        Ok(Sockets {
            driver: Driver::new(io)?,
            multishot: Multishot::default(),
            scratch: Vec::new(),
            readable: Vec::new(),
            unflushed: Vec::new(),
            streak: (ConnId::new(0), 0),
            hot: None,
            busy_ticks: 0,
        })
    }

    pub fn io_driver(&mut self) -> IoDriver {
        self.driver.kind()
    }

    /// What keeps sockets open, besides their own descriptors.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.multishot.descriptor()
    }

    /// The driver's log events.
    pub fn take_jobs(&mut self) -> impl Iterator<Item = Job> {
        self.driver.take_jobs()
    }

    #[inline]
    pub(super) fn expect_traffic(&mut self) {
        self.busy_ticks = BUSY_TICKS;
    }

    /// Whether traffic is expected on a cold socket.
    #[inline]
    pub fn are_busy(&self) -> bool {
        self.busy_ticks > 0
    }

    /// Whether a socket is read directly.
    #[inline]
    pub fn has_hot(&self) -> bool {
        self.hot.is_some()
    }

    /// A tick has passed.
    pub fn age(&mut self, links: &mut impl Table, common: &Common, receiver: &mut impl Receiver) {
        self.busy_ticks = self.busy_ticks.saturating_sub(1);
        self.multishot.handle_tick(links, common, receiver);
    }

    /// Sees that the poller watches every cold socket.
    pub fn arm(&mut self, links: &mut impl Table, common: &Common, receiver: &mut impl Receiver) {
        self.rest();
        self.multishot.arm(links, common, receiver);
    }

    /// No more traffic is expected on cold sockets.
    fn rest(&mut self) {
        (self.busy_ticks, self.streak.1) = (0, 0);
    }

    /// `conn` is no longer read directly, if it was.
    pub(super) fn cool(&mut self, conn: ConnId) {
        self.hot.take_if(|hot| *hot == conn);
    }

    pub(super) fn queue_read(&mut self, conn: ConnId) {
        self.readable.push(conn);
    }

    pub(super) fn queue_flush(&mut self, conn: ConnId) {
        self.unflushed.push(conn);
    }

    /// Reads one socket for a turn.
    pub(super) fn read(&mut self, link: &mut Link, conn: ConnId, common: &mut Common, receiver: &mut impl Receiver) {
        self.read_from(if link.is_encrypted() { SCRATCH_BYTES } else { LONE_READ_BYTES }, link, conn, common, receiver);
    }

    /// The first read is of up to `step` bytes, unless a body has a place of its own.
    fn read_from(
        &mut self,
        mut step: usize,
        link: &mut Link,
        conn: ConnId,
        common: &mut Common,
        receiver: &mut impl Receiver,
    ) {
        let Sockets { driver, scratch, .. } = self;
        for _ in 0..TURN_READS {
            common.meter.count_system_calls(1);
            let (wanted, read, direct) =
                match receiver.direct_target(conn, FIRST_READ_BYTES).filter(|_| !link.is_encrypted()) {
                    Some(target) => (target.len(), link.receive(driver, target), true),
                    None => (step, link.receive(driver, DirectTarget::Overwrite(&mut scratch[..step])), false),
                };
            let count = match read {
                Ok(0) => return,
                Ok(count) => count,
                Err(cause) => return receiver.handle_link_end(conn, &cause),
            };
            if direct {
                common.meter.count_bytes(count);
                return receiver.handle_direct(conn, count);
            }
            pass_on(link, conn, &scratch[..count], common, receiver);
            if count < wanted {
                return;
            }
            step = SCRATCH_BYTES;
        }
    }

    /// Reads sockets that have a multishot receive, if it is their turn. Says whether any had something.
    #[inline]
    pub fn read_multishot(
        &mut self,
        links: &mut impl Table,
        common: &mut Common,
        receiver: &mut impl Receiver,
    ) -> bool {
        let has_read = self.multishot.is_in_use() && self.multishot.read(links, common, receiver);
        if has_read {
            (self.busy_ticks, self.streak.1) = (BUSY_TICKS, 0);
        }
        has_read
    }

    /// Reads the sockets that the poller found readable. Returns the one that has turned hot, if any.
    pub fn read_ready(
        &mut self,
        links: &mut impl Table,
        common: &mut Common,
        receiver: &mut impl Receiver,
    ) -> Option<ConnId> {
        let is_crowd = self.multishot.handle_poll(self.readable.len()) && self.driver.kind() == IoDriver::Uring;
        if self.readable.is_empty() {
            return None;
        }
        if self.scratch.is_empty() {
            self.scratch = vec![0; SCRATCH_BYTES];
        }
        if let [conn] = self.readable[..]
            && !is_crowd
        {
            self.readable.clear();
            let link = links.get_mut(conn)?;
            self.read(link, conn, common, receiver);
            return self.extend_streak(link, conn, common);
        }
        self.streak.1 = 0;
        let mut ready = std::mem::take(&mut self.readable);
        ready.retain(|&conn| {
            let in_body = receiver.direct_target(conn, FIRST_READ_BYTES).is_some();
            if in_body && let Some(link) = links.get_mut(conn) {
                self.read(link, conn, common, receiver);
                if is_crowd {
                    self.multishot.handle_read(conn, usize::MAX);
                }
            }
            !in_body
        });
        ready.chunks(BATCH).for_each(|batch| self.read_batch(batch, is_crowd, links, common, receiver));
        ready.clear();
        self.readable = ready;
        None
    }

    fn read_batch(
        &mut self,
        batch: &[ConnId],
        is_crowd: bool,
        links: &mut impl Table,
        common: &mut Common,
        receiver: &mut impl Receiver,
    ) {
        let Sockets { driver, multishot, scratch, .. } = self;
        let members = || batch.iter().filter_map(|&conn| Some((conn, links.get(conn)?)));
        let places = scratch.chunks_mut(FIRST_READ_BYTES);
        let mut ops: Vec<_> = members().zip(places).map(|((_, link), place)| Op::recv(link.socket(), place)).collect();
        driver.run(&mut ops);
        let outcomes: Vec<_> = ops.iter().map(Op::outcome).collect();
        let mut unfinished = Vec::new();
        let conns: Vec<_> = members().map(|(conn, _)| conn).collect();
        for ((conn, outcome), place) in conns.into_iter().zip(outcomes).zip(scratch.chunks(FIRST_READ_BYTES)) {
            let link = links.get_mut(conn).expect("it was just read");
            match link.received(outcome) {
                Ok(count) => {
                    pass_on(link, conn, &place[..count], common, receiver);
                    if is_crowd {
                        multishot.handle_read(conn, count);
                    }
                    unfinished.extend((count == place.len()).then_some(conn));
                }
                Err(cause) => receiver.handle_link_end(conn, &cause),
            }
        }
        common.meter.count_system_calls(batch.len());
        for conn in unfinished {
            if let Some(link) = links.get_mut(conn) {
                self.read_from(SCRATCH_BYTES, link, conn, common, receiver);
            }
        }
    }

    fn extend_streak(&mut self, link: &mut Link, conn: ConnId, common: &Common) -> Option<ConnId> {
        self.streak = (conn, if self.streak.0 == conn { self.streak.1.saturating_add(1) } else { 1 });
        if self.streak.1 < STREAK || self.hot.is_some() {
            return None;
        }
        link.unwatch(&common.poller);
        self.rest();
        self.hot = Some(conn);
        self.hot
    }

    /// Whether any link waits for [`Sockets::flush_batch`].
    #[inline]
    pub fn has_batch(&self) -> bool {
        !self.unflushed.is_empty()
    }

    /// Passes on the gathered bytes of the links in the batch. They stay in it until [`Sockets::pop_flushed`].
    pub fn flush_batch(&mut self, links: &mut impl Table, common: &mut Common, receiver: &mut impl Receiver) {
        if let [conn] = self.unflushed[..] {
            links.get_mut(conn).into_iter().for_each(|link| link.flush_now(&mut self.driver));
        } else {
            let flush_op = |conn: &ConnId| links.get(*conn)?.flush_op();
            let (conns, mut ops): (Vec<ConnId>, Vec<_>) =
                self.unflushed.iter().filter_map(|conn| Some((conn, flush_op(conn)?))).unzip();
            self.driver.run(&mut ops);
            let outcomes: Vec<_> = ops.iter().map(Op::outcome).collect();
            for (conn, outcome) in conns.into_iter().zip(outcomes) {
                links.get_mut(conn).map(|link| link.sent(outcome, 0));
            }
        }
        common.meter.count_system_calls(self.unflushed.len());
        for &conn in &self.unflushed {
            let Some(link) = links.get_mut(conn) else { continue };
            if link.needs_poller() {
                self.multishot.release(conn, link, common, receiver);
            }
            link.update_watch(&common.poller, conn).unwrap_or_else(|cause| receiver.handle_link_end(conn, &cause));
        }
    }

    pub fn pop_flushed(&mut self) -> Option<ConnId> {
        self.unflushed.pop()
    }
}

/// Gives the receiver what has come out of the socket.
#[inline]
pub(super) fn pass_on(link: &mut Link, conn: ConnId, bytes: &[u8], common: &mut Common, receiver: &mut impl Receiver) {
    let take = |bytes: &[u8]| {
        common.meter.count_bytes(bytes.len());
        receiver.handle_bytes(conn, bytes);
    };
    link.decrypt(bytes, take).unwrap_or_else(|cause| receiver.handle_link_end(conn, &cause));
}
