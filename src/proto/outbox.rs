//! What the engine leaves for its caller to do, and who waits for an operation.

use std::collections::VecDeque;
use std::task::Waker;

use super::{ConnId, PartEvent};
use crate::memory::Payload;

/// Work that may run a user's code, and so must wait until the engine is unlocked.
#[derive(Debug)]
pub enum Deferred {
    Wake(Waker),
    DropWaker(Waker),
    DropPayload(Payload),
}

impl Deferred {
    #[inline]
    pub fn run(self) {
        match self {
            Deferred::Wake(waker) => waker.wake(),
            Deferred::DropWaker(waker) => drop(waker),
            Deferred::DropPayload(payload) => drop(payload),
        }
    }
}

/// Something that only the holder of the links can do.
#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    /// Connect to this rank of the job.
    Dial(usize),
    /// Drop this connection's link, before any new connection is added.
    HangUp(ConnId),
}

/// Who waits for an operation.
#[derive(Debug)]
pub enum Owner {
    /// A future that has left no waker.
    Future,
    Parked(Waker),
    /// A future that was woken and has not come back yet.
    Woken,
    /// A collective, with its own name for this part of it.
    Part(u64),
    /// The future is gone.
    Nobody,
}

impl Owner {
    pub fn is_parked_with(&self, waker: &Waker) -> bool {
        matches!(self, Owner::Parked(known) if known.will_wake(waker))
    }
}

/// The engine's output.
#[derive(Debug, Default)]
pub struct Outbox {
    pub deferred: Vec<Deferred>,
    pub requests: VecDeque<Request>,
    pub parts: VecDeque<PartEvent>,
    /// Connections that may have something to transmit.
    pub dirty: Vec<ConnId>,
    /// Futures that have left a waker.
    pub parked: usize,
    /// Futures that were woken and have not come back. Only a hint: a leaked one never does.
    pub woken: usize,
    /// Set whenever one of those does.
    pub one_came_back: bool,
}

impl Outbox {
    /// Has `waker` woken when the operation ends.
    pub fn park(&mut self, owner: &mut Owner, waker: Waker) {
        self.dismiss(std::mem::replace(owner, Owner::Parked(waker)));
        self.parked += 1;
    }

    #[inline]
    pub fn wake(&mut self, owner: &mut Owner) {
        if matches!(owner, Owner::Parked(_))
            && let Owner::Parked(waker) = std::mem::replace(owner, Owner::Woken)
        {
            self.deferred.push(Deferred::Wake(waker));
            self.parked -= 1;
            self.woken += 1;
        }
    }

    /// Forgets an owner that no longer waits.
    #[inline]
    pub fn dismiss(&mut self, owner: Owner) {
        match owner {
            Owner::Parked(waker) => {
                self.deferred.push(Deferred::DropWaker(waker));
                self.parked -= 1;
            }
            Owner::Woken => (self.woken, self.one_came_back) = (self.woken.saturating_sub(1), true),
            _ => {}
        }
    }
}
