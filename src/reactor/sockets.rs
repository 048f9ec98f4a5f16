//! Moves the bytes of TCP links, many links to a batch.
//!
//! Sockets are cold as a rule: the poller says which are ready. One that keeps being the only one is taken out of the
//! poller and read directly, which saves a system call for each message here, and a wake-up in the sender's kernel.

use rustix::event::epoll::EventFlags;

use super::links::{Link, LinkSet};
use crate::proto::{ConnId, DirectTarget, Engine};
use crate::tcp::{self, Driver, Op};
use crate::{IoDriver, Result};

/// The first read of a socket is short, so that most of a large body can go straight to its buffer.
const FIRST_READ_BYTES: usize = 4 << 10;
const BATCH: usize = 32;
const SCRATCH_BYTES: usize = BATCH * FIRST_READ_BYTES;
/// A socket gets this many reads in a turn.
const TURN_READS: usize = 4;
/// A socket turns hot after this many events in a row.
const STREAK: u32 = 8;
/// The poller is asked in every pass for this many ticks after a cold socket's traffic.
const BUSY_TICKS: u8 = 10;

#[derive(Debug)]
pub struct Sockets {
    pub driver: Driver,
    /// Allocated on first use. The engine keeps what it needs, so all links share it.
    scratch: Vec<u8>,
    /// The links to read, or to flush, next.
    pub batch: Vec<ConnId>,
    streak: (ConnId, u32),
    busy_ticks: u8,
}

impl Sockets {
    pub fn new(io: Option<IoDriver>) -> Result<Sockets> {
        Ok(Sockets {
            driver: Driver::new(io)?,
            scratch: Vec::new(),
            batch: Vec::new(),
            streak: (ConnId::ANY, 0),
            busy_ticks: 0,
        })
    }

    #[inline]
    pub fn expect_traffic(&mut self) {
        self.busy_ticks = BUSY_TICKS;
    }

    #[inline]
    pub fn are_busy(&self) -> bool {
        self.busy_ticks > 0
    }

    pub fn age(&mut self) {
        self.busy_ticks = self.busy_ticks.saturating_sub(1);
    }

    pub fn rest(&mut self) {
        (self.busy_ticks, self.streak.1) = (0, 0);
    }
}

impl LinkSet {
    fn socket(&mut self, conn: ConnId) -> Option<&mut tcp::Link> {
        if let Link::Tcp(link) = &mut self.slots[conn.index()].link { Some(link) } else { None }
    }

    pub(super) fn socket_event(&mut self, engine: &mut Engine, conn: ConnId, flags: EventFlags) {
        self.sockets.expect_traffic();
        if flags.contains(EventFlags::OUT) {
            self.retry_writing(conn);
            engine.transmit(self, conn);
        }
        if flags != EventFlags::OUT {
            self.sockets.batch.push(conn);
        }
    }

    fn retry_writing(&mut self, conn: ConnId) {
        self.socket(conn).into_iter().for_each(tcp::Link::unblock);
        self.mark_unflushed(conn);
    }

    pub(super) fn poll_hot_socket(&mut self, engine: &mut Engine, conn: ConnId) {
        self.read_socket(engine, conn, FIRST_READ_BYTES);
        if self.socket(conn).is_some_and(|link| link.is_blocked()) {
            // Trying again is no sign of life, so a link that stays blocked still cools.
            let quiet_ticks = self.slots[conn.index()].quiet_ticks;
            self.retry_writing(conn);
            self.slots[conn.index()].quiet_ticks = quiet_ticks;
        }
    }

    /// Reads one socket for a turn, starting with up to `step` bytes unless a body has a place of its own.
    fn read_socket(&mut self, engine: &mut Engine, conn: ConnId, mut step: usize) {
        let (slot, Sockets { driver, scratch, .. }) = (&mut self.slots[conn.index()], &mut self.sockets);
        let Link::Tcp(link) = &mut slot.link else { return };
        for _ in 0..TURN_READS {
            self.calls = self.calls.wrapping_add(1);
            let (wanted, read, direct) = match engine.direct_target(conn, FIRST_READ_BYTES) {
                Some(target) => (target.len(), link.read(driver, target), true),
                None => (step, link.read(driver, DirectTarget::Overwrite(&mut scratch[..step])), false),
            };
            let count = match read {
                Ok(0) => return,
                Ok(count) => count,
                Err(cause) => return engine.link_ended(conn, &cause),
            };
            (self.moved, slot.quiet_ticks) = (self.moved.wrapping_add(count as u64), 0);
            if direct {
                return engine.handle_direct(conn, count);
            }
            engine.receive(conn, &scratch[..count]);
            if count < wanted {
                return;
            }
            step = SCRATCH_BYTES;
        }
    }

