//! What costs time on a real adapter, counted: registrations and round trips.

use bytes::Bytes;
use tagwire::{Buffer, Group, Op, Payload};

use super::{devices::counter, have_disposable_device};
use crate::harness::*;

const CALM_ROUNDS: u64 = 3;

/// This rank's registrations and round trips.
fn costs(world: &Group) -> [u64; 2] {
    let ports = world.worker().stats().rdma_ports;
    [ports.iter().map(|port| port.registrations).sum(), ports.iter().map(|port| port.round_trips).sum()]
}

/// Repeats `round` until no rank has registered anything in [`CALM_ROUNDS`] in a row, and returns this rank's round trips in
/// those. How many blocks are in use at once depends on timing, so the first rounds may each need a further one.
async fn settle(world: &Group, round: impl AsyncFn()) -> u64 {
    round().await;
    for _ in 0..8 {
        let before = costs(world);
        world.barrier().await.unwrap();
        for _ in 0..CALM_ROUNDS {
            round().await;
        }
        let after = costs(world);
        if world.all_reduce(vec![after[0] - before[0]], Op::Sum).await.unwrap() == [0] {
            return after[1] - before[1];
        }
    }
    panic!("it goes on registering: {:?}", world.worker().stats().rdma_ports);
}

/// Rank 0 sends a buffer of the pool: a new one, or its `frozen` one. Rank 1 sends back what it has received.
async fn ping_pong(world: &Group, len: usize, frozen: Option<&Bytes>) {
    if world.rank() == 0 {
        let payload = frozen.map_or_else(|| Payload::from(filled(world, len)), |frozen| frozen.clone().into());
        world.send(1, 0, payload).await.unwrap();
        assert_pattern(&world.recv(1, 0).await.unwrap(), len, len);
    } else {
        world.send(0, 0, world.recv(0, 0).await.unwrap()).await.unwrap();
    }
}

fn filled(world: &Group, len: usize) -> Buffer {
    let mut buffer = world.worker().alloc(len).unwrap();
    buffer.copy_from_slice(&pattern(len, len));
    buffer
}

#[test]
fn ping_pong_in_the_librarys_memory_registers_nothing_and_takes_one_read_a_message() {
    Job::new(2).variant(Variant::VERBS).run_world(async |me, world| {
        // The last is more than an idle worker keeps.
        for len in [8, 100 * KIB, 128 * KIB + 1, MIB, 3 * MIB, 32 * MIB + 1] {
            let frozen = (len % 2 == 1 && me.rank == 0).then(|| filled(world, len).freeze());
            let round_trips = settle(world, async || ping_pong(world, len, frozen.as_ref()).await).await;
            assert_eq!(round_trips, if len > 128 * KIB { CALM_ROUNDS } else { 0 }, "{len} bytes");
        }
    });
}

#[test]
fn long_message_in_the_librarys_memory_takes_no_other_sends_than_offer_and_done() {
    const ROUNDS: u64 = 10;
    if !have_disposable_device() {
        return;
    }
    Job::new(2).variant(Variant::VERBS).run_world(async |me, world| {
        settle(world, async || ping_pong(world, 200 * KIB, None).await).await;
        me.meet().await;
        let before = counter("rxe0", "rdma_recvs");
        me.meet().await;
        for _ in 0..ROUNDS {
            ping_pong(world, 200 * KIB, None).await;
        }
        // A pull and its answer would make twice as many.
        assert!(counter("rxe0", "rdma_recvs") - before <= 2 * 2 * ROUNDS + 4);
        me.meet().await;
    });
}

#[test]
fn repeated_all_reduce_registers_nothing_and_reads_its_long_pieces() {
    Job::new(3).variant(Variant::VERBS).run_world(async |me, world| {
        for len in [1, 20_000, 200_000, 600_001] {
            let round_trips = settle(world, async || {
                assert!(world.all_reduce(vec![me.rank as u32 + 1; len], Op::Sum).await.unwrap() == vec![6; len]);
            });
            assert_eq!(round_trips.await > 0, len > 100_000, "{len} elements");
        }
    });
}

#[test]
fn users_own_buffers_are_registered_only_from_1_mib_on() {
    Job::new(2).variant(Variant::VERBS).run_world(async |me, world| {
        let trade = async |len| {
            let (send, receive) =
                (world.send(1 - me.rank, 0, pattern(0, len)), world.recv_into(1 - me.rank, 0, vec![0u8]));
            assert_pattern(&tokio::try_join!(send, receive).unwrap().1, 0, len);
        };
        assert_eq!(settle(world, async || trade(MIB - 1).await).await, 0);
        let before = costs(world);
        world.barrier().await.unwrap();
        trade(3 * MIB).await;
        // Once to send, and once to receive; and a key was asked for.
        assert!(costs(world)[0] >= before[0] + 2 && costs(world)[1] == before[1] + 2);
    });
}
