//! Runs a group's [`Consensus`] over the job's connections.
//!
//! A rank that acted on a decision at once, and then left or died, might take the last copy along, and the others would
//! decide anew. So a second agreement follows each: once that *confirmation* is decided, every survivor has the first
//! decision. Only then does the caller get it.

use std::collections::VecDeque;

use super::consensus::{Absence, Action, Consensus, Step};
use super::group::{Departure, Group};
use super::groups::{Job, Lower};
use super::membership::Standing;
use crate::proto::ids::GroupId;
use crate::proto::output::{Decision, Event, Notice, Output};
use crate::proto::wire::{Frame, Leaving};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
enum Phase {
    Idle,
    Deciding,
    /// With the decision. The ranks that it says have failed are cut off only when all survivors know that, since one that
    /// still lives would otherwise report those who cut it off to those who do not.
    Confirming(Step),
    /// This rank is closing, but cannot leave before its collectives have ended. Those may wait for ranks that are in an
    /// agreement, so it has told them to do without it.
    Resigned,
    /// This rank takes no further part.
    Over(Error),
}

#[derive(Debug)]
pub struct Agreements {
    pub consensus: Consensus,
    phase: Phase,
    /// This rank's votes in the agreements that were called and have not begun.
    queued: VecDeque<u64>,
}

impl Agreements {
    fn unfinished(&self) -> usize {
        self.queued.len() + usize::from(matches!(self.phase, Phase::Deciding | Phase::Confirming(_)))
    }
}

impl Departure {
    pub fn absence(&self) -> Absence {
        match self {
            Departure::Left(Leaving::Closed) => Absence::Closed,
            Departure::Left(Leaving::Dropped | Leaving::GaveUp) => Absence::Dropped,
            Departure::Failed(_) => Absence::Failed,
        }
    }
}

impl Group {
    /// They are made on first use.
    pub fn agreements(&mut self) -> &mut Agreements {
        self.agreements.get_or_insert_with(|| {
            let mut consensus = Consensus::new(self.rank, self.members.len());
            for (&job_rank, departure) in &self.gone {
                self.members
                    .rank_of(job_rank)
                    .into_iter()
                    .for_each(|it| consensus.handle_absence(it, departure.absence()));
            }
            Box::new(Agreements { consensus, phase: Phase::Idle, queued: VecDeque::new() })
        })
    }

    /// Whether an agreement or its confirmation has yet to end.
    pub fn is_agreeing(&self) -> bool {
        self.agreements.as_ref().is_some_and(|it| it.unfinished() > 0)
    }

    /// The ranks that an agreement or its confirmation waits to hear from.
    pub fn awaited_voters(&self) -> Vec<usize> {
        self.agreements.as_ref().filter(|_| self.is_agreeing()).map_or_else(Vec::new, |it| it.consensus.awaited())
    }

    /// Fails the agreements that were called, and all later ones.
    pub fn fail_agreements(&mut self, out: &mut Output, id: GroupId, error: &Error) {
        let agreements = self.agreements();
        let count = agreements.unfinished();
        (agreements.phase, agreements.queued) = (Phase::Over(error.clone()), VecDeque::new());
        out.events.extend((0..count).map(|_| (id, Event::Agreed(Err(error.clone())))));
    }

    /// The members that are known or agreed to be lost, in rank order.
    pub fn lost(&self) -> Vec<usize> {
        let is_lost = |&(_, absence): &(usize, Absence)| absence != Absence::Closed;
        let known =
            self.gone.iter().filter_map(|(&job_rank, it)| Some((self.members.rank_of(job_rank)?, it.absence())));
        let mut lost: Vec<_> = match &self.agreements {
            Some(agreements) => agreements.consensus.absent().iter().filter(is_lost).map(|it| it.0).collect(),
            None => known.filter(is_lost).map(|it| it.0).collect(),
        };
        lost.sort_unstable();
        lost
    }

    /// What a member is told that may not know of this rank's resignation.
    pub fn resignation(&self) -> Option<Frame> {
        let agreements = self.agreements.as_ref().filter(|it| matches!(it.phase, Phase::Resigned))?;
        Some(self.frame_of(agreements.consensus.report(self.rank, Absence::Closed)))
    }

