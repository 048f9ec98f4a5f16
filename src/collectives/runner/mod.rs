//! Runs each group's calls on the engine, one after another, whether or not anybody waits for them.
//!
//! This file keeps the queues. The first call of each runs on the group's board (`boards`), or by its plan (`plans`).
//! `agreements` and `windows` run beside the queue.

mod agreements;
mod boards;
mod plans;
mod windows;

use std::{collections::VecDeque, fmt, io};

use slotmap::{SecondaryMap, SlotMap};

pub(crate) use self::agreements::Purpose;
use super::{
    board::{Board, Formation, Segments},
    call::{Call, Member},
    execution::{Computation, Execution},
    shuffle::{ShuffleId, Shuffles},
    signature::Kind,
    window::{Answer, Order, Service},
};
use crate::{
    Error, Result,
    memory::Storage,
    proto::{ContextId, Engine, GroupId, Links, Owner, Unfinished, WaiterId},
};

slotmap::new_key_type! {
    /// What a collective's future holds.
    pub(crate) struct CallId;
}

/// Work that runs a user's code or takes long, and so must wait until the worker is unlocked.
pub(crate) enum DeferredWork {
    Drop(Call),
    Compute(GroupId, CallId, Box<Computation>),
    /// A long access by another rank to the window that this group serves.
    Access(GroupId, Box<Order>),
    /// A board could not read the parts of this rank.
    LogRefusal((usize, io::Error)),
}

/// What [`DeferredWork::run`] leaves for [`Runner::resume`].
pub struct Computed(GroupId, Outcome);

enum Outcome {
    Vector(CallId, Result<Storage, String>),
    Answer(Answer),
}

impl DeferredWork {
    pub fn run(self) -> Option<Computed> {
        match self {
            DeferredWork::Drop(call) => {
                drop(call);
                None
            }
            DeferredWork::Compute(group, call, computation) => {
                Some(Computed(group, Outcome::Vector(call, computation.run())))
            }
            DeferredWork::Access(group, order) => Some(Computed(group, Outcome::Answer(order.run()))),
            DeferredWork::LogRefusal((rank, cause)) => {
                tracing::debug!(rank, %cause, "cannot read its memory, so the group's long parts are copied");
                None
            }
        }
    }
}

enum State {
    Unfinished,
    /// Its arguments are wrong. It keeps its place in the queue until the group's halt reaches it.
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
    board: Option<Board>,
    /// While the board is being agreed on, the running call waits, and the execution is this one's.
    formation: Option<Box<Formation>>,
    /// The agreements that have not ended, in call order, and how many there have been.
    agreements: (VecDeque<CallId>, u64),
    window: Option<Box<Service>>,
}

/// The collectives of one worker. After anything that may have fed the engine, its holder calls [`Runner::drain`],
/// and before the lock is given up for good, sees to the deferred work.
#[derive(Default)]
pub(crate) struct Runner {
    pub deferred: Vec<DeferredWork>,
    /// An entry stays until the engine uses the group's slot again.
    groups: SecondaryMap<GroupId, Group>,
    calls: SlotMap<CallId, Entry>,
    /// `None` if this rank may not share memory.
    segments: Option<&'static dyn Segments>,
    /// The groups that have, or are forming, a board; and perhaps some that no longer do.
    with_boards: Vec<GroupId>,
    /// The groups whose running call waits for other ranks' posts.
    watched: Vec<GroupId>,
    bytes_on_boards: u64,
}

impl Runner {
    pub fn new(segments: Option<&'static dyn Segments>) -> Runner {
        Runner { segments, ..Runner::default() }
    }

    /// Enables collectives on a new group.
    pub fn open(&mut self, engine: &Engine, id: GroupId, member: Member) {
        let (context, shuffles) = (engine.contexts_of(id).1, Shuffles::new(id, &member));
        let (queue, execution, vector, board, formation, agreements, window) = Default::default();
        let group = Group { member, context, queue, execution, vector, shuffles, board, formation, agreements, window };
        self.groups.insert(id, group);
    }

