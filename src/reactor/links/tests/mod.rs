//! Real links, with a receiver that only keeps what it is told.

mod multishot;

use std::collections::HashMap;
use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::link::{Link, Terms};
use super::set::LinkSet;
use crate::memory::Storage;
use crate::memory::pool::Pool;
use crate::proto::{ConnId, DirectTarget, Links};
use crate::transport::{Receiver, Turn};
use crate::{shm, tcp};

#[derive(Default)]
struct Record {
    streams: HashMap<ConnId, Vec<u8>>,
    ended: Vec<ConnId>,
    flushed: Vec<ConnId>,
}

impl Receiver for Record {
    fn handle_bytes(&mut self, conn: ConnId, bytes: &[u8]) {
        self.streams.entry(conn).or_default().extend(bytes);
    }

    fn direct_target(&mut self, _: ConnId, _: usize) -> Option<DirectTarget<'_>> {
        None
    }

    fn handle_direct(&mut self, _: ConnId, _: usize) {}

    fn handle_fetched(&mut self, _: ConnId, _: u64, _: Storage) {}

    fn handle_link_end(&mut self, conn: ConnId, _: &str) {
        self.ended.push(conn);
    }

    fn is_blocked(&self, _: ConnId) -> bool {
        false
    }

    fn handle_room(&mut self, _: &mut impl Links, _: ConnId) {}

    fn handle_flushed(&mut self, _: &impl Links, conn: ConnId) {
        self.flushed.push(conn);
    }

    fn woken(&self) -> usize {
        0
    }
}

/// Both ends of one shared-memory link, and the connection of the first.
fn shared_memory() -> (LinkSet, ConnId) {
    let (near, far) = UnixStream::pair().unwrap();
    let (near, memfd) = shm::Link::create(near, crate::memory::lap_bytes()).unwrap();
    let mut links = LinkSet::new(None).unwrap();
    for (index, end) in [near, shm::Link::open(far, memfd).unwrap()].into_iter().enumerate() {
        links
            .add(
                ConnId::new(index),
                Link::Shm(end).on_terms(
                    Terms { version: crate::proto::wire::Version::V2, max_message_size: 0, views: true },
                    &Pool::default(),
                    "",
                ),
            )
            .unwrap();
    }
    (links, ConnId::new(0))
}

#[test]
fn a_cheap_flush_after_a_lone_write_leaves_nothing_to_do() {
    let ((mut links, conn), mut record) = (shared_memory(), Record::default());
    assert_eq!(links.write(conn, &[1; 32], &[1; 8]), 40);
    assert!(links.has_unflushed() && links.flush_if_cheap(conn) && !links.has_unflushed());
    links.poll_hot(&mut record, Turn::Full);
    assert_eq!(record.streams[&ConnId::new(1)], [1; 40]);
}

#[test]
fn a_cheap_flush_does_not_swallow_the_report_on_earlier_writes() {
    let ((mut links, conn), mut record) = (shared_memory(), Record::default());
    assert_eq!([(); 3].map(|()| links.write(conn, &[1; 32], &[])), [32; 3]);
    assert!(links.backlog(conn) > 0 && links.flush_if_cheap(conn) && links.backlog(conn) == 0);
    links.flush(&mut record);
    assert_eq!(record.flushed, [conn]);
}

#[test]
fn a_socket_is_flushed_once_and_tells_how_much_is_undelivered() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = tcp::Link::new(
        TcpStream::connect(listener.local_addr().unwrap()).unwrap().into(),
        None,
        Duration::from_secs(60),
    );
    let (mut links, conn, mut record) = (LinkSet::new(None).unwrap(), ConnId::new(0), Record::default());
    links.add(conn, Link::Tcp(near.unwrap())).unwrap();
    assert_eq!([1, 2].map(|byte| links.write(conn, &[byte; 32], &[])), [32; 2]);
    assert_eq!((links.flush_if_cheap(conn), links.undelivered(conn)), (false, 64));
    links.flush(&mut record);
    assert_eq!((record.flushed, links.backlog(conn), links.remove(conn).len()), (vec![conn], 0, 0));
    let mut arrived = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut arrived).unwrap();
    assert_eq!(arrived, [[1; 32], [2; 32]].concat());
}

#[test]
fn a_removed_link_hands_back_what_it_had_registered() {
    let (mut links, conn) = shared_memory();
    assert!(links.register(conn, 1, Pool::default().alloc(1 << 20).unwrap().into()).is_ok());
    assert_eq!(links.remove(conn).iter().map(|payload| payload.len()).collect::<Vec<_>>(), [1 << 20]);
}

#[test]
fn removing_busy_links_takes_about_as_long_as_adding_them() {
    let (mut links, conns) = (LinkSet::new(None).unwrap(), (0..50_000).map(ConnId::new));
    let start = Instant::now();
    for conn in conns.clone() {
        links.add(conn, Link::loopback()).unwrap();
        links.write(conn, &[1], &[]);
    }
    let adding = start.elapsed();
    conns.for_each(|conn| assert!(links.remove(conn).is_empty()));
    assert!(start.elapsed() < 50 * adding, "a scan for each would take a thousand times as long");
    assert!(links.hot_count() == 0 && !links.has_unflushed() && !links.needs_housekeeping());
}
