//! One-sided access.

use futures::future::try_join_all;
use tagwire::{ErrorKind, Group};

use crate::harness::*;

fn accesses_take_effect_in_call_order_while_the_target_computes(variant: Variant) {
    Job::new(2).variant(variant).run_world(async |me, world| {
        let window = world.window(if me.rank == 1 { 2 * MIB + 11 } else { 0 }).await.unwrap();
        if me.rank == 1 {
            me.wait_blocking("done");
            assert_pattern(&window.get(1, 11..2 * MIB + 11).await.unwrap(), 2, 2 * MIB);
            return window.close().await.unwrap();
        }
        assert_eq!(window.get(1, 0..2 * MIB).await.unwrap(), vec![0; 2 * MIB]);
        for len in [0, 1, 13, 5000, 2 * MIB] {
            // None is awaited before all have been called.
            let rounds = [1, 2].map(|seed| (seed, window.put(1, 11, pattern(seed, len)), window.get(1, 11..11 + len)));
            for (seed, put, get) in rounds {
                let bytes = get.await.unwrap();
                assert_pattern(&bytes, seed, len);
                assert_eq!(bytes.as_ptr().addr() % if len >= KIB { 64 } else { 8 }, 0);
                put.await.unwrap();
            }
        }
        let (put, added) = (window.put(1, 0, [u64::MAX]), window.fetch_add(1, 0, 6));
        let exchanges = [window.compare_exchange(1, 0, 4, 1), window.compare_exchange(1, 0, 5, 9)];
        assert_eq!(window.get(1, 0..8).await.unwrap()[..], 9u64.to_ne_bytes());
        assert_eq!((put.await.unwrap(), added.await.unwrap()), ((), u64::MAX));
        assert_eq!(try_join_all(exchanges).await.unwrap(), [5, 5]);
        me.post("done", "");
        window.close().await.unwrap();
        assert_fails(window.put(1, 0, [0u8]).await, ErrorKind::Closed, &[]);
    });
}

/// Every rank draws numbers from rank 0's counter, and none may come twice.
async fn draw_tickets(world: &Group) {
    const DRAWS: usize = 300;
    let (window, mut drawn) = (world.window(8).await.unwrap(), Vec::new());
    while drawn.len() < DRAWS {
        let ticket = window.fetch_add(0, 0, 1).await.unwrap();
        drawn.push(ticket);
        let found = window.compare_exchange(0, 0, ticket + 1, ticket + 2).await.unwrap();
        drawn.extend((found == ticket + 1).then_some(found));
    }
    let (mut all, _) = world.all_gather_flat(drawn).await.unwrap();
    all.sort_unstable();
    assert!(all.iter().copied().eq(0..all.len() as u64));
    window.close().await.unwrap();
}

fn atomics_are_atomic_on_a_mix_of_transports(variant: Variant) {
    // Rank 0 reaches its own counter directly, and rank 3 is on TCP whatever the others use.
    let both = format!("{},tcp", variant.transport());
    let job =
        Job::new(4).variant(variant).env("TAGWIRE_TRANSPORTS", both).rank(3, |p| p.env("TAGWIRE_TRANSPORTS", "tcp"));
    job.run_world(async |_, world| draw_tickets(world).await);
}

fn lost_target_fails_its_accesses_and_no_others(variant: Variant) {
    Job::new(3).variant(variant).rank(2, Process::is_killed).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let window = world.window(MIB).await.unwrap();
        window.put(2, 0, [1u64]).await.unwrap();
        me.meet().await;
        if me.rank == 2 {
            me.die();
        }
        let error = loop {
            if let Err(error) = tokio::try_join!(window.put(2, 0, pattern(0, MIB)), window.get(2, 0..MIB)) {
                break error;
            }
        };
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(2)), "{error}");
        assert_fails(window.fetch_add(2, 0, 1).await, ErrorKind::PeerLost, &["rank 2"]);
        assert_eq!(window.fetch_add(1 - me.rank, 0, 1).await.unwrap(), 0);
        me.meet_without(2).await;
        assert_fails(window.close().await, ErrorKind::PeerLost, &["rank 2"]);
        world.close().await.unwrap();
    });
}
over_transports!(
    accesses_take_effect_in_call_order_while_the_target_computes,
    atomics_are_atomic_on_a_mix_of_transports,
    lost_target_fails_its_accesses_and_no_others,
);

