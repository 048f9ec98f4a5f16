//! How each group learns that a member has left or is lost, and whom it watches to learn that.

use super::group::{Departure, Life, Role};
use super::groups::{Job, Lower};
use super::membership::{Change, Membership, Standing, Verdict};
use super::records::Stage;
use crate::proto::connection::Connections;
use crate::proto::ids::{ConnId, GroupId};
use crate::proto::output::{Deferred, Event, Notice};
use crate::proto::wire::{Leaving, Refusal, context};
use crate::{Error, ErrorKind};

impl Job {
    /// Changes the membership, and lets the groups act on what follows from that.
    pub fn with_membership<T>(
        &mut self,
        lower: &mut Lower<'_>,
        change: impl FnOnce(&mut Membership, &mut Connections) -> T,
    ) -> T {
        let result = change(&mut self.membership, lower.conns);
        while let Some(change) = self.membership.pop_change() {
            let (job_rank, groups) = match change {
                Change::Revoked { context, rank } => {
                    self.on_revoked(lower, context, rank);
                    continue;
                }
                Change::Gone(rank) | Change::Absent(rank) => (rank, self.groups.keys().collect()),
                Change::Dropped { context, rank } => (rank, Vec::from_iter(self.by_wire.get(&context).copied())),
            };
            groups.into_iter().for_each(|id| self.apply_knowledge(lower, id, job_rank));
            if let (Change::Gone(_), Some(conn)) = (change, self.membership.existing_conn(job_rank)) {
                self.end_connection(lower, conn, job_rank);
            }
        }
        result
    }

    /// Makes an open group act on what the membership knows of `job_rank`.
    pub(super) fn apply_knowledge(&mut self, lower: &mut Lower<'_>, id: GroupId, job_rank: u32) {
        let group = &self.groups[id];
        if group.life == Life::Forming
            || job_rank == self.membership.rank()
            || group.members.rank_of(job_rank).is_none()
        {
            return;
        }
        let has_left = |stage| stage == Stage::LeftAll || (stage == Stage::LeftWorld && group.wire == context::WORLD);
        match (self.membership.drop_of(group.wire, job_rank), self.membership.standing(job_rank)) {
            // Its last messages may still be on the way, and its own word comes behind them.
            (Some(calls), Standing::Connected) => {
                self.halt(lower, id, calls, group.explain(job_rank, &Departure::Left(Leaving::Dropped)));
            }
            (Some(calls), _) => self.on_left(lower, id, job_rank, Leaving::Dropped, calls),
            (None, Standing::Absent(_)) if has_left(self.membership.stage(job_rank)) => {
                self.depart(lower, id, job_rank, Departure::Left(Leaving::Closed));
            }
            (None, Standing::Absent(_)) => self.keep_watch(lower, id, job_rank),
            (None, Standing::Gone(verdict)) if has_left(verdict.stage) => {
                self.depart(lower, id, job_rank, Departure::Left(Leaving::Closed));
            }
            (None, Standing::Gone(verdict)) if !group.gone.contains_key(&job_rank) => {
                let Verdict { stage, ref error, witnessed } = **verdict;
                // One that had closed the job's own group may well have closed this one too, out of our sight. The
                // collectives that need it still fail.
                let halts = error.kind() == ErrorKind::PeerLost && (witnessed || stage == Stage::Present);
                let departure = Departure::Failed(error.clone());
                let error = group.explain(job_rank, &departure);
                self.depart(lower, id, job_rank, departure);
                if halts {
                    self.halt(lower, id, 0, error);
                }
            }
            _ => {}
        }
    }

    fn end_connection(&mut self, lower: &mut Lower<'_>, conn: ConnId, job_rank: u32) {
        let Standing::Gone(verdict) = self.membership.standing(job_rank) else { return };
        let failure = (verdict.stage < Stage::LeftAll).then(|| verdict.error.clone());
        lower.conns.out().deferred.push(Deferred::LogEnd(format!("rank {job_rank}"), failure));
        lower.inbound.end_connection(lower.conns, conn);
        lower.conns.fail_all(conn, |wire| self.send_error(job_rank, wire, Refusal::Closed));
        for group in self.groups.values().filter(|group| group.life == Life::Delivering) {
            lower.conns.out().notices.push_back(Notice::Drained(conn, group.wire));
        }
    }

