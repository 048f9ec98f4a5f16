//! Runs each group's calls on the engine, one after another, whether or not anybody waits for them.

use std::{collections::VecDeque, fmt};

use slotmap::{SecondaryMap, SlotMap};

use super::{
    call::{Call, Member},
    execution::{Computation, Execution, Progress},
    port::EnginePort,
    shuffle::{ShuffleId, Shuffles},
    signature::{Kind, Signature},
};
use crate::{
    Error, ErrorKind, Result,
    memory::Storage,
    proto::{ContextId, Engine, Event, GroupId, Links, Owner, WaiterId},
};

slotmap::new_key_type! {
    /// What a collective's future holds.
    pub(crate) struct CallId;
}

/// Work that runs a user's code, and so must wait until the worker is unlocked.
pub(crate) enum DeferredWork {
    Drop(Call),
    Compute(GroupId, CallId, Box<Computation>),
}

/// What [`DeferredWork::run`] leaves for [`Runner::resume`].
pub struct Computed(GroupId, CallId, Result<Storage, String>);

impl DeferredWork {
    pub fn run(self) -> Option<Computed> {
        match self {
            DeferredWork::Drop(call) => {
                drop(call);
                None
            }
            DeferredWork::Compute(group, call, computation) => Some(Computed(group, call, computation.run())),
        }
    }
}

enum State {
    Unfinished,
    /// Its arguments are wrong. It keeps its place in the queue until the group's revocation reaches it.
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
    context: ContextId,
    /// Unfinished calls, in call order. The first is running.
    queue: VecDeque<CallId>,
    execution: Execution,
    /// The running call's, parts of which are lent to the engine.
    vector: Option<Storage>,
    shuffles: Shuffles,
}

/// The collectives of one worker. After anything that may have fed the engine, its holder calls [`Runner::drain`],
/// and before the lock is given up for good, sees to the deferred work.
#[derive(Default)]
pub(crate) struct Runner {
    pub deferred: Vec<DeferredWork>,
    /// An entry stays until the engine uses the group's slot again.
    groups: SecondaryMap<GroupId, Group>,
    calls: SlotMap<CallId, Entry>,
}

impl Runner {
    /// Enables collectives on a new group.
    pub fn open(&mut self, engine: &Engine, id: GroupId, member: Member) {
        let (context, shuffles) = (engine.contexts_of(id).1, Shuffles::new(id, &member));
        let (queue, execution) = Default::default();
        self.groups.insert(id, Group { member, context, queue, execution, vector: None, shuffles });
    }

    pub fn member(&self, id: GroupId) -> &Member {
        &self.groups[id].member
    }

    pub fn shuffles(&mut self, id: GroupId) -> &mut Shuffles {
        &mut self.groups[id].shuffles
    }

    /// Queues a call, and runs it as far as it goes.
    #[inline]
    pub fn start(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId, call: Call) -> Result<CallId> {
        let call = self.enqueue(engine, id, call, State::Unfinished, Owner::Future)?;
        if self.groups[id].queue.len() == 1 {
            self.run_queue(engine, links, id);
        }
        Ok(call)
    }

    /// Starts a shuffle. Its place among the collectives is a barrier, which shows that every rank made the same call.
    pub fn start_shuffle(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) -> Result<ShuffleId> {
        let check = self.groups[id].member.meeting(Kind::Shuffle);
        let check = self.enqueue(engine, id, check, State::Unfinished, Owner::Nobody)?;
        let shuffle = self.groups[id].shuffles.start(engine, self.calls[check].number);
        if self.groups[id].queue.len() == 1 {
            self.run_queue(engine, links, id);
        }
        Ok(shuffle)
    }

    /// Counts a call that cannot be made, which fails it on the other ranks. Returns the error for this one.
    #[cold]
    pub fn refuse(&mut self, engine: &mut Engine, id: GroupId, error: Error) -> Error {
        if let Ok(call) = self.enqueue(engine, id, Call::placeholder(), State::Refused, Owner::Nobody) {
            engine.revoke(id, self.calls[call].number, error.clone());
        }
        error
    }

