//! All that is under the lock, and the changes of owner that every party may make.

use super::contract::{Driven, Platform};
use super::convoy::Convoy;
use super::hold_off::HoldOff;
use super::lock::Poisoned;
use super::owner::{Gate, Owner, Progress, WatchdogTimer};
use super::patience::Spinning;
use super::slice::{Slice, TimeSlice};
use super::spin::{Advice, SpinPolicy, Stretch, Stride};
use super::watchdog::Drivers;
use super::yielding::YieldPolicy;
use crate::transport::Turn;

/// So many woken futures count as a queue.
const QUEUE_FUTURES: usize = 8;

/// Why the links are armed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// The worker has spun for as long as it may.
    Spent,
    /// Whoever was polling cannot stay, or makes way for a task.
    Early,
}

/// The core, and the state machines that decide how it is driven. Each of them guards its own invariants.
pub struct State<C, P: Platform> {
    pub core: C,
    pub progress: Progress<P::RuntimeId>,
    pub spin: SpinPolicy,
    pub hold_off: HoldOff,
    pub slice: TimeSlice,
    pub yielding: YieldPolicy,
    pub poisoned: Option<Poisoned>,
    /// The holder of the lock was unwinding before it took it, so that panic is not ours.
    pub holder_was_unwinding: bool,
    drivers: Drivers,
    convoy: Convoy,
    sleeps: u64,
    /// Passes that found nothing.
    pub spins: u64,
}

impl<C: Driven, P: Platform> State<C, P> {
    pub fn new(core: C, platform: &P, drivers: Drivers, spinning: Spinning) -> State<C, P> {
        let (now, stretch) = (platform.now(), Stretch::for_system_call(platform.system_call_time()));
        State {
            core,
            progress: Progress::new(),
            spin: SpinPolicy::new(now, stretch, spinning),
            hold_off: HoldOff::default(),
            slice: TimeSlice::new(stretch),
            yielding: YieldPolicy::new(now, stretch, spinning),
            poisoned: None,
            holder_was_unwinding: false,
            drivers,
            convoy: Convoy::None,
            sleeps: 0,
            spins: 0,
        }
    }

    pub fn sleeps(&self) -> u64 {
        self.sleeps
    }

    /// Counts a pass or a poll, and says whether it is time to read the clock.
    #[inline]
    pub fn step(&mut self, stride: Stride) -> bool {
        self.spin.step(self.core.meter(), stride)
    }

    /// Polls the links once, and says whether any bytes moved.
    #[inline(always)]
    pub fn pass(&mut self, turn: Turn) -> bool {
        let moved = self.core.pass(turn);
        self.spin.handle_pass(moved);
        self.convoy = Convoy::None;
        self.spins += u64::from(!moved);
        moved
    }

    /// Whether further tasks are about to be polled, with the driver task behind them.
    #[inline]
    pub fn has_queue(&self) -> bool {
        (self.core.woken() >= QUEUE_FUTURES || self.convoy == Convoy::Rolling) && self.progress.owner() == Owner::Task
    }

    /// Whether a poll by `task` should leave the output to a later one, so that one system call serves the sends of many.
    #[inline]
    pub fn may_put_off_push(&mut self, task: usize) -> bool {
        self.core.is_gathering_batch() && {
            self.convoy.handle_sender(task);
            self.has_queue()
        }
    }

    /// As of the last reading of the clock.
    pub fn review_slice(&mut self) -> Slice {
        self.slice.handle_time(self.spin.clock(), self.yielding.thinning())
    }

    /// Whether the task or the thread has spun for long enough.
    pub fn should_sleep(&self) -> bool {
        self.spin.advise_driver(self.core.meter(), self.yielding.is_crowded()) == Advice::Stop
    }

    /// Makes the task or the caller the owner, under the watchdog's eye.
    pub fn claim(&mut self, platform: &P, owner: Owner) {
        self.wake(platform);
        if self.progress.claim(owner) == WatchdogTimer::Stopped {
            platform.set_watchdog(self.drivers.first_period());
        }
    }

    /// Somebody is about to poll the links.
    pub fn wake(&mut self, platform: &P) {
        if self.spin.is_asleep() {
            self.spin.handle_wake(platform.now());
        }
    }

    /// Arms the links, and leaves them without an owner; `false` if there is work after all.
    pub fn try_sleep(&mut self, platform: &P, reason: Sleep) -> bool {
        if !self.try_arm(platform, reason) {
            return false;
        }
        if self.progress.handle_armed() == Gate::Shut {
            platform.open_gate();
        }
        if self.is_finished() {
            platform.kick();
        }
        true
    }

    /// The same, for an owner that goes on to sleep on them itself.
    pub fn try_arm(&mut self, platform: &P, reason: Sleep) -> bool {
        let is_busy = |core: &C| core.has_output() || core.wants_settling();
        self.core.settle();
        if is_busy(&self.core) || !self.core.arm() || is_busy(&self.core) {
            return false;
        }
        self.sleeps += u64::from(!self.progress.is_armed());
        self.slice.end();
        self.spin.handle_sleep(platform.now(), reason == Sleep::Spent);
        true
    }

    /// For a party that cannot stay.
    pub fn sleep_or_kick(&mut self, platform: &P) {
        if self.drivers == Drivers::Callers {
            while !self.try_sleep(platform, Sleep::Early) {
                self.pass(Turn::Full);
            }
        } else if self.progress.owner() != Owner::Thread && !self.try_sleep(platform, Sleep::Early) {
            self.progress.handle_kick();
            platform.kick();
        }
    }

    /// After work on the core by a party that will not hand over: sees that armed links are armed still.
    pub fn restore_sleep(&mut self, platform: &P) {
        if !self.progress.is_watched() || self.drivers == Drivers::Callers {
            self.sleep_or_kick(platform);
        }
    }

    /// Whether the driver thread may end.
    pub fn is_finished(&self) -> bool {
        self.progress.is_retiring() && !self.core.has_deadlines()
    }
}
