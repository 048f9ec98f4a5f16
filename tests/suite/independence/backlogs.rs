//! However far behind one group, shuffle, stream or method is, the others go on.

use std::time::Duration;

use futures::{TryStreamExt, future::try_join_all};
use tagwire::{Op, Peer, TagFilter, Worker};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::tight_job;
use crate::harness::*;

over_transports!(backlog_in_one_group_holds_up_no_other);

/// More than a tight budget, the window and the envelopes that travel ahead can hold together.
const BACKLOG: usize = 4000;
const LENGTH: usize = KIB;
/// Of the messages that must get past a backlog.
const URGENT_LENGTHS: [usize; 2] = [8, MIB];

const BUSY_METHOD: u64 = 1;
const IDLE_METHOD: u64 = 2;

fn backlog_in_one_group_holds_up_no_other(variant: Variant) {
    tight_job(2).variant(variant).run_world(async |me, world| {
        let busy = world.duplicate().await.unwrap();
        let other = 1 - me.rank;
        let backlog: Vec<_> = (0..BACKLOG).map(|index| busy.send(other, 0, pattern(index, LENGTH))).collect();
        for length in URGENT_LENGTHS {
            let exchange = async { tokio::try_join!(world.send(other, 0, pattern(0, length)), world.recv(other, 0)) };
            assert_pattern(&eventually("the other group's message comes", exchange).await.unwrap().1, 0, length);
        }
        for group in [world, &busy] {
            let sum = eventually("a collective ends", group.all_reduce(vec![1u32; 100_000], Op::Sum)).await.unwrap();
            assert_eq!(sum, [2; 100_000]);
        }
        for index in 0..BACKLOG {
            assert_pattern(&busy.recv(other, 0).await.unwrap(), index, LENGTH);
        }
        try_join_all(backlog).await.unwrap();
        busy.close().await.unwrap();
    });
}

#[test]
fn join_reads_its_second_shuffle_before_its_first() {
    tight_job(3).run_world(async |me, world| {
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..2).map(|_| world.shuffle()).unzip();
        let (next, previous) = ((me.rank + 1) % me.size, (me.rank + me.size - 1) % me.size);
        for sender in senders {
            (0..BACKLOG).for_each(|index| drop(sender.send(next, pattern(index, LENGTH))));
            drop(sender.finish());
        }
        let plain = async { tokio::try_join!(world.send(next, 0, "plain"), world.recv(previous, 0)) };
        eventually("a plain message comes", plain).await.unwrap();
        for receiver in receivers.into_iter().rev() {
            let messages: Vec<_> = eventually("a shuffle ends", receiver.try_collect()).await.unwrap();
            assert_eq!(messages.len(), BACKLOG);
            messages.iter().enumerate().for_each(|(index, message)| assert_pattern(message, index, LENGTH));
        }
    });
}

#[test]
fn collectives_of_thousands_of_groups_run_in_any_order() {
    tight_job(2).run_world(async |me, world| {
        let groups = try_join_all((0..3000).map(|_| world.duplicate())).await.unwrap();
        let sum = |index: usize| groups[index].all_reduce(vec![index as u64; 128], Op::Sum);
        let sums = async {
            if me.rank == 0 {
                return try_join_all((0..groups.len()).map(sum)).await.unwrap();
            }
            let mut sums = vec![Vec::new(); groups.len()];
            for index in (0..groups.len()).rev() {
                sums[index] = sum(index).await.unwrap();
            }
            sums
        };
        for (index, sum) in eventually("all collectives end", sums).await.iter().enumerate() {
            assert_eq!(*sum, [2 * index as u64; 128]);
        }
        try_join_all(groups.iter().map(|group| group.close())).await.unwrap();
    });
}

#[test]
fn producer_thousands_of_shuffles_ahead_is_held_back_and_not_failed() {
    const SHUFFLES: u32 = 5000;
    Job::new(2).run_world(async |me, world| {
        if me.rank == 1 {
            me.wait("far-ahead").await;
        }
        for round in 0..SHUFFLES {
            let (sender, receiver) = world.shuffle();
            if me.rank == 1 {
                sender.finish().await.unwrap();
                let messages: Vec<_> = receiver.map_ok(|message| message.into_payload()).try_collect().await.unwrap();
                assert_eq!(messages, [&round.to_ne_bytes()[..]]);
                continue;
            }
            drop(receiver);
            let mut produce = try_join_all([sender.send(1, [round]), sender.finish()]);
            match tokio::time::timeout(Duration::from_millis(300), &mut produce).await {
                Ok(produced) => drop(produced.unwrap()),
                Err(_) => {
                    me.post("far-ahead", "");
                    produce.await.unwrap();
                }
            }
        }
        me.post("far-ahead", "");
        me.meet().await;
    });
}

/// Rank 1 asks and rank 0 answers, by a call to the idle method and over a byte stream.
async fn assert_calls_and_streams_work(me: &Rank, peer: &Peer) {
    let mut requests = peer.requests(IDLE_METHOD);
    for length in URGENT_LENGTHS {
        if me.rank == 0 {
            let request = eventually("the idle method is called", requests.try_next()).await.unwrap().unwrap();
            let echo = request.payload().clone();
            request.reply(echo).await.unwrap();
        } else {
            let reply = eventually("the call is answered", peer.call(IDLE_METHOD, pattern(0, length))).await;
            assert_pattern(&reply.unwrap(), 0, length);
        }
    }
    // From rank 0, whose streams wait behind no others to be accepted.
    let mut bytes = Vec::new();
    if me.rank == 0 {
        let mut stream = peer.open_stream().unwrap();
        eventually("the stream is read", stream.read_to_end(&mut bytes)).await.unwrap();
        assert_pattern(&bytes, 0, MIB);
    } else {
        let mut stream = eventually("a stream is accepted", peer.accept_stream()).await.unwrap();
        stream.write_all(&pattern(0, MIB)).await.unwrap();
        stream.shutdown().await.unwrap();
    }
}

