//! Calls and their replies.

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use tagwire::{ErrorKind, TagFilter, Worker};

use super::{until, until_nothing_is_left};
use crate::harness::{Job, KIB, MIB, Variant, assert_fails, assert_pattern, over_transports, over_variants, pattern};

over_variants!(calls_answered_in_any_order_get_their_own_replies, dropped_calls_leave_nothing_at_either_end);
over_transports!(a_death_fails_the_calls_and_the_stream_of_requests);

const SIZES: [usize; 5] = [0, 8, 5 * KIB, 100 * KIB, MIB];

fn calls_answered_in_any_order_get_their_own_replies(variant: Variant) {
    Job::new(2).variant(variant).run_peers(async |me, peer| {
        // Both ends call and serve, with the same methods and numbers, and a plain receive looks on.
        let (size, plain) = (|method: usize| SIZES[method % 5], peer.recv(TagFilter::ANY));
        let calls = try_join_all((0..20).map(|method| peer.call(method as u64, pattern(method, size(method)))));
        let requests: Vec<_> = peer.requests(TagFilter::ANY).take(20).try_collect().await.unwrap();
        for (method, request) in requests.into_iter().enumerate().rev() {
            assert_eq!((request.method(), request.source()), (method as u64, peer.id()));
            assert_pattern(&request, method, size(method));
            request.reply(pattern(method + 100 * me.rank, size(method + 1))).await.unwrap();
        }
        for (method, reply) in calls.await.unwrap().iter().enumerate() {
            assert_pattern(reply, method + 100 * (1 - me.rank), size(method + 1));
        }
        peer.send(0, "plain").await.unwrap();
        assert_eq!(&*plain.await.unwrap(), b"plain");
        peer.close().await.unwrap();
    });
}

fn dropped_calls_leave_nothing_at_either_end(variant: Variant) {
    Job::new(2).variant(variant).run_peers(async |me, peer| {
        if me.rank == 0 {
            let before_the_reply = SIZES.map(|size| peer.call(size as u64, "ask"));
            let after_the_reply = SIZES.map(|size| peer.call(size as u64, "ask"));
            me.wait("taken").await;
            drop(before_the_reply);
            me.post("dropped", "");
            peer.recv(0).await.unwrap();
            drop(after_the_reply);
            assert_pattern(&peer.call(3, "last").await.unwrap(), 0, 3);
        } else {
            let mut requests = peer.requests(TagFilter::ANY);
            let held: Vec<_> = requests.by_ref().take(2 * SIZES.len()).try_collect().await.unwrap();
            me.post("taken", "");
            me.wait("dropped").await;
            let answer = |request: tagwire::Request| {
                let len = request.method() as usize;
                request.reply(pattern(0, len))
            };
            try_join_all(held.into_iter().map(answer)).await.unwrap();
            peer.send(0, "answered").await.unwrap();
            answer(requests.next().await.unwrap().unwrap()).await.unwrap();
        }
        until_nothing_is_left(peer.worker()).await;
        me.meet().await;
    });
}

#[test]
fn a_dropped_request_or_an_oversized_reply_fails_only_its_caller() {
    Job::new(2).env("TAGWIRE_MAX_MESSAGE_SIZE", "1k").run_peers(async |me, peer| {
        if me.rank == 0 {
            assert_fails(peer.call(0, vec![0u8; 2 * KIB]).await, ErrorKind::TooLarge, &[]);
            assert_fails(peer.call(1, "").await, ErrorKind::Unavailable, &["method 1", "dropped"]);
            assert_fails(peer.call(2, "").await, ErrorKind::TooLarge, &["method 2", "TAGWIRE_MAX_MESSAGE_SIZE"]);
            assert_eq!(peer.call(3, "").await.unwrap(), "fine");
            until_nothing_is_left(peer.worker()).await;
        } else {
            let next = async |method| peer.requests(method).next().await.unwrap().unwrap();
            drop(next(1).await);
            assert_fails(next(2).await.reply(vec![0u8; 2 * KIB]).await, ErrorKind::TooLarge, &[]);
            next(3).await.reply("fine").await.unwrap();
            assert!(peer.requests(TagFilter::ANY).next().await.is_none());
        }
        peer.close().await.unwrap();
    });
}

#[test]
fn closing_fails_the_calls_that_were_not_answered() {
    Job::new(2).run_peers(async |me, peer| {
        if me.rank == 0 {
            for call in [peer.call(0, "held"), peer.call(1, "never taken"), peer.call(1, pattern(0, MIB))] {
                assert_fails(call.await, ErrorKind::Closed, &[]);
            }
        } else {
            let held = peer.requests(0).next().await.unwrap().unwrap();
            until(|| peer.stats().received.messages == 3).await;
            peer.close().await.unwrap();
            assert_fails(held.reply("too late").await, ErrorKind::Closed, &[]);
        }
    });
}

fn a_death_fails_the_calls_and_the_stream_of_requests(variant: Variant) {
    Job::new(2).variant(variant).rank(1, |rank| rank.is_killed()).run_peers(async |me, peer| {
        let mut requests = peer.requests(TagFilter::ANY);
        if me.rank == 1 {
            let _held = requests.next().await;
            me.die();
        }
        assert_fails(peer.call(0, "fatal").await, ErrorKind::PeerLost, &[]);
        assert_fails(requests.next().await.unwrap(), ErrorKind::PeerLost, &[]);
        assert!(requests.next().await.is_none());
    });
}

#[test]
fn one_stream_takes_the_calls_of_all_peers_for_tasks_on_many_threads() {
    Job::new(1).run_blocking(|_| {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let (server, clients) = (Worker::new().unwrap(), Worker::new().unwrap());
            let listener = server.listen("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr();
            tokio::spawn(listener.incoming().try_for_each_concurrent(None, |peer| async move {
                peer.closed().await;
                Ok(())
            }));
            tokio::spawn(server.requests(TagFilter::ANY).try_for_each(|request| async {
                let echo = request.payload().clone();
                tokio::spawn(async { request.reply(echo).await.unwrap() });
                Ok(())
            }));
            let client = |seed| {
                let connecting = clients.connect(address);
                tokio::spawn(async move {
                    let peer = connecting.await.unwrap();
                    for len in 0..100 {
                        assert_pattern(&peer.call(0, pattern(seed, len)).await.unwrap(), seed, len);
                    }
                    peer.close().await.unwrap();
                })
            };
            try_join_all((0..10).map(client)).await.unwrap();
            until(|| server.stats().connections == 0).await;
            assert_eq!(server.stats().total.sent.messages, 1000);
        });
    });
}
