//! Only members get in, and whoever else comes to a port does no harm. Every port here is the test's own.

use std::{env, net::SocketAddr, time::Duration};

use rustix::process::Resource;
use tagwire::{ErrorKind, Listener, Transport, Worker};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::{greet_all, own_descriptors, own_listeners};
use crate::harness::{Job, MIB, assert_fails, assert_stays_pending, own_memory, pattern};

const SECRET: &str = "a secret that must never show";

fn worker(secret: Option<&str>) -> Worker {
    secret.into_iter().fold(Worker::builder().transports([Transport::Tcp]), |it, text| it.secret(text)).build().unwrap()
}

fn alone() -> Job {
    Job::new(1).each(|process| process.unset("TAGWIRE_SECRET"))
}

/// Sends `bytes`, and returns all that comes back until the other end hangs up.
async fn say(address: SocketAddr, bytes: &[u8]) -> Vec<u8> {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let mut answer = Vec::new();
    // A reset is as good a hang-up as any.
    let _ = stream.write_all(bytes).await;
    let _ = stream.read_to_end(&mut answer).await;
    answer
}

/// Sends each kind of junk, and sees the connection dropped with no answer.
async fn pester(address: SocketAddr) {
    let huge_length = b"tagwire\0\x01\0\x01\0\xff\xff";
    for junk in [&pattern(1, 100_000)[..], b"x", b"GET / HTTP/1.1\r\n\r\n", huge_length] {
        assert_eq!(say(address, junk).await, b"");
    }
}

async fn assert_serves(listener: &Listener, client: &Worker) {
    let peer = client.connect(listener.local_addr()).await.unwrap();
    peer.send(0, "member").await.unwrap();
    assert_eq!(listener.accept().await.unwrap().recv(0).await.unwrap().into_payload(), "member");
}

#[test]
fn listener_with_a_secret_admits_only_its_holders() {
    alone().run(async |_| {
        let locked = worker(Some(SECRET)).listen("127.0.0.1:0").await.unwrap();
        let open = worker(None).listen("127.0.0.1:0").await.unwrap();
        for (listener, secret) in [(&locked, None), (&locked, Some("another")), (&open, Some(SECRET))] {
            assert_fails(worker(secret).connect(listener.local_addr()).await, ErrorKind::Denied, &["TAGWIRE_SECRET"]);
        }
        pester(locked.local_addr()).await;
        assert_serves(&locked, &worker(Some(SECRET))).await;
    });
}

#[test]
fn secret_never_crosses_and_a_recorded_handshake_is_no_use() {
    alone().run(async |_| {
        let listener = worker(Some(SECRET)).listen("127.0.0.1:0").await.unwrap();
        let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let connect = worker(Some(SECRET)).connect(relay.local_addr().unwrap());
        let mut ends = [relay.accept().await.unwrap().0, TcpStream::connect(listener.local_addr()).await.unwrap()];
        let mut recorded = [Vec::new(), Vec::new()];
        let record = async {
            let mut buffers = [[0; 4096]; 2];
            loop {
                let ([near, far], [up, down]) = (&mut ends, &mut buffers);
                let (from, len) = tokio::select! { len = near.read(up) => (0, len), len = far.read(down) => (1, len) };
                let bytes = &buffers[from][..len.unwrap()];
                recorded[from].extend(bytes);
                ends[1 - from].write_all(bytes).await.unwrap();
            }
        };
        let _client = tokio::select! { client = connect => client.unwrap(), () = record => unreachable!() };
        let _genuine = listener.accept().await.unwrap();

        let key = blake3::derive_key("tagwire 1 secret", SECRET.as_bytes());
        let shows =
            |piece: &[u8]| recorded.iter().any(|bytes| bytes.windows(piece.len()).any(|window| window == piece));
        assert!(shows(b"tagwire") && !shows(&SECRET.as_bytes()[..8]) && !shows(&key[..8]));
        say(listener.local_addr(), &recorded[0]).await;
        assert_stays_pending(&mut Box::pin(listener.accept())).await;
    });
}

#[test]
fn ends_with_different_wire_versions_refuse_each_other_naming_both() {
    alone().run(async |_| {
        let from_the_future = b"tagwire\0\x63\0\x63\0\0\0";
        let listener = worker(None).listen("127.0.0.1:0").await.unwrap();
        assert!(say(listener.local_addr(), from_the_future).await.starts_with(b"tagwire\0\x01\0\x02\0"));

        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (answer, words) in
            [(&from_the_future[..], "versions 1 to 2 and the other version 99"), (b"220 ftp", "not speak")]
        {
            let connect = worker(None).connect(server.local_addr().unwrap());
            let mut stream = server.accept().await.unwrap().0;
            stream.write_all(answer).await.unwrap();
            assert_fails(connect.await, ErrorKind::Protocol, &[words]);
        }
    });
}

#[test]
fn thousand_silent_connections_are_dropped_and_keep_nobody_out() {
    Job::new(2).each(|process| process.limit(Resource::Nofile, 2048)).run(async |me| {
        if me.rank == 0 {
            let listener = Worker::new().unwrap().listen("127.0.0.1:0").await.unwrap();
            let before = own_memory("VmRSS");
            me.post("address", listener.local_addr());
            let _member = listener.accept().await.unwrap();
            let (descriptors, grown) = (own_descriptors().len(), own_memory("VmRSS").saturating_sub(before));
            assert!(descriptors < 300 && grown < 16 * MIB, "{descriptors} descriptors, {grown} more bytes");
            me.meet().await;
        } else {
            let address = me.wait("address").await;
            let silent: Vec<_> = (0..1000).map(|_| std::net::TcpStream::connect(&address).unwrap()).collect();
            let _member = Worker::new().unwrap().connect(&address).await.unwrap();
            for mut stream in silent {
                assert_eq!(std::io::Read::read(&mut stream, &mut [0]).unwrap(), 0);
            }
            me.meet().await;
        }
    });
}

#[test]
fn job_goes_on_among_strangers_and_a_rank_with_the_wrong_secret() {
    Job::new(6).run(async |me| {
        let mut bystanders = Vec::new();
        if me.rank == 5 {
            let root: SocketAddr = env::var("TAGWIRE_ROOT").unwrap().parse().unwrap();
            // This also waits until rank 0 listens.
            assert_fails(worker(Some("wrong")).join_job().await, ErrorKind::Denied, &["different secrets"]);
            pester(root).await;
            bystanders.push(TcpStream::connect(root).await.unwrap());
        }
        let world = tagwire::init().await.unwrap();
        let own = SocketAddr::from(own_listeners()[0]);
        pester(own).await;
        assert_fails(
            Worker::new().unwrap().connect(own).await,
            ErrorKind::Protocol,
            &["another job, rank or listener"],
        );
        bystanders.push(TcpStream::connect(own).await.unwrap());
        tokio::time::sleep(Duration::from_millis(10)).await;
        greet_all(&world).await;
        world.close().await.unwrap();
    });
}
