//! Which sockets are read by multishot receives, instead of being reported by the poller and then read.
//!
//! That pays for tens to hundreds of busy sockets with short messages, as long as one thread reads them. A socket has to
//! earn its place, since coming and going costs as much as many reads save. It goes back to the poller when it brings a
//! long message, falls silent, or needs more than input watched. All go back when the [`Crowd`] ends, or the worker sleeps.
//!
//! The ring and the poller take turns. The ring's ends when it has nothing, or has made as many reads as it has sockets.

mod crowd;
mod ring;

use std::net::Shutdown;
use std::os::fd::RawFd;
use std::thread;

use socket2::SockRef;

use self::crowd::Crowd;
use self::ring::{BUFFER_BYTES, Completion, MOST_RECEIVES, Ring};
use super::sockets::{Table, pass_on};
use super::stream::Link;
use crate::proto::ConnId;
use crate::transport::{Common, Receiver};

/// A socket earns its place with so many short reads in a row.
const SHORT_READS: u8 = 32;
/// Silent sockets are looked for every so many ticks. That frees their places, and finds a hang-up that a receive has missed,
/// as some kernels' do when it comes together with the last bytes.
const SWEEP_TICKS: u8 = 200;

/// What a connection has in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Nothing.
    Polled { short_reads: u8 },
    /// A receive, and its socket is not in the poller. It `has_read` since the last sweep.
    Receiving { has_read: bool },
    /// A receive that is to be cancelled, and may read until then.
    Leaving,
    /// The same, of a link that has gone. The connection may have another by now.
    Orphaned,
}

const NEW: State = State::Polled { short_reads: 0 };

#[derive(Debug, Default)]
pub struct Multishot {
    /// Opened on first use, and kept: closing it would interrupt its thread, which may be in a user's blocking call.
    ring: Option<Ring>,
    has_failed: bool,
    /// By connection.
    states: Vec<State>,
    /// How many are `Receiving`, and how many are not `Polled`.
    receiving: usize,
    in_ring: usize,
    joining: Vec<ConnId>,
    cancelling: Vec<ConnId>,
    crowd: Crowd,
    ticks_since_sweep: u8,
    /// The reads that are left of the ring's turn. At zero the poller has its own.
    reads_left: usize,
}

impl Multishot {
    pub fn descriptor(&self) -> Option<RawFd> {
        self.ring.as_ref().map(Ring::descriptor)
    }

