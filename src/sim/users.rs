//! Simulated users: they start, poll, cancel and drop operations as the public futures do, and tell the ledger.

use super::Run;
use super::ledger::{Asked, LONGEST_BYTES, Sent, Standing, contents};
use crate::collectives::CallId;
use crate::memory::{Payload, Storage};
use crate::proto::wire::{OVERHEAD_BYTES, context};
use crate::proto::{Body, Endpoint, Filter, Outgoing, Owner, RecvId, RecvTarget, Route, SendTicket, WaiterId, Wanted};

#[derive(Debug)]
pub enum Operation {
    /// With its number in the ledger.
    Send(SendTicket, usize),
    Receive(RecvId, usize),
    /// With its number in the group.
    Collective(CallId, usize),
    /// With the shuffle's index; for a user's message also its receiver, and its number among those for that rank.
    ShuffleSend(SendTicket, usize, Option<[usize; 2]>),
    ShuffleNext(usize),
    Close,
}

/// A future.
#[derive(Debug)]
pub struct Pending {
    pub operation: Operation,
    /// Set once it has been polled.
    waiter: Option<WaiterId>,
}

impl Run {
    pub fn hold(&mut self, end: usize, operation: Operation) {
        self.pending[end].push(Pending { operation, waiter: None });
        self.cluster.tidy(self.ledger.ends[end].node);
    }

