//! A peer that passes the handshake and then breaks the protocol loses its own connection, and harms no other.
//!
//! The frames here are written out from the wire format's description, not made by the library's encoder.

use std::{fs, os::unix::fs::FileExt};

use tagwire::{ErrorKind, Listener, Peer, TagFilter, Worker};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::harness::*;

variant_tests!(bad_frame_ends_only_its_own_connection: uring = Variant::URING, epoll = Variant::EPOLL);
variant_tests!(stale_or_repeated_id_ends_the_connection: uring = Variant::URING, epoll = Variant::EPOLL);
variant_tests!(random_frames_never_crash_or_hang_the_receiver: uring = Variant::URING, epoll = Variant::EPOLL);

const EAGER: u8 = 1;
const OFFER: u8 = 2;
const PULL: u8 = 3;
const REFUSE: u8 = 4;
const DATA: u8 = 5;
const EXPOSED: u8 = 6;
const DONE: u8 = 7;
const CREDIT: u8 = 8;
/// The context of a peer's messages on the wire.
const PEER: u64 = 0;

fn header(kind: u8, flags: u8, len: u32, words: [u64; 3]) -> Vec<u8> {
    [&[kind, flags, 0, 0], &len.to_le_bytes()[..], &words.map(u64::to_le_bytes).concat()].concat()
}

fn frame(kind: u8, words: [u64; 3], body: &[u8]) -> Vec<u8> {
    [&header(kind, 0, body.len() as u32, words), body].concat()
}

/// An offer that only a receive may pull.
fn offer(id: u64, len: u64) -> Vec<u8> {
    [header(OFFER, 1, 16, [PEER, 0, 0]), [id, len].map(u64::to_le_bytes).concat()].concat()
}

/// A service with one sound client, which must go on working whatever the others do.
struct Service {
    listener: Listener,
    clients: Worker,
    sound: (Peer, Peer),
}

/// A connection whose client end is in the test's hands.
struct Broken {
    /// The service's end.
    peer: Peer,
    wire: TcpStream,
}

impl Service {
    async fn new() -> Service {
        let (listener, clients) = (Worker::new().unwrap().listen("127.0.0.1:0").await.unwrap(), Worker::new().unwrap());
        let sound = tokio::try_join!(listener.accept(), clients.connect(listener.local_addr())).unwrap();
        Service { listener, clients, sound }
    }

    /// Lets a real client shake hands through a relay, and then takes its place.
    async fn broken_client(&self) -> Broken {
        let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut wire = TcpStream::connect(self.listener.local_addr()).await.unwrap();
        wire.set_nodelay(true).unwrap();
        let relaying = async {
            let (mut client, _) = relay.accept().await.unwrap();
            client.set_nodelay(true).unwrap();
            tokio::io::copy_bidirectional(&mut client, &mut wire).await
        };
        let greeting = async {
            let address = relay.local_addr().unwrap();
            let (peer, client) = tokio::try_join!(self.listener.accept(), self.clients.connect(address)).unwrap();
            tokio::try_join!(client.send(0, ""), peer.recv(0), peer.send(0, ""), client.recv(0)).unwrap();
            peer
        };
        let peer = tokio::select! {
            ended = relaying => panic!("the relay ended early: {ended:?}"),
            peer = greeting => peer,
        };
        // If the test's frames were wrong from the start, every `Protocol` error below would prove nothing.
        wire.write_all(&frame(EAGER, [PEER, 7, 0], b"sound")).await.unwrap();
        assert_eq!(peer.recv(7).await.unwrap().into_payload(), "sound");
        Broken { peer, wire }
    }

    async fn assert_sound(&self) {
        let (_, message) = tokio::try_join!(self.sound.1.send(0, pattern(0, 200 * KIB)), self.sound.0.recv(0)).unwrap();
        assert_pattern(&message, 0, 200 * KIB);
    }
}

