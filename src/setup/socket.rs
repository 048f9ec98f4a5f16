//! One asynchronous socket type for TCP and Unix sockets, listening or connected, with or without TLS. It reads no
//! further than it is asked to, or than the end of that TLS record.

use std::{
    collections::VecDeque,
    io::{self, Read},
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    task::{Context, Poll, ready},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    net::{RecvFlags, SendFlags},
};
use socket2::{Domain, TcpKeepalive};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    Fault,
    address::Address,
    codec::{Wire, malformed},
};
use crate::{
    Error, ErrorKind,
    proto::wire::Version,
    tls::{Certificate, ExportedKey, Session},
};

/// Ample for every set-up message but a job's directory.
const SMALL_MESSAGE_BYTES: usize = 8 << 10;
/// How long an end that has failed a TLS handshake waits for the other to read why, and hang up.
const ALERT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Socket {
    inner: AsyncFd<socket2::Socket>,
    version: OnceLock<Version>,
    tls: OnceLock<Mutex<Tls>>,
}

#[derive(Debug)]
struct Tls {
    session: Session,
    /// The rest of the last record.
    unread: VecDeque<u8>,
}

impl Socket {
    /// Registers a non-blocking socket with the current runtime.
    pub fn new(socket: socket2::Socket) -> io::Result<Socket> {
        register(socket).map(|inner| Socket { inner, version: OnceLock::new(), tls: OnceLock::new() })
    }

    /// Records the wire version that the handshake has settled on.
    pub fn set_wire_version(&self, version: Version) {
        self.version.get_or_init(|| version);
    }

    pub fn wire_version(&self) -> Version {
        *self.version.get().expect("the handshake comes first")
    }

    pub async fn connect(address: &Address) -> io::Result<Socket> {
        let (socket, address) = address.socket()?;
        match socket.connect(&address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let socket = Socket::new(socket)?;
        socket.inner.writable().await?.retain_ready();
        if let Some(error) = socket.raw().take_error()? {
            return Err(error);
        }
        // With nobody listening at a local port, the kernel may give us that very port and join us to ourselves.
        if !address.is_unix() && socket.raw().local_addr()?.as_socket() == address.as_socket() {
            socket.raw().set_linger(Some(Duration::ZERO))?;
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        Ok(socket)
    }

    /// The next connection. An error means that somebody is waiting: `accept` itself reports a lack of descriptors
    /// even when nobody is.
    pub fn poll_accept(&self, context: &mut Context<'_>) -> Poll<io::Result<Socket>> {
        loop {
            let mut guard = ready!(self.inner.poll_read_ready(context))?;
            if rustix::event::poll(&mut [PollFd::new(self.raw(), PollFlags::IN)], Some(&Timespec::default())) == Ok(0) {
                guard.clear_ready();
            } else if let Ok(accepted) = guard.try_io(|_| self.raw().accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK))
            {
                return Poll::Ready(accepted.and_then(|(socket, _)| Socket::new(socket)));
            }
        }
    }

    pub fn raw(&self) -> &socket2::Socket {
        self.inner.get_ref()
    }

    pub fn into_raw(self) -> socket2::Socket {
        self.inner.into_inner()
    }

    /// The socket, and its TLS session if it has one.
    pub fn into_parts(self) -> (socket2::Socket, Option<Session>) {
        let tls = self.tls.into_inner().map(|tls| tls.into_inner().unwrap_or_else(PoisonError::into_inner));
        (self.inner.into_inner(), tls.map(|tls| tls.session))
    }

    pub fn is_local(&self) -> bool {
        self.raw().domain().is_ok_and(|domain| domain == Domain::UNIX)
    }

    /// The other end's address, unless this is a Unix socket.
    pub fn remote_address(&self) -> Option<SocketAddr> {
        let mut address = self.raw().peer_addr().ok()?.as_socket()?;
        address.set_ip(address.ip().to_canonical());
        Some(address)
    }

    /// The other end, for messages.
    pub fn peer_name(&self) -> String {
        let process = || super::users::process_behind(self.raw()).map(|id| format!("process {id} of this machine"));
        self.remote_address()
            .map(|address| address.to_string())
            .or_else(process)
            .unwrap_or_else(|| "this machine".into())
    }

    /// Makes a TCP connection fail once the other host has been silent for about `timeout`. A process that is only
    /// stopped is not silent, since its kernel answers and set-up never fills its window.
    pub fn watch_for_silence(&self, timeout: Duration) -> io::Result<()> {
        if self.is_local() {
            return Ok(());
        }
        let timeout = timeout.min(Duration::from_secs(24 * 3600));
        let every = (timeout / 4).max(Duration::from_secs(1));
        self.raw().set_tcp_nodelay(true)?;
        self.raw().set_tcp_keepalive(&TcpKeepalive::new().with_time(every).with_interval(every))?;
        self.raw().set_tcp_user_timeout(Some(timeout))
    }

    /// Waits until there is something to read, or the connection has ended. Cancel-safe.
    pub async fn readable(&self) {
        let _ = self.receive(&mut [0], RecvFlags::PEEK).await;
    }

    /// Reads at least one byte.
    pub async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.tls().map(|mut tls| tls.unread.read(buffer)).transpose()? {
                None => return self.receive(buffer, RecvFlags::empty()).await,
                Some(0) => self.receive_tls().await?,
                Some(len) => return Ok(len),
            }
        }
    }

    async fn receive(&self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
        let receive = |socket: &socket2::Socket| Ok(rustix::net::recv(socket, &mut *buffer, flags)?.0);
        match self.inner.async_io(Interest::READABLE, receive).await? {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end hung up")),
            len => Ok(len),
        }
    }

    pub async fn read_exact(&self, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let len = self.read(buffer).await?;
            buffer = &mut buffer[len..];
        }
        Ok(())
    }

    pub async fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        let mut records = Vec::new();
        let encrypted = self.tls().map(|mut tls| tls.session.encrypt(&[bytes], &mut records)).transpose();
        self.transmit(if encrypted.map_err(denied)?.is_some() { &records } else { bytes }).await
    }

    async fn transmit(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = |socket: &socket2::Socket| Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL)?);
            bytes = &bytes[self.inner.async_io(Interest::WRITABLE, send).await?..];
        }
        Ok(())
    }

    /// Writes one message, behind its length.
    pub async fn send<T: Wire + Sync>(&self, message: &T) -> io::Result<()> {
        let bytes = message.encode();
        self.write_all(&[(bytes.len() as u32).encode(), bytes].concat()).await
    }

    /// Reads one small message.
    pub async fn recv<T: Wire>(&self) -> Result<T, Fault> {
        self.recv_up_to(SMALL_MESSAGE_BYTES).await
    }

    pub async fn recv_up_to<T: Wire>(&self, most_bytes: usize) -> Result<T, Fault> {
        let mut len = [0; 4];
        self.read_exact(&mut len).await?;
        let len = Some(u32::from_le_bytes(len) as usize).filter(|&len| len <= most_bytes).ok_or_else(malformed)?;
        let mut bytes = vec![0; len];
        self.read_exact(&mut bytes).await?;
        Ok(T::decode(&bytes)?)
    }
}

