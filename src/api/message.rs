//! What a receive asks for, and what it gives.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use bytes::Bytes;

use crate::memory::record_bytes;
use crate::{Error, ErrorKind, Payload, Result};

/// A received message. It derefs to its payload's slice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message<B = Bytes> {
    pub(crate) tag: u64,
    pub(crate) source: usize,
    pub(crate) payload: B,
}

impl<B> Message<B> {
    /// The tag that it was sent with.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The sender's rank in the group, or its [`Peer::id`](crate::Peer::id).
    pub fn source(&self) -> usize {
        self.source
    }

    /// Borrows the payload.
    pub fn payload(&self) -> &B {
        &self.payload
    }

    /// The payload; for `recv_into`, the buffer that was given.
    pub fn into_payload(self) -> B {
        self.payload
    }
}

impl Message {
    /// The payload as records. They are copied only if it is not aligned for them.
    ///
    /// A length that is no whole number of records gives [`Mismatch`](ErrorKind::Mismatch).
    pub fn cast<T: Pod>(&self) -> Result<Cow<'_, [T]>> {
        let (len, unit) = (self.payload.len(), record_bytes::<T>());
        if !len.is_multiple_of(unit) {
            let text = format!("a message of {len} bytes is no whole number of {unit}-byte records");
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        let copy = |_| Cow::Owned(bytemuck::pod_collect_to_vec(&self.payload));
        Ok(bytemuck::try_cast_slice(&self.payload).map_or_else(copy, Cow::Borrowed))
    }
}

impl<B: Deref> Deref for Message<B> {
    type Target = B::Target;

    fn deref(&self) -> &B::Target {
        &self.payload
    }
}

impl<B: DerefMut> DerefMut for Message<B> {
    fn deref_mut(&mut self) -> &mut B::Target {
        &mut self.payload
    }
}

impl<B: AsRef<[T]>, T> AsRef<[T]> for Message<B> {
    fn as_ref(&self) -> &[T] {
        self.payload.as_ref()
    }
}

impl<B: Into<Payload>> From<Message<B>> for Payload {
    fn from(message: Message<B>) -> Payload {
        message.payload.into()
    }
}

/// A message without its payload, as a probe or `recv_slice` reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Envelope {
    pub(crate) tag: u64,
    pub(crate) source: usize,
    pub(crate) len: usize,
}

impl Envelope {
    /// The message's tag.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The sender's rank in the group, or its [`Peer::id`](crate::Peer::id).
    pub fn source(&self) -> usize {
        self.source
    }

    /// The payload's length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the payload has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// Whose messages a group's receive takes. A `usize` converts to that rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// Any rank's, this one's included. Such receives also report each death, once.
    Any,
    /// This rank's.
    Rank(usize),
}

impl From<usize> for Source {
    #[inline]
    fn from(rank: usize) -> Source {
        Source::Rank(rank)
    }
}

/// Which tags a receive takes. A `u64` converts to exactly that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagFilter {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
}

impl TagFilter {
    /// Every tag.
    pub const ANY: TagFilter = TagFilter::masked(0, 0);

    /// The tags that equal `tag` in the bits that are set in `mask`.
    pub const fn masked(tag: u64, mask: u64) -> TagFilter {
        TagFilter { tag: tag & mask, mask }
    }
}

impl From<u64> for TagFilter {
    #[inline]
    fn from(tag: u64) -> TagFilter {
        TagFilter { tag, mask: u64::MAX }
    }
}
