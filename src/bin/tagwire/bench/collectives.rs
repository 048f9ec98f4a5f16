//! The workloads in which every rank takes part.

use std::mem;

use bytes::Bytes;
use tagwire::{Group, Op, Result};

use super::{messages::FILLER, timing::Rounds};
use crate::{
    Outcome,
    job::{expect_barrier_to_hold, expect_parts, expect_pattern, pattern},
};

pub struct Barrier<'a>(pub &'a Group);

impl Rounds for Barrier<'_> {
    async fn round(&mut self, _: usize) -> Result<()> {
        self.0.barrier().await
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        expect_barrier_to_hold(self.0).await
    }
}

pub struct Broadcast<'a> {
    world: &'a Group,
    data: Vec<u8>,
}

impl Broadcast<'_> {
    pub fn new(world: &Group, size: usize) -> Broadcast<'_> {
        Broadcast { world, data: vec![FILLER; size] }
    }
}

impl Rounds for Broadcast<'_> {
    async fn round(&mut self, number: usize) -> Result<()> {
        self.data = self.world.broadcast(number % self.world.size(), mem::take(&mut self.data)).await?;
        Ok(())
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        let (size, root) = (self.data.len(), self.world.size() - 1);
        self.data = pattern([self.world.rank(), 0, size], size).into();
        self.round(root).await?;
        Ok(expect_pattern(&self.data, [root, 0, size], size)?)
    }
}

pub struct AllReduce<'a> {
    world: &'a Group,
    data: Vec<f32>,
}

impl AllReduce<'_> {
    pub fn new(world: &Group, size: usize) -> AllReduce<'_> {
        AllReduce { world, data: vec![0.01; size / size_of::<f32>()] }
    }
}

impl Rounds for AllReduce<'_> {
    async fn round(&mut self, _: usize) -> Result<()> {
        self.data = self.world.all_reduce(mem::take(&mut self.data), Op::Sum).await?;
        Ok(())
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        // Small whole numbers, whose sum is exact in any order.
        let term = |rank: usize, index: usize| ((index + 1) * (rank + 1) % 1021) as f32;
        let len = self.data.len();
        self.data = (0..len).map(|index| term(self.world.rank(), index)).collect();
        self.round(0).await?;
        let sums = (0..len).map(|index| (0..self.world.size()).map(|rank| term(rank, index)).sum::<f32>());
        if sums.eq(self.data.iter().copied()) { Ok(()) } else { Err("the sum is wrong".into()) }
    }
}

pub struct AllGather<'a> {
    world: &'a Group,
    part: Bytes,
}

impl AllGather<'_> {
    pub fn new(world: &Group, size: usize) -> AllGather<'_> {
        AllGather { world, part: vec![FILLER; size].into() }
    }
}

impl Rounds for AllGather<'_> {
    async fn round(&mut self, _: usize) -> Result<()> {
        self.world.all_gather(self.part.clone()).await.map(drop)
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        let size = self.part.len();
        let parts = self.world.all_gather(pattern([self.world.rank(), 0, size], size)).await?;
        Ok(expect_parts(self.world, &parts, |from| ([from, 0, size], size))?)
    }
}

pub struct AllToAll<'a> {
    world: &'a Group,
    parts: Vec<Bytes>,
}

impl AllToAll<'_> {
    pub fn new(world: &Group, size: usize) -> AllToAll<'_> {
        AllToAll { world, parts: (0..world.size()).map(|_| vec![FILLER; size].into()).collect() }
    }
}

impl Rounds for AllToAll<'_> {
    async fn round(&mut self, _: usize) -> Result<()> {
        self.world.all_to_all(self.parts.clone()).await.map(drop)
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        let (rank, size) = (self.world.rank(), self.parts[0].len());
        let parts = (0..self.world.size()).map(|to| pattern([rank, to, size], size)).collect();
        let parts = self.world.all_to_all(parts).await?;
        Ok(expect_parts(self.world, &parts, |from| ([from, rank, size], size))?)
    }
}
