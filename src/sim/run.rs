//! One seed's run: a random cluster, and random use and misfortune.

use std::sync::Arc;
use std::time::Duration;

use super::cluster::{CLOSE_TIMEOUT, Cluster, limits};
use super::ledger::{End, Ledger, Standing};
use super::random::Random;
use super::script::{Role, Script};
use super::shuffles::ShuffleEnd;
use super::users::Pending;
use crate::collectives::{Layout, Member, Tuning};
use crate::proto::wire::{MAX_OFFERS, WINDOW_BYTES};
use crate::proto::{Endpoint, GroupId};

/// So low that short vectors reach every algorithm.
const TUNING: Tuning = Tuning {
    short_bytes: 64,
    whole_bytes: 100,
    min_block_bytes: 32,
    block_bytes: 2000,
    ring_block_bytes: 2000,
    window: 4,
    bundled_bytes: 40,
    marker_ranks: 3,
    first_board_call: 1,
    share_bytes: 256,
    shortest_read_bytes: 100,
    sharing_ranks: 4,
    cache_bytes: 8000,
};

pub struct Run {
    pub cluster: Cluster,
    pub ledger: Ledger,
    /// By end.
    pub pending: Vec<Vec<Pending>>,
    pub roles: Vec<Role>,
    pub shuffles: Vec<ShuffleEnd>,
    /// By node: the most that its cancelled receives can have given back.
    pub overdrafts: Vec<usize>,
    pub largest_cost: usize,
    pub longest_bytes: usize,
    /// Whether some receives are into lent memory. That is so for every tenth seed.
    pub lends: bool,
    pub rooms: super::rooms::Rooms,
    /// By node: the second group, from when it is begun until it is opened.
    forming: Vec<Option<GroupId>>,
    /// Nodes that end once their closes have.
    leaving: Vec<usize>,
}

/// A failure comes with what had become of each end.
impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let Cluster { firewall, stalled, nodes, now, .. } = &self.cluster;
            let running: Vec<_> = nodes.iter().map(|node| node.running).collect();
            eprintln!("at {now:?}: running {running:?}, stalled {stalled:?}, firewall {firewall:?}");
            self.ledger.ends.iter().enumerate().for_each(|(index, end)| eprintln!("  {index}: {end:?}"));
            self.shuffles.iter().for_each(|shuffle| eprintln!("  {shuffle:?}"));
        }
    }
}

impl Run {
    pub fn new(seed: u64) -> Run {
        let mut random = Random(seed);
        let size = 2 + random.below(5);
        let longest_bytes = if random.one_in(40) { 2_200_000 } else { random.pick(&[100, 100, 6000, 6000, 280_000]) };
        let any_limits = |_| {
            let eager_bytes = random.pick(&[0, 64, 4096, 256 << 10, 256 << 10]);
            limits(eager_bytes, random.pick(&[0, 3000, 40_000, 1 << 20, 256 << 20]))
        };
        let limits: Vec<_> = (0..size).map(any_limits).collect();
        let hosts = 1 + random.below(2);
        let layout = Layout::new((0..size).map(|_| random.below(hosts)).collect::<Vec<_>>(), seed.is_multiple_of(2));
        let max_message_bytes = if random.one_in(8) { longest_bytes * 3 / 4 } else { 1 << 30 };
        let firewall =
            random.one_in(8).then(|| random.below(size)).map(|one| [one, (one + 1 + random.below(size - 1)) % size]);
        let mut cluster =
            Cluster::new(random, &limits, layout, &TUNING, max_message_bytes as u64, Some(longest_bytes / 8));
        cluster.firewall = firewall;
        let (ledger, overdrafts) = (Ledger { max_message_bytes, firewall, ..Ledger::default() }, vec![0; size]);
        let (pending, roles, shuffles, leaving) = Default::default();
        let forming = vec![None; size];
        let mut run = Run {
            cluster,
            ledger,
            pending,
            roles,
            shuffles,
            overdrafts,
            lends: seed.is_multiple_of(10),
            rooms: Default::default(),
            forming,
            largest_cost: 0,
            longest_bytes,
            leaving,
        };

        run.add_ends(&(0..size).collect::<Vec<_>>(), false);
        for rank in 0..size {
            run.ledger.ends[rank].endpoint = Some(Endpoint::Group(run.cluster.nodes[rank].world));
            run.ledger.ends[rank].standing = Standing::Open;
            run.roles[rank].member = Some(Member { rank, layout: run.cluster.layout.clone(), tuning: &TUNING });
        }
        if run.cluster.random.one_in(2) {
            let members: Vec<_> = (0..size).rev().filter(|_| !run.cluster.random.one_in(4)).collect();
            run.add_ends(&members, false);
            for member in members {
                let node = &mut run.cluster.nodes[member];
                run.forming[member] = Some(node.engine.begin_group(node.world, [u64::MAX, 0]));
            }
        }
        if run.cluster.random.one_in(2) {
            run.connect_peers();
        }
        run
    }

