//! The progress owner: who will look at the links next.
//!
//! ```text
//!                      a call or poll on a tokio runtime
//!          ┌───────────────────────────────────────────────────────┐
//!          │   a call or poll elsewhere,                           ▼
//!          │   and no future is parked          on a runtime
//!       Nobody ─────────────────────────► Caller ───────────────► Task
//!        │  ▲                               │                      │
//!  event │  │ the links are armed           │ watchdog             │ watchdog
//!        ▼  │ (from any state)              │                      │
//!       Thread ◄────────────────────────────┴──────────────────────┘
//! ```
//!
//! Whoever tries to arm the links, finds work and cannot stay makes the thread the owner. A future that spins, or a
//! turn of the task, takes over from the thread.
//!
//! A caller that leaves the lock hands over to a driver task on its tokio runtime, which costs nothing while one is
//! scheduled. Without a runtime it arms the links itself if any future is parked. So no parked future depends on a
//! timer, unless the runtime is blocked. The watchdog covers that, and work that nobody awaits.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The links are armed, and the gate is open.
    Nobody,
    /// The driver task. The watchdog runs.
    Task,
    /// A future is being polled, or none is parked and the last caller is likely to be back. The watchdog runs.
    Caller,
    /// The driver thread, which is awake or has been kicked.
    Thread,
}

/// What woke the driver thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Woken {
    pub by_links: bool,
    pub by_watchdog: bool,
    pub by_kick: bool,
}

/// What a caller must do as it leaves the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandOver {
    Nothing,
    /// Claim ownership for the task, and spawn it.
    SpawnTask,
    /// Arm the links, or else kick the thread.
    Arm,
    /// Claim ownership for itself.
    Keep,
}

/// What the driver task must do in its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskTurn {
    Drive,
    End,
}

/// What the driver thread must do after waking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadTurn {
    Sleep,
    /// Look at the links once. The owner may be computing; but it may also be back in a moment, so it stays the owner.
    Look,
    /// The thread is now the owner.
    Drive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Open,
    /// It has let an event through, and lets no other.
    Shut,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchdogTimer {
    Stopped,
    Running,
}

/// `R` names a runtime.
#[derive(Debug)]
pub struct Progress<R> {
    owner: Owner,
    /// The runtime that has a driver task of ours, scheduled or running.
    task: Option<R>,
    gate: Gate,
    watchdog: WatchdogTimer,
    /// No handle is left.
    is_retiring: bool,
}

impl<R: Copy + Eq> Progress<R> {
    pub fn new() -> Progress<R> {
        let (owner, gate, watchdog) = (Owner::Nobody, Gate::Open, WatchdogTimer::Stopped);
        Progress { owner, task: None, gate, watchdog, is_retiring: false }
    }

    #[inline]
    pub fn owner(&self) -> Owner {
        self.owner
    }

    /// Whether the watchdog is all that stands behind the owner.
    pub fn is_watched(&self) -> bool {
        matches!(self.owner, Owner::Task | Owner::Caller)
    }

    pub fn is_retiring(&self) -> bool {
        self.is_retiring
    }

    pub fn retire(&mut self) {
        self.is_retiring = true;
    }

    /// A caller on `runtime` leaves the lock, while `parked` futures rely on being woken.
    pub fn handle_leave(&mut self, runtime: Option<R>, parked: usize) -> HandOver {
        match (runtime, self.task) {
            (Some(runtime), Some(task)) if self.owner == Owner::Task && runtime == task => HandOver::Nothing,
            (Some(_), None) => {
                self.task = runtime;
                HandOver::SpawnTask
            }
            _ if self.owner == Owner::Thread => HandOver::Nothing,
            _ if parked > 0 => HandOver::Arm,
            _ => HandOver::Keep,
        }
    }

    /// The task or the caller takes over. Returns how the watchdog's timer was; it must now run.
    #[inline]
    pub fn claim(&mut self, owner: Owner) -> WatchdogTimer {
        self.owner = owner;
        debug_assert!(self.is_watched());
        std::mem::replace(&mut self.watchdog, WatchdogTimer::Running)
    }

    /// The links have been armed. Returns how the gate was; it must now be open.
    pub fn handle_armed(&mut self) -> Gate {
        self.owner = Owner::Nobody;
        std::mem::replace(&mut self.gate, Gate::Open)
    }

    /// The links have work for which nobody can stay, and the thread is being kicked.
    pub fn handle_kick(&mut self) {
        self.owner = Owner::Thread;
    }

