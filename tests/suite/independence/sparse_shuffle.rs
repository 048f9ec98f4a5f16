//! A shuffle in which each rank sends to few connects few, and still ends rightly for all.

use futures::TryStreamExt;
use tagwire::{ErrorKind, Result, ShuffleReceiver, ShuffleSender};

use crate::harness::*;

const SIZE: usize = 32;
/// Each rank sends to those this far ahead, to none of which joining has connected it.
const STEPS: [usize; 3] = [3, 7, 13];
/// Joining takes 9, the messages 6, and a rank has one to itself. The rest is room for ending the shuffle.
const MOST_CONNECTIONS: usize = 22;

async fn send_to_three(me: &Rank, sender: &ShuffleSender) -> Result<()> {
    for step in STEPS {
        sender.send((me.rank + step) % SIZE, pattern(me.rank, step * KIB)).await?;
    }
    Ok(())
}

async fn assert_gets_its_three(me: &Rank, receiver: ShuffleReceiver) {
    let mut messages: Vec<_> = eventually("the shuffle ends", receiver.try_collect()).await.unwrap();
    messages.sort_by_key(|message| message.len());
    assert_eq!(messages.len(), STEPS.len());
    for (message, step) in messages.iter().zip(STEPS) {
        assert_eq!(message.source(), (me.rank + SIZE - step) % SIZE);
        assert_pattern(message, message.source(), step * KIB);
    }
}

#[test]
fn shuffle_to_three_ranks_each_leaves_most_pairs_unconnected() {
    Job::new(SIZE).run_world(async |me, world| {
        let (sender, receiver) = world.shuffle();
        send_to_three(&me, &sender).await.unwrap();
        sender.finish().await.unwrap();
        assert_gets_its_three(&me, receiver).await;
        me.meet().await;
        let connections = world.worker().stats().connections;
        // On a host with fewer cores than ranks, the collectives of up to 32 ranks all go through rank 0.
        assert!(connections <= MOST_CONNECTIONS || me.rank == 0, "{connections} connections");
        me.meet().await;
    });
}

#[test]
fn shuffle_ends_for_the_others_when_some_ranks_drop_their_receiver() {
    Job::new(SIZE).run_world(async |me, world| {
        let (sender, receiver) = world.shuffle();
        let receiver = (me.rank % 3 == 1).then_some(receiver);
        send_to_three(&me, &sender).await.unwrap();
        sender.finish().await.unwrap();
        if let Some(receiver) = receiver {
            assert_gets_its_three(&me, receiver).await;
        }
        me.meet().await;
    });
}

#[test]
fn shuffle_ends_for_the_others_when_some_ranks_finish_close_and_exit_early() {
    // Odd steps lead from the even ranks, which only produce, to the odd ones, which only consume.
    Job::new(SIZE).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (sender, receiver) = world.shuffle();
        world.barrier().await.unwrap();
        if me.rank.is_multiple_of(2) {
            drop(receiver);
            send_to_three(&me, &sender).await.unwrap();
            sender.finish().await.unwrap();
            me.post(&format!("finished-{}", me.rank), "");
            world.close().await.unwrap();
            std::process::exit(0);
        }
        for producer in (0..SIZE).step_by(2) {
            me.wait(&format!("finished-{producer}")).await;
        }
        // Those that close have time to be gone, though their close may also wait for this rank.
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        sender.finish().await.unwrap();
        assert_gets_its_three(&me, receiver).await;
        world.close().await.unwrap();
    });
}

#[test]
fn sender_dropped_unfinished_fails_the_shuffle_even_for_ranks_that_it_sent_nothing() {
    const QUITTER: usize = 11;
    Job::new(SIZE).run_world(async |me, world| {
        let (sender, receiver) = world.shuffle();
        send_to_three(&me, &sender).await.unwrap();
        me.meet().await;
        if me.rank == QUITTER {
            drop(sender);
        } else if let Err(error) = sender.finish().await {
            assert_eq!(error.rank(), Some(QUITTER), "{error}");
        }
        let end = eventually("the shuffle ends", receiver.try_collect::<Vec<_>>()).await;
        assert_eq!(assert_fails(end, ErrorKind::PeerLost, &[]).rank(), Some(QUITTER));
        me.meet().await;
    });
}
