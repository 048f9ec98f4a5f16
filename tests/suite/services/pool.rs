//! Buffers from `Worker::alloc`, and views of them.

use std::fs::{self, File};

use rustix::process::Resource;
use tagwire::{Buffer, ErrorKind, Worker};

use super::until;
use crate::harness::{Job, KIB, MIB, Variant, assert_fails, assert_pattern, over_variants, pattern};

over_variants!(pool_buffers_arrive_whole_however_they_travel);

pub(super) fn filled(worker: &Worker, seed: usize, len: usize) -> Buffer {
    let mut buffer = worker.alloc(len).unwrap();
    buffer.copy_from_slice(&pattern(seed, len));
    buffer
}

/// Whether the kernel says that `bytes` lie in shared memory that this process cannot write.
pub(super) fn is_view(bytes: &[u8]) -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().lines().any(|line| {
        let mut fields = line.split([' ', '-']).map(|field| usize::from_str_radix(field, 16));
        let range = fields.next().unwrap().unwrap()..fields.next().unwrap().unwrap();
        range.contains(&bytes.as_ptr().addr()) && line.contains(" r--s ")
    })
}

fn pool_buffers_arrive_whole_however_they_travel(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        for len in [0, 1, 4 * KIB, 100 * KIB, 3 * MIB + 1] {
            let mut longer = filled(end.worker(), me.rank, len + 10);
            longer.truncate(len);
            let sends = [end.send(0, filled(end.worker(), me.rank, len)), end.send(1, longer)];
            assert_pattern(&end.recv_into(1, Vec::new()).await.unwrap(), 1 - me.rank, len);
            assert_pattern(&end.recv(0).await.unwrap(), 1 - me.rank, len);
            futures::future::try_join_all(sends).await.unwrap();
        }
    });
}

#[test]
fn peers_get_views_only_if_both_ask() {
    Job::new(2).variant(Variant::SHM).run(async |me| {
        for asks in [[true, true], [true, false], [false, false]] {
            let worker = Worker::builder().shared_views(asks[me.rank]).build().unwrap();
            let peer = me.connect_pair(&worker).await;
            let ((), message) = tokio::try_join!(peer.send(0, filled(&worker, 1, MIB)), peer.recv(0)).unwrap();
            assert_pattern(&message, 1, MIB);
            let trusted = asks == [true, true];
            assert_eq!((is_view(&message), peer.stats().received.zero_copy), (trusted, trusted.into()));
            peer.close().await.unwrap();
        }
    });
}

#[test]
fn a_held_view_keeps_its_bytes_and_a_dropped_one_frees_its_buffer() {
    Job::new(2).variant(Variant::SHM).run_world(async |me, world| {
        if me.rank == 0 {
            let first = filled(world.worker(), 0, MIB);
            let start = first.as_ptr();
            world.send(1, 0, first).await.unwrap();
            for seed in 1..50 {
                let buffer = filled(world.worker(), seed, MIB);
                assert_ne!(buffer.as_ptr(), start);
                world.send_sync(1, 0, buffer).await.unwrap();
            }
            assert!(world.worker().stats().pool_bytes <= 8 * MIB);
            me.wait("dropped").await;
            let all: Vec<_> = (0..8).map(|_| world.worker().alloc(MIB).unwrap()).collect();
            assert!(all.iter().any(|buffer| buffer.as_ptr() == start));
            me.post("reused", "");
        } else {
            let held = world.recv(0, 0).await.unwrap();
            for seed in 1..50 {
                assert_pattern(&world.recv(0, 0).await.unwrap(), seed, MIB);
            }
            assert!(is_view(&held));
            assert_pattern(&held, 0, MIB);
            drop(held);
            me.post("dropped", "");
            me.wait("reused").await;
        }
    });
}

#[test]
fn a_view_outlives_its_sender_and_both_workers() {
    Job::new(2).variant(Variant::SHM).rank(1, |rank| rank.is_killed()).run(async |me| {
        let world = tagwire::init().await.unwrap();
        if me.rank == 1 {
            world.send(0, 0, filled(world.worker(), 3, 2 * MIB)).await.unwrap();
            me.die();
        }
        let view = world.recv(1, 0).await.unwrap();
        assert_fails(world.recv(1, 0).await, ErrorKind::PeerLost, &[]);
        drop(world);
        assert!(is_view(&view));
        assert_pattern(&view, 3, 2 * MIB);
    });
}

#[test]
fn a_buffer_held_beyond_its_connection_is_neither_reused_nor_kept_for_ever() {
    Job::new(2).variant(Variant::SHM).run(async |me| {
        let worker = Worker::builder().shared_views(true).build().unwrap();
        let peer = me.connect_pair(&worker).await;
        if me.rank == 0 {
            peer.send(0, filled(&worker, 5, MIB)).await.unwrap();
            let others: Vec<_> = (0..4).map(|_| filled(&worker, 6, MIB)).collect();
            let mapped = worker.stats().pool_bytes;
            drop(others);
            peer.close().await.unwrap();
            drop(filled(&worker, 7, MIB));
            until(|| worker.stats().pool_bytes < mapped).await;
            me.post("overwritten", "");
        } else {
            let view = peer.recv(0).await.unwrap();
            me.wait("overwritten").await;
            assert!(is_view(&view));
            assert_pattern(&view, 5, MIB);
        }
    });
}

#[test]
fn a_receiver_without_descriptors_gets_a_copy_and_later_views_again() {
    Job::new(2).variant(Variant::SHM).rank(1, |rank| rank.limit(Resource::Nofile, 64)).run_world(async |me, world| {
        world.barrier().await.unwrap();
        for short_of_descriptors in [true, false] {
            if me.rank == 0 {
                world.recv(1, 0).await.unwrap();
                world.send(1, 0, filled(world.worker(), 1, MIB)).await.unwrap();
            } else {
                let open = || File::open("/dev/null").ok().filter(|_| short_of_descriptors);
                let hoard: Vec<_> = std::iter::from_fn(open).collect();
                world.send(0, 0, "ready").await.unwrap();
                let message = world.recv(0, 0).await.unwrap();
                drop(hoard);
                assert_pattern(&message, 1, MIB);
                assert_eq!(is_view(&message), !short_of_descriptors);
            }
        }
    });
}

#[test]
fn alloc_works_where_shared_memory_is_refused() {
    Job::new(2).each(|rank| rank.refuse(libc::SYS_memfd_create, libc::EPERM)).run_world(async |me, world| {
        let (other, buffer) = (1 - me.rank, filled(world.worker(), me.rank, MIB));
        let ((), message) = tokio::try_join!(world.send(other, 0, buffer), world.recv(other, 0)).unwrap();
        assert_pattern(&message, other, MIB);
        assert_eq!(world.worker().stats().pool_bytes, 0);
    });
}

#[test]
fn collectives_take_pool_buffers() {
    Job::new(3).run_world(async |me, world| {
        let parts = world.all_gather(filled(world.worker(), me.rank, MIB)).await.unwrap();
        parts.iter().enumerate().for_each(|(rank, part)| assert_pattern(part, rank, MIB));
        let own = (0..3).map(|to| filled(world.worker(), 3 * me.rank + to, MIB)).collect();
        let parts = world.all_to_all(own).await.unwrap();
        parts.iter().enumerate().for_each(|(from, part)| assert_pattern(part, 3 * from + me.rank, MIB));
    });
}
