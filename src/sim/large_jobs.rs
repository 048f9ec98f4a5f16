//! What a death, an agreement, the end of a job and a sparse shuffle cost each of 1,024 ranks. `--nocapture` shows the figures.

use std::time::Duration;

use super::cluster::{Cluster, limits};
use super::ledger::contents;
use super::random::Random;
use crate::ErrorKind;
use crate::collectives::{Kind, Layout, Purpose, Tuning};
use crate::proto::wire::HEADER_BYTES;
use crate::proto::{Endpoint, Filter, Outgoing, Owner, RecvId, RecvTarget, Route, Wanted};

const RANKS: usize = 1024;
const LOG_RANKS: usize = RANKS.ilog2() as usize;
/// How long a round of the network takes.
const LATENCY: Duration = Duration::from_micros(200);

/// A job whose ranks are connected only to their neighbours on the ring.
fn new_job(ranks: usize) -> Cluster {
    let (limits, layout) = (limits(128 << 10, 256 << 20), Layout::new(0..ranks, false));
    let mut cluster = Cluster::new(Random(0), &vec![limits; ranks], layout, &Tuning::DEFAULT, 1 << 30, None);
    cluster.run_dry();
    cluster.net.reset_counts();
    cluster
}

/// A job whose ranks have the connections that a barrier makes.
fn job_after_a_barrier() -> Cluster {
    let mut cluster = new_job(RANKS);
    cluster.on_all(|member| member.meeting(Kind::Barrier));
    cluster.net.reset_counts();
    cluster
}

/// Prints and returns the most bytes that any rank has written and read, and the most dials that any has made.
fn costs(cluster: &Cluster, what: &str) -> (usize, usize) {
    let net = &cluster.net;
    let bytes = (0..cluster.nodes.len()).map(|rank| net.written_bytes[rank] + net.read_bytes[rank]).max().unwrap();
    let dials = *net.dials.iter().max().unwrap();
    println!("{what}: at most {bytes} B written and read, and {dials} dials, by one rank");
    (bytes, dials)
}

fn receive_from_anybody(cluster: &mut Cluster, rank: usize) -> RecvId {
    let node = &mut cluster.nodes[rank];
    let from = Route { context: node.engine.contexts_of(node.world).0, member: None };
    node.engine.recv(from, Wanted { filter: Filter::ANY, aux: 0, owner: Owner::Future }, RecvTarget::Fresh).unwrap()
}

#[test]
fn a_death_reaches_every_rank_and_costs_each_a_few_frames_for_each_neighbour() {
    const VICTIM: usize = 300;
    let mut cluster = job_after_a_barrier();
    let receives: Vec<_> = (0..RANKS).map(|rank| receive_from_anybody(&mut cluster, rank)).collect();
    cluster.stop(VICTIM);
    cluster.run_dry();
    for (rank, node) in cluster.nodes.iter_mut().enumerate().filter(|(_, node)| node.running) {
        assert!(node.engine.is_received(receives[rank]), "rank {rank} has not heard");
        let error = node.engine.collect_recv(receives[rank]).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(VICTIM)));
    }
    let (bytes, dials) = costs(&cluster, "a death");
    assert!(bytes <= 1024 * LOG_RANKS && dials <= 2);
}

#[test]
fn an_agreement_takes_logarithmically_many_rounds() {
    let mut cluster = job_after_a_barrier();
    // Each goes up and down the tree twice, with its confirmation.
    // The first also makes the tree's connections, which takes a round for each level.
    for (purpose, most_rounds) in [(Purpose::Yes, 6 * LOG_RANKS), (Purpose::Shrink, 4 * LOG_RANKS)] {
        let start = |rank: usize| {
            let node = &mut cluster.nodes[rank];
            let call = node.runner.start_agreement(&mut node.engine, node.world, purpose).unwrap();
            cluster.transmit(rank);
            call
        };
        let (calls, mut rounds): (Vec<_>, _) = ((0..RANKS).map(start).collect(), 0);
        while !cluster.nodes.iter().zip(&calls).all(|(node, &call)| node.runner.has_ended(call)) {
            assert!(cluster.round(), "it is stuck");
            rounds += 1;
        }
        cluster.nodes.iter_mut().zip(calls).for_each(|(node, call)| _ = node.runner.collect(call).unwrap());
        cluster.run_dry();
        let (bytes, _) = costs(&cluster, &format!("an agreement of {rounds} rounds"));
        assert!(rounds <= most_rounds && bytes <= 1024);
        cluster.net.reset_counts();
    }
}

