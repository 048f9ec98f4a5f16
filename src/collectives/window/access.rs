//! One operation on a window, and its form as a message.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;

use crate::memory::{Payload, Storage, WindowMemory};
use crate::proto::Outgoing;

/// The lowest bits of a message's tag. The others hold the offset, and `aux` is the access's number.
pub(super) mod kind {
    pub const BITS: u32 = 3;
    pub const PUT: u64 = 0;
    /// The body is the length.
    pub const GET: u64 = 1;
    pub const FETCH_ADD: u64 = 2;
    pub const COMPARE_EXCHANGE: u64 = 3;
    /// The body is what was read.
    pub const ANSWER: u64 = 4;
    /// In place of an answer, which would not fit the target's memory or the limit on messages.
    pub const REFUSAL: u64 = 5;
    /// Asks the target to register its part with its adapter.
    pub const REGISTER: u64 = 6;
    /// The body is the address and the key, or empty if the target declines.
    pub const REGISTERED: u64 = 7;
}

/// The first number of each is an offset in bytes.
#[derive(Debug)]
pub(crate) enum Access {
    Put(usize, Payload),
    Get(Range<usize>),
    FetchAdd(usize, u64),
    CompareExchange(usize, [u64; 2]),
}

impl Access {
    /// Why it does not fit a part of `len` bytes, if it does not.
    #[inline(always)]
    pub fn fault(&self, len: usize) -> Option<&'static str> {
        let (start, count) = match self {
            Access::Get(range) if range.start > range.end => return Some("ends before it starts"),
            Access::FetchAdd(offset, _) | Access::CompareExchange(offset, _) if offset % 8 != 0 => {
                return Some("is not at a multiple of 8");
            }
            _ => self.extent(),
        };
        (start > len || count > len - start).then_some("is out of range")
    }

    /// The offset and the length.
    #[inline(always)]
    pub fn extent(&self) -> (usize, usize) {
        match self {
            Access::Put(offset, payload) => (*offset, payload.len()),
            Access::Get(range) => (range.start, range.len()),
            Access::FetchAdd(offset, _) | Access::CompareExchange(offset, _) => (*offset, 8),
        }
    }

    /// Reads as in "a put of 8 bytes at 16".
    pub fn describe(&self) -> String {
        match self {
            Access::Put(offset, payload) => format!("a put of {} bytes at {offset}", payload.len()),
            Access::Get(range) => format!("a get of {range:?}"),
            Access::FetchAdd(offset, _) => format!("a fetch_add at {offset}"),
            Access::CompareExchange(offset, _) => format!("a compare_exchange at {offset}"),
        }
    }

    /// Carries out an access that has no [fault](Access::fault). `None` means that there is no memory for its result.
    #[inline(always)]
    pub fn apply(&self, memory: &WindowMemory) -> Option<Found> {
        Some(match *self {
            Access::Put(offset, ref payload) => {
                memory.write(offset, payload);
                Found::Word(0)
            }
            Access::Get(ref range) => Found::Bytes(memory.read(range.clone())?),
            Access::FetchAdd(offset, value) => Found::Word(memory.word(offset).fetch_add(value, SeqCst)),
            Access::CompareExchange(offset, [current, new]) => {
                let (Ok(old) | Err(old)) = memory.word(offset).compare_exchange(current, new, SeqCst, SeqCst);
                Found::Word(old)
            }
        })
    }

    pub(super) fn into_message(self, number: u32) -> Outgoing {
        let (kind, offset, body) = match self {
            Access::Put(offset, payload) => (kind::PUT, offset, payload),
            Access::Get(range) => (kind::GET, range.start, [range.len() as u64].into()),
            Access::FetchAdd(offset, value) => (kind::FETCH_ADD, offset, [value].into()),
            Access::CompareExchange(offset, values) => (kind::COMPARE_EXCHANGE, offset, values.into()),
        };
        Outgoing::new((offset as u64) << kind::BITS | kind, number.into(), body)
    }

    /// `None` if the message is malformed.
    pub(super) fn from_message(tag: u64, body: Storage) -> Option<Access> {
        let offset = usize::try_from(tag >> kind::BITS).ok()?;
        let word = || bytemuck::try_pod_read_unaligned::<u64>(body.as_slice()).ok();
        Some(match tag % (1 << kind::BITS) {
            kind::PUT => Access::Put(offset, body.into_bytes().into()),
            kind::GET => Access::Get(offset..offset.checked_add(word()?.try_into().ok()?)?),
            kind::FETCH_ADD => Access::FetchAdd(offset, word()?),
            _ => Access::CompareExchange(offset, bytemuck::try_pod_read_unaligned(body.as_slice()).ok()?),
        })
    }
}

/// What an access has found in the window. A put gives a word of no meaning.
#[derive(Debug)]
pub(crate) enum Found {
    Word(u64),
    Bytes(Bytes),
}