    /// Whether [`Multishot::read`] has anything to do.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.in_ring > 0 || !self.joining.is_empty()
    }

    pub fn handle_tick(&mut self, links: &mut impl Table, common: &Common, receiver: &mut impl Receiver) {
        self.crowd.handle_tick();
        self.ticks_since_sweep = (self.ticks_since_sweep + 1) % SWEEP_TICKS;
        if self.ticks_since_sweep > 0 || self.receiving == 0 {
            return;
        }
        for conn in (0..self.states.len()).map(ConnId::new) {
            if let State::Receiving { has_read } = &mut self.states[conn.index()]
                && !std::mem::take(has_read)
                && let Some(link) = links.get_mut(conn)
            {
                self.release(conn, link, common, receiver);
            }
        }
    }

    /// The poller has reported so many sockets. Says whether [`Multishot::handle_read`] should hear of each.
    #[inline]
    pub fn handle_poll(&mut self, sockets: usize) -> bool {
        self.crowd.handle_pass(sockets, || thread::current().id());
        self.reads_left = self.receiving.max(1);
        let may_run = |thread| !self.has_failed && self.ring.as_ref().is_none_or(|ring| ring.thread() == thread);
        self.crowd.steady_thread().is_some_and(may_run)
    }

    /// One of them has brought `len` bytes.
    pub fn handle_read(&mut self, conn: ConnId, len: usize) {
        self.states.resize(self.states.len().max(conn.index() + 1), NEW);
        let State::Polled { short_reads } = &mut self.states[conn.index()] else { return };
        *short_reads = if len < BUFFER_BYTES { *short_reads + 1 } else { 0 };
        if *short_reads == SHORT_READS {
            *short_reads = 0;
            self.joining.push(conn);
        }
    }

    /// Runs the ring once, if it has its turn. Says whether that read anything.
    pub fn read(&mut self, links: &mut impl Table, common: &mut Common, receiver: &mut impl Receiver) -> bool {
        let Some(mut ring) = self.take_ring(common) else {
            self.release_all(links, common, receiver);
            return false;
        };
        let mut reads = 0;
        if self.reads_left > 0 {
            self.submit(&mut ring, links, common);
            let ran = ring.run(|completion| {
                reads += usize::from(!completion.bytes.is_empty());
                self.handle_completion(completion, links, common, receiver);
            });
            if let Err(cause) = ran {
                common.jobs.defer(move || tracing::warn!(%cause, "multishot receives failed; going on without"));
                self.has_failed = true;
            }
            common.meter.count_system_calls(1 + reads);
            self.crowd.handle_pass(reads, || ring.thread());
            self.reads_left = if reads == 0 { 0 } else { self.reads_left.saturating_sub(reads) };
        }
        self.ring = Some(ring);
        if self.has_failed || self.crowd.steady_thread().is_none() {
            self.release_all(links, common, receiver);
        }
        reads > 0
    }

    /// The ring, if this thread may run it.
    fn take_ring(&mut self, common: &mut Common) -> Option<Ring> {
        if self.ring.is_none() && !self.has_failed {
            match Ring::new() {
                Ok(ring) => return Some(ring),
                Err(cause) => common.jobs.defer(move || tracing::info!(%cause, "no multishot receives")),
            }
            self.has_failed = true;
        }
        self.ring.take_if(|ring| !self.has_failed && ring.thread() == thread::current().id())
    }

    fn submit(&mut self, ring: &mut Ring, links: &mut impl Table, common: &Common) {
        // These come first, since one whose receive has ended by itself must not hit a new one.
        while self.cancelling.pop_if(|conn| ring.queue_cancellation(*conn)).is_some() {}
        for conn in self.joining.drain(..) {
            if let Some(link) = links.get_mut(conn)
                && self.in_ring < MOST_RECEIVES
                && matches!(self.states[conn.index()], State::Polled { .. })
                && link.may_leave_poller()
                && ring.queue_receive(conn, link.socket())
            {
                link.unwatch(&common.poller);
                self.states[conn.index()] = State::Receiving { has_read: true };
                (self.receiving, self.in_ring) = (self.receiving + 1, self.in_ring + 1);
            }
        }
    }

    fn handle_completion(
        &mut self,
        Completion { conn, outcome, bytes, is_last }: Completion<'_>,
        links: &mut impl Table,
        common: &mut Common,
        receiver: &mut impl Receiver,
    ) {
        if let State::Receiving { has_read } = &mut self.states[conn.index()] {
            *has_read = true;
        }
        if let Some(link) = links.get_mut(conn).filter(|_| self.states[conn.index()] != State::Orphaned) {
            match link.received(outcome) {
                Ok(0) => {}
                Ok(_) => pass_on(link, conn, bytes, common, receiver),
                Err(cause) => receiver.handle_link_end(conn, &cause),
            }
            // The rest of a long message is better read straight into its buffer.
            if is_last || bytes.len() == BUFFER_BYTES {
                self.release(conn, link, common, receiver);
            }
        }
        if is_last {
            self.states[conn.index()] = NEW;
            self.in_ring -= 1;
        }
    }

    /// Gives a socket back to the poller, if it is not there.
    pub fn release(&mut self, conn: ConnId, link: &mut Link, common: &Common, receiver: &mut impl Receiver) {
        if self.leave(conn) {
            link.watch(&common.poller, conn).unwrap_or_else(|cause| receiver.handle_link_end(conn, &cause));
        }
    }

    /// The worker is about to sleep.
    #[inline]
    pub fn arm(&mut self, links: &mut impl Table, common: &Common, receiver: &mut impl Receiver) {
        self.crowd = Crowd::default();
        self.release_all(links, common, receiver);
    }

    /// Any thread may call this.
    fn release_all(&mut self, links: &mut impl Table, common: &Common, receiver: &mut impl Receiver) {
        self.joining.clear();
        if self.receiving == 0 {
            return;
        }
        for conn in (0..self.states.len()).map(ConnId::new) {
            links.get_mut(conn).into_iter().for_each(|link| self.release(conn, link, common, receiver));
        }
    }

    /// Says whether `conn` was `Receiving`.
    fn leave(&mut self, conn: ConnId) -> bool {
        let Some(state @ State::Receiving { .. }) = self.states.get_mut(conn.index()) else { return false };
        *state = State::Leaving;
        self.receiving -= 1;
        self.cancelling.push(conn);
        true
    }

    /// The link is about to be dropped.
    pub fn forget(&mut self, conn: ConnId, link: &Link) {
        self.leave(conn);
        match self.states.get_mut(conn.index()) {
            Some(state @ State::Polled { .. }) => *state = NEW,
            Some(state @ State::Leaving) => {
                // A receive keeps its socket open, and the ring's thread may never come back to cancel it.
                let _ = SockRef::from(&link.socket()).shutdown(Shutdown::Both);
                *state = State::Orphaned;
            }
            _ => {}
        }
    }
}
