//! A user's call: it takes the lock, and sees that what it leaves undone gets done.

use std::sync::Arc;

use super::contract::{Driven, Platform};
use super::lock::{Locked, Poisoned, Shared};
use super::owner::{HandOver, Owner};
use super::task;
use super::watchdog::Drivers;

impl<C: Driven, P: Platform> Shared<C, P> {
    /// Runs `call` on the core.
    #[inline(always)]
    pub fn enter<T>(self: &Arc<Self>, call: impl FnOnce(&mut C) -> T) -> Result<T, Poisoned> {
        let mut locked = self.lock()?;
        let result = call(&mut locked);
        self.leave(locked);
        Ok(result)
    }

    /// As [`Shared::enter`], but sends what can be sent before it returns, and relies on no runtime: the caller may be
    /// the set-up thread, or a process that is about to end.
    pub fn enter_and_settle<T>(&self, call: impl FnOnce(&mut C) -> T) -> Result<T, Poisoned> {
        let mut locked = self.lock()?;
        let result = call(&mut locked);
        locked.settle();
        locked.state().restore_sleep(self.platform());
        Ok(result)
    }

    /// Unlocks after a call, or after a poll that did not park.
    // Inlined so that the guard stays in registers. As a rule the task is the owner, and this only unlocks.
    #[inline(always)]
    pub fn leave(self: &Arc<Self>, mut locked: Locked<'_, C, P>) {
        if locked.state().progress.owner() == Owner::Task { locked.unlock() } else { self.hand_over(locked) }
    }

    /// Unlocks, and makes sure of an owner that parked futures can rely on.
    pub(super) fn hand_over(self: &Arc<Self>, mut locked: Locked<'_, C, P>) {
        let state = locked.state();
        if self.drivers() == Drivers::Callers {
            return state.sleep_or_kick(self.platform());
        }
        let runtime = if self.drivers() == Drivers::TaskAndThread { P::current_runtime() } else { None };
        match state.progress.handle_leave(runtime.as_ref().map(P::runtime_id), state.core.parked()) {
            HandOver::Nothing => {}
            HandOver::Keep => state.claim(self.platform(), Owner::Caller),
            HandOver::Arm => state.sleep_or_kick(self.platform()),
            HandOver::GiveToTask => state.claim(self.platform(), Owner::Task),
            HandOver::SpawnTask => {
                state.claim(self.platform(), Owner::Task);
                let may_listen = state.progress.may_listen();
                drop(locked);
                return task::spawn(&runtime.expect("a task is asked for only on a runtime"), self.clone(), may_listen);
            }
        }
        if state.progress.take_rouse() {
            drop(locked);
            self.platform().rouse_listener();
        }
    }

    /// The last handle is gone: the driver thread ends, and drops the links, once all closes have.
    pub fn retire(&self) {
        match self.lock() {
            Ok(mut locked) => locked.state().progress.retire(),
            Err(Poisoned::ByPanic) => {}
            Err(Poisoned::ByFork) => return,
        }
        self.platform().kick();
        self.platform().rouse_listener();
    }
}
