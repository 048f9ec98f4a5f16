//! What is counted for each RDMA port.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A worker's figures for one RDMA port. A read or write of another process's memory counts only at the end that starts it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortStats {
    /// As `TAGWIRE_DEVICES` names it, such as `mlx5_0:1`.
    pub name: String,
    /// How often memory was registered with the adapter. Each time costs as much as sending hundreds of kilobytes.
    pub registrations: u64,
    /// Reads and writes, and long messages whose receiver first had to ask where they are.
    pub round_trips: u64,
    /// By sends and by writes, with the frames' headers.
    pub sent_bytes: u64,
    /// By the other ends' sends, and by reads.
    pub received_bytes: u64,
}

/// The same figures, as the threads that use a port keep them.
#[derive(Debug, Default)]
pub struct Counts {
    pub registrations: AtomicU64,
    pub round_trips: AtomicU64,
    pub sent_bytes: AtomicU64,
    pub received_bytes: AtomicU64,
}

#[cfg_attr(not(any(feature = "verbs", feature = "verbs-bundled")), expect(dead_code, reason = "there is no port"))]
impl Counts {
    pub fn add(counter: &AtomicU64, amount: usize) {
        counter.fetch_add(amount as u64, Relaxed);
    }

    pub fn read(&self, name: String) -> PortStats {
        let [registrations, round_trips, sent_bytes, received_bytes] =
            [&self.registrations, &self.round_trips, &self.sent_bytes, &self.received_bytes].map(|it| it.load(Relaxed));
        PortStats { name, registrations, round_trips, sent_bytes, received_bytes }
    }
}
