//! Lends memory to tagwire's operations. If one is dropped before its end, its memory is leaked, not freed.

use std::mem::{ManuallyDrop, replace};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tagwire::internals::{self, BuiltIn, Ending, Loans, ReductionKind, Room, SendMode, Transfer, Watch};
use tagwire::{Bytes, CollectiveFuture, Group, Payload, Source, TagFilter};

use super::{Buffer, Memory};
use crate::error::Result;

#[inline(always)]
fn take_back(memory: &mut Memory) -> Memory {
    replace(memory, Vec::new().into())
}

/// A send or a receive, with its memory.
pub struct LentTransfer {
    transfer: Transfer,
    memory: ManuallyDrop<Memory>,
}

impl LentTransfer {
    /// `None` if it has succeeded already.
    #[inline(always)]
    pub fn send(group: &Group, to: usize, tag: u64, mut memory: Memory, mode: SendMode) -> Option<LentTransfer> {
        // SAFETY: the memory is given up only by a poll that is ready.
        let transfer = unsafe { Transfer::send(group, to, tag, memory.raw(), mode) }?;
        Some(LentTransfer { transfer: *transfer, memory: ManuallyDrop::new(memory) })
    }

    #[inline(always)]
    pub fn recv(group: &Group, from: Source, tag: TagFilter, mut memory: Memory) -> LentTransfer {
        // SAFETY: as above.
        let transfer = unsafe { Transfer::recv(group, from, tag, memory.raw()) };
        LentTransfer { transfer, memory: ManuallyDrop::new(memory) }
    }

    pub fn has_ended(&self) -> bool {
        self.transfer.has_ended()
    }

    pub fn unfinished(&mut self, group: &Group) -> Option<Watch<'_>> {
        self.transfer.unfinished(group)
    }

    pub fn cancel(&mut self, group: &Group) {
        self.transfer.cancel(group);
    }

    #[inline(always)]
    pub fn poll(&mut self, group: &Group, cx: &mut Context<'_>) -> Poll<(tagwire::Result<Ending>, Memory)> {
        let ending = ready!(self.transfer.poll(group, cx));
        Poll::Ready((ending, take_back(&mut self.memory)))
    }
}

/// A collective that works in the memory that it was given.
pub struct InPlace<T> {
    future: CollectiveFuture<T>,
    memory: ManuallyDrop<Memory>,
}

impl InPlace<Option<Bytes>> {
    #[inline(always)]
    pub fn broadcast(group: &Group, root: usize, mut memory: Memory) -> Self {
        // SAFETY: the memory is given up only by a poll that is ready.
        let future = unsafe { internals::broadcast_in_place(group, root, memory.raw()) };
        InPlace { future, memory: ManuallyDrop::new(memory) }
    }
}

impl InPlace<()> {
    #[inline(always)]
    pub fn reduce(group: &Group, kind: ReductionKind, mut memory: Memory, how: BuiltIn) -> Self {
        // SAFETY: as above.
        let future = unsafe { internals::reduce_in_place(group, kind, memory.raw(), how) };
        InPlace { future, memory: ManuallyDrop::new(memory) }
    }
}

impl<T> InPlace<T> {
    pub fn unfinished(&mut self) -> Option<Watch<'_>> {
        Watch::collective(&mut self.future)
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(T, Memory)>> {
        let result = ready!(Pin::new(&mut self.future).poll(cx));
        let memory = take_back(&mut self.memory);
        Poll::Ready(Ok((result?, memory)))
    }
}

impl Buffer {
    /// A part for a collective, whose request must not end before `loans` have been returned.
    #[inline(always)]
    pub fn payload(&self, loans: &mut Loans) -> Result<Payload> {
        let Some(mut memory) = self.contiguous() else { return self.packed().map(Payload::from) };
        // SAFETY: the memory is the program's, which leaves it alone until the request has ended.
        Ok(unsafe { loans.lend(memory.raw()) })
    }

    /// The same, for a part to arrive in; `None` if it is better copied there.
    pub fn lent_room(&self, loans: &mut Loans) -> Option<Room> {
        // SAFETY: as above.
        unsafe { loans.lend_room(self.contiguous()?.raw()) }
    }
}
