//! The program's own signals, threads and children do not disturb the library, nor it them.

use std::{
    fs, mem,
    process::{Command, Stdio},
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use futures::{FutureExt, executor::block_on, future::try_join};
use tagwire::{ErrorKind, Worker};

use super::exchange_with_all;
use crate::harness::*;

over_transports!(
    process_wide_settings_stay_as_they_were,
    signals_that_interrupt_system_calls_do_no_harm,
    operations_outlive_the_threads_that_started_them,
    child_process_inherits_nothing_and_hides_no_death,
    writing_to_the_dead_raises_no_sigpipe,
    dropped_worker_leaves_no_thread_or_descriptor,
);

fn process_wide_settings_stay_as_they_were(variant: Variant) {
    let settings = || {
        let status = ["SigIgn", "SigCgt", "SigBlk", "Umask", "Cpus_allowed"].map(own_status);
        (status, fs::read_to_string("/proc/self/limits").unwrap(), std::env::vars_os().collect::<Vec<_>>())
    };
    Job::new(2).variant(variant).run_blocking(|_| {
        let before = settings();
        block_on(async {
            let world = tagwire::init().await.unwrap();
            exchange_with_all(&world).await.unwrap();
            let after = settings();
            assert_eq!((after.0, after.1), (before.0, before.1));
            assert!(after.2 == before.2, "the environment changed");
            world.close().await.unwrap();
        });
    });
}

fn signals_that_interrupt_system_calls_do_no_harm(variant: Variant) {
    static CAUGHT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    Job::new(2).variant(variant).run(async |_| {
        // SAFETY: the handler only touches an atomic. With no flags, and so no SA_RESTART, calls fail with EINTR.
        unsafe {
            let action = libc::sigaction { sa_sigaction: count as *const () as usize, ..mem::zeroed() };
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut()), 0);
        }
        thread::spawn(|| {
            loop {
                for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
                    let task: libc::pid_t = task.file_name().to_str().unwrap().parse().unwrap();
                    // SAFETY: a system call on numbers, which reaches only this process's threads.
                    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), task, libc::SIGUSR1) };
                }
                thread::sleep(Duration::from_micros(300));
            }
        });
        let world = tagwire::init().await.unwrap();
        for _ in 0..10 {
            let caught = CAUGHT.load(Relaxed);
            exchange_with_all(&world).await.unwrap();
            while CAUGHT.load(Relaxed) == caught {
                tokio::task::yield_now().await;
            }
        }
        world.close().await.unwrap();
    });
}

fn operations_outlive_the_threads_that_started_them(variant: Variant) {
    fn in_new_thread<T: Send>(action: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| scope.spawn(action).join().unwrap())
    }
    Job::new(2).variant(variant).run_blocking(|me| {
        let (world, other) = (in_new_thread(|| block_on(tagwire::init())).unwrap(), 1 - me.rank);
        for size in [8, 3 * MIB, 100 * KIB].repeat(3) {
            let mut both = in_new_thread(|| try_join(world.send(other, 0, pattern(size, size)), world.recv(other, 0)));
            let result =
                in_new_thread(|| (&mut both).now_or_never()).unwrap_or_else(|| in_new_thread(|| block_on(both)));
            assert_pattern(&result.unwrap().1, size, size);
        }
        in_new_thread(|| block_on(world.close())).unwrap();
    });
}

fn child_process_inherits_nothing_and_hides_no_death(variant: Variant) {
    let inherited = || Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
    Job::new(2).variant(variant).env("TAGWIRE_PEER_TIMEOUT", "10h").rank(1, Process::is_killed).run(async |me| {
        let before = inherited();
        let world = tagwire::init().await.unwrap();
        let _listener = world.worker().listen("127.0.0.1:0").await.unwrap();
        let _buffer = world.worker().alloc(MIB).unwrap();
        exchange_with_all(&world).await.unwrap();
        assert_eq!(String::from_utf8(inherited()), String::from_utf8(before));
        exchange_with_all(&world).await.unwrap();
        me.meet().await;
        if me.rank == 1 {
            // It outlives this rank, and ends when the harness removes the job's folder.
            let mut orphan = Command::new("sh");
            orphan.args(["-c", "while [ -d \"$0\" ]; do sleep 0.1; done"]).arg(&me.folder).stdin(Stdio::null());
            mem::forget(orphan.spawn().unwrap());
            me.die();
        }
        assert_fails(world.recv(1, 9).await, ErrorKind::PeerLost, &["rank 1"]);
    });
}

/// Rust programs ignore SIGPIPE, but command-line tools often bring it back.
fn writing_to_the_dead_raises_no_sigpipe(variant: Variant) {
    Job::new(2).variant(variant).rank(1, Process::is_killed).run_ends(async |me, end| {
        // SAFETY: this installs no handler, only the default action.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        if me.rank == 1 {
            end.recv(0).await.unwrap();
            me.die();
        }
        let mut result = Ok(());
        while result.is_ok() {
            result = end.send(0, pattern(0, 100)).await;
            thread::sleep(Duration::from_millis(1));
        }
        end.assert_blames_other(result, ErrorKind::PeerLost);
    });
}

fn dropped_worker_leaves_no_thread_or_descriptor(variant: Variant) {
    let held = || ["/proc/self/task", "/proc/self/fd"].map(|folder| fs::read_dir(folder).unwrap().count());
    Job::new(2).variant(variant).run(async |me| {
        let before = held();
        {
            let worker = Worker::new().unwrap();
            let (world, peer) = (worker.join_job().await.unwrap(), me.connect_pair(&worker).await);
            exchange_with_all(&world).await.unwrap();
            world.close().await.unwrap();
            peer.close().await.unwrap();
        }
        // Whatever is never released ends in the guard against hangs.
        while held() != before {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    });
}
