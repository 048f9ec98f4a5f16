//! Sends with `MSG_ZEROCOPY`: the network card reads a long body where it lies.
//!
//! The kernel numbers such sends, and reports ranges of them on the socket's error queue once it needs their pages no
//! more. io_uring's `SEND_ZC` does the same, but reports through the submitting thread, which may be computing, or gone.
//!
//! Invariant: a body is not dropped before its report. Its memory could be used again, and then be sent in its place.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use bytes::Bytes;
use socket2::Socket;

use super::driver::{FLAGS, Outcome};
use crate::signals::spawn_without_signals;

/// For fewer bytes, pinning the pages and reading the report cost about as much as the copy.
const SHORTEST_BYTES: usize = 64 << 10;
/// How often a socket that has lost its link is asked for reports.
const LINGER_PERIOD: Duration = Duration::from_millis(20);
/// From `linux/errqueue.h`.
const ORIGIN_ZEROCOPY: u8 = 5;
const CODE_COPIED: u8 = 1;

/// One socket's sends without a copy.
#[derive(Debug)]
pub struct ZeroCopySends {
    /// The kernel has made a copy after all, which costs more than one in the first place.
    is_in_vain: bool,
    next_number: u32,
    unreported: VecDeque<(u32, Bytes)>,
    peer_timeout: Duration,
}

impl ZeroCopySends {
    /// `None` if the kernel has none for this socket.
    pub fn enable(socket: &Socket, peer_timeout: Duration) -> Option<ZeroCopySends> {
        let (fd, on, mut is_on, mut len): (_, libc::c_int, libc::c_int, _) = (socket.as_raw_fd(), 1, 0, 4);
        // SAFETY: the value is an int, as this option takes and gives.
        unsafe {
            libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ZEROCOPY, (&raw const on).cast(), len);
            // A sandbox may accept the option, ignore it, and never report.
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_ZEROCOPY, (&raw mut is_on).cast(), &mut len);
        }
        (is_on == on).then(|| ZeroCopySends {
            is_in_vain: false,
            next_number: 0,
            unreported: VecDeque::new(),
            peer_timeout,
        })
    }

    pub fn suits(&self, len: usize) -> bool {
        len >= SHORTEST_BYTES && !self.is_in_vain
    }

    pub fn awaits_report(&self) -> bool {
        !self.unreported.is_empty()
    }

    /// Sends a prefix of `body`. `None` means that its pages cannot be pinned, as beyond `ulimit -l`, and must be copied.
    pub fn send(&mut self, socket: &Socket, body: &Bytes) -> Option<Outcome> {
        match socket.send_with_flags(body, FLAGS | libc::MSG_ZEROCOPY) {
            Ok(count) => {
                self.unreported.push_back((self.next_number, body.clone()));
                self.next_number = self.next_number.wrapping_add(1);
                Some(Ok(Some(count)))
            }
            Err(error) => match error.raw_os_error() {
                Some(libc::ENOBUFS | libc::ENOMEM | libc::EFAULT) => None,
                Some(libc::EAGAIN | libc::EINTR) => Some(Ok(None)),
                _ => Some(Err(error)),
            },
        }
    }

    /// Takes in the kernel's reports, and returns the bodies that it is done with.
    pub fn take_reported(&mut self, socket: &Socket) -> Vec<Bytes> {
        let mut done = Vec::new();
        while !self.unreported.is_empty()
            && let Ok(report) = next_report(socket)
        {
            let Some(report) = report.filter(|report| report.ee_origin == ORIGIN_ZEROCOPY) else { continue };
            self.is_in_vain |= report.ee_code & CODE_COPIED != 0;
            // After a retransmission the ranges may come in any order.
            let (first, last) = (report.ee_info, report.ee_data);
            self.unreported.retain_mut(|(number, body)| {
                let is_reported = number.wrapping_sub(first) <= last.wrapping_sub(first);
                done.extend(is_reported.then(|| std::mem::take(body)));
                !is_reported
            });
        }
        done
    }

    /// The socket is about to be closed. A thread keeps what the kernel is still sending, for up to the peer timeout.
    pub fn linger(mut self, socket: &Socket) {
        if self.unreported.is_empty() {
            return;
        }
        let Ok(socket) = socket.try_clone() else { return };
        let _ = socket.shutdown(Shutdown::Both);
        let _ = spawn_without_signals("tagwire-linger", move || {
            let start = Instant::now();
            while !self.unreported.is_empty() {
                if start.elapsed() > self.peer_timeout {
                    // This resets the connection, and so ends its sends.
                    let _ = rustix::net::connect_unspec(&socket);
                }
                std::thread::sleep(LINGER_PERIOD);
                self.take_reported(&socket);
            }
        });
    }
}

