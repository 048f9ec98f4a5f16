//! Agreement among a group's survivors: the early-returning algorithm of Hérault, Bouteiller, Bosilca and others
//! ("Practical scalable consensus for pseudo-synchronous distributed systems", SC 2015). It knows nothing of connections.
//!
//! The ranks form a binary tree, numbered as a heap. Votes are combined on their way up, the root decides, and the
//! decision goes down. A rank's parent is its nearest ancestor that is not absent, or else the lowest rank that is not.
//! So when a rank dies, its children send their votes again, and their new parent asks for them.
//!
//! Invariants:
//! - A rank that has decided answers with the decision instead of with votes. So a new root that hears from all its
//!   children either learns the old root's decision, or knows that no survivor has it.
//! - Every step carries the sender's absentees, which the receiver takes over. Nothing is heard from an absentee.
//! - Votes count only if their sender had the very same absentees, so all vote anew when there is one more. The paper
//!   needs no such rule, since there a rank is never wrongly taken for dead. Here two roots could otherwise both decide.
//! - A rank that finds itself among them stops. So a rank that was wrongly taken for dead becomes so.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::proto::wire::Ballot;

/// Why a rank takes no part. Where reports differ, the later one here is the better founded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Absence {
    Failed = 1,
    Dropped = 2,
    Closed = 3,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Absentees(BTreeMap<usize, Absence>);

impl Absentees {
    /// Two bits for each rank, from the lowest bit, up to the last absentee.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.0.last_key_value().map_or(0, |(last, _)| last / 4 + 1)];
        self.iter().for_each(|(rank, absence)| bytes[rank / 4] |= (absence as u8) << (rank % 4 * 2));
        bytes
    }

    pub fn decode(bytes: &[u8], size: usize) -> Absentees {
        let all = [None, Some(Absence::Failed), Some(Absence::Dropped), Some(Absence::Closed)];
        let absence_of = |rank: usize| Some((rank, all[usize::from(bytes[rank / 4] >> (rank % 4 * 2) & 3)]?));
        Absentees((0..size.min(4 * bytes.len())).filter_map(absence_of).collect())
    }

    /// In rank order.
    pub fn iter(&self) -> impl Iterator<Item = (usize, Absence)> {
        self.0.iter().map(|(&rank, &absence)| (rank, absence))
    }

    fn contains(&self, rank: usize) -> bool {
        self.0.contains_key(&rank)
    }
}

/// What one rank tells another. Votes are bits, and are combined by "or".
#[derive(Clone, Debug)]
pub struct Step {
    pub ballot: Ballot,
    pub number: u64,
    pub votes: u64,
    pub absent: Absentees,
}

#[derive(Debug)]
pub enum Action {
    Send(usize, Step),
    /// Make sure of learning when this rank departs.
    Watch(usize),
    /// Send the step only if there is a connection. Its receiver is said to have failed, and should stop if it has not.
    Warn(usize, Step),
    Decided(Step),
    /// The others go on without this rank.
    ShutOut,
}

/// How far one agreement is.
#[derive(Debug, Default)]
struct Round {
    has_voted: bool,
    votes: u64,
    /// All that have sent votes, and so wait for the decision.
    voters: BTreeSet<usize>,
    watched: BTreeSet<usize>,
    poll: Poll,
}

/// What has happened in an agreement since the absentees last changed.
#[derive(Debug, Default)]
struct Poll {
    heard: BTreeSet<usize>,
    asked: BTreeSet<usize>,
    has_reported: bool,
}

/// One rank's part in a group's agreements, which run one after another.
#[derive(Debug)]
pub struct Consensus {
    rank: usize,
    size: usize,
    absent: Absentees,
    /// The agreement that is running, or comes next.
    number: u64,
    /// That one and the following. No rank can be further ahead, since this one's votes are needed.
    rounds: [Round; 2],
    previous: Option<Step>,
    actions: VecDeque<Action>,
}

impl Consensus {
    pub fn new(rank: usize, size: usize) -> Consensus {
        let (absent, rounds, previous, actions) = Default::default();
        Consensus { rank, size, absent, number: 0, rounds, previous, actions }
    }

    pub fn absent(&self) -> &Absentees {
        &self.absent
    }

    /// A number that changes whenever an agreement gets further.
    pub fn progress(&self) -> u64 {
        self.number << 32 | (self.absent.0.len() + self.rounds[0].voters.len()) as u64
    }

    /// Enters the next agreement. The last must have been decided.
    pub fn vote(&mut self, votes: u64) {
        self.rounds[0].has_voted = true;
        self.rounds[0].votes |= votes;
    }

    pub fn handle_absence(&mut self, rank: usize, absence: Absence) {
        if !self.absent.contains(rank) {
            self.rounds.iter_mut().for_each(|round| round.poll = Poll::default());
        }
        let known = self.absent.0.entry(rank).or_insert(absence);
        *known = absence.max(*known);
    }

