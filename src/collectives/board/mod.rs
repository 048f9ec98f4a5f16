//! The board: one shared segment through which the ranks of a group on one host make most of their calls.
//!
//! Each rank *posts* every call in a slot of its own: the signature, and its contribution if that is short. When all
//! have, each rank works out its result from the slots, so the call takes one round and no message. A long broadcast,
//! all-gather, all-to-all or all-reduce goes over the board's `stage`, in several rounds; or a rank posts the `addresses`
//! of its parts. In any other call a rank posts only that its contribution is long, and all go on to the call's plan.
//!
//! Invariants:
//! - No round ends before every rank has begun it. So no rank is more than one round ahead of another, and a rank's
//!   slots, used in turn, are never overwritten while somebody reads them.
//! - A rank that sleeps is woken by a frame from one that has seen the round end, and passes that on in the same way.
//!   Every plan connects a rank to the next, so this reaches all.

mod addresses;
mod choice;
mod contents;
mod formation;
mod stage;
mod staged_reduction;

use std::io;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub(crate) use addresses::Origin;
use choice::{Choice, Traits, Way};
pub(super) use formation::{Formation, Formed};
pub(crate) use formation::{SegmentName, Segments};

use self::staged_reduction::Cuts;
use super::call::{Call, Member};
use super::signature::{Kind, Signature};
use crate::Result;
use crate::memory::{self, Copier, EARLY_LINES, Segment};

/// Every rank reads every slot, which in larger groups costs more than the rounds of a plan.
const MOST_RANKS: usize = 32;
/// For each rank. Two would do, but with more the next is free while this one is posted, and can be fetched in advance.
const SLOTS: usize = 4;
const LINE: usize = 64;
/// Ranks keep this far apart, since cache lines are fetched in pairs.
const LINE_PAIR: usize = 2 * LINE;
/// The low bits of a stamp hold the contribution's length, or one of the four values that follow.
const LEN_BITS: u32 = 24;
const LONG: usize = (1 << LEN_BITS) - 1;
const RETREAT: usize = LONG - 1;
const PIECE: usize = LONG - 2;
const ADDRESSES: usize = LONG - 3;

/// So much of a contribution shares the cache line of its header.
const FIRST_LINE_BYTES: usize = LINE - size_of::<Header>();

/// The contribution follows it.
#[repr(C)]
struct Header {
    /// The round's number, from 1, above the length. It is written last.
    stamp: AtomicU64,
    signature: [AtomicU64; 2],
}

/// What the slots say of the posted call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sight {
    Incomplete,
    Complete,
    /// All have posted, and some have put a piece on the stage, or have one to be read.
    Pieces,
    /// Some contribution is too long for its slot.
    Long,
    /// This rank has made another call.
    Differs(usize),
}

/// One rank's view of its group's board. Sets of ranks are bit masks.
pub(super) struct Board {
    /// The set of sleepers, then each rank's slots, and then the stage.
    segment: Segment,
    rank: usize,
    others: u64,
    /// The ranks that this one has a connection to.
    neighbours: u64,
    capacity_bytes: usize,
    slot_bytes: usize,
    /// The stage's count of layers, and what each has for one rank.
    depth: usize,
    pub share_bytes: usize,
    /// Of the posted call: its stamp without the length, its signature, and where rank 0's slot for it lies.
    stamp: u64,
    signature: Signature,
    first_slot: usize,
    /// The ranks whose posts have not been seen.
    missing: u64,
    /// The greatest of the lengths seen.
    longest: usize,
    /// How often this call has taken pieces, and the round that had the first.
    pieces: usize,
    first_round: usize,
    /// The parts that this call brings here are best written past the cache.
    pub outruns_cache: bool,
    way: Way,
    choice: Choice,
    copier: Copier,
    /// The rank that could not be read, and why, until the runner takes this for the log.
    pub refusal: Option<(usize, io::Error)>,
    is_asleep: bool,
    /// This round's sleepers have been taken.
    has_woken: bool,
    system: &'static dyn Segments,
    /// See [`Segments::identity`].
    identity: [u64; 2],
}

impl Board {
    /// Whether a group can have one.
    pub fn suits(member: &Member) -> bool {
        member.layout.is_one_host() && (2..=MOST_RANKS).contains(&member.size())
    }

