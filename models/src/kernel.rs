//! A kernel of a few flags, with one link to another process. A message is a number.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use loom::sync::{Condvar, Mutex};

use crate::drive::{Kernel, Woken};

/// From one reading of the clock to the next. It is longer than any spin, so that every model is finite.
const CLOCK_STEP: Duration = Duration::from_micros(300);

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
    roused: bool,
    /// The runtime that listens has another task to run.
    unparked: bool,
}

struct Inner {
    flags: Mutex<Flags>,
    changed: Condvar,
    /// Not loom's, since reading the clock orders nothing.
    readings: AtomicU32,
    watchdog_expires: bool,
}

#[derive(Clone)]
pub struct Machine(Arc<Inner>);

impl Machine {
    pub fn new(watchdog_expires: bool) -> Machine {
        let flags = Mutex::new(Flags { armed: true, ..Flags::default() });
        Machine(Arc::new(Inner { flags, changed: Condvar::new(), readings: AtomicU32::new(0), watchdog_expires }))
    }

    fn with<T>(&self, action: impl FnOnce(&mut Flags) -> T) -> T {
        action(&mut self.0.flags.lock().unwrap())
    }

    /// For a change that may end a wait.
    fn signal(&self, action: impl FnOnce(&mut Flags)) {
        self.with(action);
        self.0.changed.notify_all();
    }

    /// The other process sends a message.
    pub fn deliver(&self, message: usize) {
        self.signal(|flags| {
            flags.messages.push(message);
            flags.rung |= std::mem::take(&mut flags.armed);
        });
    }

    pub fn take_messages(&self) -> Vec<usize> {
        self.with(|flags| std::mem::take(&mut flags.messages))
    }

    /// Says whether the doorbell had rung.
    pub fn answer_doorbell(&self) -> bool {
        self.with(|flags| std::mem::take(&mut flags.rung))
    }

    /// Asks for the doorbell; `false` if there is a message already.
    pub fn arm(&self) -> bool {
        self.with(|flags| {
            flags.armed = flags.messages.is_empty();
            flags.armed
        })
    }

    pub fn rouse(&self) {
        self.signal(|flags| flags.roused = true);
    }

    pub fn unpark(&self) {
        self.signal(|flags| flags.unparked = true);
    }

    /// Sleeps as a runtime does whose driver task listens. Says whether that task is woken.
    pub fn park(&self) -> bool {
        let mut flags = self.0.flags.lock().unwrap();
        loop {
            let is_woken = std::mem::take(&mut flags.roused) || flags.rung;
            if is_woken || std::mem::take(&mut flags.unparked) {
                return is_woken;
            }
            flags = self.0.changed.wait(flags).unwrap();
        }
    }

    pub fn disarm(&self) {
        self.with(|flags| flags.armed = false);
    }
}

impl Kernel for Machine {
    fn now(&self) -> Duration {
        CLOCK_STEP * self.0.readings.fetch_add(1, Relaxed)
    }

    fn system_call_time(&self) -> Duration {
        Duration::ZERO
    }

    /// The lock is free around this call, which is all that matters here.
    fn yield_core(&self) {}

    fn preemptions(&self) -> u64 {
        0
    }

    fn wait_at_gate(&self) -> Woken {
        let mut flags = self.0.flags.lock().unwrap();
        loop {
            let by_links = flags.rung && !std::mem::replace(&mut flags.gate_shut, true);
            let by_watchdog = self.0.watchdog_expires && std::mem::take(&mut flags.watchdog_set);
            let by_kick = std::mem::take(&mut flags.kicked);
            if by_links || by_watchdog || by_kick {
                return Woken { by_links, by_watchdog, by_kick };
            }
            flags = self.0.changed.wait(flags).unwrap();
        }
    }

    fn open_gate(&self) {
        self.signal(|flags| flags.gate_shut = false);
    }

    fn has_link_event(&self) -> bool {
        self.with(|flags| flags.rung)
    }

    fn kick(&self) {
        self.signal(|flags| flags.kicked = true);
    }

    fn set_watchdog(&self, _: Duration) {
        if self.0.watchdog_expires {
            self.signal(|flags| flags.watchdog_set = true);
        }
    }
}