    #[inline]
    fn enqueue(
        &mut self,
        engine: &mut Engine,
        id: GroupId,
        mut call: Call,
        state: State,
        owner: Owner,
    ) -> Result<CallId> {
        let number = match engine.begin_collective(id) {
            Ok(number) => number,
            Err(error) => {
                self.deferred.push(DeferredWork::Drop(call));
                return Err(error);
            }
        };
        call.signature = call.signature.numbered(number);
        if call.makes_group() {
            call.new_group = Some(engine.begin_group(id, [number, call.color]));
        }
        let call = self.calls.insert(Entry { call, number, state, owner });
        self.groups[id].queue.push_back(call);
        Ok(call)
    }

    /// Begins the first call of the queue, and goes on until one has to wait.
    #[inline]
    fn run_queue(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) {
        loop {
            let group = &mut self.groups[id];
            let first = group.queue.front().map(|&call| &mut self.calls[call]);
            let Some(Entry { call, state: State::Unfinished, .. }) = first else { return };
            group.vector = call.vector.take();
            group.execution.begin(call, group.vector.as_ref().map_or(0, |it| it.as_slice().len()), &group.member);
            if !self.advance(engine, links, id) {
                return;
            }
        }
    }

    /// Takes the running call as far as it goes, and says whether it has ended.
    #[inline]
    fn advance(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) -> bool {
        let Group { member, context, queue, execution, vector, .. } = &mut self.groups[id];
        let call = &mut self.calls[queue[0]].call;
        let (is_revoked, signature) = (engine.is_revoked(id), call.signature);
        let mut port = EnginePort { engine, links, group: id, context: *context, signature, vector, is_revoked };
        match execution.advance(call, member, &mut port) {
            Ok(Progress::Waiting) => {}
            Ok(Progress::Compute(computation)) => self.deferred.push(DeferredWork::Compute(id, queue[0], computation)),
            Ok(Progress::Finished) => {
                self.end(engine, id, Ok(()));
                return true;
            }
            Err(error) => self.fail(engine, id, |_, _| error),
        }
        false
    }

    /// Goes on after the running call has got further.
    #[inline]
    fn go_on(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) {
        if !self.groups[id].execution.is_waiting() && self.advance(engine, links, id) {
            self.run_queue(engine, links, id);
        }
    }

    /// Ends the first call of the queue.
    #[inline]
    fn end(&mut self, engine: &mut Engine, id: GroupId, mut result: Result<()>) {
        let group = &mut self.groups[id];
        let Some(key) = group.queue.pop_front() else { return };
        let entry = &mut self.calls[key];
        if group.vector.is_some() {
            entry.call.vector = group.vector.take();
        }
        if entry.call.new_group.is_some() || entry.call.signature.is(Kind::Shuffle) {
            result = self.follow_up(engine, id, key, result);
        }
        engine.end_collective(id, result.is_ok());
        let entry = &mut self.calls[key];
        entry.state = result.map_or_else(State::Failed, |()| State::Done);
        match entry.owner {
            Owner::Parked(waiter) => engine.output_mut().woken.push(waiter),
            Owner::Nobody => self.discard(engine, key),
            _ => {}
        }
    }

    /// Passes the result of a call to the group or the shuffle that it was for.
    #[cold]
    fn follow_up(&mut self, engine: &mut Engine, id: GroupId, key: CallId, result: Result<()>) -> Result<()> {
        let (group, Entry { call, number, .. }) = (&mut self.groups[id], &mut self.calls[key]);
        let Some(child) = call.new_group else {
            group.shuffles.on_check(engine, *number, &result);
            return result;
        };
        let member = result.and_then(|()| call.open_group(engine, child, &group.member));
        if member.is_err() {
            call.new_group = None;
            engine.release_group(child);
        }
        member.map(|member| self.open(engine, child, member))
    }

    fn discard(&mut self, engine: &mut Engine, key: CallId) {
        let call = self.calls.remove(key).expect("the call exists").call;
        call.new_group.into_iter().for_each(|child| engine.release_group(child));
        self.deferred.push(DeferredWork::Drop(call));
    }

