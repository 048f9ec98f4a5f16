//! Statistics, snapshots and log events.

use futures::future::try_join_all;
use tagwire::{TagFilter, WaitKind, Worker};

use super::until;
use crate::harness::{Job, KIB, MIB, Variant, assert_stays_pending, over_transports, pattern};

over_transports!(both_ends_count_the_same_traffic_and_totals_outlast_the_peer);

fn both_ends_count_the_same_traffic_and_totals_outlast_the_peer(variant: Variant) {
    Job::new(2).variant(variant).run(async |me| {
        let worker = Worker::new().unwrap();
        let peer = me.connect_pair(&worker).await;
        for len in [0, 10, 1000, MIB] {
            match me.rank {
                0 => peer.send(0, pattern(0, len)).await.unwrap(),
                _ => drop(peer.recv(0).await.unwrap()),
            }
        }
        let stats = peer.stats();
        let (there, back) = if me.rank == 0 { (stats.sent, stats.received) } else { (stats.received, stats.sent) };
        let read = u64::from(variant.transport() == tagwire::Transport::Verbs);
        assert_eq!((there.messages, there.bytes, there.rendezvous, there.zero_copy), (4, 1010 + MIB as u64, 1, read));
        assert_eq!((back, stats.stalls, stats.budget_bytes), (Default::default(), 0, 0));
        me.meet().await;
        peer.close().await.unwrap();
        drop(peer);
        assert_eq!((worker.stats().total, worker.stats().connections), (stats, 0));
    });
}

#[test]
fn a_slow_receiver_shows_as_stalls_budget_and_sleeps() {
    Job::new(2).env("TAGWIRE_RECEIVE_BUDGET", "1m").run_peers(async |me, peer| {
        if me.rank == 0 {
            let sends = try_join_all((0..100).map(|_| peer.send(0, pattern(0, 32 * KIB))));
            until(|| peer.stats().stalls > 0 && peer.worker().stats().sleeps > 0).await;
            me.post("stalled", "");
            sends.await.unwrap();
            assert!(peer.stats().stalls <= 100);
        } else {
            me.wait("stalled").await;
            until(|| peer.stats().budget_bytes == MIB / 4).await;
            try_join_all((0..100).map(|_| peer.recv(0))).await.unwrap();
            assert_eq!(peer.stats().budget_bytes, 0);
        }
        peer.close().await.unwrap();
    });
}

#[test]
fn a_snapshot_shows_both_sides_of_a_deadlock() {
    Job::new(2).run_world(async |me, world| {
        let (worker, other) = (world.worker(), 1 - me.rank);
        assert_eq!(worker.snapshot().to_string(), "nothing waits");
        me.meet().await;
        let (mut send, receive) = (world.send_sync(other, 7, "stuck"), world.recv(other, 8));
        assert_stays_pending(&mut send).await;
        until(|| world.stats(other).received.messages == 1).await;
        let snapshot = worker.snapshot();
        let entries: Vec<_> = snapshot.waiting.iter().map(|it| (it.kind, it.other.unwrap(), it.tag.unwrap())).collect();
        assert_eq!(entries, [(WaitKind::Send, other, 7), (WaitKind::Receive, other, 8), (WaitKind::Unread, other, 7)]);
        let group = format!("in the group of 2 where this is rank {}", me.rank);
        assert_eq!(
            snapshot.waiting[0].to_string(),
            format!("send to rank {other}, tag 7, 5 bytes, {group}: waits for a receive")
        );
        me.meet().await;
        drop(receive);
        tokio::try_join!(send, world.recv(other, TagFilter::ANY)).unwrap();

        if me.rank == 1 {
            me.wait("seen").await;
        }
        let barrier = world.barrier();
        if me.rank == 0 {
            until(|| worker.snapshot().to_string().contains("receive from rank 1, barrier (collective number 1)"))
                .await;
            me.post("seen", "");
        }
        barrier.await.unwrap();
    });
}

#[test]
#[cfg(feature = "cli")]
fn rust_log_shows_connections_and_their_transport() {
    let run = |filter| {
        let mut command =
            crate::harness::Process::default().env("RUST_LOG", filter).command(env!("CARGO_BIN_EXE_tagwire"));
        let output = command.args(["bench", "handoff", "--transport", "shm", "--sizes", "256k"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    let log = run("tagwire=debug");
    assert!(log.lines().any(|line| line.contains("connected") && line.contains("transport=shm")), "{log}");
    assert_eq!(run(""), "");
}
