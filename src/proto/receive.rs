//! Receives and probes, from the call to its result.

use std::task::Waker;

use slab::Slab;

use super::matching::{Address, Pattern};
use super::message::{Claim, Message, Place, Stage};
use super::wire::Label;
use super::{Combine, ConnId, Engine, Owner, PartEvent, Range, Route, ScopeId};
use crate::memory::Storage;
use crate::{Error, ErrorKind, Result};

/// What a receive's future holds.
#[derive(Clone, Copy, Debug)]
pub struct RecvId(pub(super) u32);

/// What a receive or probe asks for.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub from: Route,
    pub tag: u64,
    pub mask: u64,
}

/// A received message, or for a probe its envelope.
#[derive(Debug)]
pub struct Delivery<C = Sink> {
    pub tag: u64,
    pub aux: u64,
    /// The rank in the group, or the peer's id.
    pub source: usize,
    pub contents: C,
}

/// Where a receive wants its bytes, and in the end has them.
#[derive(Debug)]
pub enum Sink {
    /// In memory that the library allocates.
    Fresh,
    Buffer(Storage),
    /// The matched message has the buffer; this empty one remembers its type.
    Lent(Storage),
    Range(Range, Option<Combine>),
    /// Nowhere: a probe only learns the length.
    Probe(usize),
}

impl Sink {
    /// Takes a whole message; `false` without memory.
    #[inline(always)]
    pub fn copy_from(&mut self, arena: &mut Slab<Storage>, bytes: &[u8]) -> bool {
        match self {
            Sink::Buffer(storage) => {
                storage.replace_in_place(bytes) || storage.prepare(bytes.len()).then(|| storage.extend(bytes)).is_some()
            }
            Sink::Range(range, combine) => {
                range.land(arena, 0, bytes, *combine);
                true
            }
            _ => self.allocate_copy(bytes),
        }
    }

    fn allocate_copy(&mut self, bytes: &[u8]) -> bool {
        let Some(mut storage) = Storage::allocate(bytes.len()) else { return false };
        storage.extend(bytes);
        *self = Sink::Buffer(storage);
        true
    }

    #[inline(always)]
    fn take_buffer(&mut self) -> Option<Storage> {
        let Sink::Buffer(_) = self else { return None };
        let Sink::Buffer(storage) = std::mem::replace(self, Sink::Fresh) else { unreachable!("just matched") };
        Some(storage)
    }

    /// The buffer, with room for `len` bytes.
    pub fn lend(&mut self, len: usize) -> Option<Storage> {
        let Sink::Buffer(storage) = self else { return None };
        let lent = storage.prepare(len).then(|| Sink::Lent(storage.empty_alike()))?;
        let storage = self.take_buffer();
        *self = lent;
        storage
    }
}

#[derive(Debug)]
pub enum RecvState {
    Posted,
    /// Matched by this message, which is still arriving.
    Bound(u32),
    /// Its message will never arrive, and it is about to be matched anew.
    Orphaned,
    /// The message from the end with this name is in the sink, and `pattern`, `aux` and `order` are the message's.
    Done {
        name: usize,
    },
    /// With `report`, it is the one receive that tells its group of the death of that job rank.
    Failed {
        error: Error,
        report: Option<u32>,
    },
}

#[derive(Debug)]
pub struct Receive {
    pub pattern: Pattern,
    /// For a collective's part, `pattern.tag` and this are the signature that the message must have.
    pub aux: u64,
    pub order: u64,
    pub scope: Option<ScopeId>,
    pub sink: Sink,
    pub state: RecvState,
    pub owner: Owner,
}

impl Receive {
    /// The sink has the message with this `label` and `order`, from the end with this `name`.
    #[inline(always)]
    pub fn finish(&mut self, conn: ConnId, name: usize, label: Label, order: u64) {
        (self.pattern.tag, self.pattern.source, self.aux, self.order) = (label.tag, conn, label.aux, order);
        // An unfinished receive's state owns nothing.
        std::mem::forget(std::mem::replace(&mut self.state, RecvState::Done { name }));
    }
}

