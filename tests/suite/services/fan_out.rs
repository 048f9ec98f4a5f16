//! A `Publisher`, and frozen buffers.

use futures::future::try_join_all;
use tagwire::{ErrorKind, Peer, Publisher, WhenBehind, Worker};

use super::pool::{filled, is_view};
use super::until;
use crate::harness::{Job, MIB, Rank, Variant, assert_fails, assert_pattern, assert_stays_pending, over_transports};

over_transports!(a_stopped_subscriber_is_skipped_and_holds_only_its_depth);

/// Rank 0 gets a peer for each other rank, in their order, and each of those gets one for rank 0.
async fn star(me: &Rank) -> (Worker, Vec<Peer>) {
    let worker = Worker::builder().shared_views(true).build().unwrap();
    let mut peers = Vec::new();
    if me.rank > 0 {
        peers.push(worker.connect(me.wait(&format!("address-{}", me.rank)).await).await.unwrap());
    }
    for rank in (1..me.size).filter(|_| me.rank == 0) {
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        me.post(&format!("address-{rank}"), listener.local_addr());
        peers.push(listener.accept().await.unwrap());
    }
    (worker, peers)
}

fn publisher_to(peers: &[Peer], depth: usize, when_behind: WhenBehind) -> Publisher {
    let publisher = Publisher::new(7, depth, when_behind);
    peers.iter().chain(peers).for_each(|peer| publisher.subscribe(peer.clone()));
    publisher
}

#[test]
fn all_subscribers_view_the_one_buffer_and_it_is_not_reused_while_any_does() {
    Job::new(4).variant(Variant::SHM).run(async |me| {
        let (worker, peers) = star(&me).await;
        if me.rank == 0 {
            let publisher = publisher_to(&peers, 2, WhenBehind::Wait);
            for seed in 0..50 {
                assert_eq!(publisher.publish(filled(&worker, seed, MIB).freeze()).await, 3);
            }
            assert!(worker.stats().pool_bytes <= 16 * MIB);
            let foreign = filled(&Worker::new().unwrap(), 1, MIB).freeze();
            try_join_all(peers.iter().map(|peer| peer.send(0, foreign.clone()))).await.unwrap();
            let part = filled(&worker, 1, 2 * MIB).freeze().slice(..MIB);
            try_join_all(peers.iter().map(|peer| peer.send(1, part.clone()))).await.unwrap();
        } else {
            let mut held = None;
            for seed in 0..50 {
                let frame = peers[0].recv(7).await.unwrap();
                assert!(is_view(&frame));
                assert_pattern(&frame, seed, MIB);
                held = held.or((seed == me.rank).then_some(frame));
            }
            assert_pattern(&held.unwrap(), me.rank, MIB);
            for tag in [0, 1] {
                let message = peers[0].recv(tag).await.unwrap();
                assert_pattern(&message, 1, MIB);
                assert_eq!(is_view(&message), tag == 1);
            }
        }
        me.meet().await;
    });
}

fn a_stopped_subscriber_is_skipped_and_holds_only_its_depth(variant: Variant) {
    Job::new(3).variant(variant).run(async |me| {
        let (worker, peers) = star(&me).await;
        me.meet().await;
        if me.rank == 0 {
            me.stop(2);
            let publisher = publisher_to(&peers, 3, WhenBehind::Skip);
            for seed in 0..60 {
                assert_eq!(publisher.publish(filled(&worker, seed, MIB).freeze()).await, if seed < 3 { 2 } else { 1 });
                peers[0].recv(0).await.unwrap();
            }
            assert!(worker.stats().pool_bytes <= 8 * MIB);
            assert_eq!(peers[1].stats().queued_bytes, 3 * MIB);
            me.resume(2);
            try_join_all((0..3).map(|_| peers[1].recv(0))).await.unwrap();
            assert_eq!(publisher.publish(filled(&worker, 60, MIB).freeze()).await, 2);
        } else {
            for seed in (0..[60, 3][me.rank - 1]).chain([60]) {
                assert_pattern(&peers[0].recv(7).await.unwrap(), seed, MIB);
                peers[0].send(0, "got it").await.unwrap();
            }
        }
        me.meet().await;
    });
}

#[test]
fn each_policy_acts_at_exactly_the_depth_and_a_subscriber_that_has_gone_is_forgotten() {
    Job::new(1).run(async |_| {
        for policy in [WhenBehind::Wait, WhenBehind::Skip, WhenBehind::Disconnect] {
            let (near, far) = Peer::pair().unwrap();
            let publisher = publisher_to(&[near], 2, policy);
            assert_eq!([publisher.publish("0").await, publisher.publish("1").await], [1, 1]);
            assert_eq!(&*far.recv(7).await.unwrap(), b"0");
            assert_eq!(publisher.clone().publish("2").await, 1);
            let mut beyond = publisher.publish("3");
            if policy == WhenBehind::Disconnect {
                assert_eq!(beyond.await, 0);
                assert_fails(far.recv(7).await, ErrorKind::PeerLost, &[]);
                continue;
            }
            if policy == WhenBehind::Wait {
                assert_stays_pending(&mut beyond).await;
            }
            assert_eq!(&*far.recv(7).await.unwrap(), b"1");
            assert_eq!(beyond.await, usize::from(policy == WhenBehind::Wait));
            let last = publisher.publish("4");
            drop(far);
            assert_eq!([last.await, publisher.publish("5").await], [usize::from(policy == WhenBehind::Skip), 0]);
        }
    });
}

#[test]
fn the_memory_of_lost_subscribers_is_retired_while_traffic_goes_on() {
    const LOST: usize = 12;
    let job = (2..2 + LOST).fold(Job::new(2 + LOST), |job, rank| job.rank(rank, |rank| rank.is_killed()));
    job.variant(Variant::SHM).run(async |me| {
        let (worker, peers) = star(&me).await;
        if me.rank == 1 {
            return while peers[0].recv(7).await.is_ok() {};
        } else if me.rank > 1 {
            let _held = try_join_all((0..3).map(|_| peers[0].recv(7))).await.unwrap();
            me.die();
        }
        let publisher = publisher_to(&peers[..1], 1, WhenBehind::Wait);
        for doomed in &peers[1..] {
            publisher.subscribe(doomed.clone());
            while publisher.publish(filled(&worker, 0, MIB).freeze()).await == 2 {}
            until(|| doomed.is_closed()).await;
        }
        assert!(worker.stats().pool_bytes < 3 * LOST * MIB / 2, "{}", worker.stats().pool_bytes);
    });
}

#[test]
fn views_count_against_the_pool_limit_until_they_are_dropped() {
    Job::new(2).variant(Variant::SHM).env("TAGWIRE_POOL_LIMIT", "4 MiB").run(async |me| {
        let (worker, peers) = star(&me).await;
        if me.rank == 0 {
            try_join_all((0..4).map(|seed| peers[0].send_sync(0, filled(&worker, seed, MIB)))).await.unwrap();
            assert_fails(worker.alloc(MIB), ErrorKind::TooLarge, &["TAGWIRE_POOL_LIMIT"]);
            me.post("full", "");
            me.wait("dropped").await;
            assert_eq!(worker.alloc(4 * MIB).unwrap().len(), 4 * MIB);
        } else {
            let views = try_join_all((0..4).map(|_| peers[0].recv(0))).await.unwrap();
            me.wait("full").await;
            drop(views);
            me.post("dropped", "");
        }
        me.meet().await;
    });
}
