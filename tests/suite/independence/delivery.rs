//! What a successful `close` covered can be read, and a `close` that gave up never passes for a clean end.

use std::{collections::HashMap, time::Duration};

use futures::{Stream, StreamExt, TryStreamExt, future::try_join_all, stream, stream::FuturesUnordered};
use tagwire::{Error, ErrorKind, Message, Result, Source, TagFilter, Worker};
use tokio::time::sleep;

use super::tight_job;
use crate::harness::*;

over_transports!(close_that_gave_up_leaves_a_gapless_prefix_and_then_an_error);

/// Far more than a tight budget has room for.
const COUNT: usize = 60;
const SHORT_TIMEOUT: &str = "500ms";
/// Longer than every timeout that these tests set.
const PAUSE: Duration = Duration::from_millis(1500);

/// Small messages follow large ones, so that they could be delivered where those were not.
fn length(index: usize) -> usize {
    [100 * KIB, 10, 300 * KIB, 0, 2000][index % 5]
}

fn numbered(index: usize) -> Vec<u8> {
    pattern(index, length(index))
}

/// Reads [`numbered`] messages with no gap. Returns how many came, and the error that followed, if any.
async fn read_to_end(mut messages: impl Stream<Item = Result<Message>> + Unpin) -> (usize, Option<Error>) {
    let mut count = 0;
    loop {
        match eventually("the messages end", messages.try_next()).await {
            Ok(Some(message)) => assert_pattern(&message, count, length(count)),
            end => return (count, end.err()),
        }
        count += 1;
    }
}

#[track_caller]
fn assert_cut_short((count, error): (usize, Option<Error>)) -> Error {
    let error = error.unwrap_or_else(|| panic!("a clean end after {count} of {COUNT} messages"));
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
    assert!(count < COUNT, "all arrived, so the close had no reason to give up");
    error
}

#[track_caller]
fn assert_complete((count, error): (usize, Option<Error>)) {
    assert!(count == COUNT && error.is_none(), "{count} of {COUNT} messages, and then {error:?}");
}

/// The manual's "One task for all peers", which keeps each peer only by the future of its `closed`.
fn assert_one_task_gets_everything(by_stream: bool) {
    const CLIENTS: usize = 48;
    const EACH: u64 = 4;
    let size = |client: usize| if client.is_multiple_of(4) { 2 * MIB } else { 20 };
    Job::new(2).run(async |me| {
        let worker = Worker::new().unwrap();
        if me.rank == 1 {
            let address = me.wait("address").await;
            let visit = async |client: usize| {
                let server = worker.connect(&address).await?;
                for _ in 0..EACH {
                    server.send(client as u64, pattern(client, size(client))).await?;
                }
                server.close().await
            };
            try_join_all((0..CLIENTS).map(visit)).await.unwrap();
            return me.meet().await;
        }
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        me.post("address", listener.local_addr());
        let (mut incoming, mut messages) = (listener.incoming(), worker.messages(TagFilter::ANY));
        let (mut open, mut ended, mut counts) = (FuturesUnordered::new(), 0, HashMap::new());
        let serve = async {
            while ended < CLIENTS || counts.values().sum::<u64>() < CLIENTS as u64 * EACH {
                let next = async {
                    if by_stream { messages.next().await.unwrap() } else { worker.recv(TagFilter::ANY).await }
                };
                tokio::select! {
                    biased;
                    message = next => {
                        let message = message.unwrap();
                        assert_pattern(&message, message.tag() as usize, size(message.tag() as usize));
                        *counts.entry(message.tag()).or_default() += 1;
                    }
                    Some(peer) = incoming.next() => open.push(peer.unwrap().closed()),
                    Some(why) = open.next() => {
                        assert_eq!(why.kind(), ErrorKind::Closed, "{why}");
                        ended += 1;
                    }
                }
            }
        };
        eventually("every message has come and every peer has ended", serve).await;
        assert!(counts.values().all(|&count| count == EACH), "{counts:?}");
        me.meet().await;
    });
}

#[test]
fn stream_of_all_peers_misses_nothing_of_those_dropped_at_their_end() {
    assert_one_task_gets_everything(true);
}