impl Engine {
    /// Starts a receive into `sink`, or a probe.
    pub fn recv(&mut self, wanted: Wanted, sink: Sink) -> Result<RecvId> {
        if let Some(pattern) = self.express_pattern(wanted).filter(|_| !matches!(sink, Sink::Probe(_))) {
            return Ok(self.express_recv(pattern, || sink));
        }
        let (context, source, scope) = match wanted.from {
            Route::Peer { conn, context } => (context, conn, None),
            Route::Member { scope, rank } => {
                self.scopes[scope].check_open()?;
                (self.scopes[scope].context, self.conn_of(scope, rank)?, Some(scope))
            }
            Route::AnyMember { scope } => {
                self.scopes[scope].check_open()?;
                (self.scopes[scope].context, ConnId::ANY, Some(scope))
            }
        };
        let pattern = Pattern { context, tag: wanted.tag, mask: wanted.mask, source };
        Ok(RecvId(self.start_receive(pattern, 0, scope, sink, Owner::Future)))
    }

    #[inline(always)]
    pub(super) fn start_receive(
        &mut self,
        pattern: Pattern,
        aux: u64,
        scope: Option<ScopeId>,
        sink: Sink,
        owner: Owner,
    ) -> u32 {
        let order = self.next_order();
        let (key, slot) = self.receives.vacancy();
        slot.fill(Receive { pattern, aux, order, scope, sink, state: RecvState::Posted, owner });
        self.place(key as u32, true);
        key as u32
    }

    /// Matches a receive that is in no queue, fails it, or lets it wait.
    pub(super) fn place(&mut self, key: u32, is_new: bool) {
        let receive = &self.receives[key as usize];
        let (pattern, order, is_probe) = (receive.pattern, receive.order, matches!(receive.sink, Sink::Probe(_)));
        let found = self.unexpected.find(&pattern);
        if pattern.source == ConnId::ANY && self.report_death(key, found.map_or(u64::MAX, |(order, _)| order)) {
            return;
        }
        match found {
            Some((_, message)) if is_probe => self.answer_probe(key, message),
            Some((_, message)) => drop(self.bind(message, key, true)),
            None => match self.dead_end(key) {
                Some(error) => self.fail_receive(key, error),
                None if is_probe => self.probes.push(key),
                None if is_new => self.posted.push(pattern, order, key),
                None => self.posted.restore(pattern, order, key),
            },
        }
    }

    /// Why no message will come for this receive, if that is so.
    #[inline]
    fn dead_end(&self, key: u32) -> Option<Error> {
        let Receive { scope, pattern, .. } = &self.receives[key as usize];
        match (*scope, pattern.source) {
            (None, ConnId::ANY) => None,
            (None, conn) => self.conns[conn].peer_dead_end(),
            (Some(scope), source) => self.scope_dead_end(scope, pattern.context, source),
        }
    }

    /// After a departure, in call order: matches orphans anew, and ends the waiting receives that are now to report
    /// it or that nothing can match.
    pub(super) fn review_receives(&mut self) {
        let affected = self.receives.iter().filter(|&(key, receive)| match receive.state {
            RecvState::Posted => self.has_death_to_report(key as u32) || self.dead_end(key as u32).is_some(),
            ref state => matches!(state, RecvState::Orphaned),
        });
        let mut keys: Vec<_> = affected.map(|(key, receive)| (receive.order, key as u32)).collect();
        keys.sort_unstable();
        for (_, key) in keys {
            let receive = &mut self.receives[key as usize];
            if let RecvState::Posted = std::mem::replace(&mut receive.state, RecvState::Posted) {
                self.unpost(key);
            } else if receive.pattern.source != ConnId::ANY
                && let Some(error) = self.dead_end(key)
            {
                // A later message of the same sender must not stand in for the one that was cut off.
                self.fail_receive(key, error);
                continue;
            }
            self.place(key, false);
        }
    }

    pub(super) fn unpost(&mut self, key: u32) {
        match self.receives[key as usize].sink {
            Sink::Probe(_) => self.probes.retain(|&probe| probe != key),
            _ => self.posted.remove(key),
        }
    }

