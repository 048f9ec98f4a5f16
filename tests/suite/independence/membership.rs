//! `Closed` is said only of a rank that closed and `PeerLost` only of one that did not, even to members that have no
//! connection to it.
//!
//! Joining connects ranks that are 1, 2, 4, ... apart. So no two of every third rank start with a connection.

use std::time::Duration;

use futures::{TryStreamExt, future::join_all};
use tagwire::{ErrorKind, Group, Source};
use tokio::time::sleep;

use crate::harness::*;

/// In a job of up to 16 ranks, a split would connect all pairs.
const SIZE: usize = 18;
/// Not rank 0, which some collectives connect to all others. It is rank 0 of its [`third`].
const OBSERVER: usize = 1;
/// The other members of that group, by their ranks in the job.
const FELLOWS: [usize; 5] = [4, 7, 10, 13, 16];
/// To the ranks that are 1, 2, 4 and 8 apart in either direction, and to itself.
const JOINING_CONNECTIONS: usize = 9;

async fn third(world: &Group) -> Group {
    let group = world.split(world.rank() as u64 % 3, 0).await.unwrap();
    if world.rank() == OBSERVER {
        assert!(world.transport(FELLOWS[1]).is_none(), "the members are connected already");
    }
    group
}

async fn wait_for_all(me: &Rank, note: &str, ranks: impl IntoIterator<Item = usize>) {
    for rank in ranks {
        me.wait(&format!("{note}-{rank}")).await;
    }
}

/// Asserts that receives from any source report each of `lost` once, and that receives from those ranks fail too.
async fn assert_lost(group: &Group, lost: &[usize]) {
    let mut reported = Vec::new();
    for _ in lost {
        let received = eventually("a loss is reported", group.recv(Source::Any, 0)).await;
        reported.push(assert_fails(received, ErrorKind::PeerLost, &[]).rank().unwrap());
    }
    reported.sort();
    assert_eq!(reported, lost);
    for &rank in lost {
        assert_eq!(assert_fails(group.recv(rank, 0).await, ErrorKind::PeerLost, &[]).rank(), Some(rank));
    }
}

/// Asserts that all other members end as closed: by a receive from each, or by a stream from any source.
async fn assert_all_closed(group: &Group, by_any_source: bool) {
    if by_any_source {
        let messages = group.messages(Source::Any, 0).try_collect::<Vec<_>>();
        assert!(eventually("the stream ends", messages).await.unwrap().is_empty());
    }
    let others = || (0..group.size()).filter(|&rank| rank != group.rank());
    let results = eventually("every receive ends", join_all(others().map(|rank| group.recv(rank, 0)))).await;
    for (rank, result) in others().zip(results) {
        assert_eq!(assert_fails(result, ErrorKind::Closed, &[]).rank(), Some(rank));
    }
}

#[test]
fn deaths_are_reported_in_a_split_group_whose_members_never_talked() {
    for dead in [&FELLOWS[1..2], &FELLOWS] {
        dead.iter().fold(Job::new(SIZE), |job, &rank| job.rank(rank, Process::is_killed)).run(async |me| {
            let world = tagwire::init().await.unwrap();
            let group = third(&world).await;
            me.meet().await;
            if dead.contains(&me.rank) {
                me.die();
            }
            if me.rank == OBSERVER {
                assert_lost(&group, &Vec::from_iter(dead.iter().map(|rank| rank / 3))).await;
                assert_lost(&world, dead).await;
                me.post("seen", "");
            }
            me.wait("seen").await;
        });
    }
}

#[test]
fn group_that_is_dropped_is_lost_to_members_that_never_talked() {
    Job::new(SIZE).run_world(async |me, world| {
        let group = third(world).await;
        me.meet().await;
        if me.rank == FELLOWS[1] {
            drop(group);
            return me.meet().await;
        }
        if me.rank % 3 == OBSERVER {
            assert_lost(&group, &[FELLOWS[1] / 3]).await;
            assert_fails(group.barrier().await, ErrorKind::PeerLost, &[]);
        }
        me.meet().await;
    });
}

/// All ranks but one close and exit at once. That one waits for them from the start, or looks only afterwards.
fn assert_leavers_are_closed(by_any_source: bool) {
    for looks_late in [false, true] {
        Job::new(SIZE).run(async |me| {
            let world = tagwire::init().await.unwrap();
            me.meet().await;
            if me.rank != OBSERVER {
                world.close().await.unwrap();
                me.post(&format!("closed-{}", me.rank), "");
                std::process::exit(0);
            }
            if looks_late {
                wait_for_all(&me, "closed", (0..SIZE).filter(|&rank| rank != OBSERVER)).await;
                sleep(Duration::from_millis(500)).await;
            }
            assert_all_closed(&world, by_any_source).await;
            world.close().await.unwrap();
        });
    }
}

#[test]
fn ranks_that_close_and_exit_at_once_end_a_stream_from_any_source_cleanly() {
    assert_leavers_are_closed(true);
}

#[test]
fn ranks_that_close_and_exit_at_once_are_closed_to_receives_from_each() {
    assert_leavers_are_closed(false);
}

#[test]
fn members_that_close_a_split_group_and_live_on_are_closed_in_it_alone() {
    for by_any_source in [false, true] {
        Job::new(SIZE).run_world(async |me, world| {
            let group = third(world).await;
            me.meet().await;
            if me.rank == OBSERVER {
                assert_all_closed(&group, by_any_source).await;
            }
            group.close().await.unwrap();
            me.meet().await;
            assert_eq!(world.all_gather("alive").await.unwrap().len(), SIZE);
        });
    }
}

#[test]
fn late_close_dials_nobody() {
    Job::new(SIZE).run_world(async |me, world| {
        let group = world.duplicate().await.unwrap();
        let before = world.worker().stats().connections;
        me.meet().await;
        if me.rank == OBSERVER {
            assert!(before < SIZE, "nobody is left to dial");
            wait_for_all(&me, "closed", (0..SIZE).filter(|&rank| rank != OBSERVER)).await;
            sleep(Duration::from_millis(500)).await;
            group.close().await.unwrap();
            sleep(Duration::from_millis(500)).await;
            let after = world.worker().stats().connections;
            // A connection that joining began may have come up since.
            assert!(after <= before.max(JOINING_CONNECTIONS), "from {before} to {after} connections");
        } else {
            group.close().await.unwrap();
            me.post(&format!("closed-{}", me.rank), "");
        }
        me.meet().await;
    });
}
