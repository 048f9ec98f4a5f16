//! The driver task: spins between the other tasks of the caller's runtime, and ends by arming the links.
//!
//! It needs neither that runtime's I/O driver nor its timer.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::Reactor;
use super::attention::Attendant;
use super::links::WAKE_BATCH;

/// Passes in a turn, while they find a little work and wake nobody.
const TURN_PASSES: usize = 4;

/// The duty to attend. A runtime that drops the task drops this too, and the duty passes on.
struct Duty(Option<Arc<Reactor>>);

impl Drop for Duty {
    fn drop(&mut self) {
        let Some(reactor) = &self.0 else { return };
        let mut core = reactor.lock();
        core.attention.task = None;
        if core.attention.attendant == Attendant::Task {
            reactor.rest_or_kick(&mut core);
        }
    }
}

pub fn spawn(runtime: &Handle, reactor: Arc<Reactor>) {
    let duty = Duty(Some(reactor));
    runtime.spawn(async move {
        let mut duty = duty;
        while let Some(reactor) = duty.0.as_deref().filter(|reactor| turn(reactor)) {
            reactor.make_way();
            tokio::task::yield_now().await;
        }
        duty.0 = None;
    });
}

/// Says whether to come back.
fn turn(reactor: &Reactor) -> bool {
    let mut core = reactor.lock();
    if core.attention.attendant == Attendant::Asleep || core.attention.retiring {
        core.attention.task = None;
        reactor.rest_or_kick(&mut core);
        return false;
    }
    reactor.attend(&mut core, Attendant::Task);
    // Tokio may run this task ahead of those that it woke. While many of them are still getting their turns, waking
    // more would only overfill the queue. If none came back since the last turn, the rest are not about to.
    if !std::mem::take(&mut core.engine.outbox.one_came_back) {
        core.engine.outbox.woken = 0;
    }
    let woken = core.engine.outbox.woken;
    if woken >= WAKE_BATCH / 2 {
        core.push();
        return true;
    }
    core.pace.end_slice();
    let mut moved = false;
    for _ in 0..TURN_PASSES {
        moved = core.pass(true);
        if !moved || core.engine.outbox.woken > woken || core.step(4) {
            break;
        }
    }
    reactor.keep_time(&mut core, !moved);
    if core.is_tired() && reactor.rest(&mut core) {
        core.attention.task = None;
        return false;
    }
    true
}
