//! Closing delivers what was sent, and tells everybody who needs to know.

use std::env;

use futures::future::try_join_all;
use tagwire::{ErrorKind, Source, TagFilter, Worker};

use crate::harness::*;

over_variants!(
    other_end_reads_all_that_was_sent_and_then_gets_closed,
    close_holds_for_clones_and_fails_pending_receives,
    ends_that_close_with_unread_messages_both_finish,
    dropped_peer_delivers_and_closes,
    ranks_that_leave_at_different_times_deliver_everything,
);
over_transports!(
    waiting_operations_fail_when_the_other_end_closes,
    close_fails_at_its_deadline_if_delivery_is_impossible,
    close_frees_unread_messages,
    future_keeps_its_end_open,
    closing_or_dropping_a_group_leaves_the_others_open,
    receive_from_any_skips_closed_ranks_until_no_other_is_left,
    closed_rank_is_named_to_ranks_that_never_talked_to_it,
    rank_that_drops_its_group_counts_as_lost,
);

const SIZES: [usize; 5] = [10, 3 * MIB, 0, 100 * KIB, 1];

fn other_end_reads_all_that_was_sent_and_then_gets_closed(variant: Variant) {
    Job::new(2).variant(variant).run_ends(async |me, end| {
        if me.rank == 0 {
            SIZES.into_iter().for_each(|size| drop(end.send(0, pattern(size, size))));
            end.close().await.unwrap();
            me.post("closed", "");
            // Nothing that the process does after `close` may be needed for delivery.
            std::process::exit(0);
        }
        me.wait("closed").await;
        for size in SIZES {
            assert_pattern(&end.recv(0).await.unwrap(), size, size);
        }
        end.assert_blames_other(end.recv(TagFilter::ANY).await, ErrorKind::Closed);
        end.assert_blames_other(end.probe(TagFilter::ANY).await, ErrorKind::Closed);
        end.assert_blames_other(end.send(0, "too late").await, ErrorKind::Closed);
        end.close().await.unwrap();
    });
}

fn close_holds_for_clones_and_fails_pending_receives(variant: Variant) {
    Job::new(2).variant(variant).run_ends(async |me, end| {
        end.send(0, "unread").await.unwrap();
        end.probe(0).await.unwrap();
        me.meet().await;
        if me.rank == 0 {
            let (clone, pending) = (end.clone(), tokio::spawn(end.recv(1)));
            let (first, second) = tokio::join!(end.close(), clone.close());
            first.and(second).unwrap();
            assert_fails(pending.await.unwrap(), ErrorKind::Closed, &[]);
            assert_fails(clone.recv(0).await, ErrorKind::Closed, &[]);
            assert_fails(clone.send(0, "").await, ErrorKind::Closed, &[]);
            me.post("closed", "");
        }
        me.wait("closed").await;
        end.close().await.unwrap();
    });
}

fn waiting_operations_fail_when_the_other_end_closes(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "1m").run_ends_and_close(async |me, end| {
        if me.rank == 0 {
            end.probe(1).await.unwrap();
        } else {
            let (receive, large, synchronous) = (end.recv(0), end.send(0, pattern(0, 4 * MIB)), end.send_sync(1, ""));
            end.assert_blames_other(end.probe(0).await, ErrorKind::Closed);
            end.assert_blames_other(receive.await, ErrorKind::Closed);
            end.assert_blames_other(large.await, ErrorKind::Closed);
            end.assert_blames_other(synchronous.await, ErrorKind::Closed);
        }
    });
}

fn ends_that_close_with_unread_messages_both_finish(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "1m").run_ends(async |me, end| {
        SIZES.into_iter().for_each(|size| drop(end.send(0, pattern(size, size))));
        end.probe(0).await.unwrap();
        me.meet().await;
        // Neither can deliver, since the other has closed; what matters is that neither waits for its deadline.
        if let Err(error) = end.close().await {
            assert_eq!(error.kind(), ErrorKind::Closed, "{error}");
        }
    });
}

fn close_fails_at_its_deadline_if_delivery_is_impossible(variant: Variant) {
    let job = Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "1m");
    job.rank(0, |p| p.env("TAGWIRE_PEER_TIMEOUT", "300ms")).run_ends(async |me, end| {
        if me.rank == 0 {
            end.send(0, "connected").await.unwrap();
            drop(end.send(1, pattern(0, 4 * MIB)));
            assert_fails(end.close().await, ErrorKind::TimedOut, &["TAGWIRE_PEER_TIMEOUT"]);
            me.post("gave-up", "");
        } else {
            me.wait("gave-up").await;
            assert_eq!(end.recv(0).await.unwrap().into_payload(), "connected");
            let error = end.recv(1).await.expect_err("a message arrived whose sender had given up");
            assert!(matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed), "{error}");
        }
    });
}

fn close_frees_unread_messages(variant: Variant) {
    // Each connection's message takes a fifth of the budget, so a send would soon wait for ever if they added up.
    Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "5m").run(async |me| {
        let worker = Worker::new().unwrap();
        let mut closed = Vec::new();
        for _ in 0..8 {
            let peer = me.connect_pair(&worker).await;
            if me.rank == 0 {
                peer.send(0, pattern(0, MIB)).await.unwrap();
                peer.send(1, "sent").await.unwrap();
            } else {
                peer.recv(1).await.unwrap();
            }
            peer.close().await.unwrap();
            closed.push(peer);
        }
    });
}

