//! The worker.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::stall_report;
use crate::bootstrap::Seat;
use crate::config::Config;
use crate::memory::pool::Pool;
use crate::proto::{ConnId, GroupId};
use crate::reactor::Reactor;
use crate::setup::thread::{SetupThread, Task};
use crate::{Buffer, Builder, IoDriver, Result, availability};

/// One reactor, with its connections and its receive budget. Clones share it.
///
/// A worker uses at most one core at a time; a program that wants more makes more workers. It lives for as long as
/// any clone, peer, group or future of it does.
#[derive(Clone)]
pub struct Worker(Arc<Inner>);

struct Inner {
    reactor: Arc<Reactor>,
    setup: SetupThread,
    /// The reactor's, reachable without its lock.
    pool: Pool,
    /// Once it has joined a job: that job's own group, and this process's place in it.
    seat: OnceLock<(GroupId, Seat)>,
    _stall_report: Option<Task<()>>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.reactor.retire();
    }
}

impl Worker {
    /// A worker with the settings of the environment.
    pub fn new() -> Result<Worker> {
        Worker::builder().build()
    }

    /// Starts from the settings of the environment, which the builder's methods override.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// A buffer of `len` bytes to fill and send. It holds zeros, or whatever this worker's earlier buffers did.
    ///
    /// Above the eager limit, `recv` at a trusted process of this machine gives a read-only view of this very memory,
    /// which stays valid while it is held, even if this process dies. The ranks of a job trust each other; peers do if
    /// both set [`Builder::shared_views`]. Otherwise, and where shared memory is refused, it travels like any payload.
    ///
    /// The pool grows rather than waits, and fails with [`TooLarge`](crate::ErrorKind::TooLarge) if it cannot, or
    /// would pass its [limit](Builder::pool_limit).
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        self.check_origin()?;
        let buffer = self.0.pool.alloc(len);
        if self.0.pool.take_outgrown() {
            // Settling sets the alarm by which the pool shrinks again, even if there is never any traffic.
            self.reactor().notify(|_| ());
        }
        buffer
    }

    /// What moves this worker's TCP traffic.
    pub fn io_driver(&self) -> IoDriver {
        self.reactor().lock_even_if_poisoned().links.io_driver()
    }

    #[inline]
    pub(crate) fn reactor(&self) -> &Arc<Reactor> {
        &self.0.reactor
    }

    /// Fails in a forked child. What takes the worker's lock needs no such check.
    pub(super) fn check_origin(&self) -> Result<()> {
        self.0.setup.origin.check()
    }

    pub(super) fn setup(&self) -> &SetupThread {
        &self.0.setup
    }

    pub(super) fn seat(&self) -> Option<&(GroupId, Seat)> {
        self.0.seat.get()
    }

    pub(super) fn take_seat(&self, world: GroupId, seat: Seat) {
        self.0.seat.get_or_init(|| (world, seat));
    }

    /// A new worker with this one's settings.
    pub(super) fn sibling(&self) -> Result<Worker> {
        Worker::start(self.reactor().config().clone())
    }

    fn start(config: Config) -> Result<Worker> {
        Reactor::start(config).map(Worker::around)
    }

    /// A worker with two connections that lead to each other, each with a handle to release.
    pub(super) fn for_pair() -> Result<(Worker, [ConnId; 2])> {
        let (reactor, conns) = Reactor::start_pair(Worker::builder().resolve()?)?;
        Ok((Worker::around(reactor), conns))
    }

    fn around(reactor: Arc<Reactor>) -> Worker {
        let (patience, setup) = (reactor.config().stall_report, SetupThread::default());
        let pool = reactor.lock_even_if_poisoned().pool.clone();
        let _stall_report = patience.map(|patience| setup.spawn(stall_report::watch(reactor.clone(), patience)));
        Worker(Arc::new(Inner { reactor, setup, pool, seat: OnceLock::new(), _stall_report }))
    }
}

impl Builder {
    /// Makes the worker. A bad setting is a [`Config`](crate::ErrorKind::Config) error that names it; permitting
    /// only transports that cannot be used here is an [`Unavailable`](crate::ErrorKind::Unavailable) one.
    pub fn build(self) -> Result<Worker> {
        let config = self.resolve()?;
        availability::require_any(&config)?;
        Worker::start(config)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}
