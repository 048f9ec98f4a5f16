//! Work that must wait until the worker's lock is free: log events, since a subscriber is the user's code, and the
//! freeing of much memory.

use std::sync::Arc;
use std::{fmt, io};

/// One piece of such work.
pub struct Job(Box<dyn FnOnce() + Send>);

impl Job {
    pub fn new(work: impl FnOnce() + Send + 'static) -> Job {
        Job(Box::new(work))
    }

    pub fn run(self) {
        self.0();
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Job")
    }
}

/// Jobs in the order in which they came up.
#[derive(Debug, Default)]
pub struct Jobs(Vec<Job>);

impl Jobs {
    /// Logs that a transfer to or from `peer` takes a slower way.
    pub fn log_fallback(&mut self, peer: &Arc<str>, cause: io::Error, what: &'static str) {
        let peer = peer.clone();
        self.defer(move || tracing::debug!(%peer, %cause, "{what}"));
    }

    pub fn defer(&mut self, work: impl FnOnce() + Send + 'static) {
        self.0.push(Job::new(work));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Job> {
        self.0.drain(..)
    }
}
