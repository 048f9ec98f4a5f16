//! A task whose operations are all ready yields as often as it would with tokio's own, so that timeouts fire.

use std::{future::poll_fn, pin::pin, task::Poll, thread, time::Duration};

use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use tagwire::{Peer, Request};
use tokio::task::{coop, yield_now};

use crate::harness::*;

/// How many operations are ready at once.
const READY: usize = 3000;

/// Each item is one operation, which is ready when it is polled.
type Operations = BoxStream<'static, ()>;

#[derive(Clone, Copy)]
enum Kind {
    Sends,
    Receives,
    StreamItems,
    Replies,
}

/// Both ranks call this, and rank 0 gets the operations.
async fn prepare(kind: Kind, me: &Rank, peer: &Peer) -> Option<Operations> {
    let peer = peer.clone();
    if me.rank == 1 {
        for _ in 0..READY {
            match kind {
                Kind::Sends => {}
                Kind::Receives | Kind::StreamItems => peer.send(0, "").await.unwrap(),
                Kind::Replies => drop(tokio::spawn(peer.call(0, ""))),
            }
        }
        peer.send(1, "").await.unwrap();
        return None;
    }
    peer.recv(1).await.unwrap();
    let each = stream::iter(0..READY);
    Some(match kind {
        Kind::Sends => each.then(move |_| peer.send(0, "")).map(Result::unwrap).boxed(),
        Kind::Receives => each.then(move |_| peer.recv(0)).map(|message| drop(message.unwrap())).boxed(),
        Kind::StreamItems => peer.messages(0).take(READY).map(|message| drop(message.unwrap())).boxed(),
        Kind::Replies => {
            let requests: Vec<Request> = peer.requests(0).take(READY).try_collect().await.unwrap();
            stream::iter(requests).then(|request| request.reply("")).map(Result::unwrap).boxed()
        }
    })
}

/// The most of `operations` that ended in one poll of this task.
async fn longest_run(mut operations: Operations) -> usize {
    let mut longest = 0;
    poll_fn(|cx| {
        let mut run = 0;
        loop {
            match operations.poll_next_unpin(cx) {
                Poll::Ready(Some(())) => run += 1,
                end => return end.map(|_| longest),
            }
            longest = longest.max(run);
        }
    })
    .await
}

/// How many operations tokio lets a task make in one poll.
async fn tokio_budget() -> usize {
    longest_run(stream::iter(0..READY).then(|_| coop::consume_budget()).boxed()).await
}

async fn assert_yields_with_the_budget(operations: Operations) {
    let (budget, run) = (tokio_budget().await, longest_run(operations).await);
    assert!(run <= budget, "{run} operations in one poll, where tokio allows {budget}");
}

async fn assert_timeout_fires(operations: Operations) {
    let (budget, mut done) = (tokio_budget().await, 0);
    yield_now().await;
    let work = operations.for_each(|()| {
        // The deadline passes during the first operation.
        if done == 0 {
            thread::sleep(Duration::from_millis(20));
        }
        done += 1;
        async {}
    });
    let fired = tokio::time::timeout(Duration::from_millis(10), pin!(work)).await.is_err();
    assert!(fired && done <= 4 * budget, "{done} operations ran past the deadline, where tokio's budget is {budget}");
}

/// Runs `check` in the future that the runtime blocks on, and in a spawned task.
fn check_everywhere<F: Future<Output = ()> + Send + 'static>(kind: Kind, check: fn(Operations) -> F) {
    for spawned in [false, true] {
        Job::new(2).run_peers(async |me, peer| {
            match prepare(kind, me, peer).await {
                Some(operations) if spawned => tokio::spawn(check(operations)).await.unwrap(),
                Some(operations) => check(operations).await,
                None => {}
            }
            me.meet().await;
        });
    }
}

#[test]
fn each_ready_send_costs_a_unit_of_the_budget() {
    check_everywhere(Kind::Sends, assert_yields_with_the_budget);
}

#[test]
fn each_ready_receive_costs_a_unit_of_the_budget() {
    check_everywhere(Kind::Receives, assert_yields_with_the_budget);
    check_everywhere(Kind::StreamItems, assert_yields_with_the_budget);
}

#[test]
fn each_ready_reply_costs_a_unit_of_the_budget() {
    check_everywhere(Kind::Replies, assert_yields_with_the_budget);
}

#[test]
fn timeout_fires_around_a_loop_of_ready_operations() {
    for kind in [Kind::Sends, Kind::Receives, Kind::StreamItems, Kind::Replies] {
        check_everywhere(kind, assert_timeout_fires);
    }
}
