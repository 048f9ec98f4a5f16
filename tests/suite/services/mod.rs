//! What services use beyond plain messages: streams, calls, serving, encryption, fan-out and the view inside.

mod busy_peers;
mod byte_streams;
mod calls;
mod encryption;
mod fan_out;
mod inspection;
mod operation;
mod pairs;
mod pool;
mod relay;
mod restarts;
mod serving;
mod streams;

use tagwire::{Error, Request, Worker};

use crate::harness::until;

/// Waits until the worker holds no operation and no unread message.
async fn until_nothing_is_left(worker: &Worker) {
    until(|| worker.snapshot().waiting.is_empty() && worker.stats().total.budget_bytes == 0).await;
}

async fn echo(request: Request) -> Result<(), Error> {
    let payload = request.payload().clone();
    request.reply(payload).await
}
