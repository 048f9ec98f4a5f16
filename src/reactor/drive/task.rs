//! The driver task: spins between the other tasks of the caller's runtime, and then arms the links. It sleeps on them
//! if it may and its runtime has an I/O driver, and otherwise ends. It never needs that runtime's timer.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use super::contract::{Driven, Listen, Platform};
use super::lock::{Poisoned, Shared};
use super::owner::{Owner, TaskTurn};
use super::spin::Stride;
use super::state::{Sleep, State};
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
        if matches!(state.progress.owner(), Owner::Task | Owner::Listener) {
            state.sleep_or_kick(shared.platform());
        }
    }
}

/// What the task does after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    Yield,
    Listen,
    End,
}

/// What the task has done before a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Last {
    Yield,
    Sleep,
    /// A sleep that left the thread to other tasks, on a runtime where that [is cheaper](Listen::beats_yield) than a yield.
    SleepAsYield,
}

pub fn spawn<C: Driven, P: Platform>(runtime: &P::Runtime, shared: Arc<Shared<C, P>>, may_listen: bool) {
    let duty = Duty(Some(shared));
    P::spawn(runtime, async move {
        let mut duty = duty;
        let shared = duty.0.as_deref().expect("the duty has just begun");
        let (mut listener, mut last) = (may_listen.then(|| shared.platform().listener()).flatten(), Last::Yield);
        loop {
            match (turn(shared, listener.is_some(), last), &mut listener) {
                (Ok(Next::Listen), Some(listening)) => {
                    let (is_running, has_waited) = tell_if_waited(listening.listen()).await;
                    last = if has_waited && listening.beats_yield() { Last::SleepAsYield } else { Last::Sleep };
                    if !is_running {
                        listener = None;
                    }
                }
                (Ok(Next::Yield), listener) => {
                    // Not after the first turn, since the task that it has woken comes first.
                    if std::mem::replace(&mut last, Last::Yield) == Last::Yield {
                        listener.iter_mut().for_each(Listen::mute);
                    }
                    shared.make_way();
                    P::yield_now().await;
                }
                _ => break,
            }
        }
        duty.0 = None;
    });
}

/// Gives the output of `future`, and whether it was ever pending.
async fn tell_if_waited<T>(future: impl Future<Output = T>) -> (T, bool) {
    let (mut future, mut polls) = (pin!(future), 0u64);
    let output = poll_fn(|cx| {
        polls += 1;
        future.as_mut().poll(cx)
    });
    (output.await, polls > 1)
}

fn turn<C: Driven, P: Platform>(shared: &Shared<C, P>, can_listen: bool, last: Last) -> Result<Next, Poisoned> {
    let has_slept = last != Last::Yield;
    let mut locked = shared.lock()?;
    let state = locked.state();
    match state.progress.handle_task_turn(has_slept) {
        TaskTurn::Drive => state.claim(shared.platform(), Owner::Task),
        TaskTurn::Rest if can_listen && state.progress.may_listen() => {
            state.progress.handle_listen();
            return Ok(Next::Listen);
        }
        TaskTurn::Rest | TaskTurn::End => {
            state.progress.handle_task_end();
            state.sleep_or_kick(shared.platform());
            return Ok(Next::End);
        }
    }
    // Tokio may run this task ahead of those that it woke. While many of them are still getting their turns, waking
    // more would only overfill the queue. If none came back during a yield, the rest are not about to. A sleep shows no
    // such thing: with an event pending it ends at once, before any other task has run.
    if !has_slept && !state.core.take_came_back() {
        state.core.forget_woken();
    }
    let woken = state.core.woken();
    if woken >= WAKE_BATCH / 2 {
        state.core.push();
        return Ok(Next::Yield);
    }
    state.slice.end();
    // The futures poll the links themselves. A pass now would only take in a message just before its receive is posted.
    if state.spin.take_hit() && state.core.parked() == 0 && !state.core.has_output() && !has_slept {
        return Ok(Next::Yield);
    }
    // A pass need not ask the poller, whose event would then end the next sleep too.
    if has_slept && !state.core.relies_on_poller() {
        state.core.poll_cold();
    }
    let mut moved = false;
    for _ in 0..TURN_PASSES {
        moved = state.pass(Turn::Full);
        if !moved || state.core.woken() > woken || state.step(Stride::Working) {
            break;
        }
    }
    // After a sleep, the task that was woken comes first. If this one sleeps meanwhile, that task's next call rouses it.
    let may_sleep = match last {
        Last::Yield => !moved,
        Last::Sleep => false,
        Last::SleepAsYield => state.core.woken() <= 1,
    };
    // Where spinning does not pay, there is no need for the clock, nor to offer the core just before giving it up.
    if may_sleep && let Some(next) = sleep_if_spent(shared, state, can_listen) {
        shared.count_tick();
        return Ok(next);
    }
    if has_slept {
        return Ok(Next::Yield);
    }
    if moved {
        shared.keep_time(state);
    } else {
        locked = shared.keep_time_idly(locked)?;
    }
    Ok(sleep_if_spent(shared, locked.state(), can_listen).unwrap_or(Next::Yield))
}

/// Arms the links, if the worker has spun for as long as it may and they have no work.
fn sleep_if_spent<C: Driven, P: Platform>(
    shared: &Shared<C, P>,
    state: &mut State<C, P>,
    can_listen: bool,
) -> Option<Next> {
    if state.progress.owner() != Owner::Task || !state.should_sleep() {
        return None;
    }
    if can_listen && state.progress.may_listen() {
        state.try_arm(shared.platform(), Sleep::Spent).then(|| state.progress.handle_listen())?;
        Some(Next::Listen)
    } else {
        state.try_sleep(shared.platform(), Sleep::Spent).then(|| state.progress.handle_task_end())?;
        Some(Next::End)
    }
}