fn dropped_peer_delivers_and_closes(variant: Variant) {
    Job::new(2).variant(variant).run(async |me| {
        let peer = me.connect_pair(&Worker::new().unwrap()).await;
        if me.rank == 0 {
            SIZES.into_iter().for_each(|size| drop(peer.send(0, pattern(size, size))));
            drop(peer);
        } else {
            for size in SIZES {
                assert_pattern(&peer.recv(0).await.unwrap(), size, size);
            }
            assert_fails(peer.recv(0).await, ErrorKind::Closed, &[]);
        }
        me.meet().await;
    });
}

fn future_keeps_its_end_open(variant: Variant) {
    Job::new(2).variant(variant).run_ends(async |me, end| {
        if me.rank == 0 {
            let receive = end.recv(0);
            drop(end);
            me.post("dropped", "");
            assert_pattern(&receive.await.unwrap(), 0, MIB);
        } else {
            me.wait("dropped").await;
            end.send(0, pattern(0, MIB)).await.unwrap();
        }
        me.meet().await;
    });
}

fn closing_or_dropping_a_group_leaves_the_others_open(variant: Variant) {
    Job::new(2).variant(variant).run_world(async |me, world| {
        let (closed, dropped) = tokio::try_join!(world.duplicate(), world.duplicate()).unwrap();
        world.send(1 - me.rank, 0, "before").await.unwrap();
        if me.rank == 0 {
            closed.close().await.unwrap();
            drop(dropped);
        } else {
            assert_fails(closed.recv(0, 0).await, ErrorKind::Closed, &["rank 0"]);
            assert_fails(dropped.recv(0, 0).await, ErrorKind::PeerLost, &["rank 0"]);
        }
        world.send(1 - me.rank, 0, "after").await.unwrap();
        for text in ["before", "after"] {
            assert_eq!(world.recv(Source::Any, 0).await.unwrap().into_payload(), text);
        }
        world.barrier().await.unwrap();
    });
}

fn receive_from_any_skips_closed_ranks_until_no_other_is_left(variant: Variant) {
    Job::new(4).variant(variant).run_world(async |me, world| match me.rank {
        0 => {
            let any = world.recv(Source::Any, 0);
            for rank in [1, 2] {
                assert_eq!(assert_fails(world.recv(rank, 0).await, ErrorKind::Closed, &[]).rank(), Some(rank));
            }
            me.post("two-closed", "");
            assert_eq!(any.await.unwrap().source(), 3);
            assert_fails(world.recv(Source::Any, 0).await, ErrorKind::Closed, &[]);
        }
        3 => {
            me.wait("two-closed").await;
            world.send(0, 0, "still here").await.unwrap();
        }
        _ => {}
    });
}

fn closed_rank_is_named_to_ranks_that_never_talked_to_it(variant: Variant) {
    Job::new(6).variant(variant).run(async |me| {
        let world = tagwire::init().await.unwrap();
        if me.rank == 3 {
            world.close().await.unwrap();
            return me.post("closed", "");
        }
        me.wait("closed").await;
        let error = match me.rank % 2 {
            0 => world.recv(3, 0).await.map(drop),
            _ => world.send_sync(3, 0, "anybody there?").await,
        };
        assert_eq!(assert_fails(error, ErrorKind::Closed, &["rank 3"]).rank(), Some(3));
        world.close().await.unwrap();
    });
}

fn rank_that_drops_its_group_counts_as_lost(variant: Variant) {
    Job::new(4).variant(variant).run(async |me| {
        let world = tagwire::init().await.unwrap();
        me.meet().await;
        if me.rank == 2 {
            // The process and its worker live on, so only the library can tell the others.
            let _worker = world.worker().clone();
            drop(world);
            me.meet().await;
        } else {
            assert_eq!(assert_fails(world.recv(2, 0).await, ErrorKind::PeerLost, &["rank 2"]).rank(), Some(2));
            me.meet().await;
        }
    });
}

/// `TEST_RUNS=1000` makes this a hunt for rare races.
fn ranks_that_leave_at_different_times_deliver_everything(variant: Variant) {
    for run in 0..env::var("TEST_RUNS").map_or(3, |runs| runs.parse().expect("TEST_RUNS is a number")) {
        let ranks = 2 + run % 4;
        Job::new(ranks).variant(variant).run_world(async |me, world| {
            // Each rank hears from those before it in a rotated order and writes to those after it, and then leaves.
            let place = |rank: usize| (rank + run / 4) % ranks;
            let size = |from: usize, to: usize| Random::new(run * 64 + from * 8 + to).magnitude(20);
            let later = (0..ranks).filter(|&to| place(to) > place(me.rank));
            let sends: Vec<_> = later.map(|to| world.send(to, 0, pattern(me.rank, size(me.rank, to)))).collect();
            for from in (0..ranks).filter(|&from| place(from) < place(me.rank)) {
                assert_pattern(&world.recv(from, 0).await.unwrap(), from, size(from, me.rank));
                if run % 3 == 0 {
                    assert_fails(world.recv(from, 0).await, ErrorKind::Closed, &[]);
                }
            }
            if run % 2 == 0 {
                try_join_all(sends).await.unwrap();
            }
        });
    }
}
