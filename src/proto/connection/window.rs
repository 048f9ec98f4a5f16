//! The receiver's account of one lane's eager credit.
//!
//! The window is the sum of the sender's credit, what is on the way, what is held, and what is owed.

use crate::proto::wire::{Frame, Lane, MAX_EAGER_BYTES, OVERHEAD_BYTES, WINDOW_BYTES};

/// Owed credit goes back beside an outgoing message from here on,
const RIDING_BYTES: usize = 96 << 10;
/// and by itself from here on.
const URGENT_BYTES: usize = 190 << 10;
/// The sender is told to offer its messages once this much of the window is held.
const FULL_BYTES: usize = 64 << 10;

// A sender that was not told to offer gets, in the end, the credit for any eager message.
const _: () = assert!(WINDOW_BYTES - URGENT_BYTES - FULL_BYTES >= MAX_EAGER_BYTES + OVERHEAD_BYTES);

#[derive(Debug, Default)]
pub struct Window {
    /// Taken by unexpected messages for which the budget has no room.
    held_bytes: usize,
    /// Free again, but the sender has not been told.
    owed_bytes: usize,
    said_full: bool,
}

impl Window {
    /// Whether the sender had the credit for an eager message of `len` bytes.
    #[inline]
    pub fn covers(&self, len: usize) -> bool {
        len <= MAX_EAGER_BYTES && self.used_bytes() + len + OVERHEAD_BYTES <= WINDOW_BYTES
    }

    #[inline]
    pub fn used_bytes(&self) -> usize {
        self.held_bytes + self.owed_bytes
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// An eager message that took `bytes` needs them no more. Says whether credit must go back now.
    #[inline]
    pub fn free(&mut self, bytes: usize) -> bool {
        self.owed_bytes += bytes;
        self.owed_bytes >= URGENT_BYTES
    }

    /// An eager message goes on taking `bytes`.
    pub fn hold(&mut self, bytes: usize) {
        self.held_bytes += bytes;
    }

    /// Frees up to `most` held bytes, and returns how many.
    pub fn release(&mut self, most: usize) -> usize {
        let bytes = most.min(self.held_bytes);
        self.held_bytes -= bytes;
        self.owed_bytes += bytes;
        bytes
    }

    fn is_full(&self) -> bool {
        self.held_bytes >= if self.said_full { FULL_BYTES / 2 } else { FULL_BYTES }
    }

    /// Whether the sender may be waiting for a credit frame.
    pub fn must_report(&self) -> bool {
        self.owed_bytes >= URGENT_BYTES || self.is_full() != self.said_full
    }

    /// Whether a credit frame is worth sending along with a message.
    #[inline]
    pub fn may_report(&self) -> bool {
        self.owed_bytes >= RIDING_BYTES
    }

    pub fn report(&mut self, lane: Lane) -> Frame {
        self.said_full = self.is_full();
        Frame::Credit { lane, bytes: std::mem::take(&mut self.owed_bytes) as u64, full: self.said_full }
    }
}
