//! Calls between two peers. Each gets its own reply, and is served once and in its method's order. A method that nobody
//! serves holds up no other.

use std::collections::BTreeMap;

use super::ledger::contents;
use super::pair::Pair;
use crate::ErrorKind;
use crate::proto::wire::{MAX_OFFERS, context};
use crate::proto::{Outgoing, RecvId, WaiterId};
use crate::services::call::{Outcome, PendingCall};

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// Methods below this are served, and this one is not.
const UNSERVED: u64 = 3;

struct Record {
    method: u64,
    len: usize,
    /// The length of the reply, once there is one; `None` if the server dropped the request.
    reply: Option<Option<usize>>,
}

struct Calls {
    pair: Pair,
    /// By the call's number.
    records: Vec<Record>,
    pending: BTreeMap<usize, (PendingCall, Option<WaiterId>)>,
    /// By method: the server's receive, and the latest call that it has had.
    serving: [(Option<RecvId>, Option<usize>); UNSERVED as usize],
    unanswered: Vec<usize>,
}

impl Calls {
    fn call(&mut self, method: u64, len: usize) {
        let (number, cluster) = (self.records.len(), &mut self.pair.cluster);
        let request = &mut Outgoing::new(method, number as u64, contents(number, len).into());
        let (engine, links) = (&mut cluster.nodes[CLIENT].engine, &mut cluster.net.of(CLIENT));
        let call = PendingCall::start(engine, links, PendingCall::routes_to(self.pair.conns[CLIENT]), request).unwrap();
        self.records.push(Record { method, len, reply: None });
        self.pending.insert(number, (call, None));
        cluster.tidy(CLIENT);
    }

    fn cancel_one(&mut self) {
        let from = self.pair.cluster.random.below(self.records.len() + 1);
        let number = self.pending.range(from..).next().map(|(&number, _)| number);
        if let Some((call, _)) = number.and_then(|number| self.pending.remove(&number)) {
            call.cancel(self.pair.engine(CLIENT));
            self.pair.cluster.tidy(CLIENT);
        }
    }

    /// Takes the next request of the method, and says whether there was one.
    fn take_request(&mut self, method: u64) -> bool {
        let (receive, latest) = &mut self.serving[method as usize];
        let Some(request) = self.pair.next(SERVER, receive, context::REQUEST, method) else { return false };
        let request = request.unwrap();
        let (number, record) = (request.aux as usize, &self.records[request.aux as usize]);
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
        let reply = Outgoing::new(number as u64, outcome as u64, contents(number + 1, len.unwrap_or(0)).into());
        self.pair.send(SERVER, context::REPLY, reply);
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
}

#[test]
fn calls_get_their_own_replies_and_an_unserved_method_holds_up_no_other() {
    super::for_seeds(0..60, |seed| {
        let (records, pending, serving, unanswered) = Default::default();
        let mut calls = Calls { pair: Pair::new(seed), records, pending, serving, unanswered };
        calls.play();
        if seed % 4 > 0 {
            calls.serve_all();
        }
        if seed % 2 == 0 {
            calls.pair.cluster.stop(SERVER);
            calls.pair.cluster.run_dry();
            calls.poll();
            assert!(calls.pending.is_empty(), "a call outlives its server");
        }
        calls.pending.into_values().for_each(|(call, _)| call.cancel(calls.pair.engine(CLIENT)));
        let receives = calls.serving.into_iter().filter_map(|(receive, _)| receive);
        receives.for_each(|receive| calls.pair.engine(SERVER).cancel_recv(receive));
        calls.pair.wind_down();
    });
}
