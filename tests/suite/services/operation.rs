//! What running a service takes: Unix sockets, given sockets, limits, heartbeats, and logs that name the peer.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;
use std::{fs, net::TcpListener};

use futures::future::try_join_all;
use tagwire::{ErrorKind, Transport, Worker};
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::{TcpStream, UnixListener, UnixStream};

use super::until;
use crate::harness::{Job, MIB, Rank, Variant, assert_fails, assert_pattern, assert_stays_pending};
use crate::harness::{have_program, have_root, over_transports, pattern};

over_transports!(a_stopped_process_is_lost_to_a_heartbeat_and_a_busy_one_is_not);

fn socket_in(me: &Rank) -> String {
    format!("unix:{}/service.sock", me.folder.display())
}

/// Rank 1 connects to rank 0 over a Unix socket, and both check what they get.
fn meet_at_a_unix_socket(job: Job, transport: Transport, users: [u32; 2]) {
    job.run(async |me| {
        let worker = Worker::new().unwrap();
        let peer = if me.rank == 0 {
            let listener = worker.listen(socket_in(&me)).await.unwrap();
            assert_eq!(listener.local_addr().to_string(), "0.0.0.0:0");
            fs::set_permissions(me.folder.join("service.sock"), fs::Permissions::from_mode(0o777)).unwrap();
            me.post("listening", "");
            listener.accept().await.unwrap()
        } else {
            me.wait("listening").await;
            worker.connect(socket_in(&me)).await.unwrap()
        };
        assert_eq!((peer.transport(), peer.remote_addr(), peer.user_id()), (transport, None, Some(users[1 - me.rank])));
        let ((), message) = tokio::try_join!(peer.send(0, pattern(me.rank, 3 * MIB)), peer.recv(0)).unwrap();
        assert_pattern(&message, 1 - me.rank, 3 * MIB);
        peer.close().await.unwrap();
    });
}

#[test]
fn a_unix_socket_leads_to_shared_memory_or_carries_the_traffic_itself() {
    let users = [rustix::process::geteuid().as_raw(); 2];
    meet_at_a_unix_socket(Job::new(2), Transport::Shm, users);
    meet_at_a_unix_socket(Job::new(2).env("TAGWIRE_TRANSPORTS", "tcp"), Transport::Tcp, users);
    meet_at_a_unix_socket(Job::new(2).variant(Variant::TLS), Transport::Tcp, users);
    let no_segments = Job::new(2).rank(1, |rank| rank.refuse(libc::SYS_memfd_create, libc::EPERM));
    meet_at_a_unix_socket(no_segments, Transport::Tcp, users);
}

#[test]
fn a_unix_socket_joins_network_namespaces_and_names_another_user() {
    if have_root() && have_program("unshare", "util-linux") {
        meet_at_a_unix_socket(Job::new(2).rank(1, |rank| rank.prefix(["unshare", "--net"])), Transport::Shm, [0, 0]);
        meet_at_a_unix_socket(Job::new(2).rank(1, |rank| rank.user(4242)), Transport::Tcp, [0, 4242]);
    }
}

#[test]
fn a_proxy_between_any_two_kinds_of_socket_carries_the_traffic() {
    async fn join(mut one: impl AsyncRead + AsyncWrite + Unpin, to: String) {
        let _ = match to.strip_prefix("unix:") {
            Some(path) => copy_bidirectional(&mut one, &mut UnixStream::connect(path).await.unwrap()).await,
            None => copy_bidirectional(&mut one, &mut TcpStream::connect(to).await.unwrap()).await,
        };
    }
    Job::new(1).run(async |me| {
        let (worker, path) = (Worker::new().unwrap(), me.folder.join("proxy.sock"));
        let (tcp, unix) =
            (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), UnixListener::bind(&path).unwrap());
        for (is_unix_first, is_unix_behind) in [(true, false), (false, true), (true, true)] {
            let listener =
                worker.listen(if is_unix_behind { socket_in(&me) } else { "127.0.0.1:0".into() }).await.unwrap();
            let behind = if is_unix_behind { socket_in(&me) } else { listener.local_addr().to_string() };
            let front =
                if is_unix_first { format!("unix:{}", path.display()) } else { tcp.local_addr().unwrap().to_string() };
            let connecting = worker.connect(front);
            match is_unix_first {
                true => tokio::spawn(join(unix.accept().await.unwrap().0, behind)),
                false => tokio::spawn(join(tcp.accept().await.unwrap().0, behind)),
            };
            let (near, far) = tokio::try_join!(connecting, listener.accept()).unwrap();
            let ((), message) = tokio::try_join!(near.send(0, "through"), far.recv(0)).unwrap();
            assert_eq!(
                (&*message, near.transport(), far.transport()),
                (&b"through"[..], Transport::Tcp, Transport::Tcp)
            );
        }
    });
}

