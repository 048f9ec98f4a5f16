//! `agree` and `shrink` while ranks die, close, revoke, or cannot reach each other.

use std::time::Duration;

use super::cluster::{Cluster, NEWS_PATIENCE, Node, limits};
use super::for_seeds;
use super::random::Random;
use crate::ErrorKind;
use crate::collectives::{CallId, Kind, Layout, Purpose, Tuning};
use crate::proto::{Endpoint, GroupId};

/// Each of these has shown a fault of the engine's.
const ONCE_FAILED: [u64; 5] = [1603, 3257, 47_747, 63_771, 134_366];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Answer {
    Verdict(bool),
    /// The new group's size.
    Shrunk(usize),
}

/// What one rank's program has done so far.
#[derive(Debug, Default)]
struct User {
    /// The last is in use.
    groups: Vec<GroupId>,
    /// It closes after so many agreements.
    quota: usize,
    running: Option<CallId>,
    called: Vec<Purpose>,
    /// Each with the rank that this one has afterwards.
    answers: Vec<(Answer, usize)>,
    is_shut_out: bool,
    is_closing: bool,
    was_killed: bool,
}

struct Play {
    cluster: Cluster,
    /// For each agreement, whether it is a shrink.
    shrinks: Vec<bool>,
    users: Vec<User>,
}

impl Play {
    fn new(seed: u64) -> Play {
        let mut random = Random(seed);
        let size = if random.one_in(8) { 1 + random.below(24) } else { 2 + random.below(7) };
        let shrinks: Vec<_> = (0..=random.below(3)).map(|_| random.one_in(2)).collect();
        let (limits, layout) = (vec![limits(1000, 10_000); size], Layout::new(0..size, false));
        let mut cluster = Cluster::new(Random(random.next()), &limits, layout, &Tuning::DEFAULT, 1000, Some(0));
        if size > 3 && random.one_in(6) {
            let first = random.below(size);
            cluster.firewall = Some([first, (first + 1 + random.below(size - 1)) % size]);
        }
        if random.one_in(2) {
            cluster.run_dry();
        }
        cluster.dawdles = random.one_in(2);
        let user = |node: &Node| {
            let quota = if random.one_in(12) { random.below(shrinks.len()) } else { shrinks.len() };
            User { groups: vec![node.world], quota, ..User::default() }
        };
        Play { users: cluster.nodes.iter().map(user).collect(), cluster, shrinks }
    }

    /// Takes the rank's next step, and says whether it had one.
    fn act(&mut self, rank: usize) -> bool {
        let (Cluster { nodes, net, random, .. }, user) = (&mut self.cluster, &mut self.users[rank]);
        let (node, links, group) = (&mut nodes[rank], &mut net.of(rank), *user.groups.last().unwrap());
        let (engine, runner) = (&mut node.engine, &mut node.runner);
        match user.running {
            _ if !node.running => return false,
            Some(call) if !runner.has_ended(call) => return false,
            Some(call) => match (runner.collect(call), user.running.take()) {
                (Ok(call), _) if self.shrinks[user.answers.len()] => {
                    let shrunk = call.into_group();
                    user.answers.push((Answer::Shrunk(runner.member(shrunk).size()), runner.member(shrunk).rank));
                    user.groups.push(shrunk);
                    if random.one_in(2) {
                        engine.close(links, Endpoint::Group(group));
                    }
                }
                (Ok(call), _) => user.answers.push((Answer::Verdict(call.into_verdict().0), runner.member(group).rank)),
                (Err(error), _) => {
                    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
                    user.is_shut_out = true;
                }
            },
            None if user.is_closing => {
                if !user.groups.iter().all(|&group| engine.close_result(Endpoint::Group(group)).is_some()) {
                    return false;
                }
                self.cluster.stop(rank);
            }
            None if user.is_shut_out || user.answers.len() == user.quota => {
                user.groups.iter().for_each(|&group| engine.close(links, Endpoint::Group(group)));
                user.is_closing = true;
            }
            None => {
                // The ranks have come differently far with their collectives.
                for _ in 0..random.below(3) {
                    let _ = runner.start(engine, links, group, runner.member(group).meeting(Kind::Barrier));
                }
                if random.one_in(5) {
                    engine.revoke(group);
                }
                let vote = if random.one_in(6) { Purpose::No } else { Purpose::Yes };
                user.called.push(if self.shrinks[user.answers.len()] { Purpose::Shrink } else { vote });
                user.running = runner.start_agreement(engine, group, *user.called.last().unwrap()).ok();
                user.is_shut_out = user.running.is_none();
            }
        }
        self.cluster.tidy(rank);
        true
    }

