//! Groups that come and go leave nothing behind.

use std::time::Duration;

use super::cluster::{Cluster, limits};
use super::ledger::contents;
use super::random::Random;
use crate::collectives::{Kind, Layout, Tuning};
use crate::proto::{Body, Endpoint, GroupId, Outgoing, Owner, Route};

const RANKS: usize = 4;

/// Leaves a message unread in the group, and with `shuffles` another in a shuffle.
fn litter(cluster: &mut Cluster, rank: usize, group: GroupId, shuffles: bool) {
    let (node, links) = (&mut cluster.nodes[rank], &mut cluster.net.of(rank));
    let to = cluster.random.below(node.engine.place_in(group).1);
    let payload = contents(rank, cluster.random.some_of(2000));
    let mut message = Outgoing { tag: 0, aux: 0, sync: false, body: Body::Owned(payload.clone().into()) };
    let route = Route { context: node.engine.contexts_of(group).0, member: Some(to) };
    let ticket = node.engine.send(links, route, &mut message, Owner::Future);
    node.engine.abandon_send(&ticket);
    if shuffles && let Ok(id) = node.runner.start_shuffle(&mut node.engine, links, group) {
        let (engine, shuffles) = (&mut node.engine, node.runner.shuffles(group));
        let ticket = shuffles.send(engine, links, id, to, &mut Outgoing::new(0, 0, payload.into()));
        shuffles.finish(engine, links, id).iter().chain([&ticket]).for_each(|ticket| engine.abandon_send(ticket));
        shuffles.stop_reading(engine, id);
        shuffles.release(engine, id);
    }
}

#[test]
fn groups_that_are_made_and_closed_or_dropped_leave_nothing_behind() {
    const TUNING: Tuning = Tuning { marker_ranks: 3, ..Tuning::DEFAULT };
    let (limits, layout) = (limits(500, 4000), Layout::new(0..RANKS, false));
    let mut cluster = Cluster::new(Random(1), &[limits; RANKS], layout, &TUNING, 1 << 30, Some(300));
    let mut first_census = None;
    for number in 0..2000 {
        let calls = cluster.on_all(|member| match number % 3 {
            0 => member.split((member.rank % 2) as u64, -(member.rank as i64)),
            _ => member.meeting(Kind::Duplicate),
        });
        let shuffles = cluster.random.one_in(2);
        for (rank, call) in calls.into_iter().enumerate() {
            let group = call.into_group();
            litter(&mut cluster, rank, group, shuffles);
            let (node, links) = (&mut cluster.nodes[rank], &mut cluster.net.of(rank));
            if !cluster.random.one_in(8) {
                node.runner.shuffles(group).prepare_close(&mut node.engine, links);
                node.engine.close(links, Endpoint::Group(group));
            }
            node.engine.release(links, Endpoint::Group(group));
            (0..cluster.random.below(40)).for_each(|step| cluster.stir(step % RANKS));
        }
        cluster.run_dry();
        let began = cluster.now;
        while cluster.nodes.iter().any(|node| node.engine.is_closing()) {
            cluster.wait(Duration::ZERO, Duration::MAX).expect("a close has a timer");
            assert!(cluster.now - began < Duration::from_secs(1), "a close is stuck");
            cluster.run_dry();
        }
        // The first split and the first duplicate make the inboxes of the job's own group.
        if number > 0 {
            let census: Vec<_> = cluster.nodes.iter().map(|node| node.engine.census()).collect();
            assert_eq!(first_census.get_or_insert_with(|| census.clone()), &census, "after group {number}");
            assert!(cluster.nodes.iter().all(|node| !node.engine.has_operations()), "after group {number}");
        }
    }
    cluster.nodes.iter().for_each(|node| node.engine.audit(0));
}
