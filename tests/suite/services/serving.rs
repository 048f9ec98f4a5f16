//! Error replies, cancellation, draining, and tower services.

use std::future::{Ready, pending, ready};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::{FutureExt, StreamExt, TryStreamExt};
use tagwire::{Bytes, ErrorKind, Peer, Request, Worker};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};

use super::{echo, until, until_nothing_is_left};
use crate::harness::{
    End, Job, MIB, Variant, assert_fails, assert_stays_pending, over_transports, over_variants, pattern,
};

over_variants!(a_drain_answers_what_was_taken_and_says_that_the_rest_has_not_run);
over_transports!(a_handler_learns_that_its_caller_has_given_up_or_died);

const HOUR: Duration = Duration::from_secs(3600);

fn under_paused_time(body: impl AsyncFnOnce(Peer, Peer)) {
    Job::new(1).run(async |_| {
        tokio::time::pause();
        let (client, server) = Peer::pair().unwrap();
        body(client, server).await;
    });
}

/// Sends its number when it is dropped.
struct Dropped(mpsc::UnboundedSender<u64>, u64);

impl Drop for Dropped {
    fn drop(&mut self) {
        let _ = self.0.send(self.1);
    }
}

#[test]
fn a_failure_reaches_the_caller_with_its_code_and_text_however_the_service_fails() {
    under_paused_time(async |client, server| {
        let handler = async |request: Request| -> Result<(), BoxError> {
            match request.method() {
                0 => Ok(request.fail(u32::MAX, "no such\nkey").await?),
                1 => Err("the disk is full".into()),
                2 => pending().await,
                3 => Ok(()),
                4 => std::panic::resume_unwind(Box::new(())),
                5 => echo(request).map(|_| Err("too late to matter".into())).await,
                _ => {
                    tokio::spawn(sleep(2 * HOUR).then(|()| echo(request)));
                    Ok(())
                }
            }
        };
        tokio::spawn(server.serve(ServiceBuilder::new().timeout(HOUR).service_fn(handler)));
        for (method, code, text) in [(0, u32::MAX, "no such key"), (1, 0, "the disk is full"), (2, 0, "timed out")] {
            let error = assert_fails(client.call(method, "").await, ErrorKind::Failed, &[text]);
            assert_eq!((error.code(), error.may_have_run()), (Some(code), true));
        }
        for method in [3, 4] {
            let error = assert_fails(client.call(method, "").await, ErrorKind::Unavailable, &["dropped"]);
            assert_eq!((error.code(), error.may_have_run()), (None, true));
        }
        assert_eq!(try_join_all([client.call(5, "a"), client.call(6, "b")]).await.unwrap(), ["a", "b"]);
        assert_eq!((server.stats().sent.messages, server.stats().unanswered_calls), (7, 0));
    });
}

#[test]
fn serve_skips_or_drops_the_handlers_of_cancelled_calls_but_not_one_that_has_answered() {
    under_paused_time(async |client, server| {
        let (report, mut dropped) = mpsc::unbounded_channel();
        let handler = move |request: Request| {
            let guard = Dropped(report.clone(), request.method());
            async move {
                let _held = if guard.1 == 0 { echo(request).map(|_| None).await } else { Some(request) };
                sleep(HOUR).await;
                drop(guard);
                Ok::<_, BoxError>(())
            }
        };
        drop(client.call(9, "cancelled before it is taken"));
        tokio::spawn(server.serve(ServiceBuilder::new().concurrency_limit(2).service_fn(handler)));
        let start = tokio::time::Instant::now();
        let [answered, running, waiting, next] = [0, 1, 2, 3].map(|method| client.call(method, ""));
        sleep(HOUR / 4).await;
        drop(waiting);
        sleep(HOUR / 4).await;
        drop((answered, running));
        assert_eq!(dropped.recv().await, Some(1));
        sleep(HOUR / 4).await;
        client.close().await.unwrap();
        assert_eq!((dropped.recv().await, next.await.is_err()), (Some(3), true));
        assert!(start.elapsed() < HOUR);
        assert_eq!((dropped.recv().await, start.elapsed() >= HOUR), (Some(0), true));
        assert_eq!(dropped.recv().await, None);
    });
}

