//! Who will look at the links next.
//!
//! A caller that leaves the lock hands over to a driver task on its tokio runtime, which costs nothing while one is
//! scheduled. Without a runtime it arms the links itself if any future is parked. So no parked future depends on a
//! timer, unless the runtime is blocked. The watchdog covers that, and work that nobody awaits.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{self, Handle};

use super::{Core, Locked, Reactor, task};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Attendant {
    /// Nobody: the links are armed, and the gate is open.
    #[default]
    Asleep,
    /// The driver task. The watchdog runs.
    Task,
    /// Nobody is parked, and the last caller is likely to be back. The watchdog runs.
    Caller,
    /// The driver thread, which is awake or has been kicked.
    Thread,
}

#[derive(Debug, Default)]
pub struct Attention {
    pub attendant: Attendant,
    /// The runtime that has a driver task of ours, scheduled or running.
    pub task: Option<runtime::Id>,
    /// The gate has let an event through, and lets no other.
    pub gate_shut: bool,
    pub watchdog_runs: bool,
    /// No handle is left.
    pub retiring: bool,
}

impl Attention {
    /// Whether the watchdog is all that stands behind the attendant.
    pub fn is_watched(&self) -> bool {
        matches!(self.attendant, Attendant::Task | Attendant::Caller)
    }
}

impl Reactor {
    /// The watchdog's first and longest period. Each look interrupts a busy core for some microseconds.
    pub(super) fn watchdog_periods(&self) -> (Duration, Duration) {
        let (first, longest) = if self.config.driver_thread { (100, 400) } else { (2000, 8000) };
        (Duration::from_micros(first), Duration::from_micros(longest))
    }

    /// Unlocks after a user's call or poll. `parking` says that the caller now relies on being woken.
    #[inline(always)]
    pub fn leave(self: &Arc<Self>, core: Locked<'_>, parking: bool) {
        if core.attention.attendant != Attendant::Task || parking {
            self.hand_over(core);
        }
    }

    fn hand_over(self: &Arc<Self>, mut core: Locked<'_>) {
        let runtime = if self.config.driver_thread { None } else { Handle::try_current().ok() };
        match (runtime, core.attention.task) {
            (Some(runtime), Some(id)) if core.attention.attendant == Attendant::Task && runtime.id() == id => {}
            (Some(runtime), None) => {
                core.attention.task = Some(runtime.id());
                self.attend(&mut core, Attendant::Task);
                drop(core);
                task::spawn(&runtime, self.clone());
            }
            _ if core.attention.attendant == Attendant::Thread => {}
            _ if core.engine.outbox.parked > 0 => self.rest_or_kick(&mut core),
            _ => self.attend(&mut core, Attendant::Caller),
        }
    }

    /// Puts the task or the caller in charge, under the watchdog's eye.
    pub(super) fn attend(&self, core: &mut Core, attendant: Attendant) {
        core.attention.attendant = attendant;
        core.pace.wake_up();
        if !std::mem::replace(&mut core.attention.watchdog_runs, true) {
            self.gate.watchdog.set(self.watchdog_periods().0);
        }
    }

    /// Arms everything; `false` if there is work after all.
    pub(super) fn rest(&self, core: &mut Core) -> bool {
        core.settle();
        let busy = |core: &Core| core.has_output() || core.engine.wants_settling();
        if busy(core) || !core.links.arm(&mut core.engine) || busy(core) {
            return false;
        }
        if std::mem::take(&mut core.attention.gate_shut) {
            self.gate.open(core.links.poller());
        }
        core.sleeps += u64::from(core.attention.attendant != Attendant::Asleep);
        core.attention.attendant = Attendant::Asleep;
        core.pace.fall_asleep();
        if core.attention.retiring && !core.engine.has_deadlines() {
            self.gate.kick();
        }
        true
    }

    /// For a caller that cannot stay.
    pub(super) fn rest_or_kick(&self, core: &mut Core) {
        if core.attention.attendant != Attendant::Thread && !self.rest(core) {
            core.attention.attendant = Attendant::Thread;
            self.gate.kick();
        }
    }
}
