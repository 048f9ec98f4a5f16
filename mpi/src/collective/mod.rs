//! Turns MPI's collectives into tagwire's. Each is one call of tagwire's, so that it takes its place in their order at
//! once.
//!
//! On an intercommunicator, a collective runs on the group of both sides.

pub mod blocks;
pub mod exchange;
pub mod reduction;

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tagwire::CollectiveFuture;
use tagwire::internals::{Loans, Watch};

use crate::abi;
use crate::edge::{InPlace, Memory};
use crate::error::Result;
use crate::objects::comm::{Comm, Communicator};
use crate::operation::{Collective, Operation};

/// What the root argument makes of this rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Root,
    /// With the root's place in tagwire's group.
    Member(usize),
    /// On the root's side of an intercommunicator, but not the root.
    Bystander,
}

impl Role {
    pub fn of(comm: &Communicator, root: i32) -> Result<Role> {
        match (comm.remote.is_some(), root, comm.peer(root)) {
            (true, abi::ROOT, _) => Ok(Role::Root),
            (true, abi::PROC_NULL, _) => Ok(Role::Bystander),
            (false, _, Ok(Some(place))) if place == comm.rank => Ok(Role::Root),
            (_, _, Ok(Some(place))) => Ok(Role::Member(place)),
            _ => Err(error!(
                ERR_ROOT,
                "the root is {root}, but the communicator has ranks 0 to {}",
                comm.peers().len() - 1
            )),
        }
    }

    /// On an intracommunicator, the root's rank.
    pub fn root(self, comm: &Communicator) -> usize {
        if let Role::Member(root) = self { root } else { comm.rank }
    }

    /// The place of the root, if this rank has data of its own to send there or to get from there.
    pub fn partner(self, comm: &Communicator) -> Option<usize> {
        (comm.remote.is_none() || matches!(self, Role::Member(_))).then(|| self.root(comm))
    }
}

/// A call of tagwire's, and what is to be done with its result.
struct Owned<T, F> {
    future: CollectiveFuture<T>,
    finish: Option<F>,
    result: Result<()>,
    loans: Loans,
}

impl<T, F: FnOnce(T) -> Result<()> + Send> Collective for Owned<T, F> {
    fn unfinished(&mut self) -> Option<Watch<'_>> {
        Watch::collective(&mut self.future)
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.finish.is_some() {
            let value = ready!(Pin::new(&mut self.future).poll(cx));
            let finish = self.finish.take().expect("it was just seen");
            self.result = value.map_err(Into::into).and_then(finish);
        }
        self.loans.poll_returned(cx).map(|()| self.result.clone())
    }
}

/// The operation ends when `finish` has had the result, and the parts that were lent to the call have been dropped.
#[inline(always)]
pub fn then<T: 'static>(
    comm: &Comm,
    future: CollectiveFuture<T>,
    loans: Loans,
    finish: impl FnOnce(T) -> Result<()> + Send + 'static,
) -> Operation {
    Operation::Collective(comm.clone(), Box::new(Owned { future, finish: Some(finish), result: Ok(()), loans }))
}

impl<T, F: Fn(T, Memory) -> Result<()> + Send> Collective for (InPlace<T>, F) {
    fn unfinished(&mut self) -> Option<Watch<'_>> {
        self.0.unfinished()
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll(cx).map(|result| result.and_then(|(value, memory)| self.1(value, memory)))
    }
}
