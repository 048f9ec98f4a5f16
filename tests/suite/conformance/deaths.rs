//! Nothing waits for the dead, and nobody is declared dead who is only slow.
//!
//! The peer timeout is far beyond the guard against hangs here, so no test passes by waiting for it.

use std::{fs, thread, time::Duration};

use bytes::Bytes;
use futures::future::try_join_all;
use rustix::process::Signal;
use tagwire::{ErrorKind, Source, TagFilter, Worker};

use crate::harness::*;

over_variants!(
    everything_that_waits_on_a_dead_process_fails,
    death_amid_traffic_fails_the_survivor_and_corrupts_nothing,
);
over_transports!(
    death_is_reported_to_ranks_that_never_talked_to_the_dead,
    each_death_is_reported_by_exactly_one_receive_from_any,
    death_is_reported_in_each_group_of_the_dead_by_its_rank_there,
    death_while_joining_or_closing_hangs_nobody,
    process_that_is_stopped_or_busy_is_not_dead,
    dead_and_closed_peers_leave_no_descriptor_or_mapping,
);

fn job(ranks: usize, variant: Variant, victims: &[usize]) -> Job {
    let job = Job::new(ranks).variant(variant).env("TAGWIRE_PEER_TIMEOUT", "10h");
    victims.iter().fold(job, |job, &victim| job.rank(victim, Process::is_killed))
}

fn everything_that_waits_on_a_dead_process_fails(variant: Variant) {
    job(2, variant, &[0]).env("TAGWIRE_RECEIVE_BUDGET", "1m").run_ends(async |me, end| {
        if me.rank == 0 {
            end.probe(1).await.unwrap();
            end.send(0, "last words").await.unwrap();
            drop(end.send(1, pattern(0, 4 * MIB)));
            me.wait("announced").await;
            me.die();
        }
        let (receive, large, synchronous) = (end.recv(9), end.send(0, pattern(0, 4 * MIB)), end.send_sync(1, ""));
        end.probe(1).await.unwrap();
        me.post("announced", "");
        end.assert_blames_other(end.probe(9).await, ErrorKind::PeerLost);
        end.assert_blames_other(receive.await, ErrorKind::PeerLost);
        end.assert_blames_other(large.await, ErrorKind::PeerLost);
        end.assert_blames_other(synchronous.await, ErrorKind::PeerLost);
        // What had arrived stays readable; what was only announced never comes.
        assert_eq!(end.recv(0).await.unwrap().into_payload(), "last words");
        end.assert_blames_other(end.recv(1).await, ErrorKind::PeerLost);
        end.assert_blames_other(end.send(0, "").await, ErrorKind::PeerLost);
        assert_idle().await;
        assert_closes_despite_loss(end.close().await);
    });
}

#[track_caller]
fn assert_closes_despite_loss(result: tagwire::Result<()>) {
    if let Err(error) = result {
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
    }
}

/// Kills this process from another thread, at a moment that has nothing to do with the library's state.
fn die_after(delay: Duration) {
    thread::spawn(move || {
        thread::sleep(delay);
        rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
    });
}

fn death_amid_traffic_fails_the_survivor_and_corrupts_nothing(variant: Variant) {
    for (victim, size) in [(0, 3 * MIB), (1, 50 * KIB)] {
        job(2, variant, &[victim]).run_ends(async |me, end| {
            let payload = Bytes::from(pattern(0, size));
            let exchange = async || {
                let (send, receive) = (end.send(0, payload.clone()), end.recv(0));
                assert_pattern(&receive.await?, 0, size);
                send.await
            };
            me.meet().await;
            if me.rank == victim {
                die_after(Duration::from_millis(15));
            }
            let mut result = Ok(());
            while result.is_ok() {
                result = exchange().await;
            }
            end.assert_blames_other(result, ErrorKind::PeerLost);
        });
    }
}

fn death_is_reported_to_ranks_that_never_talked_to_the_dead(variant: Variant) {
    // Neighbours that die together must not hide each other's death, and rank 0 is no more needed than any other.
    for victims in [&[3][..], &[0, 1, 2]] {
        job(7, variant, victims).run(async |me| {
            let world = tagwire::init().await.unwrap();
            me.meet().await;
            if victims.contains(&me.rank) {
                me.die();
            }
            let mut reported = Vec::new();
            for _ in victims {
                reported.extend(assert_fails(world.recv(Source::Any, 9).await, ErrorKind::PeerLost, &[]).rank());
            }
            reported.sort();
            assert_eq!(reported, victims);

            let living: Vec<_> = (0..7).filter(|rank| !victims.contains(rank)).collect();
            try_join_all(living.iter().map(|&to| world.send(to, 0, "alive"))).await.unwrap();
            try_join_all(living.iter().map(|&from| world.recv(from, 0))).await.unwrap();
            assert_closes_despite_loss(world.close().await);
        });
    }
}

fn each_death_is_reported_by_exactly_one_receive_from_any(variant: Variant) {
    job(4, variant, &[1, 2]).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let lost = |result| assert_fails(result, ErrorKind::PeerLost, &[]).rank();
        if me.rank == 0 {
            let (first, second) = (world.recv(Source::Any, 0), world.recv(Source::Any, 0));
            me.meet().await;
            assert_eq!(lost(first.await), Some(1));
            me.post("serve-1", "");
            assert_eq!(second.await.unwrap().source(), 3);

            // No receive from any is pending at the second death, so the next one reports it.
            me.post("die-2", "");
            assert_eq!(lost(world.recv(2, 0).await), Some(2));
            assert_eq!(lost(world.recv(Source::Any, TagFilter::ANY).await), Some(2));
            me.post("serve-2", "");
            assert_eq!(world.recv(Source::Any, 0).await.unwrap().source(), 3);
            assert_eq!(lost(world.recv(1, 0).await), Some(1));
        } else {
            me.meet().await;
            if me.rank == 2 {
                me.wait("die-2").await;
            }
            if me.rank != 3 {
                me.die();
            }
            for turn in ["serve-1", "serve-2"] {
                me.wait(turn).await;
                world.send(0, 0, "alive").await.unwrap();
            }
        }
        assert_closes_despite_loss(world.close().await);
    });
}

