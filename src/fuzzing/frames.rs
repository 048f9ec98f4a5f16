//! An engine between a user who does anything and another end that says anything.

use std::time::Duration;

use bytes::Bytes;

use super::Input;
use crate::ErrorKind;
use crate::memory::{Payload, Storage};
use crate::proto::wire::{FIRST_GROUP_CONTEXT, Frame, Label, MAX_DATA_BYTES, Refusal, Remote, ZeroCopy};
use crate::proto::{
    Body, ConnId, Deferred, Endpoint, Engine, Limits, Links, Outbound, RecvId, Route, Sink, Ticket, Wanted,
};

const MAX_MESSAGE_BYTES: usize = 2 * MAX_DATA_BYTES;
static ZEROS: [u8; MAX_MESSAGE_BYTES] = [0; MAX_MESSAGE_BYTES];

/// A link that throws away what it has room for.
#[derive(Debug, Default)]
pub struct Drain {
    pub room_bytes: usize,
    /// It offers and takes part in transfers without a copy.
    pub registers: bool,
    registered: Vec<(u64, Payload)>,
    fetching: Vec<(u64, usize, Storage)>,
}

impl Links for Drain {
    fn write(&mut self, _: ConnId, head: &[u8], body: &[u8]) -> usize {
        let count = self.room_bytes.min(head.len() + body.len());
        self.room_bytes -= count;
        count
    }

    fn backlog(&self, _: ConnId) -> usize {
        0
    }

    fn undelivered(&mut self, _: ConnId) -> usize {
        usize::from(self.room_bytes == 0)
    }

    fn zero_copy(&self, _: ConnId, _: &Payload) -> ZeroCopy {
        if self.registers { ZeroCopy::Read } else { ZeroCopy::None }
    }

    fn register(&mut self, _: ConnId, id: u64, payload: Payload) -> Result<Remote, Payload> {
        if !self.registers {
            return Err(payload);
        }
        self.registered.push((id, payload));
        Ok(Remote { address: id, key: 0 })
    }

    fn deregister(&mut self, _: ConnId, id: u64, _: bool) -> Option<Payload> {
        self.registered.extract_if(.., |registered| registered.0 == id).next().map(|registered| registered.1)
    }

    fn fetch(&mut self, _: ConnId, id: u64, _: Remote, len: usize, storage: Storage) -> Result<(), Storage> {
        if !self.registers {
            return Err(storage);
        }
        self.fetching.push((id, len, storage));
        Ok(())
    }

    fn view(&mut self, _: ConnId, _: Remote, len: usize) -> Option<Bytes> {
        self.registers.then(|| Bytes::from_static(&ZEROS[..len]))
    }
}

/// An engine with one connection: to a peer, or to rank 1 of three.
#[derive(Debug)]
pub struct Victim {
    pub engine: Engine,
    pub link: Drain,
    pub conn: ConnId,
    pub route: Route,
    endpoint: Endpoint,
    context: u64,
    now: Duration,
    receives: Vec<RecvId>,
    sends: Vec<Ticket>,
    overdraft_bytes: usize,
}

impl Victim {
    pub fn new(is_peer: bool, budget_bytes: usize) -> Victim {
        let mut engine = Engine::new(Limits { eager_bytes: 1000, budget_bytes, close_timeout: Duration::from_secs(3) });
        let limit = MAX_MESSAGE_BYTES as u64;
        let (conn, route, endpoint, context) = if is_peer {
            let conn = engine.add_peer(String::new(), limit);
            (conn, Route::Peer { conn, context: 0 }, Endpoint::Peer(conn), 0)
        } else {
            let (scope, _) = engine.start_job(0, 3, limit).unwrap();
            let conn = engine.attach_rank(1, limit).unwrap();
            (conn, Route::Member { scope, rank: 1 }, Endpoint::Scope(scope), FIRST_GROUP_CONTEXT)
        };
        let (link, now, receives, sends, overdraft_bytes) = Default::default();
        Victim { engine, link, conn, route, endpoint, context, now, receives, sends, overdraft_bytes }
    }

    /// The other end sends `frame`, without the message bytes that follow it.
    pub fn hear(&mut self, frame: &Frame) {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.engine.receive(self.conn, &bytes);
    }

