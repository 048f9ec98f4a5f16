//! Engines joined by simulated links: plays the parts of the reactor, of connection set-up and of the clock.
//!
//! It calls an engine only when the reactor would have a reason to, so a forgotten reason shows as a hang.

mod setup;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use slotmap::SlotMap;

use self::setup::Setup;
use super::net::Net;
use super::random::Random;
use crate::collectives::{Call, Layout, Member, Refusing, Runner, Tuning};
use crate::proto::{ConnId, Deferred, DirectTarget, Engine, GroupId, Limits, LinkAction, WaiterId};

/// Longer than any run lasts, unless it moves the clock by this much on purpose.
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(100_000_000);
pub const NEWS_PATIENCE: Duration = Duration::from_secs(1000);

/// Now and then a board's read fails, whichever rank it is from.
static SYSTEM: Refusing = Refusing(|len| len % 16 == 1);

pub fn limits(eager_bytes: usize, budget_bytes: usize) -> Limits {
    Limits { eager_bytes, budget_bytes, close_timeout: CLOSE_TIMEOUT, news_patience: NEWS_PATIENCE, heartbeat: None }
}

/// One process.
pub struct Node {
    pub engine: Engine,
    pub runner: Runner,
    pub world: GroupId,
    pub running: bool,
    /// It has armed its boards, and looks at them again only after something else has happened to it.
    is_asleep: bool,
}

