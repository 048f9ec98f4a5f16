//! One end of a conversation that covers what a `Peer` can do. `scripts/test-compat` builds it against an earlier
//! version of the library and against this one, and lets the two talk. So it may use only the earlier one's interface.
//!
//!     peer listen           prints its address, and serves one connection for each check
//!     peer connect ADDRESS
//!     peer join             joins the job that the environment describes, and prints why that failed
//!
//! Each check runs twice, so that either end has either part.

use std::time::Duration;

use futures::{TryStreamExt, future::join_all, future::try_join_all};
use tagwire::{ErrorKind, Listener, Peer, Result, TagFilter, Worker};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// On both sides of the limits at which a message takes another way.
const LENGTHS: [usize; 14] =
    [0, 1, 8, 63, 1000, 4 * KIB, 16 * KIB + 1, 64 * KIB, 64 * KIB + 1, 256 * KIB, 256 * KIB + 1, MIB, 5 * MIB + 3, 2];
const MARK: u64 = u64::MAX;
/// The guard against a check that hangs.
const PATIENCE: Duration = Duration::from_secs(60);

/// Which of a check's two parts an end has.
#[derive(Clone, Copy, PartialEq, Debug)]
enum Part {
    Sender,
    Receiver,
}

use Part::{Receiver, Sender};

/// Where the connections come from.
enum Side {
    Listening(Listener),
    Connecting(Worker, String),
}

impl Side {
    async fn new(worker: Worker, arguments: &[&str]) -> Result<Side> {
        match arguments {
            ["listen"] => {
                let listener = worker.listen("127.0.0.1:0").await?;
                println!("{}", listener.local_addr());
                Ok(Side::Listening(listener))
            }
            ["connect", address] => Ok(Side::Connecting(worker, address.to_string())),
            _ => panic!("usage: peer listen | connect ADDRESS | join"),
        }
    }

