//! What the two ends tell each other about direct copies, in their segment's first page.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::process::Proof;
use crate::memory::Segment;

/// Behind the rings' controls. A build that knows nothing of direct copies leaves this part zero.
const OFFSET: usize = 3 << 10;
/// The longest piece, since the worker is locked while one is copied.
const PIECE_BYTES: usize = 512 << 10;
const PAGE_BYTES: usize = 4 << 10;
const INDEX_BITS: u32 = 24;
/// Set in `Request::helped` if the helper could not write its piece.
const FAILED: u64 = 1 << 63;

/// One end's.
#[repr(C, align(128))]
pub struct Notices {
    /// Random while the memory that this end has named is there, and zero afterwards.
    token: AtomicU64,
    /// Where that word is, in this end's process.
    token_address: AtomicU64,
    wants_offers: AtomicU64,
    pub request: Request,
}

impl Notices {
    pub fn of(segment: &Segment, side: usize) -> &Notices {
        assert!(OFFSET + (side + 1) * size_of::<Notices>() <= segment.len());
        // SAFETY: it lies within the segment, is aligned, and holds only atomics.
        unsafe { segment.start().add(OFFSET).cast::<Notices>().add(side).as_ref() }
    }

    pub fn set_token(&self, token: u64) {
        self.token_address.store(self.token.as_ptr().expose_provenance() as u64, Relaxed);
        self.token.store(token, SeqCst);
    }

    pub fn proof(&self) -> Proof {
        Proof { word: self.token.load(Acquire), address: self.token_address.load(Relaxed) }
    }

    pub fn wants_offers(&self) -> bool {
        self.wants_offers.load(Relaxed) != 0
    }

    pub fn set_wants_offers(&self, wants: bool) {
        if self.wants_offers() != wants {
            self.wants_offers.store(wants.into(), Relaxed);
        }
    }
}

/// How a message is cut: into an even number of pieces, so that two ends can take as many each.
#[derive(Clone, Copy, Debug)]
pub struct Pieces {
    len: usize,
    piece_bytes: usize,
}

impl Pieces {
    pub fn of(len: usize) -> Pieces {
        let count = len.div_ceil(PIECE_BYTES).next_multiple_of(2).clamp(2, 1 << (INDEX_BITS - 1));
        Pieces { len, piece_bytes: len.div_ceil(count).next_multiple_of(PAGE_BYTES).max(PAGE_BYTES) }
    }

    pub fn count(self) -> usize {
        self.len.div_ceil(self.piece_bytes)
    }

    /// How many may be copied at once.
    pub fn per_step(self) -> usize {
        (PIECE_BYTES / self.piece_bytes).max(1)
    }

    /// Empty beyond the last.
    pub fn bytes(self, pieces: Range<usize>) -> Range<usize> {
        let edge = |index: usize| index.saturating_mul(self.piece_bytes).min(self.len);
        edge(pieces.start)..edge(pieces.end)
    }
}

/// The message that this end is reading. It takes pieces from the front, and its sender may help from the back.
#[repr(C, align(128))]
pub struct Request {
    /// The first free piece, and the end of the free ones.
    claims: AtomicU64,
    /// The offer's id, and the buffer in the reader's process. They stay while a piece is free or being written.
    offer: AtomicU64,
    address: AtomicU64,
    /// How many pieces the helper is done with.
    helped: AtomicU64,
}

fn free(claims: u64) -> Range<usize> {
    let index = |bits: u64| bits as usize % (1 << INDEX_BITS);
    index(claims >> INDEX_BITS)..index(claims)
}

/// The reader's side.
impl Request {
    /// The helper must be done with the one before.
    pub fn post(&self, offer: u64, address: u64, pieces: Pieces) {
        self.offer.store(offer, Relaxed);
        self.address.store(address, Relaxed);
        self.helped.store(0, Relaxed);
        self.claims.store(pieces.count() as u64, Release);
    }

    /// Takes up to `most` pieces from the front.
    pub fn claim_first(&self, most: usize) -> Range<usize> {
        let taken = |claims| free(claims).len().min(most);
        let claim = |claims| Some(claims + ((taken(claims) as u64) << INDEX_BITS)).filter(|&new| new != claims);
        let claims = self.claims.fetch_update(Relaxed, Relaxed, claim).unwrap_or_default();
        free(claims).start..free(claims).start + taken(claims)
    }

    /// Leaves the helper no further piece.
    pub fn claim_all(&self) {
        self.claim_first(usize::MAX);
    }

    /// With no piece free: whether the helper has written all of its own. `None` while it is writing one.
    pub fn outcome(&self, pieces: Pieces) -> Option<bool> {
        let (claimed, helped) =
            (pieces.count().saturating_sub(free(self.claims.load(Relaxed)).end), self.helped.load(Acquire));
        (helped & !FAILED >= claimed as u64).then_some(helped & FAILED == 0)
    }

    pub fn has_free_piece(&self) -> bool {
        !free(self.claims.load(Relaxed)).is_empty()
    }
}

/// The helper's side.
impl Request {
    /// The offer's id, the buffer's address, and the number of the piece that is now the helper's.
    pub fn claim_last(&self) -> Option<(u64, u64, usize)> {
        let claim = |claims| (!free(claims).is_empty()).then(|| claims - 1);
        let claims = self.claims.fetch_update(Acquire, Relaxed, claim).ok()?;
        Some((self.offer.load(Relaxed), self.address.load(Relaxed), free(claims).end - 1))
    }

    pub fn report(&self, is_written: bool) {
        self.helped.store((self.helped.load(Relaxed) + 1) | if is_written { 0 } else { FAILED }, Release);
    }
}

#[test]
fn pieces_cover_a_message_and_none_is_long() {
    for len in [1, 4097, 65_536, 262_144, 524_289, 1 << 20, 3_000_001, 1 << 32] {
        let pieces = Pieces::of(len);
        let all: Vec<_> = (0..pieces.count()).map(|index| pieces.bytes(index..index + 1)).collect();
        assert!(all.iter().all(|piece| (1..=PIECE_BYTES).contains(&piece.len())), "{len}");
        assert!(
            all[0].start == 0
                && all.windows(2).all(|pair| pair[0].end == pair[1].start)
                && all[all.len() - 1].end == len
        );
    }
}
