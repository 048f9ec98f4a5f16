//! Collectives between real processes. The algorithms themselves are tested in `src/collectives`.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, future::try_join_all};
use tagwire::{ErrorKind, Group, Op, Reduction, Result, Source, TagFilter};

use crate::harness::{Job, Variant, over_transports, over_variants};

/// Differs with every argument and offset.
pub fn part(from: usize, to: usize, len: usize) -> Bytes {
    let period: Vec<u8> = (0..251).map(|at| (at * (2 * from + 1) + 17 * to + len) as u8).collect();
    Bytes::from(period.repeat(len / 251 + 1)).slice(..len)
}

/// Composes maps `x -> a x + b`, which do not commute.
fn compose(first: &mut [u64], then: &[u64]) {
    for (first, then) in first.chunks_mut(2).zip(then.chunks(2)) {
        (first[0], first[1]) = (first[0].wrapping_mul(then[0]), first[1].wrapping_mul(then[0]).wrapping_add(then[1]));
    }
}

async fn check_reductions(world: &Group, len: usize) -> Result<()> {
    let (rank, size, root) = (world.rank(), world.size(), len % world.size());
    let input = |rank: usize| (0..len).map(|at| (at + rank) as u64).collect::<Vec<_>>();
    let sum_of = |ranks: usize| (0..len).map(|at| (at * ranks + ranks * (ranks - 1) / 2) as u64).collect::<Vec<_>>();
    let total = sum_of(size);
    assert!(world.all_reduce(input(rank), Op::Sum).await? == total);
    assert!(world.reduce(root, input(rank), Op::Sum).await? == (rank == root).then(|| total.clone()));
    assert!(world.reduce_scatter(input(rank), Op::Sum).await? == total[len * rank / size..len * (rank + 1) / size]);
    assert!(world.scan(input(rank), Op::Sum).await? == sum_of(rank + 1));
    assert!(world.exclusive_scan(input(rank), Op::Sum).await? == (rank > 0).then(|| sum_of(rank)));
    assert!(world.broadcast(root, if rank == root { input(root) } else { vec![7; rank] }).await? == input(root));

    let mut composed = input(0);
    (1..size).for_each(|rank| compose(&mut composed, &input(rank)));
    assert!(world.all_reduce(input(rank), Reduction::ordered(2, compose)).await? == composed);
    Ok(())
}

async fn check_parts(world: &Group, longest: usize) -> Result<()> {
    let (rank, size, root) = (world.rank(), world.size(), longest % world.size());
    let between = |from: usize, to: usize| part(from, to, longest * ((from + 2 * to + 1) % 4) / 3);
    let sent_by = |from: usize| (0..size).map(|to| between(from, to)).collect::<Vec<_>>();
    let sent_to = |to: usize| (0..size).map(|from| between(from, to)).collect::<Vec<_>>();
    assert!(world.all_to_all(sent_by(rank)).await? == sent_to(rank));
    assert!(world.all_gather(between(rank, 0)).await? == sent_to(0));
    assert!(world.gather(root, between(rank, root)).await? == (rank == root).then(|| sent_to(root)));
    assert!(world.scatter(root, if rank == root { sent_by(root) } else { Vec::new() }).await? == between(root, rank));
    Ok(())
}

fn every_collective_gives_the_right_answer(variant: Variant) {
    for size in [1, 2, 3, 5, 8] {
        Job::new(size).variant(variant).run(async |me| {
            let world = tagwire::init().await.unwrap();
            world.barrier().await.unwrap();
            // Past a tree's segment size for the small groups, which are quick.
            for len in [0, 2, 1500, if me.size <= 3 { 70_002 } else { 17_002 }] {
                check_reductions(&world, len).await.unwrap();
                check_parts(&world, 9 * len).await.unwrap();
            }
            world.close().await.unwrap();
        });
    }
}
over_variants!(every_collective_gives_the_right_answer);