impl Broken {
    /// The body of the next frame of `kind` from the service.
    async fn read(&mut self, kind: u8) -> Vec<u8> {
        loop {
            let mut header = [0; 32];
            self.wire.read_exact(&mut header).await.unwrap();
            let mut body = vec![0; u32::from_le_bytes(header[4..8].try_into().unwrap()) as usize];
            self.wire.read_exact(&mut body).await.unwrap();
            if header[0] == kind {
                return body;
            }
        }
    }

    /// Has the service offer a message, and gives its id.
    async fn draw_offer(&mut self) -> u64 {
        drop(self.peer.send_sync(0, pattern(0, 1000)));
        u64::from_le_bytes(self.read(OFFER).await[..8].try_into().unwrap())
    }

    async fn assert_cut_off_by(mut self, what: &str, bytes: &[u8]) {
        let waiting = self.peer.recv(u64::MAX);
        // The service may hang up before it has read everything.
        drop(self.wire.write_all(bytes).await);
        let outcome = tokio::time::timeout(patience() / 4, waiting).await;
        let kind = outcome.map(|result| result.map(drop).map_err(|error| error.kind()));
        assert_eq!(kind, Ok(Err(ErrorKind::Protocol)), "after {what}");
        assert_fails(self.peer.send(0, "").await, ErrorKind::Protocol, &[]);
        drop(self.wire.read_to_end(&mut Vec::new()).await);
    }
}

fn bad_frame_ends_only_its_own_connection(variant: Variant) {
    Job::new(1).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "1m").run(async |_| {
        let service = Service::new().await;
        let on_our_stack = (&raw const service).addr() as u64;
        let mut cases = vec![
            ("kind 0", frame(0, [0; 3], &[])),
            ("an unknown kind", frame(200, [0; 3], &[])),
            ("unknown flags", header(EAGER, 0x80, 0, [PEER, 0, 0])),
            ("a huge eager length", header(EAGER, 0, u32::MAX, [PEER, 0, 0])),
            ("a huge control length", header(OFFER, 0, u32::MAX, [PEER, 0, 0])),
            ("a short offer", frame(OFFER, [PEER, 0, 0], &[0; 3])),
            ("an offer over the size limit", offer(1, u64::MAX)),
            ("too many offers", (0..2049).flat_map(|id| offer(id, 10)).collect()),
            ("more than its credit", frame(EAGER, [PEER, 0, 0], &[0; 100 * KIB]).repeat(30)),
            ("credit that was never spent", frame(CREDIT, [0, u64::MAX, 0], &[])),
            ("credit for no lane", frame(CREDIT, [9, 1, 0], &[])),
            ("a message for a group", frame(EAGER, [32, 0, 0], b"intruder")),
        ];
        for id in [0, u64::MAX, on_our_stack] {
            cases.extend([PULL, REFUSE, EXPOSED, DONE].map(|kind| ("a forged id", frame(kind, [id, 0, 0], &[]))));
            cases.push(("data with a forged id", frame(DATA, [id, 0, 0], b"forged")));
        }
        for (what, bytes) in cases {
            service.broken_client().await.assert_cut_off_by(&format!("{what} (kind {})", bytes[0]), &bytes).await;
        }
        service.assert_sound().await;
    });
}

