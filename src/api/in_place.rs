//! Broadcasts and reductions that work in memory which the caller only lends.

use std::ptr::NonNull;

use bytes::Bytes;

pub use crate::collectives::BuiltIn;
use crate::collectives::Kind;
use crate::memory::{LoanMut, Storage};
use crate::{CollectiveFuture, Group};

/// Which of a group's reductions to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReductionKind {
    /// With its root.
    Reduce(usize),
    /// As [`Group::all_reduce`].
    AllReduce,
    /// A rank's block of the result stays at its place in the vector.
    ReduceScatter,
    /// As [`Group::scan`].
    Scan,
    /// As [`Group::exclusive_scan`].
    ExclusiveScan,
}

/// # Safety
/// As for [`LoanMut::new`].
unsafe fn vector_in(bytes: NonNull<[u8]>) -> Storage {
    // SAFETY: promised by the caller; a loan's bytes are initialised.
    unsafe {
        let mut vector = Storage::over(LoanMut::new(bytes));
        vector.advance(bytes.len());
        vector
    }
}

/// As [`Group::broadcast`]. If the root's bytes are of another length, this rank's stay as they are, and the future
/// gives the root's.
///
/// # Safety
/// `bytes` are initialised, and stay allocated and otherwise unused until the future has resolved. The root's are only
/// read.
pub unsafe fn broadcast_in_place(group: &Group, root: usize, bytes: NonNull<[u8]>) -> CollectiveFuture<Option<Bytes>> {
    // SAFETY: a call ends only when the engine has let go of its vector.
    let call = group.member.lent_broadcast(root, unsafe { vector_in(bytes) });
    CollectiveFuture::start(group, call, |call, _| Ok(call.into_misfit()))
}

/// A reduction of the whole elements in `bytes`. Where a rank gets no result, they are left in any state.
///
/// # Safety
/// `bytes` are initialised, and stay allocated and otherwise unused until the future has resolved.
pub unsafe fn reduce_in_place(
    group: &Group,
    kind: ReductionKind,
    bytes: NonNull<[u8]>,
    how: BuiltIn,
) -> CollectiveFuture<()> {
    let (kind, root) = match kind {
        ReductionKind::Reduce(root) => (Kind::Reduce, root),
        ReductionKind::AllReduce => (Kind::AllReduce, 0),
        ReductionKind::ReduceScatter => (Kind::ReduceScatter, 0),
        ReductionKind::Scan => (Kind::Scan, 0),
        ReductionKind::ExclusiveScan => (Kind::ExclusiveScan, 0),
    };
    // SAFETY: a call ends only when the engine has let go of its vector, which a built-in operator never takes
    // elsewhere.
    let call = group.member.lent_reduction(kind, root, unsafe { vector_in(bytes) }, how);
    CollectiveFuture::start(group, call, |_, _| Ok(()))
}

#[test]
fn results_arrive_in_the_lent_memory() {
    use futures::future::try_join_all;

    use crate::{Op, block_on};
    let (ranks, sum) = (block_on(crate::local_job(3)).unwrap(), BuiltIn::new::<u8>(Op::Sum).unwrap());
    // The later rounds go through the group's shared segment.
    for len in [1, 300_000].repeat(4) {
        let mut vectors = [1u8, 2, 3].map(|value| vec![value; len]);
        let lent = vectors.each_mut().map(|vector| NonNull::from(&mut vector[..]));
        // SAFETY: the vectors are left alone until both collectives, which run one after the other, have resolved.
        let (scans, broadcasts): (Vec<_>, Vec<_>) = unsafe {
            let both =
                |(it, lent)| (reduce_in_place(it, ReductionKind::Scan, lent, sum), broadcast_in_place(it, 2, lent));
            ranks.iter().zip(lent).map(both).unzip()
        };
        block_on(try_join_all(scans)).unwrap();
        assert_eq!(block_on(try_join_all(broadcasts)).unwrap(), [None, None, None]);
        assert!(vectors.iter().all(|vector| *vector == vec![6; len]));
    }
}
