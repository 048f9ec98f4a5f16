//! What the two ends tell each other about direct copies, in their segment's first page.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicI8, AtomicU64};

use super::pieces::{INDEX_BITS, Lean, Pieces};
use super::process::Proof;
use crate::memory::Segment;

/// Behind the rings' controls. A build that knows nothing of direct copies leaves this part zero.
const OFFSET: usize = 1 << 10;
/// Set in `Request::helped` if the helper could not write its piece.
const FAILED: u64 = 1 << 63;

/// Set in `Request::claims` if the reader wants no help.
const ALONE: u64 = 1 << 63;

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

/// The message that this end is reading. It takes pieces from the front, and its sender may help from the back.
#[repr(C, align(128))]
pub struct Request {
    /// The first free piece, and the end of the free ones.
    claims: AtomicU64,
    /// The offer's id, the buffer in the reader's process, and how it is cut. They stay while a piece is free or being
    /// written.
    offer: AtomicU64,
    address: AtomicU64,
    lean: AtomicI8,
    /// How many pieces the helper is done with.
    helped: AtomicU64,
}

fn free(claims: u64) -> Range<usize> {
    let index = |bits: u64| bits as usize % (1 << INDEX_BITS);
    index(claims >> INDEX_BITS)..index(claims)
}

fn is_open_to_helper(claims: u64) -> bool {
    claims & ALONE == 0 && !free(claims).is_empty()
}

/// The reader's side.
impl Request {
    /// The helper must be done with the one before.
    pub fn post(&self, offer: u64, address: u64, pieces: Pieces, wants_help: bool) {
        self.offer.store(offer, Relaxed);
        self.address.store(address, Relaxed);
        self.lean.store(pieces.lean().0, Relaxed);
        self.helped.store(0, Relaxed);
        self.claims.store(pieces.count() as u64 | if wants_help { 0 } else { ALONE }, Release);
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

    /// Whether the helper is done with any piece.
    pub fn was_helped(&self) -> bool {
        self.helped.load(Relaxed) != 0
    }

    pub fn has_free_piece(&self) -> bool {
        !free(self.claims.load(Relaxed)).is_empty()
    }
}

/// The helper's side.
impl Request {
    pub fn wants_help(&self) -> bool {
        is_open_to_helper(self.claims.load(Relaxed))
    }

    /// The offer's id, the buffer's address, and the number of the piece that is now the helper's.
    pub fn claim_last(&self) -> Option<(u64, u64, usize)> {
        let claim = |claims| is_open_to_helper(claims).then(|| claims - 1);
        let claims = self.claims.fetch_update(Acquire, Relaxed, claim).ok()?;
        Some((self.offer.load(Relaxed), self.address.load(Relaxed), free(claims).end - 1))
    }

    /// Of the request that the helper has a piece of.
    pub fn lean(&self) -> Lean {
        Lean(self.lean.load(Relaxed))
    }

    pub fn report(&self, is_written: bool) {
        self.helped.store((self.helped.load(Relaxed) + 1) | if is_written { 0 } else { FAILED }, Release);
    }
}
