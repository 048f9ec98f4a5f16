//! What the drivers need of the core, of an operation, of the kernel and of tokio.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::owner::Woken;
use crate::transport::{Meter, Turn};

/// What is under the lock: links, and an engine that they feed.
pub trait Driven: Send + 'static {
    /// Names a link.
    type Source;
    /// A piece of work that must wait until the lock is free: a wake-up, a user's destructor or function, a log event.
    type Deferred: 'static;
    /// What such work may leave for [`Driven::resume`].
    type Outcome;

    fn meter(&self) -> Meter;

    /// How often [`Driven::push`] has flushed the links.
    fn flushes(&self) -> u64;

    /// How many links are polled in every pass.
    fn hot_count(&self) -> usize;

    /// Whether a pass reads one socket, and nothing else.
    fn polls_one_socket(&self) -> bool {
        false
    }

    /// How many ranks of this worker's job take turns on each core of its host.
    fn ranks_per_core(&self) -> u32 {
        1
    }

    /// Whether a pass must also poll the cold links.
    fn relies_on_poller(&self) -> bool;

    /// Traffic is expected from `source`.
    fn warm(&mut self, source: Self::Source);

    fn poll_hot(&mut self, turn: Turn);

    /// Serves a batch of the cold links that have something, and the alarm.
    fn poll_cold(&mut self);

    /// A tick has passed: cools the links that have been quiet for long.
    fn age(&mut self);

    /// Cools every link; `false` if one has work.
    fn arm(&mut self) -> bool;

    /// Drops every link, so that the peers see the end.
    fn drop_links(&mut self);

    /// The core will never run again: defers dropping its operations, whose callers may wait for memory that they lent.
    fn drop_operations(&mut self) {}

    /// Whether [`Driven::push`] has anything to do.
    fn has_output(&self) -> bool;

    /// Whether all that it has to do is to flush links, of which the last waits in a batch that has room for more.
    fn is_gathering_batch(&self) -> bool;

    /// Gives each connection that has something to say one turn, and flushes.
    fn push(&mut self);

    /// Pushes, does all that was put off, and sets the alarm for what must wait longer.
    fn settle(&mut self);

    /// Does a few microseconds of work that only saves time later, and says whether there was any.
    fn use_idle_time(&mut self) -> bool {
        false
    }

    /// Whether [`Driven::settle`] has something to do that no later event would bring up.
    fn wants_settling(&self) -> bool;

    /// Whether something, such as a close, waits for time to pass. A worker without handles lives on until nothing does.
    fn has_deadlines(&self) -> bool;

    /// How many futures have left a waker.
    fn parked(&self) -> usize;

    /// How many futures were woken and have not come back. Only a hint: a leaked one never does.
    fn woken(&self) -> usize;

    /// Sets [`Driven::woken`] to zero.
    fn forget_woken(&mut self);

    /// Whether a woken future has come back since the last call.
    fn take_came_back(&mut self) -> bool;

    /// Defers a wake-up for every parked future. It is called after a panic, so it should rely on as little as it can.
    fn wake_all(&mut self);

    fn has_deferred(&self) -> bool;

    /// Moves all deferred work to `into`, which is empty, and so may be swapped.
    fn take_deferred(&mut self, into: &mut Vec<Self::Deferred>);

    /// Called without the lock. A panic here is contained, and leaves no outcome.
    fn run_deferred(work: Self::Deferred) -> Option<Self::Outcome>;

    /// Carries on with what was waiting for deferred work. A push follows.
    fn resume(&mut self, outcome: Self::Outcome);

    /// Polls the links once, and sends what that calls for. Says whether any bytes moved.
    // Inlined so that an empty pass of a spinning future makes no call.
    #[inline(always)]
    fn pass(&mut self, turn: Turn) -> bool {
        let before = self.meter().bytes();
        if self.relies_on_poller() {
            self.poll_cold();
        }
        self.poll_hot(turn);
        if self.has_output() {
            self.push();
        }
        self.meter().bytes() != before
    }

    /// Looks at hot and cold links alike. Where very many have something, some are left for later passes.
    fn look_everywhere(&mut self) {
        self.poll_cold();
        self.pass(Turn::Full);
    }
}

