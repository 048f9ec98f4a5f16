//! One socket, with the bytes that wait to go into it.

use std::io;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::driver::{Driver, Op, Outcome};
use super::health;
use crate::proto::{ConnId, DirectTarget};
use crate::transport::{Poller, Token};

/// Bodies up to this size are gathered, so that sends that were called together leave in one write.
const GATHERED_BODY_BYTES: usize = 4 << 10;
/// Gathering stops here until the socket has taken some.
const GATHER_LIMIT_BYTES: usize = 64 << 10;

/// What the poller reports of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Watch {
    /// The socket is hot, and not in the poller.
    Nothing,
    Input,
    InputAndRoom,
}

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
    watch: Watch,
}

impl Link {
    pub fn new(socket: TcpStream, peer_timeout: Duration) -> io::Result<Link> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        let health = health::Health::watch(&socket, peer_timeout)?;
        Ok(Link { socket, gathered: Vec::new(), blocked: false, write_error: None, health, watch: Watch::Input })
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Takes a prefix of `head` and `body`, and returns its length.
    #[inline]
    pub(super) fn send(&mut self, driver: &mut Driver, head: &[u8], body: &[u8]) -> usize {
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
    pub(super) fn flush_op(&self) -> Option<Op<'_>> {
        (!self.gathered.is_empty() && self.is_writable())
            .then(|| Op::send(self.socket.as_fd(), [&self.gathered, &[], &[]]))
    }

    /// Accounts for a send of the gathered bytes and `extra` more; returns how many of the latter went.
    pub(super) fn sent(&mut self, outcome: Outcome, extra: usize) -> usize {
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
    pub(super) fn gathered_bytes(&self) -> usize {
        self.gathered.len()
    }

    /// Lets the next write or flush try the socket again, and says whether it had been full.
    pub(super) fn unblock(&mut self) -> bool {
        std::mem::take(&mut self.blocked)
    }

    fn wanted_watch(&self) -> Watch {
        if self.blocked { Watch::InputAndRoom } else { Watch::Input }
    }

    /// Puts a hot socket back into the poller.
    pub(super) fn watch(&mut self, poller: &Poller, conn: ConnId) -> Result<(), String> {
        self.watch = self.wanted_watch();
        poller.add(self.socket(), Token::Link(conn), self.blocked).map_err(unwatchable)
    }

    pub(super) fn unwatch(&mut self, poller: &Poller) {
        self.watch = Watch::Nothing;
        poller.remove(self.socket());
    }

    /// Has the poller report room in a cold socket for just as long as it is full.
    pub(super) fn update_watch(&mut self, poller: &Poller, conn: ConnId) -> Result<(), String> {
        if self.watch == Watch::Nothing || self.watch == self.wanted_watch() {
            return Ok(());
        }
        self.watch = self.wanted_watch();
        poller.modify(self.socket(), Token::Link(conn), self.blocked).map_err(unwatchable)
    }

    /// Reads into `target`. Returns the count, 0 if there is nothing yet, or why there will be
    /// no more.
    pub(super) fn receive(&mut self, driver: &mut Driver, target: DirectTarget<'_>) -> Result<usize, String> {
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

    /// Reads the outcome of a receive as [`Link::receive`] does.
    pub(super) fn received(&self, outcome: Outcome) -> Result<usize, String> {
        match (outcome, &self.write_error) {
            (Ok(None), _) => Ok(0),
            (Ok(Some(0)), None) => Err("its process ended, or dropped the connection".to_owned()),
            (Ok(Some(0)), Some(error)) => Err(health::explain(error)),
            (Ok(Some(count)), _) => Ok(count),
            (Err(error), _) => Err(health::explain(&error)),
        }
    }

    /// The written bytes that the other host has not acknowledged.
    pub(super) fn unacknowledged_bytes(&self) -> usize {
        self.gathered.len() + health::unacknowledged_bytes(&self.socket)
    }

    /// To be called from time to time until all is delivered: fails if the other host has fallen silent.
    pub(super) fn check_host(&mut self) -> Result<(), String> {
        match &self.write_error {
            Some(error) if health::unread_bytes(&self.socket) == 0 => Err(health::explain(error)),
            _ => self.health.check(&self.socket),
        }
    }

    /// Frees what the gathering buffer does not need just now.
    pub(super) fn free_buffer(&mut self) {
        self.gathered.shrink_to_fit();
    }
}

fn unwatchable(cause: io::Error) -> String {
    format!("its socket cannot be watched: {cause}")
}
