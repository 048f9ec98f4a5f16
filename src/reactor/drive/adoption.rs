//! A thread that is blocked on a future has nothing else to do, so it drives the worker in the driver task's place.

use std::sync::Arc;

use super::contract::{Adopted, Driven, Platform, Turns};
use super::lock::{Poisoned, Shared};
use super::owner::Owner;
use super::spin::Stride;
use super::state::Sleep;
use crate::transport::Turn;

impl<C: Driven, P: Platform> Adopted for Shared<C, P> {
    fn take_turn(&self) -> Turns {
        let turns = self.turn_for_blocked_thread().unwrap_or(Turns::Over);
        self.make_way();
        turns
    }

    fn give_back(self: Arc<Self>) {
        let _ = self.enter(|_| ());
    }
}

impl<C: Driven, P: Platform> Shared<C, P> {
    fn turn_for_blocked_thread(&self) -> Result<Turns, Poisoned> {
        let mut locked = self.lock()?;
        let state = locked.state();
        match state.progress.owner() {
            Owner::Nobody | Owner::Listener => return Ok(Turns::Over),
            Owner::Thread => state.claim(self.platform(), Owner::Caller),
            Owner::Task | Owner::Caller => {}
        }
        state.core.forget_woken();
        let moved = state.pass(Turn::Full);
        if state.core.woken() > 0 {
            return Ok(Turns::GoOn);
        }
        if state.step(Stride::Spinning) || state.yielding.is_crowded() {
            if moved {
                self.keep_time(state);
            } else {
                locked = self.keep_time_idly(locked)?;
            }
        }
        let state = locked.state();
        let sleeps = state.should_sleep() && state.try_sleep(self.platform(), Sleep::Spent);
        Ok(if sleeps { Turns::Over } else { Turns::GoOn })
    }
}
