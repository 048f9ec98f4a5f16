//! Peers and devices that go away.

use std::time::Duration;

use tagwire::{ErrorKind, Transport, Worker};

use super::{devices::SpareDevice, exchange, have_disposable_device, run, start};
use crate::harness::*;

#[test]
fn peer_killed_amid_reads_fails_them_and_spares_the_other_connections() {
    Job::new(3).variant(Variant::VERBS).rank(1, Process::is_killed).run(async |me| {
        let world = tagwire::init().await.unwrap();
        if me.rank < 2 {
            let other = 1 - me.rank;
            exchange(&world, other, Transport::Verbs).await;
            let sends: Vec<_> = (0..16).map(|seed| world.send(other, 1, pattern(seed, 4 * MIB))).collect();
            let mut receives: Vec<_> = (0..17).map(|_| world.recv(other, 1)).collect();
            assert_pattern(&receives.remove(0).await.unwrap(), 0, 4 * MIB);
            if me.rank == 1 {
                me.die();
            }
            assert_fails(futures::future::try_join_all(receives).await, ErrorKind::PeerLost, &["rank 1"]);
            for error in futures::future::join_all(sends).await.into_iter().filter_map(Result::err) {
                assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            }
        }
        exchange(&world, 2 - me.rank, Transport::Verbs).await;
        world.close().await.unwrap();
    });
}

#[test]
fn removed_device_gives_errors_and_is_let_go() {
    if !have_disposable_device() {
        return;
    }
    let _device = in_parent(SpareDevice::add);
    let job = Job::new(2).env("TAGWIRE_TRANSPORTS", "^shm").env("TAGWIRE_PEER_TIMEOUT", "7s");
    job.env("TAGWIRE_DEVICES", "rxe1").run(async |me| {
        let worker = Worker::new().unwrap();
        let peer = me.connect_pair(&worker).await;
        assert_eq!(peer.transport(), Transport::Verbs);
        me.meet().await;
        // Soft-RoCE goes on working while its removal waits for its users, so its address goes too.
        let mut removal = (me.rank == 0).then(|| {
            let removal = start("rdma link delete rxe1");
            run("ip address flush dev spare0");
            removal
        });
        let talk = async {
            loop {
                peer.send(0, "still there?").await?;
                peer.recv(0).await?;
            }
        };
        assert_fails::<()>(talk.await, ErrorKind::PeerLost, &[]);

        // The kernel holds the removal up for as long as any process has the device open.
        while removal.as_mut().is_some_and(|removal| removal.try_wait().unwrap().is_none()) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        me.meet().await;
        assert_idle().await;
        let peer = me.connect_pair(&worker).await;
        assert_eq!(peer.transport(), Transport::Tcp);
        peer.close().await.unwrap();
    });
}

#[test]
fn ports_that_do_not_reach_each_other_leave_the_connection_on_tcp() {
    if !have_disposable_device() {
        return;
    }
    let _device = in_parent(SpareDevice::add);
    let job = Job::new(2).env("TAGWIRE_DEVICES", "rxe0").rank(1, |p| p.env("TAGWIRE_DEVICES", "rxe1"));
    job.env("TAGWIRE_TRANSPORTS", "^shm")
        .run_world(async |me, world| exchange(world, 1 - me.rank, Transport::Tcp).await);
}
