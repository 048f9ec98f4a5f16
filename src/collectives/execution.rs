//! Steps through one call's plan, round by round and segment by segment.

use std::{ops::Range, panic};

use super::{
    call::{Call, Member, make_room},
    kernels::Kernel,
    parts::Parts,
    plan::{Algorithm, Contents, Direction, Merge, Placement, Plan, Plans, Sharing, Step},
    reduction::{Function, Reducer},
};
use crate::{
    Error, ErrorKind, Result,
    memory::{LoanMut, Payload, Storage},
};

/// The messages of one call, and its vector. Between two ranks, sends and receives pair up in the order of posting.
pub(super) trait Port {
    fn vector(&mut self) -> &mut Storage;

    /// Says whether the send is already over. If not, [`Execution::sent`] follows.
    fn send(&mut self, to: u32, what: Outgoing) -> bool;

    /// [`Execution::received`] follows, with the same `step`.
    fn receive(&mut self, from: u32, step: u32, into: Incoming);
}

pub(super) enum Outgoing {
    Payload(Payload),
    /// An empty range needs no vector.
    Vector(Range<usize>),
}

pub(super) enum Incoming {
    /// The message is empty.
    Nothing,
    /// A new buffer, of whatever length arrives.
    Fresh,
    /// The start of this memory, or a new buffer if the message is longer.
    UpTo(LoanMut),
    Overwrite(Range<usize>),
    Combine {
        range: Range<usize>,
        element_bytes: usize,
        kernel: Kernel,
    },
}

pub(super) enum Progress {
    Waiting,
    /// Nothing is in flight. Run this, then give the vector back and go on.
    Compute(Box<Computation>),
    Finished,
}

/// A span that arrived in a buffer of its own, and is merged when its round ends.
struct Staged {
    step: u32,
    range: Range<usize>,
    merge: Merge,
    bytes: Storage,
}

/// Calls of a user's function, which must not run under the worker's lock.
pub(crate) struct Computation {
    function: Function,
    vector: Storage,
    operands: Vec<Staged>,
}

impl Computation {
    /// The vector with the operands merged in, or what the function said as it panicked.
    pub fn run(self) -> Result<Storage, String> {
        let Computation { function, mut vector, operands } = self;
        let merge_all = panic::AssertUnwindSafe(move || {
            for Staged { range, merge, bytes, .. } in operands {
                function(&mut vector.as_mut_slice()[range], bytes.as_slice(), merge);
            }
            vector
        });
        panic::catch_unwind(merge_all).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            text.unwrap_or("no message").to_owned()
        })
    }
}

/// How far the call at the front of a group's queue has come. One value serves all of the group's calls in turn.
#[derive(Default)]
pub(super) struct Execution {
    plans: Plans,
    next_step: usize,
    /// The bytes of the vector that this pass through the plan works on.
    segment: Range<usize>,
    vector_bytes: usize,
    /// The current round's unfinished sends and receives.
    in_flight: usize,
    staged: Vec<Staged>,
}

impl Execution {
    pub fn begin(&mut self, call: &Call, vector_bytes: usize, member: &Member) {
        self.plans.select(call.algorithm, member);
        let end = match call.algorithm.segment_bytes(member.size(), member.tuning) {
            Some(bytes) => bytes.next_multiple_of(call.record_bytes as usize).min(vector_bytes),
            None => vector_bytes,
        };
        (self.next_step, self.segment, self.vector_bytes) = (0, 0..end, vector_bytes);
    }

    /// Posts rounds until one has to be waited for.
    #[inline]
    pub fn advance(&mut self, call: &mut Call, member: &Member, port: &mut impl Port) -> Result<Progress> {
        if let (Algorithm::Announce { root }, None) = (call.algorithm, &call.parts) {
            let vector = Some(port.vector().as_slice()).filter(|_| member.rank == root as usize);
            call.parts = Some(Parts::announcement(vector, member));
        }
        while self.in_flight == 0 {
            if !self.staged.is_empty()
                && let Some(computation) = self.merge_staged(call, port)
            {
                return Ok(Progress::Compute(computation));
            }
            if self.next_step < self.plans.selected().steps.len() {
                self.post_round(call, port);
            } else if self.segment.end < self.vector_bytes {
                self.segment = self.segment.end..self.vector_bytes.min(self.segment.end + self.segment.len());
                self.next_step = 0;
            } else if !self.follow_announcement(call, member, port)? {
                return Ok(Progress::Finished);
            }
        }
        Ok(Progress::Waiting)
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.in_flight > 0
    }