    fn play(&mut self) {
        let (size, random) = (self.users.len(), &mut self.cluster.random);
        let steps = random.some_of(4000 * size);
        let kills: Vec<_> = (0..random.below(4)).map(|_| random.below(steps + 1)).collect();
        for step in 0..=steps {
            let rank = self.cluster.random.below(size);
            if kills.contains(&step) {
                // The lowest ranks are the roots, whose deaths are the hardest.
                let lowest = (0..size).find(|&rank| self.cluster.is_active(rank));
                let victim = lowest.filter(|_| self.cluster.random.one_in(2)).unwrap_or(rank);
                self.users[victim].was_killed |= self.cluster.is_active(victim);
                self.cluster.stop(victim);
            } else if self.cluster.is_active(rank) && !(self.cluster.random.one_in(8) && self.act(rank)) {
                self.cluster.stir(rank);
            }
        }
        let mut waits = 0;
        while self.cluster.nodes.iter().any(|node| node.running) {
            let is_busy = self.cluster.run_dry() > 0;
            if !(0..size).fold(is_busy, |any, rank| self.act(rank) | any) {
                waits += 1;
                let has_deadline = self.cluster.wait(Duration::from_millis(waits * waits), NEWS_PATIENCE).is_some();
                assert!(has_deadline && waits < 1000, "the ranks hang: {}", self.describe());
            }
        }
    }

    fn describe(&self) -> String {
        let line = |(rank, (user, node)): (usize, (&User, &Node))| {
            let waits = node.running.then(|| (node.engine.unfinished(), node.runner.unfinished(&node.engine)));
            format!("\n{rank}: {user:?}, lost {:?}, waits {waits:?}", node.engine.lost(node.world))
        };
        let lines: String = self.users.iter().zip(&self.cluster.nodes).enumerate().map(line).collect();
        format!("shrinks {:?}, firewall {:?}{lines}", self.shrinks, self.cluster.firewall)
    }

    fn judge(&self) {
        let is_walled = |rank: &usize| self.cluster.firewall.is_some_and(|pair| pair.contains(rank));
        let fair = (0..self.users.len()).filter(|rank| !is_walled(rank) && !self.users[*rank].was_killed);
        let fair: Vec<_> = fair.map(|rank| &self.users[rank]).collect();
        assert!(
            fair.iter().all(|user| user.answers.len() == user.quota),
            "a survivor has no answer: {}",
            self.describe()
        );
        for number in 0..self.shrinks.len() {
            let survivors: Vec<_> = fair.iter().filter(|user| user.quota > number).collect();
            let Some(&(answer, _)) = survivors.first().map(|user| &user.answers[number]) else { continue };
            let context = || format!("agreement {number}: {}", self.describe());
            // Even a rank that has died since must have had the same answer.
            let unwalled = self.users.iter().enumerate().filter(|(rank, _)| !is_walled(rank));
            let mut answers = unwalled.filter_map(|(_, user)| user.answers.get(number));
            assert!(answers.all(|it| it.0 == answer), "answers differ in {}", context());
            assert!(survivors.is_sorted_by(|a, b| a.answers[number].1 < b.answers[number].1), "{}", context());
            let calls: Vec<_> = self.users.iter().filter_map(|user| user.called.get(number)).collect();
            let is_valid = match answer {
                Answer::Verdict(true) => survivors.iter().all(|user| user.called[number] == Purpose::Yes),
                Answer::Verdict(false) => calls.contains(&&Purpose::No),
                Answer::Shrunk(size) => (survivors.len()..=calls.len()).contains(&size),
            };
            assert!(is_valid, "{answer:?} is wrong in {}", context());
        }
    }
}

#[test]
fn survivors_get_the_same_answers_whoever_dies_and_whenever() {
    for_seeds((0..500).chain(ONCE_FAILED), |seed| {
        let mut play = Play::new(seed);
        play.play();
        play.judge();
    });
}