    pub fn member(&self, id: GroupId) -> &Member {
        &self.groups[id].member
    }

    pub fn shuffles(&mut self, id: GroupId) -> &mut Shuffles {
        &mut self.groups[id].shuffles
    }

    /// Queues a call, and runs it as far as it goes.
    #[inline(always)]
    pub fn start(
        &mut self,
        engine: &mut Engine,
        links: &mut impl Links,
        id: GroupId,
        call: impl Into<Call>,
    ) -> Result<CallId> {
        let (call, is_first) = self.enqueue(engine, id, call, State::Unfinished, Owner::Future)?;
        if is_first {
            self.begin(engine, links, id, call);
        }
        Ok(call)
    }

    /// Starts a shuffle. Its place among the collectives is a barrier, which shows that every rank made the same call.
    pub fn start_shuffle(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) -> Result<ShuffleId> {
        let check = self.groups[id].member.meeting(Kind::Shuffle);
        let (check, is_first) = self.enqueue(engine, id, check, State::Unfinished, Owner::Nobody)?;
        let shuffle = self.groups[id].shuffles.start(engine, self.calls[check].number);
        if is_first {
            self.begin(engine, links, id, check);
        }
        Ok(shuffle)
    }

    /// Counts a call that cannot be made, which fails it on the other ranks. Returns the error for this one.
    #[cold]
    pub fn refuse(&mut self, engine: &mut Engine, id: GroupId, error: Error) -> Error {
        if let Ok((call, _)) = self.enqueue(engine, id, Call::placeholder(), State::Refused, Owner::Nobody) {
            engine.halt(id, self.calls[call].number, error.clone());
        }
        engine.in_group(id, error)
    }

    /// Returns also whether the call is the first in its queue.
    #[inline(always)]
    fn enqueue(
        &mut self,
        engine: &mut Engine,
        id: GroupId,
        call: impl Into<Call>,
        state: State,
        owner: Owner,
    ) -> Result<(CallId, bool)> {
        let number = match engine.begin_collective(id) {
            Ok(number) => number,
            Err(error) => {
                self.deferred.push(DeferredWork::Drop(call.into()));
                return Err(error);
            }
        };
        let key = self.calls.insert_with_key(|_| Entry { call: call.into(), number, state, owner });
        let call = &mut self.calls[key].call;
        call.signature = call.signature.numbered(number);
        if call.makes_group() {
            let child = *call.new_group.insert(engine.begin_group(id, [number, call.color]));
            if call.window.is_some() {
                engine.mark_as_window(child, id);
            }
        }
        let queue = &mut self.groups[id].queue;
        queue.push_back(key);
        Ok((key, queue.len() == 1))
    }

    /// Begins the first call of the queue, and goes on until one has to wait.
    #[inline(always)]
    fn run_queue(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) {
        while let Some(&first) = self.groups[id].queue.front()
            && self.begin(engine, links, id, first)
        {}
    }

    /// Takes the first call of the queue as far as it goes, and says whether it has ended.
    fn begin(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId, key: CallId) -> bool {
        let (group, entry) = (&mut self.groups[id], &mut self.calls[key]);
        match &mut group.board {
            _ if !matches!(entry.state, State::Unfinished) => false,
            Some(board) => {
                board.post(&entry.call, &group.member);
                // A look would take its line from a rank that is a moment behind, and cost that rank a further trip.
                std::hint::spin_loop();
                let sight = board.look();
                self.act_on_sight(engine, links, id, sight).unwrap_or_else(|| {
                    self.watched.push(id);
                    false
                })
            }
            None if entry.number == group.member.tuning.first_board_call && Board::suits(&group.member) => {
                self.form_board(engine, links, id)
            }
            None => self.begin_plan(engine, links, id),
        }
    }

    /// Ends a call that has just left the front of its queue.
    #[inline(always)]
    fn end(&mut self, engine: &mut Engine, id: GroupId, key: CallId, mut result: Result<()>) {
        let call = &self.calls[key].call;
        if call.new_group.is_some() || call.signature.is(Kind::Shuffle) || call.signature.is(Kind::WindowClose) {
            result = self.follow_up(engine, id, key, result);
        }
        engine.end_collective(id, result.is_ok());
        self.publish(engine, key, result);
    }

