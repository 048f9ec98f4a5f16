//! When a worker spins, and when it gives up its core. These tests count spins and sleeps, and take no times.

use std::time::Duration;

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use tagwire::{Group, Transport, internals};

use crate::harness::{Job, Rank, Variant, assert_idle, over_transports, until};

/// A worker that spins to its limit polls its links several times as often, even in a build without optimisation.
const FEW_SPINS: u64 = 40;

/// Passes a token round ranks that share one core. Returns how often this one polled in vain, in the median lap.
async fn spins_in_a_lap(me: &Rank, laps: u32) -> u64 {
    if me.rank == 0 {
        me.post("core", sched_getcpu());
    }
    let mut core = CpuSet::new();
    core.set(me.wait("core").await.parse().unwrap());
    sched_setaffinity(None, &core).unwrap();
    let world = tagwire::init().await.unwrap();
    let (next, previous) = ((me.rank + 1) % me.size, (me.rank + me.size - 1) % me.size);
    let mut spins = Vec::new();
    for lap in 0..laps {
        let before = internals::spins(world.worker());
        if me.rank == 0 {
            world.send(next, 0, vec![lap]).await.unwrap();
        }
        let token = world.recv_into(previous, 0, Vec::<u32>::new()).await.unwrap().into_payload();
        assert_eq!(token, [lap]);
        if me.rank != 0 {
            world.send(next, 0, token).await.unwrap();
        }
        spins.push(internals::spins(world.worker()) - before);
    }
    world.close().await.unwrap();
    spins.sort_unstable();
    spins[spins.len() / 2]
}

fn laps(variant: Variant) -> u32 {
    if variant.transport() == Transport::Verbs { 50 } else { 1000 }
}

fn ranks_that_share_one_core_hand_it_on(variant: Variant) {
    Job::new(8).variant(variant).run(async |me| {
        let spins = spins_in_a_lap(&me, laps(variant)).await;
        assert!(spins < FEW_SPINS, "this rank polled {spins} times in a lap");
    });
}

/// As where a hypervisor has put two virtual cores on one.
fn without_yielding(size: usize) -> Job {
    Job::new(size).each(|process| process.refuse(libc::SYS_sched_yield, libc::ENOSYS))
}

fn spinning_stops_where_it_keeps_the_other_rank_from_answering(variant: Variant) {
    without_yielding(2).variant(variant).run(async |me| {
        let spins = spins_in_a_lap(&me, laps(variant)).await;
        assert!(spins < FEW_SPINS / 4, "this rank polled {spins} times in a lap");
    });
}

over_transports!(ranks_that_share_one_core_hand_it_on, spinning_stops_where_it_keeps_the_other_rank_from_answering);

/// Also shows that the counts above can be exceeded.
#[test]
fn worker_that_always_spins_keeps_the_core() {
    without_yielding(2).env("TAGWIRE_SPIN", "always").run(async |me| {
        let spins = spins_in_a_lap(&me, 21).await;
        assert!(spins > FEW_SPINS, "this rank polled only {spins} times in a lap");
    });
}

/// Rank 0 sends after each pause. Returns rank 1's spins while it waited for the last.
async fn wait_through_pauses(world: &Group, pauses: usize) -> Option<u64> {
    let counts = || internals::spins(world.worker());
    let mut last = None;
    for _ in 0..pauses {
        let before = counts();
        if world.rank() == 0 {
            world.recv(1, 0).await.unwrap();
            tokio::time::sleep(Duration::from_millis(5)).await;
            world.send(1, 0, "").await.unwrap();
        } else {
            world.send(0, 0, "").await.unwrap();
            world.recv(0, 0).await.unwrap();
            last = Some(counts() - before);
        }
    }
    last
}

#[test]
fn worker_that_never_spins_sleeps_at_once() {
    Job::new(2).env("TAGWIRE_SPIN", " Never").run_world(async |_, world| {
        if let Some(spins) = wait_through_pauses(world, 2).await {
            assert!(spins < FEW_SPINS / 4, "{spins} spins");
        }
        assert_idle().await;
    });
}

#[test]
fn worker_that_always_spins_lets_timers_and_other_tasks_run() {
    Job::new(2).env("TAGWIRE_SPIN", "always").run_world(async |_, world| {
        wait_through_pauses(world, 3).await;
        let before = internals::spins(world.worker());
        until(|| internals::spins(world.worker()) > before + 10_000).await;
    });
}