    fn frame_of(&self, Step { ballot, number, votes, absent }: Step) -> Frame {
        Frame::Agree { context: self.wire, ballot, number, votes, absent: absent.encode() }
    }
}

impl Job {
    /// Starts the group's next agreement. An [`Event::Agreed`] follows for each, in call order.
    pub fn agree(&mut self, lower: &mut Lower<'_>, id: GroupId, votes: u64) -> Result<()> {
        let group = &mut self.groups[id];
        if group.closing.is_some() {
            return Err(group.closed_error());
        }
        match group.agreements() {
            Agreements { phase: Phase::Over(error), .. } => return Err(error.clone()),
            Agreements { queued, .. } => queued.push_back(votes),
        }
        lower.conns.out().notices.push_back(Notice::Agreement(id));
        Ok(())
    }

    /// Counts this rank out of the group's later agreements, unless that has happened.
    pub(super) fn resign(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        if let phase @ Phase::Idle = &mut self.groups[id].agreements().phase {
            *phase = Phase::Resigned;
            let frame = self.groups[id].resignation().expect("it has just resigned");
            self.member_conns(id).into_iter().for_each(|conn| lower.conns.post(conn, &frame));
        }
    }

    /// Each rank that some group's agreement waits to hear from.
    pub fn awaited_voters(&self) -> impl Iterator<Item = (GroupId, usize)> {
        self.groups.iter().flat_map(|(id, group)| group.awaited_voters().into_iter().map(move |rank| (id, rank)))
    }

    /// Takes the next steps of the group's agreements, if it has any.
    pub fn advance_agreements(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        while let Some(group) = self.groups.get_mut(id)
            && let Some(agreements) =
                group.agreements.as_mut().filter(|it| !matches!(it.phase, Phase::Resigned | Phase::Over(_)))
        {
            if let Some(error) = &self.abandoned {
                group.fail_agreements(lower.conns.out(), id, error);
                break;
            }
            if let Phase::Idle = agreements.phase
                && let Some(votes) = agreements.queued.pop_front()
            {
                agreements.consensus.vote(votes);
                agreements.phase = Phase::Deciding;
            }
            let Some(action) = agreements.consensus.next_action() else { break };
            self.act(lower, id, action);
        }
        lower.conns.out().notices.push_back(Notice::Closing(id));
    }

    fn act(&mut self, lower: &mut Lower<'_>, id: GroupId, action: Action) {
        let group = &self.groups[id];
        match action {
            Action::Watch(rank) => self.contact(lower, id, rank, None),
            Action::Warn(rank, _)
                if !matches!(self.membership.standing(group.members.job_rank(rank)), Standing::Connected) => {}
            Action::Send(rank, step) | Action::Warn(rank, step) => {
                self.contact(lower, id, rank, Some(group.frame_of(step)))
            }
            Action::Decided(decision) => self.on_decided(lower, id, decision),
            Action::ShutOut => {
                let text = "this rank was shut out of the job: another had lost touch with it, so all do without it";
                self.abandon(lower, &Error::new(ErrorKind::PeerLost, text));
            }
        }
    }

    fn on_decided(&mut self, lower: &mut Lower<'_>, id: GroupId, decision: Step) {
        let (members, agreements) = (self.groups[id].members.clone(), self.groups[id].agreements());
        let Phase::Confirming(Step { votes, absent, .. }) = std::mem::replace(&mut agreements.phase, Phase::Idle)
        else {
            agreements.phase = Phase::Confirming(decision);
            return agreements.consensus.vote(0);
        };
        let decision = Decision { votes, absent: absent.iter().map(|(rank, _)| rank).collect() };
        lower.conns.out().events.push_back((id, Event::Agreed(Ok(decision))));
        let failed = absent.iter().filter(|it| it.1 == Absence::Failed).map(|(rank, _)| members.job_rank(rank));
        self.with_membership(lower, |membership, conns| failed.for_each(|it| membership.shut_out(conns, it)));
    }
}
