//! The bytes that a send owns.

use std::fmt;
use std::ops::Range;

use bytemuck::{Pod, bytes_of};
use bytes::{Bytes, BytesMut};

use super::block::Block;
use super::pool::{Lease, Memory};
use super::{Buffer, Storage, record_bytes};

/// A copy of up to this much needs no allocation.
const INLINE_BYTES: usize = 32;

/// The contents of a message on its way out.
///
/// It comes from [`Bytes`], [`BytesMut`], [`Buffer`], `String`, `Vec<T>` and a received [`Message`](crate::Message)
/// without a copy, from arrays and borrowed data by copying, and from several pieces through
/// [`Payload::from_segments`]. `T` is a number or any other [`Pod`] type, but for one of size zero:
///
/// ```compile_fail,E0080
/// let _ = tagwire::Payload::from(vec![[0u8; 0]; 3]);
/// ```
pub struct Payload(Repr);

/// All in whole words, so that it is moved in them: a load that straddles two recent stores stalls.
#[repr(usize)]
enum Repr {
    Inline {
        len: usize,
        words: [u64; INLINE_BYTES / 8],
    },
    Bytes(Bytes),
    Block(Block),
    Pooled(Box<Lease>),
    /// Each segment, none empty, with the offset at which it ends.
    Segments(Vec<(usize, Bytes)>),
}

impl Payload {
    /// One message made of `segments` in order, without copying them. The receiver sees one run of bytes.
    pub fn from_segments(segments: impl IntoIterator<Item = Bytes>) -> Payload {
        let mut end = 0usize;
        let with_end = |segment: Bytes| {
            end = end.saturating_add(segment.len());
            (end, segment)
        };
        Payload(Repr::Segments(segments.into_iter().filter(|segment| !segment.is_empty()).map(with_end).collect()))
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.first_run().1
    }

