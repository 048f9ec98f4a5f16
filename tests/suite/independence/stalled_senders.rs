//! A sender that stands still in mid-message holds up no other, and the order of matching still holds.
//!
//! Rank 0 receives, rank 1 is healthy, and all further ranks are stopped once their message's envelope has left.

use std::time::Duration;

use futures::{TryStreamExt, future::try_join_all};
use tagwire::{Group, Message, MessageStream, Payload, Peer, RecvFuture, SendFuture, Source, TagFilter, Worker};

use crate::harness::*;

over_transports!(stalled_sender_holds_up_no_stream_from_any_source);

const RECEIVER: usize = 0;
const HEALTHY: usize = 1;
const STALLED: usize = 2;

const DATA: u64 = 1;
const MARK: u64 = 2;

const BUDGET: usize = 8 * MIB;
const WITHIN_SHARE: usize = MIB;
const BEYOND_BUDGET: usize = 12 * MIB;

/// A rank's view of a receiver and its senders, which are either peers or a group.
enum Star {
    /// The peers are in the order of their ranks.
    Server(Worker, Vec<Peer>),
    Client(Peer),
    Group(Group),
}

impl Star {
    async fn of_peers(me: &Rank) -> Star {
        let worker = Worker::new().unwrap();
        if me.rank != RECEIVER {
            return Star::Client(worker.connect(me.wait(&format!("address-{}", me.rank)).await).await.unwrap());
        }
        let (listener, mut peers) = (worker.listen("127.0.0.1:0").await.unwrap(), Vec::new());
        for rank in 1..me.size {
            me.post(&format!("address-{rank}"), listener.local_addr());
            peers.push(listener.accept().await.unwrap());
        }
        Star::Server(worker, peers)
    }

    async fn of_group() -> Star {
        let world = tagwire::init().await.unwrap();
        // A rank cannot connect to a receiver that is stopped.
        match world.rank() {
            RECEIVER => drop(try_join_all((1..world.size()).map(|from| world.recv(from, MARK))).await.unwrap()),
            _ => world.send_sync(RECEIVER, MARK, "").await.unwrap(),
        }
        Star::Group(world)
    }

    fn send(&self, tag: u64, payload: impl Into<Payload>) -> SendFuture {
        match self {
            Star::Group(group) => group.send(RECEIVER, tag, payload),
            _ => self.server().send(tag, payload),
        }
    }

    fn send_sync(&self, tag: u64, payload: impl Into<Payload>) -> SendFuture {
        match self {
            Star::Group(group) => group.send_sync(RECEIVER, tag, payload),
            _ => self.server().send_sync(tag, payload),
        }
    }

    fn server(&self) -> &Peer {
        let Star::Client(server) = self else { panic!("only a client has a server") };
        server
    }

    fn recv(&self, from: Source, tag: u64) -> RecvFuture {
        match (self, from) {
            (Star::Group(group), _) => group.recv(from, tag),
            (Star::Server(_, peers), Source::Rank(rank)) => peers[rank - 1].recv(tag),
            _ => self.worker().recv(tag),
        }
    }

    fn messages(&self) -> MessageStream {
        match self {
            Star::Group(group) => group.messages(Source::Any, DATA),
            _ => self.worker().messages(DATA),
        }
    }

    fn worker(&self) -> &Worker {
        let Star::Server(worker, _) = self else { panic!("only the server receives from all peers") };
        worker
    }

    fn rank_of(&self, message: &Message) -> usize {
        match self {
            Star::Server(_, peers) => 1 + peers.iter().position(|peer| peer.id() == message.source()).unwrap(),
            _ => message.source(),
        }
    }

    /// Every rank calls this. It has the stalling ranks call `start`, and stops them before a large message can have
    /// left: the receiver is stopped meanwhile, and asks for nothing. It returns at the receiver when their envelopes
    /// have arrived, and at those ranks, with what `start` gave, after [`resume_senders`].
    async fn stall<T>(&self, me: &Rank, start: impl FnOnce() -> T) -> Option<T> {
        me.meet().await;
        match me.rank {
            RECEIVER => {
                me.wait("senders-stopped").await;
                try_join_all((STALLED..me.size).map(|rank| self.recv(rank.into(), MARK))).await.unwrap();
                None
            }
            HEALTHY => {
                me.stop(RECEIVER);
                me.post("receiver-stopped", "");
                for rank in STALLED..me.size {
                    me.wait(&format!("started-{rank}")).await;
                    me.stop(rank);
                }
                me.resume(RECEIVER);
                me.post("senders-stopped", "");
                me.wait("healthy-may-send").await;
                None
            }
            _ => {
                me.wait("receiver-stopped").await;
                let started = start();
                self.send(MARK, "").await.unwrap();
                me.post(&format!("started-{}", me.rank), "");
                me.wait("senders-resumed").await;
                Some(started)
            }
        }
    }
}

