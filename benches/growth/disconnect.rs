//! What it costs a server when all its peers go at once, each in the middle of something.

use std::time::Duration;

use futures::future::join_all;
use rustix::process::{Resource, getrlimit};
use tagwire::{Bytes, Result, Worker};

use crate::process::{accept_clients, measure, processor_time};
use crate::{DISCONNECT, Figures};

const PEERS: usize = 10_000;
/// How many unread messages, posted receives and queued sends each peer has.
const PENDING: usize = 10;
const GOAL_SECONDS: f64 = 1.0;

pub fn figures() -> Figures {
    if getrlimit(Resource::Nofile).current.is_some_and(|limit| limit < PEERS as u64 + 100) {
        return Err(format!("{PEERS} peers need a higher limit on open files (ulimit -Hn)"));
    }
    let seconds = measure(DISCONNECT, PEERS, &[])?[0];
    Ok((
        format!("{PEERS} peers with pending work: {seconds:.3} s   goal: under {GOAL_SECONDS} s"),
        seconds < GOAL_SECONDS,
    ))
}

pub async fn serve(count: usize) -> Result<Vec<f64>> {
    Ok(vec![lose_peers(count).await?.as_secs_f64()])
}

/// The time from the clients' death until every operation has failed and all that the peers held is freed.
pub async fn lose_peers(count: usize) -> Result<Duration> {
    let worker = Worker::new()?;
    let (mut clients, peers) = accept_clients(&worker, count, PENDING).await?;
    let body = Bytes::from(vec![0; 1 << 20]);
    let serve = |peer: tagwire::Peer| {
        let receives = join_all((0..PENDING).map(|_| peer.recv(0)));
        let sends = join_all((0..PENDING).map(|_| peer.send(0, body.clone())));
        tokio::spawn(async move {
            assert!(receives.await.iter().all(Result::is_err));
            assert!(sends.await.iter().all(Result::is_err));
            drop(peer);
        })
    };
    let tasks: Vec<_> = peers.into_iter().map(serve).collect();
    tokio::time::sleep(Duration::from_millis(500)).await;
    processor_time(async {
        clients.kill();
        for task in tasks {
            task.await.unwrap();
        }
        while Some(worker.stats()).is_some_and(|stats| stats.connections + stats.total.budget_bytes > 0) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    })
    .await
}
