//! Two nodes that are connected as peers, for the tests of calls and byte streams.

use std::time::Duration;

use super::cluster::{Cluster, limits};
use super::random::Random;
use crate::Result;
use crate::collectives::{Layout, Tuning};
use crate::proto::{ConnId, Delivery, Endpoint, Engine, Filter, Outgoing, Owner, RecvId, RecvTarget, Route, Wanted};

pub struct Pair {
    pub cluster: Cluster,
    /// By side, which is also the node.
    pub conns: [ConnId; 2],
}

impl Pair {
    pub fn new(seed: u64) -> Pair {
        let mut random = Random(seed);
        let limits = [0; 2].map(|_| {
            let eager_bytes = random.pick(&[0, 64, 4096, 256 << 10]);
            limits(eager_bytes, random.pick(&[0, 40_000, 1 << 20, 256 << 20]))
        });
        let mut cluster =
            Cluster::new(random, &limits, Layout::new(0..2, false), &Tuning::DEFAULT, 1 << 30, Some(5000));
        cluster.dawdles = cluster.random.one_in(2);
        Pair { conns: cluster.connect([0, 1]), cluster }
    }

    pub fn engine(&mut self, side: usize) -> &mut Engine {
        &mut self.cluster.nodes[side].engine
    }

    /// Sends a message, and drops the future.
    pub fn send(&mut self, side: usize, context: u64, mut message: Outgoing) {
        let (engine, links) = (&mut self.cluster.nodes[side].engine, &mut self.cluster.net.of(side));
        let ticket = engine.send(links, Route::peer(Some(self.conns[side]), context), &mut message, Owner::Future);
        engine.abandon_send(&ticket);
        self.cluster.tidy(side);
    }

    /// Polls for the next message with `tag`. Its receive waits in `slot`.
    pub fn next(&mut self, side: usize, slot: &mut Option<RecvId>, context: u64, tag: u64) -> Option<Result<Delivery>> {
        let (from, engine) = (Route::peer(Some(self.conns[side]), context), self.engine(side));
        let wanted = Wanted { filter: Filter::exact(tag), aux: 0, owner: Owner::Future };
        slot.get_or_insert_with(|| engine.recv(from, wanted, RecvTarget::Fresh).unwrap());
        slot.take_if(|receive| engine.is_received(*receive)).map(|receive| engine.collect_recv(receive))
    }

    pub fn stir(&mut self) {
        for _ in 0..self.cluster.random.some_of(32) {
            let side = self.cluster.random.below(2);
            self.cluster.stir(side);
        }
    }

    /// Releases all handles on the nodes that run, and checks that nothing is left there.
    pub fn wind_down(mut self) {
        let cluster = &mut self.cluster;
        for (side, node) in cluster.nodes.iter_mut().enumerate().filter(|(_, node)| node.running) {
            node.engine.release(&mut cluster.net.of(side), Endpoint::Peer(self.conns[side]));
            node.engine.close(&mut cluster.net.of(side), Endpoint::Group(node.world));
            node.engine.release_group(node.world);
        }
        for _ in 0..10 {
            cluster.run_dry();
            cluster.wait(Duration::from_secs(1), Duration::MAX);
        }
        cluster.nodes.iter().filter(|node| node.running).for_each(|node| node.audit_idle());
    }
}
