//! The driver task wakes tasks no faster than they run, or the runtime's queue would spill over.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};

use crate::core::{Core, Receive};
use crate::drive::{Drivers, Shared, Spinning};
use crate::kernel::Machine;
use crate::tokio::Runtime;
use crate::transport::WAKE_BATCH;

/// So many woken tasks make the driver task wait for them.
const QUEUE: usize = WAKE_BATCH / 2;

/// Counts wake-ups. Each brings the message for one more task, so the links have an event as soon as they are armed.
struct Traffic(Machine, AtomicUsize);

impl Wake for Traffic {
    fn wake(self: Arc<Self>) {
        self.0.deliver(QUEUE + self.1.fetch_add(1, Relaxed));
    }
}

#[test]
fn a_sleep_that_ends_at_once_is_no_turn_for_the_tasks_that_were_woken() {
    crate::check(0, || {
        let kernel = Machine::new(false);
        let reactor = Shared::new(Core::new(kernel.clone()), kernel.clone(), Drivers::TaskAndThread, Spinning::Never);
        let (reactor, traffic) = (Arc::new(reactor), Arc::new(Traffic(kernel.clone(), AtomicUsize::new(0))));
        let waker = Waker::from(traffic.clone());
        Runtime::start(true);
        for message in 0..2 * QUEUE {
            assert!(reactor.wait(&mut Context::from_waker(&waker), &mut Receive(message), |_, _| ()).is_pending());
        }
        (0..QUEUE).for_each(|message| kernel.deliver(message));
        let wakes = [(); 2].map(|()| {
            assert!(Runtime::current().unwrap().run_one());
            traffic.1.load(Relaxed)
        });
        // None comes back during the yield between the two polls, so the second goes on without them.
        assert_eq!(wakes, [QUEUE, 2 * QUEUE]);
        Runtime::stop();
    });
}

#[test]
fn a_listener_sleeps_in_place_of_a_yield_unless_that_sleep_ends_at_once() {
    for has_more_traffic in [false, true] {
        crate::check(0, move || {
            let kernel = Machine::new(false);
            let reactor =
                Shared::new(Core::new(kernel.clone()), kernel.clone(), Drivers::TaskAndThread, Spinning::Never);
            let (reactor, traffic) = (Arc::new(reactor), Arc::new(Traffic(kernel.clone(), AtomicUsize::new(0))));
            let waker = if has_more_traffic { Waker::from(traffic) } else { Waker::noop().clone() };
            Runtime::start(true);
            assert!(reactor.wait(&mut Context::from_waker(&waker), &mut Receive(0), |_, _| ()).is_pending());
            // Another task is ready each time, so that a sleep without an event gives up the thread.
            for message in [None, Some(0)] {
                message.into_iter().for_each(|message| kernel.deliver(message));
                kernel.unpark();
                assert!(Runtime::current().unwrap().run_one());
            }
            // Only a link that is armed rings the doorbell.
            kernel.deliver(1);
            assert_eq!(kernel.answer_doorbell(), !has_more_traffic);
            Runtime::stop();
        });
    }
}
