//! The end of a ring that writes, and how it gets the cache lines for that in good time.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::access::{self, Copier, EARLY_LINES, LONG_RUN_BYTES};
use super::sizes::{CONTROL_BYTES, GATHER_BYTES, HAND_BACK_BYTES, PIECE_BYTES, SHARED_LAP_BYTES, SHORT_LAP_BYTES};
use super::{LINE, Ring, WORD, WRAPS, fall_asleep, must_ring, wake_up};

/// Each piece costs a fence, so while at least eight are left they grow, up to this many times.
const PIECE_GROWTH: usize = 4;
/// So many records in a row, with none coming the other way, are taken for a stream,
const STREAM_RECORDS: u8 = 3;
/// for which the writer claims this many lines at a time.
const STREAM_LINES: usize = 8;
/// Small records start over at the front only if the reader is no further behind than this.
const SHORT_LAP_LAG_BYTES: usize = HAND_BACK_BYTES as usize + 4 * LINE;

// Such a reader has then left the first line, whose word the writer zeroes next.
const _: () = assert!(SHORT_LAP_LAG_BYTES + 2 * LINE <= SHORT_LAP_BYTES);

#[derive(Debug)]
pub struct Writer {
    pub(super) ring: Ring,
    side: usize,
    /// The position of the record that is being written. Its word is zero.
    pub(super) start: u64,
    /// The bytes in that record. They wait in `gathered`: a reader that polls the record's word would take its cache line
    /// back after every write.
    open: usize,
    gathered: Box<[u8; GATHER_BYTES]>,
    /// The reader's position when last looked at; never after `start`.
    pub(super) consumed: u64,
    /// The lines after `start`, up to this one, begin with a word that is zero already.
    pub(super) zeroed: u64,
    /// A record's bytes fit if their count, added to `start`, does not pass this. It may be lower than need be.
    pub(super) limit: u64,
    /// Something was written since the last flush.
    in_burst: bool,
    /// Records since this end last read one, up to `STREAM_RECORDS`.
    unanswered: u8,
    /// The length of the last record. In an exchange, the next is taken to be as long.
    last_len: usize,
    /// Pages beyond the short lap are in use.
    spread: bool,
    shares_cache: bool,
    copier: Copier,
}

impl Writer {
    pub(super) fn new(ring: Ring, side: usize) -> Writer {
        Writer {
            copier: Copier::new(ring.len()),
            ring,
            side,
            start: 0,
            open: 0,
            gathered: Box::new([0; GATHER_BYTES]),
            consumed: 0,
            zeroed: 0,
            limit: 0,
            in_burst: false,
            unanswered: 0,
            last_len: 0,
            spread: false,
            shares_cache: false,
        }
    }

    /// The bytes from `start` on that the reader is known to be done with.
    #[inline]
    fn free(&self) -> usize {
        self.ring.len() - self.start.wrapping_sub(self.consumed) as usize
    }

    /// How much the open record can hold, leaving a line for the next one's word.
    #[inline]
    fn room(&self) -> usize {
        (self.ring.len() - self.ring.offset(self.start)).min(self.free().saturating_sub(LINE)).saturating_sub(WORD)
    }

    /// Looks how far the reader is, and says whether it has moved. A position that cannot be is ignored.
    fn look_at_reader(&mut self) -> bool {
        // Pairs with the release in `Reader::publish_position`: its reads are over before we write there.
        let consumed = self.ring.control().consumed.0.load(Acquire) & !(LINE as u64 - 1);
        let step = consumed.wrapping_sub(self.consumed);
        let moved = step != 0 && step <= self.start.wrapping_sub(self.consumed);
        if moved {
            self.consumed = consumed;
        }
        moved
    }

    /// Asks for the line that lies `ahead` bytes after `start`, in order to write it. One beyond the ring does no harm.
    #[inline(always)]
    fn fetch(&self, ahead: usize) {
        access::prefetch_for_writing(self.ring.bytes.as_ptr().wrapping_add(self.ring.offset(self.start) + ahead));
    }

    /// The most that a record of short writes holds. The first write after a flush is not gathered, and may be longer.
    #[inline(always)]
    fn longest_small(&self) -> usize {
        if self.in_burst { GATHER_BYTES } else { LONG_RUN_BYTES.max(GATHER_BYTES) }
    }