#[test]
fn receives_from_all_peers_miss_nothing_of_those_dropped_at_their_end() {
    assert_one_task_gets_everything(false);
}

#[test]
fn program_that_only_awaits_closed_ends_and_frees_the_budget() {
    Job::new(2).run(async |me| {
        let worker = Worker::new().unwrap();
        let peer = me.connect_pair(&worker).await;
        if me.rank == 1 {
            try_join_all((0..COUNT).map(|index| peer.send(0, numbered(index)))).await.unwrap();
            return peer.close().await.unwrap();
        }
        let closed = peer.closed();
        drop(peer);
        assert_eq!(eventually("the peer has closed", closed).await.kind(), ErrorKind::Closed);
        eventually("the budget is free", until(|| worker.stats().total.budget_bytes == 0)).await;
    });
}

fn close_that_gave_up_leaves_a_gapless_prefix_and_then_an_error(variant: Variant) {
    tight_job(2).variant(variant).env("TAGWIRE_CLOSE_TIMEOUT", SHORT_TIMEOUT).run_ends(async |me, end| {
        if me.rank == 0 {
            end.send(0, numbered(0)).await.unwrap();
            me.wait("first-arrived").await;
            (1..COUNT).for_each(|index| drop(end.send(0, numbered(index))));
            assert_fails(end.close().await, ErrorKind::TimedOut, &[]);
            me.post("gave-up", "");
        } else {
            end.probe(0).await.unwrap();
            me.post("first-arrived", "");
            me.wait("gave-up").await;
            let messages = match &end {
                End::Peer(peer, _) => peer.messages(0),
                End::Group(group) => group.messages(0, 0),
            };
            let (count, error) = read_to_end(messages).await;
            assert!(count > 0, "a message that had arrived is gone");
            assert_cut_short((count, error));
            end.assert_blames_other(end.recv(0).await, ErrorKind::PeerLost);
        }
        me.meet().await;
    });
}

#[test]
fn close_that_gave_up_is_a_loss_only_to_members_that_lack_something() {
    tight_job(3).env("TAGWIRE_CLOSE_TIMEOUT", SHORT_TIMEOUT).run_world(async |me, world| {
        let group = world.duplicate().await.unwrap();
        match me.rank {
            0 => {
                group.send_sync(2, 0, "all there is").await.unwrap();
                (0..COUNT).for_each(|index| drop(group.send(1, 0, numbered(index))));
                assert_fails(group.close().await, ErrorKind::TimedOut, &[]);
                me.post("gave-up", "");
            }
            1 => {
                me.wait("gave-up").await;
                assert_eq!(assert_cut_short(read_to_end(group.messages(Source::Any, 0)).await).rank(), Some(0));
            }
            _ => {
                group.recv(0, 0).await.unwrap();
                me.wait("gave-up").await;
                assert_fails(group.recv(0, 0).await, ErrorKind::Closed, &["rank 0"]);
            }
        }
        me.meet().await;
        // The rank lives, and so do its other groups.
        eventually("the world's barrier ends", world.barrier()).await.unwrap();
    });
}

#[test]
fn close_that_gave_up_on_a_shuffle_fails_at_both_ends() {
    tight_job(2).env("TAGWIRE_CLOSE_TIMEOUT", SHORT_TIMEOUT).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (sender, receiver) = world.shuffle();
        world.barrier().await.unwrap();
        if me.rank == 0 {
            (0..COUNT).for_each(|index| drop(sender.send(1, numbered(index))));
            drop((sender.finish(), receiver));
            assert_fails(world.close().await, ErrorKind::TimedOut, &[]);
            me.post("gave-up", "");
        } else {
            sender.finish().await.unwrap();
            me.wait("gave-up").await;
            assert_eq!(assert_cut_short(read_to_end(receiver).await).rank(), Some(0));
        }
        me.meet().await;
    });
}

