//! What a fabric demands, and what it does to connections.

use std::{fs, io::Read, time::Duration};

use rustix::process::Resource;
use socket2::{Domain, Protocol, Socket, Type};
use tagwire::{ErrorKind, Transport, Worker, internals};

use super::{devices::Switched, exchange, have_disposable_device, info, run};
use crate::harness::*;

/// Rank 0 has the device `left`, and rank 1 `right`.
fn switched_job() -> Job {
    let job = Job::new(2).variant(Variant::VERBS);
    job.rank(0, |p| p.env("TAGWIRE_DEVICES", "left")).rank(1, |p| p.env("TAGWIRE_DEVICES", "right"))
}

/// A raw socket, which gets a copy of each UDP packet that arrives over IPv4, with its IP header.
struct Capture(Socket);

impl Capture {
    fn start() -> Capture {
        Capture(Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(Protocol::UDP)).unwrap())
    }

    /// The last byte of each address that has sent RoCE packets, with their traffic class.
    fn senders(mut self) -> Vec<(u8, u8)> {
        const ROCE_PORT: u16 = 4791;
        let (mut packet, mut seen) = ([0; 64], std::collections::BTreeSet::new());
        while self.0.read(&mut packet).is_ok() {
            seen.extend((packet[22..24] == ROCE_PORT.to_be_bytes()).then_some((packet[15], packet[1])));
        }
        Vec::from_iter(seen)
    }
}

