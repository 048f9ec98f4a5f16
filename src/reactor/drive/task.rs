//! The driver task: spins between the other tasks of the caller's runtime, and ends by arming the links.
//!
//! It needs neither that runtime's I/O driver nor its timer.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use super::contract::{Driven, Platform};
use super::lock::{Poisoned, Shared};
use super::owner::{Owner, TaskTurn};
use super::spin::Stride;
use super::state::Sleep;
use crate::transport::{Turn, WAKE_BATCH};

/// Passes in a turn, while they find a little work and wake nobody.
const TURN_PASSES: usize = 4;

/// The duty to drive. A runtime that drops the task drops this too, and the duty passes on.
struct Duty<C: Driven, P: Platform>(Option<Arc<Shared<C, P>>>);

impl<C: Driven, P: Platform> Drop for Duty<C, P> {
    fn drop(&mut self) {
        let Some(shared) = &self.0 else { return };
        let Ok(mut locked) = shared.lock() else { return };
        let state = locked.state();
        state.progress.handle_task_end();
        if state.progress.owner() == Owner::Task {
            state.sleep_or_kick(shared.platform());
        }
    }
}

pub fn spawn<C: Driven, P: Platform>(runtime: &P::Runtime, shared: Arc<Shared<C, P>>) {
    let duty = Duty(Some(shared));
    P::spawn(runtime, async move {
        let mut duty = duty;
        while let Some(shared) = duty.0.as_deref().filter(|shared| turn(shared) == Ok(Continue(()))) {
            shared.make_way();
            P::yield_now().await;
        }
        duty.0 = None;
    });
}

fn turn<C: Driven, P: Platform>(shared: &Shared<C, P>) -> Result<ControlFlow<()>, Poisoned> {
    let mut locked = shared.lock()?;
    let state = locked.state();
    if state.progress.task_turn() == TaskTurn::End {
        state.progress.handle_task_end();
        state.sleep_or_kick(shared.platform());
        return Ok(Break(()));
    }
    state.claim(shared.platform(), Owner::Task);
    // Tokio may run this task ahead of those that it woke. While many of them are still getting their turns, waking
    // more would only overfill the queue. If none came back since the last turn, the rest are not about to.
    if !state.core.take_came_back() {
        state.core.forget_woken();
    }
    let woken = state.core.woken();
    if woken >= WAKE_BATCH / 2 {
        state.core.push();
        return Ok(Continue(()));
    }
    state.slice.end();
    let mut moved = false;
    for _ in 0..TURN_PASSES {
        moved = state.pass(Turn::Full);
        if !moved || state.core.woken() > woken || state.step(Stride::Working) {
            break;
        }
    }
    if moved {
        shared.keep_time(state);
    } else {
        locked = shared.keep_time_idly(locked)?;
    }
    let state = locked.state();
    if state.progress.owner() == Owner::Task && state.should_sleep() && state.try_sleep(shared.platform(), Sleep::Spent)
    {
        state.progress.handle_task_end();
        return Ok(Break(()));
    }
    Ok(Continue(()))
}