/// Without a descriptor or a thread to wait for their reports, bodies are leaked.
impl Drop for ZeroCopySends {
    fn drop(&mut self) {
        self.unreported.drain(..).for_each(std::mem::forget);
    }
}

/// The next entry of the socket's error queue, unless it has no report.
fn next_report(socket: &Socket) -> io::Result<Option<libc::sock_extended_err>> {
    // Room for one report and the address behind it, aligned for its header.
    let mut control = [0u64; 16];
    // SAFETY: all zeros is a valid, empty header. The kernel writes only within `control`, and the one control message
    // of a TCP socket's error queue begins with a report.
    unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        (message.msg_control, message.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(&control) as _);
        if libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_ERRQUEUE) < 0 {
            return Err(io::Error::last_os_error());
        }
        let header = libc::CMSG_FIRSTHDR(&message);
        Ok((!header.is_null()).then(|| libc::CMSG_DATA(header).cast::<libc::sock_extended_err>().read_unaligned()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::sync::mpsc;

    use super::*;

    const LEN: usize = 1 << 20;
    const GUARD: Duration = Duration::from_secs(60);

    /// Ones that turn to twos when they are dropped, as memory does that is used again.
    struct Spoiling(Vec<u8>, mpsc::Sender<()>);

    impl AsRef<[u8]> for Spoiling {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Spoiling {
        fn drop(&mut self) {
            std::hint::black_box(&mut self.0).fill(2);
            std::hint::black_box(&self.0);
            let _ = self.1.send(());
        }
    }

    /// A connection whose reader has not read the `sent` bytes, more than its window, of a body that only `sends` has.
    struct Stalled {
        sends: ZeroCopySends,
        writer: Socket,
        reader: TcpStream,
        sent: usize,
        dropped: mpsc::Receiver<()>,
    }

    fn stall(peer_timeout: Duration) -> Option<Stalled> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        socket2::SockRef::from(&listener).set_recv_buffer_size(16 << 10).unwrap();
        let writer = Socket::from(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        writer.set_send_buffer_size(LEN).unwrap();
        let (tell, dropped) = mpsc::channel();
        let body = Bytes::from_owner(Spoiling(vec![1; LEN], tell));
        let started = ZeroCopySends::enable(&writer, peer_timeout)
            .and_then(|mut sends| Some((sends.send(&writer, &body)?.unwrap().unwrap(), sends)));
        let Some((sent, sends)) = started else {
            eprintln!("skipped: this kernel, or `ulimit -l`, allows no send without a copy");
            return None;
        };
        Some(Stalled { sends, writer, reader: listener.accept().unwrap().0, sent, dropped })
    }

    #[test]
    fn a_body_is_kept_until_its_report_and_a_copy_by_the_kernel_ends_the_attempts() {
        let Some(Stalled { mut sends, writer, mut reader, sent, dropped }) = stall(GUARD) else { return };
        assert!(sends.take_reported(&writer).is_empty() && sends.suits(LEN) && !sends.suits(100));
        let mut arrived = vec![0; sent];
        reader.read_exact(&mut arrived).unwrap();
        assert!(arrived == vec![1; sent] && dropped.try_recv().is_err());
        let mut errors = [rustix::event::PollFd::new(&writer, rustix::event::PollFlags::ERR)];
        rustix::event::poll(&mut errors, Some(&GUARD.try_into().unwrap())).unwrap();
        assert_eq!(sends.take_reported(&writer).len(), 1);
        assert!(dropped.try_recv().is_ok() && !sends.suits(LEN));
    }

    #[test]
    fn what_was_sent_arrives_unchanged_after_the_socket_is_closed() {
        let Some(Stalled { sends, writer, mut reader, sent, dropped }) = stall(GUARD) else { return };
        sends.linger(&writer);
        drop(writer);
        let mut arrived = Vec::new();
        reader.read_to_end(&mut arrived).unwrap();
        assert!(arrived == vec![1; sent]);
        dropped.recv_timeout(GUARD).unwrap();
    }

    #[test]
    fn a_reader_that_never_reads_keeps_a_body_only_for_the_peer_timeout() {
        let Some(stalled) = stall(Duration::from_millis(300)) else { return };
        stalled.sends.linger(&stalled.writer);
        drop(stalled.writer);
        stalled.dropped.recv_timeout(GUARD).unwrap();
    }
}
