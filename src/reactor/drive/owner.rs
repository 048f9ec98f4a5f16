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
//!       Thread ◄────────────────────────────┴──────────────────────┤
//!          ▲                                                       │ ▲ an event, or
//!          │    watchdog, after an event or a long silence         ▼ │ a call on its runtime
//!          └─────────────────────────────────────────────────── Listener
//! ```
//!
//! As the listener, the task sleeps on the armed links in its runtime's own epoll set, so that a message wakes one
//! thread and not two. Setting that up costs time for each link, so it waits until one runtime has had several tasks.
//!
//! Whoever tries to arm the links, finds work and cannot stay makes the thread the owner. A future that spins, or a
//! turn of the task, takes over from the thread.
//!
//! A caller that leaves the lock hands over to a driver task on its tokio runtime, which costs nothing while one is
//! scheduled. Without a runtime it arms the links itself if any future is parked. So no parked future depends on a
//! timer, unless the runtime is blocked. The watchdog covers that, and work that nobody awaits.

/// The task that may listen is this one in a row on one runtime.
const LISTENING_TASK: u8 = if cfg!(loom) { 1 } else { 4 };
/// After so many periods of the watchdog without an event, the thread listens too, and the watchdog can stop.
const QUIET_PERIODS: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The links are armed, and the gate is open.
    Nobody,
    /// The links are armed, and the driver task sleeps on them. The watchdog runs.
    Listener,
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
    /// Claim ownership for the task, which is asleep.
    GiveToTask,
    /// Arm the links, or else kick the thread.
    Arm,
    /// Claim ownership for itself.
    Keep,
}

/// What the driver task must do in its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskTurn {
    Drive,
    /// Somebody else has armed the links.
    Rest,
    End,
}

/// What the driver thread must do after waking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadTurn {
    Sleep,
    /// Set the watchdog again, and sleep.
    KeepWatch,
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
    /// That task sleeps until an event comes, or it is roused.
    is_listening: bool,
    /// The last runtime that has asked for a task, and how many it has got in a row.
    streak: (Option<R>, u8),
    quiet_periods: u8,
    gate: Gate,
    watchdog: WatchdogTimer,
    /// No handle is left.
    is_retiring: bool,
}

impl<R: Copy + Eq> Progress<R> {
    pub fn new() -> Progress<R> {
        let (owner, gate, watchdog) = (Owner::Nobody, Gate::Open, WatchdogTimer::Stopped);
        let (task, streak) = (None, (None, 0));
        Progress { owner, task, is_listening: false, streak, quiet_periods: 0, gate, watchdog, is_retiring: false }
    }

    #[inline]
    pub fn owner(&self) -> Owner {
        self.owner
    }

    pub fn is_armed(&self) -> bool {
        matches!(self.owner, Owner::Nobody | Owner::Listener)
    }

