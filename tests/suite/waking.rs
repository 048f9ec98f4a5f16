//! Which thread wakes a sleeping receiver, and what happens when woken tasks do not run.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::{future::poll_fn, panic, thread, time::Duration};

use futures::FutureExt;
use tagwire::{Group, Transport, Worker};
use tokio::runtime::Builder;

use crate::harness::*;

const MESSAGES: usize = 60;

/// Notes whether the library's own thread has called it.
struct Witness(Waker, Arc<Mutex<bool>>);

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        *self.1.lock().unwrap() = thread::current().name() == Some("tagwire-driver");
        self.0.wake_by_ref();
    }
}

/// Rank 0 sends each message after a pause. Returns for how many rank 1 was woken by way of the library's thread.
async fn count_detours(world: &Group) -> usize {
    let mut detours = 0;
    for _ in 0..MESSAGES {
        if world.rank() == 0 {
            world.recv(1, 0).await.unwrap();
            thread::sleep(Duration::from_millis(3));
            world.send(1, 0, "").await.unwrap();
            continue;
        }
        world.send(0, 0, "").await.unwrap();
        let (mut receive, is_detour) = (world.recv(0, 0), Arc::new(Mutex::new(false)));
        let witness = |cx: &Context<'_>| Waker::from(Arc::new(Witness(cx.waker().clone(), is_detour.clone())));
        poll_fn(|cx| receive.poll_unpin(&mut Context::from_waker(&witness(cx)))).await.unwrap();
        detours += usize::from(*is_detour.lock().unwrap());
    }
    detours
}

fn runtime_with_an_io_driver_is_woken_directly(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_SPIN", "never").run_world(async |_, world| {
        let detours = count_detours(world).await;
        // An emulator makes every pause so long that the thread listens too.
        assert!(detours < MESSAGES / 2 || is_emulated(), "{detours} of {MESSAGES} messages woke two threads");
    });
}

fn worker_goes_on_while_the_runtime_that_listens_is_blocked(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_SPIN", "never").run_world(async |me, world| {
        count_detours(world).await;
        if me.rank == 0 {
            me.wait("blocked").await;
            world.send_sync(1, 1, pattern(1, MIB)).await.unwrap();
            me.post("sent", "");
        } else {
            let receive = world.recv(0, 1);
            tokio::time::sleep(Duration::from_millis(1)).await;
            me.post("blocked", "");
            me.wait_blocking("sent");
            assert_pattern(&receive.await.unwrap(), 1, MIB);
        }
    });
}

/// There the listener sleeps on while the task that it has woken runs, so that task's next call has to rouse it.
fn tasks_on_a_runtime_of_several_threads_get_all_answers_without_spinning(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_SPIN", "never").run_blocking(|_| {
        let exchange = |world: Group, tag: u64| async move {
            for round in 0..MESSAGES {
                let (other, len) = (1 - world.rank(), [0, 100, 100_000][round % 3]);
                if world.rank() == 0 {
                    tokio::time::sleep(Duration::from_millis(tag)).await;
                    world.send(other, tag, pattern(round, len)).await.unwrap();
                }
                let message = world.recv(other, tag).await.unwrap();
                assert_pattern(&message, round, len);
                if world.rank() == 1 {
                    world.send(other, tag, pattern(round, len)).await.unwrap();
                }
            }
        };
        Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap().block_on(async {
            let world = tagwire::init().await.unwrap();
            let tasks = (1..4).map(|tag| tokio::spawn(exchange(world.clone(), tag)));
            futures::future::try_join_all(tasks).await.unwrap();
            world.close().await.unwrap();
        });
    });
}

over_transports!(
    runtime_with_an_io_driver_is_woken_directly,
    worker_goes_on_while_the_runtime_that_listens_is_blocked,
    tasks_on_a_runtime_of_several_threads_get_all_answers_without_spinning
);

#[test]
fn runtime_without_an_io_driver_is_woken_by_the_thread_and_the_panic_hook_hears_nothing() {
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    Job::new(2).env("TAGWIRE_SPIN", "never").run_blocking(|me| {
        let original = panic::take_hook();
        panic::set_hook(Box::new(|_| _ = PANICS.fetch_add(1, Relaxed)));
        let detours = Builder::new_current_thread().build().unwrap().block_on(async {
            let world = tagwire::init().await.unwrap();
            let detours = count_detours(&world).await;
            world.close().await.unwrap();
            detours
        });
        panic::catch_unwind(|| panic!("for the hook")).unwrap_err();
        panic::set_hook(original);
        assert_eq!(PANICS.load(Relaxed), 1);
        assert!(me.rank == 0 || detours > MESSAGES / 4, "the thread woke the task only {detours} times");
    });
}

/// Sends over TCP wait for those of the other woken tasks, to leave in one batch.
#[test]
fn send_leaves_though_the_futures_woken_before_it_are_never_polled() {
    Job::new(2).run(async |me| {
        let peer = me.connect_pair(&Worker::builder().transports([Transport::Tcp]).build().unwrap()).await;
        let mut ignored: Vec<_> = (0..50).map(|_| peer.recv(1)).collect();
        ignored.iter_mut().for_each(|receive| assert!(receive.now_or_never().is_none()));
        me.meet().await;
        futures::future::try_join_all((0..50).map(|_| peer.send(1, ""))).await.unwrap();
        for _ in 0..100 {
            peer.send(2, "").await.unwrap();
            peer.recv(2).await.unwrap();
        }
        peer.close().await.unwrap();
    });
}