fn a_handler_learns_that_its_caller_has_given_up_or_died(variant: Variant) {
    Job::new(2).variant(variant).rank(1, |rank| rank.is_killed()).run_ends(async |me, end| {
        if me.rank == 1 {
            let [given_up, _kept, answered] = [0, 1, 2].map(|method| end.call(method, ""));
            me.wait("taken").await;
            drop(given_up);
            answered.await.unwrap();
            me.wait("cancelled").await;
            me.die();
        }
        let mut taken: Vec<_> = end.requests().take(3).try_collect().await.unwrap();
        assert_eq!(taken[0].peer().map(|peer| peer.id()), matches!(end, End::Peer(..)).then(|| end.other()));
        let [mut given_up, mut kept, mut answered] = [0, 1, 2].map(|at| taken[at].cancelled());
        assert_stays_pending(&mut given_up).await;
        me.post("taken", "");
        taken.pop().unwrap().reply("").await.unwrap();
        given_up.await;
        assert_stays_pending(&mut kept).await;
        me.post("cancelled", "");
        kept.await;
        let late = taken[1].cancelled();
        drop(taken);
        late.await;
        assert_stays_pending(&mut answered).await;
    });
}

fn a_drain_answers_what_was_taken_and_says_that_the_rest_has_not_run(variant: Variant) {
    Job::new(2).variant(variant).run_peers(async |me, peer| {
        if me.rank == 0 {
            let (mut taken, waiting) = (peer.call(0, "taken"), [peer.call(1, "short"), peer.call(1, pattern(0, MIB))]);
            let refused = join_all(waiting).await;
            let later = join_all([peer.call(0, "short"), peer.call(0, pattern(0, MIB))]).await;
            assert_stays_pending(&mut taken).await;
            assert_eq!((peer.stats().pending_calls, peer.is_closed()), (1, false));
            me.post("refused", "");
            assert_eq!(taken.await.unwrap(), pattern(1, MIB));
            peer.closed().await;
            for result in refused.into_iter().chain(later).chain([peer.call(0, "after the end").await]) {
                assert!(!assert_fails(result, ErrorKind::Closed, &[]).may_have_run());
            }
        } else {
            let mut requests = peer.requests(0);
            let taken = requests.next().await.unwrap().unwrap();
            let mut next = tokio::spawn(requests.into_future().map(|(request, _)| request.is_none()));
            until(|| peer.stats().unanswered_calls == 3).await;
            let mut drain = peer.drain();
            me.wait("refused").await;
            assert_stays_pending(&mut drain).await;
            assert_stays_pending(&mut next).await;
            assert_eq!((peer.stats().unanswered_calls, peer.stats().refused_calls), (1, 4));
            drop(taken.reply(pattern(1, MIB)));
            drain.await.unwrap();
            assert!(next.await.unwrap() && peer.is_closed());
        }
        until_nothing_is_left(peer.worker()).await;
    });
}

#[test]
fn a_call_may_have_run_unless_it_never_left_or_was_not_taken() {
    Job::new(1).env("TAGWIRE_MAX_MESSAGE_SIZE", "1k").env("TAGWIRE_CLOSE_TIMEOUT", "50ms").run(async |_| {
        let (client, server) = Peer::pair().unwrap();
        assert!(!assert_fails(client.call(0, pattern(0, MIB)).await, ErrorKind::TooLarge, &[]).may_have_run());
        let (taken, untaken) = (client.call(0, ""), client.call(1, ""));
        let held = server.requests(0).next().await.unwrap().unwrap();
        assert_fails(server.drain().await, ErrorKind::TimedOut, &["TAGWIRE_CLOSE_TIMEOUT", "1 of its calls"]);
        held.cancelled().await;
        assert!(assert_fails(taken.await, ErrorKind::Closed, &[]).may_have_run());
        assert!(!assert_fails(untaken.await, ErrorKind::Closed, &[]).may_have_run());
    });
}

#[test]
fn a_drain_refuses_a_call_that_a_stream_has_received_but_not_yielded() {
    under_paused_time(async |client, server| {
        let mut requests = server.requests(0);
        assert!(requests.next().now_or_never().is_none());
        let call = client.call(0, "");
        tokio::time::timeout(HOUR, server.drain()).await.unwrap().unwrap();
        assert!(!call.await.unwrap_err().may_have_run() && requests.next().await.is_none());
    });
}

#[test]
fn a_panic_before_the_handlers_future_fails_only_its_call() {
    under_paused_time(async |client, server| {
        let check =
            |request: Request| if request.is_empty() { std::panic::resume_unwind(Box::new(())) } else { request };
        tokio::spawn(server.serve(service_fn(move |request| echo(check(request)))));
        assert_fails(client.call(0, "").await, ErrorKind::Unavailable, &["dropped"]);
        assert_eq!(client.call(0, "next").await.unwrap(), "next");
    });
}

