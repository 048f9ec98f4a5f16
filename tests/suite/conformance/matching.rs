//! Which receive gets which message: tags, masks, order and probes.

use futures::future::try_join_all;
use tagwire::TagFilter;

use crate::harness::*;

over_variants!(
    messages_match_in_call_order_whatever_their_size_and_the_order_of_awaiting,
    oldest_fitting_receive_gets_the_message,
    receive_takes_the_oldest_fitting_message,
    every_bit_of_a_tag_counts,
    probe_describes_a_message_and_leaves_it,
    synchronous_send_waits_for_its_receive,
    send_starts_without_being_polled,
);

/// Sent last, so that its arrival shows that all before it have been announced.
const LAST: u64 = 999;

fn messages_match_in_call_order_whatever_their_size_and_the_order_of_awaiting(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |_, end| {
        let sizes = [MIB, 0, 300 * KIB, 1, 100 * KIB, 100 * KIB, 0, 2 * MIB, 8];
        let sends: Vec<_> = sizes.iter().enumerate().map(|(index, &size)| end.send(5, pattern(index, size))).collect();
        let receives: Vec<_> = sizes.iter().map(|_| end.recv(5)).collect();
        for send in sends.into_iter().rev() {
            send.await.unwrap();
        }
        for (index, receive) in receives.into_iter().enumerate().rev() {
            let message = receive.await.unwrap();
            assert_eq!((message.tag(), message.source()), (5, end.other()));
            assert_pattern(&message, index, sizes[index]);
        }
    });
}

fn oldest_fitting_receive_gets_the_message(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        let odd = TagFilter::masked(1, 1);
        let receives = [2.into(), odd, TagFilter::ANY, 3.into(), odd, 2.into()].map(|tag: TagFilter| end.recv(tag));
        me.meet().await;
        for (number, tag) in [3, 3, 3, 2, 2, 3].into_iter().enumerate() {
            end.send(tag, vec![number as u8]).await.unwrap();
        }
        let numbers: Vec<u8> = try_join_all(receives).await.unwrap().iter().map(|message| message[0]).collect();
        assert_eq!(numbers, [3, 0, 1, 2, 5, 4]);
    });
}

fn receive_takes_the_oldest_fitting_message(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |_, end| {
        for (number, tag) in [0x10, 0x21, 0x11, 0x20, 0x10, LAST].into_iter().enumerate() {
            end.send(tag, vec![number as u8]).await.unwrap();
        }
        end.recv(LAST).await.unwrap();
        // Bits of the tag outside the mask do not count.
        let twenties = TagFilter::masked(0x2f, 0xf0);
        for (filter, number) in [(0x11.into(), 2), (twenties, 1), (TagFilter::ANY, 0), (0x10.into(), 4), (twenties, 3)]
        {
            assert_eq!(end.recv(filter).await.unwrap()[..], [number]);
        }
        assert!(end.try_probe(TagFilter::ANY).is_none());
    });
}

fn every_bit_of_a_tag_counts(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |_, end| {
        let tags: Vec<u64> = (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]).collect();
        try_join_all(tags.iter().map(|&tag| end.send(tag, vec![tag]))).await.unwrap();
        for &tag in tags.iter().rev() {
            let message = end.recv_into(tag, Vec::<u64>::new()).await.unwrap();
            assert_eq!((message.tag(), message[0]), (tag, tag));
        }
    });
}

fn probe_describes_a_message_and_leaves_it(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        assert!(end.try_probe(TagFilter::ANY).is_none());
        let mut waiting = Box::pin(end.probe(2));
        assert!(futures::poll!(&mut waiting).is_pending());
        me.meet().await;
        let sizes = [0, 10, MIB];
        let sends: Vec<_> = (0..3).map(|tag| end.send(tag as u64, pattern(tag, sizes[tag]))).collect();
        assert_eq!(waiting.await.unwrap().len(), MIB);
        for (tag, size) in sizes.into_iter().enumerate() {
            for envelope in [end.probe(TagFilter::ANY).await.unwrap(), end.try_probe(tag as u64).unwrap()] {
                assert_eq!((envelope.tag(), envelope.source(), envelope.len()), (tag as u64, end.other(), size));
            }
            assert_pattern(&end.recv(TagFilter::ANY).await.unwrap(), tag, size);
            assert!(end.try_probe(tag as u64).is_none());
        }
        try_join_all(sends).await.unwrap();
    });
}

fn synchronous_send_waits_for_its_receive(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        let sizes = [0, 8, MIB];
        let mut sends = try_join_all(sizes.map(|size| end.send_sync(1, pattern(size, size))));
        let mut first = end.send_sync(2, "");
        end.probe(2).await.unwrap();
        assert_stays_pending(&mut first).await;
        me.meet().await;
        end.recv(2).await.unwrap();
        first.await.unwrap();
        assert!(futures::poll!(&mut sends).is_pending());
        me.meet().await;
        for size in sizes {
            assert_pattern(&end.recv(1).await.unwrap(), size, size);
        }
        sends.await.unwrap();
    });
}

fn send_starts_without_being_polled(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        for size in [8, 3 * MIB] {
            if me.rank == 0 {
                let send = end.send(0, pattern(0, size));
                me.wait(&format!("received-{size}")).await;
                send.await.unwrap();
            } else {
                assert_pattern(&end.recv(0).await.unwrap(), 0, size);
                me.post(&format!("received-{size}"), "");
            }
        }
    });
}