fn resume_senders(me: &Rank) {
    (STALLED..me.size).for_each(|rank| me.resume(rank));
    me.post("senders-resumed", "");
}

fn job(stalled: usize) -> Job {
    Job::new(STALLED + stalled).env("TAGWIRE_RECEIVE_BUDGET", BUDGET.to_string())
}

/// Runs `body` among peers, and then in a group.
fn run_stars(job: Job, body: impl AsyncFn(&Rank, &Star)) {
    for as_group in [false, true] {
        job.clone().run(async |me| {
            let star = if as_group { Star::of_group().await } else { Star::of_peers(&me).await };
            body(&me, &star).await;
            me.meet().await;
        });
    }
}

/// Lets the receiver's `receive` wait behind the stalled messages alone, and then has the healthy rank send.
async fn release_healthy_during<T>(me: &Rank, receive: impl Future<Output = T>) -> T {
    let release = async {
        tokio::time::sleep(Duration::from_millis(30)).await;
        me.post("healthy-may-send", "");
    };
    eventually("the healthy sender's messages have come", async { tokio::join!(receive, release).0 }).await
}

/// Each stalled rank sends a message of its length in `stalled`, by `send_sync` if it is rank 3, and then a small one.
/// All of `healthy` must arrive while they stand still, and in the end everything, in each sender's order.
fn assert_passed_over(job: Job, stalled: &[usize], healthy: &[usize], by_stream: bool) {
    let lengths = |rank: usize| if rank == HEALTHY { healthy.to_vec() } else { vec![stalled[rank - STALLED], 10] };
    run_stars(job, async |me, star| {
        let send_all = || {
            let send = if me.rank == 3 { Star::send_sync } else { Star::send };
            let each = lengths(me.rank).into_iter().enumerate();
            try_join_all(each.map(|(index, length)| send(star, DATA, pattern(100 * me.rank + index, length))))
        };
        let started = star.stall(me, send_all).await;
        if me.rank != RECEIVER {
            started.unwrap_or_else(send_all).await.unwrap();
            return;
        }
        let (mut messages, mut counts) = (star.messages(), vec![0; me.size]);
        let mut receive_all_of = async |ranks: &[usize]| {
            while ranks.iter().any(|&rank| counts[rank] < lengths(rank).len()) {
                let message = match by_stream {
                    true => messages.try_next().await.unwrap().unwrap(),
                    false => star.recv(Source::Any, DATA).await.unwrap(),
                };
                let rank = star.rank_of(&message);
                assert_pattern(&message, 100 * rank + counts[rank], lengths(rank)[counts[rank]]);
                counts[rank] += 1;
            }
        };
        release_healthy_during(me, receive_all_of(&[HEALTHY])).await;
        resume_senders(me);
        eventually("the resumed senders' messages have come", receive_all_of(&Vec::from_iter(STALLED..me.size))).await;
    });
}

fn stalled_sender_holds_up_no_stream_from_any_source(variant: Variant) {
    assert_passed_over(job(1).variant(variant), &[WITHIN_SHARE], &[8, WITHIN_SHARE, 0], true);
}

#[test]
fn stalled_sender_holds_up_no_receive_from_any_source() {
    assert_passed_over(job(1), &[WITHIN_SHARE], &[8, WITHIN_SHARE, 0], false);
}

#[test]
fn several_stalled_senders_of_every_kind_hold_up_no_other() {
    for by_stream in [false, true] {
        let stalled = [BEYOND_BUDGET, WITHIN_SHARE, WITHIN_SHARE, BEYOND_BUDGET];
        assert_passed_over(job(stalled.len()), &stalled, &[8, WITHIN_SHARE, 0], by_stream);
    }
}

#[test]
fn message_beyond_the_budget_passes_a_stalled_one() {
    assert_passed_over(job(1), &[BEYOND_BUDGET], &[BEYOND_BUDGET, 8], false);
}

#[test]
fn stalled_callers_hold_up_no_requests_of_other_peers() {
    let length = |rank| [0, 300 * KIB, WITHIN_SHARE, BEYOND_BUDGET][rank];
    job(2).run(async |me| {
        let star = Star::of_peers(&me).await;
        let call = || star.server().call(me.rank as u64, pattern(me.rank, length(me.rank)));
        let started = star.stall(&me, call).await;
        if me.rank == RECEIVER {
            let mut requests = star.worker().requests(TagFilter::ANY);
            let mut unanswered = Vec::from_iter(HEALTHY..me.size);
            let mut serve_up_to = async |last: usize| {
                while unanswered.first().is_some_and(|&rank| rank <= last) {
                    let request = requests.try_next().await.unwrap().unwrap();
                    let rank = request.method() as usize;
                    assert_pattern(&request, rank, length(rank));
                    request.reply([rank as u8]).await.unwrap();
                    unanswered.retain(|&other| other != rank);
                }
            };
            release_healthy_during(&me, serve_up_to(HEALTHY)).await;
            resume_senders(&me);
            eventually("the resumed callers are served", serve_up_to(me.size)).await;
        } else {
            assert_eq!(started.unwrap_or_else(call).await.unwrap()[..], [me.rank as u8]);
        }
        me.meet().await;
    });
}

