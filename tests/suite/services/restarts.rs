//! A `Client` under load, while its server's process is replaced or killed.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::Duration;
use std::{
    env,
    process::{Command, Stdio},
};

use futures::future::join_all;
use tagwire::{Error, ErrorKind, Request, Worker};
use tokio::sync::Notify;
use tower::service_fn;

use super::echo;
use crate::harness::{
    Job, KIB, Rank, Variant, assert_fails, assert_stays_pending, over_transports, reserve_port, variant_tests,
};

// Not over RDMA, whose emulated machine takes seconds to start each process.
variant_tests!(every_call_is_answered_and_runs_once_through_a_hundred_graceful_restarts:
    shm = Variant::SHM,
    uring = Variant::URING,
    epoll = Variant::EPOLL,
    tls = Variant::TLS,
);
over_transports!(after_a_kill_no_call_that_ran_is_said_not_to_have_or_runs_again);

/// Calls from 16 tasks until the note "over" is posted. Returns each call's result, by its number.
async fn keep_calling(me: &Rank) -> Vec<(u64, Result<(), Error>)> {
    let (_reservation, address) = reserve_port();
    me.post("address", address);
    let client = &Worker::new().unwrap().client(address);
    let task = async |first: u64| {
        let mut results = Vec::new();
        for number in (first..).step_by(16).take_while(|_| me.peek("over").is_none()) {
            let payload = vec![number as u8; if number % 50 == 0 { 200 * KIB } else { 20 }];
            results.push((number, client.call(number, payload.clone()).await.map(|reply| assert!(reply == payload))));
        }
        results
    };
    let results = join_all((0..16).map(task)).await.concat();
    me.post("done", "");
    results
}

/// Serves, and notes in a file each call that runs. `enough` is notified once that was `count`.
async fn serve(me: &Rank, count: usize, enough: Arc<Notify>, shutdown: impl Future<Output = ()> + Send + 'static) {
    let log = File::options().create(true).append(true).open(me.folder.join("ran")).unwrap();
    let (log, mut ran) = (Arc::new(log), 0);
    let service = service_fn(move |request: Request| {
        (&*log).write_all(&request.method().to_le_bytes()).unwrap();
        ran += 1;
        if ran >= count {
            enough.notify_one();
        }
        async move {
            if request.method().is_multiple_of(7) {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            echo(request).await
        }
    });
    let listener = Worker::new().unwrap().listen(me.wait("address").await).await.unwrap();
    listener.serve(service, shutdown).await.unwrap();
}

/// The last server stays until the callers are done.
async fn serve_to_the_end(me: &Rank) {
    let enough = Arc::new(Notify::new());
    let end = async {
        enough.notified().await;
        me.post("over", "");
        me.wait("done").await;
    };
    tokio::select! { () = serve(me, 1, enough.clone(), std::future::pending()) => {}, () = end => {} }
}

/// How often each call has run.
fn runs(me: &Rank) -> HashMap<u64, usize> {
    let mut runs = HashMap::new();
    for number in fs::read(me.folder.join("ran")).unwrap().as_chunks().0 {
        *runs.entry(u64::from_le_bytes(*number)).or_default() += 1;
    }
    runs
}

fn every_call_is_answered_and_runs_once_through_a_hundred_graceful_restarts(variant: Variant) {
    Job::new(2).variant(variant).patience_times(3.0).run(async |me| {
        if me.rank == 0 {
            let results = keep_calling(&me).await;
            assert_eq!(results.iter().find(|(_, result)| result.is_err()).map(|failed| format!("{failed:?}")), None);
            assert_eq!(runs(&me), results.iter().map(|&(number, _)| (number, 1)).collect());
            return assert!(results.len() > 3000 && me.peek("restarts").unwrap() == "100");
        }
        let restarts = me.peek("restarts").map_or(0, |count| count.parse().unwrap());
        if restarts == 100 {
            return serve_to_the_end(&me).await;
        }
        let enough = Arc::new(Notify::new());
        serve(&me, 30 + restarts % 17, enough.clone(), enough.notified_owned()).await;
        me.post("restarts", restarts + 1);
        // As abrupt as an exit: no destructor runs, and every socket closes.
        panic!(
            "{}",
            Command::new(env::current_exe().unwrap()).args(env::args_os().skip(1)).stdout(Stdio::null()).exec()
        );
    });
}

fn after_a_kill_no_call_that_ran_is_said_not_to_have_or_runs_again(variant: Variant) {
    const LAST: usize = 11;
    let job = (1..LAST).fold(Job::new(LAST + 1), |job, rank| job.rank(rank, |rank| rank.is_killed()));
    job.variant(variant).run(async |me| {
        if me.rank == 0 {
            let (results, runs) = (keep_calling(&me).await, runs(&me));
            assert!(runs.values().all(|&count| count == 1), "a call has run twice");
            for (number, result) in &results {
                match result {
                    Ok(()) => assert!(runs.contains_key(number)),
                    // The client has repeated all that it could.
                    Err(error) => assert!(error.may_have_run() && error.kind() == ErrorKind::PeerLost, "{error:?}"),
                }
            }
            return assert!(results.iter().any(|(number, result)| result.is_err() && runs.contains_key(number)));
        }
        if me.rank > 1 {
            me.wait(&format!("dying-{}", me.rank - 1)).await;
            let address = me.wait("address").await;
            super::until(|| std::net::TcpListener::bind(&address).is_ok()).await;
        }
        if me.rank == LAST {
            return serve_to_the_end(&me).await;
        }
        let enough = Arc::new(Notify::new());
        tokio::select! { () = serve(&me, 40 + 7 * me.rank, enough.clone(), std::future::pending()) => {}, () = async {
            enough.notified().await;
            me.post(&format!("dying-{}", me.rank), "");
            me.die();
        } => {} }
    });
}

#[test]
fn a_client_waits_for_its_server_and_its_clones_share_one_connection() {
    Job::new(1).run(async |_| {
        let ((_reservation, address), server) = (reserve_port(), Worker::new().unwrap());
        let client = Worker::new().unwrap().client(address);
        let mut calls = join_all((0..20).map(|_| client.clone().call(0, "early")));
        assert_stays_pending(&mut calls).await;
        tokio::spawn(server.listen(address).await.unwrap().serve(service_fn(echo), std::future::pending()));
        assert!(calls.await.into_iter().all(|reply| reply.unwrap() == "early"));
        let first = client.peer().await.unwrap();
        assert_eq!((first.stats().received.messages, server.stats().connections), (20, 1));
        first.close().await.unwrap();
        assert_ne!(client.peer().await.unwrap().id(), first.id());
    });
}

#[test]
fn a_client_gives_up_after_the_peer_timeout_or_at_once_if_waiting_cannot_help() {
    Job::new(1).run_blocking(|_| {
        let ((_reservation, address), block_on) = (reserve_port(), tagwire::block_on);
        let hasty = Worker::builder().peer_timeout(Duration::from_millis(300)).build().unwrap();
        let patient = Worker::builder().peer_timeout(Duration::MAX).secret("another").build().unwrap();
        let listener = tagwire::block_on(hasty.listen("127.0.0.1:0")).unwrap();
        for (client, kind, words) in [
            (hasty.client(address), ErrorKind::Io, &["refused", "TAGWIRE_PEER_TIMEOUT"][..]),
            (patient.client(listener.local_addr()), ErrorKind::Denied, &["secret"]),
            (patient.client("no port"), ErrorKind::InvalidInput, &["host:port"]),
        ] {
            assert!(!assert_fails(block_on(client.call(0, "")), kind, words).may_have_run());
        }
    });
}