/// An operation that a future waits for.
pub trait Wait<C: Driven> {
    /// Whether the result is there. This runs after every pass.
    fn is_ready(&mut self, core: &mut C) -> bool;

    /// Whether the operation holds a waker that [will wake](Waker::will_wake) the same task as `waker`.
    fn is_parked_with(&self, core: &C, waker: &Waker) -> bool;

    /// Has `waker` woken when the result is there, which it is not yet. Dropping an earlier waker must be deferred.
    fn park(&mut self, core: &mut C, waker: Waker);

    /// The link that the result will come from, if known.
    fn expects(&self, _core: &C) -> Option<C::Source> {
        None
    }

    /// Whether the result is expected at all. If not, the future parks without a look at the links.
    fn is_due(&self) -> bool {
        true
    }
}

/// The clock, the scheduler, and the gate on which the driver thread sleeps.
pub trait Kernel {
    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    /// How long the cheapest system call takes.
    fn system_call_time(&self) -> Duration;

    /// Lets another thread have this core.
    fn yield_core(&self);

    /// How often this thread has lost its core while it could have run.
    fn preemptions(&self) -> u64;

    /// Sleeps until a kick, the watchdog, or an armed link's event. The last shuts the gate to further such events.
    fn wait_at_gate(&self) -> Woken;

    /// Lets the links' next event, or one that is pending, end [`Kernel::wait_at_gate`].
    fn open_gate(&self);

    /// Whether an armed link has raised an event that nobody has taken.
    fn has_link_event(&self) -> bool;

    fn kick(&self);

    fn set_watchdog(&self, after: Duration);
}

/// The tokio runtime, if any, that the current thread belongs to.
pub trait Executor {
    type Runtime;
    type RuntimeId: Copy + Eq + Send;
    /// One unit of the task's budget, which goes back if it is dropped.
    type Charge;
    type Listener: Listen + Send;

    fn current_runtime() -> Option<Self::Runtime>;

    fn runtime_id(runtime: &Self::Runtime) -> Self::RuntimeId;

    fn spawn(runtime: &Self::Runtime, task: impl Future<Output = ()> + Send + 'static);

    /// `None` if the current runtime cannot wait for descriptors.
    fn listener(&self) -> Option<Self::Listener>;

    /// Ends the present [`Listen::listen`], or else the next.
    fn rouse_listener(&self);

    /// Lets the runtime's other tasks run.
    fn yield_now() -> impl Future<Output = ()> + Send;

    /// If the task has no budget left, it is woken later.
    fn poll_budget(cx: &mut Context<'_>) -> Poll<Self::Charge>;

    fn spend(charge: Self::Charge);

    /// Spends the rest of the task's budget, so that all its futures yield; `false` if it is not on a budget.
    fn exhaust_budget() -> bool;

    /// Has the task polled again after others have had the thread. The caller returns `Pending`.
    fn reschedule(cx: &mut Context<'_>);

    /// If this thread is blocked on the future that it is polling, has it drive `worker` meanwhile, and says so.
    fn adopt<W: Adopted + 'static>(_worker: &Arc<W>) -> bool {
        false
    }
}

/// Whether a blocked thread should go on driving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turns {
    GoOn,
    /// The links are armed.
    Over,
}

/// A worker, as the blocked thread that drives it sees it.
pub trait Adopted {
    fn take_turn(&self) -> Turns;

    /// The thread stops driving before the turns are over.
    fn give_back(self: Arc<Self>);
}

/// A task's way to sleep on the armed links.
pub trait Listen {
    /// Ends when a link has an event, which may be pending already, or the task is roused. `false` means that the
    /// runtime is shutting down.
    fn listen(&mut self) -> impl Future<Output = bool> + Send;

    /// Spares the runtime the links' events until the next [`Listen::listen`].
    fn mute(&mut self);

    /// Whether it is cheaper than a yield, for which a runtime with several threads wakes another of them.
    fn beats_yield(&self) -> bool;
}

/// All that lies outside the worker.
pub trait Platform: Kernel + Executor + Send + Sync + 'static {}

impl<P: Kernel + Executor + Send + Sync + 'static> Platform for P {}