    fn route(&self, end: usize, other: Option<usize>) -> Route {
        let own = &self.ledger.ends[end];
        match own.endpoint.expect("the handle is held") {
            Endpoint::Peer(conn) => Route::peer(Some(conn), context::PLAIN),
            Endpoint::Group(group) => Route {
                context: self.cluster.nodes[own.node].engine.contexts_of(group).0,
                member: other.map(|other| other - own.fellows.start),
            },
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

    pub fn note_cost(&mut self, len: usize) {
        self.largest_cost = self.largest_cost.max(len + len / 8 + OVERHEAD_BYTES);
    }

    pub fn send(&mut self, end: usize, to: usize, tag: u64, len: usize, sync: bool) {
        let (id, node, route) = (self.ledger.sent.len(), self.ledger.ends[end].node, self.route(end, Some(to)));
        let bytes = contents(id, len);
        let payload = match self.cluster.random.below(8) {
            0 => Payload::from_segments([bytes.slice(..len / 3), bytes.slice(len / 3..)]),
            _ => bytes.into(),
        };
        let (engine, links) = (&mut self.cluster.nodes[node].engine, &mut self.cluster.net.of(node));
        let mut message = Outgoing { tag, aux: id as u64, sync, body: Body::Owned(payload) };
        let ticket = engine.send(links, route, &mut message, Owner::Future);
        let void = matches!(ticket, SendTicket::Failed(_));
        self.ledger.sent.push(Sent { from: end, to, tag, len, sync, void, failed: false, receive: None });
        self.note_cost(len);
        self.hold(end, Operation::Send(ticket, id));
    }

    pub fn receive(&mut self, end: usize, from: Option<usize>, [tag, mask]: [u64; 2], target: RecvTarget) {
        let unit = if let RecvTarget::Buffer(storage) = &target { storage.unit() } else { 1 };
        let (id, is_probe) = (self.ledger.asked.len(), matches!(target, RecvTarget::Probe(_)));
        self.ledger.asked.push(Asked { end, from, tag, mask, unit, is_probe, cancelled_at: None });
        let (route, wanted) =
            (self.route(end, from), Wanted { filter: Filter::new(tag, mask), aux: 0, owner: Owner::Future });
        match self.cluster.nodes[self.ledger.ends[end].node].engine.recv(route, wanted, target) {
            Ok(receive) => self.hold(end, Operation::Receive(receive, id)),
            Err(error) => self.ledger.receive_failed(id, &error),
        }
    }

    pub fn receive_something(&mut self, end: usize) {
        let from =
            Some(self.some_fellow(end)).filter(|_| self.ledger.ends[end].is_peer || self.cluster.random.one_in(2));
        let random = &mut self.cluster.random;
        let filter = [random.next() % 3, random.pick(&[u64::MAX, u64::MAX, 0, 0, 1])];
        let target = match random.below(8) {
            0 => RecvTarget::Probe(0),
            1 => RecvTarget::Buffer(Storage::from_vec(Vec::<u32>::with_capacity(random.some_of(4096)))),
            2 => RecvTarget::Buffer(Storage::from_vec(Vec::<u8>::with_capacity(random.some_of(self.longest_bytes)))),
            3..6 if self.lends => {
                let len = self.some_len();
                self.rooms.lend(self.ledger.asked.len(), len)
            }
            _ => RecvTarget::Fresh,
        };
        self.receive(end, from, filter, target);
    }

    /// Polls each of the end's futures, and says whether any resolved.
    pub fn poll(&mut self, end: usize) -> bool {
        let mut futures = std::mem::take(&mut self.pending[end]);
        let before = futures.len();
        futures.retain_mut(|future| {
            self.cluster.wake(self.ledger.ends[end].node);
            let asleep = future.waiter.is_some_and(|waiter| !self.cluster.waiters[waiter]);
            let resolved = self.try_collect(end, &mut future.operation);
            assert!(!(resolved && asleep), "{:?} ended, and its task was not woken", future.operation);
            if !resolved && !asleep {
                let waiter = *future.waiter.insert(self.cluster.waiters.insert(false));
                self.park(end, &mut future.operation, waiter);
            }
            !resolved
        });
        let any_resolved = futures.len() < before;
        // One that resolves may start another.
        self.pending[end].splice(..0, futures);
        self.cluster.tidy(self.ledger.ends[end].node);
        any_resolved
    }

    fn park(&mut self, end: usize, operation: &mut Operation, waiter: WaiterId) {
        let own = &self.ledger.ends[end];
        let node = &mut self.cluster.nodes[own.node];
        match operation {
            Operation::Send(ticket, _) => node.engine.park_send(ticket, waiter),
            Operation::Receive(receive, _) => node.engine.park_recv(*receive, waiter),
            Operation::Collective(call, _) => node.runner.park(*call, waiter),
            Operation::ShuffleSend(ticket, at, _) => self.park_in_shuffle(*at, Some(ticket), waiter),
            Operation::ShuffleNext(at) => self.park_in_shuffle(*at, None, waiter),
            Operation::Close => node.engine.park_close(own.endpoint.expect("a future holds its handle"), waiter),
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
                Ok(mut delivery) => {
                    self.rooms.copy_out(*id, &mut delivery.contents);
                    self.ledger.received(*id, delivery);
                }
                Err(error) => self.ledger.receive_failed(*id, &error),
            },
            Operation::Collective(call, _) if !node.runner.has_ended(*call) => return false,
            Operation::Collective(call, number) => {
                let result = node.runner.collect(*call);
                self.collective_ended(end, *number, result);
            }
            Operation::ShuffleSend(ticket, at, place) => return self.poll_shuffle_send(*at, ticket, *place),
            Operation::ShuffleNext(at) => return self.poll_shuffle_next(*at),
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

    /// A receive into lent memory cannot give back a message that has matched it.
    pub fn may_give_up(&self, end: usize, index: usize) -> bool {
        let Operation::Receive(receive, id) = self.pending[end][index].operation else { return true };
        !self.rooms.is_lent(id) || self.cluster.nodes[self.ledger.ends[end].node].engine.is_unmatched(receive)
    }

    /// Drops a future; a send may be cancelled instead.
    pub fn give_up(&mut self, end: usize, index: usize) {
        let home = self.ledger.ends[end].node;
        let node = &mut self.cluster.nodes[home];
        match self.pending[end].swap_remove(index).operation {
            Operation::Send(ticket, _) if self.cluster.random.one_in(2) => node.engine.abandon_send(&ticket),
            Operation::Send(ticket, id) => self.ledger.sent[id].void = node.engine.cancel_send(&ticket),
            Operation::Receive(receive, id) => {
                node.engine.cancel_recv(receive);
                self.ledger.asked[id].cancelled_at = Some(self.ledger.asked.len());
                self.overdrafts[home] += self.largest_cost;
            }
            Operation::Collective(call, _) => node.runner.abandon(&mut node.engine, call),
            Operation::ShuffleSend(ticket, at, _) => self.give_up_in_shuffle(at, Some(&ticket)),
            Operation::ShuffleNext(at) => self.give_up_in_shuffle(at, None),
            Operation::Close => {}
        }
        self.cluster.tidy(home);
    }

    pub fn close(&mut self, end: usize) {
        self.open_groups_of(self.ledger.ends[end].node);
        let own = &mut self.ledger.ends[end];
        own.standing = Standing::Closed;
        let (node, links) = (&mut self.cluster.nodes[own.node], &mut self.cluster.net.of(own.node));
        let endpoint = own.endpoint.expect("the handle is held");
        if let Endpoint::Group(group) = endpoint {
            node.runner.shuffles(group).prepare_close(&mut node.engine, links);
        }
        node.engine.close(links, endpoint);
        self.hold(end, Operation::Close);
    }

    /// Drops the handle, and the futures and shuffles that share it.
    pub fn release(&mut self, end: usize) {
        self.open_groups_of(self.ledger.ends[end].node);
        while !self.pending[end].is_empty() {
            self.give_up(end, 0);
        }
        self.drop_shuffles(end);
        let own = &mut self.ledger.ends[end];
        if own.standing == Standing::Open {
            own.standing = Standing::Dropped;
        }
        let links = &mut self.cluster.net.of(own.node);
        self.cluster.nodes[own.node].engine.release(links, own.endpoint.take().expect("the handle is held"));
        self.cluster.tidy(own.node);
    }
}