    /// Copies a whole message to the oldest receive that takes it, if there is one.
    #[inline(always)]
    pub(super) fn deliver_whole(&mut self, conn: ConnId, label: Label, order: u64, body: &[u8]) -> bool {
        let address = Address { context: label.context, tag: label.tag, source: conn };
        while let Some(key) = self.posted.take(&address) {
            if !self.accepts(key, conn, &label, body.len()) {
                continue;
            }
            if self.receives[key as usize].sink.copy_from(&mut self.arena, body) {
                self.finish_receive(key, conn, label, order);
                return true;
            }
            self.fail_for_memory(key, body.len());
        }
        false
    }

    /// Whether the receive can take such a message. If not, it has failed.
    #[inline(always)]
    pub(super) fn accepts(&mut self, key: u32, conn: ConnId, label: &Label, len: usize) -> bool {
        let receive = &self.receives[key as usize];
        if let Owner::Part(owner) = receive.owner {
            let fits = !matches!(receive.sink, Sink::Range(range, _) if range.len != len);
            if fits && (label.tag, label.aux) == (receive.pattern.tag, receive.aux) {
                return true;
            }
            let from = self.source_of(receive.scope, self.conns[conn].name);
            self.outbox.parts.push_back(PartEvent::Differs { owner, from, signature: [label.tag, label.aux] });
            self.receives.remove(key as usize);
            return false;
        }
        match &receive.sink {
            Sink::Buffer(storage) if len & (storage.unit() - 1) != 0 => {
                self.fail_for_length(key, len, storage.unit());
                false
            }
            _ => true,
        }
    }

    #[cold]
    fn fail_for_length(&mut self, key: u32, len: usize, unit: usize) {
        let text = format!("a message of {len} bytes is no whole number of {unit}-byte elements; it stays queued");
        self.fail_receive(key, Error::new(ErrorKind::Mismatch, text));
    }

    #[cold]
    pub(super) fn fail_for_memory(&mut self, key: u32, len: usize) {
        let text = format!("no memory for a message of {len} bytes, which stays queued; free some, or raise ulimit -v");
        self.fail_receive(key, Error::new(ErrorKind::TooLarge, text));
    }

    /// Fails a receive that is in no queue.
    pub(super) fn fail_receive(&mut self, key: u32, error: Error) {
        let receive = &mut self.receives[key as usize];
        if let Owner::Part(owner) = receive.owner {
            self.receives.remove(key as usize);
            return self.outbox.parts.push_back(PartEvent::Failed { owner, error });
        }
        receive.state = RecvState::Failed { error, report: None };
        self.outbox.wake(&mut receive.owner);
    }

    /// The receive's sink has the message.
    #[inline(always)]
    pub(super) fn finish_receive(&mut self, key: u32, conn: ConnId, label: Label, order: u64) {
        let receive = &mut self.receives[key as usize];
        if let Owner::Part(owner) = receive.owner {
            let storage = receive.sink.take_buffer();
            self.receives.free(key as usize);
            return self.outbox.parts.push_back(PartEvent::Received { owner, storage });
        }
        receive.finish(conn, self.conns[conn].name, label, order);
        self.outbox.wake(&mut receive.owner);
    }

    /// Shows a message that has become unexpected to the probes that wait for one like it.
    pub(super) fn answer_probes(&mut self, message: u32) {
        if self.probes.is_empty() {
            return;
        }
        let (address, receives) = (self.messages[message as usize].address(), &self.receives);
        let matching = self.probes.extract_if(.., |&mut key| receives[key as usize].pattern.matches(&address));
        for key in matching.collect::<Vec<_>>() {
            self.answer_probe(key, message);
        }
    }

    fn answer_probe(&mut self, key: u32, message: u32) {
        let Message { conn, label, order, len, .. } = self.messages[message as usize];
        self.receives[key as usize].sink = Sink::Probe(len);
        self.finish_receive(key, conn, label, order);
    }