/// TLS.
impl Socket {
    fn tls(&self) -> Option<MutexGuard<'_, Tls>> {
        self.tls.get().map(|tls| tls.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Runs the session's handshake. All that is read or written afterwards goes through it.
    pub async fn encrypt(&self, session: Session) -> io::Result<ExportedKey> {
        self.tls.get_or_init(|| Mutex::new(Tls { session, unread: VecDeque::new() }));
        loop {
            self.write_all(&[]).await?;
            if let Some(tls) = self.tls().filter(|tls| !tls.session.is_handshaking()) {
                return tls.session.exported_key().map_err(denied);
            }
            self.receive_tls().await?;
        }
    }

    /// Takes in more of the current record.
    async fn receive_tls(&self) -> io::Result<()> {
        let mut bytes = vec![0; self.tls().expect("the socket is encrypted").session.bytes_wanted()];
        let len = self.receive(&mut bytes, RecvFlags::empty()).await?;
        let decrypted = self.tls().map(|mut tls| {
            let Tls { session, unread } = &mut *tls;
            session.decrypt(&bytes[..len], |contents| unread.extend(contents))
        });
        let Some(Err(why)) = decrypted else { return Ok(()) };
        // Closing with bytes unread would reset the connection, and the alert that says why might never be read.
        let take_leave = async {
            self.write_all(&[]).await?;
            self.raw().shutdown(std::net::Shutdown::Write)?;
            while self.receive(&mut [0; 256], RecvFlags::empty()).await.is_ok() {}
            io::Result::Ok(())
        };
        let _ = tokio::time::timeout(ALERT_PATIENCE, take_leave).await;
        Err(denied(why))
    }

    /// The other end's certificate and its issuers, if they were checked.
    pub fn certificates(&self) -> Vec<Certificate> {
        self.tls().map(|tls| tls.session.verified_chain()).unwrap_or_default()
    }
}

fn denied(why: String) -> io::Error {
    Error::new(ErrorKind::Denied, why).into()
}

/// Has the current runtime watch a descriptor.
#[allow(deprecated, reason = "it is sound for an owned descriptor, and its successor needs the newest tokio")]
pub(crate) fn register<T: AsRawFd + Into<OwnedFd>>(owned: T) -> io::Result<AsyncFd<T>> {
    AsyncFd::new(owned)
}
