//! A group's collectives.

use bytemuck::Pod;
use bytes::Bytes;

use super::collective_future::Caller;
use crate::collectives::{Call, Kind};
use crate::{CollectiveFuture, Element, Group, Payload, Reduction, Result};

/// # Collectives
///
/// Every rank must call the same collectives in the same order. The call starts the collective and fixes its place in
/// that order, which clones share; any number may be in flight, and none ever matches a receive.
///
/// Where the ranks' calls differ in kind, element type, operator, length or root, all of them fail with
/// [`Mismatch`](crate::ErrorKind::Mismatch). One rank's [`InvalidInput`](crate::ErrorKind::InvalidInput) fails the
/// others too, and so does its loss. After any failure the group's later collectives fail alike; its sends and receives
/// go on.
///
/// Reductions take an [`Op`](crate::Op) or a [`Reduction`]. They give the same bits on every rank, and in every run with
/// the same ranks, placement and length.
///
/// ## Cancel safety
/// A dropped collective still runs to its end.
impl Group {
    /// Resolves once every rank has called it.
    #[inline]
    pub fn barrier(&self) -> CollectiveFuture<()> {
        CollectiveFuture::barrier(self)
    }

    /// Gives every rank the root's `data`. The other ranks' vectors are only buffers: they may have any length, and
    /// are used in place if it is the right one. Ranks must give the same number type, or records of the same size.
    pub fn broadcast<T: Pod>(&self, root: usize, data: Vec<T>) -> CollectiveFuture<Vec<T>> {
        CollectiveFuture::start(self, self.member.broadcast(root, data), |call, _| Ok(call.into_records()))
    }

    /// Combines all ranks' vectors, element by element, for the root. The other ranks get `None`.
    pub fn reduce<T: Element>(
        &self,
        root: usize,
        data: Vec<T>,
        op: impl Into<Reduction<T>>,
    ) -> CollectiveFuture<Option<Vec<T>>> {
        let call = self.member.reduction(Kind::Reduce, root, data, op.into());
        CollectiveFuture::start(self, call, |call, me| Ok((me.rank == call.root()).then(|| call.into_vector(me.size))))
    }

    /// Combines all ranks' vectors, element by element, for every rank. The result is `data`, changed in place.
    #[inline]
    pub fn all_reduce<T: Element>(&self, data: Vec<T>, op: impl Into<Reduction<T>>) -> CollectiveFuture<Vec<T>> {
        let call = self.member.reduction(Kind::AllReduce, 0, data, op.into());
        CollectiveFuture::start(self, call, |call, me| Ok(call.into_vector(me.size)))
    }

    /// Combines all ranks' vectors, and gives each rank one block of the result: of `n` elements (or records, for a
    /// function), rank `r` gets those from `n * r / size` up to `n * (r + 1) / size`.
    pub fn reduce_scatter<T: Element>(&self, data: Vec<T>, op: impl Into<Reduction<T>>) -> CollectiveFuture<Vec<T>> {
        let call = self.member.reduction(Kind::ReduceScatter, 0, data, op.into());
        CollectiveFuture::start(self, call, |call, me| Ok(call.into_block(me.rank, me.size)))
    }

    /// Combines the vectors of the ranks from 0 up to and including this one.
    pub fn scan<T: Element>(&self, data: Vec<T>, op: impl Into<Reduction<T>>) -> CollectiveFuture<Vec<T>> {
        let call = self.member.reduction(Kind::Scan, 0, data, op.into());
        CollectiveFuture::start(self, call, |call, me| Ok(call.into_vector(me.rank + 1)))
    }

    /// Combines the vectors of the ranks before this one. Rank 0 gets `None`.
    pub fn exclusive_scan<T: Element>(
        &self,
        data: Vec<T>,
        op: impl Into<Reduction<T>>,
    ) -> CollectiveFuture<Option<Vec<T>>> {
        let call = self.member.reduction(Kind::ExclusiveScan, 0, data, op.into());
        CollectiveFuture::start(self, call, |call, me| Ok((me.rank > 0).then(|| call.into_vector(me.rank))))
    }

    /// Gives the root every rank's part, in rank order; their lengths may differ. The other ranks get `None`.
    pub fn gather(&self, root: usize, part: impl Into<Payload>) -> CollectiveFuture<Option<Vec<Bytes>>> {
        let call = self.member.gather(root, part.into());
        CollectiveFuture::start(self, call, |call, me| Ok((me.rank == call.root()).then(|| call.into_parts(me.rank))))
    }

    /// Gives each rank its one of the root's `parts`, whose lengths may differ. The other ranks' `parts` are ignored.
    pub fn scatter<P: Into<Payload>>(&self, root: usize, parts: Vec<P>) -> CollectiveFuture<Bytes> {
        CollectiveFuture::start(self, self.member.scatter(root, parts), |call, me| Ok(call.into_part(me.rank, me.size)))
    }

    /// Gives every rank every rank's part, in rank order; their lengths may differ. A rank's own comes back as it was
    /// given, without a copy.
    pub fn all_gather(&self, part: impl Into<Payload>) -> CollectiveFuture<Vec<Bytes>> {
        CollectiveFuture::of_parts(self, Ok(self.member.all_gather(Kind::AllGather, part.into())))
    }

    /// Sends `parts[r]` to each rank `r`, and gives what each rank sent to this one, in rank order. Lengths may differ.
    /// A rank's own part comes back as it was given, without a copy.
    pub fn all_to_all<P: Into<Payload>>(&self, parts: Vec<P>) -> CollectiveFuture<Vec<Bytes>> {
        CollectiveFuture::of_parts(self, self.member.all_to_all(parts))
    }

    /// Gives every rank all ranks' records in one vector, in rank order, and how many came from each.
    pub fn all_gather_flat<T: Pod>(&self, part: Vec<T>) -> CollectiveFuture<(Vec<T>, Vec<usize>)> {
        CollectiveFuture::start(self, Ok(self.member.all_gather_flat(part)), |call, me| call.into_flat(me.rank))
    }

    /// Sends the first `counts[0]` records of `data` to rank 0, the next `counts[1]` to rank 1, and so on. Gives what was
    /// sent to this rank in one vector, in rank order, and how many came from each. The counts must cover all of `data`.
    pub fn all_to_all_flat<T: Pod>(&self, data: Vec<T>, counts: &[usize]) -> CollectiveFuture<(Vec<T>, Vec<usize>)> {
        CollectiveFuture::start(self, self.member.all_to_all_flat(data, counts), |call, me| call.into_flat(me.rank))
    }

    /// Makes a new group of the ranks that give the same `color`, numbered by `key`, and then by their rank here.
    /// It has messages and collectives of its own, and must be closed by itself.
    ///
    /// # Cancel safety
    /// A dropped call still makes the group, in which this rank then counts as lost.
    pub fn split(&self, color: u64, key: i64) -> CollectiveFuture<Group> {
        CollectiveFuture::start(self, Ok(self.member.split(color, key)), adopt)
    }

    /// Makes a new group of the same ranks in the same order, such as a library needs to keep its traffic apart from
    /// its caller's. It must be closed by itself.
    ///
    /// # Cancel safety
    /// A dropped call still makes the group, in which this rank then counts as lost.
    pub fn duplicate(&self) -> CollectiveFuture<Group> {
        CollectiveFuture::start(self, Ok(self.member.meeting(Kind::Duplicate)), adopt)
    }
}

pub(super) fn adopt(call: Call, caller: Caller<'_>) -> Result<Group> {
    Ok(Group::new(caller.worker.clone(), call.into_group()))
}