impl Node {
    /// Panics unless the engine has nothing left, as it must once all handles are released and all closes have ended.
    pub fn audit_idle(&self) {
        self.engine.audit(0);
        assert!(!self.engine.has_operations() && !self.engine.is_closing(), "{:?}", self.engine.unfinished());
        assert_eq!(self.engine.census(), [0; 5], "groups, contexts, inboxes, messages or peers are left");
        assert_eq!(self.engine.next_deadline(), None, "a timer is left");
    }
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub net: Net,
    pub random: Random,
    pub now: Duration,
    pub layout: Arc<Layout>,
    pub max_message_bytes: u64,
    /// Whether each parked future has been woken.
    pub waiters: SlotMap<WaiterId, bool>,
    /// Nodes may put off what follows a call on the engine.
    pub dawdles: bool,
    /// This node keeps its links, but does nothing.
    pub stalled: Option<usize>,
    /// These two ranks refuse each other's dials.
    pub firewall: Option<[usize; 2]>,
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
        let declining = random.below(8 * limits.len());
        let shares_memory = |rank| least_capacity.is_none() || rank != declining;
        let start = |(rank, &own_limits)| {
            let (mut engine, mut runner) =
                (Engine::new(own_limits), Runner::new(shares_memory(rank).then_some(&SYSTEM)));
            let (world, local) = engine.start_job(rank, limits.len(), u64::MAX >> 16).unwrap();
            runner.open(&engine, world, Member { rank, layout: layout.clone(), tuning });
            let port = net.loopback();
            net.attach(rank, local, port);
            Node { engine, runner, world, running: true, is_asleep: false }
        };
        let nodes = limits.iter().enumerate().map(start).collect();
        let (now, waiters, dawdles, stalled, firewall, setups, linked) = Default::default();
        let mut cluster = Cluster {
            nodes,
            net,
            random,
            now,
            layout,
            max_message_bytes,
            waiters,
            dawdles,
            stalled,
            firewall,
            least_capacity,
            setups,
            linked,
        };
        (0..limits.len()).for_each(|node| cluster.tidy(node));
        cluster
    }

    pub fn is_active(&self, node: usize) -> bool {
        self.nodes[node].running && self.stalled != Some(node)
    }

    /// Does what follows any call on a node's engine, but for transmitting; or leaves that for later, as a reactor may.
    pub fn tidy(&mut self, node: usize) {
        self.nodes[node].is_asleep = false;
        self.wake(node);
        if !(self.dawdles && self.random.one_in(2)) {
            self.catch_up(node);
        }
    }

    /// Marks the futures that the engine has woken, and runs what it has deferred.
    pub fn wake(&mut self, node: usize) {
        let output = self.nodes[node].engine.output_mut();
        output.deferred.drain(..).for_each(Deferred::run);
        for waiter in output.woken.drain(..) {
            self.waiters.get_mut(waiter).into_iter().for_each(|woken| *woken = true);
        }
    }

    fn catch_up(&mut self, node: usize) {
        if !self.is_active(node) {
            return;
        }
        let Node { engine, runner, is_asleep, .. } = &mut self.nodes[node];
        *is_asleep &= engine.output().events.is_empty();
        loop {
            runner.drain(engine, &mut self.net.of(node));
            let Some(work) = runner.deferred.pop() else { break };
            if let Some(computed) = work.run() {
                runner.resume(engine, &mut self.net.of(node), computed);
            }
        }
        while let Some(action) = engine.output_mut().actions.pop_front() {
            match action {
                LinkAction::Dial(to) => {
                    self.net.dials[node] += 1;
                    self.setups.push(Setup::Dial { from: node, to });
                }
                LinkAction::HangUp(conn) => self.net.hang_up(node, conn),
            }
        }
        self.wake(node);
    }

    /// The process ends at once.
    pub fn stop(&mut self, node: usize) {
        self.nodes[node].running = false;
        self.net.conns(node).for_each(|conn| self.net.hang_up(node, conn));
    }

    /// Gives each connection that has something to say a turn, and says whether there was any.
    pub fn transmit(&mut self, node: usize) -> bool {
        self.catch_up(node);
        if !self.nodes[node].engine.wants_transmit() {
            return false;
        }
        self.nodes[node].engine.transmit(&mut self.net.of(node));
        self.tidy(node);
        true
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
        engine.handle_flushed(&self.net.of(node), conn);
        if unblocked {
            engine.handle_room(&mut self.net.of(node), conn);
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
            self.net.read_bytes[node] += count;
        } else if pipe.ended && pipe.bytes.is_empty() {
            engine.handle_link_end(conn, "it hung up");
        } else {
            return None;
        }
        self.tidy(node);
        Some(count)
    }

    /// Completes one of the registrations, or else one of the reads of registered memory, that a link has started.
    fn finish_link_work(&mut self, node: usize, conn: ConnId) -> bool {
        if let Some((id, outcome)) = self.net.of(node).finish_registration(conn) {
            self.nodes[node].engine.handle_registered(conn, id, outcome);
            self.tidy(node);
            return true;
        }
        let Some(port) = self.net.port(node, conn) else { return false };
        let pipe = &mut self.net.pipes[port.rx];
        if pipe.fetches.is_empty() {
            return false;
        }
        let (id, remote, mut storage) = pipe.fetches.swap_remove(self.random.below(pipe.fetches.len()));
        if let Some(bytes) = pipe.look_at(remote) {
            storage.extend(&bytes);
            self.nodes[node].engine.handle_fetched(conn, id, storage);
            self.tidy(node);
        }
        true
    }

    /// Tells the engine the time, if it asks for that. Says whether that left the node something to do.
    pub fn settle(&mut self, node: usize) -> bool {
        self.catch_up(node);
        let (engine, now) = (&mut self.nodes[node].engine, self.now);
        let is_due = |engine: &Engine| engine.wants_settling() || engine.next_deadline().is_some_and(|at| at <= now);
        if !is_due(engine) {
            return false;
        }
        let before = self.net.written_bytes[node];
        engine.handle_time(&mut self.net.of(node), now);
        self.nodes[node].is_asleep = false;
        let engine = &self.nodes[node].engine;
        let output = engine.output();
        let is_quiet = output.actions.is_empty() && output.events.is_empty() && output.woken.is_empty();
        let busy = !is_quiet || engine.wants_transmit() || is_due(engine);
        self.catch_up(node);
        busy || self.net.written_bytes[node] != before
    }

    /// Looks at the node's boards, unless it sleeps. Says whether that got a call further.
    fn watch_boards(&mut self, node: usize, falls_asleep: bool) -> bool {
        let (Node { engine, runner, is_asleep, .. }, links) = (&mut self.nodes[node], &mut self.net.of(node));
        if *is_asleep || !runner.watches_boards() {
            return false;
        }
        if !falls_asleep {
            runner.poll_boards(engine, links);
        } else if runner.arm_boards(engine, links) {
            *is_asleep = true;
            return false;
        }
        self.tidy(node);
        true
    }

    /// One small thing happens on an active node, or in set-up.
    pub fn stir(&mut self, node: usize) {
        self.now += Duration::from_micros(1);
        let conn = ConnId::new(self.random.below(self.net.conns(node).len()));
        let most = if self.random.one_in(2) { usize::MAX } else { self.random.some_of(1 << 18) };
        match self.random.below(12) {
            roll @ (10 | 11) => self.watch_boards(node, roll == 11),
            0..3 => self.transmit(node),
            3..6 => self.read(node, conn, most).is_some(),
            6 | 7 => self.flush(node, conn, most) | self.finish_link_work(node, conn),
            8 => self.settle(node),
            _ if self.setups.is_empty() => false,
            _ => {
                let index = self.random.below(self.setups.len());
                self.set_up(index)
            }
        };
    }

    /// Every node takes what was on its way when the round began, and answers. Says whether anything happened.
    pub fn round(&mut self) -> bool {
        let mut busy = (0..self.setups.len()).rev().fold(false, |any, index| self.set_up(index) | any);
        let under_way: Vec<usize> = self.net.pipes.iter().map(|pipe| pipe.readable()).collect();
        for node in 0..self.nodes.len() {
            if !self.is_active(node) {
                continue;
            }
            for conn in self.net.conns(node) {
                let Some(port) = self.net.port(node, conn) else { continue };
                let mut left = under_way[port.rx];
                while let Some(count) = self.read(node, conn, left) {
                    self.catch_up(node);
                    (busy, left) = (true, left - count);
                }
                busy |= self.finish_link_work(node, conn) | self.flush(node, conn, usize::MAX);
            }
            busy |= self.settle(node) | self.watch_boards(node, true) | self.transmit(node);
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

    /// Runs a collective that must succeed in the job's own group, and returns each rank's finished call.
    pub fn on_all(&mut self, call: impl Fn(&Member) -> Call) -> Vec<Call> {
        let start = |(rank, node): (usize, &mut Node)| {
            let call = call(node.runner.member(node.world));
            node.is_asleep = false;
            node.runner.start(&mut node.engine, &mut self.net.of(rank), node.world, call).unwrap()
        };
        let calls: Vec<_> = self.nodes.iter_mut().enumerate().map(start).collect();
        self.run_dry();
        assert!(self.nodes.iter().zip(&calls).all(|(node, &call)| node.runner.has_ended(call)), "it is stuck");
        self.nodes.iter_mut().zip(calls).map(|(node, call)| node.runner.collect(call).unwrap()).collect()
    }

    /// Moves the clock on to the next deadline, but by `least` to `most`. Returns by how much, if there is a deadline.
    pub fn wait(&mut self, least: Duration, most: Duration) -> Option<Duration> {
        let active = (0..self.nodes.len()).filter(|&node| self.is_active(node));
        let step = active
            .filter_map(|node| self.nodes[node].engine.next_deadline())
            .min()?
            .saturating_sub(self.now)
            .max(least)
            .min(most);
        self.now += step;
        Some(step)
    }
}

/// Hands `bytes` to the engine, or if `direct` as many as it has a place for. Returns how many it took.
pub fn feed(engine: &mut Engine, conn: ConnId, bytes: &[u8], direct: bool) -> usize {
    let Some(target) = engine.direct_target(conn, 1).filter(|_| direct) else {
        engine.handle_bytes(conn, bytes);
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
