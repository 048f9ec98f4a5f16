//! What the survivors of a group can do after a failure.

use super::collective_future::Caller;
use super::collectives::adopt;
use crate::collectives::{Call, Purpose};
use crate::reactor::Driven;
use crate::{CollectiveFuture, Group, Result};

/// # Recovery
///
/// [`agree`](Group::agree), [`shrink`](Group::shrink) and [`rejoin`](Group::rejoin) are *agreements*. Every survivor must
/// call the same ones in the same order, which is apart from that of the collectives; where they differ, all get
/// [`Mismatch`](crate::ErrorKind::Mismatch). They work on a group that has lost ranks or is revoked, whichever collectives
/// each rank had reached, and they end even if more ranks die meanwhile.
///
/// A rank that closes without calling is no survivor. One that closes or dies after its answer leaves the others the same answer.
///
/// If two living ranks have lost touch, one or both count as lost, and are shut out of the job for good. Their own
/// agreements then fail with [`PeerLost`](crate::ErrorKind::PeerLost), unless they are cut off from all the others: under a
/// partition, each side may go on.
impl Group {
    /// The ranks that this rank knows to be lost, in rising order. Other ranks may know of more, or of fewer.
    pub fn lost(&self) -> Vec<usize> {
        let lost = self.handle.reactor.enter(|core| {
            core.look_everywhere();
            core.engine.lost(self.id)
        });
        lost.unwrap_or_default()
    }

    /// Fails, on every rank, all that waits on the group and all that is called on it later, with
    /// [`Revoked`](crate::ErrorKind::Revoked). That includes its shuffles and windows, but neither agreements nor
    /// [`close`](Group::close), nor the groups that were made from it. Unread messages are thrown away.
    ///
    /// A rank that has met an error calls this so that those who are waiting for it, not for the dead, come to recover too.
    pub fn revoke(&self) {
        self.handle.reactor.notify(|core| core.engine.revoke(self.id));
    }

    /// Gives every survivor the same answer: whether all survivors said `yes`. The vote of a rank that has died may count.
    ///
    /// # Cancel safety
    /// A dropped call still runs to its end, for as long as the group has a handle.
    pub fn agree(&self, yes: bool) -> CollectiveFuture<bool> {
        self.agreement(if yes { Purpose::Yes } else { Purpose::No }, |call, _| Ok(call.into_verdict().0))
    }

    /// Makes a new group of the survivors, in their old order. Every survivor gets the same one, which may hold a rank that
    /// has only just died. The old group must still be closed, or dropped.
    ///
    /// # Cancel safety
    /// A dropped call still makes the group, in which this rank then counts as lost.
    pub fn shrink(&self) -> CollectiveFuture<Group> {
        self.agreement(Purpose::Shrink, adopt)
    }

    /// Agrees on the ranks that are no survivors, as the first step of a rejoin.
    pub(super) fn agree_on_absentees(&self) -> CollectiveFuture<Vec<usize>> {
        self.agreement(Purpose::Rejoin, |call, _| Ok(call.into_verdict().1))
    }

    fn agreement<T>(&self, purpose: Purpose, finish: fn(Call, Caller<'_>) -> Result<T>) -> CollectiveFuture<T> {
        CollectiveFuture::start_by(self, finish, |core| core.runner.start_agreement(&mut core.engine, self.id, purpose))
    }
}
