//! The driver thread: sleeps on the armed links, and takes over when the watchdog finds that nobody polls them.

use super::contract::{Driven, Platform};
use super::lock::{Locked, Poisoned, Shared};
use super::owner::{Owner, ThreadTurn, Woken};
use super::spin::Stride;
use super::state::Sleep;
use super::sync::contain_panic;
use super::watchdog::{Verdict, Watchdog};
use crate::transport::Turn;

impl<C: Driven, P: Platform> Shared<C, P> {
    /// The thread's whole life. It ends, with the links dropped, once the worker has retired or is poisoned.
    pub fn run_thread(&self) {
        contain_panic(|| self.serve_gate());
    }

    fn serve_gate(&self) -> Result<(), Poisoned> {
        let mut watchdog = Watchdog::new(self.drivers());
        loop {
            let mut woken = self.platform().wait_at_gate();
            if woken.by_watchdog
                && let Verdict::LookAgainIn(period) = watchdog.handle_expiry(self.ticks())
            {
                self.platform().set_watchdog(period);
                woken.by_watchdog = false;
            }
            if woken == Woken::default() {
                continue;
            }
            let mut locked = self.lock()?;
            match locked.state().progress.handle_thread_wake(woken, || self.platform().has_link_event()) {
                ThreadTurn::Sleep => {}
                ThreadTurn::KeepWatch => self.platform().set_watchdog(watchdog.longest_period()),
                ThreadTurn::Look => locked.look_everywhere(),
                ThreadTurn::Drive => {
                    locked = self.drive(locked)?;
                    watchdog.ignore(self.ticks());
                }
            }
            if locked.state().is_finished() {
                locked.drop_links();
                return Ok(());
            }
        }
    }

    /// Drives until the links are armed, or somebody else has taken over.
    fn drive<'a>(&'a self, mut locked: Locked<'a, C, P>) -> Result<Locked<'a, C, P>, Poisoned> {
        locked.state().wake(self.platform());
        locked.forget_woken();
        locked.poll_cold();
        while locked.state().progress.owner() == Owner::Thread {
            let state = locked.state();
            let moved = state.pass(Turn::Full);
            // A task that is woken will do its own spinning, and may need this core for it.
            let woke = state.core.woken() > 0;
            state.core.forget_woken();
            let reason = if woke || state.progress.is_retiring() { Sleep::Early } else { Sleep::Spent };
            if (reason == Sleep::Early || state.should_sleep()) && state.try_sleep(self.platform(), reason) {
                break;
            }
            if state.step(Stride::Spinning) || state.yielding.is_crowded() {
                if moved {
                    self.keep_time(state);
                } else {
                    locked = self.keep_time_idly(locked)?;
                }
            }
            if self.is_contended() || locked.has_deferred() {
                drop(locked);
                self.make_way();
                locked = self.lock()?;
            }
        }
        Ok(locked)
    }
}
