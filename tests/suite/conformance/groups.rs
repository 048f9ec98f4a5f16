//! What only a group or a listener has: many sources, and messages to oneself.

use futures::future::try_join_all;
use tagwire::{Source, TagFilter, Worker};

use crate::harness::*;

over_variants!(
    messages_to_oneself_arrive_in_order,
    many_to_many_traffic_keeps_each_senders_order,
    receives_from_one_rank_and_from_any_match_in_call_order,
    service_keeps_its_clients_apart,
);

#[test]
fn process_without_a_launcher_is_a_group_of_one() {
    let alone =
        |p: Process| p.unset("TAGWIRE_RANK").unset("TAGWIRE_SIZE").unset("TAGWIRE_ROOT").unset("TAGWIRE_SECRET");
    Job::new(1).each(alone).run_world(async |_, world| {
        assert_eq!((world.rank(), world.size()), (0, 1));
        world.send(0, 7, "hello").await.unwrap();
        assert_eq!(world.recv(Source::Any, 7).await.unwrap().into_payload(), "hello");
    });
}

fn messages_to_oneself_arrive_in_order(variant: Variant) {
    Job::new(2).variant(variant).run_world(async |me, world| {
        let sizes = [0, 16 * MIB, 1, 200 * KIB, 0];
        let early = world.recv_into(me.rank, 1, Vec::<u8>::new());
        for (seed, size) in sizes.into_iter().enumerate() {
            world.send(me.rank, 0, pattern(seed, size)).await.unwrap();
        }
        world.send(me.rank, 1, pattern(9, MIB)).await.unwrap();
        assert_pattern(&early.await.unwrap(), 9, MIB);
        for (seed, size) in sizes.into_iter().enumerate() {
            let message = world.recv(Source::Any, TagFilter::ANY).await.unwrap();
            assert_eq!(message.source(), me.rank);
            assert_pattern(&message, seed, size);
        }
    });
}

fn many_to_many_traffic_keeps_each_senders_order(variant: Variant) {
    const EACH: usize = 40;
    // A small budget, so that credit runs out and comes back all the time.
    Job::new(5).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "2m").run_world(async |me, world| {
        let seed = |from: usize, to: usize, number: usize| (from * 5 + to) * EACH + number;
        let size = |seed| Random::new(seed).magnitude(20);
        let mut sends = Vec::new();
        for (number, to) in (0..EACH).flat_map(|number| (0..5).map(move |to| (number, to))) {
            let seed = seed(me.rank, to, number);
            sends.push(world.send(to, number as u64, pattern(seed, size(seed))));
        }
        let mut next = [0; 5];
        for _ in 0..5 * EACH {
            let message = world.recv(Source::Any, TagFilter::ANY).await.unwrap();
            let number = &mut next[message.source()];
            assert_eq!(message.tag(), *number as u64);
            let seed = seed(message.source(), me.rank, *number);
            assert_pattern(&message, seed, size(seed));
            *number += 1;
        }
        try_join_all(sends).await.unwrap();
    });
}

fn receives_from_one_rank_and_from_any_match_in_call_order(variant: Variant) {
    Job::new(3).variant(variant).run_world(async |me, world| {
        if me.rank == 0 {
            let [from_2, any, from_1, any_again] =
                [Source::Rank(2), Source::Any, Source::Rank(1), Source::Any].map(|from| world.recv(from, 0));
            me.post("turn-1", "");
            for (receive, text) in [(any, "1a"), (from_1, "1b")] {
                assert_eq!(receive.await.unwrap().into_payload(), text);
            }
            me.post("turn-2", "");
            for (receive, text) in [(from_2, "2a"), (any_again, "2b")] {
                assert_eq!(receive.await.unwrap().into_payload(), text);
            }
        } else {
            me.wait(&format!("turn-{}", me.rank)).await;
            for letter in ["a", "b"] {
                world.send(0, 0, format!("{}{letter}", me.rank)).await.unwrap();
            }
        }
    });
}

fn service_keeps_its_clients_apart(variant: Variant) {
    const CONNECTIONS: usize = 8;
    Job::new(3).variant(variant).run(async |me| {
        let worker = Worker::new().unwrap();
        if me.rank == 0 {
            let listener = worker.listen("127.0.0.1:0").await.unwrap();
            me.post("address", listener.local_addr());
            let (mut ids, mut tasks) = (Vec::new(), Vec::new());
            for _ in 0..2 * CONNECTIONS {
                let peer = listener.accept().await.unwrap();
                assert!(!ids.contains(&peer.id()));
                ids.push(peer.id());
                tasks.push(tokio::spawn(async move {
                    while let Ok(request) = peer.recv(TagFilter::ANY).await {
                        assert_eq!(request.source(), peer.id());
                        peer.send(request.tag(), request.into_payload()).await.unwrap();
                    }
                    peer.close().await.unwrap();
                }));
            }
            try_join_all(tasks).await.unwrap();
        } else {
            let address = me.wait("address").await;
            let client = async |seed| {
                let peer = worker.connect(&address).await?;
                for size in [5, 200 * KIB, 0] {
                    peer.send(0, pattern(seed, size)).await?;
                    assert_pattern(&peer.recv(0).await?, seed, size);
                }
                peer.close().await
            };
            try_join_all((0..CONNECTIONS).map(|number| client(me.rank * CONNECTIONS + number))).await.unwrap();
        }
    });
}
