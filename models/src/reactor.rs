//! The real `attention`, `task`, `thread` and `wait`, around a core with one link and a kernel of a few flags.
//!
//! A message is a number. Spinning ends after one pass that finds nothing, so that every model is finite.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::task::Waker;
use std::time::Duration;

use loom::sync::{Arc, Condvar, Mutex, MutexGuard};

mod attention {
    include!(concat!(env!("OUT_DIR"), "/attention.rs"));
}
mod links {
    pub const WAKE_BATCH: usize = 128;
}
mod task {
    include!(concat!(env!("OUT_DIR"), "/task.rs"));
}
pub mod thread {
    use std::sync::atomic::Ordering::Relaxed;

    use super::attention::Attendant;
    use super::{Locked, Reactor};
    include!(concat!(env!("OUT_DIR"), "/thread.rs"));
}
pub mod wait {
    include!(concat!(env!("OUT_DIR"), "/wait.rs"));
}

#[derive(Default)]
struct Flags {
    messages: Vec<usize>,
    /// The link wants the doorbell; ringing it clears this.
    armed: bool,
    /// The doorbell has rung, so the poller is readable.
    rung: bool,
    gate_shut: bool,
    kicked: bool,
    watchdog_set: bool,
    /// Whether a watchdog that is set ever expires.
    time_passes: bool,
}

#[derive(Clone, Default)]
pub struct Kernel(Arc<(Mutex<Flags>, Condvar)>);

impl Kernel {
    fn with<T>(&self, action: impl FnOnce(&mut Flags) -> T) -> T {
        let result = action(&mut self.0.0.lock().unwrap());
        self.0.1.notify_one();
        result
    }

    /// The other process sends a message.
    pub fn deliver(&self, message: usize) {
        self.with(|flags| {
            flags.messages.push(message);
            flags.rung |= std::mem::take(&mut flags.armed);
        });
    }
}

pub struct Watchdog(Kernel);

impl Watchdog {
    fn set(&self, _: Duration) {
        self.0.with(|flags| flags.watchdog_set = true);
    }
}

pub struct Woken {
    by_links: bool,
    by_watchdog: bool,
    by_kick: bool,
}

pub struct Gate {
    watchdog: Watchdog,
}

impl Gate {
    fn open(&self, poller: &Kernel) {
        poller.with(|flags| flags.gate_shut = false);
    }

    fn kick(&self) {
        self.watchdog.0.with(|flags| flags.kicked = true);
    }

    fn wait(&self) -> Woken {
        let (flags, changed) = &*self.watchdog.0.0;
        let mut flags = flags.lock().unwrap();
        loop {
            let by_links = flags.rung && !std::mem::replace(&mut flags.gate_shut, true);
            let by_watchdog = flags.time_passes && std::mem::take(&mut flags.watchdog_set);
            let by_kick = std::mem::take(&mut flags.kicked);
            if by_links || by_watchdog || by_kick {
                return Woken { by_links, by_watchdog, by_kick };
            }
            flags = changed.wait(flags).unwrap();
        }
    }
}

#[derive(Default)]
pub struct Outbox {
    parked: usize,
    woken: usize,
    one_came_back: bool,
}

#[derive(Default)]
pub struct Engine {
    outbox: Outbox,
    pub arrived: Vec<usize>,
    waiting: Vec<(usize, Waker)>,
    to_wake: Vec<Waker>,
}

impl Engine {
    pub fn park(&mut self, message: usize, waker: &Waker) {
        self.waiting.retain(|waiting| waiting.0 != message);
        self.waiting.push((message, waker.clone()));
        self.outbox.parked = self.waiting.len();
    }

    fn wants_settling(&self) -> bool {
        false
    }

    fn has_deadlines(&self) -> bool {
        false
    }
}

pub struct Links {
    kernel: Kernel,
    hot: bool,
    flushes: u64,
}

impl Links {
    fn poller(&self) -> &Kernel {
        &self.kernel
    }

    fn hot_count(&self) -> usize {
        self.hot.into()
    }

    fn warm(&mut self, _: crate::proto::ConnId) {
        if !std::mem::replace(&mut self.hot, true) {
            self.kernel.with(|flags| flags.armed = false);
        }
    }

