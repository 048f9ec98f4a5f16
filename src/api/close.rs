//! The future of a close.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::handle::Handle;
use crate::Result;
use crate::proto::Endpoint;
use crate::reactor::{Core, Driven, Wait};

/// A close that has started. It resolves once all that was sent is sure to arrive, or fails at the peer timeout.
///
/// # Cancel safety
/// Dropping it does not stop the close. Closing again waits for the same result.
#[derive(Debug)]
#[must_use = "only awaiting a close makes sure of delivery"]
pub struct CloseFuture(Arc<Handle>);

impl CloseFuture {
    pub(crate) fn start(handle: &Arc<Handle>) -> CloseFuture {
        let _ = handle.reactor.enter(|core| {
            core.engine.close(handle.endpoint);
            core.settle();
        });
        CloseFuture(handle.clone())
    }
}

impl Wait<Core> for Endpoint {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.engine.close_result(*self).is_some()
    }

    fn is_parked_with(&self, core: &Core, waker: &Waker) -> bool {
        core.engine.is_close_parked_with(*self, waker)
    }

    fn park(&mut self, core: &mut Core, waker: Waker) {
        core.engine.park_close(*self, waker);
    }
}

impl Future for CloseFuture {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let result =
            |endpoint: &mut Endpoint, core: &mut Core| core.engine.close_result(*endpoint).expect("it is ready");
        self.0.reactor.wait(cx, &mut { self.0.endpoint }, result).map(|result| result?)
    }
}
