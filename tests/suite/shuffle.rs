//! The streaming all-to-all.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tagwire::{ErrorKind, Group, Message, Op, Result};

use crate::{
    collectives::part,
    harness::{Job, Variant, over_transports, over_variants},
};

const LENS: [usize; 6] = [0, 1, 1000, 70_000, 5, 300_000];

/// Rank `from` sends rank `to` this many messages; some pairs have none.
fn count(from: usize, to: usize) -> usize {
    (from + 2 * to + 1) % 4 * 3
}

async fn check_shuffle(group: &Group, salt: usize) -> Result<()> {
    let (sender, mut receiver) = group.shuffle();
    let message = |from: usize, to: usize, index: usize| part(from + salt, to + index, LENS[index % LENS.len()]);
    let produce = async {
        for to in 0..group.size() {
            for index in 0..count(group.rank(), to) {
                sender.send(to, message(group.rank(), to, index)).await?;
            }
        }
        sender.finish().await
    };
    let consume = async {
        let mut seen = vec![0; group.size()];
        while let Some(arrived) = receiver.try_next().await? {
            let from = arrived.source();
            assert!(*arrived == message(from, group.rank(), seen[from]));
            seen[from] += 1;
        }
        assert!(seen.iter().enumerate().all(|(from, &seen)| seen == count(from, group.rank())), "{seen:?}");
        assert!(receiver.next().await.is_none());
        Ok(())
    };
    futures::try_join!(produce, consume).map(drop)
}

fn shuffles_deliver_everything_in_each_senders_order_and_end(variant: Variant) {
    for size in [1, 2, 3, 5, 8] {
        Job::new(size).variant(variant).run(async |me| {
            let world = tagwire::init().await.unwrap();
            let sum = async { world.all_reduce(vec![1], Op::Sum).await };
            let (_, _, sum) = futures::try_join!(check_shuffle(&world, 0), check_shuffle(&world, 1), sum).unwrap();
            assert_eq!(sum, [me.size]);
            world.close().await.unwrap();
        });
    }
}
over_variants!(shuffles_deliver_everything_in_each_senders_order_and_end);

#[test]
fn finish_follows_unawaited_sends_and_waits_for_no_other_rank() {
    Job::new(2).run(async |me| {
        let world = tagwire::init().await.unwrap();
        if me.rank == 1 {
            me.wait("finished").await;
        }
        let (sender, receiver) = world.shuffle();
        (0..10).for_each(|index| drop(sender.send(1 - me.rank, part(me.rank, index, 1000))));
        sender.finish().await.unwrap();
        me.post("finished", "");
        let arrived: Vec<_> = receiver.map_ok(Message::into_payload).try_collect().await.unwrap();
        assert!(arrived == (0..10).map(|index| part(1 - me.rank, index, 1000)).collect::<Vec<_>>());
        world.close().await.unwrap();
    });
}

fn a_sender_dropped_unfinished_gives_every_receiver_an_error(variant: Variant) {
    Job::new(3).variant(variant).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (sender, mut receiver) = world.shuffle();
        sender.send(0, "something").await.unwrap();
        if me.rank == 1 {
            drop(sender)
        } else {
            sender.finish().await.unwrap()
        }
        let error = receiver.by_ref().try_collect::<Vec<_>>().await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1)), "{error}");
        assert!(receiver.next().await.is_none());
        check_shuffle(&world, 0).await.unwrap();
        world.close().await.unwrap();
    });
}
over_transports!(a_sender_dropped_unfinished_gives_every_receiver_an_error);

fn a_dropped_receiver_discards(variant: Variant) {
    Job::new(3).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "4MiB").run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (sender, receiver) = world.shuffle();
        if me.rank == 0 {
            drop(receiver);
            sender.send(1, "still sending").await.unwrap();
            sender.finish().await.unwrap();
        } else {
            let large = part(0, 0, 1 << 20);
            for _ in 0..12 {
                sender.send(0, large.clone()).await.unwrap();
                sender.send(0, "small").await.unwrap();
            }
            sender.finish().await.unwrap();
            assert_eq!(receiver.try_collect::<Vec<_>>().await.unwrap().len(), 2 - me.rank);
        }
        world.barrier().await.unwrap();
        world.close().await.unwrap();
    });
}
over_transports!(a_dropped_receiver_discards);

