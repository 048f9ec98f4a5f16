//! The worker's registered buffers, which all its connections share.

use std::io;

use super::credit::{Credits, LARGEST_WINDOW, LEAST_WINDOW, RESERVE};
use crate::verbs::adapter::{Device, Queues, SEND_DEPTH, SLOT_BYTES, Slot, lockable_bytes};

/// The deepest shared receive queue of ConnectX-3, and enough for some two thousand peers.
const MOST_RECEIVES: usize = 16_383;
const MOST_LENT: usize = 2048;
const MOST_SEND_SLOTS: usize = 256;
/// What every connection holds of the receive queue.
const BASE: usize = (LEAST_WINDOW + RESERVE) as usize;

/// Send buffers that are not in use.
pub struct SendSlots {
    pub free: Vec<Slot>,
    total: usize,
}

impl SendSlots {
    /// Whether a send must ask for its completion. One that does not keeps its slot until its connection sends more,
    /// which may be never, so such sends get half the slots at most.
    pub fn are_scarce(&self) -> bool {
        self.free.len() <= self.total / 2
    }
}

/// The queues, and who has how much of them. Receive buffers are added as needed and stay posted from then on.
pub struct Buffers {
    pub queues: Queues,
    pub send: SendSlots,
    receives: usize,
    /// Receive buffers that are promised to no peer.
    spare: usize,
    /// Those in busy connections' windows beyond the least, and how many may be.
    lent: usize,
    lendable: usize,
    pairs: usize,
}

impl Buffers {
    /// Most of the lockable memory is left to connections' own buffers and to rendezvous.
    pub fn new(device: Device) -> io::Result<Buffers> {
        let affordable = lockable_bytes() / SLOT_BYTES;
        let depth = affordable.clamp(BASE, MOST_RECEIVES);
        let queues = Queues::new(device, depth, (depth + SEND_DEPTH).min(4095))?;
        let free = Slot::allocate(queues.domain(), (affordable / 8).clamp(2, MOST_SEND_SLOTS))?;
        let lendable = (queues.receive_depth() / 4).min(MOST_LENT);
        let send = SendSlots { total: free.len(), free };
        Ok(Buffers { queues, send, receives: 0, spare: 0, lent: 0, lendable, pairs: 0 })
    }

    /// The most completions that can be queued. When a pair fails, each of its requests has one, asked for or not.
    pub fn most_completions(&self) -> usize {
        self.receives + self.pairs * SEND_DEPTH
    }

    /// Sets aside what one more queue pair needs.
    pub fn admit(&mut self) -> io::Result<()> {
        self.promise(BASE, self.pairs + 1)?;
        self.pairs += 1;
        Ok(())
    }

    /// Takes back what a destroyed queue pair had.
    pub fn dismiss(&mut self, window: u32) {
        let borrowed = window.saturating_sub(LEAST_WINDOW) as usize;
        self.spare += BASE + borrowed;
        self.lent -= borrowed;
        self.pairs -= 1;
    }

    /// After a message: doubles the window of a peer that ran out of credit, or narrows one that is over its share.
    pub fn adapt(&mut self, credits: &mut Credits, starved: bool) {
        let window = credits.window();
        let share = (LEAST_WINDOW + (self.lendable / self.pairs) as u32).min(LARGEST_WINDOW);
        if window > share {
            credits.narrow();
            self.lent -= 1;
            self.spare += 1;
        } else if starved {
            let more = (window.min(share - window) as usize).min(self.lendable - self.lent);
            match self.promise(more, self.pairs) {
                Ok(()) => {
                    credits.widen(more as u32);
                    self.lent += more;
                }
                // A narrow window is only slower, and a registration that fails with each message far more so.
                Err(_) => self.lendable = self.lent,
            }
        }
    }

    fn promise(&mut self, count: usize, pairs: usize) -> io::Result<()> {
        let missing = count.saturating_sub(self.spare);
        if self.receives + missing > self.queues.receive_depth() {
            return Err(io::Error::other("the shared receive queue is full, or as deep as ulimit -l allows"));
        }
        self.queues.make_room(self.receives + missing + pairs * SEND_DEPTH)?;
        if missing > 0 {
            for slot in Slot::allocate(self.queues.domain(), missing)? {
                self.queues.post_receive(slot)?;
                self.receives += 1;
                self.spare += 1;
            }
        }
        self.spare -= count;
        Ok(())
    }
}
