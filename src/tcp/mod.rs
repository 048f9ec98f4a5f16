//! The link over a TCP socket, and the two drivers that move its bytes: io_uring, and plain calls beside epoll.
//!
//! No operation ever waits in the kernel. A batch is submitted and complete within one call, so the kernel never holds
//! a buffer, nothing needs cancelling, and any thread may drive. Readiness comes from the reactor's epoll set.

mod driver;
mod health;
mod uring;

use std::io;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

pub use driver::{Driver, Op, Outcome};
pub use uring::probe_uring;

use crate::proto::DirectTarget;

/// Bodies up to this size are gathered, so that sends that were called together leave in one write.
const GATHERED_BODY_BYTES: usize = 4 << 10;
/// Gathering stops here until the socket has taken some.
const GATHER_LIMIT_BYTES: usize = 64 << 10;

/// One end of a TCP connection.
#[derive(Debug)]
pub struct Link {
    socket: TcpStream,
    /// Written, and not yet with the kernel.
    gathered: Vec<u8>,
    /// The socket took less than it was given; nothing is tried until [`Link::unblock`].
    blocked: bool,
    /// Writing has failed. What the other end sent before is still read.
    write_error: Option<io::Error>,
    health: health::Health,
}

impl Link {
    pub fn new(socket: TcpStream, peer_timeout: Duration) -> io::Result<Link> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        let health = health::Health::watch(&socket, peer_timeout)?;
        Ok(Link { socket, gathered: Vec::new(), blocked: false, write_error: None, health })
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Takes a prefix of `head` and `body`, and returns its length.
    #[inline]
    pub fn write(&mut self, driver: &mut Driver, head: &[u8], body: &[u8]) -> usize {
        if body.len() <= GATHERED_BODY_BYTES && self.gathered.len() < GATHER_LIMIT_BYTES {
            self.gathered.extend_from_slice(head);
            self.gathered.extend_from_slice(body);
            return head.len() + body.len();
        }
        if !self.is_writable() {
            return 0;
        }
        let outcome = driver.run_one(Op::send(self.socket.as_fd(), [&self.gathered, head, body]));
        self.sent(outcome, head.len() + body.len())
    }

    fn is_writable(&self) -> bool {
        !self.blocked && self.write_error.is_none()
    }

    /// The operation that passes the gathered bytes on, if one is called for. Its outcome goes to [`Link::sent`].
    pub fn flush_op(&self) -> Option<Op<'_>> {
        (!self.gathered.is_empty() && self.is_writable())
            .then(|| Op::send(self.socket.as_fd(), [&self.gathered, &[], &[]]))
    }

    /// Accounts for a send of the gathered bytes and `extra` more; returns how many of the latter went.
    pub fn sent(&mut self, outcome: Outcome, extra: usize) -> usize {
        let count = outcome.unwrap_or_else(|error| {
            self.write_error = Some(error);
            None
        });
        let (count, gathered) = (count.unwrap_or(0), self.gathered.len());
        self.blocked = count < gathered + extra && self.write_error.is_none();
        self.gathered.drain(..count.min(gathered));
        count.saturating_sub(gathered)
    }

    #[inline]
    pub fn backlog(&self) -> usize {
        self.gathered.len()
    }

    /// Whether the link waits for the socket to become writable.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    pub fn unblock(&mut self) {
        self.blocked = false;
    }

    /// Reads into `target`. Returns the count, 0 if there is nothing yet, or why there will be
    /// no more.
    pub fn read(&mut self, driver: &mut Driver, target: DirectTarget<'_>) -> Result<usize, String> {
        match target {
            DirectTarget::Overwrite(bytes) => self.received(driver.run_one(Op::recv(self.socket.as_fd(), bytes))),
            DirectTarget::Append(storage, len) => {
                let spare: &mut [MaybeUninit<u8>] = &mut storage.spare()[..len];
                let count = self.received(driver.run_one(Op::recv_uninit(self.socket.as_fd(), spare)))?;
                // SAFETY: the kernel wrote that many bytes at the start of the spare room.
                unsafe { storage.advance(count) };
                Ok(count)
            }
        }
    }

    /// Reads the outcome of a receive as [`Link::read`] does.
    pub fn received(&self, outcome: Outcome) -> Result<usize, String> {
        match (outcome, &self.write_error) {
            (Ok(None), _) => Ok(0),
            (Ok(Some(0)), None) => Err("its process ended, or dropped the connection".to_owned()),
            (Ok(Some(0)), Some(error)) => Err(health::explain(error)),
            (Ok(Some(count)), _) => Ok(count),
            (Err(error), _) => Err(health::explain(&error)),
        }
    }

    /// Whether the other host has acknowledged every byte.
    pub fn is_delivered(&self) -> bool {
        self.gathered.is_empty() && health::unacknowledged_bytes(&self.socket) == 0
    }

    /// To be called from time to time until all is delivered: fails if the other host has fallen silent.
    pub fn check_health(&mut self) -> Result<(), String> {
        match &self.write_error {
            Some(error) if health::unread_bytes(&self.socket) == 0 => Err(health::explain(error)),
            _ => self.health.check(&self.socket),
        }
    }

    /// Frees the gathering buffer; `false` while bytes are under way.
    pub fn shrink(&mut self) -> bool {
        self.gathered.shrink_to_fit();
        self.is_delivered()
    }
}
