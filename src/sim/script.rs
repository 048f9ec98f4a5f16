//! The collectives that a group's members call, and what each call may end with.

use std::sync::Arc;

use super::Run;
use super::cluster::Node;
use super::ledger::{Standing, contents};
use super::random::Random;
use super::users::Operation;
use crate::collectives::{Call, Kind, Member, Op, Reduction};
use crate::memory::Storage;
use crate::proto::Endpoint;
use crate::{Error, ErrorKind, Result};

const KINDS: [Kind; 8] = [
    Kind::Barrier,
    Kind::AllReduce,
    Kind::Reduce,
    Kind::Broadcast,
    Kind::AllGather,
    Kind::Gather,
    Kind::AllToAll,
    Kind::Scatter,
];

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub kind: Kind,
    pub root: usize,
    /// In elements of four bytes.
    pub len: usize,
    /// It reduces with a user's function.
    pub custom: bool,
}

impl Step {
    fn operand(&self, rank: usize) -> Vec<u32> {
        Storage::view(contents(rank, self.len * 4)).into_vec()
    }

    fn part(&self, from: usize, to: usize) -> bytes::Bytes {
        contents(from * 16 + to, self.len * 4 / (1 + (from + to) % 3))
    }

    pub fn call(&self, me: &Member) -> Call {
        let add = |sums: &mut [u32], more: &[u32]| sums.iter_mut().zip(more).for_each(|(a, b)| *a = a.wrapping_add(*b));
        let how = if self.custom { Reduction::commutative(1, add) } else { Op::Sum.into() };
        match self.kind {
            Kind::AllReduce => me.reduction(self.kind, 0, self.operand(me.rank), how),
            Kind::Reduce => me.reduction(self.kind, self.root, self.operand(me.rank), how),
            Kind::Broadcast => me.broadcast(self.root, self.operand(me.rank)),
            Kind::AllGather => Ok(me.all_gather(self.kind, self.part(me.rank, 0).into())),
            Kind::Gather => me.gather(self.root, self.part(me.rank, 0).into()),
            Kind::AllToAll => me.all_to_all((0..me.size()).map(|to| self.part(me.rank, to)).collect()),
            Kind::Scatter => me.scatter(self.root, (0..me.size()).map(|to| self.part(me.rank, to)).collect()),
            _ => Ok(me.meeting(self.kind)),
        }
        .unwrap()
    }

    pub fn is_right(&self, call: Call, rank: usize, size: usize) -> bool {
        match self.kind {
            Kind::Reduce | Kind::Gather if rank != self.root => true,
            Kind::AllReduce | Kind::Reduce => {
                let add =
                    |sums: Vec<u32>, more: Vec<u32>| sums.iter().zip(more).map(|(a, b)| a.wrapping_add(b)).collect();
                Some(call.into_vector::<u32>(size)) == (0..size).map(|rank| self.operand(rank)).reduce(add)
            }
            Kind::Broadcast => call.into_vector::<u32>(1) == self.operand(self.root),
            Kind::AllGather | Kind::Gather => {
                call.into_parts(rank).into_iter().eq((0..size).map(|it| self.part(it, 0)))
            }
            Kind::AllToAll => call.into_parts(rank).into_iter().eq((0..size).map(|from| self.part(from, rank))),
            Kind::Scatter => call.into_part(rank, size) == self.part(self.root, rank),
            _ => true,
        }
    }
}

/// What all members of a group have in common.
#[derive(Debug, Default)]
pub struct Script {
    steps: Vec<Step>,
    /// The call in which one rank differs, and that rank.
    blunder: Option<(usize, usize)>,
}

impl Script {
    /// Whether the ranks differ in this call, or in an earlier one.
    fn differs_by(&self, number: usize) -> bool {
        self.blunder.is_some_and(|(call, _)| call <= number)
    }

