//! A port's registered buffers, which all its connections share.

use std::{io, sync::Arc};

use super::credit::{Credits, LARGEST_WINDOW, LEAST_WINDOW, RESERVE};
use crate::verbs::adapter::{Domain, QueuePair, Queues, SEND_DEPTH, SLOT_BYTES, Slot, lockable_bytes};

/// The deepest shared receive queue of ConnectX-3, and enough for some two thousand peers.
const MOST_RECEIVES: usize = 16_383;
const MOST_LENT: usize = 2048;
const MOST_SEND_SLOTS: usize = 256;
/// What every connection holds of the receive buffers.
const BASE: usize = (LEAST_WINDOW + RESERVE) as usize;

/// Send buffers that are not in use.
pub struct SendSlots {
    pub free: Vec<Slot>,
    /// Zeros, which all probes send while there are any. Many may go unanswered, and must not take every slot.
    pub probe: Option<Slot>,
    total: usize,
}

impl SendSlots {
    /// Whether a send must ask for its completion. One that does not keeps its slot until its connection sends more,
    /// which may be never, so such sends get half the slots at most.
    pub fn are_scarce(&self) -> bool {
        self.free.len() <= self.total / 2
    }

    /// The slot for probes, if there is one to be had.
    pub fn zeros(&mut self) -> Option<&Slot> {
        if self.probe.is_none() {
            // Its old bytes were another peer's.
            self.probe.insert(self.free.pop()?).fill(0);
        }
        self.probe.as_ref()
    }

    /// One for another use than the stream, unless they are scarce.
    pub fn spare(&mut self) -> Option<Slot> {
        if self.are_scarce() { None } else { self.free.pop() }
    }
}

/// The queues, and who has how much of them. Receive buffers are added as needed. In a shared receive queue they stay
/// posted from then on; without one, each is posted to the queue pair that it is promised to.
pub struct Buffers {
    pub queues: Queues,
    pub send: SendSlots,
    receives: usize,
    /// Receive buffers that are promised to no peer: those in the shared queue, and those that are in no queue.
    spare: usize,
    unposted: Vec<Slot>,
    /// Those in busy connections' windows beyond the least, and how many may be.
    lent: usize,
    lendable: usize,
    pairs: usize,
}

impl Buffers {
    /// Most of the lockable memory is left to connections' own buffers and to rendezvous.
    pub fn new(domain: Arc<Domain>, may_share: bool, spread: usize) -> io::Result<Buffers> {
        let affordable = lockable_bytes() / SLOT_BYTES;
        let queues = Queues::new(domain, affordable.clamp(BASE, MOST_RECEIVES), may_share, spread)?;
        let free = Slot::allocate(queues.domain(), (affordable / 8).clamp(2, MOST_SEND_SLOTS))?;
        let lendable = (queues.receive_depth() / 4).min(MOST_LENT);
        let send = SendSlots { total: free.len(), free, probe: None };
        Ok(Buffers { queues, send, receives: 0, spare: 0, unposted: Vec::new(), lent: 0, lendable, pairs: 0 })
    }

    /// The most completions that can be queued. When a pair fails, each of its requests has one, asked for or not.
    pub fn most_completions(&self) -> usize {
        self.receives + self.pairs * SEND_DEPTH
    }

    /// Makes one more queue pair, and sets aside what it needs.
    pub fn admit(&mut self, port: u8, pkey_index: u16) -> io::Result<QueuePair> {
        let pair = QueuePair::new(&mut self.queues, port, pkey_index, LARGEST_WINDOW + RESERVE)?;
        self.promise(BASE, &pair)?;
        self.pairs += 1;
        Ok(pair)
    }

    /// Takes back what a destroyed queue pair had. The buffers of its own queue have come back as it stopped.
    pub fn dismiss(&mut self, window: u32) {
        let borrowed = window.saturating_sub(LEAST_WINDOW) as usize;
        self.spare += if self.queues.shares_receives() { BASE + borrowed } else { 0 };
        self.lent -= borrowed;
        self.pairs -= 1;
    }

    /// After a message: doubles the window of a peer that ran out of credit, or narrows one that is over its share. Says
    /// whether the peer keeps the message's buffer.
    pub fn adapt(&mut self, credits: &mut Credits, starved: bool, pair: &QueuePair) -> bool {
        let window = credits.window();
        let share = (LEAST_WINDOW + (self.lendable / self.pairs) as u32).min(LARGEST_WINDOW);
        if window > share {
            credits.narrow();
            self.lent -= 1;
            self.spare += usize::from(self.queues.shares_receives());
        } else if starved {
            let more = (window.min(share - window) as usize).min(self.lendable - self.lent);
            match self.promise(more, pair) {
                Ok(()) => {
                    credits.widen(more as u32);
                    self.lent += more;
                }
                // A narrow window is only slower, and a registration that fails with each message far more so.
                Err(_) => self.lendable = self.lent,
            }
        }
        window <= share
    }

    /// Takes back a receive buffer that has had its completion. `keeper` is the pair that it stays promised to.
    pub fn recycle(&mut self, slot: Slot, keeper: Option<&QueuePair>) -> io::Result<()> {
        let keeper = keeper.filter(|_| !self.queues.shares_receives());
        if keeper.is_none() && !self.queues.shares_receives() {
            self.unposted.push(slot);
            return Ok(());
        }
        self.queues.post_receive(slot, keeper).map_err(|(slot, error)| {
            self.unposted.push(slot);
            error
        })
    }

    fn promise(&mut self, count: usize, pair: &QueuePair) -> io::Result<()> {
        let (posted, unposted) = (count.min(self.spare), count.saturating_sub(self.spare));
        let missing = unposted.saturating_sub(self.unposted.len());
        if self.receives + missing > self.queues.receive_depth() {
            return Err(io::Error::other("the port has as many receive buffers as the device or ulimit -l allows"));
        }
        if missing > 0 {
            self.unposted.extend(Slot::allocate(self.queues.domain(), missing)?);
            self.receives += missing;
        }
        self.spare -= posted;
        (0..unposted).try_for_each(|_| self.unposted.pop().map_or(Ok(()), |slot| self.recycle(slot, Some(pair))))
    }
}