    async fn run(&self, name: &str, check: impl AsyncFn(&Peer, Part) -> Result<()>) {
        let parts = if let Side::Listening(_) = self { [Sender, Receiver] } else { [Receiver, Sender] };
        for part in parts {
            let run = async {
                let peer = match self {
                    Side::Listening(listener) => listener.accept().await?,
                    Side::Connecting(worker, address) => worker.connect(address).await?,
                };
                check(&peer, part).await
            };
            eprintln!("{name}, as {part:?}");
            timeout(PATIENCE, run).await.expect("the check hangs").unwrap();
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    if arguments == ["join"] {
        return tagwire::init().await.inspect_err(|error| println!("{error}"))?.close().await;
    }
    // The peer timeout is also how long a close waits, in every version.
    let worker = Worker::builder().shared_views(true).peer_timeout(Duration::from_secs(2)).build()?;
    let side = Side::new(worker, &arguments).await?;
    side.run("messages", messages).await;
    side.run("send_sync", send_sync).await;
    side.run("pool buffers", pool_buffers).await;
    side.run("backlog", backlog).await;
    side.run("calls", calls).await;
    side.run("dropped calls", dropped_calls).await;
    side.run("byte streams", byte_streams).await;
    side.run("dropped byte streams", dropped_byte_streams).await;
    side.run("close", close).await;
    side.run("close that gives up", close_that_gives_up).await;
    Ok(())
}

/// Bytes that depend on `seed` and on their offset.
fn pattern(seed: usize, length: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..length.min(251)).map(|offset| (seed * 7 + offset * 13 + seed / 256) as u8).collect();
    let mut bytes = period.repeat(length.div_ceil(251));
    bytes.truncate(length);
    bytes
}

#[track_caller]
fn assert_pattern(bytes: &[u8], seed: usize, length: usize) {
    assert!(bytes == pattern(seed, length), "message {seed} has {} bytes of {length}, or wrong ones", bytes.len());
}

/// Returns when both ends have called it.
async fn meet(peer: &Peer) -> Result<()> {
    tokio::try_join!(peer.send(MARK, ""), peer.recv(MARK)).map(drop)
}

async fn finish(peer: &Peer) -> Result<()> {
    meet(peer).await?;
    peer.close().await
}

/// Every length three times: with the receives posted first, probed first, and taken newest first.
async fn messages(peer: &Peer, part: Part) -> Result<()> {
    let numbered = || (0u64..).zip(LENGTHS);
    if part == Sender {
        for _ in 0..3 {
            meet(peer).await?;
            try_join_all(numbered().map(|(tag, length)| peer.send(tag, pattern(length, length)))).await?;
        }
        return finish(peer).await;
    }
    let posted = try_join_all(numbered().map(|(tag, _)| peer.recv_into(tag, Vec::<u8>::new())));
    meet(peer).await?;
    posted.await?.iter().zip(LENGTHS).for_each(|(message, length)| assert_pattern(message, length, length));
    meet(peer).await?;
    for (tag, length) in numbered() {
        assert_eq!(peer.probe(tag).await?.len(), length);
        assert_pattern(&peer.recv(TagFilter::masked(tag, 0xff)).await?, length, length);
    }
    meet(peer).await?;
    for (tag, length) in Vec::from_iter(numbered()).into_iter().rev() {
        assert_pattern(&peer.recv(tag).await?, length, length);
    }
    finish(peer).await
}

async fn send_sync(peer: &Peer, part: Part) -> Result<()> {
    for length in [0, 100, MIB] {
        if part == Sender {
            let mut send = peer.send_sync(0, pattern(0, length));
            assert!(timeout(Duration::from_millis(30), &mut send).await.is_err(), "it ended before a receive matched");
            meet(peer).await?;
            send.await?;
        } else {
            meet(peer).await?;
            assert_pattern(&peer.recv(0).await?, 0, length);
        }
    }
    finish(peer).await
}

/// The receiver holds the first round's views while later buffers come and go.
async fn pool_buffers(peer: &Peer, part: Part) -> Result<()> {
    let mut held = Vec::new();
    for (seed, length) in [100, 300 * KIB, 4 * MIB].repeat(4).into_iter().enumerate() {
        if part == Sender {
            let mut buffer = peer.worker().alloc(length)?;
            buffer.copy_from_slice(&pattern(seed, length));
            peer.send(0, buffer).await?;
        } else if seed < 3 {
            held.push((peer.recv(0).await?, seed, length));
        } else {
            assert_pattern(&peer.recv(0).await?, seed, length);
        }
    }
    held.iter().for_each(|(view, seed, length)| assert_pattern(view, *seed, *length));
    if part == Receiver && peer.transport() == tagwire::Transport::Shm {
        assert!(peer.stats().received.zero_copy > 0, "no buffer came as a view");
    }
    finish(peer).await
}

/// More sends than the window and the envelopes that travel ahead can hold.
async fn backlog(peer: &Peer, part: Part) -> Result<()> {
    const COUNT: usize = 5000;
    let length = |index: usize| if index % 500 == 499 { 300 * KIB } else { index % 2000 };
    if part == Sender {
        try_join_all((0..COUNT).map(|index| peer.send(index as u64 % 3, pattern(index, length(index))))).await?;
    } else {
        sleep(Duration::from_millis(200)).await;
        for index in 0..COUNT {
            assert_pattern(&peer.recv(index as u64 % 3).await?, index, length(index));
        }
    }
    finish(peer).await
}

const ECHO: u64 = 1;
const REFUSE: u64 = 2;
const QUIT: u64 = 3;

async fn serve(peer: &Peer) -> Result<()> {
    let mut requests = peer.requests(TagFilter::ANY);
    while let Some(request) = requests.try_next().await? {
        let echo = request.payload().clone();
        match request.method() {
            ECHO => drop(request.reply(echo)),
            REFUSE => drop(request),
            _ => return request.reply("").await,
        }
    }
    panic!("the caller closed too early");
}

async fn assert_echoes(peer: &Peer, lengths: &[usize]) -> Result<()> {
    let calls = lengths.iter().enumerate().map(|(seed, &length)| peer.call(ECHO, pattern(seed, length)));
    for (seed, reply) in try_join_all(calls).await?.iter().enumerate() {
        assert_pattern(reply, seed, lengths[seed]);
    }
    Ok(())
}

async fn calls(peer: &Peer, part: Part) -> Result<()> {
    if part == Sender {
        assert_echoes(peer, &LENGTHS).await?;
        assert_echoes(peer, &[500; 3000]).await?;
        assert_eq!(peer.call(REFUSE, "").await.unwrap_err().kind(), ErrorKind::Unavailable);
        peer.call(QUIT, "").await?;
    } else {
        serve(peer).await?;
    }
    finish(peer).await
}

/// Calls are dropped before they leave, while they wait, and while their replies come. Later ones still work.
async fn dropped_calls(peer: &Peer, part: Part) -> Result<()> {
    if part == Sender {
        let batch = || join_all(LENGTHS.map(|length| peer.call(ECHO, pattern(99, length))));
        drop(batch());
        assert!(timeout(Duration::from_millis(30), batch()).await.is_err());
        meet(peer).await?;
        for milliseconds in 0..4 {
            let _ = timeout(Duration::from_millis(milliseconds), batch()).await;
            assert_echoes(peer, &[8, MIB]).await?;
        }
        peer.call(QUIT, "").await?;
    } else {
        meet(peer).await?;
        serve(peer).await?;
    }
    finish(peer).await
}

/// Several streams at once, each echoed, with writes from tiny to larger than a stream's window.
async fn byte_streams(peer: &Peer, part: Part) -> Result<()> {
    let converse = async |(seed, (length, write)): (usize, (usize, usize))| {
        let stream = if part == Sender { peer.open_stream()? } else { peer.accept_stream().await? };
        let (mut reader, mut writer) = tokio::io::split(stream);
        if part == Receiver {
            tokio::io::copy(&mut reader, &mut writer).await?;
            return writer.shutdown().await;
        }
        let (bytes, mut echo) = (pattern(seed, length), Vec::new());
        let write = async {
            for piece in bytes.chunks(write) {
                writer.write_all(piece).await?;
            }
            writer.shutdown().await
        };
        tokio::try_join!(write, reader.read_to_end(&mut echo)).map(|_| assert_pattern(&echo, seed, length))
    };
    let streams = [(0, 1), (3000, 1), (300 * KIB, 100), (3 * MIB, 700 * KIB)];
    try_join_all(streams.into_iter().enumerate().map(converse)).await?;
    finish(peer).await
}

async fn dropped_byte_streams(peer: &Peer, part: Part) -> Result<()> {
    if part == Sender {
        peer.open_stream()?.write_all(b"last words").await?;
        let mut unread = peer.open_stream()?;
        let error = unread.write_all(&pattern(0, 8 * MIB)).await.unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::BrokenPipe, "{error}");
    } else {
        let mut text = String::new();
        peer.accept_stream().await?.read_to_string(&mut text).await?;
        assert_eq!(text, "last words");
        peer.accept_stream().await?.read_u8().await?;
    }
    finish(peer).await
}