    fn slot_bytes(member: &Member) -> usize {
        (size_of::<Header>() + member.tuning.short_bytes).next_multiple_of(LINE_PAIR)
    }

    fn stage_offset(member: &Member) -> usize {
        LINE_PAIR + SLOTS * member.size() * Board::slot_bytes(member)
    }

    /// For one of the [`memory::LAPS_BYTES`].
    pub fn segment_bytes(member: &Member, lap_bytes: usize) -> usize {
        Board::stage_offset(member) + member.size() * stage::bytes_for_each(member, lap_bytes)
    }

    pub fn new(
        system: &'static dyn Segments,
        segment: Segment,
        member: &Member,
        is_neighbour: impl Fn(usize) -> bool,
    ) -> Board {
        assert!(memory::LAPS_BYTES.iter().any(|&lap| segment.len() == Board::segment_bytes(member, lap)));
        let stage_bytes = segment.len() - Board::stage_offset(member);
        let share_bytes = stage::share_bytes(member, stage_bytes / member.size());
        let others = (0..member.size()).filter(|&rank| rank != member.rank);
        Board {
            segment,
            rank: member.rank,
            others: others.clone().map(|rank| 1 << rank).sum(),
            neighbours: others.filter(|&rank| is_neighbour(rank)).map(|rank| 1 << rank).sum(),
            capacity_bytes: member.tuning.short_bytes,
            slot_bytes: Board::slot_bytes(member),
            depth: stage_bytes / member.size() / share_bytes,
            share_bytes,
            stamp: 0,
            signature: Signature([0; 2]),
            first_slot: LINE_PAIR,
            missing: 0,
            longest: 0,
            pieces: 0,
            first_round: 0,
            outruns_cache: false,
            way: Way::default(),
            choice: Choice::new(Copier::SETTLING_LAPS * stage_bytes / member.tuning.shortest_read_bytes),
            copier: Copier::new(stage_bytes),
            refusal: None,
            is_asleep: false,
            has_woken: false,
            system,
            identity: system.identity(),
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
        let offset = self.first_slot + SLOTS * rank * self.slot_bytes;
        assert!(offset + self.slot_bytes <= self.segment.len());
        // SAFETY: the slot lies within the segment. A header holds only atomics.
        unsafe {
            let header = self.segment.start().add(offset).cast::<Header>();
            (header.as_ref(), header.add(1).cast())
        }
    }

    /// Posts the call's next round. The one before must have ended.
    #[inline(always)]
    pub fn post(&mut self, call: &Call, member: &Member) {
        (self.stamp, self.signature) = (self.stamp.wrapping_add(1 << LEN_BITS), call.signature);
        self.first_slot = LINE_PAIR + self.round() % SLOTS * self.slot_bytes;
        let (_, bytes) = self.slot(self.rank);
        // SAFETY: only this rank writes the slot, and all have read what it held before.
        let room =
            unsafe { NonNull::slice_from_raw_parts(bytes.cast::<MaybeUninit<u8>>(), self.capacity_bytes).as_mut() };
        let whole = if self.pieces == 0 { call.contribute(member, room) } else { None };
        let len = whole.unwrap_or_else(|| self.put_long(call, member, room));
        let (header, _) = self.slot(self.rank);
        header.signature.iter().zip(call.signature.0).for_each(|(word, value)| word.store(value, Relaxed));
        header.stamp.store(self.stamp | len as u64, SeqCst);
        let next_slot = SLOTS * self.rank + (self.round() + 1) % SLOTS;
        let next_slot = self.segment.start().as_ptr().wrapping_add(LINE_PAIR + next_slot * self.slot_bytes);
        // The next contribution is taken to be as long as this one, or as any in the last round, since a root may move on.
        let expected = len.max(self.longest);
        let lines = if expected < ADDRESSES { (size_of::<Header>() + expected).div_ceil(LINE) } else { 1 };
        (0..lines.min(EARLY_LINES)).for_each(|line| memory::prefetch_for_writing(next_slot.wrapping_add(line * LINE)));
        (self.missing, self.longest, self.has_woken) = (self.others, len, false);
    }

    /// Posts a contribution that is too long for `slot`, or its next piece. Returns what stands for its length.
    #[inline(never)]
    fn put_long(&mut self, call: &Call, member: &Member, slot: &mut [MaybeUninit<u8>]) -> usize {
        let parts = call.parts_for_others();
        if self.pieces == 0 {
            self.first_round = self.round();
            if let Some(len) = parts.and_then(|parts| self.length_to_read(parts, member)) {
                let others = member.size() - 1;
                let (count, readers) = if call.parts_for_each().is_some() { (others, 1) } else { (1, others) };
                let length = (count * len) as f32 / member.tuning.shortest_read_bytes as f32;
                let traits = Traits {
                    is_shared: readers >= member.tuning.sharing_ranks,
                    outruns_cache: len > stage::longest_cached(call, member),
                };
                self.way = self.choice.begin(length, traits, || self.system.now());
            }
        }
        match (self.way, parts) {
            (Way::Retreat, _) => RETREAT,
            (Way::Addresses, Some(parts)) => {
                self.put_addresses(parts, member, slot);
                ADDRESSES
            }
            _ => self.put_piece(call, member, slot),
        }
    }

    /// After [`Sight::Pieces`]: brings them into the call's result, and says whether that is whole.
    #[inline(never)]
    pub fn take_pieces(&mut self, call: &mut Call, member: &Member) -> Result<bool> {
        if self.longest == RETREAT {
            (self.pieces, self.way) = Default::default();
            self.choice.handle_refusal();
            call.parts.iter_mut().for_each(|parts| parts.forget_arriving());
            return Ok(false);
        }
        let is_whole = match Cuts::of(call, member, self.share_bytes) {
            Some(cuts) => self.take_operands(&cuts, call, member),
            None => self.take_copies(call, member)?,
        };
        self.pieces = if is_whole { 0 } else { self.pieces + 1 };
        if is_whole {
            self.way = Way::default();
            self.choice.handle_end(|| self.system.now());
        }
        Ok(is_whole)
    }

    /// After [`Board::take_pieces`], if the result is not whole: the next look that finds pieces finds the next ones.
    pub fn go_on(&mut self, call: &Call, member: &Member) {
        if !self.can_read_on(member) {
            self.post(call, member);
        }
    }

    /// After [`Sight::Long`].
    pub fn leave_to_plan(&mut self) {
        self.way = Way::default();
        self.choice.handle_plan();
    }

    #[inline(always)]
    fn round(&self) -> usize {
        (self.stamp >> LEN_BITS) as usize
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
            if (FIRST_LINE_BYTES + 1..ADDRESSES).contains(&(len as usize)) {
                self.fetch_contribution(rank);
            }
            self.longest = self.longest.max(len as usize);
            self.missing &= !(1 << rank);
        }
        match (self.longest, self.missing) {
            (..ADDRESSES, 0) => Sight::Complete,
            (ADDRESSES..=RETREAT, 0) => Sight::Pieces,
            (LONG, _) => Sight::Long,
            _ => Sight::Incomplete,
        }
    }

