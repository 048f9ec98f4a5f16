//! What services use beyond plain messages: streams, calls, byte streams, pool buffers and the view inside.

mod byte_streams;
mod calls;
mod inspection;
mod pool;
mod streams;

use std::time::Duration;

use tagwire::{Peer, Worker};

use crate::harness::{Job, Rank};

impl Job {
    /// Runs `body` at both ends of a connection between two ranks.
    fn run_peers(self, body: impl AsyncFnOnce(&Rank, &Peer)) {
        self.run(async |me| {
            let peer = me.connect_pair(&Worker::new().unwrap()).await;
            body(&me, &peer).await;
        });
    }
}

/// Waits for something that no future announces. The job's guard against hangs bounds it.
async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Waits until the worker holds no operation and no unread message.
async fn until_nothing_is_left(worker: &Worker) {
    until(|| worker.snapshot().waiting.is_empty() && worker.stats().total.budget_bytes == 0).await;
}