async fn close(peer: &Peer, part: Part) -> Result<()> {
    if part == Sender {
        LENGTHS.into_iter().for_each(|length| drop(peer.send(0, pattern(length, length))));
        return peer.close().await;
    }
    for length in LENGTHS {
        assert_pattern(&peer.recv(0).await?, length, length);
    }
    assert_eq!(peer.recv(0).await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(peer.closed().await.kind(), ErrorKind::Closed);
    peer.close().await
}

/// The second message is never asked for in time. The receiver gets the first, and neither the second nor the third.
async fn close_that_gives_up(peer: &Peer, part: Part) -> Result<()> {
    if part == Sender {
        peer.send_sync(0, "first").await?;
        // Larger than any share of the budget. Its pages are never touched.
        drop((peer.send(0, vec![0u8; 100 * MIB]), peer.send(0, "third")));
        assert_eq!(peer.close().await.unwrap_err().kind(), ErrorKind::TimedOut);
        return Ok(());
    }
    assert_eq!(peer.recv(0).await?.len(), "first".len());
    peer.closed().await;
    let end = peer.recv(0).await.map(|message| message.len()).expect_err("a message came after a gap");
    // In version 1, a close that gave up looks like any other.
    assert!([ErrorKind::PeerLost, ErrorKind::Closed].contains(&end.kind()), "{end}");
    Ok(())
}
