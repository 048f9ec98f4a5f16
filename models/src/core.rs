//! A core with one link, whose only operation is to wait for a message.

use std::convert::Infallible;
use std::task::Waker;

use crate::drive::{Driven, Wait};
use crate::kernel::Machine;
use crate::transport::{Meter, Turn};

/// A pass counts as this many system calls, so that the clock is read after each.
const CALLS_PER_PASS: usize = 4;

pub struct Core {
    machine: Machine,
    is_hot: bool,
    meter: Meter,
    arrived: Vec<usize>,
    parked: Vec<(usize, Waker)>,
    to_wake: Vec<Waker>,
    woken: usize,
}

impl Core {
    pub fn new(machine: Machine) -> Core {
        let (meter, arrived, parked, to_wake) = Default::default();
        Core { machine, is_hot: false, meter, arrived, parked, to_wake, woken: 0 }
    }
}

impl Driven for Core {
    type Source = ();
    type Deferred = Waker;
    type Outcome = Infallible;

    fn meter(&self) -> Meter {
        self.meter
    }

    fn flushes(&self) -> u64 {
        0
    }

    fn hot_count(&self) -> usize {
        self.is_hot.into()
    }

    fn relies_on_poller(&self) -> bool {
        !self.is_hot
    }

    fn warm(&mut self, (): ()) {
        if !std::mem::replace(&mut self.is_hot, true) {
            self.machine.disarm();
        }
    }

    fn poll_hot(&mut self, _: Turn) {
        let messages = if self.is_hot { self.machine.take_messages() } else { Vec::new() };
        for (_, waker) in self.parked.extract_if(.., |parked| messages.contains(&parked.0)) {
            self.to_wake.push(waker);
            self.woken += 1;
        }
        self.meter.count_bytes(messages.len());
        self.meter.count_system_calls(CALLS_PER_PASS);
        self.arrived.extend(messages);
    }

    fn poll_cold(&mut self) {
        if self.machine.answer_doorbell() {
            self.warm(());
        }
    }

    fn age(&mut self) {}

    fn arm(&mut self) -> bool {
        self.is_hot = self.is_hot && !self.machine.arm();
        !self.is_hot
    }

    fn drop_links(&mut self) {}

    fn has_output(&self) -> bool {
        false
    }

    fn is_gathering_batch(&self) -> bool {
        false
    }

    fn push(&mut self) {}

    fn settle(&mut self) {}

    fn wants_settling(&self) -> bool {
        false
    }

    fn has_deadlines(&self) -> bool {
        false
    }

    fn parked(&self) -> usize {
        self.parked.len()
    }

    fn woken(&self) -> usize {
        self.woken
    }

    fn forget_woken(&mut self) {
        self.woken = 0;
    }

    fn take_came_back(&mut self) -> bool {
        false
    }

    fn wake_all(&mut self) {}

    fn has_deferred(&self) -> bool {
        !self.to_wake.is_empty()
    }

    fn take_deferred(&mut self, into: &mut Vec<Waker>) {
        std::mem::swap(into, &mut self.to_wake);
    }

    fn run_deferred(waker: Waker) -> Option<Infallible> {
        waker.wake();
        None
    }

    fn resume(&mut self, _: Infallible) {}
}

/// Waits for the message with this number.
pub struct Receive(pub usize);

impl Wait<Core> for Receive {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.arrived.contains(&self.0)
    }

    fn is_parked_with(&self, core: &Core, waker: &Waker) -> bool {
        core.parked.iter().any(|parked| parked.0 == self.0 && parked.1.will_wake(waker))
    }

    fn park(&mut self, core: &mut Core, waker: Waker) {
        core.parked.retain(|parked| parked.0 != self.0);
        core.parked.push((self.0, waker));
    }

    fn expects(&self, _: &Core) -> Option<()> {
        Some(())
    }
}
