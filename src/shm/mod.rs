//! The link between two processes of one user on one machine: a ring for each direction in a sealed `memfd`.
//!
//! A Unix socket carries the doorbell, and its hang-up reports the other end's death. There is no file to go stale,
//! and nothing depends on `/dev/shm`. Whatever is read from the rings is checked like network input.

mod access;
mod cross;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod named;
mod ring;
mod sizes;
mod views;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytes::Bytes;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use crate::memory::pool::Pool;
use crate::memory::{self, EARLY_BYTES, LAPS_BYTES, Payload, Segment, Storage, prefetch_rest};
use crate::proto::wire::{Remote, ZeroCopy};
use crate::transport::{Context, Flush, Followup, Polling, Receiver, Transport, Turn, Upkeep};
pub use cross::probe as probe_direct_copies;
use cross::{Cross, LONG_RECORD_BYTES};
pub use named::NamedSegments;
use ring::{Reader, Writer};
use views::Views;

/// A full turn ends after about this much.
const TURN_BYTES: usize = 128 << 10;
/// What reading a record costs besides its bytes, in the same terms.
const RECORD_COST_BYTES: usize = 2 << 10;
/// With more hot links than this, their rings compete for the cache.
const RINGS_IN_CACHE: usize = 3;

/// How many links the worker polls in every pass.
#[derive(Debug)]
pub struct HotLinks(pub usize);

impl HotLinks {
    #[inline]
    fn compete(&self) -> bool {
        self.0 > RINGS_IN_CACHE
    }
}

/// Whether this process may use shared memory at all.
pub fn probe() -> io::Result<()> {
    Segment::create(ring::segment_bytes(memory::lap_bytes())).map(drop)
}

/// One end of a shared-memory connection.
#[derive(Debug)]
pub struct Link {
    writer: Writer,
    reader: Reader,
    socket: UnixStream,
    hung_up: bool,
    /// There may be something to do even while the ring is empty: a hang-up, or a direct copy.
    needs_look: bool,
    /// Only between ends that trust each other, like the next.
    views: Option<Box<Views>>,
    cross: Option<Box<Cross>>,
    /// What the writer and the reader point into.
    segment: Arc<Segment>,
    side: usize,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.cross.iter_mut().for_each(|cross| cross.stop(&self.socket).for_each(drop));
    }
}

impl Link {
    /// Makes the rings, each of one of the [`LAPS_BYTES`]. The other end passes the descriptor to [`Link::open`].
    pub fn create(socket: UnixStream, ring_bytes: usize) -> io::Result<(Link, OwnedFd)> {
        let (segment, memfd) = Segment::create(ring::segment_bytes(ring_bytes))?;
        Ok((Link::new(socket, segment, 0), memfd))
    }

    pub fn open(socket: UnixStream, memfd: OwnedFd) -> io::Result<Link> {
        Ok(Link::new(socket, Segment::open(memfd.as_fd(), &LAPS_BYTES.map(ring::segment_bytes))?, 1))
    }

    fn new(socket: UnixStream, segment: Segment, side: usize) -> Link {
        let ring_bytes = (segment.len() - ring::segment_bytes(0)) / 2;
        // SAFETY: the segment has the right size, starts zeroed, and lives as long as both halves, in this link.
        let (writer, reader) = unsafe { ring::halves(segment.start(), ring_bytes, side) };
        Link {
            writer,
            reader,
            socket,
            hung_up: false,
            needs_look: false,
            views: None,
            cross: None,
            segment: Arc::new(segment),
            side,
        }
    }

    /// Copies a prefix of `head` and `body`, and returns its length.
    #[inline]
    pub fn write_prefix(&mut self, head: &[u8], body: &[u8], hot_links: &HotLinks) -> usize {
        self.writer.share_cache(hot_links.compete());
        let mut taken = self.writer.write(head, body);
        // The ring takes a piece at a time. A message that it takes whole here need not be kept by the engine.
        while (head.len()..TURN_BYTES.min(head.len() + body.len())).contains(&taken) {
            match self.writer.write(&[], &body[taken - head.len()..]) {
                0 => break,
                more => taken += more,
            }
        }
        taken
    }

