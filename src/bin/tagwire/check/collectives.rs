//! Runs each collective, and compares its result with one that every rank can work out alone.

use std::ops::Range;

use futures::{TryStreamExt, future::try_join};
use tagwire::{Group, Op};

use crate::{
    Outcome,
    job::{expect_barrier_to_hold, expect_parts, expect_pattern, pattern},
};

#[derive(Clone, Copy)]
pub enum Collective {
    Barrier,
    Broadcast,
    Reduce,
    AllReduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
    Split,
    Duplicate,
    Shuffle,
}

impl Collective {
    /// Each with the name of its method.
    pub const ALL: [(Collective, &str); 14] = [
        (Collective::Barrier, "barrier"),
        (Collective::Broadcast, "broadcast"),
        (Collective::Reduce, "reduce"),
        (Collective::AllReduce, "all_reduce"),
        (Collective::ReduceScatter, "reduce_scatter"),
        (Collective::Scan, "scan"),
        (Collective::ExclusiveScan, "exclusive_scan"),
        (Collective::Gather, "gather"),
        (Collective::Scatter, "scatter"),
        (Collective::AllGather, "all_gather"),
        (Collective::AllToAll, "all_to_all"),
        (Collective::Split, "split"),
        (Collective::Duplicate, "duplicate"),
        (Collective::Shuffle, "shuffle"),
    ];

    /// Each rank gives or gets about `size` bytes in all.
    pub async fn check(self, world: &Group, size: usize) -> Outcome<()> {
        let (rank, ranks) = (world.rank(), world.size());
        let (root, len) = (ranks - 1, size / size_of::<u64>());
        // Parts differ in length, and some of the smallest are empty.
        let expected = |from: usize, to: usize| ([from, to, size], size / ranks + (from + 2 * to) % 3);
        let part = |from, to| pattern(expected(from, to).0, expected(from, to).1);
        let parts_for_all = || (0..ranks).map(|to| part(rank, to)).collect::<Vec<_>>();
        match self {
            Collective::Barrier => expect_barrier_to_hold(world).await?,
            Collective::Broadcast => {
                let data = world.broadcast(root, pattern([rank, 0, size], size).to_vec()).await?;
                expect_pattern(&data, [root, 0, size], size)?;
            }
            Collective::Reduce => {
                let sum = world.reduce(root, terms(rank, len), Op::Sum).await?;
                expect(sum, (rank == root).then(|| sums(0..ranks, 0..len)))?;
            }
            Collective::AllReduce => expect_all_reduce(world, len).await?,
            Collective::ReduceScatter => {
                let share = len / ranks;
                let sum = world.reduce_scatter(terms(rank, share * ranks), Op::Sum).await?;
                expect(sum, sums(0..ranks, rank * share..(rank + 1) * share))?;
            }
            Collective::Scan => expect(world.scan(terms(rank, len), Op::Sum).await?, sums(0..rank + 1, 0..len))?,
            Collective::ExclusiveScan => {
                let sum = world.exclusive_scan(terms(rank, len), Op::Sum).await?;
                expect(sum, (rank > 0).then(|| sums(0..rank, 0..len)))?;
            }
            Collective::Gather => {
                let parts = world.gather(root, part(rank, root)).await?;
                expect(parts.is_some(), rank == root)?;
                parts.map_or(Ok(()), |parts| expect_parts(world, &parts, |from| expected(from, root)))?;
            }
            Collective::Scatter => {
                let parts = if rank == root { parts_for_all() } else { Vec::new() };
                expect(world.scatter(root, parts).await?, part(root, rank))?;
            }
            Collective::AllGather => {
                expect_parts(world, &world.all_gather(part(rank, 0)).await?, |from| expected(from, 0))?;
            }
            Collective::AllToAll => {
                expect_parts(world, &world.all_to_all(parts_for_all()).await?, |from| expected(from, rank))?;
            }
            Collective::Split => {
                let half = world.split(rank as u64 % 2, rank as i64).await?;
                expect((half.rank(), half.size()), (rank / 2, (ranks - rank % 2).div_ceil(2)))?;
                expect_all_reduce(&half, len).await?;
                half.close().await?;
            }
            Collective::Duplicate => {
                let twin = world.duplicate().await?;
                expect((twin.rank(), twin.size()), (rank, ranks))?;
                expect_all_reduce(&twin, len).await?;
                twin.close().await?;
            }
            Collective::Shuffle => {
                let (sender, receiver) = world.shuffle();
                let sending = async {
                    for (to, part) in parts_for_all().into_iter().enumerate() {
                        sender.send(to, part).await?;
                    }
                    sender.finish().await
                };
                let (_, mut messages) = try_join(sending, receiver.try_collect::<Vec<_>>()).await?;
                messages.sort_by_key(|message| message.source());
                let parts: Vec<_> = messages.into_iter().map(|message| message.into_payload()).collect();
                expect_parts(world, &parts, |from| expected(from, rank))?;
            }
        }
        Ok(())
    }
}

/// A rank's input to a sum: element `index` is `(rank + 1) * (index + 1)`.
fn terms(rank: usize, len: usize) -> Vec<u64> {
    sums(rank..rank + 1, 0..len)
}

/// The sum of the terms of `ranks`, at `indices`.
fn sums(ranks: Range<usize>, indices: Range<usize>) -> Vec<u64> {
    let weight: u64 = ranks.map(|rank| rank as u64 + 1).sum();
    indices.map(|index| weight * (index as u64 + 1)).collect()
}

async fn expect_all_reduce(group: &Group, len: usize) -> Outcome<()> {
    expect(group.all_reduce(terms(group.rank(), len), Op::Sum).await?, sums(0..group.size(), 0..len))
}

fn expect<T: PartialEq>(result: T, expected: T) -> Outcome<()> {
    if result == expected { Ok(()) } else { Err("the result is wrong".into()) }
}