#[test]
#[expect(clippy::reversed_empty_ranges, reason = "it is one of the bad ranges")]
fn bad_ranks_ranges_and_offsets_are_named_and_change_nothing() {
    Job::new(2).run_world(async |me, world| {
        let (window, other) = (world.window(20).await.unwrap(), 1 - me.rank);
        let refused = |result, words: &[&str]| _ = assert_fails::<()>(result, ErrorKind::InvalidInput, words);
        refused(window.put(2, 0, [1u8]).await, &["rank 2", "0 to 1"]);
        refused(window.put(other, 13, [1u64]).await, &["8 bytes at 13", "20 bytes"]);
        refused(window.put(other, usize::MAX, [1u64]).await, &["out of range"]);
        refused(window.get(other, 0..21).await.map(drop), &["0..21", "20 bytes"]);
        refused(window.get(other, 5..4).await.map(drop), &["5..4"]);
        refused(window.fetch_add(other, 4, 1).await.map(drop), &["at 4", "multiple of 8"]);
        refused(window.compare_exchange(other, 16, 0, 1).await.map(drop), &["at 16", "out of range"]);
        assert_eq!(window.get(other, 0..20).await.unwrap(), vec![0; 20]);
        window.close().await.unwrap();

        let group = world.duplicate().await.unwrap();
        let result = group.window(if me.rank == 1 { usize::MAX } else { 8 }).await;
        assert_fails(result, ErrorKind::TooLarge, &["rank 1", &usize::MAX.to_string()]);
    });
}

#[test]
fn revoking_a_group_revokes_its_windows() {
    Job::new(2).run_world(async |me, world| {
        let group = world.duplicate().await.unwrap();
        let window = group.window(8).await.unwrap();
        me.meet().await;
        if me.rank == 0 {
            group.revoke();
        }
        while window.fetch_add(0, 0, 1).await.is_ok() {}
        assert_fails(window.get(me.rank, 0..8).await, ErrorKind::Revoked, &[]);
        draw_tickets(world).await;
    });
}

fn closed_or_dropped_windows_leave_no_memory_or_descriptor(variant: Variant) {
    Job::new(2).variant(variant).run_world(async |me, world| {
        let mut levels = Vec::new();
        for round in 0..60 {
            let window = world.window(16 * MIB).await.unwrap();
            let put = window.put(1 - me.rank, 0, [1u8]);
            if round % 2 == 0 {
                put.await.unwrap();
                window.close().await.unwrap();
            } else {
                drop(put);
            }
            drop(window);
            world.barrier().await.unwrap();
            levels.push((std::fs::read_dir("/proc/self/fd").unwrap().count(), own_memory("VmSize")));
        }
        let (early, late) = (levels[4], levels[58]);
        assert!(late.0 <= early.0 + 4 && late.1 <= early.1 + 192 * MIB, "{levels:?}");
    });
}
over_transports!(closed_or_dropped_windows_leave_no_memory_or_descriptor);

fn puts_and_gets_need_no_thread_of_the_target(variant: Variant) {
    Job::new(2).variant(variant).run_world(async |me, world| {
        let window = world.window(MIB).await.unwrap();
        if me.rank == 0 {
            // The first access maps the target's part, or has it registered.
            window.put(1, 0, [0u8]).await.unwrap();
            me.stop(1);
            for len in [8, MIB] {
                window.put(1, 0, pattern(len, len)).await.unwrap();
                assert_pattern(&window.get(1, 0..len).await.unwrap(), len, len);
            }
            me.resume(1);
        }
        window.close().await.unwrap();
    });
}
variant_tests!(puts_and_gets_need_no_thread_of_the_target:
    shm = Variant::SHM,
    #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
    verbs = Variant::VERBS,
);