    /// Writes a frame with a short body whole, or says that [`Link::write_prefix`] is needed.
    // Inlined so that the header goes from registers straight into the ring.
    #[inline(always)]
    pub fn write_small(&mut self, head: &[u8; 32], body: &[u8]) -> bool {
        self.writer.write_small(head, body)
    }

    /// Publishes what was written, and wakes the other end if it sleeps.
    #[inline(always)]
    pub fn publish(&mut self) {
        if self.writer.flush() {
            self.ring();
        }
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        !self.reader.is_empty()
    }

    /// Shows the next record to `take`, and returns its length: 0 if there is none. The error is why none will come.
    #[inline]
    pub fn read_record(&mut self, take: impl FnOnce(&[u8])) -> Result<usize, &'static str> {
        let take = |record: &[u8]| {
            // In a stream or a long record, the processor looks ahead better by itself.
            if self.writer.awaits_answer() {
                if record.len() <= EARLY_BYTES {
                    prefetch_rest(record);
                }
                self.writer.handle_answer();
            }
            take(record)
        };
        let Some(len) = self.reader.read(take) else { return Err("it corrupted the shared ring") };
        if len == 0 {
            return if self.hung_up { Err("its process ended, or dropped the connection") } else { Ok(0) };
        }
        if self.reader.hand_back() {
            self.ring();
        }
        Ok(len)
    }

    #[inline]
    fn ring(&self) {
        ring_doorbell(&self.socket);
    }

    fn review_needs(&mut self) {
        self.needs_look = self.hung_up || self.cross.as_ref().is_some_and(|cross| cross.is_in_use());
    }

    #[inline(never)]
    fn copy_directly(&mut self, cx: Context<'_, HotLinks>, receiver: &mut impl Receiver) {
        let Link { cross: Some(cross), writer, socket, .. } = self else { return };
        let step = cross.step(&mut cx.common.jobs, || {
            if writer.must_wake_reader() {
                ring_doorbell(socket);
            }
        });
        cx.common.meter.count_bytes(step.copied_bytes);
        step.fetched.into_iter().for_each(|(offer, storage)| receiver.handle_fetched(cx.conn, offer, storage));
        self.review_needs();
    }

    /// Asks for the doorbell on new records and, if `blocked`, on new room. `false` means that either is here already.
    pub fn ask_for_doorbell(&mut self, blocked: bool) -> bool {
        let (idle, wake_writer) = self.reader.arm();
        if wake_writer {
            self.ring();
        }
        let has_copy = self.cross.as_ref().is_some_and(|cross| cross.has_work() && cross.is_in_use());
        idle && !self.hung_up && !has_copy && (!blocked || self.writer.arm())
    }

    /// Spares the other end the doorbell while this one polls.
    fn disarm(&mut self) {
        self.reader.disarm();
        self.writer.disarm();
    }
}

#[cold]
fn ring_doorbell(socket: &UnixStream) {
    // A full socket has rung already, and a broken one shows as a hang-up.
    let _ = rustix::io::retry_on_intr(|| rustix::net::send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL));
}

impl Transport for Link {
    type Shared = HotLinks;

