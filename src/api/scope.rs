//! Sends and receives that borrow their memory, and the wait that makes that safe.
//!
//! Invariant: [`Group::scope`] neither returns nor unwinds while the engine or a link can touch a slice.

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Context;

use bytemuck::Pod;

use super::recv::wanted;
use crate::memory::{Lender, Loan, LoanMut, Storage, record_bytes};
use crate::proto::{Body, ConnId, Lent, Outgoing, RecvId, RecvTarget, SendTicket, WaiterId};
use crate::reactor::{Awaited, Core, Driven, Operation, Poisoned, block_on};
use crate::{Error, Group, Result, Source, TagFilter};

/// No link moves a shorter message straight from or to the caller's memory.
pub(super) const SHORTEST_DIRECT_BYTES: usize = 32 << 10;
/// How many transfers are looked at after each pass over the links.
const LOOKS: usize = 16;

thread_local! {
    /// The last scope's empty list, so that a loop of scopes allocates none.
    static SPARE: Cell<Vec<Transfer>> = const { Cell::new(Vec::new()) };
}

impl Group {
    /// Runs `body`, whose sends and receives borrow slices in place of owning buffers, and then blocks until all of them
    /// have ended. They start when they are called, so the body can compute meanwhile.
    ///
    /// ```
    /// # let world = tagwire::block_on(tagwire::init())?;
    /// let (left, right) = ((world.rank() + world.size() - 1) % world.size(), (world.rank() + 1) % world.size());
    /// let mut cells = [1.0f64; 10];
    /// let (halo, own) = cells.split_at_mut(1);
    /// let sum: f64 = world.scope(|scope| {
    ///     scope.recv(left, 0, halo);
    ///     scope.send(right, 0, &own[8..]);
    ///     own.iter().sum()
    /// })?;
    /// # assert_eq!(sum, 9.0);
    /// # tagwire::block_on(world.close())?;
    /// # Ok::<(), tagwire::Error>(())
    /// ```
    ///
    /// Like [`std::thread::scope`] it keeps its thread, on which no other task runs meanwhile.
    ///
    /// # Errors
    /// The first error of a send or receive. After that, or a panic in `body`, receives that no message has matched are
    /// withdrawn, and unfinished sends go on from a copy. It still waits for the messages that are arriving, and for a
    /// process that is in the middle of reading or writing a slice, even one that counts as lost.
    pub fn scope<'env, R>(&self, body: impl FnOnce(&Scope<'env>) -> R) -> Result<R> {
        let transfers =
            Transfers { unfinished: SPARE.try_with(Cell::take).unwrap_or_default(), ..Transfers::default() };
        let scope = Scope { group: self.clone(), transfers: Mutex::new(transfers), env: PhantomData };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let mut transfers = scope.transfers.into_inner().unwrap_or_else(PoisonError::into_inner);
        transfers.gives_up |= outcome.is_err();
        let ended = transfers.finish(self);
        let result = outcome.unwrap_or_else(|panic| panic::resume_unwind(panic));
        ended.map(|()| result)
    }
}

/// Starts the sends and receives of a [`Group::scope`]. Their slices must outlive it, so the body's own will not do:
///
/// ```compile_fail,E0597
/// # fn example(world: tagwire::Group) {
/// world.scope(|scope| {
///     let short_lived = [1u8; 4];
///     scope.send(0, 0, &short_lived);
/// });
/// # }
/// ```
pub struct Scope<'env> {
    group: Group,
    transfers: Mutex<Transfers>,
    /// Invariant, so that `'env` cannot shrink to fit a borrow that ends within the body.
    env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Scope<'env> {
    /// As [`Group::send`], straight from `data`.
    pub fn send<T: Pod>(&self, to: usize, tag: u64, data: &'env [T]) {
        let (bytes, mut transfers) = (NonNull::from(bytemuck::cast_slice::<T, u8>(data)), self.transfers());
        let body = match transfers.lender_for(data.len() * record_bytes::<T>()) {
            // SAFETY: the borrow outlasts the scope, which ends the send and waits for the lender.
            Some(lender) => Body::Owned(unsafe { lender.lend(bytes) }),
            // SAFETY: the borrow outlasts the scope, which ends the send or has it copied.
            None => Body::Lent(unsafe { Loan::new(bytes) }),
        };
        let mut message = Outgoing { tag, aux: 0, sync: false, body };
        let started = self.group.handle.enter(|core| {
            let mut ticket = core.send(self.group.route(to.into()), &mut message);
            core.engine.mark_borrowed(&ticket);
            // The body may go on to compute.
            core.push();
            if ticket.is_ready(core) {
                return core.engine.collect_send(&ticket);
            }
            transfers.unfinished.push(Transfer::Send(ticket));
            Ok(())
        });
        started.unwrap_or_else(|error| transfers.fail(error));
    }

    /// As [`Group::recv_slice`], straight into `into`.
    pub fn recv<T: Pod>(&self, from: impl Into<Source>, tag: impl Into<TagFilter>, into: &'env mut [T]) {
        let (from, wanted) = (self.group.route(from.into()), wanted(tag.into()));
        let (len, mut transfers) = (into.len() * record_bytes::<T>(), self.transfers());
        let slice = NonNull::from(bytemuck::cast_slice_mut::<T, u8>(into));
        let bytes = match transfers.lender_for(len) {
            // SAFETY: the borrow outlasts the scope, which ends the receive and waits for the lender.
            Some(lender) => unsafe { lender.lend_mut(slice) },
            // SAFETY: the borrow outlasts the scope, which ends the receive.
            None => unsafe { LoanMut::new(slice) },
        };
        // SAFETY: this one is used only after that.
        let slice = unsafe { LoanMut::new(slice) };
        let started = self.group.handle.enter(|core| {
            let id = core.engine.recv(from, wanted, RecvTarget::Lent(Lent { bytes, combine: None }))?;
            transfers.unfinished.push(Transfer::Receive(id, slice));
            if core.has_output() {
                core.push();
            }
            Ok(())
        });
        started.unwrap_or_else(|error| transfers.fail(error));
    }

    fn transfers(&self) -> MutexGuard<'_, Transfers> {
        self.transfers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("group", &self.group).finish_non_exhaustive()
    }
}