async fn assert_plain_messages_work(me: &Rank, peer: &Peer) {
    for length in URGENT_LENGTHS {
        match me.rank {
            0 => assert_pattern(&eventually("a plain message comes", peer.recv(0)).await.unwrap(), 0, length),
            _ => peer.send(0, pattern(0, length)).await.unwrap(),
        }
    }
}

#[test]
fn backlog_of_plain_messages_holds_up_no_call_or_stream() {
    tight_job(2).run_peers(async |me, peer| {
        // In both directions, so that it is also in the way of replies.
        let backlog: Vec<_> = (0..BACKLOG).map(|index| peer.send(0, pattern(index, LENGTH))).collect();
        assert_calls_and_streams_work(me, peer).await;
        for index in 0..BACKLOG {
            assert_pattern(&peer.recv(0).await.unwrap(), index, LENGTH);
        }
        try_join_all(backlog).await.unwrap();
        me.meet().await;
    });
}

#[test]
fn backlog_of_one_method_holds_up_nothing_else_and_keeps_its_order() {
    // Two busy methods take turns irregularly, so that serving each in its own order is not enough.
    let method = |index: usize| if index % 7 < 5 { BUSY_METHOD } else { 100 };
    tight_job(2).run_peers(async |me, peer| {
        let count = if me.rank == 1 { BACKLOG } else { 0 };
        let calls: Vec<_> = (0..count).map(|index| peer.call(method(index), pattern(index, LENGTH))).collect();
        assert_calls_and_streams_work(me, peer).await;
        assert_plain_messages_work(me, peer).await;
        if me.rank == 0 {
            let mut requests = peer.requests(TagFilter::ANY);
            for index in 0..BACKLOG {
                let request = eventually("the next request comes", requests.try_next()).await.unwrap().unwrap();
                assert_eq!(request.method(), method(index), "request {index}");
                assert_pattern(&request, index, LENGTH);
                drop(request.reply([index as u64]));
            }
        }
        for (index, call) in (0u64..).zip(calls) {
            assert_eq!(call.await.unwrap()[..], index.to_ne_bytes());
        }
        me.meet().await;
    });
}

/// Rank 1 opens `streams` and makes `writes` of `length` bytes to each. Rank 0 reads them last, and the newest first.
fn assert_unread_streams_hold_up_nothing(streams: usize, writes: usize, length: usize) {
    tight_job(2).run_peers(async |me, peer| {
        let mut writers = Vec::new();
        if me.rank == 1 {
            for index in 0..streams {
                let mut stream = peer.open_stream().unwrap();
                writers.push(tokio::spawn(async move {
                    for piece in pattern(index, writes * length).chunks(length) {
                        stream.write_all(piece).await.unwrap();
                    }
                    stream.shutdown().await.unwrap();
                }));
            }
            // Lets the writers run until they have to wait.
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        me.meet().await;
        assert_calls_and_streams_work(me, peer).await;
        assert_plain_messages_work(me, peer).await;
        if me.rank == 0 {
            let mut accepted = Vec::new();
            for _ in 0..streams {
                accepted.push(eventually("the next stream is accepted", peer.accept_stream()).await.unwrap());
            }
            for (index, mut stream) in accepted.into_iter().enumerate().rev() {
                let mut bytes = Vec::new();
                eventually("a stream is read", stream.read_to_end(&mut bytes)).await.unwrap();
                assert_pattern(&bytes, index, writes * length);
            }
        }
        try_join_all(writers).await.unwrap();
        me.meet().await;
    });
}

#[test]
fn unread_streams_of_tiny_writes_hold_up_nothing() {
    assert_unread_streams_hold_up_nothing(8, BACKLOG, 30);
}

#[test]
fn thousands_of_unread_streams_hold_up_nothing() {
    assert_unread_streams_hold_up_nothing(3000, 2, 500);
}

fn calls_that_wait_behind_a_full_link_all_get_their_replies(variant: Variant) {
    const CALLS: usize = 400;
    Job::new(2).variant(variant).run(async |me| {
        let peer = me.connect_pair(&Worker::new().unwrap()).await;
        if me.rank == 0 {
            let mut requests = peer.requests(TagFilter::ANY);
            me.meet().await;
            while let Some(request) = requests.try_next().await.unwrap() {
                request.reply("done").await.unwrap();
            }
        } else {
            me.meet().await;
            me.stop(0);
            let calls: Vec<_> = (0..CALLS).map(|at| tokio::spawn(peer.call(1, pattern(at, at % 60 * KIB)))).collect();
            tokio::time::sleep(Duration::from_millis(30)).await;
            me.resume(0);
            for call in calls {
                assert_eq!(call.await.unwrap().unwrap(), "done");
            }
        }
        peer.close().await.unwrap();
    });
}

over_transports!(calls_that_wait_behind_a_full_link_all_get_their_replies);
