//! A bad argument or setting gets an error that names it, and does no other harm.

use std::io;

use tagwire::{ErrorKind, Worker};

use crate::harness::*;

#[test]
fn rank_out_of_range_is_named_and_no_message_is_lost() {
    Job::new(2).run_world(async |me, world| {
        world.send(1 - me.rank, 0, "kept").await.unwrap();
        for rank in [2, 1 << 32, usize::MAX] {
            let words = [&*rank.to_string()];
            assert_fails(world.send(rank, 0, "lost").await, ErrorKind::InvalidInput, &words);
            assert_fails(world.send_sync(rank, 0, "lost").await, ErrorKind::InvalidInput, &words);
            assert_fails(world.recv(rank, 0).await, ErrorKind::InvalidInput, &words);
            assert_fails(world.recv_into(rank, 0, Vec::<u8>::new()).await, ErrorKind::InvalidInput, &words);
            assert_fails(world.probe(rank, 0).await, ErrorKind::InvalidInput, &words);
            assert!(world.transport(rank).is_none());
        }
        assert_eq!(world.recv(1 - me.rank, 0).await.unwrap().into_payload(), "kept");
    });
}

#[test]
fn malformed_address_is_named() {
    Job::new(1).run(async |_| {
        let worker = Worker::new().unwrap();
        for address in ["", "127.0.0.1", "127.0.0.1:", "127.0.0.1:65536", "127.0.0.1:http", "[::1]"] {
            assert_fails(worker.listen(address).await, ErrorKind::InvalidInput, &[address]);
            assert_fails(worker.connect(address).await, ErrorKind::InvalidInput, &[address]);
        }
    });
}

#[test]
fn address_in_use_or_with_nobody_listening_is_named() {
    Job::new(1).run(async |_| {
        let worker = Worker::new().unwrap();
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        let (taken, (_reservation, unheard)) = (listener.local_addr(), reserve_port());
        let error = assert_fails(worker.listen(taken).await, ErrorKind::Io, &[&taken.to_string()]);
        assert_eq!(io::Error::from(error).kind(), io::ErrorKind::AddrInUse);
        let error = worker.connect(unheard).await.unwrap_err();
        assert!(error.to_string().contains(&unheard.to_string()) && error.to_string().contains("refused"), "{error}");
    });
}

#[test]
fn bad_setting_in_the_environment_is_named_with_what_it_takes() {
    for (name, value, takes) in [
        ("TAGWIRE_TRANSPORTS", "carrier-pigeon", "shm"),
        ("TAGWIRE_IO", "select", "epoll"),
        ("TAGWIRE_RECEIVE_BUDGET", "-1", "64k"),
        ("TAGWIRE_PEER_TIMEOUT", "soon", "500ms"),
        ("TAGWIRE_RANK", "7", "size 1"),
    ] {
        Job::new(1).env(name, value).run(async |_| {
            assert_fails(tagwire::init().await, ErrorKind::Config, &[name, value, takes]);
        });
    }
}

#[test]
fn pool_buffer_beyond_any_memory_is_an_error() {
    Job::new(1).run_blocking(|_| {
        let worker = Worker::new().unwrap();
        for len in [usize::MAX, usize::MAX / 2, 1 << 56] {
            assert_fails(worker.alloc(len), ErrorKind::TooLarge, &[&len.to_string()]);
        }
        assert_eq!(worker.alloc(100).unwrap().len(), 100);
    });
}