enum Transfer {
    Send(SendTicket),
    /// With its slice, for a message that turns out to have arrived elsewhere.
    Receive(RecvId, LoanMut),
}

impl Transfer {
    fn has_ended(&mut self, core: &mut Core) -> bool {
        match self {
            Transfer::Send(ticket) => ticket.is_ready(core),
            Transfer::Receive(id, _) => id.is_ready(core),
        }
    }

    /// Ends it if that can be done at once, and says whether it did.
    fn give_up(&mut self, core: &mut Core) -> bool {
        match self {
            Transfer::Send(ticket) => {
                core.engine.copy_send(ticket);
                core.engine.abandon_send(ticket);
            }
            Transfer::Receive(id, _) if core.engine.is_unmatched(*id) => core.engine.cancel_recv(*id),
            Transfer::Receive(..) => return false,
        }
        true
    }
}

#[derive(Default)]
struct Transfers {
    unfinished: Vec<Transfer>,
    /// The one that is looked at next.
    cursor: usize,
    /// Messages that are still to be copied to their slices.
    copies: Vec<(Storage, LoanMut)>,
    lender: Option<Lender>,
    error: Option<Error>,
    gives_up: bool,
}

impl Transfers {
    #[inline(always)]
    fn lender_for(&mut self, len: usize) -> Option<&Lender> {
        (len >= SHORTEST_DIRECT_BYTES).then(|| &*self.lender.get_or_insert_default())
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
        self.gives_up = true;
    }

    #[inline(always)]
    fn collect(&mut self, core: &mut Core, transfer: Transfer) -> Result<()> {
        match transfer {
            Transfer::Send(ticket) => {
                // A revocation fails a send that is still under way.
                core.engine.copy_send(&ticket);
                core.engine.collect_send(&ticket)
            }
            Transfer::Receive(id, slice) => {
                if let RecvTarget::Buffer(message) = core.engine.collect_recv(id)?.contents {
                    self.copies.push((message, slice));
                }
                Ok(())
            }
        }
    }

    fn finish(self, group: &Group) -> Result<()> {
        let (reactor, mut awaited) = (&group.handle.reactor, Awaited::new(self));
        let wait = |cx: &mut Context<'_>| reactor.wait(cx, &mut awaited, |it, core| _ = it.stop_waiting(core));
        // This thread drives the worker, so a panic there comes here.
        let waited = panic::catch_unwind(AssertUnwindSafe(|| block_on(poll_fn(wait))));
        if waited.is_err()
            && let Ok(mut unstopped) = reactor.lock()
        {
            unstopped.poison_for_panic();
        }
        if let &Err(poisoned) = waited.as_ref().unwrap_or(&Err(Poisoned::ByPanic)) {
            // Such a worker never runs its engine again. In a forked child, other processes cannot reach the slices.
            awaited.operation.fail(poisoned.into());
            awaited.operation.lender.take_if(|_| poisoned == Poisoned::ByFork);
        }
        let Transfers { unfinished, copies, lender, error, .. } = awaited.operation;
        if unfinished.is_empty() && unfinished.capacity() <= LOOKS {
            let _ = SPARE.try_with(|spare| spare.set(unfinished));
        }
        lender.into_iter().for_each(|lender| block_on(lender.all_returned()));
        waited.map(drop).unwrap_or_else(|panic| panic::resume_unwind(panic));
        copies.into_iter().for_each(|(message, mut slice)| slice.copy_from_slice(message.as_slice()));
        error.map_or(Ok(()), Err)
    }
}

impl Operation for Transfers {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        let mut looks = self.unfinished.len().min(LOOKS);
        while looks > 0 && !self.unfinished.is_empty() {
            self.cursor = if self.cursor < self.unfinished.len() { self.cursor } else { 0 };
            let transfer = &mut self.unfinished[self.cursor];
            if transfer.has_ended(core) {
                let transfer = self.unfinished.swap_remove(self.cursor);
                self.collect(core, transfer).unwrap_or_else(|error| self.fail(error));
            } else if self.gives_up && transfer.give_up(core) {
                self.unfinished.swap_remove(self.cursor);
            } else {
                (self.cursor, looks) = (self.cursor + 1, looks - 1);
                continue;
            }
            looks = self.unfinished.len().min(LOOKS);
        }
        self.unfinished.is_empty()
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        for (at, transfer) in self.unfinished.iter_mut().enumerate() {
            let can_give_up = match transfer {
                Transfer::Send(_) => true,
                Transfer::Receive(id, _) => core.engine.is_unmatched(*id),
            };
            if transfer.has_ended(core) || (self.gives_up && can_give_up) {
                self.cursor = at;
                return core.engine.output_mut().woken.push(waiter);
            }
            match transfer {
                Transfer::Send(ticket) => ticket.park(core, waiter),
                Transfer::Receive(id, _) => id.park(core, waiter),
            }
        }
    }

    fn expects(&self, core: &Core) -> Option<ConnId> {
        let Transfer::Receive(id, _) = self.unfinished.first()? else { return None };
        id.expects(core)
    }
}
