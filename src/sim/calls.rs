//! Calls between two peers. Each gets its own reply, and is served once and in its method's order. A method that nobody
//! serves holds up no other. No call that the server took is said not to have run, and a drain leaves none in doubt.

use std::collections::BTreeMap;

use super::ledger::contents;
use super::pair::Pair;
use crate::ErrorKind;
use crate::proto::wire::{MAX_OFFERS, Outcome, context};
use crate::proto::{Endpoint, Outgoing, RecvId, Route, WaiterId};
use crate::services::call::{PendingCall, TakenCall};

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// Methods below this are served, and this one is not.
const UNSERVED: u64 = 3;

struct Record {
    method: u64,
    len: usize,
    /// The length of the reply, once there is one; `None` if the server dropped the request.
    reply: Option<Option<usize>>,
    is_taken: bool,
    is_cancelled: bool,
    has_not_run: bool,
}

struct Calls {
    pair: Pair,
    /// By the call's number.
    records: Vec<Record>,
    pending: BTreeMap<usize, (PendingCall, Option<WaiterId>)>,
    /// By method: the server's receive, and the latest call that it has had.
    serving: [(Option<RecvId>, Option<usize>); UNSERVED as usize],
    unanswered: Vec<usize>,
    is_draining: bool,
}

impl Calls {
    fn new(seed: u64) -> Calls {
        let (records, pending, serving, unanswered) = Default::default();
        Calls { pair: Pair::new(seed), records, pending, serving, unanswered, is_draining: false }
    }

    fn call(&mut self, method: u64, len: usize) {
        let (number, cluster) = (self.records.len(), &mut self.pair.cluster);
        let request = &mut Outgoing::new(method, number as u64, contents(number, len).into());
        let (engine, links) = (&mut cluster.nodes[CLIENT].engine, &mut cluster.net.of(CLIENT));
        let call = PendingCall::start(engine, links, PendingCall::routes_to(self.pair.conns[CLIENT]), request).unwrap();
        self.records.push(Record {
            method,
            len,
            reply: None,
            is_taken: false,
            is_cancelled: false,
            has_not_run: false,
        });
        self.pending.insert(number, (call, None));
        cluster.tidy(CLIENT);
    }

    fn cancel_one(&mut self) {
        let from = self.pair.cluster.random.below(self.records.len() + 1);
        let number = self.pending.range(from..).next().map(|(&number, _)| number);
        if let Some((number, (call, _))) = number.and_then(|number| self.pending.remove_entry(&number)) {
            self.records[number].is_cancelled = true;
            call.cancel(self.pair.engine(CLIENT));
            self.pair.cluster.tidy(CLIENT);
        }
    }

    /// Takes the next request of the method, and says whether there was one.
    fn take_request(&mut self, method: u64) -> bool {
        let (receive, latest) = &mut self.serving[method as usize];
        let Some(request) = self.pair.next(SERVER, receive, context::REQUEST, method) else { return false };
        let Ok(request) = request.inspect_err(|error| assert!(self.is_draining, "{error}")) else { return false };
        if !self.pair.cluster.nodes[SERVER].engine.unanswered(self.pair.conns[SERVER]).take(request.aux) {
            assert!(self.is_draining, "a call was declined without a drain");
            return true;
        }
        let (number, record) = (request.aux as usize, &mut self.records[request.aux as usize]);
        assert!(!record.has_not_run, "call {number} was taken after its caller had heard that it was not");
        record.is_taken = true;
        assert!(latest.replace(number) < Some(number), "call {number} came twice, or out of order");
        assert!(record.method == method && request.contents.into_storage().as_slice() == contents(number, record.len));
        self.unanswered.push(number);
        true
    }

    fn answer_one(&mut self) {
        let random = &mut self.pair.cluster.random;
        let number = self.unanswered.swap_remove(random.below(self.unanswered.len()));
        let len = Some(random.some_of(50_000)).filter(|_| !random.one_in(8));
        self.records[number].reply = Some(len);
        let outcome = if len.is_some() { Outcome::Answered } else { Outcome::Dropped };
        let (conn, cluster) = (self.pair.conns[SERVER], &mut self.pair.cluster);
        let call = TakenCall { conn, number: number as u64, caller: Route::peer(Some(conn), context::REPLY) };
        let reply = &mut call.reply(outcome, 0, contents(number + 1, len.unwrap_or(0)).into());
        let engine = &mut cluster.nodes[SERVER].engine;
        let ticket = call.answer(engine, &mut cluster.net.of(SERVER), reply);
        engine.abandon_send(&ticket);
        cluster.tidy(SERVER);
    }

    fn drain(&mut self) {
        let cluster = &mut self.pair.cluster;
        cluster.nodes[SERVER].engine.drain(&mut cluster.net.of(SERVER), self.pair.conns[SERVER]);
        cluster.tidy(SERVER);
        self.is_draining = true;
    }

