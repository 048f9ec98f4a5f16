//! How this rank leaves a group, and with its last group the job.
//!
//! ```text
//!        close or drop             collectives have ended               delivered, or given up
//! Open ----------------> Finishing ----------------------> Delivering ------------------------> Leaving
//!                                                                                                  |
//!                                                   Closed <---- the leave records are handed over +
//! ```

use std::time::Duration;

use super::group::{Departure, Life, Role};
use super::groups::{Job, Lower};
use super::handover::Handover;
use super::membership::{Standing, Verdict};
use super::records::Stage;
use crate::proto::closing::Closing;
use crate::proto::ids::{ConnId, ContextId, Endpoint, GroupId};
use crate::proto::link::Links;
use crate::proto::output::{Event, FailureReport, Notice};
use crate::proto::timers::Timer;
use crate::proto::wire::{Frame, Leaving, context};
use crate::{Error, ErrorKind};

impl Job {
    /// Starts to close, unless that has happened.
    pub fn close(&mut self, lower: &mut Lower<'_>, id: GroupId, how: Leaving) {
        let group = &mut self.groups[id];
        if group.closing.is_some() {
            return;
        }
        let closing =
            Closing::start(lower.conns.out(), Endpoint::Group(id), how, group.wires(true), self.close_timeout);
        let error = group.closed_error();
        group.user_contexts().for_each(|it| lower.inbound.close_context(lower.conns, it, &error, closing.refusal()));
        if group.window_of.is_some() {
            lower.conns.out().events.push_back((id, Event::Ended(error.clone())));
        }
        if how == Leaving::Dropped && group.is_agreeing() {
            group.fail_agreements(lower.conns.out(), id, &error);
        }
        (group.closing, group.life) = (Some(closing), Life::Finishing);
        lower.conns.out().notices.push_back(Notice::Closing(id));
        if how == Leaving::Dropped && group.calls_finished < group.calls_started {
            let (call, error) = (group.calls_finished, group.explain(self.membership.rank(), &Departure::Left(how)));
            self.halt(lower, id, call, error);
        }
    }

    /// The last handle is gone. If the group was not closed, this rank counts as lost in it.
    pub fn release(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        if self.groups[id].life == Life::Forming {
            // The call that was to make it has failed here, but may have finished elsewhere, with whichever members.
            (self.groups[id].halt, self.groups[id].has_failed_to_form) = (None, true);
            self.open_group(lower, id, None);
        }
        self.close(lower, id, Leaving::Dropped);
        self.groups[id].released = true;
        self.forget_if_unused(lower, id);
    }

    pub fn closing(&mut self, id: GroupId) -> Option<&mut Closing> {
        self.groups.get_mut(id)?.closing.as_mut()
    }

    /// The contexts on the wire of the users' groups whose close has begun and not ended.
    pub fn closes(&self) -> impl Iterator<Item = u64> {
        let closing = self.groups.values().filter(|group| group.closing.is_some() && group.life != Life::Closed);
        closing.filter(|group| group.collectives().is_some()).map(|group| group.wire)
    }

    /// A send has failed: the group's close reports that, unless it failed before the close and its future has said so.
    pub fn on_send_failure(&mut self, wire: u64, error: Error, report: FailureReport) {
        let Some(group) = self.group_on_wire(context::group_of(wire)).map(|id| &mut self.groups[id]) else { return };
        // Collectives, calls and accesses to windows tell of their own failures.
        let is_plain = (wire == group.wire || context::is_shuffles(wire)) && group.window_of.is_none();
        if !is_plain || group.revoked_by.is_some() || error.kind() == ErrorKind::Closed {
            return;
        }
        match report {
            FailureReport::Due if group.closing.is_none() => {
                group.unreported = (group.unreported.0 + 1, Some(error));
            }
            FailureReport::Due | FailureReport::Never => _ = group.undelivered.get_or_insert(error),
            FailureReport::Made => group.unreported.0 -= 1,
        }
    }

    /// A connection may have nothing more to deliver in a context on the wire.
    pub fn on_drained(&mut self, lower: &mut Lower<'_>, links: &mut impl Links, conn: ConnId, wire: u64) {
        for wire in context::is_shuffles(wire).then_some(wire).into_iter().chain([context::group_of(wire)]) {
            if let Some(id) = self.group_on_wire(wire).filter(|&id| self.groups[id].life == Life::Delivering) {
                self.closing(id).into_iter().for_each(|closing| closing.advance(lower.conns, links, conn));
                self.advance_close(lower, links, id);
            }
        }
    }