    fn add_ends(&mut self, nodes: &[usize], is_peer: bool) {
        let fellows = self.ledger.ends.len()..self.ledger.ends.len() + nodes.len();
        let has_collectives = !is_peer && !nodes.is_empty() && self.ledger.max_message_bytes > self.longest_bytes;
        let script =
            has_collectives.then(|| Script::any(&mut self.cluster.random, nodes.len(), self.longest_bytes.min(20_000)));
        let script = Arc::new(script.unwrap_or_default());
        for &node in nodes {
            self.ledger.ends.push(End {
                node,
                fellows: fellows.clone(),
                is_peer,
                endpoint: None,
                standing: Standing::Unopened,
                killed: false,
                exited: false,
                closed_well: false,
                expired: false,
                reported: Vec::new(),
            });
            self.pending.push(Vec::new());
            self.roles.push(Role::default());
            self.roles.last_mut().unwrap().script = script.clone();
        }
    }

    fn connect_peers(&mut self) {
        let nodes = [0; 2].map(|_| self.cluster.random.below(self.cluster.nodes.len()));
        if nodes.iter().all(|node| self.cluster.is_active(*node) && !self.leaving.contains(node)) {
            self.add_ends(&nodes, true);
            for (end, conn) in self.ledger.ends.iter_mut().rev().zip(self.cluster.connect(nodes).into_iter().rev()) {
                (end.endpoint, end.standing) = (Some(Endpoint::Peer(conn)), Standing::Open);
            }
        }
    }

    /// The ends that have a handle in a process that runs, and is not stalled.
    pub fn held(&self) -> Vec<usize> {
        let is_held = |end: &End| end.endpoint.is_some() && self.cluster.is_active(end.node);
        (0..self.ledger.ends.len()).filter(|&end| is_held(&self.ledger.ends[end])).collect()
    }

    pub fn open_groups_of(&mut self, home: usize) {
        for end in 0..self.ledger.ends.len() {
            let own = &self.ledger.ends[end];
            if own.node != home || own.standing != Standing::Unopened || own.killed {
                continue;
            }
            let ranks: Vec<_> = self.ledger.ends[own.fellows.clone()].iter().map(|end| end.node).collect();
            let layout = Arc::new(self.cluster.layout.select(&ranks));
            let member = Member { rank: end - own.fellows.start, layout, tuning: &TUNING };
            let node = &mut self.cluster.nodes[home];
            let group = self.forming[home].take().expect("it was begun");
            node.engine.open_group(group, Some(&ranks));
            node.runner.open(&node.engine, group, member.clone());
            self.roles[end].member = Some(member);
            let own = &mut self.ledger.ends[end];
            (own.endpoint, own.standing) = (Some(Endpoint::Group(group)), Standing::Open);
            self.cluster.tidy(home);
        }
    }

