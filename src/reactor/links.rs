//! All of a worker's links.
//!
//! A link is hot, and polled in every pass, or cold, and armed to raise an event in the poller. Traffic warms it, and
//! silence cools it, so a pass costs nothing for idle connections.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::epoll::Event;

use super::poller::{ALARM, Poller, RDMA};
use super::rdma::Rdma;
use super::sockets::Sockets;
use crate::proto::{ConnId, Engine, Links};
use crate::{IoDriver, Result, shm, tcp, verbs};

/// A hot link cools after this many ticks without traffic.
pub(super) const COOLING_TICKS: u8 = 40;
/// A greedy pass leaves a link after about this much, so that a flood starves no other.
const READ_TURN_BYTES: usize = 128 << 10;
/// What reading a record costs besides its bytes, in the same terms.
const RECORD_BYTES: usize = 2 << 10;
/// A pass stops after waking this many tasks. What does not fit the 256 places of a tokio thread's own queue goes to a
/// shared one, where it waits a hundred times as long.
pub(super) const WAKE_BATCH: usize = 128;

/// A way to one other process.
#[derive(Debug)]
pub enum Link {
    /// From a rank to itself: the bytes in between.
    Local(Vec<u8>),
    Shm(shm::Link),
    Tcp(tcp::Link),
    Verbs(verbs::Link),
    /// None any more; this many bytes never left.
    Gone(usize),
}

impl Link {
    /// The link, allowed what the two ends have agreed on.
    pub(super) fn on_terms(mut self, terms: super::Terms) -> Link {
        match &mut self {
            Link::Shm(link) if terms.views => link.allow_views(),
            Link::Verbs(link) => link.is_trusted = terms.views,
            _ => {}
        }
        self
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Link::Shm(link) => Some(link.doorbell()),
            Link::Tcp(link) => Some(link.socket()),
            Link::Verbs(link) => Some(link.socket()),
            Link::Local(_) | Link::Gone(_) => None,
        }
    }

    pub fn transport(&self) -> Option<crate::Transport> {
        match self {
            Link::Local(_) | Link::Shm(_) => Some(crate::Transport::Shm),
            Link::Tcp(_) => Some(crate::Transport::Tcp),
            Link::Verbs(_) => Some(crate::Transport::Verbs),
            Link::Gone(_) => None,
        }
    }
}

#[derive(Debug)]
pub struct Slot {
    pub link: Link,
    /// Stays known after the link has gone.
    pub transport: Option<crate::Transport>,
    /// In `LinkSet::hot`.
    pub hot: bool,
    pub quiet_ticks: u8,
    /// In `LinkSet::unflushed`.
    pub unflushed: bool,
    /// In `LinkSet::tended`.
    tended: bool,
    /// Written to since the last housekeeping.
    pub written: bool,
    /// The poller also reports when the socket can be written.
    pub awaits_room: bool,
}

impl Slot {
    fn new(link: Link) -> Slot {
        let transport = link.transport();
        Slot {
            link,
            transport,
            hot: false,
            quiet_ticks: 0,
            unflushed: false,
            tended: false,
            written: false,
            awaits_room: false,
        }
    }
}

#[derive(Debug)]
pub struct LinkSet {
    /// By connection.
    pub(super) slots: Vec<Slot>,
    pub(super) hot: Vec<ConnId>,
    pub(super) unflushed: Vec<ConnId>,
    /// Links that were written to, and have since been neither shrunk nor seen to deliver.
    tended: Vec<ConnId>,
    pub(super) poller: Poller,
    pub(super) sockets: Sockets,
    pub(super) rdma: Rdma,
    /// Bytes read and written so far; wraps.
    pub moved: u64,
    /// System calls made so far, roughly; wraps.
    pub calls: u64,
    pub flushes: u64,
}

impl LinkSet {
    pub fn new(io: Option<IoDriver>) -> Result<LinkSet> {
        Ok(LinkSet {
            slots: Vec::new(),
            hot: Vec::new(),
            unflushed: Vec::new(),
            tended: Vec::new(),
            poller: Poller::new().map_err(|cause| crate::Error::io("cannot start a worker", cause))?,
            sockets: Sockets::new(io)?,
            rdma: Rdma::default(),
            moved: 0,
            calls: 0,
            flushes: 0,
        })
    }

    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    pub fn io_driver(&mut self) -> IoDriver {
        self.sockets.driver.kind()
    }

    pub fn transport(&self, conn: ConnId) -> Option<crate::Transport> {
        self.slots.get(conn.index())?.transport
    }

