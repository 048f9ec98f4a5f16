//! One receive or probe.
//!
//! ```text
//!              no message yet              a message that is still arriving
//! Unlisted ----------------> Posted --------------------------------------> Bound
//!   | ^                        |                                             | |
//!   | +------------------------|--------------- it will never arrive --------+ |
//!   +--------------------------+----------> Done or Failed <-------------------+
//! ```

use slotmap::SlotMap;

use crate::memory::{LoanMut, Storage};
use crate::proto::ids::{ContextId, InboxId, MessageId, RecvId};
use crate::proto::list::{Neighbours, linked_through};
use crate::proto::output::Owner;
use crate::{Error, RecvBuffer};

pub type Receives = SlotMap<RecvId, Receive>;

/// The tags that equal `tag` in the bits of `mask`. `tag` has no other bits set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Filter {
    pub tag: u64,
    pub mask: u64,
}

impl Filter {
    pub const ANY: Filter = Filter { tag: 0, mask: 0 };

    #[inline]
    pub fn new(tag: u64, mask: u64) -> Filter {
        Filter { tag: tag & mask, mask }
    }

    #[inline]
    pub fn exact(tag: u64) -> Filter {
        Filter { tag, mask: u64::MAX }
    }

    #[inline]
    pub fn matches(self, tag: u64) -> bool {
        tag & self.mask == self.tag
    }

    /// Its share in a Bloom filter of one word. Two filters with no such bit in common have no tag in common.
    #[inline]
    pub fn bloom_bits(self) -> u64 {
        if self.mask == u64::MAX { 1 << (self.tag % 64) } else { u64::MAX }
    }
}

/// A reduction that runs on bytes where they arrive.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    /// The size of an element: at most 16.
    pub unit: usize,
    /// Folds the second slice, which may be unaligned, into the first. Both hold the same whole number of elements.
    pub apply: fn(&mut [u8], &[u8]),
}

/// Memory of a fixed size that the caller only lends, and how the message enters it.
#[derive(Debug)]
pub struct Lent {
    pub bytes: LoanMut,
    /// `None` overwrites.
    pub combine: Option<Combine>,
}

impl Lent {
    /// Writes or combines `bytes`, whole elements, at `offset`.
    #[inline]
    pub fn put(&mut self, offset: usize, bytes: &[u8]) {
        let into = &mut self.bytes[offset..][..bytes.len()];
        match self.combine {
            _ if bytes.is_empty() => {}
            Some(combine) => (combine.apply)(into, bytes),
            None => into.copy_from_slice(bytes),
        }
    }
}

/// Where a receive wants its bytes, and in the end has them.
#[derive(Debug)]
pub enum RecvTarget {
    /// In memory that the library allocates.
    Fresh,
    /// The same, for a message of just this length. It is also what a loan leaves behind while a message fills it.
    Exact(usize),
    Buffer(Storage),
    /// The matched message is filling the caller's buffer; this empty one remembers its type.
    Filling(Storage),
    ToCopy(Box<LongCopy>),
    Lent(Lent),
    /// At the start of lent memory, which the message need not fill. A match turns it into another target: see
    /// [`RecvTarget::fit`].
    UpTo(LoanMut),
    /// Nowhere: a probe only learns the length.
    Probe(usize),
    /// A probe that gives its message this new tag, so that only a receive for that tag can take it.
    Retag(u64),
}

impl RecvTarget {
    /// A message of `len` bytes has matched. [`RecvTarget::UpTo`] becomes a loan of just that length, or, if the message
    /// is too long for it, has the library allocate. Says whether the target was such.
    #[inline]
    pub fn fit(&mut self, len: usize) -> bool {
        let is_unfitted = matches!(self, RecvTarget::UpTo(_));
        if is_unfitted
            && let RecvTarget::UpTo(room) = self.take()
            && let Some(bytes) = room.shortened(len)
        {
            *self = RecvTarget::Lent(Lent { bytes, combine: None });
        }
        is_unfitted
    }

    /// Takes a whole message; `false` without memory.
    #[inline(always)]
    pub fn fill(&mut self, bytes: &[u8]) -> bool {
        match self {
            RecvTarget::Buffer(storage) => storage.replace(bytes),
            RecvTarget::Fresh => self.fill_fresh(bytes),
            _ => self.fill_other(bytes),
        }
    }

