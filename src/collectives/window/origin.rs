//! The accesses that this rank makes through its worker, from their call until their result is collected.
//!
//! Invariant: the accesses that are under way to one target all go the same way, on which they stay in order. One that
//! must go another way waits until they have ended.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;

use super::access::{Access, Found, kind};
use crate::memory::{Payload, Storage};
use crate::proto::wire::Remote;
use crate::proto::{AccessToken, Body, ContextId, Deferred, Engine, GroupId, Links, OneSided, Outgoing, Owner};
use crate::proto::{Route, SendTicket, WaiterId};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Message,
    /// An adapter may let a write overtake a read, so they count as different ways.
    Read,
    Write,
}

/// Whether this rank's adapter can reach a target's part.
#[derive(Clone, Copy, Debug, Default)]
enum Registration {
    #[default]
    Unasked,
    Asked,
    Granted(Remote),
}

#[derive(Default)]
struct Target {
    /// The accesses that have not started, in call order.
    queued: VecDeque<(u32, Access)>,
    /// The way of those that are under way, and how many they are.
    under_way: Option<(Way, usize)>,
    registration: Registration,
}

struct Entry {
    target: usize,
    is_get: bool,
    owner: Owner,
    result: Option<Result<Found>>,
}

pub(super) struct Origin {
    group: GroupId,
    context: ContextId,
    targets: BTreeMap<usize, Target>,
    entries: HashMap<u32, Entry>,
    next_number: u32,
    unfinished: usize,
}

impl Origin {
    pub fn new(group: GroupId, context: ContextId) -> Origin {
        Origin { group, context, targets: BTreeMap::new(), entries: HashMap::default(), next_number: 0, unfinished: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.unfinished == 0
    }

    /// The target of each access that has not ended.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        self.entries.values().filter(|entry| entry.result.is_none()).map(|entry| entry.target)
    }

    /// Sends a message of the window's. With [`Owner::Window`], a later failure is an event.
    pub fn send(
        &self,
        engine: &mut Engine,
        links: &mut impl Links,
        to: usize,
        mut message: Outgoing,
        owner: Owner,
    ) -> Result<()> {
        let ticket = engine.send(links, Route { context: self.context, member: Some(to) }, &mut message, owner);
        if let Body::Owned(payload) = message.body {
            payload.drop_later(engine);
        }
        if let SendTicket::Failed(error) = ticket { Err(error) } else { Ok(()) }
    }

    /// Returns the access's number.
    pub fn start(&mut self, engine: &mut Engine, links: &mut impl Links, target: usize, access: Access) -> u32 {
        while self.entries.contains_key(&self.next_number) {
            self.next_number = self.next_number.wrapping_add(1);
        }
        let (number, is_get) = (self.next_number, matches!(access, Access::Get(_)));
        (self.next_number, self.unfinished) = (number.wrapping_add(1), self.unfinished + 1);
        self.entries.insert(number, Entry { target, is_get, owner: Owner::Future, result: None });
        self.targets.entry(target).or_default().queued.push_back((number, access));
        self.advance(engine, links, target);
        number
    }

    /// Starts those of the target's accesses that may.
    fn advance(&mut self, engine: &mut Engine, links: &mut impl Links, rank: usize) {
        let adapter = engine.existing_conn(self.group, rank).filter(|&conn| links.is_one_sided(conn));
        while let Some(target) = self.targets.get_mut(&rank)
            && let Some((_, next)) = target.queued.front()
        {
            let way = match (next, target.registration) {
                (Access::Put(..) | Access::Get(_), Registration::Unasked) if adapter.is_some() => {
                    target.registration = Registration::Asked;
                    let _ = self.send(
                        engine,
                        links,
                        rank,
                        Outgoing::new(kind::REGISTER, 0, Payload::default()),
                        Owner::Nobody,
                    );
                    continue;
                }
                (Access::Put(_, payload), Registration::Granted(_)) if !payload.is_empty() => Way::Write,
                (Access::Get(range), Registration::Granted(_)) if !range.is_empty() => Way::Read,
                _ => Way::Message,
            };
            let count = match target.under_way {
                Some((busy, _)) if busy != way => return,
                busy => busy.map_or(0, |(_, count)| count),
            };
            let (number, mut access) = target.queued.pop_front().expect("it was just seen");
            if let (Way::Read | Way::Write, Some(conn), Registration::Granted(start)) =
                (way, adapter, target.registration)
            {
                let (offset, len) = access.extent();
                let at = Remote { address: start.address.wrapping_add(offset as u64), ..start };
                let what =
                    if let Access::Put(_, payload) = access { OneSided::Write(payload) } else { OneSided::Read(len) };
                access = match links.access(conn, AccessToken::Access(self.group, number), at, what) {
                    Ok(()) => {
                        target.under_way = Some((way, count + 1));
                        continue;
                    }
                    Err(OneSided::Write(payload)) => Access::Put(offset, payload),
                    Err(_) => Access::Get(offset..offset + len),
                };
                if count > 0 {
                    // It is tried again when one of the others has ended.
                    return target.queued.push_front((number, access));
                }
            }
            target.under_way = Some((Way::Message, count + 1));
            if let Err(error) =
                self.send(engine, links, rank, access.into_message(number), Owner::Window(self.group, number))
            {
                self.end_started(engine, number, Err(error));
            }
        }
    }