#[test]
fn packets_carry_the_traffic_class_and_the_chosen_gid() {
    if !have_disposable_device() {
        return;
    }
    let _network = in_parent(Switched::add);
    let index = in_parent(|| {
        run("ip address add 203.0.113.9/24 dev left0");
        let gid =
            |index| fs::read_to_string(format!("/sys/class/infiniband/left/ports/1/gids/{index}")).unwrap_or_default();
        loop {
            if let Some(index) = (0..8).find(|&index| gid(index).contains("ffff:cb00:7109")) {
                break index;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    });
    let capture = in_parent(Capture::start);
    let setting = format!("traffic-class=106,gid-index={}", index.unwrap_or_default());
    let job = switched_job().rank(0, |p| p.env("TAGWIRE_RDMA", &setting));
    job.run_world(async |me, world| exchange(world, 1 - me.rank, Transport::Verbs).await);

    assert_eq!(capture.unwrap().senders(), [(2, 0), (9, 106)]);
    let text = info(Process::default().env("TAGWIRE_RDMA", setting), &[]);
    let line = text.lines().find(|line| line.contains("left:1")).expect(&text);
    for words in ["GID 203.0.113.9", "partition key 0xffff", "traffic class 106", "NUMA node"] {
        assert!(line.contains(words), "{words:?} is missing from: {line}");
    }
}

#[test]
fn next_kind_of_gid_is_used_where_the_first_gets_nowhere() {
    if !have_disposable_device() {
        return;
    }
    let _network = in_parent(Switched::add);
    // The devices then answer nobody who asks for their IPv4 addresses.
    in_parent(|| {
        ["left0", "right0"].map(|it| fs::write(format!("/proc/sys/net/ipv4/conf/{it}/arp_ignore"), "8").unwrap())
    });
    let capture = in_parent(Capture::start);
    switched_job().run_world(async |me, world| exchange(world, 1 - me.rank, Transport::Verbs).await);
    assert_eq!(capture.unwrap().senders(), []);
}

#[test]
fn outage_of_ten_seconds_is_survived() {
    if !have_disposable_device() {
        return;
    }
    let _network = in_parent(Switched::add);
    switched_job().run_world(async |me, world| {
        exchange(world, 1 - me.rank, Transport::Verbs).await;
        me.meet().await;
        (me.rank == 0).then(Switched::cut);
        me.meet().await;
        let mut talk = Box::pin(exchange(world, 1 - me.rank, Transport::Verbs));
        assert!(tokio::time::timeout(Duration::from_secs(10), &mut talk).await.is_err(), "there was no outage");
        me.meet().await;
        (me.rank == 0).then(Switched::mend);
        talk.await;
    });
}

#[test]
fn outage_beyond_the_peer_timeout_loses_the_peer() {
    if !have_disposable_device() {
        return;
    }
    let _network = in_parent(Switched::add);
    switched_job().env("TAGWIRE_PEER_TIMEOUT", "3s").run(async |me| {
        let world = tagwire::init().await.unwrap();
        exchange(&world, 1 - me.rank, Transport::Verbs).await;
        me.meet().await;
        (me.rank == 0).then(Switched::cut);
        me.meet().await;
        assert_fails(world.send_sync(1 - me.rank, 1, "anybody there?").await, ErrorKind::PeerLost, &[]);
    });
}

#[test]
fn clients_of_an_unreachable_fabric_all_get_tcp_and_later_ones_without_a_try() {
    const CLIENTS: usize = 50;
    if !have_disposable_device() {
        return;
    }
    let _network = in_parent(|| (Switched::add(), Switched::cut()));
    switched_job().env("TAGWIRE_TRANSPORTS", "^shm").run(async |me| {
        let worker = Worker::new().unwrap();
        if me.rank == 0 {
            let listener = worker.listen("127.0.0.1:0").await.unwrap();
            me.post("address", listener.local_addr());
            let _peers = futures::future::try_join_all((0..=CLIENTS).map(|_| listener.accept())).await.unwrap();
            assert!(internals::rdma_fallback(&worker).unwrap().contains("from left:1 to right:1"));
            return me.meet().await;
        }
        let address = me.wait("address").await;
        let peers = futures::future::try_join_all((0..CLIENTS).map(|_| worker.connect(&address))).await.unwrap();
        assert!(peers.iter().all(|peer| peer.transport() == Transport::Tcp));
        let latecomer = Worker::new().unwrap();
        assert_eq!(latecomer.connect(&address).await.unwrap().transport(), Transport::Tcp);
        assert!(internals::rdma_fallback(&latecomer).unwrap().contains("failed within the last minute"));
        assert_eq!(latecomer.stats().rdma_ports, []);
        me.meet().await;
    });
}

#[test]
fn check_warns_where_both_ends_have_rdma_and_use_tcp() {
    if !have_disposable_device() {
        return;
    }
    let _device = in_parent(super::devices::SpareDevice::add);
    let tagwire = env!("CARGO_BIN_EXE_tagwire");
    let mut command = Process::default().env("TAGWIRE_TRANSPORTS", "^shm").command(tagwire);
    command.args(["run", "-n", "2", "sh", "-c", "TAGWIRE_DEVICES=rxe$TAGWIRE_RANK exec $0 check", tagwire]);
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(
        output.status.success() && out.contains("warning: at rank 0") && out.contains("TAGWIRE_DEVICES"),
        "{out}{err}"
    );
    assert_eq!(err.matches("uses TCP, although both ends have RDMA").count(), 2, "once in each rank: {err}");
}

#[test]
fn gid_or_partition_that_no_port_has_is_an_error_that_lists_what_there_is() {
    if !have_disposable_device() {
        return;
    }
    let build = |setting| Worker::builder().rdma(setting).build();
    assert_fails(build("gid-index=9"), ErrorKind::Config, &["rxe0:1", "gid-index", "192.0.2.1 (index 1, RoCE v2)"]);
    assert_fails(build("pkey=0x8001"), ErrorKind::Config, &["rxe0:1", "pkey", "0xffff"]);
    let job =
        Job::new(2).variant(Variant::VERBS).env("TAGWIRE_RDMA", "pkey=0x7fff,relaxed-ordering=off,service-level=3");
    job.run_world(async |me, world| exchange(world, 1 - me.rank, Transport::Verbs).await);
}

#[test]
fn root_of_a_user_namespace_keeps_to_the_limit_on_locked_memory() {
    if !have_disposable_device() {
        return;
    }
    let contained = |p: Process| p.prefix(["unshare", "--map-root-user"]).limit(Resource::Memlock, 512 << 10);
    let job = Job::new(2).variant(Variant::VERBS).each(contained);
    job.run_world(async |me, world| exchange(world, 1 - me.rank, Transport::Verbs).await);
}
