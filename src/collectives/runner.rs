//! Runs each group's calls on the engine, one after another, whether or not anybody waits for them.

use std::{collections::VecDeque, fmt, task::Waker};

use super::{
    call::{Call, Member},
    execution::{Computation, Execution, Progress},
    port::{EnginePort, PartName},
    signature::Signature,
};
use crate::{
    Error, ErrorKind, Result,
    memory::Storage,
    proto::{Endpoint, Engine, Links, Owner, PartEvent, ScopeId, Table},
};

/// What a collective's future holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallId(usize);

/// Work that runs a user's code, and so must wait until the worker is unlocked.
pub enum Chore {
    Drop(Call),
    /// With the number that the runner gave it.
    Compute(u64, Box<Computation>),
}

/// What [`Chore::run`] leaves for [`Runner::resume`].
pub struct Computed(u64, Result<Storage, String>);

impl Chore {
    pub fn run(self) -> Option<Computed> {
        match self {
            Chore::Drop(call) => {
                drop(call);
                None
            }
            Chore::Compute(ticket, computation) => Some(Computed(ticket, computation.run())),
        }
    }
}

enum State {
    Unfinished,
    /// Its arguments are wrong. It keeps its place in the queue until the group's break reaches it.
    Refused,
    Done,
    Failed(Error),
}

struct Entry {
    call: Call,
    number: u64,
    state: State,
    owner: Owner,
}

struct Group {
    member: Member,
    /// Unfinished calls, in call order. The first is running.
    queue: VecDeque<usize>,
    execution: Execution,
    /// The running call's vector, in the engine's arena.
    buffer: Option<usize>,
}

/// The collectives of one worker. After anything that may have fed the engine, its holder calls [`Runner::drain`],
/// and before the lock is given up for good, sees to the chores.
#[derive(Default)]
pub(crate) struct Runner {
    pub chores: Vec<Chore>,
    /// By scope. A slot is overwritten when the engine uses the scope's number again.
    groups: Vec<Option<Group>>,
    calls: Table<Entry>,
    computations: u64,
    /// The groups whose running call waits for a computation, with that computation's number.
    computing: Vec<(u64, ScopeId)>,
}

impl Runner {
    /// Enables collectives on a new scope.
    pub fn open(&mut self, scope: ScopeId, member: Member) {
        self.groups.resize_with(self.groups.len().max(scope.index() + 1), || None);
        self.groups[scope.index()] =
            Some(Group { member, queue: VecDeque::new(), execution: Execution::default(), buffer: None });
    }

    pub fn member(&mut self, scope: ScopeId) -> &Member {
        &group_of(&mut self.groups, scope).member
    }

    /// Queues a call, and runs it as far as it goes.
    #[inline(always)]
    pub fn start(&mut self, engine: &mut Engine, links: &mut impl Links, scope: ScopeId, call: Call) -> Result<CallId> {
        let id = self.enqueue(engine, scope, call, State::Unfinished)?;
        if group_of(&mut self.groups, scope).queue.len() == 1 && self.begin(engine, scope) {
            self.advance(engine, links, scope);
        }
        Ok(id)
    }

    /// Counts a call that cannot be made, which fails it on the other ranks. Returns the error for this one.
    #[cold]
    pub fn refuse(&mut self, engine: &mut Engine, scope: ScopeId, error: Error) -> Error {
        if let Ok(CallId(key)) = self.enqueue(engine, scope, Call::placeholder(), State::Refused) {
            self.calls[key].owner = Owner::Nobody;
            engine.break_collectives(scope, self.calls[key].number, error.clone());
        }
        error
    }

    #[inline(always)]
    fn enqueue(&mut self, engine: &mut Engine, scope: ScopeId, mut call: Call, state: State) -> Result<CallId> {
        match engine.begin_call(scope) {
            Ok(number) => {
                call.signature = call.signature.numbered(number);
                let (key, slot) = self.calls.vacancy();
                slot.fill(Entry { call, number, state, owner: Owner::Future });
                group_of(&mut self.groups, scope).queue.push_back(key);
                Ok(CallId(key))
            }
            Err(error) => {
                self.chores.push(Chore::Drop(call));
                Err(error)
            }
        }
    }

    /// The call's number in its group.
    pub fn number(&self, id: CallId) -> u64 {
        self.calls[id.0].number
    }

