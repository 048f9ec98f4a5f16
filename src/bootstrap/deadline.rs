//! The join timeout. It counts only the time for which this process runs, so a job survives Ctrl-Z or
//! `scontrol suspend` while it is starting.

use std::time::Duration;

use tokio::time::{Instant, timeout};

/// How often the clock is read. A much longer gap between two readings means that the process was suspended.
const TICK: Duration = Duration::from_millis(100);
const LONGEST_COUNTED_GAP: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub(super) struct Deadline {
    pub total: Duration,
    left: Duration,
    last_reading: Instant,
}

impl Deadline {
    pub fn after(total: Duration) -> Deadline {
        Deadline { total, left: total, last_reading: Instant::now() }
    }

    /// The result of `work`, or `None` if the time runs out first.
    pub async fn limit<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::pin!(work);
        loop {
            if let Ok(result) = timeout(self.left.min(TICK), &mut work).await {
                return Some(result);
            }
            if self.has_passed() {
                return None;
            }
        }
    }

    pub fn has_passed(&mut self) -> bool {
        let gap = std::mem::replace(&mut self.last_reading, Instant::now()).elapsed();
        self.left = self.left.saturating_sub(gap.min(LONGEST_COUNTED_GAP));
        self.left.is_zero()
    }
}