fn a_vector_of_several_ring_segments_is_reduced_whole(variant: Variant) {
    Job::new(2).variant(variant).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let periods = |offset: u128| (0..1001).map(|at| at + offset).collect::<Vec<_>>().repeat(300);
        let largest = world.all_reduce(periods(me.rank as u128), Op::Max).await.unwrap();
        assert!(largest == periods(1));
        world.close().await.unwrap();
    });
}
over_transports!(a_vector_of_several_ring_segments_is_reduced_whole);

#[test]
fn groups_too_large_for_direct_exchange_bundle_their_small_parts() {
    Job::new(18).run(async |_| {
        let world = tagwire::init().await.unwrap();
        for longest in [30, 900] {
            check_parts(&world, longest).await.unwrap();
        }
        world.close().await.unwrap();
    });
}

#[test]
fn averages_count_the_ranks_that_went_into_them() {
    Job::new(3).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let own = || vec![[2.0, 4.0, 9.0][me.rank]; 3];
        assert_eq!(world.all_reduce(own(), Op::Average).await.unwrap(), [5.0; 3]);
        assert_eq!(world.reduce_scatter(own(), Op::Average).await.unwrap(), [5.0]);
        assert_eq!(world.scan(own(), Op::Average).await.unwrap()[0], [2.0, 3.0, 5.0][me.rank]);
        let before = world.exclusive_scan(own(), Op::Average).await.unwrap();
        assert_eq!(before.map(|averages| averages[0]), [None, Some(2.0), Some(3.0)][me.rank]);
        world.close().await.unwrap();
    });
}

#[test]
fn own_buffers_come_back_without_a_copy() {
    Job::new(2).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (vector, own) = (vec![1f32; 50_000], part(0, 0, 5000));
        let start = vector.as_ptr();
        let vector = world.all_reduce(vector, Op::Sum).await.unwrap();
        let vector = world.broadcast(1, vector).await.unwrap();
        assert_eq!(vector.as_ptr(), start);
        assert_eq!(world.all_gather(own.clone()).await.unwrap()[me.rank].as_ptr(), own.as_ptr());
        assert_eq!(world.all_to_all(vec![own.clone(); 2]).await.unwrap()[me.rank].as_ptr(), own.as_ptr());
        world.close().await.unwrap();
    });
}

#[test]
fn barrier_waits_for_the_last_rank() {
    Job::new(5).run(async |me| {
        let world = tagwire::init().await.unwrap();
        for late in 0..me.size {
            if me.rank == late {
                tokio::time::sleep(Duration::from_millis(20)).await;
                me.post(&format!("arrived-{late}"), "");
            }
            world.barrier().await.unwrap();
            assert!(me.peek(&format!("arrived-{late}")).is_some());
        }
        world.close().await.unwrap();
    });
}

fn calls_in_flight_pair_up_in_call_order_and_never_match_a_receive(variant: Variant) {
    Job::new(3).variant(variant).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let mut anything = world.recv(Source::Any, TagFilter::ANY);
        let start = |call: usize| world.clone().all_reduce(vec![call + me.rank; 1 + call * 100], Op::Sum);
        let calls: Vec<_> = (0..40).map(start).collect();
        let sums = try_join_all(calls.into_iter().rev()).await.unwrap();
        assert!(sums.iter().rev().enumerate().all(|(call, sum)| *sum == vec![3 * call + 3; 1 + call * 100]));
        assert!(futures::poll!(&mut anything).is_pending());

        world.barrier().await.unwrap();
        world.send((me.rank + 1) % 3, 0, "mine").await.unwrap();
        assert_eq!(&*anything.await.unwrap(), b"mine");
        world.close().await.unwrap();
    });
}
over_transports!(calls_in_flight_pair_up_in_call_order_and_never_match_a_receive);

