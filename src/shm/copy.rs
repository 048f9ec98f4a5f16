//! Copies long runs into a ring, through the cache or past it, whichever is faster just now.
//!
//! Between cores that share a cache, ordinary stores are about twice as fast as streaming ones. Between cores that do
//! not (two dies, two sockets), each line has to be taken from the reader first, and streaming stores are the faster by
//! as much. Threads move, and a virtual machine does not know its cores, so the choice is made by timing both.

use std::time::Instant;

use crate::memory::stream;

/// Shorter runs are not worth the fence that streaming needs.
pub const LONG_RUN_BYTES: usize = 8 << 10;
/// Runs that are timed in each way; the fastest counts, since any one may be interrupted.
const TRIALS: u32 = 3;
/// Runs from one comparison to the next, while streaming.
const STREAMING_PERIOD: u32 = 4096;
/// The same otherwise. Where streaming loses, it can take five times as long, and a comparison costs as much more.
const ORDINARY_PERIOD: u32 = 8 * STREAMING_PERIOD;
/// Untimed runs before the other way's trials: a lap of the ring, so that they meet the cache as that way leaves it.
const LAP: u32 = 65;

#[derive(Debug, Default)]
pub struct Copier {
    streaming: bool,
    /// Counts runs within the period.
    run: u32,
    /// The best bytes per microsecond of this comparison: ordinary, and streaming.
    rates: [u64; 2],
}

impl Copier {
    /// # Safety
    /// `to` is valid for writing `from.len()` bytes, apart from `from`.
    #[inline(never)]
    pub unsafe fn copy(&mut self, from: &[u8], to: *mut u8) {
        self.run = (self.run + 1) % if self.streaming { STREAMING_PERIOD } else { ORDINARY_PERIOD };
        // The comparison comes a lap in, so that the first one meets no page faults.
        let trial = self.run.wrapping_sub(LAP + 8);
        let streaming = self.streaming ^ (TRIALS..2 * TRIALS + LAP).contains(&trial);
        let start = (trial < TRIALS || (TRIALS + LAP..2 * TRIALS + LAP).contains(&trial)).then(Instant::now);
        // SAFETY: passed on from the caller.
        unsafe { if streaming { stream(from, to) } else { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) } }
        let Some(start) = start else { return };
        let rate = &mut self.rates[usize::from(streaming)];
        *rate = (from.len() as u64 * 1000 / (start.elapsed().as_nanos() as u64).max(1)).max(*rate);
        if trial == 2 * TRIALS + LAP - 1 {
            // Streaming also makes the reader go to memory, so it has to win clearly.
            let [ordinary, streamed] = std::mem::take(&mut self.rates);
            self.streaming = streamed > ordinary + ordinary / 2;
        }
    }
}
