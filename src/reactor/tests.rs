//! Whole workers, under panics and foreign code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, RawWaker, RawWakerVTable, Wake, Waker};
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::{Bytes, ErrorKind, Peer, Worker};

const PATIENCE: Duration = Duration::from_secs(20);

/// A worker, its peer, and the other end of that.
async fn pair() -> (Worker, Peer, Peer) {
    let worker = || Worker::builder().shared_views(true).build().unwrap();
    let (near, listener) = (worker(), worker().listen("127.0.0.1:0").await.unwrap());
    let peer = near.connect(listener.local_addr()).await.unwrap();
    (near, peer, listener.accept().await.unwrap())
}

async fn until(mut condition: impl FnMut() -> bool) {
    let watch = async {
        while !condition() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(PATIENCE, watch).await.expect("the condition never held");
}

async fn assert_works(near: &Peer, far: &Peer) {
    let receive = near.recv(99);
    far.send(99, "still here").await.unwrap();
    assert_eq!(timeout(PATIENCE, receive).await.unwrap().unwrap().payload, "still here");
}

/// Runs its function when it is dropped.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl<F: FnMut()> AsRef<[u8]> for OnDrop<F> {
    fn as_ref(&self) -> &[u8] {
        &[7; 100]
    }
}

#[tokio::test]
async fn a_panic_under_the_lock_fails_every_operation_and_link_and_ends_the_thread() {
    let (worker, near, far) = pair().await;
    let parked = [tokio::spawn(near.recv(1)), tokio::spawn(near.recv(2))];
    let unmatched = tokio::spawn(near.send_sync(3, "x"));
    sleep(Duration::from_millis(50)).await;

    catch_unwind(AssertUnwindSafe(|| worker.reactor().enter(|_| panic!("a bug")))).unwrap_err();

    let mut errors = vec![timeout(PATIENCE, unmatched).await.unwrap().unwrap().unwrap_err()];
    for receive in parked {
        errors.push(timeout(PATIENCE, receive).await.unwrap().unwrap().unwrap_err());
    }
    errors.extend([near.send(1, "x").await.unwrap_err(), near.recv(1).await.unwrap_err()]);
    errors.push(near.close().await.unwrap_err());
    for error in errors {
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("internal panic"), "{error}");
    }
    assert_eq!(timeout(PATIENCE, far.recv(1)).await.unwrap().unwrap_err().kind(), ErrorKind::PeerLost);
    let reactor = Arc::downgrade(worker.reactor());
    drop((worker, near));
    until(|| reactor.strong_count() == 0).await;
}

#[tokio::test]
async fn a_lock_that_is_taken_while_unwinding_poisons_nothing() {
    let (_worker, near, far) = pair().await;
    let fails = || {
        let _withdrawn_while_unwinding = near.recv(1);
        panic!("the user's own");
    };
    catch_unwind(AssertUnwindSafe(fails)).unwrap_err();
    assert_works(&near, &far).await;
}

#[tokio::test]
async fn a_destructor_that_panics_harms_nothing_else() {
    let (_worker, near, far) = pair().await;
    let alive = Arc::new(());
    let bomb = |witness: Arc<()>| Bytes::from_owner(OnDrop(move || panic!("a destructor, with {witness:?}")));
    let sends = [(); 3].map(|()| near.send_sync(1, bomb(alive.clone())));
    for send in sends {
        assert_eq!(far.recv(1).await.unwrap().payload, [7; 100][..]);
        timeout(PATIENCE, send).await.unwrap().unwrap();
    }
    until(|| Arc::strong_count(&alive) == 1).await;
    assert_works(&near, &far).await;
}

#[tokio::test]
async fn a_waker_that_panics_keeps_no_other_from_being_woken() {
    struct Bomb;
    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {
            panic!("a waker");
        }
    }
    let (_worker, near, far) = pair().await;
    let mut first = pin!(near.recv(1));
    assert!(first.as_mut().poll(&mut Context::from_waker(&Arc::new(Bomb).into())).is_pending());
    let second = tokio::spawn(near.recv(1));
    sleep(Duration::from_millis(20)).await;
    tokio::try_join!(far.send(1, "first"), far.send(1, "second")).unwrap();
    assert_eq!(timeout(PATIENCE, second).await.unwrap().unwrap().unwrap().payload, "second");
    assert_eq!(first.await.unwrap().payload, "first");
}

#[tokio::test]
async fn a_wakers_clone_may_use_the_worker_and_a_result_that_comes_meanwhile_is_seen() {
    type Hook<'a> = &'a (dyn Fn() + Sync);
    static VTABLE: RawWakerVTable = RawWakerVTable::new(clone, drop, drop, drop);
    fn clone(hook: *const ()) -> RawWaker {
        // SAFETY: it points to the hook below, which outlives the one poll that clones the waker.
        unsafe { (*hook.cast::<Hook<'_>>())() };
        RawWaker::new(hook, &VTABLE)
    }
    let (worker, near, far) = pair().await;
    let hook: Hook<'_> = &|| {
        futures::executor::block_on(far.send(1, "x")).unwrap();
        while !worker.snapshot().waiting.is_empty() {}
    };
    // SAFETY: the functions of the table only call the hook, which any thread may.
    let waker = unsafe { Waker::new((&raw const hook).cast(), &VTABLE) };
    let mut receive = pin!(tokio::task::coop::unconstrained(near.recv(1)));
    // A poll may yield before it comes to park.
    assert!((0..2).any(|_| receive.as_mut().poll(&mut Context::from_waker(&waker)).is_ready()));
}

#[tokio::test]
async fn operations_that_are_ready_let_other_tasks_run() {
    let (_worker, near, far) = pair().await;
    let has_budget = tokio::task::coop::has_budget_remaining;
    for _ in 0..300 {
        drop(far.send(1, "x"));
    }
    assert_works(&near, &far).await;
    let (mut after_sends, mut after_receives) = (Vec::new(), Vec::new());
    for _ in 0..300 {
        near.send(1, "x").await.unwrap();
        after_sends.push(has_budget());
    }
    for _ in 0..300 {
        near.recv(1).await.unwrap();
        after_receives.push(has_budget());
    }
    assert!(after_sends.contains(&false) && after_receives.contains(&false));
}

#[tokio::test]
async fn the_pool_shrinks_after_buffers_that_were_never_sent() {
    let worker = Worker::new().unwrap();
    drop([(); 32].map(|()| worker.alloc(4 << 20).unwrap()));
    assert!(worker.stats().pool_bytes >= 128 << 20);
    until(|| worker.stats().pool_bytes <= 32 << 20).await;
}

#[tokio::test]
async fn the_pool_shrinks_when_views_are_dropped_long_after_the_last_traffic() {
    let (worker, near, far) = pair().await;
    let mut views = Vec::new();
    for _ in 0..32 {
        views.push(tokio::try_join!(near.send(1, worker.alloc(4 << 20).unwrap()), far.recv(1)).unwrap());
    }
    sleep(Duration::from_millis(1500)).await;
    assert!(worker.stats().pool_bytes >= 128 << 20);
    drop(views);
    until(|| worker.stats().pool_bytes <= 32 << 20).await;
}