    #[inline]
    fn post_round(&mut self, call: &mut Call, port: &mut impl Port) {
        let plan = self.plans.selected();
        let mut sends_are_over = true;
        for step in &plan.steps[self.next_step..] {
            let index = self.next_step as u32;
            let place = match step.contents {
                Contents::Check => (self.segment.start == 0).then_some((0..0, None)),
                Contents::Span(span, placement) => {
                    Some((span.within(self.segment.clone(), call.record_bytes as usize), Some(placement)))
                }
                _ => None,
            };
            let unfinished = match (place, step.direction) {
                (Some((range, _)), Direction::Send) => {
                    let over = port.send(step.peer, Outgoing::Vector(range));
                    sends_are_over &= over;
                    !over
                }
                (Some((range, placement)), Direction::Receive) => {
                    port.receive(step.peer, index, incoming(range, placement, call, sends_are_over));
                    true
                }
                (None, _) => call.parts.as_deref_mut().is_some_and(|parts| post_part(step, index, plan, parts, port)),
            };
            self.in_flight += usize::from(unfinished);
            self.next_step += 1;
            if step.ends_round {
                return;
            }
        }
    }

    #[inline]
    pub fn sent(&mut self) {
        self.in_flight -= 1;
    }

    /// `fresh` is the new buffer, if the receive has got one.
    #[inline]
    pub fn received(&mut self, call: &mut Call, step: u32, fresh: Option<Storage>) -> Result<()> {
        // A step that fails stays in flight, so that the call cannot go on without it.
        fresh.map_or(Ok(()), |bytes| self.keep(call, step, bytes))?;
        self.in_flight -= 1;
        Ok(())
    }

    #[inline(never)]
    fn keep(&mut self, call: &mut Call, step: u32, bytes: Storage) -> Result<()> {
        let plan = self.plans.selected();
        let Step { peer, contents, .. } = plan.steps[step as usize];
        let well_formed = match (contents, &mut call.parts) {
            (Contents::Span(span, placement), _) => {
                let range = span.within(self.segment.clone(), call.record_bytes as usize);
                let fits = range.len() == bytes.as_slice().len();
                if fits {
                    self.staged.push(Staged { step, range, merge: placement.merge, bytes });
                }
                fits
            }
            (Contents::Part(slot) | Contents::Copy(slot) | Contents::CopyIfLarge(slot), Some(parts)) => {
                parts.hold(slot, bytes);
                true
            }
            (Contents::Bundle(slots), Some(parts)) => parts.unpack(&plan.bundles[slots as usize], bytes).is_some(),
            _ => false,
        };
        if well_formed { Ok(()) } else { Err(malformed(peer as usize)) }
    }

    #[inline(never)]
    fn merge_staged(&mut self, call: &Call, port: &mut impl Port) -> Option<Box<Computation>> {
        self.staged.sort_unstable_by_key(|staged| staged.step);
        // A round either combines or replaces.
        if let (Some(Reducer::Function(function)), Merge::Before | Merge::After) = (&call.reducer, self.staged[0].merge)
        {
            let vector = std::mem::replace(port.vector(), Storage::from_vec(Vec::<u8>::new()));
            let operands = std::mem::take(&mut self.staged);
            return Some(Box::new(Computation { function: function.clone(), vector, operands }));
        }
        let vector = port.vector().as_mut_slice();
        for Staged { range, merge, bytes, .. } in self.staged.drain(..) {
            match (&call.reducer, merge) {
                (Some(Reducer::Kernel(kernel)), Merge::Before | Merge::After) => {
                    kernel(&mut vector[range], bytes.as_slice())
                }
                _ => vector[range].copy_from_slice(bytes.as_slice()),
            }
        }
        None
    }

