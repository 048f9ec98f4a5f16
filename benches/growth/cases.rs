//! Work of which a program may have any amount. Each case gives the processor time that `count` of it take.

use std::time::Duration;

use futures::future::{LocalBoxFuture, try_join_all};
use futures::{FutureExt, TryStreamExt};
use tagwire::{Bytes, Peer, Result, TagFilter, Worker};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::disconnect::lose_peers;
use crate::process::{accept_clients, processor_time};

pub struct Case {
    pub name: &'static str,
    /// The smaller of the two amounts.
    pub count: usize,
    pub run: fn(usize) -> LocalBoxFuture<'static, Result<Duration>>,
}

macro_rules! cases {
    ($($name:ident: $count:expr),+ $(,)?) => {
        &[$(Case { name: stringify!($name), count: $count, run: |count| $name(count).boxed_local() }),+]
    };
}

pub static CASES: &[Case] = cases![
    short_streams: 2000,
    leaving_peers: 300,
    pending_closes: 200,
    masked_receives: 4000,
    waiting_probes: 4000,
    dropped_calls: 20_000,
    dropped_receives: 5000,
    randomly_dropped_receives: 5000,
    joined_receives: 30_000,
    retried_recv_into: 25,
    death_with_queued_sends: 30_000,
];

pub fn find(name: &str) -> &'static Case {
    CASES.iter().find(|case| case.name == name).unwrap()
}

const MARK: u64 = u64::MAX;

/// A client and a server, on two workers of this process.
async fn pair() -> Result<(Peer, Peer)> {
    let listener = Worker::new()?.listen("127.0.0.1:0").await?;
    tokio::try_join!(Worker::new()?.connect(listener.local_addr()), listener.accept())
}

/// Sends a message with each of `tags`, and returns when all have arrived.
async fn deliver(client: &Peer, server: &Peer, tags: impl Iterator<Item = u64>) -> Result<()> {
    for tag in tags {
        client.send(tag, "message").await?;
    }
    tokio::try_join!(client.send(MARK, ""), server.recv(MARK)).map(drop)
}

/// Streams that are all opened and written before the first is accepted.
async fn short_streams(count: usize) -> Result<Duration> {
    let (client, server) = pair().await?;
    processor_time(async {
        for _ in 0..count {
            client.open_stream()?.write_all(b"request").await?;
        }
        for _ in 0..count {
            assert_eq!(server.accept_stream().await?.read_to_end(&mut Vec::new()).await?, "request".len());
        }
        Ok(())
    })
    .await
}

async fn leaving_peers(count: usize) -> Result<Duration> {
    lose_peers(count).await
}

/// Peers that are dropped while their sends wait, and as many round trips of a healthy peer beside those closes.
async fn pending_closes(count: usize) -> Result<Duration> {
    let (client, server) = pair().await?;
    let (_clients, peers) = accept_clients(server.worker(), count, 0).await?;
    let body = Bytes::from(vec![0; 1 << 20]);
    peers.iter().for_each(|peer| (0..50).for_each(|_| drop(peer.send(0, body.clone()))));
    tokio::time::sleep(Duration::from_millis(200)).await;
    processor_time(async {
        for peer in peers {
            drop(peer);
            deliver(&client, &server, [].into_iter()).await?;
            deliver(&server, &client, [].into_iter()).await?;
        }
        Ok(())
    })
    .await
}

/// Receives for one channel, which is named by the low byte of the tag, while another channel has a backlog.
async fn masked_receives(count: usize) -> Result<Duration> {
    let (client, server) = pair().await?;
    let tags = |channel: u64| (0..count as u64).map(move |serial| serial << 8 | channel);
    deliver(&client, &server, tags(1).chain(tags(2))).await?;
    processor_time(async {
        for tag in tags(2) {
            assert_eq!(server.recv(TagFilter::masked(2, 0xff)).await?.tag(), tag);
        }
        Ok(())
    })
    .await
}

async fn waiting_probes(count: usize) -> Result<Duration> {
    let (client, server) = pair().await?;
    processor_time(async {
        let probes: Vec<_> = (0..count as u64).map(|tag| server.probe(tag)).collect();
        deliver(&client, &server, (0..count as u64).rev()).await?;
        for probe in probes {
            probe.await?;
        }
        Ok(())
    })
    .await
}

/// Calls that are dropped newest first, most of them before they have left; and the next call's answer.
async fn dropped_calls(count: usize) -> Result<Duration> {
    let (client, server) = pair().await?;
    let body = Bytes::from(vec![0; 1000]);
    let calls: Vec<_> = (0..count).map(|_| client.call(1, body.clone())).collect();
    processor_time(async {
        calls.into_iter().rev().for_each(drop);
        tokio::spawn(server.requests(TagFilter::ANY).try_for_each(|request| request.reply("")));
        client.call(2, "").await.map(drop)
    })
    .await
}

/// Receives that have their messages and are dropped in the order of `key`; and receiving those messages again.
async fn drop_receives(count: usize, key: fn(u64) -> u64) -> Result<Duration> {
    let (client, server) = pair().await?;
    let mut receives: Vec<_> = (0..count as u64).map(|tag| (tag, server.recv(TagFilter::ANY))).collect();
    deliver(&client, &server, 0..count as u64).await?;
    receives.sort_by_key(|&(tag, _)| key(tag));
    processor_time(async {
        drop(receives);
        for tag in 0..count as u64 {
            assert_eq!(server.recv(TagFilter::ANY).await?.tag(), tag);
        }
        Ok(())
    })
    .await
}

async fn dropped_receives(count: usize) -> Result<Duration> {
    drop_receives(count, |index| index).await
}

async fn randomly_dropped_receives(count: usize) -> Result<Duration> {
    drop_receives(count, |index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15)).await
}

/// `join_all` over receives that are all ready, which is more than a task's tokio budget lets through at once.
async fn joined_receives(count: usize) -> Result<Duration> {
    let (client, server) = pair().await?;
    let receives: Vec<_> = (0..count).map(|_| server.recv(0)).collect();
    deliver(&client, &server, (0..count).map(|_| 0)).await?;
    processor_time(try_join_all(receives).map(|messages| messages.map(drop))).await
}

/// One message of `count` MiB, whose `recv_into` is dropped and called again whenever it has to wait.
async fn retried_recv_into(count: usize) -> Result<Duration> {
    let (client, server) = pair().await?;
    let send = tokio::spawn(client.send_sync(0, vec![1u8; count << 20]));
    server.probe(0).await?;
    processor_time(async {
        let message = loop {
            tokio::select! {
                biased;
                message = server.recv_into(0, Vec::<u8>::new()) => break message?,
                () = tokio::task::yield_now() => {}
            }
        };
        assert_eq!(message.len(), count << 20);
        send.await.unwrap()
    })
    .await
}

async fn death_with_queued_sends(count: usize) -> Result<Duration> {
    let (mut client, peers) = accept_clients(&Worker::new()?, 1, 0).await?;
    let body = Bytes::from(vec![0; 1 << 20]);
    let sends: Vec<_> = (0..count).map(|_| peers[0].send(0, body.clone())).collect();
    tokio::time::sleep(Duration::from_millis(200)).await;
    processor_time(async {
        client.kill();
        for send in sends {
            assert!(send.await.is_err());
        }
        Ok(())
    })
    .await
}
