//! Keeps track of which links are hot, unflushed or in need of upkeep, and passes each call on to the right one.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use bytes::Bytes;
use rustix::event::epoll::{Event, EventFlags};

use super::conn_set::ConnSet;
use super::link::{Link, with_transport};
use crate::memory::{Payload, Storage, WindowMemory};
use crate::proto::wire::{HEADER_BYTES, Remote, ZeroCopy};
use crate::proto::{AccessToken, ConnId, Links, OneSided};
use crate::transport::{COOLING_TICKS, Common, Context, Flush, Followup, Job, Jobs, Meter, Poller, Polling};
use crate::transport::{Receiver, Token, Transport, Turn, Upkeep, WAKE_BATCH};
use crate::{IoDriver, Result, shm, tcp, verbs};

/// Whether the poller's alarm has gone off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Silent,
    Ringing,
}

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

/// Adding, removing and looking.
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
        // SAFETY: passed on from the caller.
        descriptors.for_each(|fd| unsafe { rustix::io::close(fd.as_raw_fd()) });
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

/// Polling.
impl LinkSet {
    /// Traffic is expected on `conn`, which need not have a link.
    #[inline]
    pub fn warm(&mut self, conn: ConnId) {
        let Some(slot) = self.slots.0.get_mut(conn.index()) else { return };
        slot.quiet_ticks = 0;
        if !self.hot.contains(conn) {
            self.warm_cold(conn);
        }
    }

    fn warm_cold(&mut self, conn: ConnId) {
        if dispatch!(self, conn, |link, cx| link.warm(cx)) == Polling::Direct {
            self.hot.insert(conn);
        }
    }

    /// Whether waiting for traffic means asking the poller in every pass. `is_expected_elsewhere` is for traffic that
    /// needs no link.
    #[inline]
    pub fn relies_on_poller(&self, is_expected_elsewhere: bool) -> bool {
        (self.hot.is_empty() && !self.port.is_hot() && !is_expected_elsewhere) || self.sockets.are_busy()
    }

    #[inline]
    pub fn hot_count(&self) -> usize {
        self.hot.len() + usize::from(self.port.is_hot())
    }

    /// Reads each hot link for a turn, and offers room on those for which the receiver waits.
    #[inline(always)]
    pub fn poll_hot(&mut self, receiver: &mut impl Receiver, turn: Turn) {
        let enough = receiver.woken() + WAKE_BATCH;
        for at in 0..self.hot.len() {
            if receiver.woken() >= enough {
                // The others come first in the next pass.
                self.hot.rotate(at);
                break;
            }
            let conn = self.hot.as_slice()[at];
            if !with_transport!(&self.slots.0[conn.index()].link, |link| link.is_silent()) {
                self.read(receiver, conn, turn);
            }
            if receiver.is_blocked(conn) {
                receiver.handle_room(self, conn);
            }
        }
        if self.port.is_hot() {
            self.poll_port(receiver);
        }
    }

    /// Reads one hot link, or the loopback, for a turn.
    pub fn read(&mut self, receiver: &mut impl Receiver, conn: ConnId, turn: Turn) {
        let before = self.common.meter.bytes();
        let followup = dispatch!(self, conn, |link, cx| link.read(cx, receiver, turn));
        if self.common.meter.bytes() != before {
            self.slots.0[conn.index()].quiet_ticks = 0;
        }
        if followup == Followup::Flush {
            // Trying again is no sign of life, so a link that stays blocked still cools.
            self.unflushed.insert(conn);
        }
    }

    fn poll_port(&mut self, receiver: &mut impl Receiver) {
        self.port.poll(&mut self.common, receiver);
        self.offer_room_on_port(receiver);
    }

    fn offer_room_on_port(&mut self, receiver: &mut impl Receiver) {
        while let Some(conn) = self.port.pop_unblocked() {
            receiver.handle_room(self, conn);
        }
    }

    /// Serves the cold links that have raised an event.
    pub fn poll_cold(&mut self, receiver: &mut impl Receiver) -> Alarm {
        let mut events = [const { std::mem::MaybeUninit::uninit() }; WAKE_BATCH];
        self.common.meter.count_system_calls(1);
        let mut alarm = Alarm::Silent;
        for &Event { data, flags, .. } in self.common.poller.poll(&mut events) {
            match Token::from(data) {
                Token::Alarm => alarm = Alarm::Ringing,
                Token::Port(descriptor) => self.port.handle_event(descriptor),
                Token::Link(conn) => self.handle_event(receiver, conn, flags),
            }
        }
        if let Some(conn) = self.sockets.read_ready(&mut self.slots, &mut self.common, receiver) {
            self.slots.0[conn.index()].quiet_ticks = 0;
            self.hot.insert(conn);
        }
        alarm
    }

