//! Containers, sandboxes and resource limits: the library works, or says what stands in its way.

use std::{fs::File, iter, time::Duration};

use libc::{ENOSYS, EPERM, SYS_io_uring_enter, SYS_io_uring_setup, SYS_memfd_create};
use rustix::process::{Resource, Rlimit};
use tagwire::{ErrorKind, IoDriver, Transport, Worker};

use super::exchange_with_all;
use crate::harness::*;

over_transports!(
    locked_memory_and_stack_limits_change_nothing,
    tight_descriptor_limit_works_or_is_named,
    listener_rests_while_descriptors_are_used_up_and_then_recovers,
    message_beyond_the_address_space_limit_is_an_error,
);

fn assert_exchange_uses(job: Job, transport: Transport) {
    job.run_ends_and_close(async |me, end| {
        end.send(0, pattern(me.rank, MIB)).await.unwrap();
        assert_pattern(&end.recv(0).await.unwrap(), 1 - me.rank, MIB);
        assert_eq!(end.transport(), Some(transport));
    });
}

/// The harness fails any rank that prints.
#[test]
fn with_no_settings_processes_of_one_machine_share_memory_and_print_nothing() {
    assert_exchange_uses(Job::new(2), Transport::Shm);
}

#[test]
fn refused_io_uring_silently_gives_epoll() {
    for (call, errno) in [(SYS_io_uring_setup, EPERM), (SYS_io_uring_setup, ENOSYS), (SYS_io_uring_enter, EPERM)] {
        let job = Job::new(2).env("TAGWIRE_TRANSPORTS", "tcp").rank(1, |p| p.refuse(call, errno));
        job.run_world(async |me, world| {
            exchange_with_all(world).await.unwrap();
            assert!(me.rank == 0 || world.worker().io_driver() == IoDriver::Epoll);
        });
    }
}

#[test]
fn refused_memfd_silently_gives_tcp() {
    let job = Job::new(2).env("TAGWIRE_TRANSPORTS", "^verbs");
    assert_exchange_uses(job.clone().each(|p| p.refuse(SYS_memfd_create, EPERM)), Transport::Tcp);
    // Where only one end is refused, the other may still make the memory for both.
    for rank in [0, 1] {
        let job = job.clone().rank(rank, |p| p.refuse(SYS_memfd_create, ENOSYS));
        job.run_world(async |_, world| exchange_with_all(world).await.unwrap());
    }
}

#[test]
fn demanding_what_is_refused_gives_each_reason_and_a_remedy() {
    let sandbox = |p: Process| p.refuse(SYS_memfd_create, EPERM).refuse(SYS_io_uring_setup, EPERM);
    let job = Job::new(1).each(sandbox).each(|p| p.limit(Resource::Stack, large_stack()));
    job.clone().env("TAGWIRE_TRANSPORTS", "shm,verbs").env("TAGWIRE_DEVICES", "absent0").run(async |_| {
        let words = ["shm", "memfd_create", "not permitted", "verbs", "TAGWIRE_TRANSPORTS"];
        assert_fails(tagwire::init().await, ErrorKind::Unavailable, &words);
    });
    job.env("TAGWIRE_IO", "uring").run(async |_| {
        assert_fails(tagwire::init().await, ErrorKind::Unavailable, &["io_uring", "not permitted", "TAGWIRE_IO"]);
    });
}

fn large_stack() -> u64 {
    rustix::process::getrlimit(Resource::Stack).maximum.unwrap_or(u64::MAX).min(300 << 20)
}

#[test]
fn ends_with_no_transport_in_common_say_so() {
    let job = Job::new(2).rank(0, |p| p.variant(Variant::SHM)).rank(1, |p| p.variant(Variant::EPOLL));
    job.run(async |me| {
        let worker = Worker::new().unwrap();
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        me.post(&format!("address-{}", me.rank), listener.local_addr());
        let address = me.wait(&format!("address-{}", 1 - me.rank)).await;
        assert_fails(worker.connect(address).await, ErrorKind::Unavailable, &["shm", "tcp", "TAGWIRE_TRANSPORTS"]);
        me.meet().await;
    });
}

#[test]
fn shared_memory_does_not_depend_on_dev_shm() {
    if !(have_root() && have_program("unshare", "util-linux")) {
        return;
    }
    // Each runs in a mount namespace of its own.
    let tiny_and_full = "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero >/dev/shm/full";
    let absent = "mount -t tmpfs none /dev && mknod -m 666 /dev/null c 1 3";
    let probe = in_parent(|| Process::default().command("unshare").args(["-m", "sh", "-c", absent]).output().unwrap());
    if probe.is_some_and(|output| !output.status.success()) {
        return left_out("the right to mount file systems");
    }
    for mounts in [tiny_and_full, absent] {
        let script = format!("{mounts} && exec \"$@\"");
        let job = Job::new(2).each(|p| p.prefix(["unshare", "-m", "sh", "-c", &script, "sh"]).unprivileged());
        assert_exchange_uses(job, Transport::Shm);
    }
}

fn locked_memory_and_stack_limits_change_nothing(variant: Variant) {
    for (locked, stack) in [(64 << 10, large_stack()), (0, 256 << 10)] {
        let limits = |p: Process| p.unprivileged().limit(Resource::Memlock, locked).limit(Resource::Stack, stack);
        // An io_uring counts as locked memory, so the choice of driver has to be free.
        let job = Job::new(2).variant(variant).each(limits);
        let job = if variant == Variant::URING { job.each(|p| p.unset("TAGWIRE_IO")) } else { job };
        // With no locked memory at all, verbs has to give way to TCP.
        let is_verbs = variant.transport() == Transport::Verbs;
        let job = if is_verbs && locked == 0 { job.env("TAGWIRE_TRANSPORTS", "^shm") } else { job };
        job.run_world(async |_, world| exchange_with_all(world).await.unwrap());
    }
}