    /// Gets the first call of the queue ready to run, and says whether there is one.
    #[inline(always)]
    fn begin(&mut self, engine: &mut Engine, scope: ScopeId) -> bool {
        let group = group_of(&mut self.groups, scope);
        let Some(Entry { call, state: State::Unfinished, .. }) = group.queue.front().map(|&key| &mut self.calls[key])
        else {
            return false;
        };
        group.execution.begin(call, call.vector.as_ref().map_or(0, |vector| vector.as_slice().len()), &group.member);
        group.buffer = call.vector.take().map(|vector| engine.arena.insert(vector));
        true
    }

    /// Runs the group's calls until one has to wait.
    #[inline]
    fn advance(&mut self, engine: &mut Engine, links: &mut impl Links, scope: ScopeId) {
        loop {
            let group = group_of(&mut self.groups, scope);
            let call = &mut self.calls[group.queue[0]].call;
            let mut port = EnginePort::new(engine, links, scope, call.signature, group.buffer);
            match group.execution.advance(call, &group.member, &mut port) {
                Ok(Progress::Waiting) => return,
                Ok(Progress::Compute(computation)) => {
                    self.computations += 1;
                    self.computing.push((self.computations, scope));
                    return self.chores.push(Chore::Compute(self.computations, computation));
                }
                Ok(Progress::Finished) => self.end(engine, scope, Ok(())),
                Err(error) => return self.fail(engine, scope, |_, _| error),
            }
            if !self.begin(engine, scope) {
                return;
            }
        }
    }

    /// Ends the first call of the queue.
    #[inline]
    fn end(&mut self, engine: &mut Engine, scope: ScopeId, result: Result<()>) {
        let group = group_of(&mut self.groups, scope);
        let Some(key) = group.queue.pop_front() else { return };
        let entry = &mut self.calls[key];
        if let Some(buffer) = group.buffer.take() {
            entry.call.vector = Some(engine.arena.remove(buffer));
        }
        let result = match result {
            Ok(()) if entry.call.makes_group() => entry
                .call
                .open_group(engine, scope, entry.number, &group.member)
                .map(|(child, member)| self.open(child, member)),
            result => result,
        };
        if result.is_err() && self.calls[key].call.makes_group() {
            self.calls[key].call.forgo_group(engine, scope, self.calls[key].number);
        }
        self.announce(engine, scope, key, result);
    }

    /// Tells the engine and the owner how a call has ended.
    #[inline(always)]
    fn announce(&mut self, engine: &mut Engine, scope: ScopeId, key: usize, result: Result<()>) {
        engine.end_call(scope, result.is_ok());
        let entry = &mut self.calls[key];
        entry.state = result.map_or_else(State::Failed, |()| State::Done);
        match entry.owner {
            Owner::Nobody => self.discard(engine, key),
            _ => engine.outbox.wake(&mut entry.owner),
        }
    }

    fn discard(&mut self, engine: &mut Engine, key: usize) {
        let call = self.calls.remove(key).call;
        if let Some(child) = call.new_group {
            engine.release_handle(Endpoint::Scope(child));
        }
        self.chores.push(Chore::Drop(call));
    }

    /// Fails the running call on every rank. It ends here when the engine has let go of its vector.
    #[cold]
    fn fail(&mut self, engine: &mut Engine, scope: ScopeId, error: impl FnOnce(&Entry, &Member) -> Error) {
        let group = group_of(&mut self.groups, scope);
        let entry = &self.calls[group.queue[0]];
        engine.break_collectives(scope, entry.number, error(entry, &group.member));
    }

    /// Acts on all that the engine has to report.
    #[inline]
    pub fn drain(&mut self, engine: &mut Engine, links: &mut impl Links) {
        while let Some(event) = engine.outbox.parts.pop_front() {
            self.handle(engine, links, event);
        }
    }

