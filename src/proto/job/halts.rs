//! How a group counts its collectives, and fails them on every member from some number on.

use super::group::{Halt, Life};
use super::groups::{Job, Lower};
use crate::proto::ids::GroupId;
use crate::proto::output::{Event, Notice};
use crate::proto::wire::context;
use crate::{Error, Result};

impl Job {
    /// Fails the group's collectives from number `call` on, unless they fail from an earlier or the same one.
    ///
    /// Every change is passed on to the connected members. A rank that gave up a collective without saying from which
    /// number on would leave another waiting for it, if that one had heard only of a later number.
    pub fn halt(&mut self, lower: &mut Lower<'_>, id: GroupId, call: u64, error: Error) {
        let group = &mut self.groups[id];
        let has_collectives = group.collectives().is_some() && !group.has_failed_to_form;
        if !has_collectives || group.halt.as_ref().is_some_and(|known| known.call <= call) {
            return;
        }
        let was_in_force = group.halt_in_force().is_some();
        group.halt = Some(Halt { call, error: group.named(error) });
        if group.life == Life::Forming {
            return;
        }
        let (halt, is_in_force) = (group.halt_frame().expect("it was just set"), group.halt_in_force().is_some());
        for conn in self.member_conns(id).into_iter().filter(|&conn| lower.conns[conn].is_open()).collect::<Vec<_>>() {
            lower.conns.post(conn, &halt);
        }
        if is_in_force && !was_in_force {
            self.enforce_halt(lower, id);
        }
    }

    #[cold]
    pub(super) fn enforce_halt(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        let group = &self.groups[id];
        let (Some(context), Some(Halt { error, .. })) = (group.collectives(), &group.halt) else { return };
        lower.inbound.halt_context(lower.conns, context);
        let wire = group.wire + context::COLLECTIVES;
        for inbox in lower.inbound.context(context).all_inboxes() {
            lower.conns.withdraw_all(lower.inbound.inbox(inbox).conn, &(wire..=wire), error);
        }
        if let Some(shuffles) = group.shuffles().and_then(|shuffles| self.groups.get(shuffles)) {
            lower.inbound.seal_channels(lower.conns, shuffles.messages);
        }
        lower.conns.out().events.push_back((id, Event::Halted(error.clone())));
    }

    /// Counts a collective call and returns its number. The caller later calls [`Job::end_call`], in order.
    #[inline]
    pub fn begin_call(&mut self, id: GroupId) -> Result<u64> {
        let group = &mut self.groups[id];
        if group.closing.is_some() {
            return Err(group.closed_error());
        }
        if let Some(error) = group.halt_in_force().map(|halt| halt.error.clone()) {
            group.failure_seen = true;
            return Err(group.revocation().unwrap_or(error));
        }
        group.calls_started += 1;
        Ok(group.calls_started - 1)
    }

    /// The oldest running call has ended. Says whether [`Job::follow_call`] has to come next.
    #[inline]
    pub fn end_call(&mut self, id: GroupId, succeeded: bool) -> bool {
        let group = &mut self.groups[id];
        group.calls_finished += 1;
        group.failure_seen |= !succeeded;
        group.life == Life::Finishing || group.halt.is_some()
    }

    /// Lets a close go on. If a halt is now in force, an [`Event::Halted`] follows.
    #[cold]
    pub fn follow_call(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        let group = &self.groups[id];
        if group.life == Life::Finishing {
            lower.conns.out().notices.push_back(Notice::Closing(id));
        }
        if group.halt.as_ref().is_some_and(|halt| halt.call == group.calls_finished) {
            self.enforce_halt(lower, id);
        }
    }
}
