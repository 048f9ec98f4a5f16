//! What can be sent, and what it can be received into.

use bytes::{Bytes, BytesMut};
use tagwire::{ErrorKind, Payload};

use crate::harness::*;

over_variants!(
    every_kind_of_payload_arrives_as_its_bytes,
    segments_arrive_as_one_message,
    receive_buffer_is_replaced_reused_and_grown,
    length_that_fits_no_whole_elements_is_a_mismatch_and_the_message_stays,
    allocated_payloads_are_aligned,
    pool_buffer_arrives_and_stays_intact_while_the_pool_is_reused,
);

fn every_kind_of_payload_arrives_as_its_bytes(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |_, end| {
        let word = u32::from_ne_bytes(*b"tag!");
        let payloads: [Payload; 9] = [
            Bytes::from_static(b"tag!").into(),
            BytesMut::from("tag!").into(),
            String::from("tag!").into(),
            "tag!".into(),
            b"tag!".to_vec().into(),
            b"tag!"[..].into(),
            vec![word].into(),
            [word as i32][..].into(),
            vec![f32::from_bits(word)].into(),
        ];
        for payload in payloads {
            end.send(0, payload).await.unwrap();
            assert_eq!(end.recv(0).await.unwrap().into_payload(), "tag!");
        }
    });
}

fn segments_arrive_as_one_message(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |_, end| {
        // The last two have more segments than one system call takes.
        let cuts = [vec![], vec![0, 0], vec![3, 0, 5], vec![1, MIB, 0, 70_000, 1], vec![7; 3000], vec![500; 3000]];
        for (seed, lengths) in cuts.into_iter().enumerate() {
            let total = lengths.iter().sum();
            let mut rest = Bytes::from(pattern(seed, total));
            let segments: Vec<_> = lengths.into_iter().map(|len| rest.split_to(len)).collect();
            end.send(0, Payload::from_segments(segments)).await.unwrap();
            assert_pattern(&end.recv(0).await.unwrap(), seed, total);
        }
    });
}

fn receive_buffer_is_replaced_reused_and_grown(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |_, end| {
        let (mut bytes, mut numbers) = (BytesMut::from("old contents"), vec![7u64; 3]);
        for size in [8, 0, 64, MIB, 16, 300 * KIB] {
            for _ in 0..2 {
                end.send(0, pattern(size, size)).await.unwrap();
            }
            let (address, had_room) = (bytes.as_ptr(), bytes.capacity() >= size);
            bytes = end.recv_into(0, bytes).await.unwrap().into_payload();
            assert_pattern(&bytes, size, size);
            assert!(!had_room || bytes.as_ptr() == address, "a BytesMut with room for {size} was not reused");

            let (address, had_room) = (numbers.as_ptr(), numbers.capacity() * 8 >= size);
            numbers = end.recv_into(0, numbers).await.unwrap().into_payload();
            assert_pattern(bytemuck::cast_slice(&numbers), size, size);
            assert!(!had_room || numbers.as_ptr() == address, "a Vec with room for {size} was not reused");
        }
    });
}

fn length_that_fits_no_whole_elements_is_a_mismatch_and_the_message_stays(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        for size in [6, MIB + 2] {
            let early = end.recv_into(0, Vec::<u32>::new());
            me.meet().await;
            end.send(0, pattern(1, size)).await.unwrap();
            end.send(0, "next").await.unwrap();
            assert_fails(early.await, ErrorKind::Mismatch, &[&size.to_string()]);
            assert_fails(end.recv_into(0, Vec::<f64>::new()).await, ErrorKind::Mismatch, &[&size.to_string()]);
            let fitting = end.recv_into(0, Vec::<u16>::new()).await.unwrap();
            assert_pattern(bytemuck::cast_slice(&fitting), 1, size);
            assert_eq!(end.recv(0).await.unwrap().into_payload(), "next");
        }
    });
}

fn allocated_payloads_are_aligned(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        let sizes = [0, 1, 3, 8, 33, 1023, 1024, 1025, 5001, 128 * KIB + 1, MIB + 3];
        let waiting = sizes.map(|_| end.recv(0));
        me.meet().await;
        for tag in [1, 0] {
            for size in sizes {
                end.send(tag, pattern(size, size)).await.unwrap();
            }
        }
        for receive in waiting.into_iter().chain(sizes.into_iter().map(|_| end.recv(1))) {
            let payload = receive.await.unwrap().into_payload();
            let alignment = if payload.len() < KIB { 8 } else { 64 };
            assert_eq!(payload.as_ptr().addr() % alignment, 0, "a payload of {} bytes", payload.len());
        }
    });
}

fn pool_buffer_arrives_and_stays_intact_while_the_pool_is_reused(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |_, end| {
        let sizes = [0, 1, 4 * KIB, MIB, MIB, 100, MIB, MIB];
        let mut kept = Vec::new();
        for (seed, size) in sizes.into_iter().enumerate() {
            let mut buffer = end.worker().alloc(size).unwrap();
            buffer.copy_from_slice(&pattern(seed, size));
            end.send(0, buffer).await.unwrap();
            kept.push(match seed % 2 {
                0 => end.recv(0).await.unwrap().into_payload(),
                _ => end.recv_into(0, BytesMut::new()).await.unwrap().into_payload().freeze(),
            });
        }
        for (seed, message) in kept.iter().enumerate() {
            assert_pattern(message, seed, sizes[seed]);
        }
    });
}