    /// Random use. Each seed has its own mix, since a bug often needs much of one thing and none of another.
    pub fn play(&mut self) {
        let random = &mut self.cluster.random;
        self.cluster.dawdles = random.one_in(2);
        let steps = random.pick(&[40, 150, 400]);
        let (receiving, cancelling) = (random.pick(&[0, 10, 20, 30]), random.pick(&[0, 3, 15]));
        let (stirring, misfortune) = (random.pick(&[1, 4, 16]), random.pick(&[0, 1, 3, 8]));
        // A rank that is reported lost, as one behind a firewall is, and then does not answer, does count as lost.
        let stalling = if self.cluster.firewall.is_some() { 0 } else { random.pick(&[0, 0, 2]) };
        for _ in 0..steps {
            let held = self.held();
            if held.is_empty() {
                return;
            }
            let random = &mut self.cluster.random;
            let end = random.pick(&held);
            let node = self.ledger.ends[end].node;
            match random.below(100) {
                _ if random.below(steps) < misfortune => self.strike(end),
                _ if random.below(steps) < stalling => match self.cluster.stalled {
                    Some(_) => self.end_stall(),
                    None => self.begin_stall(end),
                },
                0..20 => {
                    let (tag, sync) = (random.next() % 3, random.one_in(8));
                    let (to, len) = (self.some_fellow(end), self.some_len());
                    self.send(end, to, tag, len, sync);
                }
                roll @ 20..50 if roll - 20 < receiving => self.receive_something(end),
                roll @ 50..65 if roll - 50 < cancelling && !self.pending[end].is_empty() => {
                    let index = random.below(self.pending[end].len());
                    if self.may_give_up(end, index) {
                        self.give_up(end, index);
                    }
                }
                65..80 => _ = self.poll(end),
                80..88 => _ = self.call_collective(end),
                88 => self.open_groups_of(node),
                89 if random.one_in(8) => self.flood(end),
                90 if random.one_in(4) => self.connect_peers(),
                91 => self.cluster.nodes[node].engine.audit(self.overdrafts[node]),
                92 => self.cluster.nodes[node].engine.trim(),
                93..96 => _ = self.cluster.round(),
                96 => self.cluster.now += Duration::from_millis(random.some_of(25) as u64),
                _ => self.use_shuffle(end),
            }
            for _ in 0..stirring {
                let node = self.cluster.random.below(self.cluster.nodes.len());
                if self.cluster.is_active(node) {
                    self.cluster.stir(node);
                }
            }
            self.let_leavers_go();
        }
    }

    /// Sends enough to use up the window, and now and then the offers too.
    fn flood(&mut self, end: usize) {
        let (count, len) = match self.longest_bytes {
            ..1000 if self.cluster.random.one_in(16) => (WINDOW_BYTES / 512 + MAX_OFFERS + 50, 4),
            longest => ((WINDOW_BYTES / longest + 3).min(if longest < 1000 { 20 } else { 100 }), longest),
        };
        let to = self.some_fellow(end);
        (0..count).for_each(|at| self.send(end, to, at as u64 % 3, len, false));
    }

    fn strike(&mut self, end: usize) {
        let node = self.ledger.ends[end].node;
        match self.cluster.random.below(11) {
            0..3 => self.close(end),
            3..6 => self.release(end),
            6 | 7 => {
                self.ledger.ends.iter_mut().filter(|end| end.node == node).for_each(|end| end.killed = true);
                self.cluster.stop(node);
            }
            8 | 9 => {
                self.open_groups_of(node);
                let own = self.held().into_iter().filter(|&end| self.ledger.ends[end].node == node);
                own.collect::<Vec<_>>().into_iter().for_each(|end| self.close(end));
                self.leaving.push(node);
            }
            _ => {
                self.come_to_rest();
                for end in &mut self.ledger.ends {
                    end.expired |= !end.stays() && !end.closed_well;
                }
                self.cluster.now += CLOSE_TIMEOUT;
                self.come_to_rest();
            }
        }
    }

    pub fn let_leavers_go(&mut self) -> bool {
        let Some(at) = self
            .leaving
            .iter()
            .position(|&node| self.cluster.is_active(node) && !self.cluster.nodes[node].engine.is_closing())
        else {
            return false;
        };
        let node = self.leaving.swap_remove(at);
        if self.held().into_iter().any(|end| self.ledger.ends[end].node == node && !self.shuffles_of(end).is_empty()) {
            self.ledger.exited_early.push(node);
        }
        for end in self.held() {
            if self.ledger.ends[end].node == node {
                self.poll(end);
            }
        }
        // Only a close makes sure of delivery.
        for end in self.ledger.ends.iter_mut().filter(|end| end.node == node && !end.is_peer) {
            end.killed |= end.standing == Standing::Dropped;
            end.exited = true;
        }
        self.cluster.stop(node);
        true
    }
}