    /// Readable when the doorbell has rung, or the other end has gone.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn trust(&mut self, pool: &Pool, peer: &str) {
        self.views = Some(Box::new(Views::new(pool, peer.into())));
        self.cross = Cross::new(&self.segment, self.side, &self.socket, peer.into()).map(Box::new);
    }

    fn stop(&mut self, _: Context<'_, HotLinks>) -> Vec<Payload> {
        let viewed = self.views.iter_mut().flat_map(|views| views.take_registered());
        viewed.chain(self.cross.iter_mut().flat_map(|cross| cross.stop(&self.socket))).collect()
    }

    #[inline]
    fn write(&mut self, cx: Context<'_, HotLinks>, head: &[u8], body: &[u8]) -> usize {
        self.write_prefix(head, body, cx.shared)
    }

    #[inline]
    fn flush(&mut self, _: Context<'_, HotLinks>) -> Flush {
        self.publish();
        Flush::Done
    }

    #[inline]
    fn backlog(&self) -> usize {
        self.writer.unpublished()
    }

    /// The ring outlives this process, so whatever is published is as good as delivered.
    fn undelivered(&mut self, _: Context<'_, HotLinks>) -> usize {
        self.publish();
        0
    }

    fn warm(&mut self, cx: Context<'_, HotLinks>) -> Polling {
        self.writer.share_cache(cx.shared.compete());
        self.disarm();
        Polling::Direct
    }

    #[inline]
    fn is_silent(&self) -> bool {
        self.reader.is_empty() && !self.needs_look
    }

    #[inline]
    fn read(&mut self, cx: Context<'_, HotLinks>, receiver: &mut impl Receiver, turn: Turn) -> Followup {
        let mut cost = 0;
        loop {
            let len = self.read_record(|bytes| receiver.handle_bytes(cx.conn, bytes)).unwrap_or_else(|cause| {
                receiver.handle_link_end(cx.conn, cause);
                0
            });
            cx.common.meter.count_bytes(len);
            if len >= LONG_RECORD_BYTES
                && let Some(cross) = &mut self.cross
            {
                cross.handle_record(len);
            }
            cost += len + RECORD_COST_BYTES;
            if len == 0 || cost >= TURN_BYTES {
                break;
            }
            if turn == Turn::Short {
                return Followup::None;
            }
        }
        if self.needs_look {
            self.copy_directly(cx, receiver);
        }
        Followup::None
    }

    fn arm(&mut self, cx: Context<'_, HotLinks>, receiver: &mut impl Receiver) -> bool {
        let armed = self.ask_for_doorbell(receiver.is_blocked(cx.conn));
        if !armed {
            self.disarm();
        }
        armed
    }

    fn handle_event(&mut self, cx: Context<'_, HotLinks>, _: EventFlags) -> Followup {
        let read = match &mut self.views {
            Some(views) => views.read(&self.socket, &mut cx.common.jobs),
            None => rustix::net::recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT).map(|(count, _)| count),
        };
        self.hung_up |= !matches!(read, Ok(1..) | Err(Errno::AGAIN | Errno::INTR));
        self.review_needs();
        Followup::Warm
    }

    /// Gives the pages of the outgoing ring back to the system, unless it holds unread records.
    fn shrink(&mut self) -> Upkeep {
        let shrunk = self.writer.shrink(|offset, len| self.segment.release(offset, len));
        if shrunk { Upkeep::Finished } else { Upkeep::Needed }
    }

    fn zero_copy(&self, payload: &Payload) -> ZeroCopy {
        match (&self.views, &self.cross) {
            (Some(views), _) if views.region_of(payload).is_some() => ZeroCopy::View,
            (_, Some(cross)) if cross.suits(payload) => ZeroCopy::Read,
            _ => ZeroCopy::None,
        }
    }

    fn register(&mut self, cx: Context<'_, HotLinks>, id: u64, payload: Payload) -> Result<Option<Remote>, Payload> {
        let registered = match (&mut self.views, &mut self.cross) {
            (Some(views), _) if let Some(region) = views.region_of(&payload) => {
                views.register(&self.socket, &mut cx.common.jobs, id, region, payload)
            }
            (_, Some(cross)) => cross.register(id, payload),
            _ => Err(payload),
        };
        self.review_needs();
        registered.map(Some)
    }

    fn deregister(&mut self, id: u64, taken: bool) -> Option<Payload> {
        let payload = self.views.as_mut()?.deregister(id, taken).or_else(|| self.cross.as_mut()?.deregister(id));
        self.review_needs();
        payload
    }

    fn fetch(
        &mut self,
        _: Context<'_, HotLinks>,
        id: u64,
        at: Remote,
        len: usize,
        storage: Storage,
    ) -> Result<(), Storage> {
        let Some(cross) = &mut self.cross else { return Err(storage) };
        cross.fetch(id, at, len, storage);
        self.review_needs();
        Ok(())
    }

    fn view(&mut self, cx: Context<'_, HotLinks>, at: Remote, len: usize) -> Option<Bytes> {
        self.views.as_mut()?.view(&self.socket, &mut cx.common.jobs, at, len)
    }
}
