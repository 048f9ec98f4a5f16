//! The future of a close.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::handle::Handle;
use crate::proto::{Endpoint, WaiterId};
use crate::reactor::{Awaited, Core, Operation};
use crate::{Peer, Result};

/// A close that has started. It resolves once all that was sent is sure to arrive, or fails when nothing has moved for
/// the [close timeout](crate::Builder::close_timeout).
///
/// # Cancel safety
/// Dropping it does not stop the close. Closing again waits for the same result.
#[derive(Debug)]
#[must_use = "only awaiting a close makes sure of delivery"]
pub struct CloseFuture {
    pub(super) handle: Arc<Handle>,
    pub(super) close: Awaited<Endpoint>,
}

impl CloseFuture {
    pub(crate) fn start(handle: &Arc<Handle>, endpoint: Endpoint) -> CloseFuture {
        let _ = handle.reactor.enter(|core| core.close(endpoint));
        CloseFuture { handle: handle.clone(), close: Awaited::new(endpoint) }
    }
}

impl Peer {
    /// Closes without losing a call. From now on the other end's calls are refused, unless a stream has taken them
    /// already; their callers learn that they [have not run](crate::Error::may_have_run). Once the others are answered,
    /// this end [closes](Peer::close).
    ///
    /// # Errors
    /// Those of a close. If it has not ended within the [close timeout](crate::Builder::close_timeout), it gives up on what
    /// is left, and fails with [`TimedOut`](crate::ErrorKind::TimedOut).
    ///
    /// # Cancel safety
    /// A dropped drain goes on.
    pub fn drain(&self) -> CloseFuture {
        let _ = self.handle.reactor.enter(|core| core.drain(self.conn));
        CloseFuture { handle: self.handle.clone(), close: Awaited::new(Endpoint::Peer(self.conn)) }
    }
}

impl Operation for Endpoint {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.engine.close_result(*self).is_some()
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        core.engine.park_close(*self, waiter);
    }
}

impl Future for CloseFuture {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let CloseFuture { handle, close } = self.get_mut();
        let result = handle.reactor.wait(cx, close, |close, core| {
            let endpoint = *close.stop_waiting(core);
            core.engine.close_result(endpoint).expect("it is ready")
        });
        result.map(|result| result?)
    }
}

impl Drop for CloseFuture {
    fn drop(&mut self) {
        self.handle.stop_waiting(&mut self.close);
    }
}
