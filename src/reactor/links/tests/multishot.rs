//! Many busy sockets go from the poller to multishot receives and back, and their bytes keep their order.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::io::ioctl_fionread;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Record;
use crate::proto::{ConnId, Links};
use crate::reactor::links::{Link, LinkSet};
use crate::transport::{COOLING_TICKS, Turn};
use crate::{IoDriver, tcp};

const PATIENCE: Duration = Duration::from_secs(60);
const FIRST: ConnId = ConnId::new(0);

/// A worker's links, and the plain sockets at their other ends.
struct Rig {
    links: LinkSet,
    record: Record,
    near: HashMap<ConnId, RawFd>,
    far: Vec<TcpStream>,
    sent: Vec<Vec<u8>>,
}

impl Rig {
    fn new(sockets: usize, io: Option<IoDriver>) -> Rig {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let (record, near, far, sent) = Default::default();
        let mut rig = Rig { links: LinkSet::new(io).unwrap(), record, near, far, sent };
        rig.far = Vec::from_iter((0..sockets).map(|index| rig.connect(ConnId::new(index))));
        rig.sent = vec![Vec::new(); sockets];
        rig
    }

    /// Twenty sockets that all have a multishot receive. `None` if this machine has none.
    fn crowded() -> Option<Rig> {
        if let Err(why) = <io_uring::IoUring>::builder().setup_single_issuer().setup_defer_taskrun().build(2) {
            assert!(env::var("TEST_REQUIRE_ALL").as_deref() != Ok("1"), "{why}");
            writeln!(std::io::stderr(), "LEFT OUT: a test of multishot receives needs Linux 6.1 ({why})").unwrap();
            return None;
        }
        let mut rig = Rig::new(20, None);
        assert_eq!(rig.in_poller(0..20), 20);
        rig.keep_busy(0..20);
        assert_eq!(rig.in_poller(0..20), 0);
        Some(rig)
    }

    fn connect(&mut self, conn: ConnId) -> TcpStream {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let far = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let near = listener.accept().unwrap().0;
        self.near.insert(conn, near.as_raw_fd());
        self.links.add(conn, Link::Tcp(tcp::Link::new(near.into(), None, PATIENCE).unwrap())).unwrap();
        far.set_nodelay(true).and(far.set_read_timeout(Some(PATIENCE))).unwrap();
        far
    }

    /// Returns once the bytes are in the links' sockets, into which they must fit.
    fn send(&mut self, sockets: Range<usize>, len: usize) {
        for index in sockets {
            let start = self.sent[index].len();
            self.sent[index].extend((start..start + len).map(|at| (at % 251 + index) as u8));
            self.far[index].write_all(&self.sent[index][start..]).unwrap();
            // SAFETY: its link keeps it open.
            let (near, since) = (unsafe { BorrowedFd::borrow_raw(self.near[&ConnId::new(index)]) }, Instant::now());
            while self.received(index).len() + (ioctl_fionread(near).unwrap() as usize) < start + len {
                assert!(since.elapsed() < PATIENCE);
            }
        }
    }

    fn pass_until(&mut self, mut is_done: impl FnMut(&mut Rig) -> bool) {
        let start = Instant::now();
        while !is_done(self) {
            assert!(start.elapsed() < PATIENCE);
            self.links.poll_cold(&mut self.record);
            self.links.poll_hot(&mut self.record, Turn::Full);
            self.links.flush(&mut self.record);
        }
    }

    fn received(&self, index: usize) -> &[u8] {
        self.record.streams.get(&ConnId::new(index)).map_or(&[], Vec::as_slice)
    }

    fn receive_all(&mut self) {
        self.pass_until(|rig| rig.sent.iter().enumerate().all(|(index, sent)| rig.received(index).len() >= sent.len()));
        assert!(self.sent.iter().enumerate().all(|(index, sent)| self.received(index) == sent));
    }

    fn keep_busy(&mut self, sockets: Range<usize>) {
        for _ in 0..100 {
            self.send(sockets.clone(), 64);
            self.receive_all();
        }
    }

    /// Sends to each socket, and says how many of them the poller reports.
    fn in_poller(&mut self, sockets: Range<usize>) -> usize {
        self.send(sockets, 1);
        let reported = self.links.poller().poll(&mut [const { MaybeUninit::uninit() }; 512]).len();
        self.receive_all();
        reported
    }
}

#[test]
fn sockets_stay_with_the_poller_if_they_are_few_or_a_great_many_or_epoll_is_chosen() {
    for (sockets, io) in [(4, None), (140, None), (20, Some(IoDriver::Epoll))] {
        let mut rig = Rig::new(sockets, io);
        rig.keep_busy(0..sockets);
        assert_eq!(rig.in_poller(0..sockets), sockets);
    }
}

#[test]
fn a_long_message_arrives_whole_and_sends_its_socket_back_to_the_poller() {
    let Some(mut rig) = Rig::crowded() else { return };
    rig.send(0..1, 30_000);
    rig.receive_all();
    assert_eq!((rig.in_poller(0..1), rig.in_poller(1..20)), (1, 0));
    rig.keep_busy(0..20);
    assert_eq!(rig.in_poller(0..20), 0);
}

#[test]
fn nothing_is_lost_when_the_buffers_run_out() {
    let Some(mut rig) = Rig::crowded() else { return };
    rig.send(0..20, 30_000);
    rig.receive_all();
    assert_eq!((rig.in_poller(0..20), rig.record.ended.len()), (20, 0));
}

