//! Video frames from one publisher to many subscribers, with no copy on one machine. A slow subscriber misses frames,
//! and holds up nobody.
//!
//!     cargo run --release --example frames                     # a publisher and three subscribers, in one process
//!     cargo run --release --example frames -- publish unix:/tmp/frames.sock
//!     cargo run --release --example frames -- watch unix:/tmp/frames.sock

use std::process::ExitCode;
use std::time::Duration;

use futures::{TryStreamExt, future};
use tagwire::{Listener, Peer, Publisher, WhenBehind, Worker};
use tokio::time::{interval, sleep};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const FRAMES: u64 = 1;
const FRAME_BYTES: usize = 1920 * 1080 * 3;
const FRAME_TIME: Duration = Duration::from_micros(16_667);

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["publish", address] => publish_at(address).await,
        ["watch", address] => watch_at(address).await,
        [] => demonstrate().await,
        _ => Err("usage: frames [publish ADDRESS | watch ADDRESS]".into()),
    };
    result.map_err(|error| eprintln!("frames: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Views take trust, so both ends ask for them. The limit covers subscribers that never drop theirs.
fn worker() -> tagwire::Result<Worker> {
    Worker::builder().shared_views(true).pool_limit(512 << 20).build()
}

async fn publish(worker: Worker, listener: Listener, count: u64) -> Result<()> {
    let publisher = Publisher::new(FRAMES, 2, WhenBehind::Skip);
    let admit = listener.incoming().try_for_each(|peer| {
        publisher.subscribe(peer);
        future::ok(())
    });
    let film = async {
        let mut clock = interval(FRAME_TIME);
        for number in 0..count {
            clock.tick().await;
            let mut frame = worker.alloc(FRAME_BYTES)?;
            frame.fill(number as u8);
            publisher.publish(frame.freeze()).await;
        }
        println!("published {count} frames from a pool of {} MiB", worker.stats().pool_bytes >> 20);
        Ok(())
    };
    Ok(tokio::select! { failed = admit => failed, done = film => done }?)
}

/// Takes `delay` over each frame, until the publisher closes.
async fn watch(peer: Peer, delay: Duration) -> Result<()> {
    let (mut frames, mut count) = (peer.messages(FRAMES), 0);
    while let Some(frame) = frames.try_next().await? {
        sleep(delay).await;
        if frame.len() != FRAME_BYTES || frame.first() != frame.last() {
            return Err("a frame is torn".into());
        }
        count += 1;
    }
    println!("saw {count} frames, {} without a copy, taking {delay:?} over each", peer.stats().received.zero_copy);
    Ok(())
}

async fn publish_at(address: &str) -> Result<()> {
    let worker = worker()?;
    let listener = worker.listen(address).await?;
    println!("publishing a minute of frames at {address}");
    publish(worker, listener, 3600).await
}

async fn watch_at(address: &str) -> Result<()> {
    watch(worker()?.connect(address).await?, Duration::ZERO).await
}

async fn demonstrate() -> Result<()> {
    let source = worker()?;
    let listener = source.listen("127.0.0.1:0").await?;
    let mut watchers = Vec::new();
    for delay in [Duration::ZERO, Duration::ZERO, 6 * FRAME_TIME] {
        watchers.push(watch(worker()?.connect(listener.local_addr()).await?, delay));
    }
    tokio::try_join!(publish(source, listener, 60), future::try_join_all(watchers)).map(drop)
}
