//! Orders of events that random use seldom brings about, played on purpose.

use super::cluster::{Cluster, limits};
use super::ledger::contents;
use super::pair::Pair;
use super::random::Random;
use crate::collectives::{Layout, Tuning};
use crate::proto::wire::context::PLAIN;
use crate::proto::{Endpoint, Engine, Filter, Outgoing, Owner, RecvId, RecvTarget, Route, Wanted};

/// Nodes on perfect links.
fn perfect(size: usize, budget_bytes: usize) -> Cluster {
    let limits = vec![limits(4096, budget_bytes); size];
    Cluster::new(Random(0), &limits, Layout::new(0..size, false), &Tuning::DEFAULT, 1 << 30, None)
}

fn receive(engine: &mut Engine, from: Route, filter: Filter) -> RecvId {
    engine.recv(from, Wanted { filter, aux: 0, owner: Owner::Future }, RecvTarget::Fresh).unwrap()
}

#[test]
fn sender_that_always_has_a_whole_message_waiting_starves_no_offer() {
    let mut cluster = perfect(3, 0);
    let context = cluster.nodes[0].engine.contexts_of(cluster.nodes[0].world).0;
    let send = |cluster: &mut Cluster, from: usize, len: usize| {
        let (engine, message) = (&mut cluster.nodes[from].engine, &mut Outgoing::new(0, 0, contents(from, len).into()));
        let ticket = engine.send(&mut cluster.net.of(from), Route { context, member: Some(0) }, message, Owner::Future);
        engine.abandon_send(&ticket);
        cluster.run_dry();
    };
    send(&mut cluster, 1, 100_000);
    let sources = [(); 3].map(|()| {
        send(&mut cluster, 2, 8);
        let engine = &mut cluster.nodes[0].engine;
        let receive = receive(engine, Route { context, member: None }, Filter::ANY);
        engine.collect_recv(receive).unwrap().source
    });
    assert_eq!(sources, [2, 1, 2]);
}

#[test]
fn last_messages_of_a_dropped_peer_are_kept_for_more_tags_than_are_remembered_one_by_one() {
    let mut cluster = perfect(2, 1 << 20);
    let mut pair = Pair { conns: cluster.connect([0, 1]), cluster };
    let (any_peer, tags) = (Route::peer(None, PLAIN), (0..50).map(|at| 1000 + 37 * at));
    for tag in tags.clone() {
        let given_up = receive(pair.engine(0), any_peer, Filter::exact(tag));
        pair.engine(0).cancel_recv(given_up);
        pair.send(1, PLAIN, Outgoing::new(tag, 0, "last".into()));
    }
    for side in [1, 0] {
        let Pair { cluster, conns } = &mut pair;
        cluster.nodes[side].engine.release(&mut cluster.net.of(side), Endpoint::Peer(conns[side]));
        cluster.run_dry();
    }
    for tag in tags {
        let receive = receive(pair.engine(0), any_peer, Filter::exact(tag));
        assert!(pair.engine(0).is_received(receive), "the message with tag {tag} is gone");
    }
}

#[test]
fn close_that_was_acknowledged_succeeds_though_the_other_end_then_dies() {
    let mut cluster = perfect(2, 1 << 20);
    let conn = cluster.connect([0, 1])[0];
    // On such a link, only the acknowledgement shows that all has arrived.
    let outgoing = cluster.net.port(0, conn).unwrap().tx;
    cluster.net.pipes[outgoing].style.resets = true;
    let (engine, links) = (&mut cluster.nodes[0].engine, &mut cluster.net.of(0));
    let ticket =
        engine.send(links, Route::peer(Some(conn), PLAIN), &mut Outgoing::new(0, 0, "hi".into()), Owner::Future);
    engine.abandon_send(&ticket);
    engine.close(links, Endpoint::Peer(conn));
    cluster.transmit(0);
    cluster.stalled = Some(0);
    cluster.run_dry();
    cluster.stop(1);
    cluster.stalled = None;
    cluster.run_dry();
    cluster.nodes[0].engine.close_result(Endpoint::Peer(conn)).expect("the close has ended").unwrap();
}
