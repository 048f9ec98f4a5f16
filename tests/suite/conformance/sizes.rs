//! Messages of any size and number arrive whole and in order.

use bytes::Bytes;
use futures::future::try_join_all;
use tagwire::{ErrorKind, IoDriver, Payload, TagFilter, Transport};

use crate::harness::*;

over_variants!(
    every_size_around_every_limit_arrives,
    every_small_size_arrives_in_one_burst,
    ten_thousand_operations_queue,
    message_over_the_size_limit_fails_at_the_sender_and_the_connection_lives_on,
);
over_transports!(
    connection_uses_the_transport_and_driver_that_were_asked_for,
    ends_with_different_eager_limits_agree,
    message_of_73000_bytes_goes_round_a_ring_of_32,
);

/// Where alignment, ring pieces, the eager limit, the ring, the window and bulk frames change how a message travels.
const LIMITS: [usize; 10] = [KIB, 4 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB, MIB, 2 * MIB];
const HEADER: usize = 32;

fn connection_uses_the_transport_and_driver_that_were_asked_for(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |_, end| {
        end.send(0, "hello").await.unwrap();
        end.recv(0).await.unwrap();
        assert_eq!(end.transport(), Some(variant.transport()));
        if variant.transport() == Transport::Tcp {
            assert_eq!(end.worker().io_driver() == IoDriver::Uring, variant == Variant::URING);
        }
    });
}

/// Rank 0 sends each size, which rank 1 has not asked for yet, and gets it back into a receive that was waiting.
async fn bounce(me: &Rank, end: &End, sizes: impl Iterator<Item = usize>) {
    let mut buffer = Vec::<u8>::new();
    for (index, size) in sizes.enumerate() {
        let sent = if me.rank == 1 { end.probe(0).await.map(|_| None).unwrap() } else { Some(pattern(index, size)) };
        let start_send = || sent.map(|bytes| end.send(0, bytes));
        let received = if index % 2 == 0 {
            let receive = end.recv(0);
            drop(start_send());
            receive.await.unwrap().into_payload()
        } else {
            let receive = end.recv_into(0, buffer);
            drop(start_send());
            buffer = receive.await.unwrap().into_payload();
            Bytes::copy_from_slice(&buffer)
        };
        assert_pattern(&received, index, size);
        if me.rank == 1 {
            end.send(0, received).await.unwrap();
        }
    }
}

fn every_size_around_every_limit_arrives(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        let edges = LIMITS.into_iter().flat_map(|limit| [limit - HEADER, limit]);
        let sizes = edges.flat_map(|edge| edge - 1..=edge + 1).chain([0, 0, 73_000, 3 * MIB + 1]);
        bounce(me, end, sizes).await;
    });
}

fn ends_with_different_eager_limits_agree(variant: Variant) {
    let job = Job::new(2).variant(variant).rank(0, |p| p.env("TAGWIRE_EAGER_LIMIT", "256k"));
    job.rank(1, |p| p.env("TAGWIRE_EAGER_LIMIT", "100")).run_ends_and_close(async |me, end| {
        bounce(me, end, [100, 128 * KIB, 256 * KIB].into_iter().flat_map(|edge| edge - 1..=edge + 1)).await;
    });
}

fn every_small_size_arrives_in_one_burst(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |_, end| {
        // Together they are more than a ring, so that some record meets the ring's end.
        let sends: Vec<_> = (0..2100).map(|size| end.send(size as u64, pattern(size, size))).collect();
        for size in 0..2100 {
            let message = end.recv(TagFilter::ANY).await.unwrap();
            assert_eq!(message.tag(), size as u64);
            assert_pattern(&message, size, size);
        }
        try_join_all(sends).await.unwrap();
    });
}

fn ten_thousand_operations_queue(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        if me.rank == 0 {
            let sends: Vec<_> = (0..10_000u32).map(|number| end.send(0, vec![number])).collect();
            for send in sends {
                send.await.unwrap();
            }
        } else {
            let receives: Vec<_> = (0..10_000).map(|_| end.recv_into(0, Vec::<u32>::new())).collect();
            for (number, receive) in (0..).zip(receives) {
                assert_eq!(receive.await.unwrap().into_payload(), [number]);
            }
        }
    });
}

fn message_of_73000_bytes_goes_round_a_ring_of_32(variant: Variant) {
    Job::new(32).variant(variant).run_world(async |me, world| {
        let (next, previous) = ((me.rank + 1) % 32, (me.rank + 31) % 32);
        let mut held = Bytes::from(pattern(me.rank, 73_000));
        for hops in 1..=4 {
            world.send(next, 0, held).await.unwrap();
            held = world.recv(previous, 0).await.unwrap().into_payload();
            assert_pattern(&held, (me.rank + 32 - hops) % 32, 73_000);
        }
    });
}

fn message_over_the_size_limit_fails_at_the_sender_and_the_connection_lives_on(variant: Variant) {
    let job = Job::new(2).variant(variant).rank(1, |p| p.env("TAGWIRE_MAX_MESSAGE_SIZE", "5000"));
    job.run_ends_and_close(async |_, end| {
        assert_fails(end.send(0, pattern(0, 5001)).await, ErrorKind::TooLarge, &["5001", "TAGWIRE_MAX_MESSAGE_SIZE"]);
        end.send(1, pattern(1, 5000)).await.unwrap();
        assert_pattern(&end.recv(TagFilter::ANY).await.unwrap(), 1, 5000);
    });
}

/// Lengths are the engine's business, which all links share, so one link is enough for this much memory.
#[test]
fn message_beyond_32_bit_lengths_arrives_between_its_neighbours() {
    const PIECE: usize = MIB + 1;
    const PIECES: usize = 4097;
    if !in_parent(|| have_memory(6 << 30)).unwrap_or(true) {
        return;
    }
    Job::new(2).variant(Variant::SHM).patience_times(3.0).run_world(async |me, world| {
        let pieces: Vec<Bytes> = (0..7).map(|seed| pattern(seed, PIECE).into()).collect();
        if me.rank == 0 {
            let huge = Payload::from_segments(pieces.iter().cycle().take(PIECES).cloned());
            try_join_all([world.send(1, 0, "before"), world.send(1, 0, huge), world.send(1, 0, "after")])
                .await
                .unwrap();
        } else {
            assert_eq!(&world.recv(0, 0).await.unwrap()[..], b"before");
            let huge = world.recv(0, 0).await.unwrap();
            assert_eq!(huge.len(), PIECE * PIECES);
            assert!(huge.chunks(PIECE).zip(pieces.iter().cycle()).all(|(received, sent)| received == sent));
            assert_eq!(&world.recv(0, 0).await.unwrap()[..], b"after");
        }
    });
}
