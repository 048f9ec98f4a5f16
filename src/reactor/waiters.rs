//! The wakers of parked futures. The engine knows each only by a [`WaiterId`].

use std::task::Waker;

use slotmap::{Key, SlotMap};

use super::core::Core;
use super::drive::Wait;
use crate::proto::{ConnId, WaiterId};

/// Waking or dropping a waker runs the user's code, so either waits until the lock is free.
#[derive(Debug)]
pub enum WakerWork {
    Wake(Waker),
    Drop(Waker),
}

#[derive(Debug, Default)]
pub(super) struct Waiters {
    /// `None` from the wake-up until the future comes back.
    wakers: SlotMap<WaiterId, Option<Waker>>,
    pub parked: usize,
    pub woken: usize,
    pub one_came_back: bool,
    pub deferred: Vec<WakerWork>,
}

impl Waiters {
    /// Ids that are spent, or woken already, are passed over.
    pub fn wake(&mut self, id: WaiterId) {
        if let Some(waker) = self.wakers.get_mut(id).and_then(Option::take) {
            (self.parked, self.woken) = (self.parked - 1, self.woken + 1);
            self.deferred.push(WakerWork::Wake(waker));
        }
    }

    pub fn wake_all(&mut self) {
        self.deferred.extend(self.wakers.values_mut().filter_map(Option::take).map(WakerWork::Wake));
        self.parked = 0;
    }

    fn add(&mut self, waker: Waker) -> WaiterId {
        self.parked += 1;
        self.wakers.insert(Some(waker))
    }

    #[inline(never)]
    fn remove(&mut self, id: &mut WaiterId) {
        match self.wakers.remove(std::mem::take(id)) {
            Some(Some(waker)) => {
                self.parked -= 1;
                self.deferred.push(WakerWork::Drop(waker));
            }
            Some(None) => (self.woken, self.one_came_back) = (self.woken.saturating_sub(1), true),
            None => {}
        }
    }

    #[inline(never)]
    fn remove_if_woken(&mut self, id: &mut WaiterId) {
        if self.wakers[*id].is_none() {
            self.remove(id);
        }
    }
}

/// Something in the core that a future can wait for.
pub trait Operation {
    /// Whether the result is there. This runs after every pass.
    fn is_ready(&mut self, core: &mut Core) -> bool;

    /// Has `waiter` woken when the result, which is not there yet, may be.
    fn park(&mut self, core: &mut Core, waiter: WaiterId);

    /// The link that the result will come from, if known.
    fn expects(&self, _core: &Core) -> Option<ConnId> {
        None
    }

    /// See [`Wait::is_due`].
    fn is_due(&self) -> bool {
        true
    }
}

/// An operation, with the waker that its future may have left.
#[derive(Debug)]
pub struct Awaited<O> {
    pub operation: O,
    /// Null while there is none.
    waiter: WaiterId,
}

impl<O> Awaited<O> {
    #[inline]
    pub fn new(operation: O) -> Awaited<O> {
        Awaited { operation, waiter: WaiterId::null() }
    }

    #[inline]
    pub fn has_waker(&self) -> bool {
        !self.waiter.is_null()
    }

    /// Takes the waker back, as a future must when it resolves or is dropped.
    #[inline]
    pub fn stop_waiting(&mut self, core: &mut Core) -> &mut O {
        if self.has_waker() {
            core.waiters.remove(&mut self.waiter);
        }
        &mut self.operation
    }
}

impl<O: Operation> Wait<Core> for Awaited<O> {
    #[inline]
    fn is_ready(&mut self, core: &mut Core) -> bool {
        if self.has_waker() {
            core.waiters.remove_if_woken(&mut self.waiter);
        }
        self.operation.is_ready(core)
    }

    fn is_parked_with(&self, core: &Core, waker: &Waker) -> bool {
        matches!(core.waiters.wakers.get(self.waiter), Some(Some(parked)) if parked.will_wake(waker))
    }

    fn park(&mut self, core: &mut Core, waker: Waker) {
        self.stop_waiting(core);
        self.waiter = core.waiters.add(waker);
        self.operation.park(core, self.waiter);
    }

    #[inline]
    fn expects(&self, core: &Core) -> Option<ConnId> {
        self.operation.expects(core)
    }

    #[inline]
    fn is_due(&self) -> bool {
        self.operation.is_due()
    }
}
