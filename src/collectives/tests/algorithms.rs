use std::{collections::HashSet, mem::discriminant};

use bytes::Bytes;
use proptest::prelude::*;

use super::{
    network::{Random, TINY, members, run, try_run},
    seeded,
};
use crate::{
    ErrorKind,
    collectives::{
        Op, Reduction,
        call::{Call, Member},
        plan::{Algorithm, Layout, Tuning},
        signature::Kind,
    },
};

const REDUCTIONS: [Kind; 5] = [Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter, Kind::Scan, Kind::ExclusiveScan];

/// 1 to 33 ranks: on one host, on hosts of consecutive ranks, or strewn over hosts.
fn groups() -> impl Strategy<Value = Vec<Member>> {
    let hosts = (1..=33usize, 1..=5usize).prop_flat_map(|(size, hosts)| prop::collection::vec(0..hosts, size));
    (hosts, any::<bool>(), any::<bool>()).prop_map(|(mut hosts, consecutive, crowded)| {
        if consecutive {
            hosts.sort();
        }
        members(&hosts, crowded, &TINY)
    })
}

/// Composes maps `x -> a x + b`, which do not commute.
fn compose(first: &mut [u32], then: &[u32]) {
    for (first, then) in first.chunks_mut(2).zip(then.chunks(2)) {
        first[0] = first[0].wrapping_mul(then[0]);
        first[1] = first[1].wrapping_mul(then[0]).wrapping_add(then[1]);
    }
}

fn add(sums: &mut [u32], more: &[u32]) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.wrapping_add(*more));
}

/// Returns the algorithm that was used.
fn check_reduction(group: &[Member], kind: Kind, flavour: usize, records: usize, seed: u64) -> Algorithm {
    let (size, mut random) = (group.len(), Random(seed));
    let root = if kind == Kind::Reduce { random.below(size) } else { 0 };
    type Fold = fn(&mut [u32], &[u32]);
    let (how, reference, record_len): (Reduction<u32>, Fold, usize) = match flavour {
        0 => (Op::Sum.into(), add, 1),
        1 => (Reduction::commutative(3, add), add, 3),
        _ => (Reduction::ordered(2, compose), compose, 2),
    };
    let inputs: Vec<Vec<u32>> =
        (0..size).map(|_| (0..records * record_len).map(|_| random.next() as u32 | 1).collect()).collect();
    let mut prefixes = inputs.clone();
    for rank in 1..size {
        prefixes[rank] = prefixes[rank - 1].clone();
        reference(&mut prefixes[rank], &inputs[rank]);
    }

    let calls = run(group, seed, |me| me.reduction(kind, root, inputs[me.rank].clone(), how.clone()).unwrap());
    let algorithm = calls[0].algorithm;
    for (rank, call) in calls.into_iter().enumerate() {
        let edge = |rank: usize| records * rank / size * record_len;
        let (result, expected) = match kind {
            Kind::ReduceScatter => (call.into_block(rank, size), &prefixes[size - 1][edge(rank)..edge(rank + 1)]),
            Kind::Reduce if rank != root => continue,
            Kind::ExclusiveScan if rank == 0 => continue,
            Kind::ExclusiveScan => (call.into_vector(rank), &prefixes[rank - 1][..]),
            Kind::Scan => (call.into_vector(rank + 1), &prefixes[rank][..]),
            _ => (call.into_vector::<u32>(size), &prefixes[size - 1][..]),
        };
        assert_eq!(result, expected, "{algorithm:?} on rank {rank} of {size}");
    }
    algorithm
}

fn check_broadcast(group: &[Member], len: usize, seed: u64) -> Algorithm {
    let mut random = Random(seed);
    let root = random.below(group.len());
    let data: Vec<u16> = (0..len).map(|_| random.next() as u16).collect();
    let calls = run(group, seed, |me| {
        let spoilt = vec![0xdead; [0, len, len + 3][random.below(3)]];
        me.broadcast(root, if me.rank == root { data.clone() } else { spoilt }).unwrap()
    });
    let algorithm = calls[0].algorithm;
    calls.into_iter().for_each(|call| assert_eq!(call.into_vector::<u16>(1), data, "{algorithm:?}"));
    algorithm
}

