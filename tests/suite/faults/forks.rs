//! A forked child gets errors from what it has inherited, and harms nobody.

use std::{fs, panic, thread, time::Duration};

use futures::{FutureExt, executor::block_on};
use tagwire::{ErrorKind, Op, Result, Worker};

use super::exchange_with_all;
use crate::harness::*;

over_transports!(forked_child_gets_errors_and_leaves_its_parent_unharmed, forked_child_hides_no_death);

/// Returns the child's id in the parent. The child ends with status 0 unless `body` panics.
fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child runs only the library, which is under test, and the allocator, which allows it.
    match unsafe { libc::fork() } {
        0 => {
            let status = panic::catch_unwind(panic::AssertUnwindSafe(body)).is_err().into();
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(status) }
        }
        child => child,
    }
}

fn assert_succeeds(child: libc::pid_t) {
    let mut status = -1;
    // SAFETY: it writes only the status.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}

fn assert_refused<T>(operation: impl Future<Output = Result<T>>) {
    assert_fails(operation.now_or_never().expect("it fails at once"), ErrorKind::InvalidInput, &["forked"]);
}

fn forked_child_gets_errors_and_leaves_its_parent_unharmed(variant: Variant) {
    Job::new(2).variant(variant).run_blocking(|me| {
        let (worker, other) = (Worker::new().unwrap(), 1 - me.rank);
        let world = block_on(worker.join_job()).unwrap();
        let listener = block_on(worker.listen("127.0.0.1:0")).unwrap();
        let filled = |seed| {
            let mut buffer = worker.alloc(MIB).unwrap();
            buffer.copy_from_slice(&pattern(seed, MIB));
            buffer
        };
        let (sent, view) = block_on(async { futures::join!(world.send(other, 1, filled(1)), world.recv(other, 1)) });
        sent.unwrap();
        let mut all = Some((world.recv(other, 2), view.unwrap(), filled(2), listener, world, worker));
        let child = fork(|| {
            let (pending, view, buffer, listener, world, worker) = all.take().unwrap();
            assert_refused(pending);
            assert_refused(world.send(other, 2, "from the child"));
            assert_refused(world.recv(other, 0));
            assert_refused(world.all_reduce(vec![1], Op::Sum));
            assert_refused(listener.accept());
            assert_refused(worker.connect(listener.local_addr()));
            assert_refused(async { worker.alloc(MIB) });
            assert_refused(world.close());
            assert!(worker.stats().connections > 0);
            drop((view, buffer, listener, world, worker));
            Worker::new().unwrap().alloc(MIB).unwrap().fill(1);
        });
        assert_succeeds(child);
        let (pending, view, buffer, _listener, world, worker) = all.unwrap();
        block_on(async {
            world.barrier().await.unwrap();
            // If the child had given the view back, this would overwrite the other rank's.
            worker.alloc(MIB).unwrap().fill(0);
            let (sent, received) = futures::join!(world.send(other, 2, buffer), pending);
            sent.unwrap();
            assert_pattern(&received.unwrap(), 2, MIB);
            exchange_with_all(&world).await.unwrap();
            assert_pattern(&view, 1, MIB);
            world.close().await.unwrap();
        });
    });
}

fn forked_child_hides_no_death(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_PEER_TIMEOUT", "10h").rank(1, Process::is_killed).run(async |me| {
        let world = tagwire::init().await.unwrap();
        exchange_with_all(&world).await.unwrap();
        me.meet().await;
        if me.rank == 1 {
            // It outlives this rank, and ends when the other has noticed or the harness removes the job's folder.
            fork(|| {
                while me.peek("noticed").is_none() && fs::exists(&me.folder).unwrap() {
                    thread::sleep(Duration::from_millis(20));
                }
            });
            me.die();
        }
        assert_fails(world.recv(1, 9).await, ErrorKind::PeerLost, &["rank 1"]);
        me.post("noticed", "");
    });
}

#[test]
fn forked_child_cannot_reach_a_window() {
    Job::new(2).run_blocking(|me| {
        let world = block_on(tagwire::init()).unwrap();
        let window = block_on(world.window(8)).unwrap();
        assert_succeeds(fork(|| (0..2).for_each(|rank| assert_refused(window.fetch_add(rank, 0, 1)))));
        block_on(world.barrier()).unwrap();
        assert_eq!(block_on(window.fetch_add(me.rank, 0, 0)).unwrap(), 0);
        block_on(async { futures::try_join!(window.close(), world.close()) }).unwrap();
    });
}