fn stale_or_repeated_id_ends_the_connection(variant: Variant) {
    Job::new(1).variant(variant).run(async |_| {
        let service = Service::new().await;

        for kind in [PULL, REFUSE, DONE] {
            let mut broken = service.broken_client().await;
            let id = broken.draw_offer().await;
            broken.wire.write_all(&frame(PULL, [id, 0, 0], &[])).await.unwrap();
            assert_pattern(&broken.read(DATA).await, 0, 1000);
            // The next send may well take the finished one's place in the service's memory.
            broken.draw_offer().await;
            broken.assert_cut_off_by("a finished send's id", &frame(kind, [id, 0, 0], &[])).await;
        }

        let (mut owner, thief) = (service.broken_client().await, service.broken_client().await);
        let id = owner.draw_offer().await;
        thief.assert_cut_off_by("another connection's id", &frame(PULL, [id, 0, 0], &[])).await;
        owner.assert_cut_off_by("done with what was never pulled", &frame(DONE, [id, 0, 0], &[])).await;

        let data = |len| frame(DATA, [5, 0, 0], &pattern(0, len));
        service.broken_client().await.assert_cut_off_by("a repeated offer", &offer(5, 10).repeat(2)).await;
        service.broken_client().await.assert_cut_off_by("unasked data", &[offer(5, 10), data(10)].concat()).await;
        let exposed = header(EXPOSED, 1, 0, [5, (&raw const service).addr() as u64, 0]);
        for (what, bytes) in [("too much data", data(11)), ("data twice", data(10).repeat(2)), ("a pointer", exposed)] {
            let mut broken = service.broken_client().await;
            let _receive = broken.peer.recv_into(0, Vec::<u8>::with_capacity(10));
            broken.wire.write_all(&offer(5, 10)).await.unwrap();
            broken.read(PULL).await;
            broken.assert_cut_off_by(what, &bytes).await;
        }
        service.assert_sound().await;
    });
}

fn random_frames_never_crash_or_hang_the_receiver(variant: Variant) {
    Job::new(1).variant(variant).run(async |_| {
        let service = Service::new().await;
        for seed in 0..60 {
            let (mut broken, mut random) = (service.broken_client().await, Random::new(seed));
            let id = broken.draw_offer().await;
            let mut bytes = offer(1, 16);
            for _ in 0..4 {
                let words = [(); 3].map(|()| [0, 0, 1, id, 32, u64::MAX][random.below(6)]);
                let len = [0, 0, 0, 16][random.below(4)];
                bytes.extend(header(1 + random.below(13) as u8, random.magnitude(2) as u8, len as u32, words));
                bytes.extend(pattern(seed, len));
            }
            drop(broken.wire.write_all(&bytes).await);
            drop(broken.wire.shutdown().await);
            let kind = drain(&broken.peer).await;
            assert!(matches!(kind, ErrorKind::Protocol | ErrorKind::PeerLost | ErrorKind::Closed), "{seed}: {kind:?}");
        }
        service.assert_sound().await;
    });
}

async fn drain(peer: &Peer) -> ErrorKind {
    loop {
        if let Err(error) = peer.recv(TagFilter::ANY).await {
            return error.kind();
        }
    }
}

#[test]
fn garbage_in_shared_memory_ends_the_connection_without_a_crash() {
    for fill in [Some(0xff), Some(0x01), None] {
        Job::new(2).variant(Variant::SHM).rank(1, Process::is_killed).run(async |me| {
            let peer = me.connect_pair(&Worker::new().unwrap()).await;
            if me.rank == 0 {
                // The ring towards the other rank is in use too, so that its garbage positions get read.
                (0..20).for_each(|_| drop(peer.send(0, pattern(0, 100 * KIB))));
                let kind = drain(&peer).await;
                return assert!(matches!(kind, ErrorKind::Protocol | ErrorKind::PeerLost), "{kind:?}");
            }
            peer.probe(0).await.unwrap();
            let memory = fs::OpenOptions::new().write(true).open("/proc/self/mem").unwrap();
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            let rings: Vec<_> = maps.lines().filter(|line| line.contains("rw-s") && line.contains("memfd:")).collect();
            assert!(!rings.is_empty());
            for ring in rings {
                let (start, end) = ring.split_once(' ').unwrap().0.split_once('-').unwrap();
                let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
                let garbage = fill.map_or_else(|| pattern(0, end - start), |byte| vec![byte; end - start]);
                // The first garbage may end the connection, and unmap the rest.
                if let Err(error) = memory.write_all_at(&garbage, start as u64) {
                    assert_eq!(error.raw_os_error(), Some(libc::EIO));
                }
            }
            me.die();
        });
    }
}