    /// Sees to it that the open record can take `len` more bytes and stay short, if it can.
    #[inline(never)]
    fn make_small_room(&mut self, len: usize) -> bool {
        if self.open + len > GATHER_BYTES {
            self.publish();
        }
        self.limit = self.start.wrapping_add(self.room() as u64);
        self.open + len <= self.room().min(self.longest_small())
    }

    /// Where a byte of the open record belongs.
    #[inline(always)]
    fn place(&self, at: usize) -> *mut u8 {
        self.ring.bytes.as_ptr().wrapping_add(self.ring.offset(self.start) + WORD + at)
    }

    /// Fills the open record. The line that the reader polls comes last, so that it need not be taken back twice.
    ///
    /// # Safety
    /// The record has room for both.
    #[inline(always)]
    unsafe fn fill(&self, head: &[u8], body: &[u8]) {
        let (polled, rest) = body.split_at(body.len().min((LINE - WORD).saturating_sub(head.len())));
        // SAFETY: `room` keeps the record within the ring, and in a part that the reader has handed back.
        unsafe {
            if !rest.is_empty() {
                access::copy(rest, self.place(head.len() + polled.len()));
            }
            access::copy(head, self.place(0));
            access::copy_short(polled, self.place(head.len()));
        }
    }

    /// Takes all of a short write, or nothing.
    #[inline(always)]
    pub fn write_small(&mut self, head: &[u8], body: &[u8]) -> bool {
        let len = head.len() + body.len();
        let known_room = self.limit.wrapping_sub(self.start) as i64;
        let fits = self.open + len <= self.longest_small() && (self.open + len) as i64 <= known_room;
        if !(fits || self.make_small_room(len)) {
            return false;
        }
        if std::mem::replace(&mut self.in_burst, true) {
            // SAFETY: the bytes were just seen to fit.
            unsafe {
                let to = self.gathered.as_mut_ptr().add(self.open);
                access::gather(head, to);
                access::gather(body, to.add(head.len()));
            }
            self.open += len;
        } else {
            // SAFETY: the bytes were just seen to fit. Outside a burst the record is empty.
            unsafe { self.fill(head, body) };
            self.seal_inline(len);
        }
        // The reader had it last, and the fence of a later flush would wait for it.
        self.fetch(self.open + 6 * LINE);
        true
    }

    /// Says whether this ring is one of many that are busy.
    pub fn share_cache(&mut self, shares: bool) {
        self.shares_cache = shares;
    }