    #[inline(always)]
    fn source_of(&self, scope: Option<ScopeId>, name: usize) -> usize {
        scope.and_then(|scope| self.scopes[scope].members.rank_of(name as u32)).unwrap_or(name)
    }

    /// Whether the receive has ended.
    #[inline]
    pub fn is_received(&self, id: RecvId) -> bool {
        matches!(self.receives[id.0 as usize].state, RecvState::Done { .. } | RecvState::Failed { .. })
    }

    /// The result of a receive that has ended. The id is spent.
    #[inline]
    pub fn collect_recv(&mut self, id: RecvId) -> Result<Delivery> {
        self.collect_with(id, |sink| std::mem::replace(sink, Sink::Fresh))
    }

    /// As [`Engine::collect_recv`], but `take` picks from the sink where that lies, and must leave no memory in it.
    /// Moving a value that was just written in parts stalls the processor for longer than a small message's copy takes.
    #[inline(always)]
    pub fn collect_with<C>(&mut self, id: RecvId, take: impl FnOnce(&mut Sink) -> C) -> Result<Delivery<C>> {
        let key = id.0 as usize;
        let Receive { state: RecvState::Done { name }, scope, .. } = self.receives[key] else {
            return Err(self.collect_failure(key));
        };
        let (source, receive) = (self.source_of(scope, name), &mut self.receives[key]);
        if !matches!(receive.owner, Owner::Future) {
            self.outbox.dismiss(std::mem::replace(&mut receive.owner, Owner::Future));
        }
        // Out of the way of unwinding, so that it can stay in registers.
        let contents = std::mem::ManuallyDrop::new(take(&mut receive.sink));
        let (tag, aux) = (receive.pattern.tag, receive.aux);
        self.receives.forget(key);
        Ok(Delivery { tag, aux, source, contents: std::mem::ManuallyDrop::into_inner(contents) })
    }

    #[cold]
    fn collect_failure(&mut self, key: usize) -> Error {
        let Receive { state, owner, .. } = self.receives.remove(key);
        self.outbox.dismiss(owner);
        let RecvState::Failed { error, .. } = state else { unreachable!("only ended receives are collected") };
        error
    }

    pub fn is_recv_parked_with(&self, id: RecvId, waker: &Waker) -> bool {
        self.receives[id.0 as usize].owner.is_parked_with(waker)
    }

    /// Has `waker` woken when the receive ends.
    pub fn park_recv(&mut self, id: RecvId, waker: Waker) {
        self.outbox.park(&mut self.receives[id.0 as usize].owner, waker);
    }

    /// The one connection that the receive waits on, if there is such.
    #[inline]
    pub fn source_conn(&self, id: RecvId) -> Option<ConnId> {
        Some(self.receives[id.0 as usize].pattern.source).filter(|&conn| conn != ConnId::ANY)
    }

    /// Withdraws a receive. Whatever it had got goes back to its place in the order of arrival.
    pub fn cancel_recv(&mut self, RecvId(key): RecvId) {
        if matches!(self.receives[key as usize].state, RecvState::Posted) {
            self.unpost(key);
        }
        let Receive { pattern, aux, order, scope, sink, state, owner } = self.receives.remove(key as usize);
        self.outbox.dismiss(owner);
        match (state, sink, scope) {
            (RecvState::Bound(message), ..) => self.give_back(message),
            // A receive across all peers may outlive the connection, and even its number.
            (RecvState::Done { name }, Sink::Buffer(storage), _)
                if self.conns.get(pattern.source.index()).is_some_and(|conn| conn.name == name) =>
            {
                let (label, len) =
                    (Label { context: pattern.context, tag: pattern.tag, aux }, storage.as_slice().len());
                let mut message = Message::new(pattern.source, label, order, len, Stage::Complete);
                (message.place, message.arrived, message.claim) = (Place::Own(storage), len, Claim::Unasked);
                let message = self.messages.insert(message);
                self.give_back(message as u32);
            }
            (RecvState::Failed { report: Some(job_rank), .. }, _, Some(scope)) => {
                self.scopes[scope].unreported.push_front((0, job_rank));
                self.review_receives();
            }
            _ => {}
        }
    }
}