#[test]
fn a_failed_send_keeps_the_shuffle_from_ending_as_if_complete() {
    Job::new(2).env("TAGWIRE_MAX_MESSAGE_SIZE", "1MiB").run(async |me| {
        let world = tagwire::init().await.unwrap();
        for (to, len, kind) in [(2, 1, ErrorKind::InvalidInput), (1, 2 << 20, ErrorKind::TooLarge)] {
            let (sender, receiver) = world.shuffle();
            if me.rank == 0 {
                drop(sender.send(to, vec![0u8; len]));
                assert_eq!(sender.finish().await.unwrap_err().kind(), kind);
            } else {
                sender.finish().await.unwrap();
            }
            assert_eq!(receiver.try_collect::<Vec<_>>().await.unwrap_err().rank(), Some(0));
        }
        world.close().await.unwrap();
    });
}

fn a_slow_reader_holds_its_senders_back_and_serves_them_in_turn(variant: Variant) {
    const MESSAGES: usize = 150;
    Job::new(3).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "4MiB").run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (sender, receiver) = world.shuffle();
        if me.rank == 0 {
            sender.finish().await.unwrap();
            me.wait("started-1").await;
            me.wait("started-2").await;
            tokio::time::sleep(Duration::from_millis(100)).await;
            assert_eq!((me.peek("done-1"), me.peek("done-2")), (None, None));
            let slowly = receiver.and_then(async |message| {
                std::thread::sleep(Duration::from_micros(300));
                Ok(message.source())
            });
            let sources: Vec<usize> = slowly.try_collect().await.unwrap();
            assert_eq!(sources.len(), 2 * MESSAGES);
            let early = sources[..MESSAGES].iter().filter(|&&source| source == 1).count();
            assert!((MESSAGES / 10..MESSAGES * 9 / 10).contains(&early), "{early} of the first {MESSAGES}");
        } else {
            let payload = part(me.rank, 0, 100_000);
            for index in 0..MESSAGES {
                sender.send(0, payload.clone()).await.unwrap();
                if index == 0 {
                    me.post(&format!("started-{}", me.rank), "");
                }
            }
            me.post(&format!("done-{}", me.rank), "");
            sender.finish().await.unwrap();
            assert_eq!(receiver.try_collect::<Vec<_>>().await.unwrap().len(), 0);
        }
        world.close().await.unwrap();
    });
}
over_transports!(a_slow_reader_holds_its_senders_back_and_serves_them_in_turn);

fn a_rank_killed_amid_a_shuffle_is_named_by_all_the_others(variant: Variant) {
    Job::new(5).variant(variant).rank(2, |process| process.is_killed()).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (sender, receiver) = world.shuffle();
        for to in 0..me.size {
            // Its death may already show here.
            drop(sender.send(to, part(me.rank, to, 100_000)).await);
        }
        if me.rank == 2 {
            me.die();
        }
        drop(sender.finish().await);
        let error = receiver.try_collect::<Vec<_>>().await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(2)), "{error}");
        me.meet_without(2).await;
    });
}
over_transports!(a_rank_killed_amid_a_shuffle_is_named_by_all_the_others);

#[test]
fn a_rank_that_finished_and_closed_spoils_nothing_for_slower_readers() {
    Job::new(3).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (sender, receiver) = world.shuffle();
        sender.send(2, part(me.rank, 2, 400_000)).await.unwrap();
        sender.finish().await.unwrap();
        if me.rank == 2 {
            me.wait("closed-0").await;
            me.wait("closed-1").await;
        }
        assert_eq!(receiver.try_collect::<Vec<_>>().await.unwrap().len(), if me.rank == 2 { 3 } else { 0 });
        world.close().await.unwrap();
        me.post(&format!("closed-{}", me.rank), "");
    });
}