#[test]
fn another_thread_takes_over_and_the_first_comes_back() {
    let Some(mut rig) = Rig::crowded() else { return };
    rig.send(0..20, 10);
    thread::scope(|scope| {
        scope.spawn(|| {
            rig.keep_busy(0..20);
            assert_eq!(rig.in_poller(0..20), 20);
            rig.send(0..20, 10);
        });
    });
    rig.keep_busy(0..20);
    assert_eq!(rig.in_poller(0..20), 0);
}

#[test]
fn a_thread_that_ends_takes_no_bytes_with_it() {
    let with_bytes_waiting = || {
        let mut rig = Rig::crowded()?;
        rig.send(0..20, 10);
        Some(rig)
    };
    let Some(mut rig) = thread::spawn(with_bytes_waiting).join().unwrap() else { return };
    rig.keep_busy(0..20);
    assert_eq!((rig.in_poller(0..20), rig.record.ended.len()), (20, 0));
}

#[test]
fn all_go_back_to_the_poller_before_a_sleep_and_when_the_crowd_has_gone() {
    let Some(mut rig) = Rig::crowded() else { return };
    assert!(rig.links.arm(&mut rig.record));
    assert_eq!(rig.in_poller(0..20), 20);
    rig.keep_busy(0..20);
    assert_eq!(rig.in_poller(0..20), 0);
    (0..COOLING_TICKS).for_each(|_| rig.links.age(&mut rig.record));
    rig.keep_busy(0..2);
    assert_eq!(rig.in_poller(0..20), 20);
}

#[test]
fn silent_sockets_go_back_to_the_poller_while_the_others_stay() {
    let Some(mut rig) = Rig::crowded() else { return };
    for _ in 0..500 {
        rig.send(0..15, 10);
        rig.receive_all();
        rig.links.age(&mut rig.record);
    }
    assert_eq!((rig.in_poller(0..15), rig.in_poller(15..20)), (0, 5));
}

#[test]
fn a_reset_is_reported() {
    let Some(mut rig) = Rig::crowded() else { return };
    socket2::SockRef::from(&rig.far.pop().unwrap()).set_linger(Some(Duration::ZERO)).unwrap();
    rig.pass_until(|rig| !rig.record.ended.is_empty());
    assert_eq!(rig.record.ended[0], ConnId::new(19));
}

#[test]
fn a_hang_up_is_reported_after_the_last_bytes() {
    let Some(mut rig) = Rig::crowded() else { return };
    rig.send(19..20, 10);
    rig.far.pop();
    rig.pass_until(|rig| !rig.record.ended.is_empty());
    assert_eq!((rig.record.ended[0], rig.received(19)), (ConnId::new(19), &rig.sent[19][..]));
}

#[test]
fn a_removed_link_hangs_up_at_once_and_its_successor_gets_none_of_its_bytes() {
    let Some(mut rig) = Rig::crowded() else { return };
    rig.far[0].write_all(b"for the old link").unwrap();
    assert!(rig.links.remove(FIRST).is_empty());
    assert_eq!(rig.far[0].read(&mut [0]).unwrap(), 0);
    rig.far[0] = rig.connect(FIRST);
    rig.keep_busy(0..20);
    assert_eq!((rig.in_poller(0..20), rig.record.ended.len()), (0, 0));
}

#[test]
fn a_forked_child_keeps_no_socket_open() {
    // In a process of its own, since the child would keep the other tests' sockets open.
    if env::var_os("TEST_ALONE").is_none() {
        let mut alone = Command::new(env::current_exe().unwrap());
        alone.args(["--exact", thread::current().name().unwrap()]).env("TEST_ALONE", "1").stderr(Stdio::inherit());
        let report = String::from_utf8(alone.output().unwrap().stdout).unwrap();
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    let Some(Rig { links, mut far, .. }) = Rig::crowded() else { return };
    let (mut until_parent_ends, parents_end) = std::io::pipe().unwrap();
    // SAFETY: the child makes only system calls, and drops no link.
    unsafe {
        if libc::fork() == 0 {
            links.close_descriptors();
            drop(parents_end);
            libc::_exit(until_parent_ends.read(&mut [0]).is_err().into());
        }
    }
    // As by a death: the descriptors are closed, and no link is stopped.
    drop(links);
    // Closing the ring interrupts this thread, and `read_to_end` then tries again.
    assert!(far.iter_mut().all(|far| far.read_to_end(&mut Vec::new()).unwrap() == 0));
}

#[test]
fn a_socket_that_is_full_learns_of_room() {
    let Some(mut rig) = Rig::crowded() else { return };
    let mut written = 0;
    while rig.links.backlog(FIRST) == 0 {
        written += rig.links.write(FIRST, &[], &[7; 4096]);
        rig.links.flush(&mut rig.record);
    }
    let mut far = rig.far[0].try_clone().unwrap();
    let reader = thread::spawn(move || far.read_exact(&mut vec![0; written]).unwrap());
    rig.pass_until(|_| reader.is_finished());
    reader.join().unwrap();
}

#[test]
fn sockets_beyond_the_rings_room_are_read_too() {
    if Rig::crowded().is_none() {
        return;
    }
    let mut rig = Rig::new(300, None);
    [0..100, 100..200, 200..300].into_iter().for_each(|sockets| rig.keep_busy(sockets));
    assert_eq!(rig.in_poller(0..300), 300 - 256);
}

#[test]
fn a_ring_that_never_runs_dry_leaves_the_poller_its_turns() {
    let Some(mut rig) = Rig::crowded() else { return };
    let far = rig.connect(ConnId::new(20));
    rig.far.push(far);
    rig.sent.push(Vec::new());
    rig.send(20..21, 10);
    for _ in 0..3 {
        rig.send(0..20, 10);
        rig.links.poll_cold(&mut rig.record);
    }
    assert_eq!(rig.received(20).len(), 10);
}
