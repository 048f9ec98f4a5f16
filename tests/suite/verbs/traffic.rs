//! Verbs beside the other transports, under load and at rest.

use std::time::Duration;

use tagwire::{Source, Transport};

use super::{exchange, have_disposable_device, run};
use crate::harness::*;

/// How rank 0 reaches ranks 1, 2 and 3 of [`mixed_job`].
const MIX: [(usize, Transport); 3] = [(1, Transport::Shm), (2, Transport::Tcp), (3, Transport::Verbs)];

fn mixed_job() -> Job {
    let allow = |transports| move |process: Process| process.env("TAGWIRE_TRANSPORTS", transports);
    let job = Job::new(4).variant(Variant::VERBS).env("TAGWIRE_IO", "uring").rank(0, allow("all"));
    job.rank(1, allow("shm,tcp")).rank(2, allow("tcp")).rank(3, allow("verbs,tcp"))
}

/// A second host, whose processes see the same RDMA device.
struct FarHost;

impl FarHost {
    fn add() -> FarHost {
        run("ip netns add far");
        run("ip link add near0 up type veth peer far0 netns far");
        run("ip address add 203.0.113.1/24 dev near0");
        run("ip -n far address add 203.0.113.2/24 dev far0");
        run("ip -n far link set far0 up");
        run("ip -n far link set lo up");
        FarHost
    }
}

impl Drop for FarHost {
    fn drop(&mut self) {
        run("ip link delete near0");
        run("ip netns delete far");
    }
}

#[test]
fn with_no_settings_verbs_is_chosen_between_hosts_and_shared_memory_within_one() {
    if !have_disposable_device() {
        return;
    }
    let _host = in_parent(FarHost::add);
    let job = Job::new(3).env("TAGWIRE_ROOT", "203.0.113.1:7000");
    job.rank(2, |p| p.prefix(["nsenter", "--net=/run/netns/far"])).run_world(async |me, world| {
        for other in (0..3).filter(|&other| other != me.rank) {
            exchange(world, other, if me.rank.max(other) == 2 { Transport::Verbs } else { Transport::Shm }).await;
        }
    });
}

#[test]
fn sleeping_worker_is_woken_by_each_transport() {
    mixed_job().run_world(async |me, world| {
        for (rank, transport) in MIX {
            if me.rank == 0 {
                exchange(world, rank, transport).await;
                let message = world.recv(Source::Any, 1);
                assert_idle().await;
                me.post(&format!("asleep-{rank}"), "");
                assert_eq!(message.await.unwrap().source(), rank);
            } else if me.rank == rank {
                exchange(world, 0, transport).await;
                me.wait(&format!("asleep-{rank}")).await;
                tokio::time::sleep(Duration::from_millis(50)).await;
                world.send(0, 1, "wake up").await.unwrap();
            }
        }
        me.meet().await;
    });
}

/// The flood ends only once the other two have had all their answers.
#[test]
fn flood_on_one_transport_starves_neither_of_the_others() {
    const ROUNDS: usize = 20;
    mixed_job().run_world(async |me, world| {
        for (flooder, transport) in MIX {
            let (tag, stop) = (flooder as u64, format!("stop-{flooder}"));
            if me.rank == 0 {
                world.recv(flooder, tag).await.unwrap();
                assert_eq!(world.transport(flooder), Some(transport));
                let drain = async { while !world.recv(flooder, tag).await.unwrap().is_empty() {} };
                let others = async {
                    for (other, _) in MIX.repeat(ROUNDS).into_iter().filter(|(other, _)| *other != flooder) {
                        world.send(other, tag, "ping").await.unwrap();
                        world.recv(other, tag).await.unwrap();
                    }
                    me.post(&stop, "");
                };
                tokio::join!(drain, others);
            } else if me.rank == flooder {
                while me.peek(&stop).is_none() {
                    futures::future::try_join_all((0..64).map(|_| world.send(0, tag, vec![0u8; KIB]))).await.unwrap();
                }
                world.send(0, tag, "").await.unwrap();
            } else {
                for _ in 0..ROUNDS {
                    world.recv(0, tag).await.unwrap();
                    world.send(0, tag, "pong").await.unwrap();
                }
            }
        }
    });
}

fn counter(name: &str) -> u64 {
    super::devices::counter("rxe0", name)
}

/// The receiver is stopped while the flood begins, so that nothing but credit holds the senders back.
#[test]
fn many_senders_never_meet_an_empty_receive_queue() {
    const MESSAGES: usize = 500;
    if !have_disposable_device() {
        return;
    }
    let counters = || ["send_rnr_err", "rcvd_rnr_err", "rdma_recvs"].map(counter);
    let before = in_parent(counters);
    Job::new(7).variant(Variant::VERBS).run_world(async |me, world| {
        let len = |index| index * 37 % (12 * KIB);
        if me.rank == 0 {
            for sender in 1..me.size {
                exchange(world, sender, Transport::Verbs).await;
            }
            me.post("connected", "");
            for index in 0..MESSAGES {
                for sender in 1..me.size {
                    assert_pattern(&world.recv(sender, 1).await.unwrap(), index, len(index));
                }
            }
            return;
        }
        exchange(world, 0, Transport::Verbs).await;
        me.wait("connected").await;
        if me.rank == 1 {
            me.signal(0, rustix::process::Signal::STOP);
            me.post("stopped", "");
        }
        me.wait("stopped").await;
        let sends: Vec<_> = (0..MESSAGES).map(|index| world.send(0, 1, pattern(index, len(index)))).collect();
        let resume = async {
            if me.rank == 1 {
                tokio::time::sleep(Duration::from_millis(500)).await;
                me.signal(0, rustix::process::Signal::CONT);
            }
        };
        tokio::join!(futures::future::try_join_all(sends), resume).0.unwrap();
    });
    if let (Some(before), Some(after)) = (before, in_parent(counters)) {
        assert_eq!(after[..2], before[..2], "receiver-not-ready answers, sent and received");
        assert!(after[2] - before[2] > MESSAGES as u64, "the flood went some other way");
    }
}

#[test]
fn long_message_is_read_rather_than_sent() {
    if !have_disposable_device() {
        return;
    }
    Job::new(2).variant(Variant::VERBS).run_world(async |me, world| {
        exchange(world, 1 - me.rank, Transport::Verbs).await;
        let before = counter("rdma_recvs");
        exchange(world, 1 - me.rank, Transport::Verbs).await;
        // Copying 1 MiB would take 128 messages.
        assert!(counter("rdma_recvs") - before < 64);
    });
}

/// Large blocks are unmapped when freed, and the kernel hands the address out again with other pages behind it.
#[test]
fn memory_that_comes_back_at_the_same_address_carries_its_new_bytes() {
    const ROUNDS: usize = 6;
    Job::new(2).variant(Variant::VERBS).env("MALLOC_MMAP_THRESHOLD_", "65536").run_world(async |me, world| {
        let mut addresses = std::collections::HashSet::new();
        for round in 0..ROUNDS {
            let buffer = pattern(round + me.rank * ROUNDS, MIB);
            addresses.insert(buffer.as_ptr());
            if me.rank == 0 {
                world.send(1, 0, buffer).await.unwrap();
            } else {
                assert_pattern(&world.recv_into(0, 0, buffer).await.unwrap(), round, MIB);
            }
        }
        assert!(addresses.len() < ROUNDS, "no address came back, so this showed nothing");
    });
}