/// Each rank but 0 closes in the round that `round_of` gives it, and its process ends with its close. Rank 0 must see
/// that all have left in good order.
fn end_job(mut cluster: Cluster, what: &str, round_of: impl Fn(usize) -> usize) {
    let receive = receive_from_anybody(&mut cluster, 0);
    for round in 0.. {
        assert!(round < 5000, "{what}: the job does not end");
        for rank in 1..cluster.nodes.len() {
            let node = &mut cluster.nodes[rank];
            let world = Endpoint::Group(node.world);
            if round == round_of(rank) {
                node.engine.close(&mut cluster.net.of(rank), world);
            } else if round > round_of(rank)
                && node.running
                && let Some(result) = node.engine.close_result(world)
            {
                result.unwrap();
                cluster.stop(rank);
            }
        }
        if cluster.nodes[0].engine.is_received(receive) && cluster.nodes[1..].iter().all(|node| !node.running) {
            break;
        }
        cluster.round();
        cluster.now += LATENCY;
    }
    let error = cluster.nodes[0].engine.collect_recv(receive).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Closed, "{what}: {error}");
    let (bytes, dials) = costs(&cluster, what);
    // Two hand-overs for each rank, each of three frames and two bits for every rank.
    let ranks = cluster.nodes.len();
    assert!(bytes <= 2 * ranks * (3 * HEADER_BYTES + ranks / 4) && dials <= ranks);
}

#[test]
fn a_job_that_ends_at_once_costs_each_rank_linear_work() {
    end_job(job_after_a_barrier(), "an end at once", |_| 0);
}

#[test]
fn a_job_whose_ranks_leave_at_different_times_costs_each_rank_linear_work() {
    end_job(job_after_a_barrier(), "an end over 60 ms", |rank| Random(rank as u64).below(300));
}

#[test]
fn a_job_that_ends_without_having_talked_costs_each_rank_linear_work() {
    // The records travel the whole ring, a hop in each round, so 1,024 ranks would take half a minute.
    end_job(new_job(256), "an end of 256 ranks without traffic", |_| 0);
}

#[test]
fn a_shuffle_in_which_each_rank_sends_to_three_opens_logarithmically_many_connections() {
    let mut cluster = new_job(RANKS);
    let mut expected = vec![Vec::new(); RANKS];
    let start = |rank| {
        let (node, links) = (&mut cluster.nodes[rank], &mut cluster.net.of(rank));
        let id = node.runner.start_shuffle(&mut node.engine, links, node.world).unwrap();
        let shuffles = node.runner.shuffles(node.world);
        for to in [0; 3].map(|_| (rank + 1 + cluster.random.below(RANKS - 1)) % RANKS) {
            let message = &mut Outgoing::new(0, 0, contents(rank, 100).into());
            let ticket = shuffles.send(&mut node.engine, links, id, to, message);
            node.engine.abandon_send(&ticket);
            expected[to].push(rank);
        }
        shuffles.finish(&mut node.engine, links, id).iter().for_each(|marker| node.engine.abandon_send(marker));
        id
    };
    let ids: Vec<_> = (0..RANKS).map(start).collect();
    cluster.run_dry();
    for (rank, node) in cluster.nodes.iter_mut().enumerate() {
        let shuffles = node.runner.shuffles(node.world);
        let next = || shuffles.next(&mut node.engine, ids[rank]).expect("the stream waits").unwrap();
        let mut sources: Vec<_> = std::iter::from_fn(next).map(|message| message.source).collect();
        sources.sort_unstable();
        assert_eq!(sources, expected[rank]);
    }
    cluster.run_dry();
    costs(&cluster, "a sparse shuffle");
    let connections = cluster.nodes.iter().map(|node| node.engine.stats().1).max().unwrap();
    println!("a sparse shuffle: at most {connections} connections at one rank");
    assert!(connections <= 4 * LOG_RANKS);
}