    fn handle_event(&mut self, receiver: &mut impl Receiver, conn: ConnId, flags: EventFlags) {
        match dispatch!(self, conn, |link, cx| link.handle_event(cx, flags)) {
            Followup::None => {}
            Followup::Warm => self.warm(conn),
            Followup::Flush => {
                self.note_write(conn);
                receiver.handle_room(self, conn);
            }
        }
    }

    /// A tick has passed: cools the links that have been quiet for long.
    pub fn age(&mut self, receiver: &mut impl Receiver) {
        self.sockets.age();
        self.port.age(&mut self.common, receiver);
        self.offer_room_on_port(receiver);
        self.cool(receiver, |slot| {
            slot.quiet_ticks = slot.quiet_ticks.saturating_add(1);
            slot.quiet_ticks > COOLING_TICKS
        });
    }

    /// Cools every link; `false` if one has work.
    pub fn arm(&mut self, receiver: &mut impl Receiver) -> bool {
        self.sockets.rest();
        self.port.arm(&mut self.common, receiver);
        self.offer_room_on_port(receiver);
        self.cool(receiver, |_| true);
        self.hot_count() == 0
    }

    fn cool(&mut self, receiver: &mut impl Receiver, mut chosen: impl FnMut(&mut Slot) -> bool) {
        // Backwards, so that a removal moves only a member that has had its turn.
        for at in (0..self.hot.len()).rev() {
            let conn = self.hot.as_slice()[at];
            if chosen(&mut self.slots.0[conn.index()]) && dispatch!(self, conn, |link, cx| link.arm(cx, receiver)) {
                self.hot.remove(conn);
                self.slots.0[conn.index()].is_busy = false;
            }
        }
    }

    pub fn needs_housekeeping(&self) -> bool {
        !self.tended.is_empty()
    }

    /// Ends links to silent hosts, and frees the memory of those that were not written to since the last call.
    pub fn keep_house(&mut self, receiver: &mut impl Receiver) {
        for at in (0..self.tended.len()).rev() {
            let conn = self.tended.as_slice()[at];
            let slot = &mut self.slots.0[conn.index()];
            if let Err(cause) = with_transport!(&mut slot.link, |link| link.check_health()) {
                receiver.handle_link_end(conn, &cause);
            }
            let is_idle = !std::mem::take(&mut slot.written);
            slot.is_busy = false;
            if is_idle && with_transport!(&mut slot.link, |link| link.shrink()) == Upkeep::Finished {
                self.tended.remove(conn);
            }
        }
    }
}

/// Writing and flushing.
impl LinkSet {
    /// Whether [`LinkSet::flush`] has anything to do.
    #[inline]
    pub fn has_unflushed(&self) -> bool {
        self.last_written.is_some() | !self.unflushed.is_empty()
    }

    /// Whether only sockets wait for it, and fewer than make a batch.
    pub fn is_gathering_batch(&self) -> bool {
        let mut waiting = self.last_written.iter().chain(self.unflushed.as_slice());
        self.unflushed.len() + 1 < tcp::BATCH && waiting.all(|&conn| tcp::Table::get(&self.slots, conn).is_some())
    }

    /// How often [`LinkSet::flush`] has been called.
    #[inline]
    pub fn flushes(&self) -> u64 {
        self.flushes
    }

    /// Passes on what was written.
    #[inline]
    pub fn flush(&mut self, receiver: &mut impl Receiver) {
        self.flushes += 1;
        let mut last = self.last_written.take().filter(|&conn| !self.unflushed.contains(conn));
        while let Some(conn) = last.take().or_else(|| self.unflushed.pop()) {
            if dispatch!(self, conn, |link, cx| link.flush(cx)) == Flush::Done {
                receiver.handle_flushed(self, conn);
            }
        }
        if self.sockets.has_batch() {
            self.flush_sockets(receiver);
        }
    }

    fn flush_sockets(&mut self, receiver: &mut impl Receiver) {
        self.sockets.flush_batch(&mut self.slots, &mut self.common, receiver);
        while let Some(conn) = self.sockets.pop_flushed() {
            receiver.handle_flushed(self, conn);
        }
    }

    /// Whether `conn` goes through shared memory, where a flush takes no system call and leaves no backlog.
    #[inline(always)]
    pub fn is_ring(&self, conn: ConnId) -> bool {
        matches!(self.slots.0[conn.index()].link, Link::Shm(_))
    }

