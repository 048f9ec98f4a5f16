//! Collectives on a group's board. `src/collectives/tests/board.rs` holds their results against the plans'.

use std::fs;

use libc::{EPERM, SYS_process_vm_readv};
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior};
use tagwire::{Bytes, ErrorKind, Group, Op, Payload, WaitKind};

use crate::harness::{Job, MIB, Process, Variant, assert_fails, assert_idle, assert_stays_pending, pattern, until};

/// Well past the call with which a group takes up its board.
async fn warm_up(group: &Group) {
    for _ in 0..20 {
        group.barrier().await.unwrap();
    }
}

/// Makes short calls of several kinds, and says whether they took any message.
async fn sends_messages(world: &Group) -> bool {
    let sent = || world.worker().stats().total.sent.messages;
    let (before, rank, size) = (sent(), world.rank(), world.size());
    assert_eq!(world.all_reduce(vec![rank], Op::Max).await.unwrap(), [size - 1]);
    assert_eq!(world.broadcast(1, vec![rank]).await.unwrap(), [1]);
    assert_eq!(world.all_gather([rank as u8]).await.unwrap().concat(), Vec::from_iter(0..size as u8));
    assert_eq!(world.all_to_all(vec![[rank as u8]; size]).await.unwrap().concat(), Vec::from_iter(0..size as u8));
    sent() > before
}

#[test]
fn short_calls_take_no_message_unless_shared_memory_is_ruled_out() {
    for (variant, expected) in [(Variant::SHM, false), (Variant::EPOLL, true)] {
        Job::new(5).variant(variant).run_world(async |_, world| {
            warm_up(world).await;
            assert_eq!(sends_messages(world).await, expected);
        });
    }
}

#[test]
fn group_does_without_if_the_board_cannot_be_opened() {
    Job::new(3).each(|process| process.unprivileged()).run_world(async |_, world| {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        warm_up(world).await;
        assert!(sends_messages(world).await);
    });
}

#[test]
fn ranks_sleep_while_one_is_late_and_a_snapshot_names_it() {
    Job::new(7).run_world(async |me, world| {
        warm_up(world).await;
        for late in [3, 0] {
            let mut barrier = (me.rank != late).then(|| world.barrier());
            me.meet().await;
            if let Some(barrier) = &mut barrier {
                assert_stays_pending(barrier).await;
                let waiting = world.worker().snapshot().waiting;
                let entries: Vec<_> = waiting.iter().map(|entry| (entry.kind, entry.other)).collect();
                assert_eq!(entries, [(WaitKind::Receive, Some(late))]);
                assert!(waiting[0].to_string().contains("barrier"), "{}", waiting[0]);
                assert_idle().await;
            }
            me.meet().await;
            barrier.unwrap_or_else(|| world.barrier()).await.unwrap();
        }
    });
}

#[test]
fn one_part_in_segments_sends_a_whole_all_to_all_by_messages() {
    Job::new(3).run_world(async |me, world| {
        warm_up(world).await;
        let sent = || world.worker().stats().total.sent.messages;
        let (before, part) = (sent(), |rank: usize| Bytes::from(vec![rank as u8; if rank == 1 { MIB } else { 3 }]));
        let segments = |_| Payload::from_segments([part(me.rank).slice(..3), part(me.rank).slice(3..)]);
        assert_eq!(world.all_to_all((0..3).map(segments).collect()).await.unwrap(), [0, 1, 2].map(part));
        assert!(sent() > before);
        assert!(!sends_messages(world).await);
    });
}

#[test]
fn long_parts_arrive_whether_or_not_a_rank_may_read_the_others() {
    for (size, may_read) in [(2, true), (2, false), (5, true), (5, false)] {
        let limit = |process: Process| if may_read { process } else { process.refuse(SYS_process_vm_readv, EPERM) };
        Job::new(size).rank(1, limit).run_world(async |me, world| {
            warm_up(world).await;
            // Past the first trial of both ways, which goes through the whole stage.
            for round in 0..if size == 2 { 150 } else { 50 } {
                let part =
                    |from: usize, to: usize| pattern(round + from + 7 * to, 30_000 + 150_001 * ((from + to) % 3));
                let parts = world.all_to_all((0..size).map(|to| part(me.rank, to)).collect()).await.unwrap();
                assert!(parts == Vec::from_iter((0..size).map(|from| part(from, me.rank))));
                let parts = world.all_gather(part(me.rank, 0)).await.unwrap();
                assert!(parts == Vec::from_iter((0..size).map(|from| part(from, 0))));
            }
        });
    }
}

