//! One asynchronous socket type for TCP and abstract Unix sockets, listening or connected. It buffers nothing.

use std::{
    ffi::OsStr,
    fmt, io,
    net::SocketAddr,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    sync::OnceLock,
    task::{Context, Poll, ready},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    net::{RecvFlags, SendFlags},
};
use socket2::{Domain, SockAddr, TcpKeepalive, Type};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    Fault,
    codec::{Wire, malformed},
};

use crate::proto::wire::Version;

/// Ample for every set-up message but a job's directory.
const SMALL_MESSAGE_BYTES: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    /// An abstract Unix socket: it leaves no file, and is seen only within one network namespace.
    Local(String),
}

impl Address {
    fn socket(&self) -> io::Result<(socket2::Socket, SockAddr)> {
        let address = match self {
            Address::Tcp(address) => (*address).into(),
            Address::Local(name) => SockAddr::unix(OsStr::from_bytes(format!("\0tagwire/{name}").as_bytes()))?,
        };
        Ok((socket2::Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?, address))
    }

    /// A non-blocking socket that listens here. It needs no runtime.
    pub fn listen(&self) -> io::Result<socket2::Socket> {
        let (socket, address) = self.socket()?;
        if !address.is_unix() {
            socket.set_reuse_address(true)?;
        }
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address)?;
        // The kernel cuts this to its own limit.
        socket.listen(i32::MAX)?;
        Ok(socket)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Tcp(address) => address.fmt(f),
            Address::Local(name) => write!(f, "@{name}"),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Socket(AsyncFd<socket2::Socket>, OnceLock<Version>);

impl Socket {
    /// Registers a non-blocking socket with the current runtime.
    pub fn new(socket: socket2::Socket) -> io::Result<Socket> {
        register(socket).map(|socket| Socket(socket, OnceLock::new()))
    }

    /// Records the wire version that the handshake has settled on.
    pub fn set_wire_version(&self, version: Version) {
        self.1.get_or_init(|| version);
    }

    pub fn wire_version(&self) -> Version {
        *self.1.get().expect("the handshake comes first")
    }

    pub async fn connect(address: &Address) -> io::Result<Socket> {
        let (socket, address) = address.socket()?;
        match socket.connect(&address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let socket = Socket::new(socket)?;
        socket.0.writable().await?.retain_ready();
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
            let mut guard = ready!(self.0.poll_read_ready(context))?;
            if rustix::event::poll(&mut [PollFd::new(self.raw(), PollFlags::IN)], Some(&Timespec::default())) == Ok(0) {
                guard.clear_ready();
            } else if let Ok(accepted) = guard.try_io(|_| self.raw().accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK))
            {
                return Poll::Ready(accepted.and_then(|(socket, _)| Socket::new(socket)));
            }
        }
    }

    pub fn raw(&self) -> &socket2::Socket {
        self.0.get_ref()
    }

    pub fn into_raw(self) -> socket2::Socket {
        self.0.into_inner()
    }

    pub fn is_local(&self) -> bool {
        self.raw().domain().is_ok_and(|domain| domain == Domain::UNIX)
    }

    /// The other end's address, for messages.
    pub fn peer_name(&self) -> String {
        match self.raw().peer_addr().ok().and_then(|address| address.as_socket()) {
            Some(address) => SocketAddr::new(address.ip().to_canonical(), address.port()).to_string(),
            None => "this machine".into(),
        }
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
        self.receive(buffer, RecvFlags::empty()).await
    }

    async fn receive(&self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
        let receive = |socket: &socket2::Socket| Ok(rustix::net::recv(socket, &mut *buffer, flags)?.0);
        match self.0.async_io(Interest::READABLE, receive).await? {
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

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = |socket: &socket2::Socket| Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL)?);
            bytes = &bytes[self.0.async_io(Interest::WRITABLE, send).await?..];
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

/// Has the current runtime watch a descriptor.
#[allow(deprecated, reason = "it is sound for an owned descriptor, and its successor needs the newest tokio")]
pub(crate) fn register<T: AsRawFd + Into<OwnedFd>>(owned: T) -> io::Result<AsyncFd<T>> {
    AsyncFd::new(owned)
}

/// Fails unless the other end of this Unix socket is the same user as this process.
pub(crate) fn require_same_user(socket: &socket2::Socket) -> io::Result<()> {
    /// How every user appears whom a user namespace does not map.
    const UNMAPPED_USER: libc::uid_t = 65534;
    let (ours, theirs) = (rustix::process::geteuid().as_raw(), peer_user(socket)?);
    let maps_everyone = || {
        let map = std::fs::read_to_string("/proc/self/uid_map");
        map.map(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    };
    let text = if ours != theirs {
        format!("the two ends run as different users ({ours} and {theirs})")
    } else if theirs == UNMAPPED_USER && !maps_everyone()? {
        format!("in this user namespace, user {UNMAPPED_USER} may be anybody; run as a user that it maps")
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, text))
}

/// rustix's call will not do: it cannot hold the process id 0, which a peer in another container has.
fn peer_user(socket: &socket2::Socket) -> io::Result<libc::uid_t> {
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `out` points to `len` writable bytes of the type that this option fills in.
    let status = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
    if status == 0 { Ok(peer.uid) } else { Err(io::Error::last_os_error()) }
}

/// A name for an [`Address::Local`] that nobody can take in advance.
pub(crate) fn random_name() -> crate::Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(super::random()?)))
}
