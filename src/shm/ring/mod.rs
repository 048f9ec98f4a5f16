//! A byte stream from one process to another, as records in a ring.
//!
//! A record starts on a cache line, with a word that holds its length. The reader polls that word, so a small message
//! costs one cache line's trip. The writer zeroes the next record's word before it publishes a record, so the reader
//! never mistakes old bytes for a new one. Positions only grow, and wrap with their type.

mod reader;
mod writer;

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::access::{self, AtomicU64, fence};
use super::sizes::{self, CONTROL_BYTES};
pub use reader::Reader;
pub use writer::Writer;

/// Both directions' controls, then both rings.
pub const fn segment_bytes(ring_bytes: usize) -> usize {
    CONTROL_BYTES + 2 * ring_bytes
}

const LINE: usize = 64;
const WORD: usize = 8;
/// Set in a record's word if the next record is at the start of the ring.
const WRAPS: u64 = 1 << 32;

/// On cache lines of its own, also where they are fetched in pairs.
#[repr(C, align(128))]
struct Padded(AtomicU64);

#[repr(C)]
struct Control {
    /// The reader is done with everything before this position.
    consumed: Padded,
    /// Not zero while that side wants the doorbell. Whoever rings it clears the flag.
    reader_asleep: Padded,
    writer_asleep: Padded,
}

/// One direction's memory.
#[derive(Debug)]
struct Ring {
    control: NonNull<Control>,
    bytes: NonNull<u8>,
    /// Their count, a power of two, less one.
    mask: usize,
}

// SAFETY: the pointers lead to shared memory that is not tied to a thread.
unsafe impl Send for Ring {}

impl Ring {
    #[inline]
    fn control(&self) -> &Control {
        // SAFETY: `halves` was promised that it is mapped, and it holds only atomics.
        unsafe { self.control.as_ref() }
    }

    /// The word of the record at `position`, a multiple of `LINE`.
    #[inline]
    fn word(&self, position: u64) -> &AtomicU64 {
        // SAFETY: it is within the ring and aligned.
        unsafe { self.bytes.add(self.offset(position)).cast().as_ref() }
    }

    #[inline]
    fn len(&self) -> usize {
        self.mask + 1
    }

    #[inline]
    fn offset(&self, position: u64) -> usize {
        position as usize & self.mask
    }

    /// Where the record after the one at `position` starts.
    #[inline]
    fn after(&self, position: u64, len: usize, wraps: bool) -> u64 {
        let step = if wraps { self.len() - self.offset(position) } else { (WORD + len + LINE - 1) & !(LINE - 1) };
        position.wrapping_add(step as u64)
    }
}

/// After a change that the other side may be waiting for: whether to ring its doorbell.
#[inline]
fn must_ring(asleep: &Padded) -> bool {
    // Pairs with the fence in `fall_asleep`: either the sleeper sees the change, or this sees the sleeper.
    fence(SeqCst);
    asleep.0.load(Relaxed) != 0 && asleep.0.swap(0, Relaxed) != 0
}

/// The caller must then look once more for what it waits for.
fn fall_asleep(asleep: &Padded) {
    asleep.0.store(1, Relaxed);
    fence(SeqCst);
}

fn wake_up(asleep: &Padded) {
    if asleep.0.load(Relaxed) != 0 {
        asleep.0.store(0, Relaxed);
    }
}

/// The writer and the reader of `side`, 0 or 1.
///
/// # Safety
/// `segment` is page-aligned, and its [`segment_bytes`] stay mapped for as long as either half lives.
pub unsafe fn halves(segment: NonNull<u8>, ring_bytes: usize, side: usize) -> (Writer, Reader) {
    assert!(ring_bytes.is_power_of_two());
    // SAFETY: both offsets are within the segment.
    let ring = |direction: usize| unsafe {
        let bytes = segment.add(CONTROL_BYTES + direction * ring_bytes);
        Ring { control: segment.cast().add(direction), bytes, mask: ring_bytes - 1 }
    };
    (Writer::new(ring(side), side), Reader::new(ring(1 - side)))
}

#[cfg(all(test, not(loom)))]
mod tests;
