//! The measures and limits of one pass over the links, which the links and their drivers share.

/// A pass stops after waking this many tasks. What does not fit the 256 places of a tokio thread's own queue goes to a
/// shared one, where it waits a hundred times as long.
pub const WAKE_BATCH: usize = 128;
/// A hot link cools after this many ticks without traffic.
pub const COOLING_TICKS: u8 = 40;

/// How much to read from a link before going on to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// One record, so that a waiting future sees its message as early as possible.
    Short,
    /// All that is there, up to a limit that keeps a flood from starving other links.
    Full,
}

/// Running totals of the links' work. They wrap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    bytes: u64,
    /// Roughly: only for the calls that polling and flushing make.
    call_work: u64,
}

impl Meter {
    /// Bytes read and written.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// In empty passes. A system call counts as 16, and a KiB as one.
    #[inline]
    pub fn work(&self) -> u64 {
        self.call_work.wrapping_add(self.bytes >> 10)
    }

    #[inline]
    pub fn count_bytes(&mut self, bytes: usize) {
        self.bytes = self.bytes.wrapping_add(bytes as u64);
    }

    #[inline]
    pub fn count_system_calls(&mut self, calls: usize) {
        self.call_work = self.call_work.wrapping_add(16 * calls as u64);
    }
}
