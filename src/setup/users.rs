//! Who is at the other end of a Unix socket, by the kernel's word.

use std::{io, os::fd::AsRawFd};

/// How every user appears whom a user namespace does not map.
const UNMAPPED_USER: libc::uid_t = 65534;

/// Fails unless the other end is the same user as this process.
pub(crate) fn require_same_user(socket: &socket2::Socket) -> io::Result<()> {
    let (ours, theirs) = (rustix::process::geteuid().as_raw(), credentials(socket)?.uid);
    let text = if ours != theirs {
        format!("the two ends run as different users ({ours} and {theirs})")
    } else if may_be_anybody(theirs)? {
        format!("in this user namespace, user {UNMAPPED_USER} may be anybody; run as a user that it maps")
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, text))
}

/// The other end's user, if that is sure.
pub(super) fn user_behind(socket: &socket2::Socket) -> Option<u32> {
    credentials(socket).ok().map(|it| it.uid).filter(|&user| may_be_anybody(user).is_ok_and(|may| !may))
}

/// The other end's process, unless it is in another container.
pub(super) fn process_behind(socket: &socket2::Socket) -> Option<i32> {
    credentials(socket).ok().map(|it| it.pid).filter(|&process| process != 0)
}

fn may_be_anybody(user: libc::uid_t) -> io::Result<bool> {
    let map = || std::fs::read_to_string("/proc/self/uid_map");
    Ok(user == UNMAPPED_USER && !map()?.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// rustix's call will not do: it cannot hold the process id 0, which a peer in another container has.
fn credentials(socket: &socket2::Socket) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `out` points to `len` writable bytes of the type that this option fills in.
    let status = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
    if status == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}