    pub fn handle_step(&mut self, from: usize, step: Step) {
        match (self.absent.0.get(&from), step.absent.contains(self.rank)) {
            (None, false) => {}
            (None, true) => return self.actions.push_back(Action::ShutOut),
            (Some(Absence::Failed), false) => return self.warn(from),
            (Some(_), _) => return,
        }
        for (rank, absence) in step.absent.iter() {
            let is_news = !self.absent.contains(rank);
            self.handle_absence(rank, absence);
            if is_news && absence == Absence::Failed {
                self.warn(rank);
            }
        }
        match (step.ballot, step.number.wrapping_sub(self.number)) {
            (Ballot::Votes, ahead @ (0 | 1)) => {
                let round = &mut self.rounds[ahead as usize];
                round.voters.insert(from);
                round.poll.heard.extend((step.absent.0.len() == self.absent.0.len()).then_some(from));
                round.votes |= step.votes;
            }
            (Ballot::Votes | Ballot::Request, u64::MAX) => {
                self.actions.extend(self.previous.clone().map(|decision| Action::Send(from, decision)));
            }
            (Ballot::Decision, 0) if self.rounds[0].has_voted => self.decide(step, from),
            _ => {}
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        if self.actions.is_empty() && self.rounds[0].has_voted {
            self.advance();
        }
        self.actions.pop_front()
    }

    /// The ranks that the running agreement waits to hear from.
    pub fn awaited(&self) -> Vec<usize> {
        let silent = self.silent_children();
        if silent.is_empty() { self.parent().into_iter().collect() } else { silent }
    }

    fn step(&self, ballot: Ballot) -> Step {
        Step { ballot, number: self.number, votes: self.rounds[0].votes, absent: self.absent.clone() }
    }

    /// A step that only says that `rank` is absent.
    pub fn report(&self, rank: usize, absence: Absence) -> Step {
        Step { ballot: Ballot::Request, number: self.number, votes: 0, absent: Absentees([(rank, absence)].into()) }
    }

    fn warn(&mut self, rank: usize) {
        self.actions.push_back(Action::Warn(rank, self.report(rank, Absence::Failed)));
    }

    fn advance(&mut self) {
        let (parent, silent) = (self.parent(), self.silent_children());
        for &rank in silent.iter().chain(&parent) {
            if self.rounds[0].watched.insert(rank) {
                self.actions.push_back(Action::Watch(rank));
            }
        }
        // While nobody is absent, every rank knows its parent and needs no asking.
        for &child in silent.iter().filter(|_| !self.absent.0.is_empty()) {
            if self.rounds[0].poll.asked.insert(child) {
                self.actions.push_back(Action::Send(child, self.step(Ballot::Request)));
            }
        }
        match parent {
            _ if !silent.is_empty() => {}
            None => self.decide(self.step(Ballot::Decision), self.rank),
            Some(_) if self.rounds[0].poll.has_reported => {}
            Some(parent) => {
                self.rounds[0].poll.has_reported = true;
                self.actions.push_back(Action::Send(parent, self.step(Ballot::Votes)));
            }
        }
    }

    fn decide(&mut self, decision: Step, source: usize) {
        let following = std::mem::take(&mut self.rounds[1]);
        let mut waiting = std::mem::replace(&mut self.rounds[0], following).voters;
        waiting.extend(self.children().into_iter().chain(self.parent()));
        for rank in waiting.into_iter().filter(|&rank| rank != source && !self.absent.contains(rank)) {
            self.actions.push_back(Action::Send(rank, decision.clone()));
        }
        (self.number, self.previous) = (self.number + 1, Some(decision.clone()));
        self.actions.push_back(Action::Decided(decision));
    }

    /// `None` at the root.
    fn parent(&self) -> Option<usize> {
        let above = |&rank: &usize| rank.checked_sub(1).map(|below| below / 2);
        let ancestors = std::iter::successors(above(&self.rank), above);
        ancestors.chain(0..self.rank).find(|&rank| !self.absent.contains(rank))
    }

    fn children(&self) -> Vec<usize> {
        // The root also takes those that have no ancestor left.
        let mut open = vec![if self.parent().is_some() { self.rank } else { 0 }];
        let mut children = Vec::new();
        while let Some(rank) = open.pop() {
            if rank == self.rank || self.absent.contains(rank) {
                open.extend([2 * rank + 1, 2 * rank + 2].into_iter().filter(|&below| below < self.size));
            } else {
                children.push(rank);
            }
        }
        children
    }

    fn silent_children(&self) -> Vec<usize> {
        self.children().into_iter().filter(|child| !self.rounds[0].poll.heard.contains(child)).collect()
    }
}

#[test]
fn every_survivor_but_one_is_a_child_of_its_parent_whoever_is_absent() {
    for absent in 0..(1u32 << 10) - 1 {
        let view = |rank| {
            let mut consensus = Consensus::new(rank, 10);
            (0..10).filter(|it| absent >> it & 1 == 1).for_each(|it| consensus.handle_absence(it, Absence::Failed));
            assert_eq!(Absentees::decode(&consensus.absent.encode(), 10), consensus.absent);
            consensus
        };
        let views: Vec<_> = (0..10).filter(|it| absent >> it & 1 == 0).map(view).collect();
        let upwards: BTreeSet<_> = views.iter().filter_map(|it| Some((it.parent()?, it.rank))).collect();
        let downwards = views.iter().flat_map(|it| it.children().into_iter().map(|child| (it.rank, child))).collect();
        assert_eq!((upwards.len(), &upwards), (views.len() - 1, &downwards));
    }
}
