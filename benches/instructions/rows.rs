//! The operations that are counted.
//!
//! One task drives both ends over shared memory, in an order in which every result is there when it is asked for. So
//! nothing spins or parks.

use std::{iter, mem};

use futures::{FutureExt, TryStreamExt};
use tagwire::{Builder, Bytes, Group, IoDriver, Peer, RequestStream, Result, Transport, Worker};

use crate::callgrind::{ROUNDS, counted, counted_polls, end_round};

/// Exchanges in a round. Few, so that most samples meet no work that is due by the clock.
const EXCHANGES: usize = 4;
/// Receives that are posted at once, to be matched out of order.
const POSTED: usize = 100;

const SMALL: Bytes = Bytes::from_static(&[7; 8]);
const DATA: u64 = 1;
const PARKED: u64 = 1000;
const UNREAD: u64 = 1001;

pub struct Row {
    pub name: &'static str,
    /// What one operation covers.
    pub counts: &'static str,
    /// How many a round has.
    pub operations: usize,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Send,
    Recv,
    RecvInto,
    Call,
    Barrier,
    OutOfOrder,
}

pub static ROWS: [Row; 6] = [
    Row { name: "send", counts: "a send of 8 bytes", operations: 2 * EXCHANGES, kind: Kind::Send },
    Row { name: "recv", counts: "its receive", operations: 2 * EXCHANGES, kind: Kind::Recv },
    Row { name: "recv_into", counts: "the same into a vector", operations: 2 * EXCHANGES, kind: Kind::RecvInto },
    Row { name: "call", counts: "a call and its reply, at both ends", operations: EXCHANGES, kind: Kind::Call },
    Row {
        name: "barrier",
        counts: "one rank's part in a barrier of two",
        operations: 2 * EXCHANGES,
        kind: Kind::Barrier,
    },
    Row {
        name: "out_of_order",
        counts: "one of 100 receives, newest first",
        operations: POSTED,
        kind: Kind::OutOfOrder,
    },
];

/// Runs all rounds of `row`.
pub fn run(row: &'static Row) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(runtime.spawn(rounds(row.kind))).expect("the row panicked")
}

async fn rounds(kind: Kind) -> Result<()> {
    if kind == Kind::Call {
        let (client, server) = peers().await?;
        let mut requests = server.requests(DATA);
        for round in 0..ROUNDS {
            counted_polls(calls(&client, &mut requests)).await?;
            end_round(round).await;
        }
        return Ok(());
    }
    let ranks = ranks().await?;
    if kind != Kind::OutOfOrder {
        for group in &ranks {
            let other = 1 - group.rank();
            tokio::spawn(group.recv(other, PARKED));
            group.send(other, UNREAD, SMALL).await?;
            ranks[other].probe(group.rank(), UNREAD).await?;
        }
    }
    let mut buffers = vec![vec![0u8; SMALL.len()]; POSTED];
    for round in 0..ROUNDS {
        match kind {
            Kind::Barrier => counted_polls(barriers(&ranks)).await?,
            Kind::OutOfOrder => out_of_order(&ranks, &mut buffers).await?,
            _ => ping_pong(&ranks, kind, &mut buffers[0]).await?,
        }
        end_round(round).await;
    }
    Ok(())
}

fn builder() -> Builder {
    // Valgrind has no io_uring.
    Worker::builder().transports([Transport::Shm]).io(IoDriver::Epoll)
}

async fn ranks() -> Result<[Group; 2]> {
    let root = format!("@tagwire-instructions-{}", std::process::id());
    let join = async |rank| builder().rank(rank).size(2).root(&root).secret(&root).build()?.join_job().await;
    Ok(tokio::try_join!(join(0), join(1))?.into())
}

/// Two connected peers, each with a parked receive and an unread message.
async fn peers() -> Result<(Peer, Peer)> {
    let listener = builder().build()?.listen("127.0.0.1:0").await?;
    let (client, server) = tokio::try_join!(builder().build()?.connect(listener.local_addr()), listener.accept())?;
    for (one, other) in [(&client, &server), (&server, &client)] {
        tokio::spawn(one.recv(PARKED));
        one.send(UNREAD, SMALL).await?;
        other.probe(UNREAD).await?;
    }
    Ok((client, server))
}

async fn ping_pong(ranks: &[Group; 2], kind: Kind, buffer: &mut Vec<u8>) -> Result<()> {
    for (from, to) in [(0, 1), (1, 0)].repeat(EXCHANGES) {
        let send = async { ranks[from].send(to, DATA, SMALL).await };
        let recv = async { ranks[to].recv(from, DATA).await.map(|message| message.len()) };
        let received = match kind {
            Kind::Send => counted_polls(send).await.and(recv.await)?,
            Kind::Recv => send.await.and(counted_polls(recv).await)?,
            _ => {
                send.await?;
                let recv_into = async { ranks[to].recv_into(from, DATA, mem::take(buffer)).await };
                *buffer = counted_polls(recv_into).await?.into_payload();
                buffer.len()
            }
        };
        assert_eq!(received, SMALL.len());
    }
    Ok(())
}

async fn calls(client: &Peer, requests: &mut RequestStream) -> Result<()> {
    for _ in 0..EXCHANGES {
        let call = client.call(DATA, SMALL);
        requests.try_next().await?.expect("the client is open").reply(SMALL).await?;
        assert_eq!(call.await?.len(), SMALL.len());
    }
    Ok(())
}

async fn barriers(ranks: &[Group; 2]) -> Result<()> {
    for _ in 0..EXCHANGES {
        let (first, second) = (ranks[0].barrier(), ranks[1].barrier());
        second.await?;
        first.await?;
    }
    Ok(())
}

/// Counts the receiver's side: posting, matching and awaiting.
async fn out_of_order([sender, receiver]: &[Group; 2], buffers: &mut Vec<Vec<u8>>) -> Result<()> {
    let mut receives = Vec::with_capacity(POSTED);
    counted(|| receives.extend((0..).zip(buffers.drain(..)).map(|(tag, buffer)| receiver.recv_into(0, tag, buffer))));
    for tag in (0..POSTED as u64).rev() {
        // A yield would let the receiver's driver task do the matching, uncounted.
        let mut send = tokio::task::coop::unconstrained(sender.send(1, tag, SMALL));
        iter::repeat_with(|| (&mut send).now_or_never()).flatten().next().unwrap()?;
    }
    counted_polls(async {
        for receive in receives.drain(..) {
            buffers.push(receive.await?.into_payload());
        }
        Ok(())
    })
    .await
}
