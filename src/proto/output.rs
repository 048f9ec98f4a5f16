//! What the engine leaves for its caller to do.

use std::collections::VecDeque;

use super::ids::{ConnId, GroupId, WaiterId};
use super::timers::Timers;
use super::wire::Remote;
use crate::memory::{Payload, Storage};
use crate::{Error, Result};

/// Who is told when an operation ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A future, which will come and look.
    Future,
    /// A future that waits to be woken.
    Parked(WaiterId),
    /// A step of this group's running collective. It gets an [`Event`], and the operation is forgotten.
    Collective(GroupId, u32),
    /// The window that this group serves, for its access with this number. It gets an [`Event`].
    Window(GroupId, u32),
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

/// What has happened in a group, for whoever runs its collectives, shuffles, agreements and window.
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
    /// Nothing new will come from this rank in the group's shuffles, or in its window.
    Departed(usize),
    /// Rank `from` has sent a note about one of the group's shuffles.
    Note {
        from: usize,
        words: [u64; 2],
        body: Vec<u8>,
    },
    /// The group was revoked, or it serves a window and was closed.
    Ended(Error),
    /// The oldest of the group's agreements has ended.
    Agreed(Result<Decision>),
    /// The receive of the group's window has ended.
    WindowMail,
    /// The adapter has carried out the access with this number, or its request could not be sent.
    Accessed(u32, Result<Option<Storage>>),
}

/// What a group's survivors have agreed on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// The "or" of at least all survivors' votes.
    pub votes: u64,
    /// The ranks that are no survivors, in rising order.
    pub absent: Vec<usize>,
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
    /// This group's agreements may be able to go on.
    Agreement(GroupId),
    /// The other end's adapter is done with the window that has this context on the wire.
    Unmap(ConnId, u64),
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
        match owner {
            Owner::Parked(waiter) => self.woken.push(waiter),
            Owner::Window(group, _) => self.tell_window(group),
            _ => {}
        }
    }

    #[cold]
    fn tell_window(&mut self, group: GroupId) {
        self.events.push_back((group, Event::WindowMail));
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
