//! What services use beyond plain messages: streams, calls, byte streams, pool buffers and the view inside.

mod byte_streams;
mod calls;
mod inspection;
mod pool;
mod streams;

use tagwire::Worker;

use crate::harness::until;

/// Waits until the worker holds no operation and no unread message.
async fn until_nothing_is_left(worker: &Worker) {
    until(|| worker.snapshot().waiting.is_empty() && worker.stats().total.budget_bytes == 0).await;
}
