//! Runs one call on every rank of an imaginary group, delivering messages in a seeded random order.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use crate::{
    Error,
    collectives::{
        call::{Call, Member},
        execution::{Execution, Incoming, Outgoing, Port, Progress},
        plan::{Layout, Tuning},
        signature::Signature,
    },
    memory::{Payload, Storage},
};

/// Limits so low that vectors of a few hundred bytes reach every algorithm.
pub const TINY: Tuning = Tuning {
    short_bytes: 16,
    whole_bytes: 20,
    min_block_bytes: 8,
    ring_block_bytes: 24,
    block_bytes: 24,
    window: 4,
    bundled_bytes: 12,
    marker_ranks: 3,
    first_board_call: 0,
    share_bytes: 8,
    shortest_read_bytes: usize::MAX,
    sharing_ranks: usize::MAX,
    cache_bytes: usize::MAX,
};

pub fn members(hosts: &[usize], crowded: bool, tuning: &'static Tuning) -> Vec<Member> {
    let layout = Arc::new(Layout::new(hosts, crowded));
    (0..hosts.len()).map(|rank| Member { rank, layout: layout.clone(), tuning }).collect()
}

pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed ^ mixed >> 29
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }
}

#[derive(Default)]
struct Channel {
    /// With whether the sender waits. If it does, its vector is read only at delivery, as in a rendezvous.
    sends: VecDeque<(Outgoing, bool)>,
    receives: VecDeque<(u32, Incoming)>,
}

struct Wires {
    random: Random,
    channels: HashMap<(usize, usize), Channel>,
    /// One entry for each message whose send and receive are both posted.
    deliverable: Vec<(usize, usize)>,
    sent: Vec<(usize, usize, usize)>,
}

struct Rank {
    call: Call,
    vector: Storage,
    execution: Execution,
    finished: bool,
}

struct Plug<'a> {
    rank: usize,
    vector: &'a mut Storage,
    wires: &'a mut Wires,
}

fn bytes_of(what: Outgoing, vector: &Storage) -> Payload {
    match what {
        Outgoing::Payload(payload) => payload,
        Outgoing::Vector(range) => vector.as_slice()[range].into(),
    }
}

impl Port for Plug<'_> {
    fn vector(&mut self) -> &mut Storage {
        self.vector
    }

    fn send(&mut self, to: u32, what: Outgoing) -> bool {
        let (pair, waits) = ((self.rank, to as usize), self.wires.random.below(3) > 0);
        let channel = self.wires.channels.entry(pair).or_default();
        channel.sends.push_back((if waits { what } else { Outgoing::Payload(bytes_of(what, self.vector)) }, waits));
        self.wires.deliverable.extend((channel.sends.len() <= channel.receives.len()).then_some(pair));
        !waits
    }

    fn receive(&mut self, from: u32, step: u32, into: Incoming) {
        let pair = (from as usize, self.rank);
        let channel = self.wires.channels.entry(pair).or_default();
        channel.receives.push_back((step, into));
        self.wires.deliverable.extend((channel.receives.len() <= channel.sends.len()).then_some(pair));
    }
}

impl Rank {
    fn advance(&mut self, member: &Member, wires: &mut Wires) {
        loop {
            let mut plug = Plug { rank: member.rank, vector: &mut self.vector, wires };
            match self.execution.advance(&mut self.call, member, &mut plug).unwrap() {
                Progress::Waiting => return,
                Progress::Compute(computation) => self.vector = computation.run().unwrap(),
                Progress::Finished => return self.finished = true,
            }
        }
    }
}

pub struct Outcome {
    /// The calls of the ranks that reached their end.
    pub finished: Vec<Option<Call>>,
    /// What ranks said on seeing another signature than their own. Nobody else is told, so that the tests see how far
    /// the others could get before the news.
    pub complaints: Vec<Error>,
    /// Each message's sender, receiver and length.
    pub messages: Vec<(usize, usize, usize)>,
}

pub fn try_run(members: &[Member], seed: u64, mut call_of: impl FnMut(&Member) -> Call) -> Outcome {
    let mut wires = Wires { random: Random(seed), channels: HashMap::new(), deliverable: Vec::new(), sent: Vec::new() };
    let mut ranks = Vec::new();
    for member in members {
        let mut call = call_of(member);
        let vector = call.vector.take().unwrap_or_else(|| Storage::from_vec(Vec::<u8>::new()));
        let mut rank = Rank { call, vector, execution: Execution::default(), finished: false };
        rank.execution.begin(&rank.call, rank.vector.as_slice().len(), member);
        rank.advance(member, &mut wires);
        ranks.push(rank);
    }

    let mut complaints = Vec::new();
    while !wires.deliverable.is_empty() {
        let (from, to) = wires.deliverable.swap_remove(wires.random.below(wires.deliverable.len()));
        let channel = wires.channels.get_mut(&(from, to)).unwrap();
        let ((what, waits), (step, into)) = (channel.sends.pop_front().unwrap(), channel.receives.pop_front().unwrap());
        let bytes = bytes_of(what, &ranks[from].vector).into_bytes();
        wires.sent.push((from, to, bytes.len()));
        if waits {
            ranks[from].execution.sent();
            ranks[from].advance(&members[from], &mut wires);
        }
        let (theirs, receiver): (Signature, _) = (ranks[from].call.signature, &mut ranks[to]);
        if theirs != receiver.call.signature {
            complaints.push(receiver.call.signature.mismatch(0, to, theirs, from));
            continue;
        }
        let mut fresh = None;
        match into {
            Incoming::Nothing => assert!(bytes.is_empty()),
            Incoming::UpTo(_) => unreachable!("these calls have no rooms"),
            Incoming::Fresh => fresh.insert(Storage::allocate(bytes.len()).unwrap()).extend(&bytes),
            Incoming::Overwrite(range) => receiver.vector.as_mut_slice()[range].copy_from_slice(&bytes),
            Incoming::Combine { range, element_bytes, kernel } => {
                assert_eq!((range.len(), range.start % element_bytes), (bytes.len(), 0));
                kernel(&mut receiver.vector.as_mut_slice()[range], &bytes);
            }
        }
        receiver.execution.received(&mut receiver.call, step, fresh).unwrap();
        receiver.advance(&members[to], &mut wires);
    }

    let unread = wires.channels.values().any(|channel| !channel.sends.is_empty());
    assert!(!unread || !complaints.is_empty(), "a message was left over, or the ranks are stuck");
    let finished = ranks.into_iter().map(|rank| rank.finished.then(|| Call { vector: Some(rank.vector), ..rank.call }));
    Outcome { finished: finished.collect(), complaints, messages: wires.sent }
}

pub fn run(members: &[Member], seed: u64, call_of: impl FnMut(&Member) -> Call) -> Vec<Call> {
    try_run(members, seed, call_of).finished.into_iter().map(|call| call.expect("a rank is stuck")).collect()
}
