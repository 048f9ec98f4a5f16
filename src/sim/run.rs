//! One seed's run: a random cluster, random use and misfortune, and then a winding down that everything must survive.

use std::sync::Arc;
use std::time::Duration;

use super::cluster::Cluster;
use super::ledger::{End, Ledger, Standing};
use super::random::Random;
use super::script::{Role, Script};
use super::users::{Operation, Pending};
use crate::collectives::{Layout, Member, Tuning};
use crate::proto::wire::{MAX_OFFERS, WINDOW_BYTES};
use crate::proto::{Endpoint, Limits, Sink};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(3600);
/// So low that short vectors reach every algorithm.
const TUNING: Tuning = Tuning {
    short_bytes: 64,
    min_block_bytes: 32,
    block_bytes: 2000,
    ring_block_bytes: 2000,
    window: 4,
    bundled_bytes: 40,
};

pub struct Run {
    pub cluster: Cluster,
    pub ledger: Ledger,
    /// By end.
    pub pending: Vec<Vec<Pending>>,
    pub roles: Vec<Role>,
    /// By node: the most that its cancelled receives can have given back.
    pub overdrafts: Vec<usize>,
    pub largest_cost: usize,
    pub longest_bytes: usize,
    /// Nodes that end once their closes have.
    leaving: Vec<usize>,
}