    /// Flushes `conn` at once if it is such a link, and says whether it did. [`Receiver::handle_flushed`] follows, at the
    /// next [`LinkSet::flush`], only for writes before the latest.
    #[inline(always)]
    pub fn flush_if_cheap(&mut self, conn: ConnId) -> bool {
        let Link::Shm(link) = &mut self.slots.0[conn.index()].link else { return false };
        self.last_written.take_if(|last| *last == conn);
        link.publish();
        true
    }

    /// Has `conn` flushed, polled for an answer, and looked after.
    #[inline(always)]
    fn note_write(&mut self, conn: ConnId) {
        let slot = &mut self.slots.0[conn.index()];
        slot.quiet_ticks = 0;
        if !slot.is_busy {
            self.tend_and_warm(conn);
        }
        if let Some(earlier) = self.last_written.replace(conn) {
            self.unflushed.insert(earlier);
        }
    }

    #[inline(never)]
    fn tend_and_warm(&mut self, conn: ConnId) {
        self.tended.insert(conn);
        self.warm(conn);
        let slot = &mut self.slots.0[conn.index()];
        (slot.written, slot.is_busy) = (true, self.hot.contains(conn));
    }

    #[inline(never)]
    fn write_any(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize {
        let taken = dispatch!(self, conn, |link, cx| link.write(cx, head, body));
        self.common.meter.count_bytes(taken);
        // A hot link that is blocked is tried again in every pass, which is no traffic.
        if taken > 0 || !(self.hot.contains(conn) || matches!(self.slots.0[conn.index()].link, Link::Gone(_))) {
            self.note_write(conn);
        }
        taken
    }
}

impl Links for LinkSet {
    #[inline(always)]
    fn write(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize {
        let Ok(header) = <&[u8; HEADER_BYTES]>::try_from(head) else { return self.write_any(conn, head, body) };
        if let Link::Shm(link) = &mut self.slots.0[conn.index()].link
            && link.write_small(header, body)
        {
            self.common.meter.count_bytes(head.len() + body.len());
            self.note_write(conn);
            return head.len() + body.len();
        }
        // A copy, so that the header need not be in memory on the way above.
        self.write_any(conn, &{ *header }, body)
    }

    #[inline]
    fn backlog(&self, conn: ConnId) -> usize {
        self.slots.0.get(conn.index()).map_or(0, |slot| with_transport!(&slot.link, |link| link.backlog()))
    }

    fn undelivered(&mut self, conn: ConnId) -> usize {
        dispatch!(self, conn, |link, cx| link.undelivered(cx))
    }

    fn zero_copy(&self, conn: ConnId, payload: &Payload) -> ZeroCopy {
        with_transport!(&self.slots.0[conn.index()].link, |link| link.zero_copy(payload))
    }

    fn is_registered(&self, conn: ConnId, payload: &Payload) -> bool {
        self.adapter(conn).is_some_and(|channel| channel.is_registered(payload))
    }

    fn stage(&mut self, conn: ConnId, bytes: &[u8]) -> Option<Payload> {
        self.adapter(conn)?.stage(bytes)
    }

    fn register(&mut self, conn: ConnId, id: u64, payload: Payload) -> Result<Option<Remote>, Payload> {
        dispatch!(self, conn, |link, cx| link.register(cx, id, payload))
    }

    fn deregister(&mut self, conn: ConnId, id: u64, taken: bool) -> Option<Payload> {
        with_transport!(&mut self.slots.0[conn.index()].link, |link| link.deregister(id, taken))
    }

    fn fetch(&mut self, conn: ConnId, id: u64, at: Remote, len: usize, storage: Storage) -> Result<(), Storage> {
        self.warm(conn);
        dispatch!(self, conn, |link, cx| link.fetch(cx, id, at, len, storage))
    }

    fn view(&mut self, conn: ConnId, at: Remote, len: usize) -> Option<Bytes> {
        self.warm(conn);
        dispatch!(self, conn, |link, cx| link.view(cx, at, len))
    }

    fn is_one_sided(&self, conn: ConnId) -> bool {
        self.adapter(conn).is_some()
    }

    fn register_window(&mut self, conn: ConnId, context: u64, memory: &Arc<WindowMemory>) -> Option<Remote> {
        self.adapter(conn)?.register_window(context, memory)
    }

    fn deregister_window(&mut self, conn: ConnId, context: u64) {
        self.adapter(conn).into_iter().for_each(|channel| channel.deregister_window(context));
    }

    fn access(&mut self, conn: ConnId, token: AccessToken, at: Remote, what: OneSided) -> Result<(), OneSided> {
        self.warm(conn);
        match self.adapter(conn) {
            Some(channel) => channel.access(token, at, what),
            None => Err(what),
        }
    }
}
