//! The board: one shared segment through which the ranks of a group on one host make their short calls.
//!
//! Each rank *posts* every call in a slot of its own: the signature, and its contribution if that is short. When all
//! have, each rank works out its result from the slots, so the call takes one round and no message. A rank whose
//! contribution is long posts only that fact, and all go on to the call's plan.
//!
//! Invariants:
//! - No call ends before every rank has begun it. So no rank is more than one call ahead of another, and two slots for
//!   each rank, used in turn, are never overwritten while somebody reads them.
//! - A rank that sleeps is woken by a frame from one that has seen the round end, and passes that on in the same way.
//!   Every plan connects a rank to the next, so this reaches all.

mod contents;
mod formation;

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub(super) use formation::{Formation, Formed};
pub(crate) use formation::{SegmentName, Segments};

use super::call::{Call, Member};
use super::signature::Signature;
use crate::memory::Segment;

/// Every rank reads every slot, which in larger groups costs more than the rounds of a plan.
const MOST_RANKS: usize = 32;
/// Ranks keep this far apart, since cache lines are fetched in pairs.
const LINE_PAIR: usize = 128;
/// The low bits of a stamp hold the contribution's length, or `LONG`.
const LEN_BITS: u32 = 24;
const LONG: usize = (1 << LEN_BITS) - 1;

/// The contribution follows it, so one of up to 40 bytes shares its cache line.
#[repr(C)]
struct Header {
    /// The call's number plus one, above the length. It is written last.
    stamp: AtomicU64,
    signature: [AtomicU64; 2],
}

/// What the slots say of the posted call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sight {
    Incomplete,
    Complete,
    /// Some contribution is too long for its slot.
    Long,
    /// This rank has made another call.
    Differs(usize),
}

/// One rank's view of its group's board. Sets of ranks are bit masks.
pub(super) struct Board {
    /// The set of sleepers, and then each rank's two slots.
    segment: Segment,
    rank: usize,
    others: u64,
    /// The ranks that this one has a connection to.
    neighbours: u64,
    capacity_bytes: usize,
    slot_bytes: usize,
    /// Of the posted call: its stamp without the length, its signature, and where rank 0's slot for it lies.
    stamp: u64,
    signature: Signature,
    first_slot: usize,
    /// The ranks whose posts have not been seen.
    missing: u64,
    has_seen_long: bool,
    is_asleep: bool,
}

impl Board {
    /// Whether a group can have one.
    pub fn suits(member: &Member) -> bool {
        member.layout.is_one_host() && (2..=MOST_RANKS).contains(&member.size())
    }

    fn slot_bytes(member: &Member) -> usize {
        (size_of::<Header>() + member.tuning.short_bytes).next_multiple_of(LINE_PAIR)
    }

    pub fn segment_bytes(member: &Member) -> usize {
        LINE_PAIR + 2 * member.size() * Board::slot_bytes(member)
    }

    pub fn new(segment: Segment, member: &Member, is_neighbour: impl Fn(usize) -> bool) -> Board {
        assert_eq!(segment.len(), Board::segment_bytes(member));
        let others = (0..member.size()).filter(|&rank| rank != member.rank);
        Board {
            segment,
            rank: member.rank,
            others: others.clone().map(|rank| 1 << rank).sum(),
            neighbours: others.filter(|&rank| is_neighbour(rank)).map(|rank| 1 << rank).sum(),
            capacity_bytes: member.tuning.short_bytes,
            slot_bytes: Board::slot_bytes(member),
            stamp: 0,
            signature: Signature([0; 2]),
            first_slot: LINE_PAIR,
            missing: 0,
            has_seen_long: false,
            is_asleep: false,
        }
    }

    // Stamps and sleepers are sequentially consistent. So a rank that has seen the last post also sees every sleeper
    // that has missed it.
    #[inline(always)]
    fn sleepers(&self) -> &AtomicU64 {
        // SAFETY: the segment starts with this word, which all use atomically.
        unsafe { self.segment.start().cast().as_ref() }
    }