    /// Reads the sockets that the poller found readable.
    pub(super) fn read_ready_sockets(&mut self, engine: &mut Engine) {
        let mut ready = std::mem::take(&mut self.sockets.batch);
        if !ready.is_empty() && self.sockets.scratch.is_empty() {
            self.sockets.scratch = vec![0; SCRATCH_BYTES];
        }
        match ready[..] {
            [] => {}
            [conn] => {
                self.read_socket(engine, conn, FIRST_READ_BYTES);
                self.count_streak(conn);
            }
            _ => {
                self.sockets.streak.1 = 0;
                ready.retain(|&conn| {
                    let in_body = engine.direct_target(conn, FIRST_READ_BYTES).is_some();
                    if in_body {
                        self.read_socket(engine, conn, FIRST_READ_BYTES);
                    }
                    !in_body
                });
                ready.chunks(BATCH).for_each(|batch| self.read_batch(engine, batch));
            }
        }
        ready.clear();
        self.sockets.batch = ready;
    }

    fn read_batch(&mut self, engine: &mut Engine, batch: &[ConnId]) {
        let Sockets { driver, scratch, .. } = &mut self.sockets;
        let links = || batch.iter().filter_map(|&conn| Some((conn, self.slots[conn.index()].link.as_socket()?)));
        let places = scratch.chunks_mut(FIRST_READ_BYTES);
        let mut ops: Vec<_> = links().zip(places).map(|((_, link), place)| Op::recv(link.socket(), place)).collect();
        driver.run(&mut ops);
        let outcomes: Vec<_> = ops.iter().map(Op::outcome).collect();
        let mut unfinished = Vec::new();
        for (((conn, link), outcome), place) in links().zip(outcomes).zip(scratch.chunks(FIRST_READ_BYTES)) {
            match link.received(outcome) {
                Ok(count) => {
                    engine.receive(conn, &place[..count]);
                    self.moved = self.moved.wrapping_add(count as u64);
                    unfinished.extend((count == place.len()).then_some(conn));
                }
                Err(cause) => engine.link_ended(conn, &cause),
            }
        }
        self.calls = self.calls.wrapping_add(batch.len() as u64);
        unfinished.into_iter().for_each(|conn| self.read_socket(engine, conn, SCRATCH_BYTES));
    }

    fn count_streak(&mut self, conn: ConnId) {
        let streak = &mut self.sockets.streak;
        *streak = (conn, if streak.0 == conn { streak.1 + 1 } else { 1 });
        // Each hot socket costs a system call in every pass.
        if streak.1 < STREAK || self.hot.iter().any(|hot| self.slots[hot.index()].link.as_socket().is_some()) {
            return;
        }
        let slot = &mut self.slots[conn.index()];
        if let Link::Tcp(link) = &slot.link {
            self.poller.remove(link.socket());
            (slot.hot, slot.quiet_ticks) = (true, 0);
            self.hot.push(conn);
            self.sockets.rest();
        }
    }

    /// Passes on the gathered bytes of the links in the batch.
    pub(super) fn flush_sockets(&mut self, engine: &mut Engine) {
        let mut batch = std::mem::take(&mut self.sockets.batch);
        let flush_op = |conn: &ConnId| self.slots[conn.index()].link.as_socket()?.flush_op();
        if let [conn] = batch[..] {
            if let Some(outcome) = flush_op(&conn).map(|op| self.sockets.driver.run_one(op)) {
                self.socket(conn).map(|link| link.sent(outcome, 0));
            }
        } else {
            let (conns, mut ops): (Vec<ConnId>, Vec<_>) =
                batch.iter().filter_map(|conn| Some((conn, flush_op(conn)?))).unzip();
            self.sockets.driver.run(&mut ops);
            let outcomes: Vec<_> = ops.iter().map(Op::outcome).collect();
            for (conn, outcome) in conns.into_iter().zip(outcomes) {
                self.socket(conn).map(|link| link.sent(outcome, 0));
            }
        }
        self.calls = self.calls.wrapping_add(batch.len() as u64);
        for conn in batch.drain(..) {
            let slot = &mut self.slots[conn.index()];
            if let Link::Tcp(link) = &slot.link
                && !slot.hot
                && std::mem::replace(&mut slot.awaits_room, link.is_blocked()) != link.is_blocked()
                && let Err(cause) = self.poller.modify(link.socket(), conn.index() as u64, link.is_blocked())
            {
                engine.link_ended(conn, &format!("its socket cannot be watched: {cause}"));
            }
            engine.flushed(self, conn);
        }
        self.sockets.batch = batch;
    }
}

impl Link {
    fn as_socket(&self) -> Option<&tcp::Link> {
        if let Link::Tcp(link) = self { Some(link) } else { None }
    }
}
