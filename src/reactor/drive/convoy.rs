//! Notices tasks that take the thread one after another, and each have something to send.
//!
//! Had the worker woken them, it would know that they are queued. But a server spawns a task for each request, and only
//! the runtime knows of those. Two tasks that send with no pass over the links between them show such a queue, in which
//! the driver task stands too. So their sends can wait for its turn, and share a system call.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Convoy {
    #[default]
    None,
    /// This task has sent since the last pass.
    First(usize),
    Rolling,
}

impl Convoy {
    /// A future of `task` is polled while there is output for sockets.
    #[inline]
    pub fn handle_sender(&mut self, task: usize) {
        *self =
            if *self == Convoy::None || *self == Convoy::First(task) { Convoy::First(task) } else { Convoy::Rolling };
    }
}

#[test]
fn it_takes_two_tasks_to_make_a_convoy() {
    let mut convoy = Convoy::default();
    let is_rolling = [1, 1, 2, 2, 1].map(|task| {
        convoy.handle_sender(task);
        convoy == Convoy::Rolling
    });
    assert_eq!(is_rolling, [false, false, true, true, true]);
}
