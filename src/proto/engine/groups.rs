//! What collectives, shuffles, agreements and windows need of a group, besides sends and receives.

use super::Engine;
use crate::proto::ids::{ConnId, ContextId, GroupId, Route};
use crate::proto::job::Job;
use crate::proto::stats::{Other, Unfinished, WaitKind};
use crate::proto::wire::{Envelope, Frame};
use crate::{Error, Result};

impl Engine {
    #[inline]
    pub(super) fn job(&self) -> &Job {
        self.job.as_ref().expect("groups exist only in a job")
    }

    /// This rank's number in the group, and the group's size.
    pub fn place_in(&self, id: GroupId) -> (usize, usize) {
        (self.job().group(id).rank, self.job().group(id).members.len())
    }

    /// The contexts of the group's messages and of its collectives.
    pub fn contexts_of(&self, id: GroupId) -> (ContextId, ContextId) {
        let group = self.job().group(id);
        (group.messages, group.collectives().expect("users get no sub-groups"))
    }

    /// The name by which all members know the group.
    pub fn wire_context(&self, id: GroupId) -> u64 {
        self.job().group(id).wire
    }

    /// The contexts of the group's requests and of its replies.
    pub fn call_contexts(&self, id: GroupId) -> [ContextId; 2] {
        self.job().group(id).calls().expect("users get no sub-groups")
    }

    pub fn set_group_name(&mut self, id: GroupId, name: &str) {
        self.with_job(|job, _| job.set_name(id, name));
    }

    /// `error` with the name of the group, if it has one.
    pub fn in_group(&self, id: GroupId, error: Error) -> Error {
        self.job().group(id).named(error)
    }

    /// The connection to a member, if it was ever needed.
    pub fn existing_conn(&self, id: GroupId, rank: usize) -> Option<ConnId> {
        let members = &self.job().group(id).members;
        (rank < members.len()).then(|| self.job().membership().existing_conn(members.job_rank(rank)))?
    }

    /// Whether the group has not been forgotten.
    pub fn has_group(&self, id: GroupId) -> bool {
        self.job().has_group(id)
    }

    /// Whether any member is known to have left or to be lost.
    #[inline]
    pub fn has_departures(&self, id: GroupId) -> bool {
        !self.job().group(id).gone.is_empty()
    }

    /// Why nothing new will come from `rank` in the group, if that is so.
    pub fn departure(&self, id: GroupId, rank: usize) -> Option<Error> {
        let group = self.job().group(id);
        group.departure_error(group.members.job_rank(rank))
    }

    /// Whether this rank has sent to or received from `rank` in a group's context, and so is connected to it.
    pub fn has_exchanged(&self, context: ContextId, rank: usize) -> bool {
        self.conn_on(Route { context, member: Some(rank) }).is_some()
    }

    /// Sends such a rank a frame that does nothing but wake it.
    #[cold]
    pub fn nudge(&mut self, context: ContextId, rank: usize) {
        if let Some(conn) = self.conn_on(Route { context, member: Some(rank) }) {
            let context = self.inbound.context(context).wire;
            self.conns.post(conn, &Frame::Note { context, words: [0; 2], body: Vec::new() });
        }
    }

    /// Describes a wait for `rank` as a receive with this tag and `aux`, in the context at `offset` from the group's.
    pub fn awaited(
        &self,
        id: GroupId,
        rank: usize,
        offset: u64,
        [tag, aux]: [u64; 2],
        state: &'static str,
    ) -> Unfinished {
        let group = self.job().group(id);
        let envelope = Envelope { context: group.wire + offset, tag, aux };
        let other = Some(Other::Rank(group.members.job_rank(rank)));
        Unfinished { kind: WaitKind::Receive, envelope, mask: u64::MAX, other, len: None, state }
    }

    /// Begins a group that is made from `parent`. Its members must all pass the same `name`, which no other group made
    /// from `parent` may have, and none may open it before all have begun it. It must be released in the end.
    pub fn begin_group(&mut self, parent: GroupId, name: [u64; 2]) -> GroupId {
        self.with_job(|job, lower| job.begin_group(lower, parent, name))
    }