fn death_is_reported_in_each_group_of_the_dead_by_its_rank_there(variant: Variant) {
    job(4, variant, &[3]).run(async |me| {
        let world = tagwire::init().await.unwrap();
        // Ranks 3 and 1, in that order, make one half.
        let half = world.split(me.rank as u64 % 2, -(me.rank as i64)).await.unwrap();
        me.meet().await;
        if me.rank == 3 {
            me.die();
        }
        assert_eq!(assert_fails(world.recv(Source::Any, 0).await, ErrorKind::PeerLost, &[]).rank(), Some(3));
        assert_eq!(assert_fails(world.barrier().await, ErrorKind::PeerLost, &[]).rank(), Some(3));
        if me.rank == 1 {
            assert_eq!(assert_fails(half.recv(Source::Any, 0).await, ErrorKind::PeerLost, &[]).rank(), Some(0));
        } else {
            half.barrier().await.unwrap();
        }
        assert_closes_despite_loss(half.close().await);
        assert_closes_despite_loss(world.close().await);
    });
}

fn death_while_joining_or_closing_hangs_nobody(variant: Variant) {
    for (victim, delay_us, while_joining) in [(1, 1500, true), (0, 4000, true), (2, 0, false), (0, 300, false)] {
        // A rank that dies before it has said a word looks like one that is late, so only this timeout ends the wait.
        let join_timeout = if while_joining { "300ms" } else { "10h" };
        job(3, variant, &[victim]).env("TAGWIRE_JOIN_TIMEOUT", join_timeout).run(async |me| {
            let arm = |now| (now && me.rank == victim).then(|| die_after(Duration::from_micros(delay_us)));
            me.meet().await;
            arm(while_joining);
            let life = async {
                let world = tagwire::init().await?;
                (0..3).for_each(|to| drop(world.send(to, 0, pattern(0, MIB))));
                arm(!while_joining);
                world.close().await
            };
            if let Err(error) = life.await {
                let expected = [ErrorKind::PeerLost, ErrorKind::Closed, ErrorKind::TimedOut];
                assert!(expected[..2 + usize::from(while_joining)].contains(&error.kind()), "{error:?}");
            }
            if me.rank == victim {
                std::future::pending::<()>().await;
            }
        });
    }
}

fn process_that_is_stopped_or_busy_is_not_dead(variant: Variant) {
    // The kernel probes a silent connection in whole seconds, so a shorter pause would prove nothing.
    const PAUSE: Duration = Duration::from_millis(1300);
    Job::new(3).variant(variant).env("TAGWIRE_PEER_TIMEOUT", "1s").run(async |me| {
        let world = tagwire::init().await.unwrap();
        if me.rank == 0 {
            try_join_all([1, 2].map(|to| world.send_sync(to, 0, "connected"))).await.unwrap();
            me.stop(1);
            let sends = tokio::spawn(try_join_all([1, 2].map(|to| world.send(to, 1, pattern(to, 12 * MIB)))));
            tokio::time::sleep(PAUSE).await;
            me.resume(1);
            me.post("pause-over", "");
            sends.await.unwrap().unwrap();
        } else {
            world.recv(0, 0).await.unwrap();
            me.wait_blocking("pause-over");
            assert_pattern(&world.recv(0, 1).await.unwrap(), me.rank, 12 * MIB);
        }
        me.meet().await;
        world.close().await.unwrap();
    });
}

fn dead_and_closed_peers_leave_no_descriptor_or_mapping(variant: Variant) {
    let held = || {
        let mappings = fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| fs::read_link(entry.unwrap().path()));
        let (epoll_sets, others): (Vec<_>, Vec<_>) = descriptors.partition(|it| it.ends_with("anon_inode:[eventpoll]"));
        (others.len(), mappings, epoll_sets.len())
    };
    job(2, variant, &[1]).run(async |me| {
        let worker = Worker::new().unwrap();
        let mut peers = vec![me.connect_pair(&worker).await];
        peers[0].send(0, "warm").await.unwrap();
        peers[0].recv(0).await.unwrap();
        // Lets the set-up thread close the listener, whose descriptors would otherwise hide two that leak.
        tokio::time::sleep(Duration::from_millis(20)).await;
        let with_one_peer = held();
        for _ in 0..10 {
            peers.push(me.connect_pair(&worker).await);
        }
        try_join_all(peers[..5].iter().map(|peer| peer.close())).await.unwrap();
        me.meet().await;
        if me.rank == 1 {
            me.die();
        }
        for peer in &peers[5..] {
            assert_fails(peer.recv(0).await, ErrorKind::PeerLost, &[]);
        }
        drop(peers);
        // Whatever is never released ends in the guard against hangs.
        while held().0 >= with_one_peer.0 || held().1 > with_one_peer.1 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        // A worker that has slept a few times on one runtime opens an epoll set for that, whatever its peers do.
        assert!(held().2 <= with_one_peer.2 + 1);
    });
}
