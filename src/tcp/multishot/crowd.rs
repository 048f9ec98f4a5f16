//! Tells whether one thread keeps finding many sockets ready, though not more than a pass can read.

use std::thread::ThreadId;

use crate::transport::{COOLING_TICKS, WAKE_BATCH};

/// A pass that reads so many sockets has found a crowd.
const CROWD: usize = 8;
/// A thread is steady once it has found so many, with no other thread reading in between.
const STEADY: u8 = 32;

#[derive(Debug, Default)]
pub struct Crowd {
    thread: Option<ThreadId>,
    found: u8,
    ticks_left: u8,
}

impl Crowd {
    /// `thread` is called only if it matters.
    #[inline]
    pub fn handle_pass(&mut self, sockets: usize, thread: impl FnOnce() -> ThreadId) {
        if sockets < CROWD && self.found == 0 {
            return;
        }
        let thread = Some(thread());
        if self.thread != thread || sockets >= WAKE_BATCH {
            *self = Crowd { thread, ..Crowd::default() };
        }
        if (CROWD..WAKE_BATCH).contains(&sockets) {
            (self.found, self.ticks_left) = (self.found.saturating_add(1), COOLING_TICKS);
        }
    }

    pub fn handle_tick(&mut self) {
        self.ticks_left = self.ticks_left.saturating_sub(1);
        if self.ticks_left == 0 {
            self.found = 0;
        }
    }

    #[inline]
    pub fn steady_thread(&self) -> Option<ThreadId> {
        self.thread.filter(|_| self.found >= STEADY)
    }
}

#[test]
fn a_crowd_takes_long_to_form_and_ends_with_another_thread_a_flood_or_silence() {
    use std::thread;
    let (me, other) = (thread::current().id(), thread::spawn(|| thread::current().id()).join().unwrap());
    let ends: [&dyn Fn(&mut Crowd); 3] =
        [&|crowd| crowd.handle_pass(1, || other), &|crowd| crowd.handle_pass(WAKE_BATCH, || me), &|crowd| {
            (0..COOLING_TICKS).for_each(|_| crowd.handle_tick())
        }];
    let mut crowd = Crowd::default();
    for end in ends {
        for _ in 0..STEADY {
            crowd.handle_pass(CROWD - 1, || me);
            assert_eq!(crowd.steady_thread(), None);
            crowd.handle_pass(CROWD, || me);
            crowd.handle_tick();
        }
        assert_eq!(crowd.steady_thread(), Some(me));
        end(&mut crowd);
    }
    assert_eq!(crowd.steady_thread(), None);
}
