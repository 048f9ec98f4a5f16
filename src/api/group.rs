//! A group of ranks, and its sends and receives.

use std::fmt;
use std::sync::Arc;

use super::handle::Handle;
use crate::collectives::Member;
use crate::proto::{ContextId, Endpoint, GroupId, Route};
use crate::{CloseFuture, Envelope, Payload, ProbeFuture, RecvBuffer, RecvFuture, RecvIntoFuture, SendFuture};
use crate::{Pod, RecvSliceFuture, Source, TagFilter, Transport, Worker};

/// This process's place among the ranks of a job, or of a part of it. Clones share it.
///
/// Each call starts its operation at once, and so fixes its order, whether or not its future is polled. That includes
/// a call in a disabled branch of `select!`.
///
/// End with [`close`](Group::close). A rank whose last clone and last future are dropped without it, as after `?` or a
/// panic, counts as lost to the others.
#[derive(Clone)]
pub struct Group {
    pub(super) handle: Arc<Handle>,
    pub(super) id: GroupId,
    context: ContextId,
    /// Those of requests and of replies.
    pub(super) call_contexts: [ContextId; 2],
    pub(super) member: Member,
}

impl Group {
    pub(crate) fn new(worker: Worker, id: GroupId) -> Group {
        let core = worker.reactor().lock_even_if_poisoned();
        let (member, (context, _)) = (core.runner.member(id).clone(), core.engine.contexts_of(id));
        let call_contexts = core.engine.call_contexts(id);
        drop(core);
        Group { handle: Handle::new(worker, Some(Endpoint::Group(id))), id, context, call_contexts, member }
    }

    #[inline]
    pub(super) fn route(&self, source: Source) -> Route {
        let member = match source {
            Source::Any => None,
            Source::Rank(rank) => Some(rank),
        };
        Route { context: self.context, member }
    }

    /// This process's number in the group, from 0.
    pub fn rank(&self) -> usize {
        self.member.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.member.size()
    }

    /// The worker that this group belongs to.
    pub fn worker(&self) -> &Worker {
        &self.handle.worker
    }

    /// Gives the group a name in this rank's errors and [snapshots](Worker::snapshot), for all clones.
    pub fn set_name(&self, name: &str) {
        let _ = self.handle.reactor.lock().map(|mut core| core.engine.set_group_name(self.id, name));
    }

    /// What carries the messages to `rank`; `None` until the connection, which is made on first use, is there.
    pub fn transport(&self, rank: usize) -> Option<Transport> {
        let core = self.handle.reactor.lock_even_if_poisoned();
        core.links.transport(core.engine.existing_conn(self.id, rank)?)
    }

    /// Sends `payload` with `tag` to rank `to`, which may be this one. It needs no waiting receive while that rank's
    /// budget has room.
    ///
    /// # Cancel safety
    /// A dropped send still runs to its end.
    #[inline(always)]
    pub fn send(&self, to: usize, tag: u64, payload: impl Into<Payload>) -> SendFuture {
        SendFuture::start(&self.handle, self.route(to.into()), [tag, 0], payload.into(), false)
    }

    /// As [`send`](Group::send), but resolves only after a receive has matched the message.
    ///
    /// # Cancel safety
    /// A dropped send still runs to its end.
    pub fn send_sync(&self, to: usize, tag: u64, payload: impl Into<Payload>) -> SendFuture {
        SendFuture::start(&self.handle, self.route(to.into()), [tag, 0], payload.into(), true)
    }

    /// Receives the oldest message whose source and tag match. The payload is 8-byte aligned, and 64-byte aligned from
    /// 1 KiB on.
    ///
    /// With [`Source::Any`], exactly one receive fails with [`PeerLost`](crate::ErrorKind::PeerLost) for each rank that
    /// is lost, and later ones serve the living.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message, and no report of a death.
    #[inline(always)]
    pub fn recv(&self, from: impl Into<Source>, tag: impl Into<TagFilter>) -> RecvFuture {
        RecvFuture::start(&self.handle, self.route(from.into()), tag.into())
    }

    /// As [`recv`](Group::recv), but replaces the contents of `buffer`, which grows if it must.
    ///
    /// A message that is no whole number of the buffer's elements gives [`Mismatch`](crate::ErrorKind::Mismatch), and
    /// stays for the next receive.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message, but its buffer does not come back.
    #[inline(always)]
    pub fn recv_into<B: RecvBuffer>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
        buffer: B,
    ) -> RecvIntoFuture<B> {
        RecvIntoFuture::start(&self.handle, self.route(from.into()), tag.into(), buffer)
    }

    /// As [`recv`](Group::recv), but copies the message to `into`. One of another length gives
    /// [`Mismatch`](crate::ErrorKind::Mismatch), and stays for the next receive. [`scope`](Group::scope) spares the copy.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message, and leaves the slice as it was.
    pub fn recv_slice<'a, T: Pod>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<TagFilter>,
        into: &'a mut [T],
    ) -> RecvSliceFuture<'a> {
        RecvSliceFuture::start(&self.handle, self.route(from.into()), tag.into(), into)
    }

    /// Waits for a matching message, and describes it without taking it.
    ///
    /// # Cancel safety
    /// A dropped probe changes nothing.
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<TagFilter>) -> ProbeFuture {
        ProbeFuture::start(&self.handle, self.route(from.into()), tag.into())
    }

    /// Describes the oldest matching message that has arrived, if any. Only [`probe`](Group::probe) reports errors.
    pub fn try_probe(&self, from: impl Into<Source>, tag: impl Into<TagFilter>) -> Option<Envelope> {
        ProbeFuture::once(&self.handle, self.route(from.into()), tag.into())
    }

    /// Leaves the group, for all clones: frees its unread messages, and makes sure that what this rank sent is
    /// delivered. It does not wait for other ranks to close, and leaves other groups open. It works on a revoked group
    /// too, and lost ranks fail it only if messages to them were left undelivered without a future saying so.
    ///
    /// # Cancel safety
    /// A dropped close goes on.
    pub fn close(&self) -> CloseFuture {
        CloseFuture::start(&self.handle, Endpoint::Group(self.id))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
