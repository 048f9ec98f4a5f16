//! Every way in which the ring writes to shared memory. The loom models build the ring with a module of their own in
//! this one's place, which reports data races.

pub use std::sync::atomic::{AtomicU64, fence};

pub(super) use crate::memory::{Copier, EARLY_LINES, LONG_RUN_BYTES, prefetch_for_writing};

/// # Safety
/// `to` is valid for writing `from.len()` bytes, apart from `from`.
#[inline]
pub unsafe fn copy(from: &[u8], to: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) }
}

/// For a length that is likely to be a few words.
///
/// # Safety
/// As for [`copy`].
// Inlined because a call would cost more than the copy.
#[inline(always)]
pub unsafe fn copy_short(from: &[u8], to: *mut u8) {
    // SAFETY: passed on from the caller.
    crate::memory::copy(unsafe { std::slice::from_raw_parts_mut(to.cast(), from.len()) }, from);
}

/// The same, to memory that is not shared.
pub use copy_short as gather;
