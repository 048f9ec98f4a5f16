//! Engines joined by simulated links: plays the parts of the reactor, of connection set-up and of the clock.
//!
//! It calls an engine only when the reactor would have a reason to, so a forgotten reason shows as a hang.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::net::{Net, Port, Style};
use super::random::Random;
use crate::collectives::{Layout, Member, Runner, Tuning};
use crate::proto::{ConnId, Deferred, DirectTarget, Engine, Limits, Request, ScopeId};

/// One process.
pub struct Node {
    pub engine: Engine,
    pub runner: Runner,
    pub world: ScopeId,
    /// Its connection to itself.
    pub local: ConnId,
    pub running: bool,
}

/// A step of connection set-up that has yet to happen.
enum Setup {
    Dial {
        from: usize,
        to: usize,
    },
    /// The other end has attached the link already.
    Attach {
        node: usize,
        rank: usize,
        port: Port,
    },
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub net: Net,
    pub random: Random,
    pub now: Duration,
    pub layout: Arc<Layout>,
    pub max_message_bytes: u64,
    pub dawdles: bool,
    /// Links get styles of at least this capacity; `None` makes them perfect.
    least_capacity: Option<usize>,
    setups: Vec<Setup>,
    linked: BTreeSet<(usize, usize)>,
}

impl Cluster {
    pub fn new(
        mut random: Random,
        limits: &[Limits],
        layout: Layout,
        tuning: &'static Tuning,
        max_message_bytes: u64,
        least_capacity: Option<usize>,
    ) -> Cluster {
        let (mut net, layout) = (Net::new(limits.len(), random.next()), Arc::new(layout));
        let start = |(rank, &own_limits)| {
            let (mut engine, mut runner) = (Engine::new(own_limits), Runner::default());
            let (world, local) = engine.start_job(rank, limits.len(), u64::MAX >> 16).unwrap();
            runner.open(world, Member { rank, layout: layout.clone(), tuning });
            let port = net.loopback();
            net.attach(rank, local, port);
            Node { engine, runner, world, local, running: true }
        };
        let nodes = limits.iter().enumerate().map(start).collect();
        let (now, dawdles, setups, linked) = Default::default();
        let mut cluster =
            Cluster { nodes, net, random, now, layout, max_message_bytes, dawdles, least_capacity, setups, linked };
        (0..limits.len()).for_each(|node| cluster.tidy(node));
        cluster
    }

    fn link(&mut self) -> [Port; 2] {
        let style = self.least_capacity.map_or(Style::PERFECT, |least| Style::any(&mut self.random, least));
        self.net.link(style)
    }

    fn plug_in(&mut self, node: usize, conn: ConnId, port: Port) {
        if self.random.one_in(2) {
            self.nodes[node].engine.wind_forward(conn, self.random.some_of(1 << 20) as u64, self.random.next() % 4);
        }
        self.net.attach(node, conn, port);
    }

    /// Connects two nodes as peers.
    pub fn connect(&mut self, nodes: [usize; 2]) -> [ConnId; 2] {
        let ports = self.link();
        [0, 1].map(|side| {
            self.catch_up(nodes[side]);
            let conn = self.nodes[nodes[side]].engine.add_peer(String::new(), self.max_message_bytes);
            self.plug_in(nodes[side], conn, ports[side]);
            conn
        })
    }

    /// Does what follows any call on a node's engine, but for transmitting; or leaves that for later, as a reactor may.
    pub fn tidy(&mut self, node: usize) {
        self.nodes[node].engine.outbox.deferred.drain(..).for_each(Deferred::run);
        if !(self.dawdles && self.random.one_in(2)) {
            self.catch_up(node);
        }
    }

