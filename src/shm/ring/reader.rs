//! The end of a ring that reads. It trusts nothing that it finds there.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sizes::HAND_BACK_BYTES;
use super::{Ring, WORD, WRAPS, fall_asleep, must_ring, wake_up};

#[derive(Debug)]
pub struct Reader {
    ring: Ring,
    /// The position of the next record.
    pub(super) position: u64,
    /// What the writer was last told of it.
    pub(super) handed_back: u64,
}

impl Reader {
    pub(super) fn new(ring: Ring) -> Reader {
        Reader { ring, position: 0, handed_back: 0 }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ring.word(self.position).load(Relaxed) == 0
    }

    /// Shows the next record to `take`, and returns its length: 0 if there is none, `None` if it cannot be one.
    #[inline]
    pub fn read(&mut self, take: impl FnOnce(&[u8])) -> Option<usize> {
        // Pairs with the release in `Writer::seal_inline`.
        let word = self.ring.word(self.position).load(Acquire);
        if word == 0 {
            return Some(0);
        }
        let (at, len) = (self.ring.offset(self.position) + WORD, word & !WRAPS);
        if len == 0 || len > (self.ring.len() - at) as u64 {
            return None;
        }
        // SAFETY: the bytes are within the ring, and the writer leaves them alone until they are handed back. One that
        // does not, a process of the same user, changes only what is copied: headers are copied before they are parsed.
        take(unsafe { std::slice::from_raw_parts(self.ring.bytes.add(at).as_ptr(), len as usize) });
        self.position = self.ring.after(self.position, len as usize, word & WRAPS != 0);
        Some(len as usize)
    }

    /// Hands space back if enough has come together, and says whether to ring the doorbell.
    #[inline]
    pub fn hand_back(&mut self) -> bool {
        self.position.wrapping_sub(self.handed_back) >= HAND_BACK_BYTES && self.publish_position()
    }

    pub(super) fn publish_position(&mut self) -> bool {
        self.handed_back = self.position;
        // Pairs with the acquire in `Writer::look_at_reader`.
        self.ring.control().consumed.0.store(self.position, Release);
        must_ring(&self.ring.control().writer_asleep)
    }

    /// Asks for the doorbell on the next record. Says whether there is none yet, and whether to ring the writer's.
    pub fn arm(&mut self) -> (bool, bool) {
        let ring_writer = self.position != self.handed_back && self.publish_position();
        fall_asleep(&self.ring.control().reader_asleep);
        (self.is_empty(), ring_writer)
    }

    pub fn disarm(&mut self) {
        wake_up(&self.ring.control().reader_asleep);
    }
}
