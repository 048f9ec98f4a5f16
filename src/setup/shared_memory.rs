//! Moves a connection to shared memory, if both ends are one user, and a Unix socket can join them.
//!
//! The acceptor names a fresh Unix socket and a token over TCP. The dialer connects there, sends the token with the
//! rings' memfd, and says so over TCP; the acceptor takes them, and gives its verdict over TCP. So the acceptor never
//! waits on the Unix socket, whose name anybody on the machine can see.
//!
//! A connection that is a Unix socket already needs no other, and so works between network namespaces. There the memfd
//! follows the dialer's word that it has made the rings.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags},
};
use tokio::time::Instant;

use super::{
    Fault,
    address::{Address, random_name},
    codec::{malformed, wire},
    dial::Backoff,
    negotiate::Tried,
    random,
    socket::Socket,
    users::require_same_user,
};
use crate::{
    Error, ErrorKind, Result, memory,
    proto::{handshake::Role, wire::Version},
    reactor::Link,
    shm,
};

/// How many connections to the Unix socket are searched for the dialer's.
const MOST_CONNECTIONS: usize = 64;
/// How long to wait for others to take the descriptors that this user has in transit, which `ulimit -n` caps.
const TRANSIT_PATIENCE: Duration = Duration::from_secs(10);
/// Wire version 1 knows no other size.
const V1_RING_BYTES: usize = 1 << 20;

type Token = [u8; 16];

/// The Unix socket to which the dialer is to pass the memfd, and the token by which it will be known there.
struct Handover {
    name: String,
    token: Token,
}
wire!(struct Handover { name, token });

pub(super) async fn try_it(tcp: &Socket, role: Role) -> Result<Tried, Fault> {
    let link = match role {
        Role::Dialer if tcp.is_local() => as_local_dialer(tcp).await?,
        Role::Acceptor if tcp.is_local() => as_local_acceptor(tcp).await?,
        Role::Dialer => as_dialer(tcp).await?,
        Role::Acceptor => as_acceptor(tcp).await?,
    };
    Ok(link.map(Link::Shm).map_err(|error| error.to_string()))
}

async fn as_dialer(tcp: &Socket) -> Result<Result<shm::Link>, Fault> {
    let link = match tcp.recv::<Result<Handover>>().await? {
        Ok(handover) => deliver(handover, tcp.wire_version()).await,
        Err(error) => return Ok(Err(error)),
    };
    tcp.send(&outcome(&link)).await?;
    Ok(tcp.recv::<Result<()>>().await?.and(link))
}

async fn as_acceptor(tcp: &Socket) -> Result<Result<shm::Link>, Fault> {
    let (name, token) = (random_name()?, random()?);
    let listener = Address::Local(name.clone()).listen().map_err(|error| Error::io("cannot make a Unix socket", error));
    tcp.send(&outcome(&listener).map(|()| Handover { name, token })).await?;
    let link = match listener {
        Ok(listener) => tcp.recv::<Result<()>>().await?.and_then(|()| collect(listener, &token)),
        Err(error) => return Ok(Err(error)),
    };
    tcp.send(&outcome(&link)).await?;
    Ok(link)
}

async fn as_local_dialer(unix: &Socket) -> Result<Result<shm::Link>, Fault> {
    let made = make_rings(unix.raw(), unix.wire_version());
    unix.send(&outcome(&made)).await?;
    if let Ok((_, memfd)) = &made {
        pass_on(unix.raw(), &Token::default(), memfd).await?;
    }
    Ok(unix.recv::<Result<()>>().await?.and(made).map(|(link, _)| link))
}

async fn as_local_acceptor(unix: &Socket) -> Result<Result<shm::Link>, Fault> {
    let link = match unix.recv::<Result<()>>().await? {
        Ok(()) => {
            unix.readable().await;
            let memfd = receive_memfd(unix.raw(), &Token::default()).ok_or_else(malformed)?;
            let open = |memfd| {
                require_same_user(unix.raw()).and_then(|()| shm::Link::open(unix.raw().try_clone()?.into(), memfd))
            };
            memfd.and_then(open).map_err(|error| Error::io("cannot take the rings", error))
        }
        Err(error) => Err(error),
    };
    unix.send(&outcome(&link)).await?;
    Ok(link)
}

fn outcome<T>(result: &Result<T>) -> Result<()> {
    result.as_ref().map(drop).map_err(Error::clone)
}

async fn deliver(handover: Handover, version: Version) -> Result<shm::Link> {
    let socket = match Socket::connect(&Address::Local(handover.name)).await {
        Ok(socket) => socket.into_raw(),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            let text = "the ends are on different machines or in different network namespaces; allow tcp as well";
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
        Err(error) => return Err(Error::io("cannot connect a Unix socket", error)),
    };
    let (link, memfd) = make_rings(&socket, version)?;
    pass_on(&socket, &handover.token, &memfd).await.map(|()| link)
}

fn make_rings(socket: &socket2::Socket, version: Version) -> Result<(shm::Link, OwnedFd)> {
    require_same_user(socket).map_err(|error| Error::io("memory is shared only within one user", error))?;
    let ring_bytes = if version == Version::V1 { V1_RING_BYTES } else { memory::lap_bytes() };
    let created = socket.try_clone().and_then(|doorbell| shm::Link::create(doorbell.into(), ring_bytes));
    created.map_err(|error| Error::io("cannot make the rings", error))
}

async fn pass_on(socket: &socket2::Socket, token: &Token, memfd: &OwnedFd) -> Result<()> {
    let (mut backoff, start) = (Backoff::default(), Instant::now());
    loop {
        match send_memfd(socket, token, memfd) {
            Err(Errno::TOOMANYREFS) if start.elapsed() < TRANSIT_PATIENCE => backoff.wait().await,
            sent => return sent.map(drop).map_err(|error| Error::io("cannot pass the rings on", error)),
        }
    }
}

fn collect(listener: socket2::Socket, token: &Token) -> Result<shm::Link> {
    let failed = |error| Error::io("cannot take the rings", error);
    for _ in 0..MOST_CONNECTIONS {
        let (socket, _) = listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK).map_err(failed)?;
        if require_same_user(&socket).is_ok()
            && let Some(memfd) = receive_memfd(&socket, token)
        {
            return memfd.and_then(|memfd| shm::Link::open(socket.into(), memfd)).map_err(failed);
        }
    }
    Err(failed(io::Error::other("other processes keep connecting to the Unix socket")))
}

fn send_memfd(socket: &socket2::Socket, token: &Token, memfd: &OwnedFd) -> Result<usize, Errno> {
    let (fds, mut space) = ([memfd.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    rustix::net::sendmsg(socket, &[IoSlice::new(token)], &mut control, SendFlags::NOSIGNAL)
}

/// `None` unless the caller has sent the token.
fn receive_memfd(socket: &socket2::Socket, token: &Token) -> Option<io::Result<OwnedFd>> {
    let (mut shown, mut space) = (Token::default(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut shown)], &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
    let memfd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    // The kernel drops a descriptor for which the receiver has no room.
    (shown == *token).then(|| memfd.ok_or(Errno::MFILE.into()))
}

#[test]
fn wire_version_1_gets_the_only_segment_that_it_can_open() {
    let (socket, _other_end) = std::os::unix::net::UnixStream::pair().unwrap();
    let (_link, memfd) = make_rings(&socket.into(), Version::V1).unwrap();
    assert_eq!(rustix::fs::fstat(memfd).unwrap().st_size, 2_162_688);
}