    fn catch_up(&mut self, node: usize) {
        let Node { engine, runner, running: true, .. } = &mut self.nodes[node] else { return };
        loop {
            runner.drain(engine, &mut self.net.of(node));
            let Some(chore) = runner.chores.pop() else { break };
            if let Some(computed) = chore.run() {
                runner.resume(engine, &mut self.net.of(node), computed);
            }
        }
        engine.outbox.deferred.drain(..).for_each(Deferred::run);
        while let Some(request) = engine.outbox.requests.pop_front() {
            match request {
                Request::Dial(to) => self.setups.push(Setup::Dial { from: node, to }),
                Request::HangUp(conn) => self.net.hang_up(node, conn),
            }
        }
    }

    /// The process ends at once.
    pub fn stop(&mut self, node: usize) {
        self.nodes[node].running = false;
        self.net.conns(node).for_each(|conn| self.net.hang_up(node, conn));
    }

    fn set_up(&mut self, index: usize) {
        match self.setups.swap_remove(index) {
            Setup::Dial { from, to } if !self.nodes[from].running || self.linked.contains(&(to, from)) => {}
            Setup::Dial { from, to } if !self.nodes[to].running => {
                self.nodes[from].engine.rank_absent(to);
                self.tidy(from);
            }
            Setup::Dial { from, to } => {
                self.linked.insert((from, to));
                let [port, accepted] = self.link();
                self.attach(to, from, accepted);
                self.setups.push(Setup::Attach { node: from, rank: to, port });
            }
            Setup::Attach { node, rank, port } => self.attach(node, rank, port),
        }
    }

    fn attach(&mut self, node: usize, rank: usize, port: Port) {
        self.catch_up(node);
        let Node { engine, running, .. } = &mut self.nodes[node];
        match running.then(|| engine.attach_rank(rank, self.max_message_bytes)).flatten() {
            Some(conn) => self.plug_in(node, conn, port),
            None => self.net.abandon(port),
        }
    }

    /// Gives each dirty connection a turn.
    pub fn transmit(&mut self, node: usize) -> bool {
        self.catch_up(node);
        let engine = &mut self.nodes[node].engine;
        let dirty = std::mem::take(&mut engine.outbox.dirty);
        dirty.iter().for_each(|&conn| engine.transmit(&mut self.net.of(node), conn));
        self.tidy(node);
        !dirty.is_empty()
    }

    /// Passes on up to `most` bytes of a link's backlog, and lets a blocked connection use the room that it has.
    fn flush(&mut self, node: usize, conn: ConnId, most: usize) -> bool {
        let Some(port) = self.net.port(node, conn) else { return false };
        let (engine, pipe) = (&mut self.nodes[node].engine, &mut self.net.pipes[port.tx]);
        let (count, unblocked) = (pipe.backlog.min(most), engine.is_blocked(conn) && pipe.has_room());
        if count == 0 && !unblocked {
            return false;
        }
        pipe.backlog -= count;
        engine.flushed(&self.net.of(node), conn);
        if unblocked {
            engine.transmit(&mut self.net.of(node), conn);
        }
        self.tidy(node);
        true
    }

    /// Feeds the engine up to `most` bytes, or the end of the link. Returns how many, if anything happened.
    pub fn read(&mut self, node: usize, conn: ConnId, most: usize) -> Option<usize> {
        let port = self.net.port(node, conn)?;
        let (engine, pipe) = (&mut self.nodes[node].engine, &mut self.net.pipes[port.rx]);
        let mut count = most.min(pipe.readable()).min(pipe.bytes.as_slices().0.len());
        if count > 0 {
            let direct = pipe.style.resets && self.random.one_in(2);
            count = feed(engine, conn, &pipe.bytes.as_slices().0[..count], direct);
            pipe.bytes.drain(..count);
        } else if pipe.ended && pipe.bytes.is_empty() {
            engine.link_ended(conn, "it hung up");
        } else {
            return None;
        }
        self.tidy(node);
        Some(count)
    }