/// Returns the algorithms that were used.
fn check_parts(group: &[Member], longest: usize, seed: u64) -> Vec<Algorithm> {
    let (size, mut random) = (group.len(), Random(seed));
    let root = random.below(size);
    let mut part = |_| (0..random.below(longest + 1)).map(|_| random.next() as u8).collect::<Bytes>();
    let parts: Vec<Vec<Bytes>> = (0..size).map(|_| (0..size).map(&mut part).collect()).collect();
    let sent_to = |to: usize| parts.iter().map(|from| from[to].clone()).collect::<Vec<_>>();

    let all_to_all = run(group, seed, |me| me.all_to_all(parts[me.rank].clone()).unwrap());
    let all_gather = run(group, seed, |me| me.all_gather(Kind::AllGather, parts[me.rank][0].clone().into()));
    let mut gather = run(group, seed, |me| me.gather(root, parts[me.rank][root].clone().into()).unwrap());
    let scatter = run(group, seed, |me| me.scatter(root, parts[me.rank].clone()).unwrap());
    let algorithms = [&all_to_all, &all_gather, &gather, &scatter].map(|calls| calls[0].algorithm);

    assert_eq!(gather.swap_remove(root).into_parts(root), sent_to(root));
    for (rank, ((all_to_all, all_gather), scatter)) in all_to_all.into_iter().zip(all_gather).zip(scatter).enumerate() {
        let received = all_to_all.into_parts(rank);
        assert_eq!(received, sent_to(rank));
        assert!(received.iter().enumerate().all(|(from, part)| from == rank || part.as_ptr().addr() % 8 == 0));
        assert_eq!(all_gather.into_parts(rank), sent_to(0));
        assert_eq!(scatter.into_part(rank, size), parts[root][rank]);
    }
    algorithms.into()
}