    /// Gives the result of a call to its future.
    #[inline(always)]
    fn publish(&mut self, engine: &mut Engine, key: CallId, result: Result<()>) {
        let entry = &mut self.calls[key];
        entry.state = result.map_or_else(State::Failed, |()| State::Done);
        match entry.owner {
            Owner::Parked(waiter) => engine.output_mut().woken.push(waiter),
            Owner::Nobody => self.discard(engine, key),
            _ => {}
        }
    }

    /// Passes the result of a call to the group, the shuffle or the window that it was for.
    #[cold]
    fn follow_up(&mut self, engine: &mut Engine, id: GroupId, key: CallId, result: Result<()>) -> Result<()> {
        let (group, Entry { call, number, .. }) = (&mut self.groups[id], &mut self.calls[key]);
        let Some(child) = call.new_group else {
            match &mut group.window {
                Some(window) => window.handle_closed(engine, result.clone()),
                None => group.shuffles.on_check(engine, *number, &result),
            }
            return result;
        };
        let made = result.and_then(|()| {
            let window =
                call.window.take().map(|own| Service::new(engine, child, *own, call, &group.member)).transpose()?;
            Ok((call.open_group(engine, child, &group.member)?, window))
        });
        let (member, window) =
            made.inspect_err(|_| engine.release_group(call.new_group.take().expect("it was seen")))?;
        self.open(engine, child, member);
        if let Some(window) = window {
            self.groups[child].window.insert(Box::new(window)).listen(engine);
        }
        Ok(())
    }

    #[inline(never)]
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
        engine.halt(id, entry.number, error(entry, &group.member));
    }

    /// Whether [`Runner::collect_by`] may be called.
    #[inline]
    pub fn has_ended(&self, id: CallId) -> bool {
        matches!(self.calls[id].state, State::Done | State::Failed(_))
    }

    /// The call that has ended, once; the id is spent with it.
    #[cfg(any(test, fuzzing))]
    pub fn collect(&mut self, id: CallId) -> Result<Call> {
        self.collect_by(id, Call::take)
    }

    /// What `take` makes of a call that has ended, in which it must leave no memory. The id is spent.
    #[inline(always)]
    pub fn collect_by<T>(&mut self, id: CallId, take: impl FnOnce(&mut Call) -> T) -> Result<T> {
        let entry = &mut self.calls[id];
        if !matches!(entry.state, State::Done) {
            return Err(self.collect_failure(id));
        }
        let taken = take(&mut entry.call);
        // Nothing in it is left to drop, and finding that out would mean copying it out of its slot.
        std::mem::forget(self.calls.remove(id));
        Ok(taken)
    }

    #[cold]
    fn collect_failure(&mut self, id: CallId) -> Error {
        let Some(Entry { call, state: State::Failed(error), .. }) = self.calls.remove(id) else {
            unreachable!("only ended calls are collected")
        };
        self.deferred.push(DeferredWork::Drop(call));
        error
    }

    /// Has `waiter` woken when the call ends.
    pub fn park(&mut self, id: CallId, waiter: WaiterId) {
        self.calls[id].owner = Owner::Parked(waiter);
    }

    /// What calls on boards, shuffles and windows wait for, beyond the engine's own sends and receives.
    pub fn unfinished(&self, engine: &Engine) -> Vec<Unfinished> {
        let mut all = self.awaited_posts(engine);
        for (_, group) in self.groups.iter().filter(|&(id, _)| engine.has_group(id)) {
            all.extend(group.shuffles.unfinished(engine));
            all.extend(group.window.iter().flat_map(|window| window.unfinished(engine)));
        }
        all
    }

    /// Takes all calls, and so all loans, out of a runner that will never run again.
    pub fn take_calls(&mut self) -> impl Sized + use<> {
        let vectors: Vec<_> = self.groups.values_mut().map(|group| group.vector.take()).collect();
        (std::mem::take(&mut self.calls), vectors)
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