fn dropped_and_leaked_collectives_run_to_their_end_while_the_caller_computes(variant: Variant) {
    Job::new(3).variant(variant).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let first = world.all_reduce(vec![1u32; 100_000], Op::Sum);
        let second = world.all_reduce(vec![2, me.rank as u64], Reduction::ordered(2, compose));
        if me.rank == 0 {
            drop(first);
            std::mem::forget(second);
            me.wait_blocking("done-1");
            me.wait_blocking("done-2");
        } else {
            assert!(first.await.unwrap() == vec![3; 100_000]);
            assert_eq!(second.await.unwrap(), [8, 4]);
            me.post(&format!("done-{}", me.rank), "");
        }
        world.barrier().await.unwrap();
        world.close().await.unwrap();
    });
}
over_transports!(dropped_and_leaked_collectives_run_to_their_end_while_the_caller_computes);

#[test]
fn close_lets_unfinished_collectives_end_first() {
    Job::new(3).run(async |me| {
        let world = tagwire::init().await.unwrap();
        if me.rank == 0 {
            drop(world.all_reduce(vec![1u8; 300_000], Op::Sum));
            let closing = world.close();
            me.post("closing", "");
            return closing.await.unwrap();
        }
        me.wait("closing").await;
        assert!(world.all_reduce(vec![1u8; 300_000], Op::Sum).await.unwrap() == vec![3; 300_000]);
        let error = world.barrier().await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Closed, Some(0)), "{error}");
        me.meet_without(0).await;
        world.close().await.unwrap();
    });
}

#[test]
fn sums_whose_order_matters_have_the_same_bits_on_every_rank_in_every_run() {
    Job::new(5).run(async |me| {
        let world = tagwire::init().await.unwrap();
        for len in [3, 3000, 30_000] {
            let operands: Vec<f32> = (0..len).map(|at| [1e8, 1.0, -1e8, 3.3, 1e-3][(at + me.rank) % 5]).collect();
            let mut results = Vec::new();
            for late in 0..me.size {
                tokio::time::sleep(Duration::from_millis(if me.rank == late { 3 } else { 0 })).await;
                let sum = world.all_reduce(operands.clone(), Op::Sum).await.unwrap();
                results.extend(world.all_gather(sum).await.unwrap());
            }
            assert!(results.iter().all(|bits| *bits == results[0]));
        }
        world.close().await.unwrap();
    });
}

#[test]
fn a_users_function_may_call_the_library() {
    Job::new(2).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let inner = world.clone();
        let chatty = Reduction::commutative(1, move |sum: &mut [u128], more: &[u128]| {
            drop(inner.send(inner.rank(), 1, "called"));
            sum[0] += more[0];
        });
        assert_eq!(world.all_reduce(vec![1 << 100], chatty).await.unwrap(), [1 << 101]);
        assert_eq!(&*world.recv(me.rank, 1).await.unwrap(), b"called");
        world.close().await.unwrap();
    });
}

fn split_orders_by_key_and_keeps_its_traffic_apart(variant: Variant) {
    Job::new(5).variant(variant).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let half = world.split(me.rank as u64 % 2, -(me.rank as i64)).await.unwrap();
        let twin = half.duplicate().await.unwrap();
        let members: &[u8] = if me.rank % 2 == 0 { &[4, 2, 0] } else { &[3, 1] };
        assert_eq!((usize::from(members[half.rank()]), half.size()), (me.rank, members.len()));
        assert_eq!((twin.rank(), twin.size()), (half.rank(), half.size()));
        assert_eq!(half.all_gather(vec![me.rank as u8]).await.unwrap().concat(), members);

        let next = (half.rank() + 1) % half.size();
        half.send(next, 0, "half").await.unwrap();
        twin.send(next, 0, "twin").await.unwrap();
        let message = twin.recv(Source::Any, 0).await.unwrap();
        assert_eq!((&*message, (message.source() + 1) % half.size()), (&b"twin"[..], half.rank()));
        assert_eq!(&*half.recv(Source::Any, 0).await.unwrap(), b"half");

        half.close().await.unwrap();
        check_reductions(&twin, 4).await.unwrap();
        twin.close().await.unwrap();
        let tied = world.split(7, 0).await.unwrap();
        assert_eq!(tied.rank(), me.rank);
        world.close().await.unwrap();
        tied.barrier().await.unwrap();
        tied.close().await.unwrap();
    });
}
over_transports!(split_orders_by_key_and_keeps_its_traffic_apart);