    pub fn any(random: &mut Random, size: usize, longest_bytes: usize) -> Script {
        let count = random.pick(&[0, 0, 1, 3, 6]);
        let shuffles = random.one_in(2);
        let step = |_| Step {
            kind: if shuffles && random.one_in(2) { Kind::Shuffle } else { random.pick(&KINDS) },
            root: random.below(size),
            len: random.some_of(longest_bytes / 4 + 1) - 1,
            custom: random.one_in(4),
        };
        let steps = (0..count).map(step).collect();
        Script {
            steps,
            blunder: (count > 0 && size > 1 && random.one_in(4)).then(|| (random.below(count), random.below(size))),
        }
    }
}

/// How far one member is.
#[derive(Debug, Default)]
pub struct Role {
    pub script: Arc<Script>,
    pub member: Option<Member>,
    started: usize,
    /// It has seen so many calls succeed, at least.
    finished: usize,
}

impl Run {
    /// Makes the end's next call, if it has one to make.
    pub fn call_collective(&mut self, end: usize) -> bool {
        let (own, role) = (&self.ledger.ends[end], &mut self.roles[end]);
        let (Some(Endpoint::Group(group)), Standing::Open, Some(me)) = (own.endpoint, own.standing, &role.member)
        else {
            return false;
        };
        let number = role.started;
        let Some(mut step) = role.script.steps.get(number).copied() else { return false };
        role.started += 1;
        if role.script.blunder == Some((number, me.rank)) {
            let others: Vec<_> = KINDS.into_iter().filter(|&kind| kind != step.kind).collect();
            step.kind = self.cluster.random.pick(&others);
        }
        let (home, call) = (own.node, (step.kind != Kind::Shuffle).then(|| step.call(me)));
        let (Node { engine, runner, .. }, links) = (&mut self.cluster.nodes[home], &mut self.cluster.net.of(home));
        let started = match call {
            Some(call) => {
                runner.start(engine, links, group, call).map(|id| self.hold(end, Operation::Collective(id, number)))
            }
            None => runner.start_shuffle(engine, links, group).map(|id| self.add_shuffle(end, number, id)),
        };
        if let Err(error) = started {
            self.cluster.tidy(home);
            self.collective_ended(end, number, Err(error));
        }
        true
    }

    pub fn collective_ended(&mut self, end: usize, number: usize, result: Result<Call>) {
        let (fellows, script) = (self.ledger.ends[end].fellows.clone(), self.roles[end].script.clone());
        let step = script.steps[number];
        match result {
            Ok(call) => {
                assert!(!script.differs_by(number), "call {number} of {script:?} succeeded");
                assert!(step.is_right(call, end - fellows.start, fellows.len()), "{step:?} gave a wrong result");
                self.roles[end].finished = self.roles[end].finished.max(number + 1);
            }
            Err(error) => {
                let justified = self.may_fail(end, number, &error);
                assert!(justified, "call {number} of {script:?} failed with {error:?} at end {end}");
            }
        }
    }

    /// Whether what the members have done accounts for `error` in the end's call with this number.
    pub fn may_fail(&self, end: usize, number: usize, error: &Error) -> bool {
        let (fellows, differs) = (&self.ledger.ends[end].fellows, self.roles[end].script.differs_by(number));
        let has_deserted = |fellow: usize| {
            let (end, role) = (&self.ledger.ends[fellow], &self.roles[fellow]);
            // A close sees its calls through, unless a firewall has made them fail.
            let abandons_calls = end.standing == Standing::Dropped || self.ledger.is_split(fellow);
            let reached = if abandons_calls { role.finished } else { role.started };
            end.killed || end.expired || (!end.stays() && (differs || reached <= number))
        };
        let seems_lost = |fellow| self.ledger.may_pass_for_lost(fellow, end);
        match error.kind() {
            ErrorKind::Mismatch => differs,
            ErrorKind::PeerLost if self.ledger.is_split(end) || fellows.clone().any(seems_lost) => true,
            ErrorKind::Closed | ErrorKind::PeerLost | ErrorKind::TimedOut => fellows.clone().any(has_deserted),
            _ => false,
        }
    }
}
