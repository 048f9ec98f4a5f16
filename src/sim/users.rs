//! Simulated users: they start, poll, cancel and drop operations as the public futures do, and tell the ledger.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};

use super::Run;
use super::ledger::{Asked, LONGEST_BYTES, Sent, Standing, contents};
use crate::collectives::CallId;
use crate::memory::{Payload, Storage};
use crate::proto::wire::OVERHEAD_BYTES;
use crate::proto::{Body, Endpoint, Outbound, RecvId, Route, Sink, Ticket, Wanted};

#[derive(Debug)]
pub enum Operation {
    /// With its number in the ledger.
    Send(Ticket, usize),
    Receive(RecvId, usize),
    /// With its number in the group.
    Collective(CallId, usize),
    Close,
}

#[derive(Debug, Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// A future.
#[derive(Debug)]
pub struct Pending {
    pub operation: Operation,
    /// Set once it has been polled.
    woken: Option<Arc<Woken>>,
}

impl Run {
    pub fn hold(&mut self, end: usize, operation: Operation) {
        self.pending[end].push(Pending { operation, woken: None });
        self.cluster.tidy(self.ledger.ends[end].node);
    }

    fn route(&self, end: usize, other: Option<usize>) -> Route {
        let own = &self.ledger.ends[end];
        match (own.endpoint.expect("the handle is held"), other) {
            (Endpoint::Peer(conn), _) => Route::Peer { conn, context: 0 },
            (Endpoint::Scope(scope), Some(other)) => Route::Member { scope, rank: other - own.fellows.start },
            (Endpoint::Scope(scope), None) => Route::AnyMember { scope },
        }
    }

    pub fn some_fellow(&mut self, end: usize) -> usize {
        let own = &self.ledger.ends[end];
        match own.is_peer {
            true => own.fellows.start + usize::from(end == own.fellows.start),
            false => own.fellows.start + self.cluster.random.below(own.fellows.len()),
        }
    }

    pub fn some_len(&mut self) -> usize {
        let random = &mut self.cluster.random;
        let len = match random.below(8) {
            0 => random.pick(&[0, 64, 4096, 65_536, 256 << 10, 1 << 20]) + random.below(2),
            1 => self.longest_bytes - random.below(self.longest_bytes / 2),
            _ => random.some_of(self.longest_bytes),
        };
        len.min(self.longest_bytes).min(LONGEST_BYTES) & if random.one_in(4) { !0 } else { !3 }
    }

    pub fn send(&mut self, end: usize, to: usize, tag: u64, len: usize, sync: bool) {
        let (id, node, route) = (self.ledger.sent.len(), self.ledger.ends[end].node, self.route(end, Some(to)));
        let bytes = contents(id, len);
        let payload = match self.cluster.random.below(8) {
            0 => Payload::from_segments([bytes.slice(..len / 3), bytes.slice(len / 3..)]),
            _ => bytes.into(),
        };
        let (engine, links) = (&mut self.cluster.nodes[node].engine, &mut self.cluster.net.of(node));
        let mut message = Outbound { tag, aux: id as u64, sync, body: Body::Owned(payload) };
        let ticket = engine.send(links, route, &mut message);
        if to == end {
            let local = self.cluster.nodes[node].local;
            self.cluster.nodes[node].engine.transmit(&mut self.cluster.net.of(node), local);
            while self.cluster.read(node, local, usize::MAX).is_some() {}
        }
        let void = matches!(ticket, Ticket::Failed(_));
        self.ledger.sent.push(Sent { from: end, to, tag, len, sync, void, failed: false, receive: None });
        self.largest_cost = self.largest_cost.max(len + len / 8 + OVERHEAD_BYTES);
        self.hold(end, Operation::Send(ticket, id));
    }

    pub fn receive(&mut self, end: usize, from: Option<usize>, [tag, mask]: [u64; 2], sink: Sink) {
        let unit = if let Sink::Buffer(storage) = &sink { storage.unit() } else { 1 };
        let (id, is_probe) = (self.ledger.asked.len(), matches!(sink, Sink::Probe(_)));
        self.ledger.asked.push(Asked { end, from, tag, mask, unit, is_probe, cancelled_at: None });
        let wanted = Wanted { from: self.route(end, from), tag, mask };
        match self.cluster.nodes[self.ledger.ends[end].node].engine.recv(wanted, sink) {
            Ok(receive) => self.hold(end, Operation::Receive(receive, id)),
            Err(error) => self.ledger.receive_failed(id, &error),
        }
    }

    pub fn receive_something(&mut self, end: usize) {
        let from =
            Some(self.some_fellow(end)).filter(|_| self.ledger.ends[end].is_peer || self.cluster.random.one_in(2));
        let random = &mut self.cluster.random;
        let filter = [random.next() % 3, random.pick(&[u64::MAX, u64::MAX, 0, 0, 1])];
        let sink = match random.below(8) {
            0 => Sink::Probe(0),
            1 => Sink::Buffer(Storage::from_vec(Vec::<u32>::with_capacity(random.some_of(4096)))),
            2 => Sink::Buffer(Storage::from_vec(Vec::<u8>::with_capacity(random.some_of(self.longest_bytes)))),
            _ => Sink::Fresh,
        };
        self.receive(end, from, filter, sink);
    }