    /// The contiguous bytes at the start, and the length of all.
    #[inline(always)]
    pub(crate) fn first_run(&self) -> (&[u8], usize) {
        let run = self.run_at(0);
        match &self.0 {
            Repr::Segments(segments) => (run, segments.last().map_or(0, |&(end, _)| end)),
            _ => (run, run.len()),
        }
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The contiguous bytes from `offset` on; empty only at the end.
    #[inline(always)]
    pub(crate) fn run_at(&self, offset: usize) -> &[u8] {
        match &self.0 {
            Repr::Inline { len, words } => &bytes_of(words)[offset..*len],
            Repr::Bytes(bytes) => &bytes[offset..],
            Repr::Block(block) => &block.as_slice()[offset..],
            Repr::Pooled(lease) => &lease.as_slice()[offset..],
            Repr::Segments(segments) => match segments.get(segments.partition_point(|&(end, _)| end <= offset)) {
                Some((end, segment)) => &segment[segment.len() - (end - offset)..],
                None => &[],
            },
        }
    }

    /// A share in the bytes of `range`, which lie in one run.
    pub(crate) fn share(&mut self, range: Range<usize>) -> Bytes {
        match &self.0 {
            Repr::Bytes(bytes) => bytes.slice(range),
            Repr::Segments(segments) => {
                let (_, segment) = &segments[segments.partition_point(|&(end, _)| end <= range.start)];
                segment.slice_ref(&self.run_at(range.start)[..range.len()])
            }
            _ => {
                *self = std::mem::take(self).into_bytes().into();
                self.share(range)
            }
        }
    }

    /// `None` if there is no memory for one.
    pub(crate) fn copy_in_one_run(&self) -> Option<Payload> {
        let mut copy = Storage::allocate(self.len())?;
        while let run @ [_, ..] = self.run_at(copy.as_slice().len()) {
            copy.extend(run);
        }
        Some(copy.into_bytes().into())
    }

    /// Whether it owns no memory beyond itself.
    pub(crate) fn is_inline(&self) -> bool {
        matches!(self.0, Repr::Inline { .. })
    }

    /// The contents as one run of bytes, aligned for the type that they were given as. This copies only segments and the smallest payloads.
    pub(crate) fn into_bytes(self) -> Bytes {
        match self.0 {
            Repr::Bytes(bytes) => bytes,
            Repr::Block(block) => Storage::from_block(block).into_bytes(),
            Repr::Pooled(lease) => Bytes::from_owner(Buffer(Memory::Shared(lease))),
            Repr::Inline { len, words } => {
                Storage::copy_of(&bytes_of(&words)[..len]).expect("memory for a few bytes").into_aligned_bytes()
            }
            Repr::Segments(segments) => {
                segments.iter().map(|(_, bytes)| &bytes[..]).collect::<Vec<_>>().concat().into()
            }
        }
    }
}

/// The empty payload.
impl Default for Payload {
    fn default() -> Payload {
        Payload(Repr::Inline { len: 0, words: Default::default() })
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Payload").field("len", &self.len()).finish()
    }
}

impl From<Bytes> for Payload {
    #[inline]
    fn from(bytes: Bytes) -> Payload {
        Payload(Repr::Bytes(bytes))
    }
}

impl From<BytesMut> for Payload {
    #[inline]
    fn from(bytes: BytesMut) -> Payload {
        bytes.freeze().into()
    }
}

impl From<Buffer> for Payload {
    fn from(buffer: Buffer) -> Payload {
        Payload(match buffer.0 {
            Memory::Shared(lease) => {
                lease.seal();
                Repr::Pooled(lease)
            }
            Memory::Private(block, None) => Repr::Block(block),
            counted => Repr::Bytes(Bytes::from_owner(Buffer(counted))),
        })
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Payload {
        text.into_bytes().into()
    }
}

impl<T: Pod> From<Vec<T>> for Payload {
    #[inline]
    fn from(vec: Vec<T>) -> Payload {
        Payload(Repr::Block(Block::from_vec(vec)))
    }
}

impl<T: Pod> From<&[T]> for Payload {
    #[inline]
    fn from(elements: &[T]) -> Payload {
        if elements.len() * record_bytes::<T>() > INLINE_BYTES || align_of::<T>() > align_of::<u64>() {
            return elements.to_vec().into();
        }
        let source: &[u8] = bytemuck::cast_slice(elements);
        let mut bytes = [0u8; INLINE_BYTES];
        bytes[..source.len()].copy_from_slice(source);
        Payload(Repr::Inline { len: source.len(), words: bytemuck::cast(bytes) })
    }
}

impl<T: Pod, const N: usize> From<&[T; N]> for Payload {
    #[inline]
    fn from(elements: &[T; N]) -> Payload {
        elements[..].into()
    }
}

impl From<&str> for Payload {
    #[inline]
    fn from(text: &str) -> Payload {
        text.as_bytes().into()
    }
}

impl<T: Pod, const N: usize> From<[T; N]> for Payload {
    #[inline]
    fn from(elements: [T; N]) -> Payload {
        elements[..].into()
    }
}

impl<T: Pod> From<&Vec<T>> for Payload {
    fn from(elements: &Vec<T>) -> Payload {
        elements[..].into()
    }
}

impl From<&String> for Payload {
    fn from(text: &String) -> Payload {
        text.as_str().into()
    }
}

#[test]
fn arrays_and_borrowed_containers_give_their_bytes() {
    for payload in [Payload::from(*b"abc"), (&b"abc".to_vec()).into(), (&String::from("abc")).into()] {
        assert_eq!(payload.into_bytes(), "abc");
    }
}

#[test]
fn a_share_is_the_same_memory_and_outlives_its_payload() {
    let segments = Payload::from_segments([Bytes::from(vec![0; 40]), (40..100).collect()]);
    for mut payload in [Payload::from((0..100u8).collect::<Vec<_>>()), segments] {
        let (start, share) = (payload.run_at(40).as_ptr(), payload.share(40..43));
        assert_eq!((share.as_ptr(), payload.run_at(40).as_ptr(), payload.len()), (start, start, 100));
        drop(payload);
        assert_eq!(share, [40, 41, 42][..]);
    }
}
