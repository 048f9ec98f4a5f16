//! A worker outlives panics in the program's own code, and limits on memory and descriptors.

use std::{
    panic::resume_unwind,
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    task::{Context, Wake, Waker},
    time::Duration,
};

use futures::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tagwire::{Bytes, Peer, Worker};

use crate::harness::*;

/// Says whether it has gone off. It panics past the panic hook, which would print.
#[derive(Default)]
struct Trap(AtomicBool);

impl Trap {
    fn go_off(&self) {
        self.0.store(true, SeqCst);
        resume_unwind(Box::new("the trap went off"));
    }

    async fn gone_off(&self) {
        eventually("the trap goes off", until(|| self.0.load(SeqCst))).await;
    }
}

impl Wake for Trap {
    fn wake(self: Arc<Self>) {
        self.go_off();
    }
}

struct TrappedPayload(Vec<u8>, Arc<Trap>);

impl AsRef<[u8]> for TrappedPayload {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for TrappedPayload {
    fn drop(&mut self) {
        self.1.go_off();
    }
}

/// Runs `body` with background work done by a task and by the worker's thread. Then rank 0 must still be woken.
fn assert_worker_survives(body: impl AsyncFn(&Rank, &Peer)) {
    for driver_thread in [false, true] {
        Job::new(2).run(async |me| {
            let peer = me.connect_pair(&Worker::builder().driver_thread(driver_thread).build().unwrap()).await;
            body(&me, &peer).await;
            for length in [8, MIB] {
                if me.rank == 0 {
                    let receive = tokio::spawn(peer.recv(9));
                    me.meet().await;
                    assert_pattern(&eventually("a later message comes", receive).await.unwrap().unwrap(), 9, length);
                } else {
                    me.meet().await;
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    peer.send(9, pattern(9, length)).await.unwrap();
                }
            }
            eventually("the peer is closed", peer.close()).await.unwrap();
        });
    }
}

#[test]
fn panic_in_the_destructor_of_a_payload_is_contained() {
    assert_worker_survives(async |me, peer| {
        if me.rank == 0 {
            let trap = Arc::new(Trap::default());
            drop(peer.send_sync(0, Bytes::from_owner(TrappedPayload(pattern(0, MIB), trap.clone()))));
            me.post("sent", "");
            trap.gone_off().await;
        } else {
            me.wait("sent").await;
            assert_pattern(&eventually("the message comes", peer.recv(0)).await.unwrap(), 0, MIB);
        }
    });
}

#[test]
fn panic_in_a_waker_is_contained_and_keeps_no_other_task_asleep() {
    assert_worker_survives(async |me, peer| {
        if me.rank == 0 {
            let (trap, mut trapped) = (Arc::new(Trap::default()), peer.recv(1));
            let neighbours = [0, 2].map(|tag| tokio::spawn(peer.recv(tag)));
            tokio::task::yield_now().await;
            assert!(trapped.poll_unpin(&mut Context::from_waker(&Waker::from(trap.clone()))).is_pending());
            me.post("waiting", "");
            trap.gone_off().await;
            for neighbour in neighbours {
                eventually("another task is woken", neighbour).await.unwrap().unwrap();
            }
            assert_eq!(trapped.await.unwrap().tag(), 1);
        } else {
            me.wait("waiting").await;
            futures::future::try_join_all((0..3).map(|tag| peer.send(tag, ""))).await.unwrap();
        }
    });
}

#[test]
fn server_short_of_address_space_holds_a_flood_back_and_loses_nothing() {
    /// Far less than the sender's share of the budget.
    const HEADROOM: usize = 12 * MIB;
    for length in [16, 2000] {
        // Each further arena of the allocator would reserve address space beforehand, and hide the limit.
        Job::new(2).env("MALLOC_ARENA_MAX", "1").run_peers(async |me, peer| {
            if me.rank == 1 {
                me.wait("limited").await;
                for index in 0..HEADROOM {
                    let mut send = peer.send(index as u64, pattern(index, length));
                    if let Ok(sent) = tokio::time::timeout(Duration::from_millis(500), &mut send).await {
                        sent.unwrap();
                        continue;
                    }
                    me.post("held-back", index);
                    send.await.unwrap();
                    return peer.close().await.unwrap();
                }
                panic!("the server took more messages than it has bytes");
            }
            let (usual, note) = (getrlimit(Resource::As), me.folder.join("held-back"));
            let limit = (own_memory("VmSize") + HEADROOM) as u64;
            setrlimit(Resource::As, Rlimit { current: Some(limit), ..usual }).unwrap();
            me.post("limited", "");
            // The test itself allocates nothing while memory is short.
            until(|| note.exists()).await;
            setrlimit(Resource::As, usual).unwrap();
            for index in 0..=me.wait("held-back").await.parse().unwrap() {
                let message = peer.recv(tagwire::TagFilter::ANY).await.unwrap();
                assert_eq!(message.tag(), index as u64);
                assert_pattern(&message, index, length);
            }
        });
    }
}

#[test]
fn pool_buffers_of_many_sizes_leave_descriptors_for_connections() {
    Job::new(2).rank(0, |server| server.limit(Resource::Nofile, 64)).run(async |me| {
        let worker = Worker::builder().shared_views(true).build().unwrap();
        let lengths = (0..120).map(|index| ((4 * KIB) << (index % 14)) + index * 4 * KIB);
        let mut buffers: Vec<_> =
            lengths.filter(|_| me.rank == 0).map(|length| worker.alloc(length).unwrap()).collect();
        let mut peers = Vec::new();
        for seed in 0..6 {
            let peer = me.connect_pair(&worker).await;
            if let Some(mut buffer) = buffers.pop() {
                buffer[..KIB].copy_from_slice(&pattern(seed, KIB));
                peer.send(0, buffer).await.unwrap();
            } else {
                assert_pattern(&peer.recv(0).await.unwrap()[..KIB], seed, KIB);
            }
            peers.push(peer);
        }
        me.meet().await;
    });
}
