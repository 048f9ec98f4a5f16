//! The link between two processes of one user on one machine: a ring for each direction in a sealed `memfd`.
//!
//! A Unix socket carries the doorbell, and its hang-up reports the other end's death. There is no file to go stale,
//! and nothing depends on `/dev/shm`. Whatever is read from the rings is checked like network input.

mod copy;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod ring;
mod views;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use crate::memory::Segment;
use ring::{Reader, Writer};
use views::Views;

/// Whether this process may use shared memory at all.
pub fn probe() -> io::Result<()> {
    Segment::create(ring::SEGMENT_BYTES).map(drop)
}

/// One end of a shared-memory connection.
#[derive(Debug)]
pub struct Link {
    writer: Writer,
    reader: Reader,
    socket: UnixStream,
    hung_up: bool,
    /// Only between ends that trust each other.
    views: Option<Box<Views>>,
    /// What the writer and the reader point into.
    segment: Segment,
}

impl Link {
    /// Makes the rings. The other end passes the descriptor to [`Link::open`].
    pub fn create(socket: UnixStream) -> io::Result<(Link, OwnedFd)> {
        let (segment, memfd) = Segment::create(ring::SEGMENT_BYTES)?;
        Ok((Link::new(socket, segment, 0), memfd))
    }

    pub fn open(socket: UnixStream, memfd: OwnedFd) -> io::Result<Link> {
        Ok(Link::new(socket, Segment::open(memfd.as_fd(), ring::SEGMENT_BYTES)?, 1))
    }

    fn new(socket: UnixStream, segment: Segment, side: usize) -> Link {
        // SAFETY: the segment has the right size, starts zeroed, and lives as long as both halves, in this link.
        let (writer, reader) = unsafe { ring::halves(segment.start(), side) };
        Link { writer, reader, socket, hung_up: false, views: None, segment }
    }

    /// Readable when the doorbell has rung, or the other end has gone.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// `busy_links` is how many the worker has, this one included.
    #[inline]
    pub fn write(&mut self, head: &[u8], body: &[u8], busy_links: usize) -> usize {
        self.writer.share_cache(busy_links > 3);
        self.writer.write(head, body)
    }

    /// Writes a frame with a short body whole, or says that [`Link::write`] is needed.
    #[inline(always)]
    pub fn write_small(&mut self, head: &[u8; 32], body: &[u8]) -> bool {
        self.writer.write_small(head, body)
    }

    /// Whether [`Link::read`] would find nothing.
    #[inline(always)]
    pub fn is_silent(&self) -> bool {
        self.reader.is_empty() && !self.hung_up
    }

    /// Written bytes that the other end cannot see yet.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.writer.unpublished()
    }

    /// Publishes what was written, and wakes the other end if it sleeps.
    #[inline]
    pub fn flush(&mut self) {
        // An answer may be there already, and can travel while the fence waits.
        self.reader.fetch_ahead();
        if self.writer.flush() {
            self.ring();
        }
    }

    /// Shows the next record to `take`, and returns its length: 0 if there is none. The error is why none will come.
    #[inline]
    pub fn read(&mut self, take: impl FnOnce(&[u8])) -> Result<usize, &'static str> {
        let Some(len) = self.reader.read(take) else { return Err("it corrupted the shared ring") };
        if len == 0 {
            return if self.hung_up { Err("its process ended, or dropped the connection") } else { Ok(0) };
        }
        if self.reader.hand_back() {
            self.ring();
        }
        Ok(len)
    }

    #[cold]
    fn ring(&self) {
        // A full socket has rung already, and a broken one shows as a hang-up.
        let _ = rustix::io::retry_on_intr(|| {
            rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
        });
    }

    /// Answers the doorbell.
    pub fn answer(&mut self) {
        let read = match &mut self.views {
            Some(views) => views.read(&self.socket),
            None => rustix::net::recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT).map(|(count, _)| count),
        };
        match read {
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.hung_up = true,
        }
    }

    /// Asks for the doorbell on new records and, if `blocked`, on new room. `false` means that either is here already.
    pub fn arm(&mut self, blocked: bool) -> bool {
        let (idle, wake_writer) = self.reader.arm();
        if wake_writer {
            self.ring();
        }
        idle && !self.hung_up && (!blocked || self.writer.arm())
    }

    /// Spares the other end the doorbell while this one polls.
    pub fn disarm(&mut self) {
        self.reader.disarm();
        self.writer.disarm();
    }

    /// Gives the pages of the outgoing ring back to the system; `false` while it holds unread records.
    pub fn shrink(&mut self) -> bool {
        self.writer.shrink(|offset, len| self.segment.release(offset, len))
    }
}
