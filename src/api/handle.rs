//! What the clones and futures of a peer or group share.

use std::sync::Arc;

use super::Worker;
use crate::proto::{ConnId, Endpoint};
use crate::reactor::Reactor;

/// Keeps an endpoint, and its number in the engine, alive. The peer [`ConnId::ANY`] stands for all, and keeps none.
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
        match self.endpoint {
            Endpoint::Peer(conn)
                if conn == ConnId::ANY || self.reactor.lock_even_if_poisoned().engine.unshare_peer(conn) => {}
            endpoint => self.reactor.notify(|core| core.engine.release_handle(endpoint)),
        }
    }
}