#[test]
fn a_rank_that_drops_its_split_counts_as_lost_in_the_new_group() {
    Job::new(3).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let split = world.split(0, -(me.rank as i64));
        if me.rank == 0 {
            drop(split);
        } else {
            let error = split.await.unwrap().barrier().await.unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(2)), "{error}");
        }
        world.barrier().await.unwrap();
        world.close().await.unwrap();
    });
}

/// Has every rank make each faulty call on a group of its own. All must fail with `kind` and `words`, then and later,
/// while the calls before it, and messages, are unharmed.
async fn check_fault(world: &Group, kind: ErrorKind, words: &str, call: impl AsyncFnOnce(&Group) -> Result<()>) {
    let group = world.duplicate().await.unwrap();
    group.send((group.rank() + 1) % group.size(), 5, "kept").await.unwrap();
    let earlier = group.all_reduce(vec![1usize], Op::Sum);
    for error in [call(&group).await.unwrap_err(), group.barrier().await.unwrap_err()] {
        assert!(error.kind() == kind && error.to_string().contains(words), "expected {words:?} in {error:?}");
    }
    assert_eq!(earlier.await.unwrap(), [group.size()]);
    assert_eq!(&*group.recv(Source::Any, 5).await.unwrap(), b"kept");
    group.close().await.unwrap();
}

fn calls_that_differ_fail_on_every_rank_saying_how(variant: Variant) {
    for size in [2, 5] {
        Job::new(size).variant(variant).run(async |me| {
            let world = tagwire::init().await.unwrap();
            let (odd, kind) = (me.rank == 1, ErrorKind::Mismatch);
            let len = if odd { 100_000 } else { 1 };
            check_fault(&world, kind, "length", async |g| g.all_reduce(vec![0u8; len], Op::Sum).await.map(drop)).await;
            let op = if odd { Op::Max } else { Op::Min };
            check_fault(&world, kind, "operator", async |g| g.reduce(0, vec![0u8], op).await.map(drop)).await;
            check_fault(&world, kind, "element type", async |g| match odd {
                true => g.broadcast(0, vec![0u32]).await.map(drop),
                false => g.broadcast(0, vec![0f32]).await.map(drop),
            })
            .await;
            check_fault(&world, kind, "kind", async |g| match odd {
                true => g.shuffle().1.next().await.unwrap().map(drop),
                false => g.barrier().await,
            })
            .await;
            // Every rank only sends; every rank only waits.
            check_fault(&world, kind, "root", async |g| g.broadcast(me.rank, vec![1u8]).await.map(drop)).await;
            let next = (me.rank + 1) % me.size;
            check_fault(&world, kind, "root", async |g| g.broadcast(next, vec![1u8]).await.map(drop)).await;
            check_fault(&world, kind, "root", async |g| g.gather(me.rank, "part").await.map(drop)).await;
            world.close().await.unwrap();
        });
    }
}
over_transports!(calls_that_differ_fail_on_every_rank_saying_how);