    #[inline]
    fn handle(&mut self, engine: &mut Engine, links: &mut impl Links, event: PartEvent) {
        match event {
            PartEvent::Sent { owner } => {
                let scope = PartName::from(owner).scope;
                group_of(&mut self.groups, scope).execution.sent();
                self.advance(engine, links, scope);
            }
            PartEvent::Received { owner, storage } => {
                let PartName { scope, step } = owner.into();
                let group = group_of(&mut self.groups, scope);
                let call = &mut self.calls[group.queue[0]].call;
                match group.execution.received(call, step, storage) {
                    Ok(()) if group.execution.is_waiting() => {}
                    Ok(()) if group.queue.len() == 1 && group.execution.is_finished(call) && !call.makes_group() => {
                        let key = group.queue.pop_front().expect("it has one call");
                        if let Some(buffer) = group.buffer.take() {
                            call.vector = Some(engine.arena.remove(buffer));
                        }
                        self.announce(engine, scope, key, Ok(()));
                    }
                    Ok(()) => self.advance(engine, links, scope),
                    Err(error) => self.fail(engine, scope, |_, _| error),
                }
            }
            PartEvent::Differs { owner, from, signature } => {
                self.fail(engine, PartName::from(owner).scope, |entry, member| match Signature(signature) {
                    theirs if theirs == entry.call.signature => super::execution::malformed(from),
                    theirs => entry.call.signature.mismatch(entry.number, member.rank, theirs, from),
                });
            }
            PartEvent::Failed { owner, error } => self.fail(engine, PartName::from(owner).scope, |_, _| error),
            PartEvent::Broken { scope, error } => self.fail_all(engine, scope, &error),
        }
    }

    #[cold]
    fn fail_all(&mut self, engine: &mut Engine, scope: ScopeId, error: &Error) {
        // A shuffle's scope has no collectives.
        let Some(Some(group)) = self.groups.get_mut(scope.index()) else { return };
        group.execution = Execution::default();
        self.computing.retain(|&(_, waiting)| waiting != scope);
        for _ in 0..group.queue.len() {
            self.end(engine, scope, Err(error.clone()));
        }
    }

    /// Goes on with a call whose user's function has run, unless the call has failed meanwhile.
    pub fn resume(&mut self, engine: &mut Engine, links: &mut impl Links, Computed(ticket, result): Computed) {
        let Some((_, scope)) = self.computing.extract_if(.., |waiting| waiting.0 == ticket).next() else { return };
        match result {
            Ok(vector) => {
                let buffer = group_of(&mut self.groups, scope).buffer;
                engine.arena[buffer.expect("a reduction has a vector")] = vector;
                self.advance(engine, links, scope);
            }
            Err(panic) => self.fail(engine, scope, |_, member| {
                let text = format!("the reduction's function panicked on rank {}: {panic}", member.rank);
                Error::new(ErrorKind::InvalidInput, text).with_rank(member.rank)
            }),
        }
    }

    /// Whether [`Runner::collect`] may be called.
    #[inline]
    pub fn has_ended(&self, id: CallId) -> bool {
        matches!(self.calls[id.0].state, State::Done | State::Failed(_))
    }

    /// The call that has ended, once; the id is spent with it.
    #[inline(always)]
    pub fn collect(&mut self, engine: &mut Engine, id: CallId) -> Result<Call> {
        match self.calls[id.0] {
            Entry { state: State::Done, owner: Owner::Future, .. } => Ok(self.calls.remove(id.0).call),
            _ => self.collect_any(engine, id),
        }
    }

    #[inline(never)]
    fn collect_any(&mut self, engine: &mut Engine, id: CallId) -> Result<Call> {
        let Entry { call, state, owner, .. } = self.calls.remove(id.0);
        engine.outbox.dismiss(owner);
        match state {
            State::Failed(error) => {
                self.chores.push(Chore::Drop(call));
                Err(error)
            }
            _ => Ok(call),
        }
    }

    /// Has `waker` woken when the call ends.
    pub fn park(&mut self, engine: &mut Engine, id: CallId, waker: Waker) {
        engine.outbox.park(&mut self.calls[id.0].owner, waker);
    }

    pub fn is_parked_with(&self, id: CallId, waker: &Waker) -> bool {
        self.calls[id.0].owner.is_parked_with(waker)
    }

    pub fn wake_all(&mut self, engine: &mut Engine) {
        let keys: Vec<_> = self.calls.iter().map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| engine.outbox.wake(&mut self.calls[key].owner));
    }

    /// Lets the call run to its end without a future.
    pub fn abandon(&mut self, engine: &mut Engine, id: CallId) {
        engine.outbox.dismiss(std::mem::replace(&mut self.calls[id.0].owner, Owner::Nobody));
        if self.has_ended(id) {
            self.discard(engine, id.0);
        }
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("calls", &self.calls.iter().count()).finish_non_exhaustive()
    }
}

#[inline]
fn group_of(groups: &mut [Option<Group>], scope: ScopeId) -> &mut Group {
    groups[scope.index()].as_mut().expect("collectives are called only on groups that were opened")
}