    /// Takes the next steps of the group's close, if it has one under way.
    pub fn advance_close(&mut self, lower: &mut Lower<'_>, links: &mut impl Links, id: GroupId) {
        let Some(group) = self.groups.get(id) else { return };
        if group.life == Life::Finishing && !group.is_agreeing() {
            if group.calls_finished == group.calls_started {
                self.start_delivering(lower, links, id);
            } else if group.closing.as_ref().is_some_and(|closing| closing.how() == Leaving::Closed) {
                self.resign(lower, id);
            }
        }
        let group = &self.groups[id];
        let shuffles = group.shuffles().and_then(|shuffles| self.groups.get(shuffles));
        let is_delivered = group.closing.as_ref().is_some_and(|closing| closing.pending().next().is_none())
            && shuffles.is_none_or(|it| !matches!(it.life, Life::Finishing | Life::Delivering));
        if group.life == Life::Delivering && is_delivered {
            self.leave(lower, id);
        }
    }

    fn start_delivering(&mut self, lower: &mut Lower<'_>, links: &mut impl Links, id: GroupId) {
        let group = &mut self.groups[id];
        group.life = Life::Delivering;
        let closing = group.closing.as_ref().expect("it is closing");
        let (how, why, wire, calls) = (closing.how(), closing.refusal(), group.wire, group.calls_completed());
        if let Some(collectives) = group.collectives() {
            lower.inbound.close_context(lower.conns, collectives, &group.closed_error(), why);
        }
        // A loss is news for every member. If some are not connected, the whole job passes it on, or once this rank has
        // used up its notices, it dials them.
        let is_stranger = |&job_rank: &u32| match self.membership.standing(job_rank) {
            // One that could never be reached may be alive behind a firewall, and must not hear only the leave record.
            Standing::Gone(verdict) => !verdict.witnessed && verdict.stage < Stage::LeftAll,
            Standing::Connected => false,
            _ => !group.gone.contains_key(&job_rank),
        };
        let strangers: Vec<_> =
            group.members.job_ranks().filter(|it| how == Leaving::Dropped && is_stranger(it)).collect();
        let own = self.membership.rank();
        let must_dial = !strangers.is_empty()
            && !self.with_membership(lower, |membership, conns| membership.note_drop(conns, wire, own, calls));
        if must_dial {
            self.is_in_debt |= strangers.iter().any(|&job_rank| self.membership.is_unreachable(job_rank));
            strangers.into_iter().for_each(|job_rank| _ = self.membership.connect(lower.conns, job_rank));
        }
        let audience = self.member_conns(id);
        self.closing(id).into_iter().for_each(|it| it.set_audience(lower.conns, links, &audience, calls, must_dial));
        self.close_unused_shuffles(lower, id);
    }

    /// Counts a shuffle that has a handle, and returns the context of the group's shuffles. The group must be open.
    pub fn hold_shuffles(&mut self, lower: &mut Lower<'_>, id: GroupId) -> ContextId {
        let shuffles = self.shuffles_of(lower, id).expect("an open group can have shuffles");
        if let Role::Shuffles { handles, .. } = &mut self.groups[shuffles].role {
            *handles += 1;
        }
        self.groups[shuffles].messages
    }

    pub fn release_shuffles(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        let shuffles = self.groups[id].shuffles().expect("it was held");
        if let Role::Shuffles { handles, .. } = &mut self.groups[shuffles].role {
            *handles -= 1;
        }
        self.close_unused_shuffles(lower, id);
    }

    /// The sub-group of the group's shuffles, while it is open.
    pub fn open_shuffles(&self, id: GroupId) -> Option<GroupId> {
        self.groups.get(id)?.shuffles().filter(|&it| self.groups.get(it).is_some_and(|it| it.life == Life::Open))
    }

    /// Dials a member, so that this rank learns when it leaves, and sends it the `frame`, if there is one.
    pub fn contact(&mut self, lower: &mut Lower<'_>, id: GroupId, rank: usize, frame: Option<Frame>) {
        let group = &self.groups[id];
        let job_rank = group.members.job_rank(rank);
        if !group.gone.contains_key(&job_rank) {
            let conn = self.membership.connect(lower.conns, job_rank);
            frame.into_iter().for_each(|frame| lower.conns.post(conn, &frame));
        }
    }

    fn close_unused_shuffles(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        if let Some(shuffles) = self.open_shuffles(id)
            && matches!(self.groups[shuffles].role, Role::Shuffles { handles: 0, .. })
            && !matches!(self.groups[id].life, Life::Open | Life::Finishing)
        {
            self.close(lower, shuffles, Leaving::Closed);
            self.groups[shuffles].released = true;
        }
    }