    /// The answer to an access has come, or the adapter has ended it; `bytes` are what was read.
    pub fn handle_result(
        &mut self,
        engine: &mut Engine,
        links: &mut impl Links,
        number: u32,
        bytes: Result<Option<Storage>>,
    ) {
        let Some(entry) = self.entries.get(&number).filter(|entry| entry.result.is_none()) else { return };
        let (target, is_get) = (entry.target, entry.is_get);
        let found = bytes.map(|bytes| match bytes {
            Some(bytes) if is_get => Found::Bytes(bytes.into_aligned_bytes()),
            word => Found::Word(word.and_then(|it| bytemuck::try_pod_read_unaligned(it.as_slice()).ok()).unwrap_or(0)),
        });
        self.end_started(engine, number, found);
        self.advance(engine, links, target);
    }

    pub fn handle_registered(&mut self, rank: usize, [address, key]: [u64; 2]) {
        self.targets
            .entry(rank)
            .and_modify(|target| target.registration = Registration::Granted(Remote { address, key }));
    }

    fn end_started(&mut self, engine: &mut Engine, number: u32, result: Result<Found>) {
        if let Some(target) = self.targets.get_mut(&self.entries[&number].target) {
            target.under_way = target.under_way.and_then(|(way, count)| (count > 1).then(|| (way, count - 1)));
        }
        self.end(engine, number, result);
    }

    fn end(&mut self, engine: &mut Engine, number: u32, result: Result<Found>) {
        self.unfinished -= 1;
        let entry = self.entries.get_mut(&number).expect("an unfinished access has its entry");
        entry.result = Some(result);
        match entry.owner {
            Owner::Parked(waiter) => engine.output_mut().woken.push(waiter),
            Owner::Nobody => drop(self.entries.remove(&number)),
            _ => {}
        }
    }

    /// Fails the accesses to `rank`, or with `None` to any, and lets go of the memory that was registered for them.
    pub fn give_up(&mut self, engine: &mut Engine, links: &mut impl Links, rank: Option<usize>, error: &Error) {
        let is_meant = |target: usize| rank.is_none_or(|rank| rank == target);
        for (rank, target) in self.targets.extract_if(.., |&target, _| is_meant(target)) {
            for (_, access) in target.queued {
                access.drop_later(engine);
            }
            // One that was only asked for may have been granted meanwhile.
            if let (Registration::Asked | Registration::Granted(_), Some(conn)) =
                (target.registration, engine.existing_conn(self.group, rank))
            {
                let last = AccessToken::Last(engine.wire_context(self.group));
                let _ = links.access(conn, last, Remote { address: 0, key: 0 }, OneSided::Nothing);
            }
        }
        let failed = self.entries.iter().filter(|(_, entry)| entry.result.is_none() && is_meant(entry.target));
        failed
            .map(|(&number, _)| number)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|it| self.end(engine, it, Err(error.clone())));
    }

    pub fn has_ended(&self, number: u32) -> bool {
        self.entries[&number].result.is_some()
    }

    pub fn park(&mut self, number: u32, waiter: WaiterId) {
        self.entries.entry(number).and_modify(|entry| entry.owner = Owner::Parked(waiter));
    }

    /// The result of an access that has ended. The number is spent.
    pub fn collect(&mut self, number: u32) -> Result<Found> {
        self.entries.remove(&number).and_then(|entry| entry.result).expect("only ended accesses are collected")
    }

    /// Lets the access run to its end without a future.
    pub fn abandon(&mut self, number: u32) {
        if self.has_ended(number) {
            self.entries.remove(&number);
        } else {
            self.entries.entry(number).and_modify(|entry| entry.owner = Owner::Nobody);
        }
    }
}

impl Payload {
    /// Its destructor may be a user's, which must not run while the worker is locked.
    fn drop_later(self, engine: &mut Engine) {
        if !self.is_inline() {
            engine.output_mut().deferred.push(Deferred::Drop(self));
        }
    }
}

impl Access {
    pub(super) fn drop_later(self, engine: &mut Engine) {
        if let Access::Put(_, payload) = self {
            payload.drop_later(engine);
        }
    }
}
