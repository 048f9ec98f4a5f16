//! A future may be dropped or leaked at any poll, and nothing is lost.

use std::{mem, task::Poll, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::try_join_all, poll};
use tagwire::TagFilter;

use crate::harness::*;

over_variants!(
    receive_dropped_at_any_poll_leaves_its_message_for_the_next,
    send_dropped_or_leaked_at_any_poll_still_arrives,
    leaked_receive_takes_its_message_and_holds_up_nothing,
    dropped_receive_puts_its_message_ahead_of_unmatched_ones_and_other_matches_stand,
    dropped_receive_hands_its_message_to_a_waiting_one,
    cancel_says_truly_whether_a_send_was_withdrawn,
);
over_transports!(half_a_message_goes_back_even_past_the_budget, receives_that_time_out_lose_nothing);

const SIZES: [usize; 4] = [0, 100, 100 * KIB, 1500 * KIB];

/// Polls up to `times` times, with the runtime running in between.
async fn poll_times<F: Future + Unpin>(future: &mut F, times: usize) -> Option<F::Output> {
    for _ in 0..times {
        if let Poll::Ready(output) = poll!(&mut *future) {
            return Some(output);
        }
        tokio::task::yield_now().await;
    }
    None
}

fn receive_dropped_at_any_poll_leaves_its_message_for_the_next(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        for (seed, size) in SIZES.into_iter().cycle().take(16).enumerate() {
            if me.rank == 0 {
                end.recv(1).await.unwrap();
                end.send(0, pattern(seed, size)).await.unwrap();
                continue;
            }
            drop(end.send(1, "go"));
            // Each try gets one poll more than the last, and the two kinds of receive take over from each other.
            for polls in 0.. {
                let received = if (polls + seed / 4) % 2 == 0 {
                    poll_times(&mut end.recv(0), polls).await.map(|message| message.unwrap().to_vec())
                } else {
                    let mut receive = end.recv_into(0, Vec::<u8>::new());
                    poll_times(&mut receive, polls).await.map(|message| message.unwrap().into_payload())
                };
                if let Some(received) = received {
                    assert_pattern(&received, seed, size);
                    break;
                }
            }
        }
    });
}

fn send_dropped_or_leaked_at_any_poll_still_arrives(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        for (seed, size) in SIZES.into_iter().cycle().take(32).enumerate() {
            if me.rank == 0 {
                let mut send = end.send(0, pattern(seed, size));
                poll_times(&mut send, seed / 8).await.transpose().unwrap();
                if seed / 4 % 2 == 0 { drop(send) } else { mem::forget(send) }
            } else {
                assert_pattern(&end.recv(0).await.unwrap(), seed, size);
            }
        }
    });
}

fn leaked_receive_takes_its_message_and_holds_up_nothing(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        for (seed, size) in SIZES.into_iter().cycle().take(12).enumerate() {
            let sends = [end.send(0, pattern(0, size)), end.send(0, pattern(seed + 1, 50))];
            let mut leaked = end.recv_into(0, Vec::<u8>::new());
            poll_times(&mut leaked, seed / 4).await;
            mem::forget(leaked);
            assert_pattern(&end.recv(0).await.unwrap(), seed + 1, 50);
            try_join_all(sends).await.unwrap();
        }
        me.meet().await;
    });
}

fn dropped_receive_puts_its_message_ahead_of_unmatched_ones_and_other_matches_stand(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        for size in SIZES.map(|size| size + 4) {
            let (first, second, third) = (end.recv(0), end.recv(0), end.recv_into(0, Vec::<u32>::new()));
            me.meet().await;
            try_join_all((0..4).map(|seed| end.send(0, pattern(seed, size)))).await.unwrap();
            end.probe(0).await.unwrap();
            drop(first);
            drop(third);
            for seed in [0, 2, 3] {
                assert_pattern(&end.recv(TagFilter::ANY).await.unwrap(), seed, size);
            }
            assert_pattern(&second.await.unwrap(), 1, size);
        }
    });
}

fn dropped_receive_hands_its_message_to_a_waiting_one(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        for size in SIZES {
            let (first, second) = (end.recv(0), tokio::spawn(end.recv(0)));
            try_join_all([end.send(0, pattern(size, size)), end.send(1, "sent")]).await.unwrap();
            end.recv(1).await.unwrap();
            drop(first);
            assert_pattern(&second.await.unwrap().unwrap(), size, size);
            me.meet().await;
        }
    });
}

fn half_a_message_goes_back_even_past_the_budget(variant: Variant) {
    let job = Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "1m");
    job.run_ends_and_close(async |me, end| {
        if me.rank == 0 {
            try_join_all([end.send(0, pattern(0, 24 * MIB)), end.send(0, "next")]).await.unwrap();
        } else {
            end.probe(0).await.unwrap();
            // With the sender stopped, the receive has asked for the message and cannot have all of it.
            me.stop(0);
            let mut receive = end.recv_into(0, Vec::<u64>::new());
            assert_stays_pending(&mut receive).await;
            me.resume(0);
            drop(receive);
            assert_pattern(&end.recv(0).await.unwrap(), 0, 24 * MIB);
            assert_eq!(end.recv(0).await.unwrap().into_payload(), "next");
        }
    });
}

fn receives_that_time_out_lose_nothing(variant: Variant) {
    Job::new(2).variant(variant).run_ends_and_close(async |me, end| {
        let mut random = Random::new(1);
        for (seed, size) in (0..150).map(|seed| (seed, random.magnitude(21))) {
            if me.rank == 0 {
                end.send(0, pattern(seed, size)).await.unwrap();
                continue;
            }
            let message = loop {
                let attempt = match end.recv(0).now_or_never() {
                    None => tokio::time::timeout(Duration::from_micros(100), end.recv(0)).await.ok(),
                    done => done,
                };
                if let Some(message) = attempt {
                    break message.unwrap();
                }
            };
            assert_pattern(&message, seed, size);
        }
    });
}

fn cancel_says_truly_whether_a_send_was_withdrawn(variant: Variant) {
    const SENDS: u32 = 3000;
    let job = Job::new(2).variant(variant).env("TAGWIRE_RECEIVE_BUDGET", "1m");
    job.run_ends_and_close(async |me, end| {
        if me.rank == 0 {
            // More than the budget and the envelopes allow, so the last ones cannot have left.
            let payload = Bytes::from(pattern(0, 4 * KIB));
            let sends: Vec<_> = (0..SENDS).map(|tag| end.send(tag.into(), payload.clone())).collect();
            me.wait("first-arrived").await;
            let stays = |(tag, send): (u32, tagwire::SendFuture)| (tag % 3 == 1 || !send.cancel()).then_some(tag);
            let mut staying: Vec<u32> = (0..SENDS).zip(sends).rev().filter_map(stays).collect();
            staying.reverse();
            assert_eq!((staying[0], staying[staying.len() - 1]), (0, SENDS - 2));
            me.post("cancelled", "");
            end.send(SENDS.into(), staying).await.unwrap();
        } else {
            end.probe(0).await.unwrap();
            me.post("first-arrived", "");
            me.wait("cancelled").await;
            let mut arrived = Vec::new();
            loop {
                let message = end.recv(TagFilter::ANY).await.unwrap();
                if message.tag() == u64::from(SENDS) {
                    break assert_eq!(bytemuck::cast_slice::<u8, u32>(&message), arrived);
                }
                assert_pattern(&message, 0, 4 * KIB);
                arrived.push(message.tag() as u32);
            }
        }
    });
}
