//! Whoever leaves the reactor, a parked future is woken for its message.
//!
//! The watchdog never expires in these models, unless their runtime is blocked: no message may depend on a timer.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use loom::sync::{Condvar, Mutex};

use crate::core::{Core, Receive};
use crate::drive::{Driven, Drivers, Shared, Spinning};
use crate::kernel::Machine;
use crate::tokio::Runtime;

type Reactor = Shared<Core, Machine>;

/// With the kernel, if the thread that it wakes may be listening there.
struct Signal(Mutex<bool>, Condvar, Option<Machine>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
        self.2.iter().for_each(Machine::unpark);
    }
}

/// What a caller's thread does while its future is parked.
#[derive(Clone, Copy, PartialEq)]
enum Executor {
    /// Sleeps, with no tokio runtime.
    Other,
    Tokio,
    TokioWithIo,
    /// Has a runtime, and keeps it from running.
    BlockedTokio,
}

/// Waits for `message` on this thread.
fn receive(reactor: &Arc<Reactor>, executor: Executor, message: usize) {
    let kernel = (executor == Executor::TokioWithIo).then(|| reactor.platform().clone());
    let signal = Arc::new(Signal(Mutex::default(), Condvar::new(), kernel));
    let runs_tasks = matches!(executor, Executor::Tokio | Executor::TokioWithIo);
    let waker = Waker::from(signal.clone());
    while reactor.wait(&mut Context::from_waker(&waker), &mut Receive(message), |_, _| ()).is_pending() {
        while runs_tasks && !*signal.0.lock().unwrap() && Runtime::current().unwrap().run_one() {}
        let mut woken = signal.0.lock().unwrap();
        while !std::mem::take(&mut *woken) {
            woken = signal.1.wait(woken).unwrap();
        }
    }
}

type Caller = (Executor, fn(&Arc<Reactor>, Executor, &Machine));

/// Runs each caller on a thread, beside the driver thread and a process that sends message 0.
fn model(preemptions: usize, drivers: Drivers, callers: &'static [Caller]) {
    crate::check(preemptions, move || {
        let time_passes = callers.iter().any(|caller| caller.0 == Executor::BlockedTokio);
        let kernel = Machine::new(time_passes);
        let reactor = Arc::new(Reactor::new(Core::new(kernel.clone()), kernel.clone(), drivers, Spinning::WhereItPays));
        let driven = reactor.clone();
        let driver = loom::thread::spawn(move || driven.run_thread());
        let start = |&(executor, body): &Caller| {
            let (reactor, kernel) = (reactor.clone(), kernel.clone());
            loom::thread::spawn(move || {
                if executor != Executor::Other {
                    Runtime::start(executor == Executor::TokioWithIo);
                }
                body(&reactor, executor, &kernel);
                Runtime::stop();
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
fn ping_pong(reactor: &Arc<Reactor>, executor: Executor, kernel: &Machine) {
    receive(reactor, executor, 0);
    // A call that sends warms the link.
    reactor.enter(|core| core.warm(())).unwrap();
    kernel.deliver(1);
    receive(reactor, executor, 1);
}

/// Gets message 0 and leaves for good; only then is message 1 sent.
fn leaves(reactor: &Arc<Reactor>, executor: Executor, kernel: &Machine) {
    receive(reactor, executor, 0);
    kernel.deliver(1);
}

fn stays(reactor: &Arc<Reactor>, executor: Executor, _: &Machine) {
    receive(reactor, executor, 1);
}

#[test]
fn a_lone_future_is_woken_on_any_executor() {
    model(3, Drivers::TaskAndThread, &[(Executor::Other, ping_pong)]);
    model(3, Drivers::TaskAndThread, &[(Executor::Tokio, ping_pong)]);
    model(3, Drivers::ThreadOnly, &[(Executor::Tokio, ping_pong)]);
}

#[test]
fn a_spinner_that_leaves_does_not_strand_a_parked_future() {
    model(2, Drivers::TaskAndThread, &[(Executor::Other, leaves), (Executor::Other, stays)]);
    model(2, Drivers::TaskAndThread, &[(Executor::Other, leaves), (Executor::Tokio, stays)]);
}

#[test]
fn a_runtime_that_ends_passes_its_duty_on() {
    model(2, Drivers::TaskAndThread, &[(Executor::Tokio, leaves), (Executor::Other, stays)]);
    model(2, Drivers::TaskAndThread, &[(Executor::Tokio, leaves), (Executor::Tokio, stays)]);
}

#[test]
fn a_task_that_listens_strands_nobody() {
    model(3, Drivers::TaskAndThread, &[(Executor::TokioWithIo, ping_pong)]);
    model(2, Drivers::TaskAndThread, &[(Executor::TokioWithIo, leaves), (Executor::Other, stays)]);
    model(2, Drivers::TaskAndThread, &[(Executor::TokioWithIo, leaves), (Executor::Tokio, stays)]);
    model(2, Drivers::TaskAndThread, &[(Executor::Other, leaves), (Executor::TokioWithIo, stays)]);
    model(2, Drivers::TaskAndThread, &[(Executor::Tokio, leaves), (Executor::TokioWithIo, stays)]);
}

#[test]
fn the_watchdog_stands_in_for_a_blocked_runtime() {
    model(2, Drivers::TaskAndThread, &[(Executor::BlockedTokio, ping_pong)]);
    model(1, Drivers::TaskAndThread, &[(Executor::BlockedTokio, leaves), (Executor::Other, stays)]);
}
