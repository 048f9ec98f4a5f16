//! What the engine leaves for its caller to do.

use std::collections::VecDeque;

use super::ids::{ConnId, GroupId, WaiterId};
use super::timers::Timers;
use super::wire::Remote;
use crate::Error;
use crate::memory::{Payload, Storage};

/// Who is told when an operation ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A future, which will come and look.
    Future,
    /// A future that waits to be woken.
    Parked(WaiterId),
    /// A step of this group's running collective. It gets an [`Event`], and the operation is forgotten.
    Collective(GroupId, u32),
    /// The future is gone.
    Nobody,
}

/// Work that may run a user's code, and so must wait until the worker is unlocked.
#[derive(Debug)]
pub enum Deferred {
    Drop(Payload),
    /// A log event: the connection to this end was closed in good order, or failed.
    LogEnd(String, Option<Error>),
}

impl Deferred {
    pub fn run(self) {
        match self {
            Deferred::Drop(payload) => drop(payload),
            Deferred::LogEnd(to, None) => tracing::debug!(to, "connection closed"),
            Deferred::LogEnd(to, Some(error)) => tracing::info!(to, %error, "connection ended"),
        }
    }
}

/// Something that only the holder of the links can do.
#[derive(Debug, PartialEq, Eq)]
pub enum LinkAction {
    /// Connect to this rank of the job.
    Dial(usize),
    /// Drop this connection's link, before any new connection is added.
    HangUp(ConnId),
}

/// What has happened in a group, for whoever runs its collectives and shuffles.
#[derive(Debug)]
pub enum Event {
    Sent,
    /// The receive of this step has its message; in a new buffer, if it had lent none.
    Received(u32, Option<Storage>),
    /// The next message of rank `from` has another signature or length than the receive, and was not taken.
    Differs {
        from: usize,
        signature: [u64; 2],
    },
    Failed(Error),
    /// The running and later collectives fail. Their sends and receives are withdrawn, and use their loans no more.
    Halted(Error),
    /// Nothing new will come from this rank in the group's shuffles.
    Departed(usize),
    /// Rank `from` has sent a note about one of the group's shuffles.
    Note {
        from: usize,
        words: [u64; 2],
        body: Vec<u8>,
    },
}

/// What one part of the engine has to tell a part above it.
#[derive(Debug)]
pub(super) enum Notice {
    /// A connection may have nothing left to announce, or to send, in this context on the wire.
    Drained(ConnId, u64),
    /// A send in this context has failed. It goes to the front of the queue, ahead of any notice that may end a close.
    SendFailed { context: u64, error: Error, report: FailureReport },
    /// The link is to read or view what was registered for this offer.
    Fetch(ConnId, u64, Remote),
    /// This group's close may be able to go on.
    Closing(GroupId),
    /// The hand-over of this rank's leave records may be able to go on.
    Handover,
}

#[derive(Debug, Default)]
pub struct Output {
    /// Parked futures whose operations have ended.
    pub woken: Vec<WaiterId>,
    pub deferred: Vec<Deferred>,
    pub actions: VecDeque<LinkAction>,
    pub events: VecDeque<(GroupId, Event)>,
    pub(super) notices: VecDeque<Notice>,
    /// Connections that may have something to transmit.
    pub(super) dirty: VecDeque<ConnId>,
    pub(super) timers: Timers,
    /// How many closes have begun and not ended.
    pub(super) closes: usize,
}

impl Output {
    #[inline]
    pub(super) fn wake(&mut self, owner: Owner) {
        if let Owner::Parked(waiter) = owner {
            self.woken.push(waiter);
        }
    }
}

/// Whether a failed send's future tells the user.
#[derive(Clone, Copy, Debug)]
pub enum FailureReport {
    Due,
    Made,
    /// It has none.
    Never,
}