/// One of many calls, no two of which may pair up.
fn some_call(me: &Member, which: usize) -> Call {
    let last = me.size() - 1;
    let sum = |kind, root, len| me.reduction(kind, root, vec![1u32; len], Op::Sum.into());
    match which {
        0..15 => sum(REDUCTIONS[which / 3], 0, [1, 5, 200][which % 3]),
        15 => sum(Kind::Reduce, last, 1),
        16 => me.reduction(Kind::AllReduce, 0, vec![1u32], Op::Max.into()),
        17 => me.reduction(Kind::AllReduce, 0, vec![1i32], Op::Sum.into()),
        18 => me.reduction(Kind::AllReduce, 0, vec![1u32], Reduction::ordered(1, add)),
        19 => me.broadcast(0, vec![1u32; 200]),
        20 => me.broadcast(last, vec![1u32]),
        21 => me.broadcast(0, vec![1u8]),
        22 | 23 => me.gather(last * (which - 22), "part".into()),
        24 | 25 => me.scatter(last * (which - 24), vec!["part"; me.size()]),
        26 => me.all_to_all(vec!["part"; me.size()]),
        27 => Ok(me.all_gather(Kind::AllGather, "part".into())),
        28 => Ok(me.meeting(Kind::Shuffle)),
        _ => Ok(me.meeting(Kind::Barrier)),
    }
    .unwrap()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn reductions_equal_the_sequential_fold(
        group in groups(), kind in 0..5usize, flavour in 0..3usize, records in prop_oneof![0..6usize, 0..220usize], seed: u64,
    ) {
        check_reduction(&group, REDUCTIONS[kind], flavour, records, seed);
    }

    #[test]
    fn broadcast_gives_everyone_the_roots_vector(group in groups(), len in prop_oneof![0..12usize, 0..500usize], seed: u64) {
        check_broadcast(&group, len, seed);
    }

    #[test]
    fn float_sums_have_the_same_bits_on_every_rank_whatever_the_timing(group in groups(), len in 1..80usize, seed: u64) {
        let sums = |timing: u64| {
            let mut random = Random(seed);
            let mut operand = |_| match random.below(200) {
                0 => f32::from_bits(0x7fc0_0000 | random.next() as u32),
                scale => (random.next() as i32) as f32 * 1.1f32.powi(scale as i32),
            };
            let mut call = |me: &Member| me.reduction(Kind::AllReduce, 0, (0..len).map(&mut operand).collect(), Op::Sum.into());
            let bits = |call: Call| call.into_vector::<f32>(1).into_iter().map(f32::to_bits).collect::<Vec<_>>();
            run(&group, timing, |me| call(me).unwrap()).into_iter().map(bits)
        };
        prop_assert_eq!(sums(1).chain(sums(2)).collect::<HashSet<_>>().len(), 1);
    }

    #[test]
    fn calls_that_differ_are_noticed_and_finish_nowhere(
        group in groups(), usual in 0..30usize, offset in 1..30usize, odd_ones in prop_oneof![Just(0u64), any::<u64>()], seed: u64,
    ) {
        prop_assume!(group.len() > 1);
        let odd_one = seed as usize % group.len();
        let is_odd = |rank| rank == odd_one || (odd_ones >> rank & 1 == 1 && rank != (odd_one + 1) % group.len());
        let outcome = try_run(&group, seed, |me| some_call(me, (usual + if is_odd(me.rank) { offset } else { 0 }) % 30));
        prop_assert!(outcome.finished.iter().all(Option::is_none));
        prop_assert!(!outcome.complaints.is_empty());
        for complaint in outcome.complaints {
            prop_assert!(complaint.kind() == ErrorKind::Mismatch && complaint.to_string().contains(" but "), "{complaint}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn empty_and_uneven_parts_reach_their_ranks(group in groups(), longest in 0..30usize, seed: u64) {
        check_parts(&group, longest, seed);
    }
}

#[test]
fn every_algorithm_is_right_at_every_group_size() {
    let mut used = HashSet::new();
    for size in 1..=33 {
        let seed = size as u64;
        let one_host = members(&vec![0; size], size % 2 == 1, &TINY);
        let three_to_a_host = members(&(0..size).map(|rank| rank / 3).collect::<Vec<_>>(), false, &TINY);
        for group in [&one_host, &three_to_a_host] {
            let mut algorithms = vec![run(group, seed, |me| me.meeting(Kind::Barrier))[0].algorithm];
            for len in [1, 5, 2 * size - 1, 2 * size + 7] {
                algorithms.extend(REDUCTIONS.map(|kind| check_reduction(group, kind, 0, len, seed)));
            }
            algorithms.extend([2, 9, 11, 13 * size].map(|len| check_broadcast(group, len, seed)));
            used.extend(algorithms.iter().map(discriminant));
        }
        used.extend(check_parts(&one_host, 20, seed).iter().map(discriminant));
    }
    assert_eq!(used.len(), 21, "the number of kinds of `Algorithm`");
}

#[test]
fn checking_adds_no_message_to_a_barrier_a_short_broadcast_or_a_two_rank_sum() {
    let eight = members(&[0; 8], false, &Tuning::DEFAULT);
    assert_eq!(try_run(&eight, 0, |me| me.meeting(Kind::Barrier)).messages.len(), 8 * 3);
    assert_eq!(try_run(&eight, 0, |me| me.broadcast(5, vec![1u8]).unwrap()).messages.len(), 8 * 3);
    assert_eq!(try_run(&members(&[0; 2], false, &Tuning::DEFAULT), 0, |me| some_call(me, 0)).messages.len(), 2);
}

#[test]
fn only_one_rank_of_each_host_sends_its_sum_over_the_network() {
    let hosts: Vec<usize> = (0..16).map(|rank| rank % 4).collect();
    let outcome = try_run(&members(&hosts, false, &Tuning::DEFAULT), 0, |me| some_call(me, 1));
    let crossing = outcome.messages.iter().filter(|&&(from, to, len)| hosts[from] != hosts[to] && len > 0);
    assert_eq!(crossing.count(), 4 * 2, "four leaders, in two rounds");
}

#[test]
fn a_thousand_ranks_need_few_connections_each() {
    let group = members(&(0..1024).map(|rank| rank / 32).collect::<Vec<_>>(), false, &Tuning::DEFAULT);
    let outcome = try_run(&group, 0, |me| some_call(me, 0));
    assert!(outcome.finished.into_iter().all(|call| call.unwrap().into_vector::<u32>(1) == [1024]));
    assert!(outcome.messages.len() < 4 * 1024, "{} messages", outcome.messages.len());
}

#[test]
fn a_mismatch_says_what_differed() {
    let pair = members(&[0; 2], false, &Tuning::DEFAULT);
    for (ours, theirs, words) in [
        (0, 1, "the length is 1 on rank 0 but 5 on rank 1"),
        (0, 16, "the operator is Sum on rank 0 but Max on rank 1"),
        (0, 17, "the element type is u32 on rank 0 but i32 on rank 1"),
        (3, 15, "the root is 0 on rank 0 but 1 on rank 1"),
        (29, 19, "the kind is barrier on rank 0 but broadcast on rank 1;"),
    ] {
        let complaints = try_run(&pair, 0, |me| some_call(me, [ours, theirs][me.rank])).complaints;
        assert!(complaints.iter().any(|complaint| complaint.to_string().contains(words)), "{complaints:?}");
    }
}

#[test]
fn an_all_reduce_sends_its_whole_vector_for_as_long_as_the_rounds_that_this_saves_are_worth_more() {
    let longest_doubled_kib = [2, 3, 4, 8, 64].map(|size| {
        let layout = Layout::new(0..size, false);
        let choice = |kib: usize| Algorithm::choose(Kind::AllReduce, 0, kib << 10, true, &layout, &Tuning::DEFAULT);
        (1..100).take_while(|&kib| choice(kib) == Algorithm::Doubling).last().unwrap()
    });
    assert_eq!(longest_doubled_kib, [31, 47, 32, 19, 11]);
}
