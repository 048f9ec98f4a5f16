//! A ring of four lines, so that a few records fill it and wrap. It has no short laps.

#[path = "../../../src/shm/ring/mod.rs"]
#[expect(dead_code, reason = "no model shrinks the ring")]
mod real;
#[path = "transfer.rs"]
mod transfer;

pub use transfer::transfer;

use crate::memory as access;

mod sizes {
    pub const RING_BYTES: usize = 256;
    pub const CONTROL_BYTES: usize = 1024;
    pub const PIECE_BYTES: usize = 100;
    pub const GATHER_BYTES: usize = 100;
    pub const HAND_BACK_BYTES: u64 = 128;
    pub const SHORT_LAP_BYTES: usize = 1 << 20;
    pub const SHARED_LAP_BYTES: usize = 1 << 20;
}