    /// Acts on a broadcast's announcement, if the plan was one, and says whether a second plan has begun.
    #[inline]
    fn follow_announcement(&mut self, call: &mut Call, member: &Member, port: &mut impl Port) -> Result<bool> {
        let Algorithm::Announce { root } = call.algorithm else { return Ok(false) };
        let Some(len) = accept_announcement(call, member, port.vector())? else { return Ok(false) };
        call.algorithm = Algorithm::broadcast_body(root, len, &member.layout, member.tuning);
        self.begin(call, len, member);
        Ok(true)
    }
}

/// Gives `vector` the root's length. Returns that length if the contents are still to come.
#[inline(never)]
fn accept_announcement(call: &Call, member: &Member, vector: &mut Storage) -> Result<Option<usize>> {
    let announcement = call.parts.as_deref().and_then(|parts| parts.held(0)?.split_first_chunk());
    let (len, inline) = announcement.ok_or_else(|| malformed(call.root()))?;
    let len = usize::try_from(u64::from_le_bytes(*len)).unwrap_or(usize::MAX);
    let is_inline = member.tuning.announces(len, &member.layout);
    if !len.is_multiple_of(call.element_bytes as usize) || inline.len() != if is_inline { len } else { 0 } {
        return Err(malformed(call.root()));
    }
    if member.rank != call.root() && (is_inline || vector.as_slice().len() != len) {
        if !make_room(vector, len) {
            let text = format!("broadcast: rank {} has no memory for the root's {len} bytes", member.rank);
            return Err(Error::new(ErrorKind::TooLarge, text).with_rank(member.rank));
        }
        vector.extend(inline);
        while let missing @ 1.. = len - vector.as_slice().len() {
            vector.extend(&[0; 4096][..missing.min(4096)]);
        }
    }
    Ok((!is_inline).then_some(len))
}

/// Posts a step that moves parts, if it has any to move, and says whether that is unfinished.
#[inline(never)]
fn post_part(step: &Step, index: u32, plan: &Plan, parts: &mut Parts, port: &mut impl Port) -> bool {
    let payload = match (step.direction, step.contents) {
        (_, Contents::Check | Contents::Span(..)) => None,
        (Direction::Send, Contents::Part(slot)) => parts.take_outgoing(slot),
        (Direction::Send, Contents::Copy(slot)) => parts.held(slot).cloned().map(Payload::from),
        (Direction::Send, Contents::CopyIfLarge(slot)) => parts.held_if_large(slot).cloned().map(Payload::from),
        (Direction::Send, Contents::Bundle(slots)) => Some(parts.pack(&plan.bundles[slots as usize])),
        (_, Contents::Part(slot) | Contents::Copy(slot) | Contents::CopyIfLarge(slot))
            if parts.held(slot).is_some() =>
        {
            None
        }
        (Direction::Receive, contents) => {
            // Other contents are passed on, and so must be held.
            let room = if let Contents::Part(slot) = contents { parts.take_room(slot as usize) } else { None };
            port.receive(step.peer, index, room.map_or(Incoming::Fresh, Incoming::UpTo));
            return true;
        }
    };
    payload.is_some_and(|payload| !port.send(step.peer, Outgoing::Payload(payload)))
}

/// Where the message for `range` of the vector goes.
#[inline]
fn incoming(range: Range<usize>, placement: Option<Placement>, call: &Call, sends_are_over: bool) -> Incoming {
    let Some(placement) = placement.filter(|_| !range.is_empty()) else { return Incoming::Nothing };
    let undisturbed = match placement.shared_with {
        Sharing::Nothing => true,
        Sharing::Sends => sends_are_over,
        Sharing::Receives => false,
    };
    match (placement.merge, &call.reducer) {
        _ if !undisturbed => Incoming::Fresh,
        (Merge::Replace, _) => Incoming::Overwrite(range),
        (_, &Some(Reducer::Kernel(kernel))) => {
            Incoming::Combine { range, element_bytes: call.element_bytes as usize, kernel }
        }
        _ => Incoming::Fresh,
    }
}

#[cold]
pub(super) fn malformed(peer: usize) -> Error {
    let text = format!("rank {peer} sent a malformed message in a collective; do all ranks run the same version?");
    Error::new(ErrorKind::Protocol, text).with_rank(peer)
}
