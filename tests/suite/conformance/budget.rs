//! Messages that nobody has asked for take bounded memory, and hold up nothing else.

use std::time::Duration;

use bytes::Bytes;
use futures::future::try_join_all;
use tagwire::{SendFuture, Source};
use tokio::time::timeout;

use crate::harness::*;

over_variants!(
    ends_that_both_send_16_mib_before_receiving_do_not_deadlock,
    last_of_a_thousand_sends_can_be_received_first_when_the_budget_is_full,
);
over_transports!(
    sender_that_outruns_its_receiver_waits_idly_while_others_are_served,
    empty_messages_count_against_the_budget,
    many_senders_together_stay_within_the_budget,
    budget_comes_back_as_messages_are_read,
    messages_flow_with_no_budget_at_all,
    collectives_pass_sends_that_wait_for_credit,
);

/// What each connection may hold beyond its share of the budget.
const WINDOW: usize = 512 * KIB;

/// Sends until one send stays waiting, and gives it with the number that completed. A slow machine can only make that
/// number smaller.
async fn send_until_stalled(most: usize, send: impl Fn() -> SendFuture) -> (usize, SendFuture) {
    for completed in 0..=most {
        let mut waiting = send();
        match timeout(Duration::from_millis(100), &mut waiting).await {
            Ok(result) => result.unwrap(),
            Err(_) => return (completed, waiting),
        }
    }
    panic!("more than {most} sends completed although nothing was received");
}

fn ends_that_both_send_16_mib_before_receiving_do_not_deadlock(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        end.send(0, pattern(me.rank, 16 * MIB)).await.unwrap();
        me.meet().await;
        assert_pattern(&end.recv(0).await.unwrap(), 1 - me.rank, 16 * MIB);
    });
}

fn sender_that_outruns_its_receiver_waits_idly_while_others_are_served(variant: Variant) {
    const SIZE: usize = 20_000;
    Job::new(3).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "8m").run_world(async |me, world| match me.rank {
        0 => {
            let completed: usize = me.wait("stalled").await.parse().unwrap();
            assert_idle().await;
            me.wait("other-sent").await;
            assert_pattern(&world.recv(2, 0).await.unwrap(), 2, MIB);
            me.wait("sender-idle").await;
            for _ in 0..=completed {
                assert_pattern(&world.recv(1, 0).await.unwrap(), 1, SIZE);
            }
        }
        1 => {
            let payload = Bytes::from(pattern(1, SIZE));
            let most = (2 * MIB + WINDOW) / SIZE;
            let (completed, waiting) = send_until_stalled(most, || world.send(0, 0, payload.clone())).await;
            me.post("stalled", completed);
            let waiting = tokio::spawn(waiting);
            assert_idle().await;
            me.post("sender-idle", "");
            waiting.await.unwrap().unwrap();
        }
        _ => {
            me.wait("stalled").await;
            world.send(0, 0, pattern(2, MIB)).await.unwrap();
            me.post("other-sent", "");
        }
    });
}

fn empty_messages_count_against_the_budget(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "1m").run_world(async |me, world| {
        if me.rank == 0 {
            // No message can be kept in less than its tag, source and length.
            let (completed, waiting) = send_until_stalled((256 * KIB + WINDOW) / 24, || world.send(1, 0, "")).await;
            me.post("stalled", completed);
            waiting.await.unwrap();
        } else {
            for _ in 0..=me.wait("stalled").await.parse().unwrap() {
                assert!(world.recv(0, 0).await.unwrap().is_empty());
            }
        }
    });
}

fn many_senders_together_stay_within_the_budget(variant: Variant) {
    const SIZE: usize = 256 * KIB;
    Job::new(8).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "16m").run_world(async |me, world| {
        if me.rank == 0 {
            let mut completed = 0;
            for rank in 1..8 {
                completed += me.wait(&format!("stalled-{rank}")).await.parse::<usize>().unwrap();
            }
            assert!(completed * SIZE <= 16 * MIB + 7 * WINDOW, "{completed} sends completed");
            for _ in 0..completed + 7 {
                let message = world.recv(Source::Any, 0).await.unwrap();
                assert_pattern(&message, message.source(), SIZE);
            }
        } else {
            let (payload, most) = (Bytes::from(pattern(me.rank, SIZE)), (4 * MIB + WINDOW) / SIZE);
            let (completed, waiting) = send_until_stalled(most, || world.send(0, 0, payload.clone())).await;
            me.post(&format!("stalled-{}", me.rank), completed);
            waiting.await.unwrap();
        }
    });
}

fn budget_comes_back_as_messages_are_read(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "8m").run_ends_and_close(async |_, end| {
        // Each turn takes most of the sender's share of 2 MiB, before either end receives.
        for (count, size) in [(1, 1500 * KIB), (15, 100 * KIB), (300, 4 * KIB)].repeat(3) {
            for seed in 0..count {
                end.send(0, pattern(seed, size)).await.unwrap();
            }
            for seed in 0..count {
                assert_pattern(&end.recv(0).await.unwrap(), seed, size);
            }
        }
    });
}

fn last_of_a_thousand_sends_can_be_received_first_when_the_budget_is_full(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "1m").run_ends_and_close(async |me, end| {
        // The first hundred are more than the sender's share and window.
        let size = |tag| if tag < 100 { 16 * KIB } else { 700 };
        if me.rank == 0 {
            try_join_all((0..1100).map(|tag| end.send(tag as u64, pattern(tag, size(tag))))).await.unwrap();
        } else {
            for tag in [1099, 600].into_iter().chain((0..1099).filter(|&tag| tag != 600)) {
                assert_pattern(&end.recv(tag as u64).await.unwrap(), tag, size(tag));
            }
        }
    });
}

fn messages_flow_with_no_budget_at_all(variant: Variant) {
    Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "0").run_ends_and_close(async |_, end| {
        // Several at once, each of which is over any cap on half-arrived messages.
        let sizes = [0, 3 * MIB, 100, 2 * MIB, 2 * MIB, 100 * KIB];
        let sends = sizes.map(|size| end.send(0, pattern(size, size)));
        for (size, receive) in sizes.map(|size| (size, end.recv(0))).into_iter().rev() {
            assert_pattern(&receive.await.unwrap(), size, size);
        }
        try_join_all(sends).await.unwrap();
    });
}

fn collectives_pass_sends_that_wait_for_credit(variant: Variant) {
    // More than the window and the envelopes together.
    const SENDS: usize = 3000;
    Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "0").run_world(async |me, world| {
        let payload = Bytes::from(pattern(0, 2 * KIB));
        let sends: Vec<_> = (0..SENDS * me.rank).map(|_| world.send(0, 0, payload.clone())).collect();
        world.barrier().await.unwrap();
        assert_pattern(&world.all_gather(pattern(me.rank, MIB)).await.unwrap()[1], 1, MIB);
        for message in try_join_all((sends.len()..SENDS).map(|_| world.recv(1, 0))).await.unwrap() {
            assert_eq!(message.into_payload(), payload);
        }
        try_join_all(sends).await.unwrap();
    });
}
