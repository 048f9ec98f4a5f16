//! How a revoked group fails all its operations, on every member.
//!
//! Members need not be connected to each other, so the notice goes to every rank of the job. Each passes it on before it
//! acts on it. So no member's message is thrown away before that member knows why.

use super::group::Life;
use super::groups::{Job, Lower};
use crate::proto::ids::GroupId;
use crate::proto::output::Event;
use crate::proto::wire::Refusal;

impl Job {
    pub fn revoke(&mut self, lower: &mut Lower<'_>, id: GroupId) {
        let group = &self.groups[id];
        if group.revoked_by.is_none() {
            let context = group.wire;
            self.with_membership(lower, |membership, conns| membership.revoke(conns, context));
        }
    }

    /// The group that is forming serves a window of `parent`.
    pub fn mark_as_window(&mut self, id: GroupId, parent: GroupId) {
        self.groups[id].window_of = Some(self.groups[parent].wire);
    }

    /// The notice has come that `job_rank` has revoked the group with this context on the wire.
    pub(super) fn on_revoked(&mut self, lower: &mut Lower<'_>, context: u64, job_rank: u32) {
        let concerned = self.groups.iter().filter(|(_, it)| it.wire == context || it.window_of == Some(context));
        for id in concerned.map(|(id, _)| id).collect::<Vec<_>>() {
            self.enforce_revocation(lower, id, job_rank);
        }
    }

    pub(super) fn enforce_revocation(&mut self, lower: &mut Lower<'_>, id: GroupId, job_rank: u32) {
        let Some(group) = self.groups.get_mut(id).filter(|group| group.revoked_by.is_none()) else { return };
        group.revoked_by = Some(job_rank);
        let (Some(error), false) = (group.revocation(), group.life == Life::Forming) else { return };
        (group.undelivered, group.unreported, group.failure_seen) = (None, (0, None), true);
        let (call, wires, shuffles) = (group.calls_finished, group.wires(false), group.shuffles());
        for context in group.user_contexts() {
            if lower.inbound.context(context).closed.is_none() {
                lower.inbound.close_context(lower.conns, context, &error, Refusal::Discarded);
            }
        }
        self.halt(lower, id, call, error.clone());
        for conn in self.groups[id].members.job_ranks().filter_map(|member| self.membership.existing_conn(member)) {
            lower.conns.fail_at_once(conn, &wires, &error);
        }
        lower.conns.out().events.push_back((id, Event::Ended(error)));
        shuffles.into_iter().for_each(|shuffles| self.enforce_revocation(lower, shuffles, job_rank));
    }
}
