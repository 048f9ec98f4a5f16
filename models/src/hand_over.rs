//! Whoever leaves the reactor, a parked future is woken for its message.
//!
//! The watchdog never expires in these models, unless their runtime is blocked: no message may depend on a timer.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use loom::sync::{Condvar, Mutex};

use crate::proto::ConnId;
use crate::reactor::wait::Wait;
use crate::reactor::{Core, Kernel, Reactor};
use crate::tokio::runtime::Handle;

struct Receive(usize);

impl Wait for Receive {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.engine.arrived.contains(&self.0)
    }

    fn park(&mut self, core: &mut Core, waker: &Waker) {
        core.engine.park(self.0, waker);
    }

    fn expects(&self, _: &Core) -> Option<ConnId> {
        Some(ConnId)
    }
}

#[derive(Default)]
struct Signal(Mutex<bool>, Condvar);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}

/// What a caller's thread does while its future is parked.
#[derive(Clone, Copy, PartialEq)]
enum Executor {
    /// Sleeps, with no tokio runtime.
    Other,
    Tokio,
    /// Has a runtime, and keeps it from running.
    BlockedTokio,
}

/// Waits for `message` on this thread.
fn receive(reactor: &Arc<Reactor>, executor: Executor, message: usize) {
    let signal = Arc::new(Signal::default());
    let waker = Waker::from(signal.clone());
    while reactor.wait(&mut Context::from_waker(&waker), &mut Receive(message), |_, _| ()).is_pending() {
        while executor == Executor::Tokio && !*signal.0.lock().unwrap() && Handle::try_current().unwrap().run_one() {}
        let mut woken = signal.0.lock().unwrap();
        while !std::mem::take(&mut *woken) {
            woken = signal.1.wait(woken).unwrap();
        }
    }
}

type Caller = (Executor, fn(&Arc<Reactor>, Executor, &Kernel));

/// Runs each caller on a thread, beside the driver thread and a process that sends message 0.
fn model(preemptions: usize, driver_thread: bool, callers: &'static [Caller]) {
    crate::check(preemptions, move || {
        let kernel = Kernel::default();
        let time_passes = callers.iter().any(|caller| caller.0 == Executor::BlockedTokio);
        let reactor = Arc::new(Reactor::new(&kernel, driver_thread, time_passes));
        let driven = reactor.clone();
        let driver = loom::thread::spawn(move || crate::reactor::thread::run(&driven));
        let start = |&(executor, body): &Caller| {
            let (reactor, kernel) = (reactor.clone(), kernel.clone());
            loom::thread::spawn(move || {
                if executor != Executor::Other {
                    Handle::start();
                }
                body(&reactor, executor, &kernel);
                Handle::stop();
            })
        };
        let threads: Vec<_> = callers.iter().map(start).collect();
        kernel.deliver(0);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        reactor.retire();
        driver.join().unwrap();
    });
}

/// Answers message 0, and waits for the answer to that.
fn ping_pong(reactor: &Arc<Reactor>, executor: Executor, kernel: &Kernel) {
    receive(reactor, executor, 0);
    reactor.enter();
    kernel.deliver(1);
    receive(reactor, executor, 1);
}

/// Gets message 0 and leaves for good; only then is message 1 sent.
fn leaves(reactor: &Arc<Reactor>, executor: Executor, kernel: &Kernel) {
    receive(reactor, executor, 0);
    kernel.deliver(1);
}

fn stays(reactor: &Arc<Reactor>, executor: Executor, _: &Kernel) {
    receive(reactor, executor, 1);
}

#[test]
fn a_lone_future_is_woken_on_any_executor() {
    model(3, false, &[(Executor::Other, ping_pong)]);
    model(3, false, &[(Executor::Tokio, ping_pong)]);
    model(3, true, &[(Executor::Tokio, ping_pong)]);
}

#[test]
fn a_spinner_that_leaves_does_not_strand_a_parked_future() {
    model(2, false, &[(Executor::Other, leaves), (Executor::Other, stays)]);
    model(2, false, &[(Executor::Other, leaves), (Executor::Tokio, stays)]);
}

#[test]
fn a_runtime_that_ends_passes_its_duty_on() {
    model(2, false, &[(Executor::Tokio, leaves), (Executor::Other, stays)]);
    model(2, false, &[(Executor::Tokio, leaves), (Executor::Tokio, stays)]);
}

#[test]
fn the_watchdog_stands_in_for_a_blocked_runtime() {
    model(2, false, &[(Executor::BlockedTokio, ping_pong)]);
    model(1, false, &[(Executor::BlockedTokio, leaves), (Executor::Other, stays)]);
}
