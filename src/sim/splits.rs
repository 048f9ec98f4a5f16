//! A death can fail a split on some ranks after it has succeeded on others.

use super::cluster::{Cluster, limits};
use super::random::Random;
use crate::ErrorKind;
use crate::collectives::{Kind, Layout, Member, Tuning};

/// Ranks 0 and 1 make a group while rank 2 dies. Says whether only one of them got it.
fn split_during_a_death(seed: u64) -> bool {
    let limits = limits(1000, 1000);
    let mut cluster =
        Cluster::new(Random(seed), &[limits; 3], Layout::new(0..3, false), &Tuning::DEFAULT, 1000, Some(0));
    cluster.run_dry();
    let calls = [0, 1, 2].map(|rank| {
        let (call, node) =
            (Member::new(rank, Layout::new(0..3, false)).split(7 + rank as u64 / 2, 0), &mut cluster.nodes[rank]);
        node.runner.start(&mut node.engine, &mut cluster.net.of(rank), node.world, call).unwrap()
    });
    (0..seed as usize * 3).for_each(|step| cluster.stir(step % 3));
    cluster.stop(2);
    cluster.run_dry();

    let groups = [0, 1].map(|rank| {
        let node = &mut cluster.nodes[rank];
        assert!(node.runner.has_ended(calls[rank]));
        node.runner.collect(calls[rank]).ok().map(|call| (rank, call.into_group()))
    });
    let ([Some((rank, group)), None] | [None, Some((rank, group))]) = groups else { return false };
    let node = &mut cluster.nodes[rank];
    let barrier = node.runner.member(group).meeting(Kind::Barrier);
    let started = node.runner.start(&mut node.engine, &mut cluster.net.of(rank), group, barrier);
    cluster.run_dry();
    let node = &mut cluster.nodes[rank];
    let result = started.and_then(|call| {
        assert!(node.runner.has_ended(call), "seed {seed}: rank {rank} waits for a rank that never got the group");
        node.runner.collect(call)
    });
    assert_eq!(result.err().map(|error| (error.kind(), error.rank())), Some((ErrorKind::PeerLost, Some(1 - rank))));
    true
}

#[test]
fn a_rank_whose_split_failed_counts_as_lost_in_the_new_group() {
    assert!((0..100).filter(|&seed| split_during_a_death(seed)).count() > 0, "no seed divided the ranks");
}