fn tight_descriptor_limit_works_or_is_named(variant: Variant) {
    let limited = |p: Process| p.unprivileged().limit(Resource::Nofile, 32);
    Job::new(3).variant(variant).each(limited).run_world(async |_, world| exchange_with_all(world).await.unwrap());

    // Whichever call meets the limit, from making the worker to the nth connection, must name it.
    Job::new(2).variant(variant).each(Process::unprivileged).rank(1, limited).run(async |me| {
        if me.rank == 0 {
            let listener = Worker::new().unwrap().listen("127.0.0.1:0").await.unwrap();
            me.post("address", listener.local_addr());
            tokio::spawn(async move {
                let mut peers = Vec::new();
                loop {
                    peers.push(listener.accept().await.unwrap());
                }
            });
            return drop(me.wait("done").await);
        }
        let address = me.wait("address").await;
        // Dropped workers free their descriptors a little later, and the last note needs one at once.
        let kept_for_the_note = File::open("/dev/null").unwrap();
        for spare in 0..16 {
            let mut hoard = all_free_descriptors();
            hoard.truncate(hoard.len().saturating_sub(spare));
            let attempt = async {
                let (worker, mut peers) = (Worker::new()?, Vec::new());
                while peers.len() < 32 {
                    peers.push(worker.connect(&address).await?);
                }
                tagwire::Result::Ok(())
            };
            let error: tagwire::Error = attempt.await.expect_err("32 connections fitted in 32 descriptors");
            assert!(error.to_string().contains("ulimit -n"), "with {spare} to spare: {error}");
        }
        drop(kept_for_the_note);
        me.post("done", "");
    });
}

fn all_free_descriptors() -> Vec<File> {
    iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn listener_rests_while_descriptors_are_used_up_and_then_recovers(variant: Variant) {
    let job = Job::new(2).variant(variant).each(Process::unprivileged);
    job.rank(0, |p| p.limit(Resource::Nofile, 32)).run(async |me| {
        let worker = Worker::new().unwrap();
        let peer = if me.rank == 0 {
            let listener = worker.listen("127.0.0.1:0").await.unwrap();
            me.post("address", listener.local_addr());
            let hoard = all_free_descriptors();
            // Unlike a note, a folder takes no descriptor to make.
            std::fs::create_dir(me.folder.join("used-up")).unwrap();
            tokio::time::sleep(Duration::from_millis(30)).await;
            assert_idle().await;
            drop(hoard);
            listener.accept().await.unwrap()
        } else {
            while !me.folder.join("used-up").exists() {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            // A shortage that lasts is told to the dialer, and on a slow machine this one does.
            loop {
                match worker.connect(me.wait("address").await).await {
                    Ok(peer) => break peer,
                    refused => _ = assert_fails(refused, ErrorKind::Io, &["the listening end", "ulimit -n"]),
                }
            }
        };
        peer.send(0, "hello").await.unwrap();
        assert_eq!(peer.recv(0).await.unwrap().into_payload(), "hello");
        peer.close().await.unwrap();
    });
}

fn message_beyond_the_address_space_limit_is_an_error(variant: Variant) {
    Job::new(2).variant(variant).each(Process::unprivileged).run_world(async |me, world| {
        exchange_with_all(world).await.unwrap();
        if me.rank == 0 {
            let huge = tagwire::Payload::from_segments(vec![bytes::Bytes::from(pattern(0, MIB)); 2048]);
            let huge = world.send(1, 1, huge);
            exchange_with_all(world).await.unwrap();
            assert_fails(huge.await, ErrorKind::Closed, &[]);
        } else {
            let cap = Some((own_memory("VmSize") + 512 * MIB) as u64);
            rustix::process::setrlimit(Resource::As, Rlimit { current: cap, maximum: cap }).unwrap();
            assert_fails(world.recv(0, 1).await, ErrorKind::TooLarge, &["ulimit -v"]);
            assert_fails(world.recv_into(0, 1, Vec::<u8>::new()).await, ErrorKind::TooLarge, &["ulimit -v"]);
            assert_fails(world.recv_into(0, 1, bytes::BytesMut::new()).await, ErrorKind::TooLarge, &["ulimit -v"]);
            exchange_with_all(world).await.unwrap();
        }
    });
}

#[test]
fn a_failed_scope_or_a_put_in_segments_that_has_no_memory_for_its_copy_does_not_abort() {
    const LEN: usize = 256 * MIB;
    Job::new(2).variant(Variant::EPOLL).each(Process::unprivileged).run_world(async |me, world| {
        let window = world.window(LEN).await.unwrap();
        if me.rank == 0 {
            let (long, segment) = (vec![7u8; LEN], bytes::Bytes::from(pattern(0, MIB)));
            let cap = Some((own_memory("VmSize") + LEN / 2) as u64);
            rustix::process::setrlimit(Resource::As, Rlimit { current: cap, maximum: cap }).unwrap();
            let put = window.put(1, 0, tagwire::Payload::from_segments(vec![segment; LEN / MIB]));
            assert_fails(put.await, ErrorKind::TooLarge, &["ulimit -v"]);
            let outcome = world.scope(|scope| [1, 2].into_iter().for_each(|to| scope.send(to, 0, &long)));
            assert_fails(outcome, ErrorKind::InvalidInput, &["rank 2"]);
        } else {
            assert!(world.recv(0, 0).await.unwrap().into_payload() == vec![7u8; LEN]);
        }
        window.close().await.unwrap();
    });
}