    /// Once all is delivered, the server knows of just those calls in its hands that were given up.
    fn check_cancellations(&mut self) {
        self.pair.cluster.run_dry();
        let conn = self.pair.conns[SERVER];
        for &number in &self.unanswered {
            let is_known = self.pair.engine(SERVER).unanswered(conn).is_cancelled(number as u64);
            assert_eq!(is_known, self.records[number].is_cancelled, "call {number}");
        }
    }

    fn poll(&mut self) {
        let cluster = &mut self.pair.cluster;
        for (number, (mut call, mut waiter)) in std::mem::take(&mut self.pending) {
            cluster.wake(CLIENT);
            let asleep = waiter.is_some_and(|waiter| !cluster.waiters[waiter]);
            let engine = &mut cluster.nodes[CLIENT].engine;
            if !call.has_ended(engine, &cluster.net.of(CLIENT)) {
                if !asleep {
                    call.park(engine, *waiter.insert(cluster.waiters.insert(false)));
                }
                self.pending.insert(number, (call, waiter));
                continue;
            }
            assert!(!asleep, "call {number} ended, and its task was not woken");
            match (call.collect(engine), self.records[number].reply) {
                (Ok(reply), Some(Some(len))) => {
                    assert!(reply.contents.into_storage().as_slice() == contents(number + 1, len), "a wrong reply");
                }
                (Err(error), _) if !error.may_have_run() => {
                    assert!(!self.records[number].is_taken, "call {number} was taken, and ended with {error:?}");
                    assert!(self.is_draining || !cluster.nodes[SERVER].running, "call {number} ended with {error:?}");
                    self.records[number].has_not_run = true;
                }
                (Err(error), Some(None)) if error.kind() == ErrorKind::Unavailable => {}
                (Err(error), _) if error.kind() == ErrorKind::PeerLost && !cluster.nodes[SERVER].running => {}
                (result, reply) => panic!("call {number} ended with {result:?}; the server gave {reply:?}"),
            }
        }
    }

    fn play(&mut self) {
        for _ in 0..150 {
            let random = &mut self.pair.cluster.random;
            let (method, len) = (random.next() % UNSERVED, random.some_of(100_000));
            match random.below(12) {
                0..3 => self.call(method, len),
                // More than can be offered at once.
                3 if random.one_in(150) => (0..MAX_OFFERS + 1100).for_each(|_| self.call(UNSERVED, 8)),
                3 => self.call(UNSERVED, len),
                4 => self.cancel_one(),
                5..8 => _ = self.take_request(method),
                8..10 if !self.unanswered.is_empty() => self.answer_one(),
                10 => self.poll(),
                _ => {}
            }
            self.pair.stir();
        }
    }

    /// Answers all that can be answered. Only calls of the method that is not served may be left.
    fn serve_all(&mut self) {
        loop {
            let took = (0..UNSERVED).fold(false, |any, method| self.take_request(method) | any);
            (0..self.unanswered.len()).for_each(|_| self.answer_one());
            if self.pair.cluster.run_dry() == 0 && !took {
                break;
            }
        }
        self.poll();
        let stuck = self.pending.iter().find(|&(&number, _)| self.records[number].method != UNSERVED);
        assert!(stuck.is_none(), "{stuck:?} never ends");
    }

    fn wind_down(mut self) {
        self.pending.into_values().for_each(|(call, _)| call.cancel(self.pair.engine(CLIENT)));
        let receives = self.serving.into_iter().filter_map(|(receive, _)| receive);
        receives.for_each(|receive| self.pair.engine(SERVER).cancel_recv(receive));
        self.pair.wind_down();
    }
}

#[test]
fn calls_get_their_own_replies_and_an_unserved_method_holds_up_no_other() {
    super::for_seeds(0..60, |seed| {
        let mut calls = Calls::new(seed);
        calls.play();
        if seed % 4 > 0 {
            calls.check_cancellations();
            calls.serve_all();
        }
        if seed % 2 == 0 {
            calls.pair.cluster.stop(SERVER);
            calls.pair.cluster.run_dry();
            calls.poll();
            assert!(calls.pending.is_empty(), "a call outlives its server");
        }
        calls.wind_down();
    });
}

#[test]
fn a_drain_leaves_each_call_answered_or_known_not_to_have_run() {
    super::for_seeds(0..60, |seed| {
        let mut calls = Calls::new(seed);
        calls.play();
        calls.drain();
        calls.play();
        calls.serve_all();
        assert!(calls.pending.is_empty(), "a call outlives the drain");
        let server = Endpoint::Peer(calls.pair.conns[SERVER]);
        assert!(matches!(calls.pair.engine(SERVER).close_result(server), Some(Ok(()))));
        calls.wind_down();
    });
}