    /// Asks for the further lines of a post that has been seen, if all of it will be read.
    #[inline(never)]
    fn fetch_contribution(&self, rank: usize) {
        let is_for_all =
            [Kind::AllReduce, Kind::AllGather, Kind::Broadcast].iter().any(|&kind| self.signature.is(kind));
        if is_for_all || (self.signature.is(Kind::AllToAll) && self.others == 1 << rank) {
            memory::prefetch_rest(self.contribution(rank));
        }
    }

    /// Of a rank whose post has been seen.
    #[inline(always)]
    pub fn signature_of(&self, rank: usize) -> Signature {
        Signature(self.slot(rank).0.signature.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Of a rank whose post has been seen: its length, or what stands for it.
    #[inline(always)]
    fn posted_len(&self, rank: usize) -> usize {
        self.slot(rank).0.stamp.load(Relaxed) as usize & LONG
    }

    /// Of a rank whose post has been seen. After a post of `ADDRESSES` or `PIECE`, the whole slot.
    #[inline(always)]
    fn contribution(&self, rank: usize) -> &[u8] {
        let (bytes, len) = (self.slot(rank).1, self.posted_len(rank).min(self.capacity_bytes));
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

    /// The round has ended: the sleepers that this rank has to wake. None the second time.
    #[inline(always)]
    pub fn take_sleepers(&mut self) -> impl Iterator<Item = usize> + use<> {
        let any = !std::mem::replace(&mut self.has_woken, true) && self.sleepers().load(SeqCst) & self.neighbours != 0;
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
