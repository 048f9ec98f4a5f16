//! Streams, sinks, and one receive for all peers.

use std::collections::HashMap;

use futures::{SinkExt, StreamExt, TryStreamExt, stream};
use tagwire::{ErrorKind, Source, TagFilter, Worker};

use crate::harness::{Job, MIB, Variant, assert_fails, assert_pattern, assert_stays_pending, over_variants, pattern};

over_variants!(what_a_sink_takes_comes_out_of_a_stream_that_ends_at_close);

fn what_a_sink_takes_comes_out_of_a_stream_that_ends_at_close(variant: Variant) {
    let len = |index: usize| index * index * 20;
    Job::new(2).variant(variant).run_peers(async |me, peer| {
        if me.rank == 0 {
            peer.send(6, "another tag").await.unwrap();
            stream::iter(0..100).map(|index| Ok(pattern(index, len(index)))).forward(peer.sink(5)).await.unwrap();
            peer.send(6, "still open").await.unwrap();
        } else {
            let messages: Vec<_> = peer.messages(5).try_collect().await.unwrap();
            assert_eq!(messages.len(), 100);
            messages.iter().enumerate().for_each(|(index, message)| assert_pattern(message, index, len(index)));
            assert_eq!(peer.messages(6).count().await, 2);
        }
        peer.close().await.unwrap();
    });
}

#[test]
fn a_sink_waits_for_its_receiver_and_reports_a_refused_item() {
    let job = Job::new(2).env("TAGWIRE_RECEIVE_BUDGET", "1m").env("TAGWIRE_MAX_MESSAGE_SIZE", "1m");
    job.run_peers(async |me, peer| {
        if me.rank == 0 {
            let mut sink = peer.sink(0);
            assert_fails(sink.feed(vec![0u8; 2 * MIB]).await, ErrorKind::TooLarge, &[]);
            for index in 0..32 {
                sink.feed(pattern(index, MIB / 2)).await.unwrap();
            }
            let mut one_more = sink.send(pattern(32, MIB / 2));
            assert_stays_pending(&mut one_more).await;
            me.post("full", "");
            one_more.await.unwrap();
        } else {
            me.wait("full").await;
            assert_eq!(peer.messages(0).count().await, 33);
        }
        peer.close().await.unwrap();
    });
}

#[test]
fn a_dropped_stream_gives_its_message_back() {
    Job::new(1).run(async |_| {
        let world = tagwire::init().await.unwrap();
        let mut messages = world.messages(0, 1);
        assert_stays_pending(&mut messages.next()).await;
        world.sink(0, 1).send("kept").await.unwrap();
        drop(messages);
        assert_eq!(&*world.recv(0, 1).await.unwrap(), b"kept");
        world.close().await.unwrap();
    });
}

#[test]
fn a_groups_stream_reports_a_death_once_and_serves_the_living() {
    Job::new(3).rank(1, |rank| rank.is_killed()).run(async |me| {
        let world = tagwire::init().await.unwrap();
        me.meet().await;
        match me.rank {
            0 => {
                let (mut any, mut dead) = (world.messages(Source::Any, 0), world.messages(1, 0));
                assert_eq!(assert_fails(any.next().await.unwrap(), ErrorKind::PeerLost, &[]).rank(), Some(1));
                assert_fails(dead.next().await.unwrap(), ErrorKind::PeerLost, &[]);
                assert!(dead.next().await.is_none());
                me.post("reported", "");
                assert_eq!(any.next().await.unwrap().unwrap().source(), 2);
                assert!(any.next().await.is_none());
            }
            1 => me.die(),
            _ => {
                me.wait("reported").await;
                world.send(0, 0, "alive").await.unwrap();
            }
        }
        world.close().await.unwrap();
    });
}

#[test]
fn one_task_serves_all_peers_and_outlives_their_departures() {
    Job::new(4).rank(1, |rank| rank.is_killed()).rank(2, |rank| rank.variant(Variant::EPOLL)).run(async |me| {
        let worker = Worker::new().unwrap();
        if me.rank > 0 {
            let peer = worker.connect(me.wait("address").await).await.unwrap();
            for round in 0..20 {
                peer.send(round, pattern(me.rank, 100)).await.unwrap();
                assert_pattern(&peer.recv(round).await.unwrap(), me.rank, 100);
            }
            return if me.rank == 1 { me.die() } else { peer.close().await.unwrap() };
        }
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        me.post("address", listener.local_addr());
        let (mut incoming, mut messages) = (listener.incoming(), worker.messages(TagFilter::ANY));
        let (mut open, mut endings, mut served) = (stream::FuturesUnordered::new(), Vec::new(), HashMap::new());
        while endings.len() < 3 {
            tokio::select! {
                Some(message) = messages.next() => {
                    let message = message.unwrap();
                    *served.entry(message.source()).or_insert(0) += 1;
                    worker.peer(message.source()).unwrap().send(message.tag(), message.into_payload()).await.unwrap();
                }
                Some(peer) = incoming.next() => open.push(peer.unwrap().closed()),
                Some(why) = open.next() => endings.push(why.kind()),
            }
        }
        assert_eq!(served.values().collect::<Vec<_>>(), [&20; 3]);
        assert_eq!(endings.iter().filter(|&&kind| kind == ErrorKind::Closed).count(), 2);
        assert!(endings.contains(&ErrorKind::PeerLost));
        assert!(served.keys().all(|&id| worker.peer(id).is_none()));
        assert_stays_pending(&mut messages.next()).await;
    });
}

#[test]
fn a_peer_that_waits_to_be_accepted_can_be_answered_and_stays_open() {
    Job::new(1).run(async |_| {
        let worker = Worker::new().unwrap();
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        let client = Worker::new().unwrap().connect(listener.local_addr()).await.unwrap();
        client.send(1, "early").await.unwrap();
        let id = worker.recv(1).await.unwrap().source();
        worker.peer(id).unwrap().send(1, "first").await.unwrap();
        let accepted = listener.accept().await.unwrap();
        accepted.send(1, "second").await.unwrap();
        assert_eq!(accepted.id(), id);
        assert_eq!(&*client.recv(1).await.unwrap(), b"first");
        assert_eq!(&*client.recv(1).await.unwrap(), b"second");
    });
}
