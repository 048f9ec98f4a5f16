//! The program's own structs as messages, slices as buffers, and jobs without a launcher or a runtime.

use std::{borrow::Cow, thread};

use futures::{TryStreamExt, future::try_join_all};
use tagwire::{ErrorKind, Op, Source, block_on, local_job};

use crate::harness::*;

#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
struct Record {
    from: u64,
    to: u32,
    number: u32,
    weight: [f64; 4],
}

fn records(from: usize, to: usize, count: usize) -> Vec<Record> {
    (0..count as u32).map(|number| Record { from: from as u64, to: to as u32, number, weight: [0.5; 4] }).collect()
}

fn records_arrive_in_every_kind_of_buffer(variant: Variant) {
    Job::new(2).variant(variant).run_world(async |me, world| {
        let other = 1 - me.rank;
        for count in [0, 1, 100, 10_000] {
            let sends = [0; 3].map(|_| world.send(other, 0, records(me.rank, other, count)));
            let expected = records(other, me.rank, count);
            assert_eq!(world.recv(other, 0).await.unwrap().cast::<Record>().unwrap(), expected);
            assert_eq!(world.recv_into(other, 0, Vec::<Record>::new()).await.unwrap().into_payload(), expected);
            let mut array = records(9, 9, count + 2);
            let envelope = world.recv_slice(Source::Any, 0, &mut array[1..=count]).await.unwrap();
            assert_eq!((envelope.source(), &array[1..=count]), (other, &expected[..]));
            assert_eq!((array[0].from, array[count + 1].from), (9, 9));
            try_join_all(sends).await.unwrap();
        }
    });
}

fn flat_collectives_join_uneven_parts_in_rank_order(variant: Variant) {
    Job::new(3).variant(variant).run_world(async |me, world| {
        for scale in [0, 1, 4000] {
            let count = |from: usize, to: usize| (from + 2 * to) % 3 * scale;
            let (all, counts) = world.all_gather_flat(records(me.rank, 0, count(me.rank, 0))).await.unwrap();
            assert_eq!(counts, [0, scale, 2 * scale]);
            assert!(all == (0..3).flat_map(|from| records(from, 0, count(from, 0))).collect::<Vec<_>>());

            let data = (0..3).flat_map(|to| records(me.rank, to, count(me.rank, to))).collect();
            let (mine, counts) = world.all_to_all_flat(data, &[0, 1, 2].map(|to| count(me.rank, to))).await.unwrap();
            assert_eq!(counts, [0, 1, 2].map(|from| count(from, me.rank)));
            assert!(mine == (0..3).flat_map(|from| records(from, me.rank, count(from, me.rank))).collect::<Vec<_>>());

            assert!(world.broadcast(1, records(me.rank, 0, scale)).await.unwrap() == records(1, 0, scale));
        }
    });
}
over_transports!(records_arrive_in_every_kind_of_buffer, flat_collectives_join_uneven_parts_in_rank_order);

#[test]
fn message_of_another_length_than_its_slice_stays_and_a_dropped_receive_writes_nothing() {
    Job::new(2).run_world(async |me, world| {
        for len in [24, MIB] {
            let send = world.send(1 - me.rank, 0, pattern(me.rank, len));
            let mut slice = vec![7u8; len + 8];
            for wrong in [0, len - 8, len + 8] {
                let result = world.recv_slice(1 - me.rank, 0, &mut slice[..wrong]).await;
                assert_fails(result, ErrorKind::Mismatch, &[&len.to_string(), &wrong.to_string()]);
            }
            drop(world.recv_slice(1 - me.rank, 0, &mut slice[..len]));
            assert!(slice.iter().all(|&byte| byte == 7));
            let message = world.recv(1 - me.rank, 0).await.unwrap();
            assert_pattern(&message, 1 - me.rank, len);
            assert!(matches!(message.cast::<u64>().unwrap(), Cow::Borrowed(_)));
            assert_fails(message.cast::<Record>(), ErrorKind::Mismatch, &[&len.to_string(), "48"]);
            send.await.unwrap();
        }
    });
}

