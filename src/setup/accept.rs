//! The accept loop: lets a bounded number of pending connections authenticate, each for a bounded time.

use std::{collections::VecDeque, future::poll_fn, io, task::Poll, time::Duration};

use rustix::{
    event::{EventfdFlags, eventfd},
    process::Resource,
};
use tokio::{
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{Fault, socket::Socket};
use crate::Error;

const MOST_PENDING: usize = 256;
const LONGEST_SETUP: Duration = Duration::from_secs(10);
/// When the accept loop is full, a pending connection that has had this long makes way for the next.
const SHORTEST_SETUP: Duration = Duration::from_millis(250);
/// The pause after `accept` fails, which would fail again at once.
const PAUSE: Duration = Duration::from_millis(50);
/// How long descriptors must stay short before pending connections are told so, rather than left waiting.
pub(super) const SHORTAGE_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct PendingConnection {
    pub socket: Socket,
    /// Set if this process is out of descriptors. The connection then uses the one spare descriptor: send it this
    /// error, and close it.
    pub shortage: Option<Error>,
}

/// This process's limit on open files.
pub(crate) fn descriptor_limit() -> usize {
    rustix::process::getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Accepts on `listeners` for ever, and runs `admit` on each pending connection.
///
/// `admit`'s future is dropped if it takes too long, so it must spawn or hand on whatever is to live longer.
pub(crate) async fn serve<F>(listeners: &[Socket], admit: impl Fn(PendingConnection) -> F)
where
    F: Future<Output = Result<(), Fault>> + Send + 'static,
{
    let capacity = (descriptor_limit() / 8).clamp(2, MOST_PENDING);
    let mut pending = PendingTasks::default();
    let new_spare = || eventfd(0, EventfdFlags::CLOEXEC).ok();
    let mut spare = new_spare();
    let mut short_since = None;
    loop {
        if pending.count() >= capacity {
            pending.make_room().await;
            continue;
        }
        match poll_fn(|context| poll_accept(listeners, context)).await {
            Ok(socket) => {
                short_since = None;
                pending.start(socket.peer_name(), admit(PendingConnection { socket, shortage: None }));
            }
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                tracing::debug!(%error, "cannot accept a connection");
                sleep(PAUSE).await;
            }
            Err(_) if pending.count() > 0 => pending.make_room().await,
            Err(_) if short_since.get_or_insert_with(Instant::now).elapsed() < SHORTAGE_PATIENCE => sleep(PAUSE).await,
            Err(error) => {
                drop(spare);
                if let Poll::Ready(Ok(socket)) = poll_fn(|context| Poll::Ready(poll_accept(listeners, context))).await {
                    let shortage = Some(Error::io("the listening end cannot accept a connection", error));
                    pending.start(socket.peer_name(), admit(PendingConnection { socket, shortage }));
                    pending.make_room().await;
                }
                spare = new_spare();
                sleep(PAUSE).await;
            }
        }
    }
}

fn poll_accept(listeners: &[Socket], context: &mut std::task::Context<'_>) -> Poll<io::Result<Socket>> {
    listeners.iter().map(|listener| listener.poll_accept(context)).find(Poll::is_ready).unwrap_or(Poll::Pending)
}

#[derive(Default)]
struct PendingTasks {
    tasks: JoinSet<()>,
    /// The oldest first.
    arrivals: VecDeque<(Instant, AbortHandle)>,
}

impl PendingTasks {
    fn start(&mut self, peer: String, setup: impl Future<Output = Result<(), Fault>> + Send + 'static) {
        let task = self.tasks.spawn(async move {
            match timeout(LONGEST_SETUP, setup).await {
                Ok(Ok(())) => {}
                Ok(Err(fault)) => tracing::info!(peer, %fault, "turned a connection away"),
                Err(_) => tracing::info!(peer, "dropped a connection that did not finish its set-up"),
            }
        });
        self.arrivals.push_back((Instant::now(), task));
    }

    fn count(&mut self) -> usize {
        while self.tasks.try_join_next().is_some() {}
        self.arrivals.retain(|(_, task)| !task.is_finished());
        self.arrivals.len()
    }

    /// Waits until one task ends. The oldest is aborted once it has run for `SHORTEST_SETUP`.
    async fn make_room(&mut self) {
        let Some((arrival, oldest)) = self.arrivals.front() else { return };
        tokio::select! {
            _ = self.tasks.join_next() => {}
            () = sleep_until(*arrival + SHORTEST_SETUP) => {
                oldest.abort();
                self.tasks.join_next().await;
            }
        }
    }
}
