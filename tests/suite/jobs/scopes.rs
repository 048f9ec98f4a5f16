//! Sends and receives that borrow slices. Each test frees its slices straight after the scope, so that valgrind would show
//! a later access.

use std::{panic, thread, time::Duration};

use tagwire::{ErrorKind, Source, block_on};

use crate::harness::*;

const LENGTHS: [usize; 5] = [0, 8, 20 * KIB, 100 * KIB, 3 * MIB];

fn slices_are_exchanged_whichever_end_comes_first(variant: Variant) {
    Job::new(2).variant(variant).run_blocking(|me| {
        let world = block_on(tagwire::init()).unwrap();
        for (len, late) in LENGTHS.into_iter().flat_map(|len| [(len, 0), (len, 1)]) {
            let (out, mut theirs, mut own) = (pattern(me.rank, len), vec![0u8; len], vec![0u8; len]);
            thread::sleep(Duration::from_millis(if me.rank == late { 5 } else { 0 }));
            let result = world.scope(|scope| {
                scope.send(1 - me.rank, 0, &out);
                scope.send(me.rank, 1, &out);
                scope.recv(Source::Any, 0, &mut theirs);
                scope.recv(me.rank, 1, &mut own);
                "computed"
            });
            assert_eq!(result.unwrap(), "computed");
            assert_pattern(&theirs, 1 - me.rank, len);
            assert_pattern(&own, me.rank, len);
        }
        block_on(world.close()).unwrap();
    });
}

fn error_or_panic_withdraws_receives_and_sends_go_on_from_a_copy(variant: Variant) {
    Job::new(2).variant(variant).run_world(async |me, world| {
        for (round, (len, panics)) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]).enumerate() {
            if me.rank == 1 {
                me.wait(&format!("left-{round}")).await;
                assert_pattern(&world.recv(0, 0).await.unwrap(), round, len);
                world.send(0, 1, pattern(round, len)).await.unwrap();
                continue;
            }
            let (mut out, mut incoming) = (pattern(round, len), vec![0u8; len]);
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
                world.scope(|scope| {
                    scope.send(1, 0, &out);
                    scope.recv(1, 1, &mut incoming);
                    if panics {
                        // Unlike `panic!`, this prints nothing.
                        panic::resume_unwind(Box::new(()));
                    }
                    scope.send(2, 0, &out);
                })
            }));
            assert_eq!(outcome.is_err(), panics);
            outcome.into_iter().for_each(|result| _ = assert_fails(result, ErrorKind::InvalidInput, &["rank 2"]));
            out.fill(0);
            drop((out, incoming));
            me.post(&format!("left-{round}"), "");
            assert_pattern(&world.recv(1, 1).await.unwrap(), round, len);
        }
    });
}

fn death_or_revocation_in_mid_transfer_ends_the_scope(variant: Variant) {
    for dies in [true, false] {
        Job::new(2).variant(variant).rank(1, |p| if dies { p.is_killed() } else { p }).run_blocking(|me| {
            let world = block_on(tagwire::init()).unwrap();
            let saboteur = world.clone();
            let error = thread::scope(|threads| {
                let is_saboteur = me.rank == 1;
                for round in 0.. {
                    let (out, mut incoming) = (pattern(round, 4 * MIB), vec![0u8; 4 * MIB]);
                    let result = world.scope(|scope| {
                        scope.recv(1 - me.rank, 0, &mut incoming);
                        scope.send(1 - me.rank, 0, &out);
                        match (is_saboteur && round == 2, dies) {
                            (false, _) => {}
                            (true, true) => me.die(),
                            (true, false) => _ = threads.spawn(|| saboteur.revoke()),
                        }
                    });
                    match result {
                        Ok(()) => assert_pattern(&incoming, round, 4 * MIB),
                        Err(error) => return error,
                    }
                }
                unreachable!("the rounds have no end")
            });
            assert_eq!(error.kind(), if dies { ErrorKind::PeerLost } else { ErrorKind::Revoked }, "{error}");
            block_on(world.close()).unwrap();
        });
    }
}

fn failed_scope_does_not_wait_for_a_receive_that_was_dropped(variant: Variant) {
    // The message exceeds the budget, so its sender is asked to keep it until a receive has taken it.
    Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "64k").run_blocking(|me| {
        let world = block_on(tagwire::init()).unwrap();
        for round in 0..8 {
            let (out, dropped) = (pattern(round, MIB), format!("dropped-{round}"));
            if me.rank == 0 {
                let result = world.scope(|scope| {
                    scope.send(1, 0, &out);
                    me.wait_blocking(&dropped);
                    scope.send(2, 0, &out);
                });
                assert_fails(result, ErrorKind::InvalidInput, &["rank 2"]);
                drop(out);
                block_on(world.barrier()).unwrap();
            } else {
                block_on(world.probe(0, 0)).unwrap();
                drop(world.recv(0, 0));
                // By now the message has probably arrived.
                thread::sleep(Duration::from_millis(20));
                me.post(&dropped, "");
                block_on(world.barrier()).unwrap();
                assert_pattern(&block_on(world.recv(0, 0)).unwrap(), round, MIB);
            }
        }
        block_on(world.close()).unwrap();
    });
}
over_transports!(
    failed_scope_does_not_wait_for_a_receive_that_was_dropped,
    slices_are_exchanged_whichever_end_comes_first,
    error_or_panic_withdraws_receives_and_sends_go_on_from_a_copy,
    death_or_revocation_in_mid_transfer_ends_the_scope,
);

#[test]
fn message_of_another_length_fails_the_scope_and_stays() {
    Job::new(2).run_world(async |me, world| {
        for len in [16, MIB] {
            let (send, mut slice) = (world.send(1 - me.rank, 0, pattern(0, len)), vec![0u8; len + 1]);
            let result = world.scope(|scope| scope.recv(1 - me.rank, 0, &mut slice));
            assert_fails(result, ErrorKind::Mismatch, &[&len.to_string(), &(len + 1).to_string()]);
            drop(slice);
            assert_pattern(&world.recv(1 - me.rank, 0).await.unwrap(), 0, len);
            send.await.unwrap();
        }
    });
}