    /// For a target that holds no memory.
    #[inline(always)]
    fn fill_fresh(&mut self, bytes: &[u8]) -> bool {
        let Some(storage) = Storage::copy_of(bytes) else { return false };
        std::mem::forget(std::mem::replace(self, RecvTarget::Buffer(storage)));
        true
    }

    #[inline(never)]
    fn fill_other(&mut self, bytes: &[u8]) -> bool {
        self.fit(bytes.len());
        match self {
            RecvTarget::Lent(lent) => {
                lent.put(0, bytes);
                true
            }
            _ => self.fill_fresh(bytes),
        }
    }

    #[inline]
    pub fn take(&mut self) -> RecvTarget {
        std::mem::replace(self, RecvTarget::Fresh)
    }

    /// The buffer of a receive that has ended. This may be a long copy, so the worker should be unlocked.
    #[inline(always)]
    pub fn into_storage(self) -> Storage {
        match self {
            RecvTarget::Buffer(storage) => storage,
            mut other => other.take_long_copy().run(),
        }
    }

    /// The caller's buffer, of a receive that has ended. No memory is left in the target.
    #[inline(always)]
    pub fn take_buffer<B: RecvBuffer>(&mut self) -> Result<B, Box<LongCopy>> {
        match self {
            RecvTarget::Buffer(storage) => Ok(B::take_from(storage)),
            _ => Err(self.take_long_copy()),
        }
    }

    #[cold]
    fn take_long_copy(&mut self) -> Box<LongCopy> {
        let RecvTarget::ToCopy(copy) = self.take() else { unreachable!("a receive ends with the buffer it was given") };
        copy
    }
}

impl<B: RecvBuffer> From<B> for RecvTarget {
    #[inline(always)]
    fn from(buffer: B) -> RecvTarget {
        RecvTarget::Buffer(buffer.into_storage())
    }
}

/// A message that is too long to be copied to the caller's buffer while the worker is locked.
#[derive(Debug)]
pub struct LongCopy {
    pub message: Storage,
    /// It is empty, and has room for the message.
    pub buffer: Storage,
}

impl LongCopy {
    #[cold]
    #[expect(clippy::boxed_local, reason = "callers hold a box, and should not unpack it on their hot way")]
    pub fn run(mut self: Box<Self>) -> Storage {
        self.buffer.extend(self.message.as_slice());
        self.buffer
    }
}

/// How a receive is matched, and so which queue it waits in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    /// It takes the oldest message that its filter fits.
    ByTag,
    /// It allocates and takes any source, so it can afford to take only a message that is whole. Until one is, it
    /// belongs to none, and so a sender that has stopped halfway does not hold it up.
    FirstWhole,
    Probe,
    /// It takes the next message of its source, whose tag and `aux` must be the receive's.
    InOrder,
}

/// A death that an any-source receive is to report.
#[derive(Clone, Debug)]
pub struct Death {
    /// Its place among the arrivals.
    pub order: u64,
    pub member: usize,
    pub error: Error,
}

#[derive(Debug)]
pub enum RecvState {
    /// In no queue, and about to be matched.
    Unlisted,
    Posted,
    /// Matched by this message, which is still arriving.
    Bound(MessageId),
    /// The target has the message. The receive's `filter.tag`, `aux`, `order` and `inbox` are now the message's.
    Done {
        source: usize,
    },
    Failed(Error),
    /// It is the one receive that tells its group of this death.
    Reporting(Box<Death>),
}

#[derive(Debug)]
pub struct Receive {
    pub filter: Filter,
    pub aux: u64,
    pub order: u64,
    pub context: ContextId,
    /// Null for any source.
    pub inbox: InboxId,
    pub matching: Matching,
    pub target: RecvTarget,
    /// The target was [`RecvTarget::UpTo`] until a message matched, and now suits only that one.
    pub is_fitted: bool,
    pub state: RecvState,
    pub owner: Owner,
    pub neighbours: Neighbours<RecvId>,
}

linked_through!(Receive, RecvId, 0, neighbours);

impl Receive {
    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.state, RecvState::Done { .. } | RecvState::Failed(_) | RecvState::Reporting(_))
    }
}

/// A received message, or for a probe its envelope.
#[derive(Debug)]
pub struct Delivery<T = RecvTarget> {
    pub tag: u64,
    pub aux: u64,
    /// The rank in the group, or the peer's id.
    pub source: usize,
    pub contents: T,
}