    /// Copies a prefix of `head` and `body`, and returns its length.
    #[inline]
    pub fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        let total = head.len() + body.len();
        if (1..=GATHER_BYTES).contains(&total) && self.write_small(head, body) {
            return total;
        }
        self.publish();
        // A piece ends so that the next lies in the ring as it lies in a cache line of its source, and as a rule of
        // its destination. Copies between unlike offsets are slower, by many times for some.
        let growth = (body.len() / (8 * PIECE_BYTES)).clamp(1, PIECE_GROWTH);
        let piece = growth * PIECE_BYTES - body.as_ptr().addr().wrapping_sub(WORD) % LINE;
        let wanted = if body.len() <= PIECE_BYTES { total } else { head.len() + piece };
        if wanted > self.room() {
            self.look_at_reader();
        }
        let count = wanted.min(self.room());
        if count == 0 {
            return 0;
        }
        let (head, body) = (&head[..head.len().min(count)], &body[..count.saturating_sub(head.len())]);
        // SAFETY: the record has room for `count` bytes.
        unsafe {
            if body.len() < LONG_RUN_BYTES {
                self.fill(head, body);
            } else {
                access::copy(head, self.place(0));
                self.copier.copy(body, self.place(head.len()));
            }
        }
        self.in_burst = true;
        self.spread |= count > SHORT_LAP_BYTES;
        self.seal(count);
        count
    }

    /// Publishes what was gathered, if anything.
    fn publish(&mut self) {
        let len = std::mem::take(&mut self.open);
        if len == 0 {
            return;
        }
        // SAFETY: the room was there when the bytes were gathered.
        unsafe { self.fill(&[], &self.gathered[..len]) };
        self.seal(len);
    }

    fn seal(&mut self, len: usize) {
        self.seal_inline(len);
    }

    /// Publishes the record, whose `len` bytes are in the ring.
    #[inline(always)]
    fn seal_inline(&mut self, len: usize) {
        let wraps = self.ring.offset(self.start) >= SHORT_LAP_BYTES - LINE && self.may_wrap_early(len);
        let next = self.ring.after(self.start, len, wraps);
        if (self.zeroed.wrapping_sub(next) as i64) < 0 {
            self.ring.word(next).store(0, Relaxed);
            self.zeroed = next;
        }
        // Pairs with the acquire in `Reader::read`.
        self.ring.word(self.start).store(len as u64 | if wraps { WRAPS } else { 0 }, Release);
        (self.start, self.last_len) = (next, len);
        self.unanswered += u8::from(self.unanswered < STREAM_RECORDS);
        if self.zeroed == next {
            self.claim_ahead();
        }
    }

    /// Zeroes the first word of some free lines. That takes them from the reader's cache now and all at once, rather than
    /// one by one on the way of later records.
    #[inline(always)]
    fn claim_ahead(&mut self) {
        let lines = match self.last_len {
            LONG_RUN_BYTES.. => 1,
            _ if self.unanswered == STREAM_RECORDS => STREAM_LINES,
            len => (WORD + len).div_ceil(LINE),
        };
        for _ in 0..lines.min((self.free() / LINE).saturating_sub(1)) {
            self.zeroed = self.zeroed.wrapping_add(LINE as u64);
            self.ring.word(self.zeroed).store(0, Relaxed);
        }
    }

    /// Whether it has written since a record last came the other way.
    #[inline(always)]
    pub fn awaits_answer(&self) -> bool {
        self.unanswered > 0
    }

    /// A record has come the other way. The next one's lines are asked for now, to arrive while that is dealt with. Those
    /// that were claimed may be gone again, since the reader's processor fetches beyond the record that it reads.
    #[inline(always)]
    pub fn handle_answer(&mut self) {
        self.unanswered = 0;
        for line in 0..(WORD + self.last_len).div_ceil(LINE).min(EARLY_LINES) {
            self.fetch(line * LINE);
        }
    }

    /// Whether the next record can start over at the front. Asked about once for each short lap's length.
    #[inline(never)]
    fn may_wrap_early(&mut self, len: usize) -> bool {
        self.spread |= self.ring.offset(self.start) + len > 2 * SHORT_LAP_BYTES;
        let crosses = self.ring.offset(self.start) % SHORT_LAP_BYTES + WORD + len > SHORT_LAP_BYTES - LINE;
        // The reader must be in this lap and beyond the first line, whose word is zeroed next.
        let most_unread = match len {
            _ if !crosses => return false,
            _ if len <= 2 * LINE => SHORT_LAP_LAG_BYTES,
            _ if self.shares_cache && self.ring.offset(self.start) >= SHARED_LAP_BYTES => {
                self.ring.offset(self.start) - SHARED_LAP_BYTES
            }
            _ => return false,
        };
        self.look_at_reader();
        self.start.wrapping_sub(self.consumed) <= most_unread as u64
    }

    #[inline]
    pub fn unpublished(&self) -> usize {
        self.open
    }

    /// Publishes all, and says whether to ring the doorbell.
    #[inline(always)]
    pub fn flush(&mut self) -> bool {
        if self.open > 0 {
            self.publish();
        }
        std::mem::take(&mut self.in_burst) && self.must_wake_reader()
    }

    /// After a change that the reader may be waiting for: whether to ring its doorbell.
    #[inline(always)]
    pub fn must_wake_reader(&self) -> bool {
        must_ring(&self.ring.control().reader_asleep)
    }

    /// Asks for the doorbell when there is new room; `false` if there is some already.
    pub fn arm(&mut self) -> bool {
        fall_asleep(&self.ring.control().writer_asleep);
        self.look_at_reader();
        self.room() == 0
    }

    pub fn disarm(&mut self) {
        wake_up(&self.ring.control().writer_asleep);
    }

    /// Has `release` zero the ring, by its offset and length in the segment; `false` while there are unread records.
    pub fn shrink(&mut self, release: impl FnOnce(usize, usize)) -> bool {
        self.look_at_reader();
        if self.spread && self.consumed == self.start && self.open == 0 {
            release(CONTROL_BYTES + self.side * self.ring.len(), self.ring.len());
            self.spread = false;
        }
        !self.spread
    }
}