#[test]
fn a_caller_that_reads_no_error_replies_is_served_no_further_until_it_does() {
    Job::new(2).variant(Variant::SHM).run_peers(async |me, peer| {
        if me.rank == 1 {
            let calls = join_all((0..8000).map(|_| peer.call(0, "")));
            me.wait("served").await;
            return assert!(calls.await.iter().all(|result| result.as_ref().unwrap_err().kind() == ErrorKind::Failed));
        }
        until(|| peer.stats().unanswered_calls == 8000).await;
        me.stop(1);
        let serving = tokio::spawn(peer.serve(service_fn(async |_| Err("no"))));
        until(|| peer.stats().queued_bytes >= 2 * 1024).await;
        sleep(Duration::from_millis(100)).await;
        assert!(peer.stats().unanswered_calls > 4000, "{:?}", peer.stats());
        me.resume(1);
        me.post("served", "");
        let _ = serving.await.unwrap();
    });
}

#[test]
fn idle_peers_hold_no_permit_and_the_limit_holds_across_peers() {
    static RUNNING: AtomicUsize = AtomicUsize::new(0);
    Job::new(1).run(async |_| {
        let worker = Worker::new().unwrap();
        let (listener, (stop, stopped)) = (worker.listen("127.0.0.1:0").await.unwrap(), oneshot::channel::<()>());
        let peers = try_join_all((0..10).map(|_| worker.connect(listener.local_addr()))).await.unwrap();
        let service = ServiceBuilder::new().concurrency_limit(2).service_fn(async |request| {
            assert!(RUNNING.fetch_add(1, Relaxed) < 2);
            sleep(Duration::from_millis(1)).await;
            RUNNING.fetch_sub(1, Relaxed);
            echo(request).await
        });
        let (address, serving) = (listener.local_addr(), tokio::spawn(listener.serve(service, stopped.map(drop))));
        try_join_all(peers[5..].iter().flat_map(|peer| (0..10).map(|_| peer.call(0, "")))).await.unwrap();
        let through_tower = ServiceBuilder::new().timeout(HOUR).service(worker.client(address));
        assert_eq!(through_tower.oneshot((0, Bytes::from("hello"))).await.unwrap(), "hello");
        stop.send(()).unwrap();
        serving.await.unwrap().unwrap();
        assert!(join_all(peers.iter().map(Peer::closed)).await.iter().all(|why| why.kind() == ErrorKind::Closed));
        assert_fails(worker.connect(address).await, ErrorKind::Io, &["refused"]);
    });
}

/// Is ready for so many requests.
#[derive(Clone)]
struct WearsOut(usize);

impl Service<Request> for WearsOut {
    type Response = ();
    type Error = &'static str;
    type Future = Ready<Result<(), &'static str>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
        Poll::Ready(if self.0 > 0 { Ok(()) } else { Err("worn out") })
    }

    fn call(&mut self, request: Request) -> Self::Future {
        self.0 -= 1;
        drop(request.reply("served"));
        ready(Ok(()))
    }
}

#[test]
fn a_service_that_fails_to_get_ready_ends_serving_and_loses_no_call() {
    Job::new(1).run(async |_| {
        let worker = Worker::new().unwrap();
        let broken = worker.listen("127.0.0.1:0").await.unwrap().serve(WearsOut(0), pending());
        assert_fails(broken.await, ErrorKind::Failed, &["worn out"]);

        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        let [busy, idle] = [(); 2].map(|()| worker.connect(listener.local_addr()));
        let ((busy, idle), (client, server)) = (tokio::try_join!(busy, idle).unwrap(), Peer::pair().unwrap());
        for (peer, serving) in
            [(busy, listener.serve(WearsOut(1), pending()).boxed()), (client, server.serve(WearsOut(1)).boxed())]
        {
            let (served, refused, result) = tokio::join!(peer.call(0, ""), peer.call(0, ""), serving);
            assert_eq!((served.unwrap(), refused.unwrap_err().may_have_run()), ("served".into(), false));
            assert_fails(result, ErrorKind::Failed, &["worn out"]);
        }
        assert_eq!(idle.closed().await.kind(), ErrorKind::Closed);
    });
}

#[test]
fn a_handler_that_never_ends_holds_up_a_shutdown_only_for_the_close_timeout() {
    Job::new(1).env("TAGWIRE_CLOSE_TIMEOUT", "50ms").run(async |_| {
        let worker = Worker::new().unwrap();
        let (listener, (report, mut began)) = (worker.listen("127.0.0.1:0").await.unwrap(), mpsc::unbounded_channel());
        let call = worker.connect(listener.local_addr()).await.unwrap().call(0, "");
        let service = service_fn(move |request: Request| {
            report.send(()).unwrap();
            pending().map(|()| {
                drop(request);
                Ok::<_, BoxError>(())
            })
        });
        let serving = listener.serve(service, async move { began.recv().await.unwrap() });
        assert_fails(serving.await, ErrorKind::TimedOut, &["draining", "127.0.0.1"]);
        assert!(call.await.unwrap_err().may_have_run());
    });
}