    pub fn add(&mut self, conn: ConnId, link: Link) -> io::Result<()> {
        if self.slots.len() <= conn.index() {
            self.slots.resize_with(conn.index() + 1, || Slot::new(Link::Gone(0)));
        }
        link.descriptor().map_or(Ok(()), |fd| self.poller.add(fd, conn.index() as u64, false))?;
        if let Link::Verbs(link) = &link {
            link.channel.attach(conn);
        }
        self.slots[conn.index()] = Slot::new(link);
        self.warm(conn);
        Ok(())
    }

    pub fn remove(&mut self, conn: ConnId) {
        let backlog = self.backlog(conn);
        let Some(slot) = self.slots.get_mut(conn.index()) else { return };
        let old = std::mem::replace(slot, Slot { transport: slot.transport, ..Slot::new(Link::Gone(backlog)) });
        old.link.descriptor().into_iter().for_each(|fd| self.poller.remove(fd));
        for (listed, list) in
            [(old.hot, &mut self.hot), (old.unflushed, &mut self.unflushed), (old.tended, &mut self.tended)]
        {
            if listed {
                list.retain(|&other| other != conn);
            }
        }
    }

    pub fn remove_all(&mut self) {
        (0..self.slots.len()).for_each(|index| self.remove(ConnId::new(index)));
        self.remove_fabric();
    }

    /// Traffic is expected on `conn`.
    #[inline]
    pub fn warm(&mut self, conn: ConnId) {
        let Some(slot) = self.slots.get_mut(conn.index()) else { return };
        slot.quiet_ticks = 0;
        if slot.hot {
            return;
        }
        match &mut slot.link {
            Link::Shm(link) => link.disarm(),
            Link::Local(_) => {}
            Link::Tcp(_) => return self.sockets.expect_traffic(),
            Link::Verbs(_) => return self.rdma.warm(),
            Link::Gone(_) => return,
        }
        slot.hot = true;
        self.hot.push(conn);
    }

    /// Whether waiting for traffic means asking the poller in every pass.
    #[inline]
    pub fn relies_on_poller(&self) -> bool {
        (self.hot.is_empty() && !self.rdma.hot) || self.sockets.are_busy()
    }

    #[inline]
    pub fn hot_count(&self) -> usize {
        self.hot.len() + usize::from(self.rdma.hot)
    }

    /// Feeds the engine from each hot link: one record, or if `greedy` a turn's worth.
    #[inline(always)]
    pub fn poll_hot(&mut self, engine: &mut Engine, greedy: bool) {
        let enough = engine.outbox.woken + WAKE_BATCH;
        for at in 0..self.hot.len() {
            if engine.outbox.woken >= enough {
                // The others come first in the next pass.
                self.hot.rotate_left(at);
                break;
            }
            let conn = self.hot[at];
            if !matches!(&self.slots[conn.index()].link, Link::Shm(link) if link.is_silent()) {
                self.read(engine, conn, greedy);
            }
            if engine.is_blocked(conn) {
                engine.transmit(self, conn);
            }
        }
        if self.rdma.hot {
            self.poll_fabric(engine);
        }
    }

    pub fn read(&mut self, engine: &mut Engine, conn: ConnId, greedy: bool) {
        let slot = &mut self.slots[conn.index()];
        let mut turn = 0;
        match &mut slot.link {
            Link::Shm(link) => loop {
                match link.read(|bytes| engine.receive(conn, bytes)) {
                    Ok(0) => break,
                    Ok(len) => (self.moved, turn) = (self.moved.wrapping_add(len as u64), turn + len + RECORD_BYTES),
                    Err(cause) => break engine.link_ended(conn, cause),
                }
                slot.quiet_ticks = 0;
                if !greedy || turn >= READ_TURN_BYTES {
                    break;
                }
            },
            Link::Local(bytes) if !bytes.is_empty() => {
                engine.receive(conn, bytes);
                self.moved = self.moved.wrapping_add(bytes.len() as u64);
                bytes.clear();
            }
            Link::Tcp(_) => self.poll_hot_socket(engine, conn),
            Link::Local(_) | Link::Verbs(_) | Link::Gone(_) => {}
        }
    }

