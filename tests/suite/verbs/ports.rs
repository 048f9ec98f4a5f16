//! Hosts with several ports.

use tagwire::{Group, Op, Transport, Worker};

use super::{
    devices::{SpareDevice, Switched, counter},
    exchange, have_disposable_device,
};
use crate::harness::*;

/// What this rank has received on the port of `device`.
fn received_bytes(world: &Group, device: &str) -> usize {
    let ports = world.worker().stats().rdma_ports;
    ports.iter().find(|port| port.name == format!("{device}:1")).map_or(0, |port| port.received_bytes as usize)
}

#[test]
fn long_message_is_shared_evenly_between_two_equal_ports_unless_one_end_wants_one_rail() {
    if !have_disposable_device() {
        return;
    }
    let _device = in_parent(SpareDevice::add);
    for (rails, len, least) in [(2, 16 * MIB, 8 * MIB), (1, MIB, 0)] {
        let job = Job::new(2).variant(Variant::VERBS).rank(0, |p| p.env("TAGWIRE_RDMA", format!("rails={rails}")));
        job.run_world(async |me, world| {
            let before = ["rxe0", "rxe1"].map(|device| counter(device, "rcvd_pkts"));
            me.meet().await;
            if me.rank == 0 {
                return world.send(1, 0, pattern(0, len)).await.unwrap();
            }
            assert_pattern(&world.recv(0, 0).await.unwrap(), 0, len);
            let shares = ["rxe0", "rxe1"].map(|device| received_bytes(world, device));
            assert_eq!(shares[0].min(shares[1]) / KIB, least / KIB, "{shares:?}");
            assert_eq!((shares[0] + shares[1]) / KIB, len / KIB);
            for (device, before) in ["rxe0", "rxe1"].into_iter().zip(before) {
                assert!(counter(device, "rcvd_pkts") - before >= (least / 4096) as u64);
            }
        });
    }
}

#[test]
fn four_ranks_spread_over_two_ports() {
    if !have_disposable_device() {
        return;
    }
    let _device = in_parent(SpareDevice::add);
    Job::new(4).variant(Variant::VERBS).env("TAGWIRE_RDMA", "rails=1").run_world(async |me, world| {
        world.all_to_all(vec!["hello"; 4]).await.unwrap();
        // Whichever of two such ranks has dialled, it prefers the same port as the other.
        assert!(received_bytes(world, ["rxe0", "rxe1"][me.rank % 2]) > 0);
        let used = ["rxe0", "rxe1"].map(|device| u32::from(received_bytes(world, device) > 0));
        assert!(world.all_reduce(used.to_vec(), Op::Sum).await.unwrap().iter().all(|&ranks| ranks >= 2));
    });
}

/// Each of two ranks has an end of the switched network, and `solo`.
fn job_on_two_networks(rails: usize) -> Job {
    let job = Job::new(2).variant(Variant::VERBS).env("TAGWIRE_RDMA", format!("rails={rails}"));
    job.rank(0, |p| p.env("TAGWIRE_DEVICES", "left,solo")).rank(1, |p| p.env("TAGWIRE_DEVICES", "right,solo"))
}

#[test]
fn with_one_port_unreachable_the_other_is_used() {
    if !have_disposable_device() {
        return;
    }
    let _network = in_parent(|| (Switched::add(), Switched::cut()));
    for rails in [1, 2] {
        job_on_two_networks(rails).run_world(async |me, world| {
            exchange(world, 1 - me.rank, Transport::Verbs).await;
            assert!(received_bytes(world, "solo") > MIB);
        });
    }
}

#[test]
fn reads_of_a_second_port_that_fails_are_done_by_the_first() {
    if !have_disposable_device() {
        return;
    }
    let _network = in_parent(Switched::add);
    job_on_two_networks(2).env("TAGWIRE_PEER_TIMEOUT", "3s").run(async |me| {
        let worker = Worker::new().unwrap();
        let bytes =
            |name: &str| worker.stats().rdma_ports.iter().find(|it| it.name.starts_with(name)).unwrap().received_bytes;
        let switched = ["left", "right"][me.rank];
        // As rank 1 of its host, the dialer prefers its second port, so `solo` carries the stream.
        let world = worker.join_job().await.unwrap();
        let peer = me.connect_pair(&worker).await;
        for (round, shares) in [[1, 1], [1, 3], [1, 5]].into_iter().enumerate() {
            let (sent, received) = tokio::join!(peer.send(0, pattern(round, 2 * MIB)), peer.recv(0));
            sent.unwrap();
            assert_pattern(&received.unwrap(), round, 2 * MIB);
            assert_eq!([switched, "solo"].map(|name| bytes(name) as usize / MIB), shares);
            me.meet().await;
            if me.rank == 0 {
                Switched::cut();
            }
            me.meet().await;
        }
        peer.close().await.unwrap();
        drop(world);
    });
}
