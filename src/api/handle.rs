//! What the clones and futures of a peer or group share.

use std::sync::Arc;

use super::Worker;
use crate::Result;
use crate::proto::Endpoint;
use crate::reactor::{Awaited, Core, Reactor};

/// Keeps an endpoint, and its number in the engine, alive.
#[derive(Debug)]
pub struct Handle {
    /// `None` for operations on all of a worker's peers, which keep none of them open.
    pub endpoint: Option<Endpoint>,
    /// The worker's, one step nearer.
    pub reactor: Arc<Reactor>,
    pub worker: Worker,
}

impl Handle {
    pub fn new(worker: Worker, endpoint: Option<Endpoint>) -> Arc<Handle> {
        Arc::new(Handle { endpoint, reactor: worker.reactor().clone(), worker })
    }

    /// Runs `call` under the lock.
    #[inline(always)]
    pub fn enter<T>(&self, call: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        self.reactor.enter(call)?
    }

    /// For a future that is dropped, and whose operation needs no word of that.
    pub fn stop_waiting<O>(&self, awaited: &mut Awaited<O>) {
        if awaited.has_waker() {
            let _ = self.reactor.enter(|core| _ = awaited.stop_waiting(core));
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        match self.endpoint {
            None => {}
            Some(Endpoint::Peer(conn)) if self.reactor.lock().is_ok_and(|mut core| core.engine.unshare_peer(conn)) => {}
            Some(endpoint) => self.reactor.notify(|core| core.release(endpoint)),
        }
    }
}
