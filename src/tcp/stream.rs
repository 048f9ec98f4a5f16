//! One TCP or Unix socket, with the bytes that wait to go into it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bytes::Bytes;
use socket2::{Domain, Socket};

use super::driver::{Driver, Op, Outcome};
use super::encrypted::{Encrypted, SendOrKeep};
use super::health;
use super::zero_copy::ZeroCopySends;
use crate::proto::{ConnId, DirectTarget};
use crate::tls::Session;
use crate::transport::{Jobs, Poller, Token};

/// Bodies up to this size are gathered, so that sends that were called together leave in one write.
const GATHERED_BODY_BYTES: usize = 16 << 10;
/// Gathering stops here until the socket has taken some.
const GATHER_LIMIT_BYTES: usize = 64 << 10;
/// One system call copies no more of a long body. The kernel puts acknowledgements aside during a call, and so cannot reuse
/// its pages while they are still in the cache. This is just under eight segments of the largest size.
const WRITTEN_AT_ONCE_BYTES: usize = 511 << 10;
/// So much of a long body is encrypted for one system call: whole records, which stay in the cache meanwhile.
const ENCRYPTED_AT_ONCE_BYTES: usize = 64 << 10;

/// What the poller reports of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Watch {
    /// The socket is hot or has a multishot receive, and is not in the poller.
    Nothing,
    Input,
    InputAndRoom,
}

/// One end of a TCP connection.
#[derive(Debug)]
pub struct Link {
    socket: Socket,
    tls: Option<Box<Encrypted>>,
    /// Written, and not yet with the kernel. With TLS these are records.
    gathered: Vec<u8>,
    /// The socket took less than it was given; nothing is tried until [`Link::unblock`].
    blocked: bool,
    /// Writing has failed. What the other end sent before is still read.
    write_error: Option<io::Error>,
    /// `None` for a Unix socket, which has no host to fall silent.
    health: Option<health::Health>,
    watch: Watch,
    /// Only for clear text to another host.
    zero_copy: Option<Box<ZeroCopySends>>,
}

impl Link {
    pub fn new(socket: Socket, session: Option<Session>, peer_timeout: Duration) -> io::Result<Link> {
        socket.set_nonblocking(true)?;
        let (mut health, mut zero_copy) = (None, None);
        if socket.domain()? != Domain::UNIX {
            socket.set_tcp_nodelay(true)?;
            health = Some(health::Health::watch(&socket, peer_timeout)?);
            if session.is_none() && leaves_host(&socket) {
                zero_copy = ZeroCopySends::enable(&socket, peer_timeout).map(Box::new);
            }
        }
        let tls = session.map(|session| Box::new(Encrypted::new(session)));
        let watch = Watch::Input;
        Ok(Link { socket, tls, gathered: Vec::new(), blocked: false, write_error: None, health, watch, zero_copy })
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Takes a prefix of `head` and `body`, and returns its length.
    #[inline]
    pub(super) fn send(&mut self, driver: &mut Driver, head: &[u8], body: &[u8]) -> usize {
        if body.len() <= GATHERED_BODY_BYTES && self.backlog() < GATHER_LIMIT_BYTES {
            let gathered = self.tls.as_mut().map_or(&mut self.gathered, |tls| &mut tls.clear_text);
            gathered.extend_from_slice(head);
            gathered.extend_from_slice(body);
            return head.len() + body.len();
        }
        if !self.is_writable() {
            return 0;
        }
        if self.tls.is_some() {
            return self.send_encrypted(driver, head, body);
        }
        let body = &body[..body.len().min(WRITTEN_AT_ONCE_BYTES)];
        let outcome = driver.run_one(Op::send(self.socket.as_fd(), [&self.gathered, head, body]));
        self.sent(outcome, head.len() + body.len())
    }

    pub(super) fn suits_zero_copy(&self, len: usize) -> bool {
        self.zero_copy.as_ref().is_some_and(|sends| sends.suits(len))
    }

    /// As [`Link::send`], but the kernel reads `body` in place. All before it is copied, by a call of its own.
    pub(super) fn send_in_place(&mut self, driver: &mut Driver, head: &[u8], body: &Bytes) -> usize {
        self.gathered.extend_from_slice(head);
        self.flush_now(driver);
        if !self.is_writable() {
            return head.len();
        }
        head.len()
            + match self.zero_copy.as_mut().and_then(|sends| sends.send(&self.socket, body)) {
                Some(outcome) => self.sent(outcome, body.len()),
                None => self.send(driver, &[], body),
            }
    }

    /// Lets go of the bodies that the kernel has sent.
    #[inline]
    pub(super) fn release_sent(&mut self, jobs: &mut Jobs) {
        let Some(sends) = &mut self.zero_copy else { return };
        let bodies = sends.take_reported(&self.socket);
        if !bodies.is_empty() {
            jobs.defer(move || drop(bodies));
        }
    }

    /// The link is about to be dropped. Bodies that the kernel has yet to send outlive it.
    pub(super) fn keep_unsent(&mut self) {
        self.zero_copy.take().into_iter().for_each(|sends| sends.linger(&self.socket));
    }

    /// What is encrypted cannot be taken back, so no more is until the socket has had the last.
    fn send_encrypted(&mut self, driver: &mut Driver, head: &[u8], body: &[u8]) -> usize {
        self.flush_now(driver);
        if !self.is_writable() {
            return 0;
        }
        let body = &body[..body.len().min(ENCRYPTED_AT_ONCE_BYTES - head.len())];
        let tls = self.tls.as_mut().expect("the link is encrypted");
        match tls.encrypt(head, body, &mut SendOrKeep { socket: &self.socket, waiting: &mut self.gathered }) {
            Ok(()) if self.gathered.is_empty() => tls.handle_all_sent(),
            Ok(()) => self.flush_now(driver),
            Err(cause) => self.write_error = Some(io::Error::other(cause)),
        }
        head.len() + body.len()
    }

    /// With TLS, turns the short writes so far into records.
    #[inline]
    pub(super) fn encrypt_gathered(&mut self) {
        if let Some(Err(cause)) = self.tls.as_mut().map(|tls| tls.encrypt(&[], &[], &mut self.gathered)) {
            self.write_error = Some(io::Error::other(cause));
        }
    }

    pub(super) fn flush_now(&mut self, driver: &mut Driver) {
        if let Some(outcome) = self.flush_op().map(|op| driver.run_one(op)) {
            self.sent(outcome, 0);
        }
    }

    /// Shows `take` the stream's next bytes, given those that have come out of the socket.
    #[inline]
    pub(super) fn decrypt(&mut self, bytes: &[u8], mut take: impl FnMut(&[u8])) -> Result<(), String> {
        match &mut self.tls {
            Some(tls) => return tls.session.decrypt(bytes, take),
            None => take(bytes),
        }
        Ok(())
    }

    /// If not, what comes out of the socket can go straight to a message's buffer.
    #[inline]
    pub(super) fn is_encrypted(&self) -> bool {
        self.tls.is_some()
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
        if let Some(tls) = self.tls.as_mut().filter(|_| self.gathered.is_empty() && self.write_error.is_none()) {
            tls.handle_all_sent();
        }
        count.saturating_sub(gathered)
    }

    /// The written bytes that the other end could not read from what the kernel has.
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.tls.as_ref().map_or(self.gathered.len(), |tls| tls.backlog())
    }