#[test]
fn rank_killed_while_its_parts_are_read_fails_the_call_and_tears_no_part() {
    Job::new(3).rank(2, Process::is_killed).run(async |me| {
        let world = tagwire::init().await.unwrap();
        warm_up(&world).await;
        let parts = [0, 1, 2].map(|rank| Bytes::from(pattern(rank, 8 * MIB)));
        // All are under way at once, so the kill, which follows the second's end, meets a read.
        let calls: Vec<_> = (0..100).map(|_| world.all_to_all(vec![parts[me.rank].clone(); 3])).collect();
        for (at, call) in calls.into_iter().enumerate() {
            match call.await {
                Ok(gathered) => assert!(gathered == parts, "call {at} is torn"),
                failed => {
                    assert_eq!(assert_fails(failed.map(drop), ErrorKind::PeerLost, &[]).rank(), Some(2));
                    return me.meet_without(2).await;
                }
            }
            if (me.rank, at) == (0, 1) {
                me.signal(2, Signal::KILL);
            }
        }
        panic!("no call failed");
    });
}

#[test]
fn long_broadcast_all_gather_all_to_all_and_all_reduce_take_no_message() {
    for (size, may_read) in [(2, true), (2, false), (5, true), (5, false)] {
        let limit = |process: Process| if may_read { process } else { process.refuse(SYS_process_vm_readv, EPERM) };
        Job::new(size).rank(1, limit).run_world(async |me, world| {
            warm_up(world).await;
            let before = world.worker().stats().total.sent.messages;
            let part = |rank: usize| pattern(rank, [0, 3, 9000, MIB, 3 * MIB + 1][5 - size + rank]);
            let all = Vec::from_iter((0..size).map(part));
            assert!(world.all_gather(part(me.rank)).await.unwrap() == all);
            assert!(world.all_to_all(vec![part(me.rank); size]).await.unwrap() == all);
            for root in 0..size {
                assert!(world.broadcast(root, part(me.rank)).await.unwrap() == part(root));
            }
            let multiples = |factor: usize| (0..1_500_001).map(|at| at * factor).collect::<Vec<_>>();
            assert!(world.all_reduce(multiples(me.rank), Op::Sum).await.unwrap() == multiples((0..size).sum()));
            assert_eq!(world.worker().stats().total.sent.messages, before);
        });
    }
}

#[test]
fn calls_that_differ_fail_everywhere_whether_short_or_long() {
    for odd_len in [2, MIB] {
        Job::new(4).run(async |me| {
            let world = tagwire::init().await.unwrap();
            warm_up(&world).await;
            let data = vec![1u8; if me.rank == 2 { odd_len } else { 1 }];
            assert_fails(world.all_reduce(data, Op::Sum).await, ErrorKind::Mismatch, &["length", "rank 2"]);
            me.meet().await;
        });
    }
}

#[test]
fn rank_that_dies_or_leaves_fails_the_call() {
    for kind in [ErrorKind::PeerLost, ErrorKind::Closed] {
        let dies = kind == ErrorKind::PeerLost;
        Job::new(6).rank(4, |process| if dies { process.is_killed() } else { process }).run(async |me| {
            let world = tagwire::init().await.unwrap();
            warm_up(&world).await;
            let barrier = (me.rank != 4).then(|| world.barrier());
            me.meet().await;
            match barrier {
                None if dies => me.die(),
                None => world.close().await.unwrap(),
                Some(barrier) => {
                    assert_eq!(assert_fails(barrier.await, kind, &[]).rank(), Some(4));
                    me.meet_without(4).await;
                }
            }
        });
    }
}

#[test]
fn boards_of_closed_groups_are_unmapped() {
    let mappings = || fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:tagwire").count();
    Job::new(2).run_world(async |me, world| {
        warm_up(world).await;
        let before = mappings();
        for _ in 0..300 {
            let group = world.duplicate().await.unwrap();
            warm_up(&group).await;
            assert!(mappings() > before);
            group.close().await.unwrap();
        }
        until(|| mappings() == before).await;
        me.meet().await;
    });
}
