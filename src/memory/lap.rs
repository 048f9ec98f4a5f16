//! How much shared memory a writer goes through before it uses the same cache line again.
//!
//! A line that has left both cores' own caches is about three times as quick to pass on again. So a lap should be well
//! over such a cache, but it should also fit the one that the cores share.

/// The lengths that a lap may have. They are part of the wire protocol.
pub const LAPS_BYTES: [usize; 2] = [1 << 20, 2 << 20];

/// The one that suits this processor.
pub fn lap_bytes() -> usize {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only reads a number.
    let cache_bytes = unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) };
    #[cfg(not(target_env = "gnu"))]
    let cache_bytes = 0;
    LAPS_BYTES[usize::from(cache_bytes as isize >= LAPS_BYTES[0] as isize)]
}