    fn poll_hot(&mut self, engine: &mut Engine, _: bool) -> bool {
        let messages =
            if self.hot { self.kernel.with(|flags| std::mem::take(&mut flags.messages)) } else { Vec::new() };
        for (_, waker) in engine.waiting.extract_if(.., |waiting| messages.contains(&waiting.0)) {
            engine.to_wake.push(waker);
            engine.outbox.woken += 1;
        }
        engine.outbox.parked = engine.waiting.len();
        engine.arrived.extend(&messages);
        !messages.is_empty()
    }

    fn arm(&mut self, _: &mut Engine) -> bool {
        self.hot = self.hot
            && !self.kernel.with(|flags| {
                flags.armed = flags.messages.is_empty();
                flags.armed
            });
        !self.hot
    }

    fn remove_all(&mut self) {}
}

#[derive(Default)]
pub struct Pace {
    must_yield: bool,
    /// The last pass found nothing.
    idle: bool,
}

impl Pace {
    fn wake_up(&mut self) {}
    fn fall_asleep(&mut self) {}
    fn end_slice(&mut self) {}
    fn hit(&mut self) {}
    fn miss(&mut self) {}
    fn waits_alone(&mut self, _: &Waker) -> bool {
        true
    }
}

#[derive(Default)]
pub struct Runner {
    chores: Vec<()>,
}

pub struct Core {
    pub engine: Engine,
    links: Links,
    runner: Runner,
    pace: Pace,
    attention: attention::Attention,
    sleeps: u64,
}

impl Core {
    fn poll_cold(&mut self) {
        if self.links.kernel.with(|flags| std::mem::take(&mut flags.rung)) {
            self.links.warm(crate::proto::ConnId);
        }
    }

    fn pass(&mut self, greedy: bool) -> bool {
        if !self.links.hot {
            self.poll_cold();
        }
        self.pace.idle = !self.links.poll_hot(&mut self.engine, greedy);
        !self.pace.idle
    }

    fn look_everywhere(&mut self) {
        self.poll_cold();
        self.pass(true);
    }

    fn has_deferred(&self) -> bool {
        !self.engine.to_wake.is_empty()
    }

    fn is_tired(&self) -> bool {
        self.pace.idle
    }

    fn future_may_spin(&self) -> bool {
        !self.pace.idle
    }

    fn step(&mut self, _: u64) -> bool {
        true
    }

    fn has_output(&self) -> bool {
        false
    }

    fn is_crowded(&self) -> bool {
        false
    }

    fn slice_is_over(&mut self) -> bool {
        false
    }

    fn push(&mut self) {}
    fn settle(&mut self) {}
}

pub struct Config {
    driver_thread: bool,
}

pub struct Reactor {
    core: Mutex<Core>,
    /// No wake-up depends on these three, so loom need not reorder them.
    contenders: AtomicU32,
    ticks: AtomicU64,
    flushes: AtomicU64,
    gate: Gate,
    config: Config,
}

impl Reactor {
    pub fn new(kernel: &Kernel, driver_thread: bool, time_passes: bool) -> Reactor {
        kernel.with(|flags| (flags.armed, flags.time_passes) = (true, time_passes));
        let (engine, runner, pace, attention, contenders, ticks, flushes) = Default::default();
        let core = Core {
            engine,
            links: Links { kernel: kernel.clone(), hot: false, flushes: 0 },
            runner,
            pace,
            attention,
            sleeps: 0,
        };
        let gate = Gate { watchdog: Watchdog(kernel.clone()) };
        Reactor { core: Mutex::new(core), contenders, ticks, flushes, gate, config: Config { driver_thread } }
    }

    fn lock(&self) -> Locked<'_> {
        Locked(Some(self.core.lock().unwrap()))
    }

    /// A call that sends, and so warms the link.
    pub fn enter(self: &std::sync::Arc<Self>) {
        let mut core = self.lock();
        core.links.warm(crate::proto::ConnId);
        self.leave(core, false);
    }

    pub fn retire(&self) {
        self.lock().attention.retiring = true;
        self.gate.kick();
    }

    fn keep_time(&self, _: &mut Core, _: bool) {
        self.ticks.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    }

    fn make_way(&self) {}
}

pub struct Locked<'a>(Option<MutexGuard<'a, Core>>);

impl Deref for Locked<'_> {
    type Target = Core;

    fn deref(&self) -> &Core {
        self.0.as_ref().unwrap()
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Core {
        self.0.as_mut().unwrap()
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let wakers = std::mem::take(&mut self.engine.to_wake);
        self.0 = None;
        wakers.into_iter().for_each(Waker::wake);
    }
}