    /// Serves the cold links that have raised an event, and says whether the alarm has gone off.
    pub fn poll_cold(&mut self, engine: &mut Engine) -> bool {
        let mut events = [const { std::mem::MaybeUninit::uninit() }; WAKE_BATCH];
        self.calls = self.calls.wrapping_add(1);
        let mut alarm = false;
        for &Event { data, flags, .. } in self.poller.poll(&mut events) {
            let conn = ConnId::new(data.u64() as usize);
            if data.u64() == ALARM {
                alarm = true;
            } else if data.u64() >= RDMA {
                self.fabric_event(data.u64() - RDMA);
            } else if let Link::Verbs(link) = &self.slots[conn.index()].link {
                self.poller.remove(link.socket());
                link.stop();
                self.rdma.warm();
            } else if let Link::Shm(link) = &mut self.slots[conn.index()].link {
                link.answer();
                self.warm(conn);
            } else {
                self.socket_event(engine, conn, flags);
            }
        }
        self.read_ready_sockets(engine);
        alarm
    }

    /// Passes on what was written.
    #[inline]
    pub fn flush(&mut self, engine: &mut Engine) {
        self.flushes += 1;
        while let Some(conn) = self.unflushed.pop() {
            let slot = &mut self.slots[conn.index()];
            slot.unflushed = false;
            match &mut slot.link {
                Link::Shm(link) => link.flush(),
                Link::Tcp(_) => self.sockets.batch.push(conn),
                Link::Verbs(link) => link.channel.flush(),
                Link::Local(_) | Link::Gone(_) => {}
            }
            engine.flushed(self, conn);
        }
        if !self.sockets.batch.is_empty() {
            self.flush_sockets(engine);
        }
    }

    #[inline]
    pub(super) fn mark_unflushed(&mut self, conn: ConnId) {
        let slot = &mut self.slots[conn.index()];
        if std::mem::replace(&mut slot.unflushed, true) {
            return;
        }
        self.unflushed.push(conn);
        slot.written = true;
        if !std::mem::replace(&mut slot.tended, true) {
            self.tended.push(conn);
        }
        match slot.hot {
            true => slot.quiet_ticks = 0,
            false => self.warm(conn),
        }
    }

    /// A tick has passed: cools the links that have been quiet for long.
    pub fn age(&mut self, engine: &mut Engine) {
        self.sockets.age();
        self.age_fabric(engine);
        self.cool(engine, |slot| {
            slot.quiet_ticks = slot.quiet_ticks.saturating_add(1);
            slot.quiet_ticks > COOLING_TICKS
        });
    }

    /// Cools every link; `false` if one has work.
    pub fn arm(&mut self, engine: &mut Engine) -> bool {
        self.sockets.rest();
        self.cool_fabric(engine);
        self.cool(engine, |_| true);
        self.hot.is_empty() && !self.rdma.hot
    }

    fn cool(&mut self, engine: &mut Engine, mut chosen: impl FnMut(&mut Slot) -> bool) {
        let mut hot = std::mem::take(&mut self.hot);
        hot.retain(|&conn| {
            let slot = &mut self.slots[conn.index()];
            if !chosen(slot) {
                return true;
            }
            let armed = match &mut slot.link {
                Link::Shm(link) => link.arm(engine.is_blocked(conn)) || (link.disarm(), false).1,
                Link::Local(bytes) => bytes.is_empty() && !engine.is_blocked(conn),
                Link::Tcp(link) => {
                    slot.awaits_room = link.is_blocked();
                    if let Err(cause) = self.poller.add(link.socket(), conn.index() as u64, slot.awaits_room) {
                        engine.link_ended(conn, &format!("its socket cannot be watched: {cause}"));
                    }
                    true
                }
                Link::Verbs(_) | Link::Gone(_) => true,
            };
            slot.hot = !armed;
            slot.hot
        });
        self.hot = hot;
    }

    /// How soon [`LinkSet::keep_house`] should be called, if at all.
    pub const HOUSEKEEPING: Duration = Duration::from_millis(250);

    pub fn needs_housekeeping(&self) -> bool {
        !self.tended.is_empty()
    }

    /// Ends links to silent hosts, and frees the memory of those that have fallen idle.
    pub fn keep_house(&mut self, engine: &mut Engine) {
        self.tended.retain(|&conn| {
            let slot = &mut self.slots[conn.index()];
            let idle = !std::mem::take(&mut slot.written);
            let finished = match &mut slot.link {
                Link::Shm(link) => idle && link.shrink(),
                Link::Tcp(link) => {
                    link.check_health().unwrap_or_else(|cause| engine.link_ended(conn, &cause));
                    idle && link.shrink()
                }
                Link::Local(_) | Link::Verbs(_) | Link::Gone(_) => true,
            };
            slot.tended = !finished;
            slot.tended
        });
    }
}