#[test]
fn a_stale_socket_file_is_replaced_but_a_live_one_or_another_file_is_not() {
    Job::new(1).run(async |me| {
        let (worker, path) = (Worker::new().unwrap(), me.folder.join("service.sock"));
        assert_fails(worker.connect(socket_in(&me)).await, ErrorKind::Io, &["service.sock", "No such file"]);
        fs::write(&path, "precious").unwrap();
        assert_fails(worker.listen(socket_in(&me)).await, ErrorKind::Io, &["service.sock", "in use"]);
        assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
        fs::remove_file(&path).unwrap();
        drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
        for _ in 0..2 {
            let listener = worker.listen(socket_in(&me)).await.unwrap();
            assert_fails(worker.listen(socket_in(&me)).await, ErrorKind::Io, &["in use"]);
            tokio::try_join!(worker.connect(socket_in(&me)), listener.accept()).unwrap();
        }
        assert_fails(worker.listen("unix:").await, ErrorKind::InvalidInput, &["unix:PATH"]);
        assert_fails(worker.listen(format!("unix:/{}", "long".repeat(40))).await, ErrorKind::Io, &["longlong"]);
    });
}

#[test]
fn a_given_socket_serves_and_its_copies_outlive_the_listener() {
    Job::new(1).env("TAGWIRE_TRANSPORTS", "tcp").run(async |_| {
        let (worker, socket) = (Worker::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let address = socket.local_addr().unwrap();
        for _ in 0..2 {
            let listener = worker.listen_on(socket.try_clone().unwrap()).unwrap();
            let (near, far) = tokio::try_join!(worker.connect(address), listener.accept()).unwrap();
            assert_eq!((listener.local_addr(), near.remote_addr(), far.user_id()), (address, Some(address), None));
            assert!(far.remote_addr().is_some_and(|from| from.ip() == address.ip() && from != address));
        }
        assert_fails(worker.listen_on(crate::harness::reserve_port().0.into()), ErrorKind::InvalidInput, &["listen"]);
    });
}

#[test]
fn clients_beyond_the_limit_are_refused_at_once_until_one_leaves() {
    Job::new(1).run(async |_| {
        let (server, client) = (Worker::builder().max_connections(2).build().unwrap(), Worker::new().unwrap());
        let listener = server.listen("127.0.0.1:0").await.unwrap();
        let connect = || client.connect(listener.local_addr());
        let (first, _second) = tokio::try_join!(connect(), connect()).unwrap();
        assert_fails(connect().await, ErrorKind::Unavailable, &["2 clients", "TAGWIRE_MAX_CONNECTIONS"]);
        assert_eq!((server.stats().refused_connections, server.stats().unaccepted), (1, 2));
        let _accepted = tokio::try_join!(listener.accept(), listener.accept()).unwrap();
        first.close().await.unwrap();
        until(|| server.stats().connections == 1).await;
        connect().await.unwrap();
    });
}

#[test]
fn logs_and_statistics_show_peers_that_are_never_accepted_and_each_line_names_its_peer() {
    Job::new(1).env("TAGWIRE_TRANSPORTS", "tcp").env("TAGWIRE_SECRET", " ").run(async |me| {
        let log = fs::File::create(me.folder.join("log")).unwrap();
        tracing_subscriber::fmt().with_writer(log).with_max_level(tracing::Level::DEBUG).init();
        let lines = |words: &str| {
            let log = fs::read_to_string(me.folder.join("log")).unwrap();
            log.lines().filter(|line| line.contains(words)).count()
        };
        let worker = Worker::new().unwrap();
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        let connect = || worker.connect(listener.local_addr());
        let queued = try_join_all((0..128).map(|_| connect())).await.unwrap();
        let mut late = try_join_all([connect(), connect()]);
        until(|| worker.stats().accept_queue_full >= 2).await;
        assert_stays_pending(&mut late).await;
        assert_eq!((worker.stats().unaccepted >= 128, lines("wait for Listener::accept")), (true, 1));
        let stranger = Worker::builder().secret("unknown here").build().unwrap();
        assert_fails(stranger.connect(listener.local_addr()).await, ErrorKind::Denied, &[]);
        until(|| lines("turned a connection away") == 1).await;
        drop((listener, late, queued));
        until(|| lines("never accepted") == 128 && lines("connection closed") == 256).await;
        until(|| worker.stats().unaccepted == 0).await;
        assert_eq!((lines("TAGWIRE_SECRET is set but empty"), lines("") - lines("127.0.0.1:")), (1, 1));
    });
}

fn a_stopped_process_is_lost_to_a_heartbeat_and_a_busy_one_is_not(variant: Variant) {
    let heartbeat = Duration::from_millis(if crate::harness::is_emulated() { 3000 } else { 600 });
    let job = Job::new(2).variant(variant).rank(1, |rank| rank.is_killed());
    job.rank(0, |rank| rank.env("TAGWIRE_HEARTBEAT", format!("{heartbeat:?}"))).run_ends(async |me, end| {
        if me.rank == 1 {
            std::thread::sleep(2 * heartbeat);
            end.send(0, "done computing").await.unwrap();
            return std::future::pending().await;
        }
        end.recv(0).await.unwrap();
        me.stop(1);
        assert_fails(end.recv(0).await, ErrorKind::PeerLost, &["TAGWIRE_HEARTBEAT"]);
        me.signal(1, rustix::process::Signal::KILL);
    });
}