    /// Completes one of the reads of registered memory that a link has started.
    fn finish_fetch(&mut self, node: usize, conn: ConnId) -> bool {
        let Some(port) = self.net.port(node, conn) else { return false };
        let pipe = &mut self.net.pipes[port.rx];
        if pipe.fetches.is_empty() {
            return false;
        }
        let (id, remote, mut storage) = pipe.fetches.swap_remove(self.random.below(pipe.fetches.len()));
        if let Some(bytes) = pipe.look_at(remote) {
            storage.extend(&bytes);
            self.nodes[node].engine.fetched(conn, id, storage);
            self.tidy(node);
        }
        true
    }

    /// Says whether that gave the node something to write.
    pub fn settle(&mut self, node: usize) -> bool {
        self.catch_up(node);
        let engine = &mut self.nodes[node].engine;
        if !engine.wants_settling() && !engine.has_deadlines() {
            return false;
        }
        let (before, had_deadlines) = (self.net.written_bytes[node], engine.has_deadlines());
        engine.settle(&mut self.net.of(node), self.now);
        let outbox = &engine.outbox;
        let busy = !(outbox.dirty.is_empty() && outbox.requests.is_empty() && outbox.parts.is_empty())
            || engine.wants_settling()
            || had_deadlines != engine.has_deadlines();
        self.catch_up(node);
        busy || self.net.written_bytes[node] != before
    }

    /// One small thing happens on a running node, or in set-up.
    pub fn stir(&mut self, node: usize) {
        self.now += Duration::from_micros(1);
        let conn = ConnId::new(self.random.below(self.net.conns(node).len()));
        let most = if self.random.one_in(2) { usize::MAX } else { self.random.some_of(1 << 18) };
        match self.random.below(10) {
            0..3 => self.transmit(node),
            3..6 => self.read(node, conn, most).is_some(),
            6 | 7 => self.flush(node, conn, most) | self.finish_fetch(node, conn),
            8 => self.settle(node),
            _ if self.setups.is_empty() => false,
            _ => {
                let index = self.random.below(self.setups.len());
                self.set_up(index);
                true
            }
        };
    }

    /// Every node takes what was on its way when the round began, and answers. Says whether anything happened.
    pub fn round(&mut self) -> bool {
        let mut busy = !self.setups.is_empty();
        (0..self.setups.len()).rev().for_each(|index| self.set_up(index));
        let under_way: Vec<usize> = self.net.pipes.iter().map(|pipe| pipe.readable()).collect();
        for node in 0..self.nodes.len() {
            if !self.nodes[node].running {
                continue;
            }
            for conn in self.net.conns(node) {
                let Some(port) = self.net.port(node, conn) else { continue };
                let mut left = under_way[port.rx];
                while let Some(count) = self.read(node, conn, left) {
                    self.catch_up(node);
                    (busy, left) = (true, left - count);
                }
                busy |= self.finish_fetch(node, conn) | self.flush(node, conn, usize::MAX);
            }
            busy |= self.settle(node) | self.transmit(node);
        }
        busy
    }

    /// Runs until only time or a user can bring anything about. Returns the number of rounds.
    pub fn run_dry(&mut self) -> usize {
        let dawdles = std::mem::take(&mut self.dawdles);
        (0..self.nodes.len()).for_each(|node| self.catch_up(node));
        let rounds = (0..100_000).find(|_| !self.round()).expect("traffic never stops");
        self.dawdles = dawdles;
        rounds
    }
}

/// Hands `bytes` to the engine, or if `direct` as many as it has a place for. Returns how many it took.
pub fn feed(engine: &mut Engine, conn: ConnId, bytes: &[u8], direct: bool) -> usize {
    let Some(target) = engine.direct_target(conn, 1).filter(|_| direct) else {
        engine.receive(conn, bytes);
        return bytes.len();
    };
    let bytes = &bytes[..target.len().min(bytes.len())];
    match target {
        DirectTarget::Append(storage, _) => storage.extend(bytes),
        DirectTarget::Overwrite(place) => place[..bytes.len()].copy_from_slice(bytes),
    }
    engine.handle_direct(conn, bytes.len());
    bytes.len()
}