    /// Opens a group that was begun, with the given `ranks` of its parent, or with all.
    pub fn open_group(&mut self, id: GroupId, ranks: Option<&[usize]>) {
        self.with_job(|job, lower| job.open_group(lower, id, ranks));
    }

    /// Counts a collective and returns its number. The caller later calls [`Engine::end_collective`], in order.
    #[inline]
    pub fn begin_collective(&mut self, id: GroupId) -> Result<u64> {
        self.job.as_mut().expect("groups exist only in a job").begin_call(id)
    }

    /// The oldest running collective has ended. If that puts a halt in force, an event follows.
    #[inline(always)]
    pub fn end_collective(&mut self, id: GroupId, succeeded: bool) {
        let job = self.job.as_mut().expect("groups exist only in a job");
        if job.end_call(id, succeeded) {
            self.with_job(|job, lower| job.follow_call(lower, id));
        }
    }

    /// How many collectives have been called, and how many have ended.
    pub fn collective_counts(&self, id: GroupId) -> (u64, u64) {
        (self.job().group(id).calls_started, self.job().group(id).calls_finished)
    }

    /// Whether a halt is in force, so that the running collective may start no more sends or receives.
    #[inline]
    pub fn is_halted(&self, id: GroupId) -> bool {
        self.job().group(id).halt_in_force().is_some()
    }

    /// Fails the group's collectives from number `call` on, on every member. An earlier or equal halt stands.
    #[cold]
    pub fn halt(&mut self, id: GroupId, call: u64, error: Error) {
        self.with_job(|job, lower| job.halt(lower, id, call, error));
    }

    /// Keeps the context of an open group's shuffles open, even past the group's close, until
    /// [`Engine::release_shuffles`].
    pub fn hold_shuffles(&mut self, id: GroupId) -> ContextId {
        self.with_job(|job, lower| job.hold_shuffles(lower, id))
    }

    pub fn release_shuffles(&mut self, id: GroupId) {
        self.with_job(|job, lower| job.release_shuffles(lower, id));
    }

    /// That context, while it is open.
    pub fn shuffle_context(&self, id: GroupId) -> Option<ContextId> {
        Some(self.job().group(self.job().open_shuffles(id)?).messages)
    }

    /// Why nothing new will come from `rank` in the group's shuffles, if that is so.
    pub fn shuffle_departure(&self, id: GroupId, rank: usize) -> Option<Error> {
        self.departure(self.job().open_shuffles(id)?, rank)
    }

    /// Makes sure of an event when `rank` departs from the group's shuffles, and sends it the `note`, if there is one.
    pub fn contact(&mut self, id: GroupId, rank: usize, note: Option<([u64; 2], &[u8])>) {
        self.with_job(|job, lower| {
            let Some(shuffles) = job.open_shuffles(id) else { return };
            let context = job.group(shuffles).wire;
            job.contact(
                lower,
                shuffles,
                rank,
                note.map(|(words, body)| Frame::Note { context, words, body: body.into() }),
            );
        });
    }

    /// Fails all of the group's operations but agreements, on every member.
    pub fn revoke(&mut self, id: GroupId) {
        self.with_job(|job, lower| job.revoke(lower, id));
    }

    /// The error of every operation, once the group is revoked.
    pub fn revocation(&self, id: GroupId) -> Option<Error> {
        self.job().group(id).revocation()
    }

    /// The members that are known or agreed to be lost, in rank order.
    pub fn lost(&self, id: GroupId) -> Vec<usize> {
        self.job().group(id).lost()
    }

    /// Starts the group's next agreement, in which votes are combined by "or". An event follows for each, in call order.
    pub fn agree(&mut self, id: GroupId, votes: u64) -> Result<()> {
        self.with_job(|job, lower| job.agree(lower, id, votes))
    }

    /// The group that is forming serves a window of `parent`. It gets events for departures, and is revoked with `parent`.
    pub fn mark_as_window(&mut self, id: GroupId, parent: GroupId) {
        self.with_job(|job, _| job.mark_as_window(id, parent));
    }
}