    /// Whether the owner polls the links, with only the watchdog behind it.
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
        if runtime.is_some() && runtime != self.streak.0 {
            self.streak = (runtime, 0);
        }
        let is_home = runtime.is_some() && runtime == self.task;
        match (runtime, self.task) {
            _ if is_home && self.owner == Owner::Task => HandOver::Nothing,
            _ if is_home && self.is_listening => HandOver::GiveToTask,
            (Some(_), None) => {
                (self.task, self.streak.1) = (runtime, self.streak.1.saturating_add(1));
                HandOver::SpawnTask
            }
            _ if self.owner == Owner::Thread => HandOver::Nothing,
            _ if parked > 0 => HandOver::Arm,
            _ => HandOver::Keep,
        }
    }

    /// Whether the task must be woken, since it has become the owner or should end. It then counts as awake.
    pub fn take_rouse(&mut self) -> bool {
        (self.owner == Owner::Task || !self.may_listen()) && std::mem::take(&mut self.is_listening)
    }

    /// Whether the task may sleep on the links. If not it ends, which lets another runtime have one.
    pub fn may_listen(&self) -> bool {
        self.streak == (self.task, LISTENING_TASK) && !self.is_retiring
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

    /// The task goes to sleep on the links, which it has armed itself if it is the owner.
    pub fn handle_listen(&mut self) {
        self.is_listening = true;
        if self.owner == Owner::Task {
            (self.owner, self.quiet_periods) = (Owner::Listener, 0);
        }
    }

    /// The task has its turn.
    pub fn handle_task_turn(&mut self, has_slept: bool) -> TaskTurn {
        self.is_listening = false;
        match self.owner {
            _ if self.is_retiring => TaskTurn::End,
            Owner::Nobody if !(has_slept && self.may_listen()) => TaskTurn::Rest,
            _ => TaskTurn::Drive,
        }
    }

    /// The task ends, or its runtime has dropped it.
    pub fn handle_task_end(&mut self) {
        (self.task, self.is_listening) = (None, false);
    }

    /// The thread has woken. `by_watchdog` counts only if nobody has polled the links for the watchdog's whole period.
    pub fn handle_thread_wake(&mut self, woken: Woken, has_event: impl FnOnce() -> bool) -> ThreadTurn {
        if woken.by_links {
            self.gate = Gate::Shut;
        }
        if woken.by_watchdog {
            self.watchdog = WatchdogTimer::Stopped;
        }
        match self.owner {
            Owner::Thread => {}
            Owner::Nobody if woken.by_links => {}
            Owner::Listener
                if woken.by_watchdog && self.quiet_periods < QUIET_PERIODS && !self.is_retiring && !has_event() =>
            {
                (self.watchdog, self.quiet_periods) = (WatchdogTimer::Running, self.quiet_periods + 1);
                return ThreadTurn::KeepWatch;
            }
            Owner::Listener | Owner::Task | Owner::Caller if woken.by_watchdog || self.is_retiring => {}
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
        assert_eq!(progress.handle_thread_wake(KICK, || false), ThreadTurn::Drive);
    }

    #[test]
    fn an_event_shuts_the_gate_until_the_links_are_armed_again() {
        let mut progress = Progress::<u8>::new();
        assert_eq!(progress.handle_thread_wake(LINKS, || false), ThreadTurn::Drive);
        assert_eq!([progress.handle_armed(), progress.handle_armed()], [Gate::Shut, Gate::Open]);
    }

    #[test]
    fn only_the_watchdog_takes_the_links_from_the_task() {
        let mut progress = with_task_on(1);
        assert_eq!(progress.handle_thread_wake(KICK, || false), ThreadTurn::Sleep);
        assert_eq!((progress.handle_thread_wake(LINKS, || false), progress.owner()), (ThreadTurn::Look, Owner::Task));
        assert_eq!(progress.claim(Owner::Task), WatchdogTimer::Running);
        assert_eq!(
            (progress.handle_thread_wake(WATCHDOG, || false), progress.owner()),
            (ThreadTurn::Drive, Owner::Thread)
        );
        assert_eq!(progress.claim(Owner::Task), WatchdogTimer::Stopped);
    }

    #[test]
    fn armed_links_need_neither_the_task_nor_the_watchdog() {
        let mut progress = with_task_on(1);
        assert_eq!(progress.handle_task_turn(false), TaskTurn::Drive);
        progress.handle_armed();
        assert_eq!(progress.handle_task_turn(false), TaskTurn::Rest);
        assert_eq!(progress.handle_thread_wake(WATCHDOG, || false), ThreadTurn::Sleep);
    }

    #[test]
    fn a_retiring_worker_is_left_to_the_thread() {
        let mut progress = with_task_on(1);
        progress.retire();
        assert_eq!(progress.handle_task_turn(false), TaskTurn::End);
        assert_eq!(progress.handle_thread_wake(KICK, || false), ThreadTurn::Drive);
    }

    fn with_listener_on(runtime: u8) -> Progress<u8> {
        let mut progress = with_task_on(runtime);
        for _ in 1..LISTENING_TASK {
            assert!(!progress.may_listen());
            progress.handle_task_end();
            assert_eq!(progress.handle_leave(Some(runtime), 0), HandOver::SpawnTask);
        }
        assert!(progress.may_listen());
        progress.handle_listen();
        progress
    }

    #[test]
    fn a_listener_is_roused_once_to_drive_for_its_runtime_or_to_end_for_another() {
        let mut progress = with_listener_on(1);
        assert_eq!((progress.handle_leave(None, 1), progress.take_rouse()), (HandOver::Arm, false));
        assert_eq!(progress.handle_leave(Some(1), 0), HandOver::GiveToTask);
        progress.claim(Owner::Task);
        assert_eq!([progress.take_rouse(), progress.take_rouse()], [true, false]);

        let mut progress = with_listener_on(1);
        assert_eq!((progress.handle_leave(Some(2), 1), progress.take_rouse()), (HandOver::Arm, true));
        assert!(!progress.may_listen());
    }

    #[test]
    fn the_thread_takes_over_from_a_listener_that_has_missed_an_event_or_has_had_none_for_long() {
        let mut progress = with_listener_on(1);
        assert_eq!(progress.handle_thread_wake(LINKS, || true), ThreadTurn::Sleep);
        assert_eq!(progress.handle_thread_wake(WATCHDOG, || true), ThreadTurn::Drive);

        let mut progress = with_listener_on(1);
        let turns = [(); 3].map(|()| progress.handle_thread_wake(WATCHDOG, || false));
        assert_eq!(turns, [ThreadTurn::KeepWatch, ThreadTurn::KeepWatch, ThreadTurn::Drive]);
        progress.handle_armed();
        assert_eq!(progress.handle_task_turn(true), TaskTurn::Drive);
    }
}