    /// The error for a send in a context on the wire whose receiver is gone, or has refused it.
    pub fn send_error(&self, job_rank: u32, wire: u64, why: Refusal) -> Error {
        let how = if why == Refusal::Dropped { Leaving::Dropped } else { Leaving::Closed };
        match self.group_on_wire(wire).map(|id| &self.groups[id]) {
            Some(group) => group
                .revocation()
                .or_else(|| group.departure_error(job_rank))
                .unwrap_or_else(|| group.explain(job_rank, &Departure::Left(how))),
            None => Error::new(ErrorKind::Closed, "this rank has closed the group"),
        }
    }

    /// Nothing new will come from a member.
    pub(super) fn depart(&mut self, lower: &mut Lower<'_>, id: GroupId, job_rank: u32, departure: Departure) {
        let group = &mut self.groups[id];
        let Some(rank) = group.members.rank_of(job_rank).filter(|_| !group.gone.contains_key(&job_rank)) else {
            return;
        };
        let error = group.explain(job_rank, &departure);
        if let Some(agreements) = &mut group.agreements {
            agreements.consensus.handle_absence(rank, departure.absence());
            lower.conns.out().notices.push_back(Notice::Agreement(id));
        }
        group.gone.insert(job_rank, departure);
        if group.life == Life::Forming {
            return;
        }
        for context in group.contexts() {
            let inbox = lower.inbound.context(context).inbox(rank);
            inbox.into_iter().for_each(|inbox| lower.inbound.end_inbox(lower.conns, inbox, &error));
        }
        if let Some(conn) = self.membership.existing_conn(job_rank) {
            lower.conns.fail_queued(conn, &group.wires(false), &error);
        }
        if let Role::Shuffles { parent, .. } = group.role {
            return lower.conns.out().events.push_back((parent, Event::Departed(rank)));
        }
        if group.window_of.is_some() {
            lower.conns.out().events.push_back((id, Event::Departed(rank)));
        }
        if error.kind() != ErrorKind::Closed {
            lower.inbound.note_death(group.messages, rank, error.clone());
        }
        if group.gone.len() + 1 == group.members.len() {
            let deserted = group.named(Error::new(ErrorKind::Closed, "every other rank has left the group"));
            lower
                .inbound
                .note_deserted(group.messages, if group.gone.len() == 1 { deserted.with_rank(rank) } else { deserted });
        }
        self.keep_watch(lower, id, job_rank);
    }

    /// An any-source receive must end when the last other member has left, and only members that are connected say so.
    /// So while one waits, the group stays connected to some member that is still there.
    #[inline]
    pub fn watch_members(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        if !self.groups[id].watch.1 {
            self.watch_next_member(lower, id);
        }
    }

    pub(super) fn watch_next_member(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        let group = &mut self.groups[id];
        let size = group.members.len();
        group.watch.1 = true;
        while group.watch.0 < size && group.life == Life::Open && group.collectives().is_some() {
            let next = group.members.job_rank((group.rank + group.watch.0) % size);
            if !group.gone.contains_key(&next) && !self.membership.is_unreachable(next) {
                self.membership.connect(lower.conns, next);
                return;
            }
            group.watch.0 += 1;
        }
    }

    /// Moves the watch on if it was on `job_rank`, which has left or is absent.
    pub(super) fn keep_watch(&mut self, lower: &mut Lower<'_>, id: GroupId, job_rank: u32) {
        let group = &mut self.groups[id];
        if group.members.job_rank((group.rank + group.watch.0) % group.members.len()) == job_rank {
            group.watch.1 = false;
            if lower.inbound.context(group.messages).any_source_queues().iter().any(|queue| !queue.is_empty()) {
                self.watch_next_member(lower, id);
            }
        }
    }

    /// The connections that exist to the other members.
    pub(super) fn member_conns(&self, id: GroupId) -> Vec<ConnId> {
        let others = self.groups[id].members.job_ranks().filter(|&job_rank| job_rank != self.membership.rank());
        others.filter_map(|job_rank| self.membership.existing_conn(job_rank)).collect()
    }
}
