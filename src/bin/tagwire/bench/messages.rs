//! The workloads between ranks 0 and 1. Any further ranks look on.

use std::mem;

use bytes::Bytes;
use tagwire::{Group, RecvIntoFuture, Result, SendFuture};

use super::timing::Rounds;
use crate::{
    Outcome,
    job::{expect_pattern, pattern},
};

const DATA_TAG: u64 = 0;
/// Above every tag of `match`.
const READY_TAG: u64 = 1 << 32;
const MOST_IN_FLIGHT: usize = 64;
const MOST_BYTES_IN_FLIGHT: usize = 64 << 20;
const MATCH_BYTES: usize = 8;
/// Fills buffers, since untouched zero pages would all be one page.
pub const FILLER: u8 = 0x3c;

pub struct PingPong<'a> {
    world: &'a Group,
    rank: usize,
    outgoing: Bytes,
    incoming: Vec<u8>,
}

impl PingPong<'_> {
    pub fn new(world: &Group, size: usize) -> PingPong<'_> {
        PingPong { world, rank: world.rank(), outgoing: vec![FILLER; size].into(), incoming: vec![FILLER; size] }
    }
}

impl Rounds for PingPong<'_> {
    fn operations(&self) -> usize {
        2
    }

    async fn round(&mut self, _: usize) -> Result<()> {
        let world = self.world;
        if self.rank == 0 {
            world.send(1, DATA_TAG, self.outgoing.clone()).await?;
            self.incoming = world.recv_into(1, DATA_TAG, mem::take(&mut self.incoming)).await?.into_payload();
        } else if self.rank == 1 {
            self.incoming = world.recv_into(0, DATA_TAG, mem::take(&mut self.incoming)).await?.into_payload();
            world.send(0, DATA_TAG, self.outgoing.clone()).await?;
        }
        Ok(())
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        let size = self.outgoing.len();
        self.outgoing = pattern([self.rank, 0, size], size);
        self.incoming.fill(!FILLER);
        self.round(0).await?;
        if self.rank < 2 {
            expect_pattern(&self.incoming, [1 - self.rank, 0, size], size)?;
        }
        Ok(())
    }
}

/// The messages of one round from rank 0 to rank 1. Each list keeps its allocation from round to round.
struct Burst<'a> {
    world: &'a Group,
    count: usize,
    size: usize,
    /// On rank 0. While timing, all are one buffer.
    outgoing: Vec<Bytes>,
    /// On rank 1.
    incoming: Vec<Vec<u8>>,
    sends: Vec<SendFuture>,
    receives: Vec<RecvIntoFuture<Vec<u8>>>,
}

impl Burst<'_> {
    fn new(world: &Group, count: usize, size: usize) -> Burst<'_> {
        let count_on = |rank| if world.rank() == rank { count } else { 0 };
        let outgoing = vec![Bytes::from(vec![FILLER; size]); count_on(0)];
        let incoming = vec![vec![FILLER; size]; count_on(1)];
        Burst { world, count, size, outgoing, incoming, sends: Vec::new(), receives: Vec::new() }
    }

    fn post_receives(&mut self, tag_of: impl Fn(usize) -> u64) {
        let buffers = self.incoming.drain(..).enumerate();
        self.receives.extend(buffers.map(|(index, buffer)| self.world.recv_into(0, tag_of(index), buffer)));
    }

    async fn await_receives(&mut self) -> Result<()> {
        for receive in self.receives.drain(..) {
            self.incoming.push(receive.await?.into_payload());
        }
        Ok(())
    }

    fn spoil(&mut self) {
        for (index, message) in self.outgoing.iter_mut().enumerate() {
            *message = pattern([0, index, self.size], self.size);
        }
        self.incoming.iter_mut().for_each(|buffer| buffer.fill(!FILLER));
    }

    fn check(&self) -> Outcome<()> {
        for (index, message) in self.incoming.iter().enumerate() {
            expect_pattern(message, [0, index, self.size], self.size)
                .map_err(|why| format!("message {index}: {why}"))?;
        }
        Ok(())
    }
}

pub struct Stream<'a>(Burst<'a>);

impl Stream<'_> {
    pub fn new(world: &Group, size: usize) -> Stream<'_> {
        Stream(Burst::new(world, (MOST_BYTES_IN_FLIGHT / size.max(1)).clamp(1, MOST_IN_FLIGHT), size))
    }
}

impl Rounds for Stream<'_> {
    fn operations(&self) -> usize {
        self.0.count
    }

    async fn round(&mut self, _: usize) -> Result<()> {
        let (world, burst) = (self.0.world, &mut self.0);
        if world.rank() == 0 {
            burst.sends.extend(burst.outgoing.iter().map(|message| world.send(1, DATA_TAG, message.clone())));
            for send in burst.sends.drain(..) {
                send.await?;
            }
            world.recv(1, READY_TAG).await?;
        } else if world.rank() == 1 {
            burst.post_receives(|_| DATA_TAG);
            burst.await_receives().await?;
            world.send(0, READY_TAG, Bytes::new()).await?;
        }
        Ok(())
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        self.0.spoil();
        self.round(0).await?;
        self.0.check()
    }
}

pub struct Match<'a>(Burst<'a>);

impl Match<'_> {
    pub fn new(world: &Group, receives: usize) -> Match<'_> {
        Match(Burst::new(world, receives, MATCH_BYTES))
    }
}

impl Rounds for Match<'_> {
    fn operations(&self) -> usize {
        self.0.count
    }

    async fn round(&mut self, _: usize) -> Result<()> {
        let (world, burst) = (self.0.world, &mut self.0);
        if world.rank() == 0 {
            world.recv(1, READY_TAG).await?;
            for (index, message) in burst.outgoing.iter().enumerate().rev() {
                world.send(1, index as u64, message.clone()).await?;
            }
        } else if world.rank() == 1 {
            burst.post_receives(|index| index as u64);
            world.send(0, READY_TAG, Bytes::new()).await?;
            burst.await_receives().await?;
        }
        Ok(())
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        self.0.spoil();
        self.round(0).await?;
        self.0.check()
    }
}
