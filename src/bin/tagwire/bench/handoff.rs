//! A ping-pong of pool buffers, in which the sender writes every byte and the receiver reads every byte.

use bytes::Bytes;
use tagwire::{Group, Result};

use super::timing::Rounds;
use crate::{
    Outcome,
    job::{expect_pattern, pattern},
};

const TAG: u64 = 0;

pub struct Handoff<'a> {
    world: &'a Group,
    size: usize,
    /// A timed round brought other bytes than were written.
    spoilt: bool,
}

impl Handoff<'_> {
    pub fn new(world: &Group, size: usize) -> Handoff<'_> {
        Handoff { world, size, spoilt: false }
    }

    /// Ranks 0 and 1 each `write` a buffer and `read` the other's. Both are told which rank is sending.
    async fn exchange(&self, write: impl Fn(usize, &mut [u8]), mut read: impl FnMut(usize, Bytes)) -> Result<()> {
        let (world, rank) = (self.world, self.world.rank());
        for sender in 0..2 {
            if rank == sender {
                let mut buffer = world.worker().alloc(self.size)?;
                write(sender, &mut buffer);
                world.send(1 - sender, TAG, buffer).await?;
            } else if rank < 2 {
                read(sender, world.recv(sender, TAG).await?.into_payload());
            }
        }
        Ok(())
    }
}

/// Has no early exit, so that it is vectorised.
fn is_filled_with(bytes: &[u8], fill: u8) -> bool {
    let (words, rest) = bytes.as_chunks::<8>();
    let wrong = words.iter().fold(0, |wrong, word| wrong | u64::from_ne_bytes(*word) ^ u64::from_ne_bytes([fill; 8]));
    wrong == 0 && rest.iter().all(|&byte| byte == fill)
}

impl Rounds for Handoff<'_> {
    fn operations(&self) -> usize {
        2
    }

    async fn round(&mut self, number: usize) -> Result<()> {
        let (fill, mut spoilt) = (|sender| (number * 2 + sender) as u8, false);
        let check = |sender, bytes: Bytes| spoilt |= bytes.len() != self.size || !is_filled_with(&bytes, fill(sender));
        self.exchange(|sender, buffer| buffer.fill(fill(sender)), check).await?;
        self.spoilt |= spoilt;
        Ok(())
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        let (size, mut verdict) = (self.size, Ok(()));
        let write = |sender, buffer: &mut [u8]| buffer.copy_from_slice(&pattern([sender, 0, size], size));
        self.exchange(write, |sender, bytes| verdict = expect_pattern(&bytes, [sender, 0, size], size)).await?;
        if self.spoilt { Err("a timed round's bytes were wrong".into()) } else { Ok(verdict?) }
    }
}
