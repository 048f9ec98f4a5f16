//! Ranks 0 and 1 exchange messages, as the neighbours in a stencil do: with owned buffers, and with borrowed ones.

use std::mem;

use bytes::Bytes;
use tagwire::{Group, Result};

use super::{messages::FILLER, timing::Rounds};
use crate::{
    Outcome,
    job::{expect_pattern, pattern},
};

const TAG: u64 = 0;

/// With `send` and `recv_into`.
pub type Exchange<'a> = Neighbours<'a, false>;
/// With `scope`.
pub type Halo<'a> = Neighbours<'a, true>;

pub struct Neighbours<'a, const BORROWS: bool> {
    world: &'a Group,
    /// `None` in a rank that looks on.
    other: Option<usize>,
    outgoing: Bytes,
    incoming: Vec<u8>,
}

impl<'a, const BORROWS: bool> Neighbours<'a, BORROWS> {
    pub fn new(world: &'a Group, size: usize) -> Self {
        let other = 1usize.checked_sub(world.rank());
        Neighbours { world, other, outgoing: vec![FILLER; size].into(), incoming: vec![FILLER; size] }
    }
}

impl<const BORROWS: bool> Rounds for Neighbours<'_, BORROWS> {
    async fn round(&mut self, _: usize) -> Result<()> {
        let Some(other) = self.other else { return Ok(()) };
        if BORROWS {
            return self.world.scope(|scope| {
                scope.recv(other, TAG, &mut self.incoming);
                scope.send(other, TAG, &self.outgoing);
            });
        }
        let receive = self.world.recv_into(other, TAG, mem::take(&mut self.incoming));
        self.world.send(other, TAG, self.outgoing.clone()).await?;
        self.incoming = receive.await?.into_payload();
        Ok(())
    }

    async fn checked_round(&mut self) -> Outcome<()> {
        let size = self.outgoing.len();
        self.outgoing = pattern([self.world.rank(), 0, size], size);
        self.incoming.fill(!FILLER);
        self.round(0).await?;
        Ok(self.other.map_or(Ok(()), |other| expect_pattern(&self.incoming, [other, 0, size], size))?)
    }
}