    pub fn task_turn(&self) -> TaskTurn {
        if self.owner == Owner::Nobody || self.is_retiring { TaskTurn::End } else { TaskTurn::Drive }
    }

    /// The task ends, or its runtime has dropped it.
    pub fn handle_task_end(&mut self) {
        self.task = None;
    }

    /// The thread has woken. `by_watchdog` counts only if nobody has polled the links for the watchdog's whole period.
    pub fn handle_thread_wake(&mut self, woken: Woken) -> ThreadTurn {
        if woken.by_links {
            self.gate = Gate::Shut;
        }
        if woken.by_watchdog {
            self.watchdog = WatchdogTimer::Stopped;
        }
        match self.owner {
            Owner::Thread => {}
            Owner::Nobody if woken.by_links => {}
            Owner::Task | Owner::Caller if woken.by_watchdog || self.is_retiring => {}
            Owner::Task | Owner::Caller if woken.by_links => return ThreadTurn::Look,
            _ => return ThreadTurn::Sleep,
        }
        self.owner = Owner::Thread;
        ThreadTurn::Drive
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const LINKS: Woken = Woken { by_links: true, by_watchdog: false, by_kick: false };
    const WATCHDOG: Woken = Woken { by_links: false, by_watchdog: true, by_kick: false };
    const KICK: Woken = Woken { by_links: false, by_watchdog: false, by_kick: true };

    fn with_task_on(runtime: u8) -> Progress<u8> {
        let mut progress = Progress::new();
        assert_eq!(progress.handle_leave(Some(runtime), 0), HandOver::SpawnTask);
        assert_eq!(progress.claim(Owner::Task), WatchdogTimer::Stopped);
        progress
    }

    #[test]
    fn there_is_one_task_at_a_time() {
        let mut progress = with_task_on(1);
        assert_eq!(progress.handle_leave(Some(1), 5), HandOver::Nothing);
        assert_eq!(progress.handle_leave(Some(2), 0), HandOver::Keep);
        progress.handle_task_end();
        assert_eq!(progress.handle_leave(Some(2), 0), HandOver::SpawnTask);
    }

    #[test]
    fn a_parked_future_never_relies_on_another_runtime_or_on_a_caller() {
        assert_eq!(with_task_on(1).handle_leave(Some(2), 1), HandOver::Arm);
        assert_eq!(with_task_on(1).handle_leave(None, 1), HandOver::Arm);
        assert_eq!(Progress::<u8>::new().handle_leave(None, 1), HandOver::Arm);
    }

    #[test]
    fn a_caller_without_a_runtime_leaves_a_busy_thread_alone() {
        let mut progress = Progress::<u8>::new();
        progress.handle_kick();
        assert_eq!(progress.handle_leave(None, 1), HandOver::Nothing);
        assert_eq!(progress.handle_thread_wake(KICK), ThreadTurn::Drive);
    }

    #[test]
    fn an_event_shuts_the_gate_until_the_links_are_armed_again() {
        let mut progress = Progress::<u8>::new();
        assert_eq!(progress.handle_thread_wake(LINKS), ThreadTurn::Drive);
        assert_eq!([progress.handle_armed(), progress.handle_armed()], [Gate::Shut, Gate::Open]);
    }

    #[test]
    fn only_the_watchdog_takes_the_links_from_the_task() {
        let mut progress = with_task_on(1);
        assert_eq!(progress.handle_thread_wake(KICK), ThreadTurn::Sleep);
        assert_eq!((progress.handle_thread_wake(LINKS), progress.owner()), (ThreadTurn::Look, Owner::Task));
        assert_eq!(progress.claim(Owner::Task), WatchdogTimer::Running);
        assert_eq!((progress.handle_thread_wake(WATCHDOG), progress.owner()), (ThreadTurn::Drive, Owner::Thread));
        assert_eq!(progress.claim(Owner::Task), WatchdogTimer::Stopped);
    }

    #[test]
    fn armed_links_need_neither_the_task_nor_the_watchdog() {
        let mut progress = with_task_on(1);
        assert_eq!(progress.task_turn(), TaskTurn::Drive);
        progress.handle_armed();
        assert_eq!(progress.task_turn(), TaskTurn::End);
        assert_eq!(progress.handle_thread_wake(WATCHDOG), ThreadTurn::Sleep);
    }

    #[test]
    fn a_retiring_worker_is_left_to_the_thread() {
        let mut progress = with_task_on(1);
        progress.retire();
        assert_eq!(progress.task_turn(), TaskTurn::End);
        assert_eq!(progress.handle_thread_wake(KICK), ThreadTurn::Drive);
    }
}