    /// Lets the next write or flush try the socket again, and says whether it had been full.
    pub(super) fn unblock(&mut self) -> bool {
        std::mem::take(&mut self.blocked)
    }

    fn wanted_watch(&self) -> Watch {
        if self.blocked { Watch::InputAndRoom } else { Watch::Input }
    }

    /// Whether the poller watches it for input alone: not for room, nor for the kernel's report on a send.
    pub(super) fn may_leave_poller(&self) -> bool {
        self.watch == Watch::Input && !self.needs_poller()
    }

    #[inline]
    pub(super) fn needs_poller(&self) -> bool {
        self.blocked || self.zero_copy.as_ref().is_some_and(|sends| sends.awaits_report())
    }

    /// Puts a socket back into the poller.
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
        // A Unix socket's bytes are with the other end as soon as they are written.
        self.backlog() + if self.health.is_some() { health::unacknowledged_bytes(&self.socket) } else { 0 }
    }

    /// To be called from time to time until all is delivered: fails if the other host has fallen silent.
    pub(super) fn check_host(&mut self) -> Result<(), String> {
        match &self.write_error {
            Some(error) if health::unread_bytes(&self.socket) == 0 => Err(health::explain(error)),
            _ => self.health.as_mut().map_or(Ok(()), |health| health.check(&self.socket)),
        }
    }

    /// Frees what the gathering buffer does not need just now.
    pub(super) fn free_buffer(&mut self) {
        self.gathered.shrink_to_fit();
        self.tls.iter_mut().for_each(|tls| tls.clear_text.shrink_to_fit());
    }
}

/// A connection to this host itself has a loopback address, or one address, at both ends.
fn leaves_host(socket: &Socket) -> bool {
    let ends = [socket.local_addr(), socket.peer_addr()].map(|end| Some(end.ok()?.as_socket()?.ip().to_canonical()));
    matches!(ends, [Some(near), Some(far)] if near != far && !far.is_loopback())
}

fn unwatchable(cause: io::Error) -> String {
    format!("its socket cannot be watched: {cause}")
}

#[test]
fn a_connection_between_two_loopback_addresses_does_not_leave_the_host() {
    for address in ["127.0.0.1:0", "127.0.0.2:0"] {
        let listener = std::net::TcpListener::bind(address).unwrap();
        assert!(!leaves_host(&std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap().into()));
    }
}
