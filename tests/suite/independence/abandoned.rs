//! What a program gives up is freed, at both ends.

use std::{sync::Arc, time::Duration};

use futures::{TryStreamExt, future::join_all, future::try_join_all};
use tagwire::{Bytes, ErrorKind, Group, Peer, TagFilter};
use tokio::time::{sleep, timeout};

use super::{SHARE, WINDOW, tight_job};
use crate::harness::*;

const DROPPED: u64 = 1;
const AWAITED: u64 = 2;
const MARK: u64 = 3;

/// Makes payloads that share their memory, and counts those that the library still holds.
struct Payloads(Arc<[u8]>);

impl Payloads {
    fn new(length: usize) -> Payloads {
        Payloads(pattern(0, length).into())
    }

    fn make(&self) -> Bytes {
        Bytes::from_owner(self.0.clone())
    }

    fn held(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

/// Both ends call this. It returns once rank 0 has heard of what rank 1 did before.
async fn catch_up(me: &Rank, peer: &Peer) {
    match me.rank {
        0 => drop(eventually("the mark comes", peer.recv(MARK)).await.unwrap()),
        _ => peer.send_sync(MARK, "").await.unwrap(),
    }
}

/// Rank 1 makes a call that it awaits. Returns at rank 0 how many dropped calls of `length` bytes came ahead of it.
async fn dropped_calls_served(me: &Rank, peer: &Peer, length: usize) -> Option<usize> {
    if me.rank == 1 {
        assert_eq!(eventually("the awaited call is answered", peer.call(AWAITED, "")).await.unwrap(), "fresh");
        return None;
    }
    let (mut requests, mut served) = (peer.requests(TagFilter::ANY), 0);
    loop {
        let request = eventually("the next request comes", requests.try_next()).await.unwrap().unwrap();
        if request.method() == AWAITED {
            request.reply("fresh").await.unwrap();
            return Some(served);
        }
        assert_pattern(&request, 0, length);
        request.reply("stale").await.unwrap();
        served += 1;
    }
}

#[test]
fn dropped_call_that_has_left_is_delivered_where_there_is_room() {
    for length in [10, MIB] {
        Job::new(2).run_peers(async |me, peer| {
            let calls: Vec<_> = (0..5 * me.rank).map(|_| peer.call(DROPPED, pattern(0, length))).collect();
            catch_up(me, peer).await;
            drop(calls);
            catch_up(me, peer).await;
            assert!(dropped_calls_served(me, peer, length).await.is_none_or(|served| served == 5));
            me.meet().await;
        });
    }
}

#[test]
fn dropped_calls_that_wait_for_room_are_discarded() {
    for (count, length) in [(100, 200 * KIB), (5000, KIB)] {
        tight_job(2).run_peers(async |me, peer| {
            let payloads = Payloads::new(length);
            let mut calls = join_all((0..count * me.rank).map(|_| peer.call(DROPPED, payloads.make())));
            if me.rank == 1 {
                assert_stays_pending(&mut calls).await;
            }
            drop(calls);
            eventually("the payloads are freed", until(|| payloads.held() == 0)).await;
            me.meet().await;
            if let Some(served) = dropped_calls_served(me, peer, length).await {
                assert!(served * length <= SHARE + WINDOW, "{served} of {count} were served");
                eventually("the budget is free", until(|| peer.stats().budget_bytes == 0)).await;
            }
            me.meet().await;
        });
    }
}

#[test]
fn dropped_calls_give_their_room_to_a_message_that_needs_it() {
    const LENGTH: usize = MIB;
    Job::new(2).env("TAGWIRE_RECEIVE_BUDGET", "16m").run_peers(async |me, peer| {
        if me.rank == 1 {
            let calls = [(); 3].map(|()| peer.call(DROPPED, pattern(0, LENGTH)));
            me.wait("share-is-taken").await;
            drop(calls);
            eventually("a send within the share completes", peer.send(0, pattern(1, 3 * LENGTH))).await.unwrap();
            me.post("sent", "");
        } else {
            until(|| peer.stats().budget_bytes >= 3 * LENGTH).await;
            me.post("share-is-taken", "");
            me.wait("sent").await;
            assert_pattern(&peer.recv(0).await.unwrap(), 1, 3 * LENGTH);
        }
        me.meet().await;
    });
}

#[test]
fn client_frees_dropped_calls_while_the_server_is_stopped() {
    for (budget_mib, kept_mib) in [(1024, 64), (16, 4)] {
        let job = Job::new(2).rank(1, |client| client.env("TAGWIRE_RECEIVE_BUDGET", format!("{budget_mib}m")));
        job.run_peers(async |me, peer| {
            me.meet().await;
            if me.rank == 1 {
                me.stop(0);
                let payloads = Payloads::new(MIB);
                for _ in 0..20 {
                    let batch = join_all((0..10).map(|_| peer.call(DROPPED, payloads.make())));
                    assert!(timeout(Duration::from_millis(2), batch).await.is_err());
                }
                eventually("the payloads are freed", until(|| payloads.held() <= kept_mib)).await;
                me.resume(0);
            }
            me.meet().await;
            dropped_calls_served(me, peer, MIB).await;
            me.meet().await;
        });
    }
}

/// Rank 0 calls and drops a receive for each of many large messages, in the way of `give_up`.
fn assert_dropped_receives_keep_to_the_budget(give_up: impl AsyncFn(&End, u64)) {
    const COUNT: u64 = 40;
    const BUDGET: usize = 4 * MIB;
    const LENGTH: usize = 2 * MIB;
    const ENVELOPES: usize = COUNT as usize * KIB;
    Job::new(2).env("TAGWIRE_RECEIVE_BUDGET", BUDGET.to_string()).run_ends_and_close(async |me, end| {
        if me.rank == 1 {
            try_join_all((0..COUNT).map(|tag| end.send(tag, pattern(tag as usize, LENGTH)))).await.unwrap();
            return;
        }
        end.probe(COUNT - 1).await.unwrap();
        give_up(end, COUNT).await;
        for _ in 0..50 {
            let used = end.worker().stats().total.budget_bytes;
            assert!(used <= BUDGET / 4 + BUDGET + LENGTH + ENVELOPES, "unread messages take {} MiB", used / MIB);
            sleep(Duration::from_millis(5)).await;
        }
        for tag in (0..COUNT).rev() {
            assert_pattern(&eventually("a message comes", end.recv(tag)).await.unwrap(), tag as usize, LENGTH);
        }
        assert_eq!(end.worker().stats().total.budget_bytes, 0);
    });
}

#[test]
fn receives_dropped_together_keep_to_the_budget() {
    assert_dropped_receives_keep_to_the_budget(async |end, count| {
        drop(Vec::from_iter((0..count).map(|tag| end.recv(tag))))
    });
}

#[test]
fn receives_dropped_one_after_another_keep_to_the_budget() {
    assert_dropped_receives_keep_to_the_budget(async |end, count| {
        for tag in 0..count {
            drop(end.recv(tag));
            sleep(Duration::from_millis(5)).await;
        }
    });
}

/// Rank 0 starts a shuffle of `group` that fills its share at rank 1, before any other rank has started it.
async fn fill_share_by_shuffle(me: &Rank, world: &Group, group: &Group) -> Option<impl Sized + use<>> {
    let shuffle = (me.rank == 0).then(|| group.shuffle());
    if let Some((sender, _)) = &shuffle {
        (0..20).for_each(|index| drop(sender.send(1, pattern(index, 50 * KIB))));
        world.send(1, MARK, "").await.unwrap();
    } else if me.rank == 1 {
        world.recv(0, MARK).await.unwrap();
    }
    me.meet().await;
    shuffle
}

async fn assert_share_is_free(me: &Rank, world: &Group) {
    if me.rank == 0 {
        me.wait("budget-is-free").await;
        eventually("a send within the share completes", world.send(1, 0, pattern(0, SHARE / 2))).await.unwrap();
        me.post("sent", "");
    } else {
        eventually("the budget is free", until(|| world.worker().stats().total.budget_bytes == 0)).await;
        me.post("budget-is-free", "");
        me.wait("sent").await;
        assert_pattern(&world.recv(0, 0).await.unwrap(), 0, SHARE / 2);
    }
}

#[test]
fn shuffle_that_met_another_collective_frees_its_budget() {
    tight_job(2).run_world(async |me, world| {
        let group = world.duplicate().await.unwrap();
        if fill_share_by_shuffle(&me, world, &group).await.is_none() {
            assert_fails(group.all_gather("").await, ErrorKind::Mismatch, &[]);
        }
        // Either result is right for a group that has failed.
        let _ = eventually("the group is closed", group.close()).await;
        assert_share_is_free(&me, world).await;
    });
}

#[test]
fn shuffle_that_a_death_failed_frees_its_budget() {
    tight_job(3).rank(2, Process::is_killed).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let shuffle = fill_share_by_shuffle(&me, &world, &world).await;
        if me.rank == 2 {
            me.die();
        }
        assert_fails(world.recv(2, 0).await, ErrorKind::PeerLost, &[]);
        if shuffle.is_none() {
            let (_sender, receiver) = world.shuffle();
            assert_fails(receiver.try_collect::<Vec<_>>().await, ErrorKind::PeerLost, &["rank 2"]);
        }
        drop(shuffle);
        assert_share_is_free(&me, &world).await;
        me.meet_without(2).await;
    });
}

#[test]
fn idle_pool_shrinks_when_views_are_dropped_long_after_the_traffic() {
    const COUNT: usize = 12;
    const LENGTH: usize = 8 * MIB;
    Job::new(2).variant(Variant::SHM).run_world(async |me, world| {
        if me.rank == 0 {
            for _ in 0..COUNT {
                world.send(1, 0, world.worker().alloc(LENGTH).unwrap()).await.unwrap();
            }
            assert!(world.worker().stats().pool_bytes >= COUNT * LENGTH);
            me.post("measured", "");
            me.wait("dropped").await;
            // Seldom, since looking must not be what keeps the worker awake.
            let shrunk = async {
                while world.worker().stats().pool_bytes > 32 * MIB {
                    sleep(Duration::from_millis(300)).await;
                }
            };
            eventually("the pool has shrunk", shrunk).await;
        } else {
            let views = try_join_all((0..COUNT).map(|_| world.recv(0, 0))).await.unwrap();
            me.wait("measured").await;
            sleep(Duration::from_secs(2)).await;
            drop(views);
            me.post("dropped", "");
        }
        me.meet().await;
    });
}
