//! Tests operations without waiting, and waits for the first of several. Polling their futures would do neither: each
//! poll spins for its own result alone.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::handle::Handle;
use crate::proto::WaiterId;
use crate::reactor::{Awaited, Core, Driven, Operation};
use crate::transport::Turn;
use crate::{CloseFuture, CollectiveFuture, Group};

/// Enough for the rendezvous of a rank's message to itself, each step of which takes a pass.
const FURTHER_PASSES: usize = 4;

/// Takes in what has arrived on any of the worker's links, and sends what can be sent, for a few passes if bytes move.
pub fn poll_links(group: &Group) {
    let _ = group.handle.reactor.enter(|core| {
        core.look_everywhere();
        (0..FURTHER_PASSES).all(|_| core.pass(Turn::Full))
    });
}

/// An operation that had not ended when it was looked at, and whose future has never been left pending.
pub struct Watch<'a>(&'a mut dyn Operation);

impl<'a> Watch<'a> {
    pub(super) fn unless_ready(handle: &Handle, operation: &'a mut dyn Operation) -> Option<Watch<'a>> {
        // On a worker that has stopped, a poll fails at once.
        let is_ready = handle.reactor.enter(|core| operation.is_ready(core)).unwrap_or(true);
        (!is_ready).then_some(Watch(operation))
    }

    /// `None` if a poll of `future` would resolve it.
    pub fn collective<T>(future: &'a mut CollectiveFuture<T>) -> Option<Watch<'a>> {
        let (handle, call) = future.call.running()?;
        Watch::unless_ready(handle, call)
    }

    /// The same for a close.
    pub fn close(future: &'a mut CloseFuture) -> Option<Watch<'a>> {
        Watch::unless_ready(&future.handle, &mut future.close.operation)
    }
}

impl fmt::Debug for Watch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

impl Operation for Vec<Watch<'_>> {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        self.iter_mut().any(|watch| watch.0.is_ready(core))
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        self.iter_mut().for_each(|watch| watch.0.park(core, waiter));
    }
}

/// Resolves once any of some operations has ended. It takes no result.
#[derive(Debug)]
pub struct AnyOf<'a>(&'a Handle, Awaited<Vec<Watch<'a>>>);

impl<'a> AnyOf<'a> {
    /// The operations must belong to the worker of `group`.
    pub fn new(group: &'a Group, watches: Vec<Watch<'a>>) -> AnyOf<'a> {
        AnyOf(&group.handle, Awaited::new(watches))
    }
}

impl Future for AnyOf<'_> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let AnyOf(handle, watches) = self.get_mut();
        handle.reactor.wait(cx, watches, |watches, core| _ = watches.stop_waiting(core)).map(drop)
    }
}

impl Drop for AnyOf<'_> {
    fn drop(&mut self) {
        self.0.stop_waiting(&mut self.1);
    }
}

#[test]
fn a_wait_for_several_operations_ends_with_the_one_that_can() {
    use super::transfer::{Ending, Transfer, tests::finish};
    let ranks = crate::block_on(crate::local_job(2)).unwrap();
    let (mut never, mut barrier) = (Transfer::probe(&ranks[0], 1.into(), 1.into(), None), ranks[0].barrier());
    let watches = vec![never.unfinished(&ranks[0]).unwrap(), Watch::collective(&mut barrier).unwrap()];
    let other = ranks[1].barrier();
    crate::block_on(AnyOf::new(&ranks[0], watches));
    assert!(Watch::collective(&mut barrier).is_none() && never.unfinished(&ranks[0]).is_some());
    crate::block_on(futures::future::try_join(barrier, other)).unwrap();
    never.cancel(&ranks[0]);
    assert_eq!(finish(never, &ranks[0]), Ending::Withdrawn);
}