    /// The slot of a member for the posted call, and the start of its contribution.
    #[inline(always)]
    fn slot(&self, rank: usize) -> (&Header, NonNull<u8>) {
        let offset = self.first_slot + 2 * rank * self.slot_bytes;
        assert!(offset < self.segment.len());
        // SAFETY: the segment ends with a whole slot, so this one lies within it. A header holds only atomics.
        unsafe {
            let header = self.segment.start().add(offset).cast::<Header>();
            (header.as_ref(), header.add(1).cast())
        }
    }

    /// Posts the call with this number. The one before must have ended.
    #[inline(always)]
    pub fn post(&mut self, number: u64, call: &Call, member: &Member) {
        (self.stamp, self.signature) = ((number + 1) << LEN_BITS, call.signature);
        self.first_slot = LINE_PAIR + number as usize % 2 * self.slot_bytes;
        let (header, bytes) = self.slot(self.rank);
        // SAFETY: only this rank writes the slot, and all have read what it held two calls ago.
        let room =
            unsafe { NonNull::slice_from_raw_parts(bytes.cast::<MaybeUninit<u8>>(), self.capacity_bytes).as_mut() };
        let len = call.contribute(member, room);
        header.signature.iter().zip(call.signature.0).for_each(|(word, value)| word.store(value, Relaxed));
        header.stamp.store(self.stamp | len.unwrap_or(LONG) as u64, SeqCst);
        (self.missing, self.has_seen_long) = (self.others, len.is_none());
    }

    #[inline(always)]
    pub fn look(&mut self) -> Sight {
        for rank in ranks(self.missing) {
            let len = self.slot(rank).0.stamp.load(SeqCst) ^ self.stamp;
            if len > LONG as u64 {
                continue;
            }
            if self.signature_of(rank) != self.signature {
                return Sight::Differs(rank);
            }
            self.has_seen_long |= len == LONG as u64;
            self.missing &= !(1 << rank);
        }
        match (self.has_seen_long, self.missing) {
            (true, _) => Sight::Long,
            (false, 0) => Sight::Complete,
            (false, _) => Sight::Incomplete,
        }
    }

    /// Of a rank whose post has been seen.
    #[inline(always)]
    pub fn signature_of(&self, rank: usize) -> Signature {
        Signature(self.slot(rank).0.signature.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Of any rank, once the call is [`Sight::Complete`].
    #[inline(always)]
    fn contribution(&self, rank: usize) -> &[u8] {
        let (header, bytes) = self.slot(rank);
        let len = (header.stamp.load(Relaxed) as usize & LONG).min(self.capacity_bytes);
        // SAFETY: the bytes lie within the slot. Its rank leaves them alone until this one has posted its next call.
        unsafe { NonNull::slice_from_raw_parts(bytes, len).as_ref() }
    }

    pub fn missing(&self) -> impl Iterator<Item = usize> + use<> {
        ranks(self.missing)
    }

    /// Asks to be woken when the round ends. The caller must then look once more.
    pub fn fall_asleep(&mut self) {
        self.is_asleep = true;
        self.sleepers().fetch_or(1 << self.rank, SeqCst);
    }

    #[inline(always)]
    pub fn wake_up(&mut self) {
        if self.is_asleep {
            self.is_asleep = false;
            self.sleepers().fetch_and(!(1 << self.rank), SeqCst);
        }
    }

    /// The round has ended: the sleepers that this rank has to wake.
    #[inline(always)]
    pub fn take_sleepers(&self) -> impl Iterator<Item = usize> + use<> {
        let any = self.sleepers().load(SeqCst) & self.neighbours != 0;
        ranks(if any { self.sleepers().fetch_and(!self.neighbours, SeqCst) & self.neighbours } else { 0 })
    }
}

#[inline(always)]
fn ranks(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let rank = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(rank)
    })
}