impl Run {
    pub fn new(seed: u64) -> Run {
        let mut random = Random(seed);
        let size = 2 + random.below(5);
        let longest_bytes = if random.one_in(40) { 2_200_000 } else { random.pick(&[100, 100, 6000, 6000, 280_000]) };
        let mut limits = |_| Limits {
            eager_bytes: random.pick(&[0, 64, 4096, 256 << 10, 256 << 10]),
            budget_bytes: random.pick(&[0, 3000, 40_000, 1 << 20, 256 << 20]),
            close_timeout: CLOSE_TIMEOUT,
        };
        let limits: Vec<_> = (0..size).map(&mut limits).collect();
        let layout = Layout::new((0..size).map(|_| random.below(2)).collect::<Vec<_>>(), seed.is_multiple_of(2));
        let max_message_bytes = if random.one_in(8) { longest_bytes * 3 / 4 } else { 1 << 30 };
        let cluster = Cluster::new(random, &limits, layout, &TUNING, max_message_bytes as u64, Some(longest_bytes / 8));
        let (ledger, overdrafts) = (Ledger { max_message_bytes, ..Ledger::default() }, vec![0; size]);
        let (pending, roles, leaving) = Default::default();
        let mut run = Run { cluster, ledger, pending, roles, overdrafts, largest_cost: 0, longest_bytes, leaving };

        run.add_ends(&(0..size).collect::<Vec<_>>(), false);
        for rank in 0..size {
            run.ledger.ends[rank].endpoint = Some(Endpoint::Scope(run.cluster.nodes[rank].world));
            run.ledger.ends[rank].standing = Standing::Open;
            run.roles[rank].member = Some(Member { rank, layout: run.cluster.layout.clone(), tuning: &TUNING });
        }
        if run.cluster.random.one_in(2) {
            let members: Vec<_> = (0..size).rev().filter(|_| !run.cluster.random.one_in(4)).collect();
            run.add_ends(&members, false);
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
        if nodes.iter().all(|node| self.cluster.nodes[*node].running && !self.leaving.contains(node)) {
            self.add_ends(&nodes, true);
            for (end, conn) in self.ledger.ends.iter_mut().rev().zip(self.cluster.connect(nodes).into_iter().rev()) {
                (end.endpoint, end.standing) = (Some(Endpoint::Peer(conn)), Standing::Open);
            }
        }
    }

    /// The ends that have a handle in a running process.
    fn held(&self) -> Vec<usize> {
        let is_held = |end: &End| end.endpoint.is_some() && self.cluster.nodes[end.node].running;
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
            let scope = node.engine.open_scope(node.world, [1, 0], Some(&ranks));
            node.runner.open(scope, member.clone());
            self.roles[end].member = Some(member);
            let own = &mut self.ledger.ends[end];
            (own.endpoint, own.standing) = (Some(Endpoint::Scope(scope)), Standing::Open);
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
                0..20 => {
                    let (tag, sync) = (random.next() % 3, random.one_in(8));
                    let (to, len) = (self.some_fellow(end), self.some_len());
                    self.send(end, to, tag, len, sync);
                }
                roll @ 20..50 if roll - 20 < receiving => self.receive_something(end),
                roll @ 50..65 if roll - 50 < cancelling && !self.pending[end].is_empty() => {
                    let index = random.below(self.pending[end].len());
                    self.give_up(end, index);
                }
                65..80 => _ = self.poll(end),
                80..88 => _ = self.call_collective(end),
                88 => self.open_groups_of(node),
                89 if random.one_in(8) => self.flood(end),
                90 if random.one_in(4) => self.connect_peers(),
                91 => self.cluster.nodes[node].engine.audit(self.overdrafts[node]),
                92 => self.cluster.nodes[node].engine.trim(),
                93..96 => _ = self.cluster.round(),
                _ => {}
            }
            for _ in 0..stirring {
                let node = self.cluster.random.below(self.cluster.nodes.len());
                if self.cluster.nodes[node].running {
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

    fn let_leavers_go(&mut self) -> bool {
        let Some(at) = self.leaving.iter().position(|&node| !self.cluster.nodes[node].engine.has_deadlines()) else {
            return false;
        };
        let node = self.leaving.swap_remove(at);
        for end in self.held() {
            if self.ledger.ends[end].node == node {
                self.poll(end);
            }
        }
        // Only a close makes sure of delivery.
        for end in self.ledger.ends.iter_mut().filter(|end| end.node == node && !end.is_peer) {
            end.killed |= end.standing == Standing::Dropped;
        }
        self.cluster.stop(node);
        true
    }

    /// Lets all happen that needs no new call and no close timeout, and checks what must hold then.
    fn come_to_rest(&mut self) {
        (0..self.cluster.nodes.len()).for_each(|node| self.open_groups_of(node));
        // An absent rank takes a moment to count as gone, and only then may the next one be found absent.
        let mut quiet_waits = 0;
        while quiet_waits < 2 {
            let busy = self.cluster.run_dry() > 0;
            let resolved = self.held().into_iter().fold(false, |any, end| self.poll(end) | any);
            if busy | resolved | self.let_leavers_go() {
                quiet_waits = 0;
            } else if self.cluster.nodes.iter().any(|node| node.running && node.engine.has_deadlines()) {
                self.cluster.now += Duration::from_secs(1);
                quiet_waits += 1;
            } else {
                break;
            }
        }
        for (index, node) in self.cluster.nodes.iter().enumerate().filter(|(_, node)| node.running) {
            node.engine.audit(self.overdrafts[index]);
            assert!(!node.engine.neglects_an_offer(), "a send waits though the receiver's budget has room");
            for conn in self.cluster.net.conns(index) {
                let Some(port) = self.cluster.net.port(index, conn) else { continue };
                let (other, other_conn) = self.cluster.net.pipes[port.rx].writer.expect("a hang-up is noticed");
                let ours = node.engine.credit(conn).expect("a live link has an open connection");
                let theirs = self.cluster.nodes[other].engine.credit(other_conn).expect("at both ends");
                assert_eq!([ours[0].0 + theirs[0].1, ours[1].0 + theirs[1].1], [WINDOW_BYTES; 2], "credit is lost");
            }
        }
    }

    /// Those who stay make their remaining calls and read all there is; then everybody closes.
    pub fn wind_down(&mut self) {
        self.cluster.dawdles = false;
        self.come_to_rest();
        let waiting = self.held().into_iter().flat_map(|end| &self.pending[end]).filter_map(|future| {
            if let Operation::Receive(_, receive) = future.operation { Some(receive) } else { None }
        });
        self.ledger.check_order(&waiting.collect::<Vec<_>>());
        let staying: Vec<_> = self.held().into_iter().filter(|&end| self.ledger.ends[end].stays()).collect();
        for &end in &staying {
            while self.call_collective(end) {}
        }
        self.read_everything(&staying);
        self.ledger.check_delivery();
        self.ledger.check_order(&[]);
        for end in self.held() {
            let is_justified = |future: &&Pending| match future.operation {
                Operation::Receive(_, receive) => self.ledger.may_wait(receive),
                _ => false,
            };
            let stuck = self.pending[end].iter().find(|future| !is_justified(future));
            assert!(stuck.is_none(), "{stuck:?} never ends at {:?}", self.ledger.ends[end]);
        }
        staying.iter().for_each(|&end| self.check_losses_were_reported(end));

        staying.iter().for_each(|&end| self.close(end));
        self.come_to_rest();
        for end in self.held() {
            assert!(self.pending[end].is_empty(), "{:?} outlives the close", self.pending[end]);
            self.release(end);
        }
        self.come_to_rest();
        for node in self.cluster.nodes.iter().filter(|node| node.running) {
            node.engine.audit_idle();
            assert_eq!(node.engine.early_notices(), 0);
        }
        assert!(self.cluster.net.pipes.iter().all(|pipe| pipe.registered.is_empty()), "memory stays registered");
    }

    /// Posts a receive for every message that may still come, and for every loss that may be reported.
    fn read_everything(&mut self, staying: &[usize]) {
        loop {
            let received = |ledger: &Ledger| ledger.sent.iter().filter(|sent| sent.receive.is_some()).count();
            let before = received(&self.ledger);
            for &end in staying {
                let unread = self.ledger.sent.iter().filter(|it| it.to == end && it.receive.is_none() && !it.void);
                let own = &self.ledger.ends[end];
                let losses = self.ledger.ends[own.fellows.clone()].iter().filter(|end| !end.stays()).count();
                let (count, from) = (unread.count() + losses, own.is_peer.then(|| self.some_fellow(end)));
                (0..count).for_each(|_| self.receive(end, from, [0, 0], Sink::Fresh));
            }
            self.come_to_rest();
            if received(&self.ledger) == before {
                return;
            }
        }
    }

    /// A loss that any remaining member saw for itself is reported to all of them.
    fn check_losses_were_reported(&self, end: usize) {
        let (ends, own) = (&self.ledger.ends, &self.ledger.ends[end]);
        for lost in own.fellows.clone().filter(|_| !own.is_peer) {
            let victim = &ends[lost];
            let saw_it =
                |witness: &End| witness.stays() && self.cluster.nodes[witness.node].engine.has_heard(victim.node);
            let is_lost = !victim.stays() && victim.standing != Standing::Closed;
            if is_lost && ends[own.fellows.clone()].iter().any(saw_it) {
                assert!(own.reported.contains(&lost), "{own:?} never heard of the loss of {victim:?}");
            }
        }
    }
}