    /// The close's timer has expired.
    pub fn check_close(&mut self, lower: &mut Lower<'_>, links: &mut impl Links, id: GroupId, now: Duration) {
        let Some(group) = self.groups.get_mut(id) else { return };
        let collectives = group.collectives().filter(|_| group.life == Life::Finishing);
        let progress = collectives.map_or(0, |it| lower.inbound.progress(lower.conns, it) ^ group.calls_finished << 48);
        let progress = progress ^ group.agreements.as_ref().map_or(0, |it| it.consensus.progress());
        let Some(closing) = group.closing.as_mut().filter(|_| group.life != Life::Leaving) else { return };
        if closing.check(lower.conns, links, now, progress) {
            let [timed_out, unagreed] = ["a collective", "an agreement"].map(|what| closing.timed_out(what));
            if let Some(error) = closing.give_up_error(lower.conns) {
                let is_told = |conn| self.membership.ready_at(lower.conns[conn].name() as u32).is_some();
                self.is_in_debt |= !closing.pending().all(is_told);
                let without_shuffles = closing.give_up_sends(lower.conns, &error);
                group.undelivered = Some(error.clone());
                // Those ranks send this one nothing more, so a reader here must not take their silence for their end.
                if let Some(shuffles) = self.open_shuffles(id) {
                    for conn in without_shuffles {
                        let job_rank = lower.conns[conn].name() as u32;
                        self.depart(lower, shuffles, job_rank, Departure::Failed(error.clone()));
                    }
                }
            } else if collectives.is_some() && group.calls_finished < group.calls_started {
                let call = group.calls_finished;
                group.undelivered = Some(timed_out.clone());
                self.halt(lower, id, call, timed_out);
            } else if group.is_agreeing() {
                group.fail_agreements(lower.conns.out(), id, &unagreed);
                group.undelivered = Some(unagreed);
            }
        }
        self.advance_close(lower, links, id);
    }

    /// All that the group had to deliver is delivered, or given up.
    fn leave(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        let group = &mut self.groups[id];
        group.life = Life::Leaving;
        self.present_in -= 1;
        self.has_left_world |= group.wire == context::WORLD;
        self.leaving.push(id);
        if let (&Role::Shuffles { parent, .. }, undelivered) = (&group.role, group.undelivered.clone())
            && let Some(group) = self.groups.get_mut(parent)
        {
            group.undelivered = group.undelivered.take().or(undelivered);
            lower.conns.out().notices.push_back(Notice::Closing(parent));
        }
        let stage = match (self.present_in, self.has_left_world) {
            (0, _) => Stage::LeftAll,
            (_, true) => Stage::LeftWorld,
            (_, false) => Stage::Present,
        };
        if stage > self.membership.stage(self.membership.rank()) && !self.is_in_debt {
            self.handover = Some(Handover::start(lower.conns, &mut self.membership, stage));
        }
        lower.conns.out().notices.push_back(Notice::Handover);
    }

    /// Takes the next steps of the hand-over, if there is one. With `now`, its timer has expired.
    pub fn advance_handover(&mut self, lower: &mut Lower<'_>, links: &mut impl Links, now: Option<Duration>) {
        if let Some(handover) = &mut self.handover {
            let gives_up = now.is_some_and(|now| handover.check(lower.conns, &mut self.membership, links, now));
            if !(gives_up || handover.advance(lower.conns, &mut self.membership, links)) {
                return;
            }
            self.handover = None;
            lower.conns.out().timers.cancel(Timer::Handover);
        }
        for id in std::mem::take(&mut self.leaving) {
            let group = &mut self.groups[id];
            let verdict = group.close_verdict();
            group.life = Life::Closed;
            group.closing.iter_mut().for_each(|closing| closing.finish(lower.conns.out(), verdict.clone()));
            self.forget_if_unused(lower, id);
        }
    }

    fn forget_if_unused(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        if self.groups[id].released && self.groups[id].life == Life::Closed {
            lower.inbound.serve(lower.conns);
            let group = self.groups.remove(id).expect("it was just seen");
            self.by_wire.remove(&group.wire);
            group.contexts().for_each(|context| lower.inbound.remove_context(lower.conns, context));
        }
    }

    /// The link to `job_rank` is ready. `None` means that it comes too late, and should be dropped.
    pub fn attach(&mut self, lower: &mut Lower<'_>, job_rank: u32, max_message_bytes: u64) -> Option<ConnId> {
        let conn = self.membership.attach(lower.conns, job_rank, max_message_bytes)?;
        self.handover.iter_mut().for_each(|handover| handover.ask(lower.conns, &mut self.membership, job_rank));
        let notices = &mut lower.conns.out().notices;
        let delivering = self.groups.values().filter(|group| group.life == Life::Delivering);
        notices.extend(delivering.map(|group| Notice::Drained(conn, group.wire)).chain([Notice::Handover]));
        Some(conn)
    }

    /// Ends the connections to all other ranks, made or not.
    pub fn abandon(&mut self, lower: &mut Lower<'_>, error: &Error) {
        self.abandoned.get_or_insert_with(|| error.clone());
        lower.conns.out().notices.extend(self.groups.keys().map(Notice::Agreement));
        self.with_membership(lower, |membership, conns| {
            for rank in (1..membership.size()).map(|distance| membership.ahead(distance)).collect::<Vec<_>>() {
                if !matches!(membership.standing(rank), Standing::Gone(_)) {
                    membership.cut_off(
                        conns,
                        rank,
                        Verdict { stage: Stage::Present, error: error.clone(), witnessed: true },
                    );
                }
            }
            conns.out().notices.push_back(Notice::Handover);
        });
    }

    #[cfg(test)]
    pub fn group_count(&self) -> usize {
        self.groups.len()
    }
}
