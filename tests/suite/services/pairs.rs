//! `Peer::pair`, above all under tokio's paused time, which jumps to the next timer whenever all tasks wait.

use std::time::Duration;

use futures::StreamExt;
use tagwire::{ErrorKind, Peer, Request, TagFilter, Worker, block_on};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};
use tower::service_fn;

use crate::harness::{Job, KIB, MIB, assert_fails, assert_pattern, pattern};

const SECOND: Duration = Duration::from_secs(1);

/// Any work that was left to another thread would let the clock jump, and so end a timeout or change a sum.
async fn converse(seed: usize) {
    let ((client, server), start) = (Peer::pair().unwrap(), Instant::now());
    let serving = tokio::spawn(server.serve(service_fn(async |request: Request| {
        sleep(request.method() as u32 * SECOND).await;
        super::echo(request).await
    })));
    for len in [0, 100 * KIB, MIB / 2 + seed] {
        assert_pattern(&timeout(3 * SECOND, client.call(2, pattern(seed, len))).await.unwrap().unwrap(), seed, len);
    }
    assert!(timeout(SECOND, client.call(3600, "too slow")).await.is_err());
    let (mut writer, mut read) = (client.open_stream().unwrap(), Vec::new());
    tokio::spawn(async move { writer.write_all(&pattern(seed, 600 * KIB)).await.unwrap() });
    timeout(SECOND, async { server.accept_stream().await.unwrap().read_to_end(&mut read).await })
        .await
        .unwrap()
        .unwrap();
    assert_pattern(&read, seed, 600 * KIB);
    let last = client.call(5, "last");
    sleep(SECOND).await;
    timeout(10 * SECOND, server.drain()).await.unwrap().unwrap();
    assert_eq!(last.await.unwrap(), "last");
    assert_eq!(timeout(SECOND, client.closed()).await.unwrap().kind(), ErrorKind::Closed);
    serving.await.unwrap().unwrap();
    assert_eq!(start.elapsed(), 12 * SECOND);
}

#[test]
fn a_thousand_conversations_under_paused_time_take_exactly_as_long_as_their_sleeps() {
    Job::new(1).patience_times(3.0).run_blocking(|_| {
        for seed in 0..1000 {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
            runtime.unwrap().block_on(converse(seed));
        }
    });
}

#[test]
fn a_pair_works_across_threads_without_a_runtime() {
    Job::new(1).run_blocking(|_| {
        let (near, far) = Peer::pair().unwrap();
        assert_eq!((near.remote_addr(), near.user_id(), near.id() == far.id()), (None, None, false));
        let echo = std::thread::spawn(move || {
            while let Ok(message) = block_on(far.recv(TagFilter::ANY)) {
                futures::executor::block_on(far.send_sync(message.tag(), message)).unwrap();
            }
        });
        for seed in 0..200 {
            block_on(near.send(seed as u64, pattern(seed, seed * 3000))).unwrap();
            assert_pattern(&block_on(near.recv(seed as u64)).unwrap(), seed, seed * 3000);
        }
        drop(near);
        echo.join().unwrap();
    });
}

#[test]
fn what_was_sent_before_a_drop_arrives_and_a_close_that_cannot_deliver_times_out() {
    Job::new(1).env("TAGWIRE_CLOSE_TIMEOUT", "50ms").run(async |_| {
        let (near, far) = Peer::pair().unwrap();
        drop((near.send(0, pattern(0, MIB)), near.call(1, "unread"), near));
        assert!(far.is_closed());
        assert_pattern(&far.recv(0).await.unwrap(), 0, MIB);
        far.requests(1).next().await.unwrap().unwrap().cancelled().await;

        let (near, far) = Peer::pair().unwrap();
        drop(near.send_sync(0, "never received"));
        assert_fails(near.close().await, ErrorKind::TimedOut, &["TAGWIRE_CLOSE_TIMEOUT"]);
        assert_eq!(far.closed().await.kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn the_futures_of_listen_and_connect_borrow_nothing() {
    Job::new(1).run(async |_| {
        let listen = |address: String| Worker::new().unwrap().listen(&address);
        let connect = |address: String| Worker::new().unwrap().connect(&address);
        let listener = tokio::spawn(listen("127.0.0.1:0".into())).await.unwrap().unwrap();
        let peer = tokio::spawn(connect(listener.local_addr().to_string())).await.unwrap().unwrap();
        assert_eq!(peer.remote_addr(), Some(listener.local_addr()));
    });
}