    /// Fails the running call on every rank. It ends here when the engine has let go of its vector.
    #[cold]
    fn fail(&mut self, engine: &mut Engine, id: GroupId, error: impl FnOnce(&Entry, &Member) -> Error) {
        let group = &self.groups[id];
        let entry = &self.calls[group.queue[0]];
        engine.revoke(id, entry.number, error(entry, &group.member));
    }

    /// Acts on all that the engine has to report.
    #[inline]
    pub fn drain(&mut self, engine: &mut Engine, links: &mut impl Links) {
        while let Some((group, event)) = engine.output_mut().events.pop_front() {
            self.handle(engine, links, group, event);
        }
    }

    #[inline]
    fn handle(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId, event: Event) {
        // A group whose making failed never had calls.
        let Some(group) = self.groups.get_mut(id) else { return };
        match event {
            Event::Sent => {
                group.execution.sent();
                self.go_on(engine, links, id);
            }
            Event::Received(step, storage) => {
                match group.execution.received(&mut self.calls[group.queue[0]].call, step, storage) {
                    Ok(()) => self.go_on(engine, links, id),
                    Err(error) => self.fail(engine, id, |_, _| error),
                }
            }
            rare => self.handle_rare(engine, links, id, rare),
        }
    }

    #[cold]
    fn handle_rare(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId, event: Event) {
        let group = &mut self.groups[id];
        match event {
            Event::Differs { from, signature } => self.fail(engine, id, |entry, member| match Signature(signature) {
                theirs if theirs == entry.call.signature => super::execution::malformed(from),
                theirs => entry.call.signature.mismatch(entry.number, member.rank, theirs, from),
            }),
            Event::Failed(error) => self.fail(engine, id, |_, _| error),
            Event::Revoked(error) => {
                group.execution = Execution::default();
                group.shuffles.on_revoked();
                (0..group.queue.len()).for_each(|_| self.end(engine, id, Err(error.clone())));
            }
            Event::Departed(rank) => group.shuffles.on_departure(engine, rank),
            Event::Note { from, words, body } => group.shuffles.on_note(engine, links, from, words, &body),
            Event::Sent | Event::Received(..) => unreachable!("these are not rare"),
        }
    }

    /// Goes on with a call whose user's function has run, unless the call has failed meanwhile.
    pub fn resume(&mut self, engine: &mut Engine, links: &mut impl Links, Computed(id, call, result): Computed) {
        let Some(group) = self.groups.get_mut(id).filter(|group| group.queue.front() == Some(&call)) else { return };
        match result {
            Ok(vector) => {
                group.vector = Some(vector);
                self.go_on(engine, links, id);
            }
            Err(panic) => self.fail(engine, id, |_, member| {
                let text = format!("the reduction's function panicked on rank {}: {panic}", member.rank);
                Error::new(ErrorKind::InvalidInput, text).with_rank(member.rank)
            }),
        }
    }

    /// Whether [`Runner::collect`] may be called.
    #[inline]
    pub fn has_ended(&self, id: CallId) -> bool {
        matches!(self.calls[id].state, State::Done | State::Failed(_))
    }

    /// The call that has ended, once; the id is spent with it.
    #[inline]
    pub fn collect(&mut self, id: CallId) -> Result<Call> {
        match self.calls.remove(id).expect("a result is collected once") {
            Entry { call, state: State::Failed(error), .. } => {
                self.deferred.push(DeferredWork::Drop(call));
                Err(error)
            }
            Entry { call, .. } => Ok(call),
        }
    }

    /// Has `waiter` woken when the call ends.
    pub fn park(&mut self, id: CallId, waiter: WaiterId) {
        self.calls[id].owner = Owner::Parked(waiter);
    }

    /// Lets the call run to its end without a future.
    pub fn abandon(&mut self, engine: &mut Engine, id: CallId) {
        self.calls[id].owner = Owner::Nobody;
        if self.has_ended(id) {
            self.discard(engine, id);
        }
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("calls", &self.calls.len()).finish_non_exhaustive()
    }
}