#[test]
fn rank_whose_close_gave_up_does_not_read_a_shuffle_to_a_clean_end() {
    tight_job(2).env("TAGWIRE_CLOSE_TIMEOUT", SHORT_TIMEOUT).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (sender, receiver) = world.shuffle();
        world.barrier().await.unwrap();
        if me.rank == 0 {
            (0..COUNT).for_each(|index| drop(sender.send(1, numbered(index))));
            drop(sender.finish());
            assert_fails(world.close().await, ErrorKind::TimedOut, &[]);
            me.wait("left").await;
            let failure = receiver.try_for_each(async |_| Ok(())).await;
            assert_eq!(assert_fails(failure, ErrorKind::TimedOut, &["gave up"]).rank(), Some(1));
        } else {
            assert_fails(world.recv(0, 0).await, ErrorKind::PeerLost, &["gave up"]);
            assert_fails(sender.send(0, "too late").await, ErrorKind::PeerLost, &[]);
            drop((sender, receiver));
            world.close().await.unwrap();
            me.post("left", "");
        }
        me.meet().await;
    });
}

#[test]
fn close_of_a_group_delivers_its_shuffles() {
    tight_job(2).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (sender, receiver) = world.shuffle();
        world.barrier().await.unwrap();
        if me.rank == 0 {
            (0..COUNT).for_each(|index| drop(sender.send(1, numbered(index))));
            drop((sender.finish(), receiver));
            let mut close = world.close();
            assert_stays_pending(&mut close).await;
            me.post("closing", "");
            close.await.unwrap();
            std::process::exit(0);
        }
        sender.finish().await.unwrap();
        me.wait("closing").await;
        assert_complete(read_to_end(receiver).await);
        world.close().await.unwrap();
    });
}

#[test]
fn shuffle_has_no_deadline_of_its_own() {
    let job = tight_job(2).env("TAGWIRE_CLOSE_TIMEOUT", SHORT_TIMEOUT).env("TAGWIRE_PEER_TIMEOUT", "1s");
    job.run_world(async |me, world| {
        let (sender, receiver) = world.shuffle();
        if me.rank == 0 {
            (0..COUNT).for_each(|index| drop(sender.send(1, numbered(index))));
            drop(sender.finish());
            assert_eq!(read_to_end(receiver).await.0, 0);
        } else {
            sender.finish().await.unwrap();
            sleep(PAUSE).await;
            assert_complete(read_to_end(receiver).await);
        }
        me.meet().await;
    });
}

#[test]
fn close_outlasts_its_timeout_while_a_slow_reader_goes_on() {
    tight_job(2).env("TAGWIRE_CLOSE_TIMEOUT", "1s").run_ends(async |me, end| {
        me.meet().await;
        if me.rank == 0 {
            (0..COUNT).for_each(|index| drop(end.send(0, numbered(index))));
            return end.close().await.unwrap();
        }
        let slowly = stream::iter(0..COUNT).then(async |_| {
            sleep(Duration::from_millis(30)).await;
            end.recv(0).await
        });
        assert_complete(read_to_end(Box::pin(slowly)).await);
        end.assert_blames_other(end.recv(0).await, ErrorKind::Closed);
    });
}

#[test]
fn close_without_a_timeout_waits_for_a_reader_that_pauses() {
    tight_job(2).env("TAGWIRE_CLOSE_TIMEOUT", "never").env("TAGWIRE_PEER_TIMEOUT", "1s").run_peers(async |me, peer| {
        if me.rank == 0 {
            (0..COUNT).for_each(|index| drop(peer.send(0, numbered(index))));
            return peer.close().await.unwrap();
        }
        sleep(PAUSE).await;
        assert_complete(read_to_end(peer.messages(0)).await);
    });
}

#[test]
fn close_without_a_timeout_ends_when_the_reader_dies() {
    tight_job(2).env("TAGWIRE_CLOSE_TIMEOUT", "never").rank(1, Process::is_killed).run_ends(async |me, end| {
        if me.rank == 1 {
            me.wait("closing").await;
            me.die();
        }
        (0..COUNT).for_each(|index| drop(end.send(0, numbered(index))));
        let mut close = std::pin::pin!(end.close());
        assert_stays_pending(&mut close).await;
        me.post("closing", "");
        end.assert_blames_other(eventually("the close ends", close).await, ErrorKind::PeerLost);
    });
}
