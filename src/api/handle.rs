//! What the clones and futures of a peer or group share.

use std::sync::Arc;

use super::Worker;
use crate::proto::Endpoint;
use crate::reactor::Reactor;

/// Keeps an endpoint, and its number in the engine, alive.
#[derive(Debug)]
pub struct Handle {
    pub endpoint: Endpoint,
    /// The worker's, one step nearer.
    pub reactor: Arc<Reactor>,
    pub worker: Worker,
}

impl Handle {
    pub fn new(worker: Worker, endpoint: Endpoint) -> Arc<Handle> {
        Arc::new(Handle { endpoint, reactor: worker.reactor().clone(), worker })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.reactor.enter_and_settle(|core| core.engine.release_handle(self.endpoint));
    }
}