#[test]
fn bad_counts_and_unequal_records_are_named_and_hang_no_rank() {
    Job::new(3).run_world(async |me, world| {
        for (counts, words) in [(&[1, 2][..], ["2 counts", "3 ranks"]), (&[1, 1, 5], ["7", "3 records"])] {
            let group = world.duplicate().await.unwrap();
            let result = group.all_to_all_flat(records(0, 0, 3), if me.rank == 1 { counts } else { &[1; 3] }).await;
            assert_fails(result, ErrorKind::InvalidInput, &words);
        }
        let group = world.duplicate().await.unwrap();
        let result = match me.rank {
            1 => group.all_gather_flat(vec![[0u64; 3]; 2]).await.map(drop),
            _ => group.all_gather_flat(records(0, 0, 1)).await.map(drop),
        };
        assert_fails(result, ErrorKind::Mismatch, &[]);
    });
}

#[test]
fn own_part_of_a_collective_is_aligned_for_its_type() {
    Job::new(2).run_world(async |me, world| {
        for count in [0, 1, 100] {
            let gathered = world.all_gather(records(0, 0, count)).await.unwrap();
            let exchanged = world.all_to_all(vec![records(0, 0, count); 2]).await.unwrap();
            for parts in [gathered, exchanged] {
                assert_eq!(bytemuck::cast_slice::<u8, Record>(&parts[me.rank]), records(0, 0, count));
            }
        }
    });
}

#[test]
fn shuffle_ends_when_every_clone_of_its_sender_has_finished() {
    Job::new(2).run_world(async |_, world| {
        let (sender, receiver) = world.shuffle();
        let feeders = [0, 1].map(|to| {
            let sender = sender.clone();
            tokio::spawn(async move {
                for _ in 0..100 {
                    sender.send(to, "word").await?;
                    tokio::task::yield_now().await;
                }
                sender.finish().await
            })
        });
        sender.finish().await.unwrap();
        assert_eq!(receiver.try_collect::<Vec<_>>().await.unwrap().len(), 200);
        try_join_all(feeders).await.unwrap().into_iter().for_each(Result::unwrap);
    });
}

#[tokio::test]
async fn clone_that_is_dropped_unfinished_fails_the_finish_of_the_others() {
    let (sender, _receiver) = local_job(1).await.unwrap()[0].shuffle();
    drop(sender.clone());
    assert_fails(sender.finish().await, ErrorKind::PeerLost, &["dropped unfinished"]);
}

#[test]
fn local_job_ignores_the_launcher_and_runs_on_threads_or_on_one_task() {
    Job::new(1).env("TAGWIRE_RANK", "junk").env("TAGWIRE_SIZE", "7").env("PMIX_RANK", "3").run_blocking(|_| {
        assert_fails(block_on(local_job(0)), ErrorKind::InvalidInput, &["0 ranks"]);
        for size in [1, 2, 5] {
            let ranks = block_on(local_job(size)).unwrap();
            assert!(ranks.iter().enumerate().all(|(rank, world)| (world.rank(), world.size()) == (rank, size)));
            let sums = block_on(try_join_all(ranks.iter().map(|world| world.all_reduce(vec![1], Op::Sum)))).unwrap();
            assert_eq!(sums, vec![[size]; size]);
            let run = |world: tagwire::Group| {
                let send = world.send((world.rank() + 1) % size, 0, pattern(1, MIB));
                assert_pattern(&block_on(world.recv(Source::Any, 0)).unwrap(), 1, MIB);
                block_on(send).and_then(|()| block_on(world.close())).unwrap();
            };
            thread::scope(|scope| ranks.into_iter().for_each(|world| _ = scope.spawn(move || run(world))));
        }
    });
}