    /// A well-formed frame whose numbers are likely to mean something.
    fn plausible_frame(&self, input: &mut Input<'_>) -> Frame {
        let [kind, choice, small] = [input.byte(), input.byte(), input.byte()];
        let (id, flag, pick) = (u64::from(small % 8), choice & 1 == 1, usize::from(choice / 2 % 3));
        let context = self.context + u64::from(choice).saturating_sub(251);
        let (label, len) = (Label { context, tag: u64::from(small / 64), aux: 0 }, input.len(MAX_MESSAGE_BYTES + 1));
        let zero_copy = [ZeroCopy::None, ZeroCopy::Read, ZeroCopy::View][pick];
        match kind % 13 {
            0 => Frame::Eager { label, len },
            1 => Frame::Offer { label, id, len: len as u64, sync: flag, zero_copy },
            2 => Frame::Pull { id, registered: flag },
            3 => Frame::Refuse { id, why: [Refusal::Discarded, Refusal::Closed, Refusal::Dropped][pick] },
            4 => Frame::Data { id, len },
            5 => Frame::Registered { id, remote: flag.then_some(Remote { address: 0, key: 0 }) },
            6 => Frame::Done { id },
            7 => Frame::Credit { lane: pick % 2, bytes: len as u64, full: flag },
            8 => Frame::Ready,
            9 => Frame::Left { context, dropped: flag, calls: id },
            10 => Frame::LeftAck { context },
            11 => Frame::Lost { context, job_rank: small.into(), calls: len as u64 },
            _ => {
                Frame::Broken { context, call: id, kind: ErrorKind::Io, rank: Some(small.into()), text: String::new() }
            }
        }
    }

    fn step(&mut self, input: &mut Input<'_>) {
        let (action, choice) = (input.byte(), input.byte());
        let pick = usize::from(choice);
        match action % 16 {
            0 => self.engine.receive(self.conn, input.take(pick)),
            1..6 => {
                let frame = self.plausible_frame(input);
                self.hear(&frame);
                if let (Frame::Eager { len, .. } | Frame::Data { len, .. }, 1..) = (frame, choice % 8) {
                    self.engine.receive(self.conn, &ZEROS[..len.min(MAX_MESSAGE_BYTES)]);
                }
            }
            6 => self.engine.receive(self.conn, &ZEROS[..input.len(MAX_MESSAGE_BYTES)]),
            7 | 8 => self.post_receive(choice),
            9 => {
                let body = Body::Owned(Bytes::from_static(&ZEROS[..input.len(MAX_MESSAGE_BYTES)]).into());
                let mut message = Outbound { tag: 0, aux: 0, sync: choice & 1 == 1, body };
                self.sends.push(self.engine.send(&mut self.link, self.route, &mut message));
            }
            10 if pick < self.receives.len() => self.end_receive(pick, action < 128),
            11 if pick < self.sends.len() => _ = self.engine.cancel_send(self.sends.swap_remove(pick)),
            12 | 13 => {
                (self.link.room_bytes, self.link.registers) = (input.len(MAX_MESSAGE_BYTES), choice & 1 == 1);
                self.engine.transmit(&mut self.link, self.conn);
            }
            14 => {
                if let Some((id, len, mut storage)) = self.link.fetching.pop() {
                    storage.extend(&ZEROS[..len]);
                    self.engine.fetched(self.conn, id, storage);
                }
            }
            15 if choice == 255 => self.engine.link_ended(self.conn, "it hung up"),
            15 if choice > 250 => self.engine.close(self.endpoint),
            _ => self.pass_time(Duration::from_millis(choice.into())),
        }
    }

    fn post_receive(&mut self, choice: u8) {
        let sink = match choice % 4 {
            0 => Sink::Probe(0),
            1 => Sink::Buffer(Storage::from_vec(Vec::<u32>::with_capacity(16))),
            _ => Sink::Fresh,
        };
        let from = match self.endpoint {
            Endpoint::Scope(scope) if choice & 4 != 0 => Route::AnyMember { scope },
            _ => self.route,
        };
        let wanted = Wanted { from, tag: u64::from(choice / 64), mask: if choice & 8 == 0 { 0 } else { u64::MAX } };
        self.receives.extend(self.engine.recv(wanted, sink));
    }

    fn end_receive(&mut self, index: usize, collect: bool) {
        let receive = self.receives.swap_remove(index);
        if collect && self.engine.is_received(receive) {
            drop(self.engine.collect_recv(receive));
        } else {
            self.engine.cancel_recv(receive);
            self.overdraft_bytes += 2 * MAX_MESSAGE_BYTES;
        }
    }

    fn pass_time(&mut self, time: Duration) {
        self.now += time;
        self.engine.settle(&mut self.link, self.now);
        self.engine.outbox.deferred.drain(..).for_each(Deferred::run);
    }

    /// Whatever has happened, all can be ended and freed.
    fn shut_down(mut self) {
        self.engine.link_ended(self.conn, "it hung up");
        (0..self.receives.len()).for_each(|_| self.end_receive(0, true));
        self.sends.drain(..).for_each(|ticket| self.engine.abandon_send(ticket));
        self.engine.release_handle(self.endpoint);
        (0..3).for_each(|_| self.pass_time(Duration::from_secs(2)));
        assert!(!self.engine.has_deadlines() && !self.engine.has_operations(), "something is left: {:?}", self.engine);
    }
}

/// Plays `data` as frames, well-formed or not, mixed with a user's calls. The engine's accounts must stay right.
pub fn frames(data: &[u8]) {
    let mut input = Input(data);
    let mut victim = Victim::new(input.byte() & 1 == 0, input.len(4 * MAX_MESSAGE_BYTES));
    while !input.0.is_empty() {
        victim.step(&mut input);
        victim.engine.audit(victim.overdraft_bytes);
    }
    victim.shut_down();
}