    /// Polls each of the end's futures, and says whether any resolved.
    pub fn poll(&mut self, end: usize) -> bool {
        let mut futures = std::mem::take(&mut self.pending[end]);
        let before = futures.len();
        futures.retain_mut(|future| {
            let asleep = future.woken.as_ref().is_some_and(|woken| !woken.0.load(Relaxed));
            let resolved = self.try_collect(end, &mut future.operation);
            assert!(!(resolved && asleep), "{:?} ended, and its task was not woken", future.operation);
            if !resolved && !asleep {
                self.park(end, &future.operation, &future.woken.insert(Arc::default()).clone().into());
            }
            !resolved
        });
        self.pending[end] = futures;
        self.cluster.tidy(self.ledger.ends[end].node);
        self.pending[end].len() < before
    }

    fn park(&mut self, end: usize, operation: &Operation, waker: &Waker) {
        let own = &self.ledger.ends[end];
        let node = &mut self.cluster.nodes[own.node];
        match operation {
            Operation::Send(ticket, _) => node.engine.park_send(ticket, waker.clone()),
            Operation::Receive(receive, _) => node.engine.park_recv(*receive, waker.clone()),
            Operation::Collective(call, _) => node.runner.park(&mut node.engine, *call, waker.clone()),
            Operation::Close => node.engine.park_close(own.endpoint.expect("a future holds its handle"), waker.clone()),
        }
    }

    fn try_collect(&mut self, end: usize, operation: &mut Operation) -> bool {
        let own = &mut self.ledger.ends[end];
        let (links, node) = (self.cluster.net.of(own.node), &mut self.cluster.nodes[own.node]);
        match operation {
            Operation::Send(ticket, id) => {
                if !node.engine.is_sent(&links, ticket) {
                    return false;
                }
                self.ledger.send_ended(*id, &node.engine.collect_send(ticket));
            }
            Operation::Receive(receive, _) if !node.engine.is_received(*receive) => return false,
            Operation::Receive(receive, id) => match node.engine.collect_recv(*receive) {
                Ok(delivery) => self.ledger.received(*id, &delivery),
                Err(error) => self.ledger.receive_failed(*id, &error),
            },
            Operation::Collective(call, _) if !node.runner.has_ended(*call) => return false,
            Operation::Collective(call, number) => {
                let result = node.runner.collect(&mut node.engine, *call);
                self.collective_ended(end, *number, result);
            }
            Operation::Close => {
                let Some(result) = node.engine.close_result(own.endpoint.expect("a future holds its handle")) else {
                    return false;
                };
                own.closed_well = result.is_ok();
                let timed_out = result.as_ref().is_err_and(|error| error.kind() == crate::ErrorKind::TimedOut);
                assert!(!timed_out || own.expired, "{result:?} before its time");
            }
        }
        true
    }

    /// Drops a future; a send may be cancelled instead.
    pub fn give_up(&mut self, end: usize, index: usize) {
        let home = self.ledger.ends[end].node;
        let node = &mut self.cluster.nodes[home];
        match self.pending[end].swap_remove(index).operation {
            Operation::Send(ticket, _) if self.cluster.random.one_in(2) => node.engine.abandon_send(ticket),
            Operation::Send(ticket, id) => self.ledger.sent[id].void = node.engine.cancel_send(ticket),
            Operation::Receive(receive, id) => {
                node.engine.cancel_recv(receive);
                self.ledger.asked[id].cancelled_at = Some(self.ledger.asked.len());
                self.overdrafts[home] += self.largest_cost;
            }
            Operation::Collective(call, _) => node.runner.abandon(&mut node.engine, call),
            Operation::Close => {}
        }
        self.cluster.tidy(home);
    }

    pub fn close(&mut self, end: usize) {
        self.open_groups_of(self.ledger.ends[end].node);
        let own = &mut self.ledger.ends[end];
        own.standing = Standing::Closed;
        self.cluster.nodes[own.node].engine.close(own.endpoint.expect("the handle is held"));
        self.hold(end, Operation::Close);
    }

    /// Drops the handle, and the futures that share it.
    pub fn release(&mut self, end: usize) {
        self.open_groups_of(self.ledger.ends[end].node);
        while !self.pending[end].is_empty() {
            self.give_up(end, 0);
        }
        let own = &mut self.ledger.ends[end];
        if own.standing == Standing::Open {
            own.standing = Standing::Dropped;
        }
        self.cluster.nodes[own.node].engine.release_handle(own.endpoint.take().expect("the handle is held"));
        self.cluster.settle(own.node);
    }
}