#[test]
fn one_ranks_invalid_input_fails_the_others_too() {
    Job::new(4).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let (odd, kind) = (me.rank == 2, ErrorKind::InvalidInput);
        let root = if odd { 4 } else { 0 };
        check_fault(&world, kind, "rank 2: the root is 4", async |g| g.gather(root, "part").await.map(drop)).await;
        let op = if odd { Op::BitOr } else { Op::Sum };
        check_fault(&world, kind, "BitOr needs integers", async |g| g.all_reduce(vec![0f64], op).await.map(drop)).await;
        let parts = vec!["part"; if odd { 3 } else { 4 }];
        check_fault(&world, kind, "3 parts", async |g| g.all_to_all(parts).await.map(drop)).await;
        let ragged = Reduction::ordered(2, compose);
        check_fault(&world, kind, "records of 2", async |g| g.scan(vec![0; 3], ragged).await.map(drop)).await;
        world.close().await.unwrap();
    });
}

#[test]
fn a_panic_in_a_users_function_fails_the_collective_on_every_rank() {
    Job::new(3).each(|process| process.may_print()).run(async |_| {
        let world = tagwire::init().await.unwrap();
        let broken = Reduction::commutative(1, |_: &mut [u8], _: &[u8]| panic!("out of luck"));
        let call = async |group: &Group| group.all_reduce(vec![1], broken).await.map(drop);
        check_fault(&world, ErrorKind::InvalidInput, "out of luck", call).await;
        world.close().await.unwrap();
    });
}

async fn some_collective(group: &Group, which: usize) -> Result<()> {
    let (vector, parts) = (vec![1u64; 40_000], vec![part(0, 0, 300_000); group.size()]);
    match which {
        0 => group.barrier().await,
        1 => group.broadcast(0, vector).await.map(drop),
        2 => group.reduce(1, vector, Op::Sum).await.map(drop),
        3 => group.all_reduce(vector, Op::Sum).await.map(drop),
        4 => group.reduce_scatter(vector, Op::Sum).await.map(drop),
        5 => group.scan(vector, Reduction::ordered(2, compose)).await.map(drop),
        6 => group.gather(4, vector).await.map(drop),
        7 => group.scatter(3, parts).await.map(drop),
        8 => group.all_gather(vector).await.map(drop),
        9 => group.all_to_all(parts).await.map(drop),
        _ => group.duplicate().await.map(drop),
    }
}

fn a_rank_killed_amid_any_collective_is_named_by_all_the_others(variant: Variant) {
    Job::new(5).variant(variant).rank(3, |process| process.is_killed()).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let groups = try_join_all((0..11).map(|_| world.duplicate())).await.unwrap();
        // Each group repeats one collective, so that the death falls into the middle of all of them.
        let repeat = async |(which, group): (usize, &Group)| {
            for round in 0.. {
                if let Err(error) = some_collective(group, which).await {
                    return assert_eq!(
                        (error.kind(), error.rank()),
                        (ErrorKind::PeerLost, Some(3)),
                        "{which}: {error}"
                    );
                }
                if (me.rank, which, round) == (3, 3, 1) {
                    me.die();
                }
            }
        };
        futures::future::join_all(groups.iter().enumerate().map(repeat)).await;
        me.meet_without(3).await;
    });
}
over_transports!(a_rank_killed_amid_any_collective_is_named_by_all_the_others);

#[test]
fn a_low_limit_on_messages_stops_no_vector_that_goes_whole_but_does_stop_a_long_part() {
    Job::new(2).env("TAGWIRE_MAX_MESSAGE_SIZE", "16k").env("TAGWIRE_TRANSPORTS", "tcp").run(async |_| {
        let world = tagwire::init().await.unwrap();
        assert!(world.broadcast(0, vec![world.rank() as u8 + 1; 64 << 10]).await.unwrap() == vec![1; 64 << 10]);
        assert!(world.all_reduce(vec![1u8; 24 << 10], Op::Sum).await.unwrap() == vec![2; 24 << 10]);
        let error = world.all_gather(part(0, 0, [66 << 10, 0][world.rank()])).await.unwrap_err();
        assert!(world.rank() == 1 || error.kind() == ErrorKind::TooLarge, "{error}");
    });
}
