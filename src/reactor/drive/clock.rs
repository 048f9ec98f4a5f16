//! What every driver does when it reads the clock: the tick's work, and yielding the core.

use super::contract::{Driven, Platform};
use super::lock::{Locked, Poisoned, Shared};
use super::owner::Owner;
use super::spin::Interval;
use super::state::State;
use super::yielding::{Offer, Yield};
use crate::transport::WAKE_BATCH;

impl<C: Driven, P: Platform> Shared<C, P> {
    /// Reads the clock, and does the tick's work if it is due. Says whether it was.
    pub(super) fn keep_time(&self, state: &mut State<C, P>) -> bool {
        let State { core, spin, yielding, progress, .. } = state;
        if spin.handle_time(self.platform().now(), core.meter()) == Interval::Traffic {
            yielding.handle_traffic();
        }
        let ticked = spin.take_tick() && self.count_tick().is_multiple_of(yielding.thinning().into());
        if ticked {
            // While the driver task's passes ask the poller, they wake tasks no faster than those run.
            if core.woken() < WAKE_BATCH / 2 || !core.relies_on_poller() || progress.owner() != Owner::Task {
                core.poll_cold();
            }
            core.age();
            core.settle();
        }
        spin.start_stride(core.meter());
        ticked
    }

    /// As [`Shared::keep_time`], after a pass that found nothing. This may unlock for a while, so the owner may change.
    pub(super) fn keep_time_idly<'a>(&'a self, mut locked: Locked<'a, C, P>) -> Result<Locked<'a, C, P>, Poisoned> {
        let ticked = self.keep_time(locked.state());
        let State { core, spin, yielding, .. } = locked.state();
        let is_quiet = spin.silence(core.meter()).is_some_and(|silence| !silence.is_zero());
        if !ticked && is_quiet && (core.wants_settling() || core.has_deadlines()) {
            core.settle();
        }
        let Some(silence) = spin.silence(core.meter()) else { return Ok(locked) };
        match yielding.handle_empty_pass(spin.clock(), silence) {
            Offer::NotYet => {
                if core.use_idle_time() {
                    spin.end_stride();
                }
                return Ok(locked);
            }
            Offer::GiveUp(counted) => spin.handle_absence(spin.clock(), counted),
            Offer::Yield => locked = self.yield_core(locked)?,
        }
        let State { core, spin, yielding, progress, .. } = locked.state();
        // Links that were armed meanwhile must be left alone, or an event would be taken and never followed up.
        if !yielding.is_crowded() && !progress.is_armed() {
            core.poll_cold();
        }
        spin.start_stride(core.meter());
        Ok(locked)
    }

    fn yield_core<'a>(&'a self, locked: Locked<'a, C, P>) -> Result<Locked<'a, C, P>, Poisoned> {
        drop(locked);
        let start = self.platform().now();
        self.platform().yield_core();
        let end = self.platform().now();
        let mut locked = self.lock()?;
        let State { core, spin, yielding, .. } = locked.state();
        let (away, bytes, ranks_per_core) = (end - start, core.meter().bytes(), core.ranks_per_core());
        let preemptions = yielding.needs_preemptions(away).then(|| self.platform().preemptions());
        spin.handle_absence(end, yielding.handle_yield(Yield { start, away, preemptions, bytes, ranks_per_core }));
        Ok(locked)
    }
}
