//! One rank's part of a window: memory that other threads, processes and adapters read and write at any time.
//!
//! It is reached only through atomic loads and stores, a word at a time where possible. No reference to its bytes exists.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use bytes::Bytes;

use super::{Payload, Segment, Storage};

const WORD: usize = size_of::<u64>();

#[derive(Debug)]
pub struct WindowMemory {
    segment: Segment,
    len: usize,
}

impl WindowMemory {
    /// How long the segment for `len` bytes must be: whole words, and never empty.
    pub fn segment_bytes(len: usize) -> usize {
        len.max(1).checked_next_multiple_of(WORD).unwrap_or(usize::MAX)
    }

    pub fn new(segment: Segment, len: usize) -> WindowMemory {
        assert_eq!(segment.len(), WindowMemory::segment_bytes(len));
        WindowMemory { segment, len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// For an adapter.
    #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
    pub fn as_raw(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.segment.start(), self.len)
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        let start: NonNull<AtomicU64> = self.segment.start().cast();
        // SAFETY: the mapping starts on a page, has that many words, and is only ever accessed atomically from here.
        unsafe { slice::from_raw_parts(start.as_ptr(), self.segment.len() / WORD) }
    }

    /// The word at `offset`, which must be a multiple of its size.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words()[offset / WORD]
    }

    /// Every processor sees the bytes when this returns.
    #[inline(always)]
    pub fn write(&self, mut offset: usize, payload: &Payload) {
        // Whoever sees the bytes also sees this rank's earlier atomic operations.
        fence(Release);
        let (start, len) = (offset, payload.len());
        while offset - start < len {
            let run = payload.run_at(offset - start);
            let (head, rest) = run.split_at((offset.next_multiple_of(WORD) - offset).min(run.len()));
            let (whole, tail) = rest.as_chunks::<WORD>();
            self.write_within_word(offset, head);
            for (word, bytes) in self.words()[(offset + head.len()) / WORD..][..whole.len()].iter().zip(whole) {
                word.store(u64::from_ne_bytes(*bytes), Relaxed);
            }
            offset += run.len();
            self.write_within_word(offset - tail.len(), tail);
        }
        fence(SeqCst);
    }

    /// Leaves the word's other bytes alone, whoever writes them meanwhile.
    #[inline]
    fn write_within_word(&self, offset: usize, bytes: &[u8]) {
        if !bytes.is_empty() {
            let _ = self.word(offset).try_update(Relaxed, Relaxed, |word| {
                let mut word = word.to_ne_bytes();
                word[offset % WORD..][..bytes.len()].copy_from_slice(bytes);
                Some(u64::from_ne_bytes(word))
            });
        }
    }

    /// An aligned copy of `range`, or `None` if there is no memory for one.
    #[inline(always)]
    pub fn read(&self, range: Range<usize>) -> Option<Bytes> {
        // SAFETY: `copy_to` writes every byte.
        unsafe { Storage::bytes_filled_by(range.len(), |into| self.copy_to(range.start, into)) }
    }

    #[inline(always)]
    fn copy_to(&self, offset: usize, into: &mut [MaybeUninit<u8>]) {
        let range = offset..offset + into.len();
        let load = |word: &AtomicU64| word.load(Relaxed).to_ne_bytes();
        let head_len = (range.start.next_multiple_of(WORD) - range.start).min(range.len());
        let (head, rest) = into.split_at_mut(head_len);
        let (whole, tail) = rest.as_chunks_mut::<WORD>();
        if !head.is_empty() {
            head.write_copy_of_slice(&load(self.word(range.start))[range.start % WORD..][..head_len]);
        }
        for (word, bytes) in self.words()[(range.start + head_len) / WORD..][..whole.len()].iter().zip(whole) {
            bytes.write_copy_of_slice(&load(word));
        }
        if let tail_len @ 1.. = tail.len() {
            tail.write_copy_of_slice(&load(self.word(range.end - tail_len))[..tail_len]);
        }
        fence(Acquire);
    }
}

#[test]
fn every_range_is_written_and_read_without_touching_its_neighbours() {
    const LEN: usize = 29;
    let memory = WindowMemory::new(Segment::private(WindowMemory::segment_bytes(LEN)).unwrap(), LEN);
    let (mut model, mut next) = ([0u8; LEN], (1..=250u8).cycle());
    for (start, end) in (0..=LEN).flat_map(|start| (start..=LEN).map(move |end| (start, end))) {
        model[start..end].fill_with(|| next.next().unwrap());
        let (first, second) = model[start..end].split_at((end - start) / 3);
        memory.write(start, &Payload::from_segments([first, second].map(Bytes::copy_from_slice)));
        assert_eq!(memory.read(0..LEN).unwrap()[..], model);
        assert_eq!(memory.read(start..end).unwrap()[..], model[start..end]);
    }
}
