//! What a `Listener` does with its port and with peers that it has not accepted.

use std::{net::TcpListener, time::Duration};

use futures::future::join_all;
use tagwire::{ErrorKind, Worker};

use crate::harness::{Job, assert_fails, assert_stays_pending};

#[test]
fn dropped_listener_frees_its_port_at_once_and_closes_only_unaccepted_peers() {
    Job::new(1).run(async |_| {
        let worker = Worker::new().unwrap();
        let listener = worker.listen("localhost:0").await.unwrap();
        let address = listener.local_addr();
        let client = worker.connect(address).await.unwrap();
        let accepted = listener.accept().await.unwrap();
        let unaccepted = worker.connect(address).await.unwrap();

        drop(listener);
        drop(TcpListener::bind(address).unwrap());
        assert_fails(unaccepted.recv(0).await, ErrorKind::Closed, &[]);
        client.send(0, "still here").await.unwrap();
        assert_eq!(accepted.recv(0).await.unwrap().into_payload(), "still here");
    });
}

#[test]
fn peer_can_send_and_close_before_it_is_accepted() {
    Job::new(1).run(async |_| {
        let listener = Worker::new().unwrap().listen("127.0.0.1:0").await.unwrap();
        assert_stays_pending(&mut Box::pin(listener.accept())).await;
        let client = Worker::new().unwrap().connect(listener.local_addr()).await.unwrap();
        client.send(0, "early").await.unwrap();
        client.close().await.unwrap();
        assert_eq!(listener.accept().await.unwrap().recv(0).await.unwrap().into_payload(), "early");
    });
}

#[test]
fn unaccepted_peers_are_bounded_and_the_rest_wait_their_turn() {
    Job::new(1).env("TAGWIRE_TRANSPORTS", "tcp").run(async |_| {
        let worker = Worker::new().unwrap();
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        let queued = join_all((0..128).map(|_| worker.connect(listener.local_addr()))).await;
        assert!(queued.iter().all(Result::is_ok));
        let mut late = Box::pin(worker.connect(listener.local_addr()));
        assert_stays_pending(&mut late).await;
        let _first = listener.accept().await.unwrap();
        late.await.unwrap();
    });
}

#[test]
fn server_that_never_answers_is_a_timeout() {
    Job::new(1).run(async |_| {
        let mute = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = mute.local_addr().unwrap().to_string();
        let worker = Worker::builder().peer_timeout(Duration::from_millis(100)).build().unwrap();
        assert_fails(worker.connect(&address).await, ErrorKind::TimedOut, &[&address]);
    });
}
