//! The ring's dimensions. The loom models build the ring with far smaller ones.

/// A whole number of pages, whatever their size; only the first is touched.
pub const CONTROL_BYTES: usize = 64 << 10;
/// Long writes go in pieces, so that the reader's copy overlaps the writer's.
pub const PIECE_BYTES: usize = 16 << 10;
/// In a burst, small writes share a record of up to this size, which the reader then does not fight over.
pub const GATHER_BYTES: usize = 512;
/// The reader hands space back in steps of at least this size.
pub const HAND_BACK_BYTES: u64 = 2 << 10;
/// While the reader keeps up, small records stay within this much of the ring: fewer pages, and a warmer cache.
pub const SHORT_LAP_BYTES: usize = 8 << 10;
/// Where many rings compete for the cache, large records start over once this much of the front is free.
pub const SHARED_LAP_BYTES: usize = 60 << 10;
