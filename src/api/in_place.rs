//! Collectives that work in memory which the caller only lends.

use std::ptr::NonNull;

use bytes::Bytes;

use super::transfer::Room;
pub use crate::collectives::BuiltIn;
use crate::collectives::Kind;
use crate::memory::{LoanMut, Storage};
use crate::{CollectiveFuture, Group, Payload};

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
#[inline(always)]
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
#[inline(always)]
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
    // elsewhere. So the call ends up owning nothing.
    let call = group.member.lent_reduction(kind, root, unsafe { vector_in(bytes) }, how);
    CollectiveFuture::without_result(group, call)
}

/// Which of a group's calls moves the parts, with that call's arguments.
#[derive(Debug)]
pub enum Exchange {
    /// As [`Group::gather`].
    Gather(usize, Payload),
    /// As [`Group::scatter`].
    Scatter(usize, Vec<Payload>),
    /// As [`Group::all_gather`].
    AllGather(Payload),
    /// As [`Group::all_to_all`].
    AllToAll(Vec<Payload>),
}

/// Gives the parts for this rank at the places of their senders; other places may hold anything. `rooms` come with the
/// ranks whose parts may arrive at their start. A part that has done so is given as an empty one.
#[inline(always)]
pub fn exchange(group: &Group, what: Exchange, rooms: Vec<(usize, Room)>) -> CollectiveFuture<Vec<Bytes>> {
    let member = &group.member;
    let mut call = match what {
        Exchange::Gather(root, part) => member.gather(root, part),
        Exchange::Scatter(root, parts) => member.scatter(root, parts),
        Exchange::AllGather(part) => Ok(member.all_gather(Kind::AllGather, part)),
        Exchange::AllToAll(parts) => member.all_to_all(parts),
    };
    if let Ok(call) = &mut call {
        rooms.into_iter().for_each(|(from, room)| member.add_room(call, from, room.0));
    }
    CollectiveFuture::of_parts(group, call)
}

#[test]
fn long_parts_arrive_in_their_rooms_unless_they_are_too_long() {
    use super::transfer::Loans;
    use crate::block_on;
    const ROOM: usize = 700_000;
    let (ranks, lens) = (block_on(crate::local_job(3)).unwrap(), [ROOM, ROOM - 1, ROOM + 1]);
    // The later all-gathers go through the group's shared segment.
    for is_all_gather in [true, false].repeat(6) {
        let (mut rooms, mut loans) = (vec![vec![vec![0u8; ROOM]; 3]; 3], Loans::default());
        let start = |(rank, rooms): (usize, &mut Vec<Vec<u8>>)| {
            let part = || Payload::from(vec![rank as u8 + 1; lens[rank]]);
            let what = if is_all_gather {
                Exchange::AllGather(part())
            } else {
                Exchange::AllToAll(vec![part(), part(), part()])
            };
            // SAFETY: the rooms are left alone until the loans have been returned.
            let lent = rooms.iter_mut().map(|room| unsafe { loans.lend_room(room[..].as_mut().into()).unwrap() });
            exchange(&ranks[rank], what, lent.enumerate().collect())
        };
        let results = block_on(futures::future::try_join_all(rooms.iter_mut().enumerate().map(start))).unwrap();
        block_on(std::future::poll_fn(|cx| loans.poll_returned(cx)));
        for (to, from) in (0..3).flat_map(|to| (0..3).map(move |from| (to, from))) {
            let (sent, room) = (vec![from as u8 + 1; lens[from]], &rooms[to][from]);
            let (given, placed) =
                if from == to || sent.len() > ROOM { (&sent[..], &[][..]) } else { (&[][..], &sent[..]) };
            assert!(results[to][from] == given && room.starts_with(placed), "from {from} to {to}");
            assert!(room[placed.len()..] == vec![0; ROOM - placed.len()], "from {from} to {to}");
        }
    }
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
