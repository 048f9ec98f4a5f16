//! Tells a silent host from a process that is merely busy or stopped.
//!
//! A live host's kernel answers whatever its process does. Keepalive covers an idle connection. `TCP_USER_TIMEOUT`
//! would cover the rest, but it also ends a connection whose reader only keeps its window shut; so instead this looks
//! at whether retransmissions and window probes are being answered.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

/// Caps the pause between retransmissions and between window probes; since Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
const SILENT: &str = "its host did not answer within the peer timeout (TAGWIRE_PEER_TIMEOUT)";

#[derive(Debug)]
pub struct Health {
    timeout: Duration,
    /// The last check found no answer. One check may just have come before it.
    suspect: bool,
}

impl Health {
    pub fn watch(socket: &Socket, timeout: Duration) -> io::Result<Health> {
        // The kernel counts whole seconds, up to 32,767.
        let seconds = timeout.as_secs().clamp(2, 100_000);
        let interval = (seconds / 6).max(1);
        let probes = (seconds / interval / 2).clamp(1, 4);
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs((seconds - probes * interval).min(32_767)))
            .with_interval(Duration::from_secs(interval))
            .with_retries(probes as u32);
        socket.set_tcp_keepalive(&keepalive)?;
        let longest_pause_ms = (seconds * 250).clamp(1000, 120_000) as libc::c_int;
        // SAFETY: the value is an int, as this option takes. Older kernels refuse it, and notice silence later.
        unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                TCP_RTO_MAX_MS,
                (&raw const longest_pause_ms).cast(),
                4,
            )
        };
        Ok(Health { timeout, suspect: false })
    }

    pub fn check(&mut self, socket: &Socket) -> Result<(), String> {
        // SAFETY: all zeros is a valid `tcp_info`, and the kernel writes no more than `len` bytes of it.
        let info = unsafe {
            let (mut info, mut len) =
                (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as libc::socklen_t);
            libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
            info
        };
        let resent_in_vain = info.tcpi_retransmits > 0 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
        let silent = (resent_in_vain || info.tcpi_probes >= 2)
            && Duration::from_millis(info.tcpi_last_ack_recv.into()) >= self.timeout;
        if std::mem::replace(&mut self.suspect, silent) && silent { Err(SILENT.to_owned()) } else { Ok(()) }
    }
}

/// Completes "… was lost: ".
pub fn explain(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::TimedOut => SILENT.to_owned(),
        io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => {
            "its process ended, or dropped the connection".to_owned()
        }
        _ => error.to_string(),
    }
}

pub fn unacknowledged_bytes(socket: &Socket) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: this request, SIOCOUTQ on a socket, writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut count) };
    count as usize
}

pub fn unread_bytes(socket: &Socket) -> u64 {
    rustix::io::ioctl_fionread(socket).unwrap_or(0)
}
