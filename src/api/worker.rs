//! The worker.

use std::fmt;
use std::sync::Arc;

use crate::reactor::Reactor;
use crate::setup::thread::SetupThread;
use crate::{Builder, IoDriver, Result, availability};

/// One reactor, with its connections and its receive budget. Clones share it.
///
/// A worker uses at most one core at a time; a program that wants more makes more workers. It lives for as long as
/// any clone, peer, group or future of it does.
#[derive(Clone)]
pub struct Worker(Arc<Inner>);

struct Inner {
    reactor: Arc<Reactor>,
    setup: SetupThread,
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

    /// What moves this worker's TCP traffic.
    pub fn io_driver(&self) -> IoDriver {
        self.reactor().lock().links.io_driver()
    }

    #[inline]
    pub(crate) fn reactor(&self) -> &Arc<Reactor> {
        &self.0.reactor
    }

    pub(super) fn setup(&self) -> &SetupThread {
        &self.0.setup
    }
}

impl Builder {
    /// Makes the worker. A bad setting is a [`Config`](crate::ErrorKind::Config) error that names it; permitting
    /// only transports that cannot be used here is an [`Unavailable`](crate::ErrorKind::Unavailable) one.
    pub fn build(self) -> Result<Worker> {
        let config = self.resolve()?;
        availability::require_any(&config)?;
        Ok(Worker(Arc::new(Inner { reactor: Reactor::start(config)?, setup: SetupThread::default() })))
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}
