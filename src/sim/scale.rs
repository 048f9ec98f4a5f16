//! Collectives on 1,024 ranks, against the lower bounds on rounds and bytes. `--nocapture` shows the table.

use super::cluster::{Cluster, limits};
use super::random::Random;
use super::script::Step;
use crate::collectives::{Kind, Layout, Member, Tuning};

const RANKS: usize = 1024;
/// What one rank knows can at most double in a round.
const LEAST_ROUNDS: usize = RANKS.ilog2() as usize;

/// Runs `step` on every rank. Returns the rounds until the last has ended, and the most bytes that one rank wrote.
fn measure(cluster: &mut Cluster, step: Step) -> (usize, usize) {
    cluster.net.reset_counts();
    let start = |rank| {
        let call = step.call(&Member { rank, layout: cluster.layout.clone(), tuning: &Tuning::DEFAULT });
        let node = &mut cluster.nodes[rank];
        let call = node.runner.start(&mut node.engine, &mut cluster.net.of(rank), node.world, call).unwrap();
        cluster.transmit(rank);
        call
    };
    let calls: Vec<_> = (0..RANKS).map(start).collect();
    let mut rounds = 0;
    while !cluster.nodes.iter().zip(&calls).all(|(node, &call)| node.runner.has_ended(call)) {
        assert!(cluster.round(), "{step:?} is stuck");
        rounds += 1;
    }
    for (rank, (node, call)) in cluster.nodes.iter_mut().zip(calls).enumerate() {
        let call = node.runner.collect(call).unwrap();
        assert!(rank != RANKS / 3 || step.is_right(call, rank, RANKS), "{step:?} is wrong on rank {rank}");
    }
    cluster.run_dry();
    (rounds, cluster.net.written_bytes.iter().copied().max().unwrap())
}

#[test]
fn collectives_on_1024_ranks_stay_near_the_lower_bounds() {
    let limits = limits(128 << 10, 256 << 20);
    let layout = Layout::new(0..RANKS, false);
    let mut cluster = Cluster::new(Random(0), &[limits; RANKS], layout, &Tuning::DEFAULT, 1 << 30, None);
    // These two make all the connections that the others need.
    for kind in [Kind::Barrier, Kind::AllReduce] {
        measure(&mut cluster, Step { kind, root: 0, len: 1, custom: false });
    }
    // Kind and elements; the bytes some rank must send; by what factors rounds and bytes may exceed the bounds.
    let cases = [
        (Kind::Barrier, 0, 0, 1, None),
        (Kind::AllReduce, 2, 2 * 8 * (RANKS - 1) / RANKS, 1, None),
        (Kind::Broadcast, 2, 8, 1, None),
        (Kind::AllReduce, 3 << 10, 2 * (12 << 10) * (RANKS - 1) / RANKS, 2, Some(1.1)),
    ];
    for (kind, len, least_bytes, round_factor, byte_factor) in cases {
        let step = Step { kind, root: 0, len, custom: false };
        let (rounds, bytes) = measure(&mut cluster, step);
        println!("{kind:?} of {} B: {rounds} rounds (bound {LEAST_ROUNDS}), {bytes} B (bound {least_bytes})", len * 4);
        assert!(rounds <= round_factor * LEAST_ROUNDS && bytes >= least_bytes);
        // Short calls send little but headers: one in each round.
        assert!(bytes as f64 <= byte_factor.map_or((rounds * 64) as f64, |factor| factor * least_bytes as f64));
    }
}