#[test]
fn receives_that_wait_for_stalled_senders_starve_no_other_large_receive() {
    run_stars(job(3), async |me, star| {
        let length = if me.rank == STALLED { BUDGET - MIB } else { BEYOND_BUDGET };
        let send = || star.send(DATA, pattern(me.rank, length));
        let started = star.stall(me, send).await;
        if me.rank != RECEIVER {
            return started.unwrap_or_else(send).await.unwrap();
        }
        let stalled = tokio::spawn(try_join_all((STALLED..me.size).map(|rank| star.recv(rank.into(), DATA))));
        let message = release_healthy_during(me, star.recv(HEALTHY.into(), DATA)).await.unwrap();
        assert_pattern(&message, HEALTHY, BEYOND_BUDGET);
        resume_senders(me);
        let messages = eventually("the resumed senders' messages have come", stalled).await.unwrap().unwrap();
        assert_pattern(&messages[0], STALLED, BUDGET - MIB);
        assert_pattern(&messages[2], STALLED + 2, BEYOND_BUDGET);
    });
}

// The tests from here on use TCP, over which a stopped sender's message cannot be fetched without it.

#[test]
fn message_that_a_probe_reported_keeps_its_place() {
    job(1).variant(Variant::EPOLL).run(async |me| {
        let star = Star::of_group().await;
        let started = star.stall(&me, || star.send(DATA, pattern(0, WITHIN_SHARE))).await;
        if let (RECEIVER, Star::Group(world)) = (me.rank, &star) {
            let envelope = world.probe(Source::Any, DATA).await.unwrap();
            assert_eq!((envelope.source(), envelope.len()), (STALLED, WITHIN_SHARE));
            release_healthy_during(&me, world.recv(HEALTHY, MARK)).await.unwrap();
            let mut receive = world.recv(Source::Any, DATA);
            assert_stays_pending(&mut receive).await;
            resume_senders(&me);
            assert_pattern(&receive.await.unwrap(), 0, WITHIN_SHARE);
            assert_eq!(world.recv(Source::Any, DATA).await.unwrap().source(), HEALTHY);
        } else if let Some(send) = started {
            send.await.unwrap();
        } else {
            try_join_all([star.send(DATA, "whole"), star.send(MARK, "")]).await.unwrap();
        }
        me.meet().await;
    });
}

#[test]
fn earlier_receive_from_any_source_gets_the_first_message_ahead_of_a_later_one_from_its_sender() {
    run_stars(job(1).variant(Variant::EPOLL), async |me, star| {
        let send_both = || try_join_all([star.send(DATA, pattern(0, WITHIN_SHARE)), star.send(DATA, "second")]);
        if let Some(sends) = star.stall(me, send_both).await {
            sends.await.unwrap();
        } else if me.rank == RECEIVER {
            me.post("healthy-may-send", "");
            let mut earlier = star.recv(Source::Any, DATA);
            assert_stays_pending(&mut earlier).await;
            let later = star.recv(STALLED.into(), DATA);
            resume_senders(me);
            assert_eq!(eventually("the later receive ends", later).await.unwrap().len(), "second".len());
            assert_pattern(&earlier.await.unwrap(), 0, WITHIN_SHARE);
        }
    });
}

#[test]
fn send_sync_that_was_passed_over_waits_until_a_receive_has_it() {
    run_stars(job(1).variant(Variant::EPOLL), async |me, star| {
        if let Some(mut send) = star.stall(me, || star.send_sync(DATA, pattern(0, WITHIN_SHARE))).await {
            let early = tokio::time::timeout(Duration::from_millis(300), &mut send).await;
            assert!(early.is_err(), "the send ended with {early:?} though no receive has its message");
            me.post("still-waiting", "");
            send.await.unwrap();
        } else if me.rank == RECEIVER {
            let message = release_healthy_during(me, star.recv(Source::Any, DATA)).await.unwrap();
            assert_eq!(star.rank_of(&message), HEALTHY);
            resume_senders(me);
            me.wait("still-waiting").await;
            assert_pattern(&star.recv(Source::Any, DATA).await.unwrap(), 0, WITHIN_SHARE);
        } else {
            star.send(DATA, "whole").await.unwrap();
        }
    });
}
