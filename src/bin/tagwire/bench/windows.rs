//! Rank 0's accesses to rank 1's window, one at a time. The other ranks wait for a message meanwhile.

use bytes::Bytes;
use tagwire::{Group, Result, Window};

use super::{
    messages::FILLER,
    timing::{self, Rounds, Times},
};
use crate::{
    Outcome,
    job::{expect_pattern, pattern},
};

const ORIGIN: usize = 0;
const TARGET: usize = 1;

pub struct Setting<'a> {
    world: &'a Group,
    window: Window,
    size: usize,
    is_origin: bool,
}

pub async fn measure<'a, R: Rounds>(world: &'a Group, size: usize, work: fn(Setting<'a>) -> R) -> Outcome<Times> {
    let window = world.window(size).await?;
    window.put(world.rank(), 0, vec![FILLER; size]).await?;
    let setting = Setting { world, window: window.clone(), size, is_origin: world.rank() == ORIGIN };
    let times = timing::measure(world, work(setting)).await?;
    window.close().await?;
    Ok(times)
}

pub struct Put<'a>(Setting<'a>, Bytes);

impl Put<'_> {
    pub fn new(setting: Setting<'_>) -> Put<'_> {
        let data = vec![FILLER; setting.size].into();
        Put(setting, data)
    }
}

impl Rounds for Put<'_> {
    async fn round(&mut self, _: usize) -> Result<()> {
        let Put(Setting { window, is_origin: true, .. }, data) = self else { return Ok(()) };
        // A word goes by value, as a program would write it.
        match <[u8; 8]>::try_from(&data[..]) {
            Ok(word) => window.put(TARGET, 0, word).await,
            Err(_) => window.put(TARGET, 0, data.clone()).await,
        }
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        let size = self.0.size;
        self.1 = pattern([ORIGIN, 0, size], size);
        self.round(0).await?;
        self.0.world.barrier().await?;
        Ok(expect_pattern(&self.0.window.get(TARGET, 0..size).await?, [ORIGIN, 0, size], size)?)
    }
}

pub struct Get<'a>(Setting<'a>, Bytes);

impl Get<'_> {
    pub fn new(setting: Setting<'_>) -> Get<'_> {
        Get(setting, Bytes::new())
    }
}

impl Rounds for Get<'_> {
    async fn round(&mut self, _: usize) -> Result<()> {
        if self.0.is_origin {
            self.1 = self.0.window.get(TARGET, 0..self.0.size).await?;
        }
        Ok(())
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        let Setting { world, size, is_origin, .. } = self.0;
        world.barrier().await?;
        self.0.window.put(world.rank(), 0, pattern([world.rank(), 0, size], size)).await?;
        world.barrier().await?;
        self.round(0).await?;
        Ok(if is_origin { expect_pattern(&self.1, [TARGET, 0, size], size) } else { Ok(()) }?)
    }
}

/// With what the next addition must find.
pub struct FetchAdd<'a>(Setting<'a>, u64);

impl FetchAdd<'_> {
    pub fn new(setting: Setting<'_>) -> FetchAdd<'_> {
        FetchAdd(setting, u64::from_ne_bytes([FILLER; 8]))
    }
}

impl Rounds for FetchAdd<'_> {
    async fn round(&mut self, _: usize) -> Result<()> {
        if self.0.is_origin {
            self.0.window.fetch_add(TARGET, 0, 1).await?;
            self.1 += 1;
        }
        Ok(())
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        if self.0.is_origin && self.0.window.fetch_add(TARGET, 0, 1).await? != self.1 {
            return Err("the word does not hold the sum of the additions".into());
        }
        Ok(())
    }
}
