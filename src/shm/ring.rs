//! A byte stream from one process to another, as records in a ring.
//!
//! A record starts on a cache line, with a word that holds its length. The reader polls that word, so a small message
//! costs one cache line's trip. The writer zeroes the next record's word before it publishes a record, so the reader
//! never mistakes old bytes for a new one. Positions only grow, and wrap with their type.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::access::{self, AtomicU64, Copier, LONG_RUN_BYTES, fence};
use super::sizes::{
    CONTROL_BYTES, GATHER_BYTES, HAND_BACK_BYTES, PIECE_BYTES, RING_BYTES, SHARED_LAP_BYTES, SHORT_LAP_BYTES,
};

/// Both directions' controls, then both rings.
pub const SEGMENT_BYTES: usize = CONTROL_BYTES + 2 * RING_BYTES;

const LINE: usize = 64;
const WORD: usize = 8;
/// Set in a record's word if the next record is at the start of the ring.
const WRAPS: u64 = 1 << 32;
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

/// On cache lines of its own, also where they are fetched in pairs.
#[repr(C, align(128))]
struct Padded(AtomicU64);

#[repr(C)]
struct Control {
    /// The reader is done with everything before this position.
    consumed: Padded,
    /// Not zero while that side wants the doorbell. Whoever rings it clears the flag.
    reader_asleep: Padded,
    writer_asleep: Padded,
}

/// One direction's memory.
#[derive(Debug)]
struct Ring {
    control: NonNull<Control>,
    bytes: NonNull<u8>,
}

// SAFETY: the pointers lead to shared memory that is not tied to a thread.
unsafe impl Send for Ring {}

impl Ring {
    #[inline]
    fn control(&self) -> &Control {
        // SAFETY: `halves` was promised that it is mapped, and it holds only atomics.
        unsafe { self.control.as_ref() }
    }

    /// The word of the record at `position`, a multiple of `LINE`.
    #[inline]
    fn word(&self, position: u64) -> &AtomicU64 {
        // SAFETY: it is within the ring and aligned.
        unsafe { self.bytes.add(offset(position)).cast().as_ref() }
    }
}

#[inline]
fn offset(position: u64) -> usize {
    position as usize % RING_BYTES
}

/// Where the record after the one at `position` starts.
#[inline]
fn after(position: u64, len: usize, wraps: bool) -> u64 {
    let step = if wraps { RING_BYTES - offset(position) } else { (WORD + len + LINE - 1) & !(LINE - 1) };
    position.wrapping_add(step as u64)
}

/// After a change that the other side may be waiting for: whether to ring its doorbell.
#[inline]
fn must_ring(asleep: &Padded) -> bool {
    // Pairs with the fence in `fall_asleep`: either the sleeper sees the change, or this sees the sleeper.
    fence(SeqCst);
    asleep.0.load(Relaxed) != 0 && asleep.0.swap(0, Relaxed) != 0
}

/// The caller must then look once more for what it waits for.
fn fall_asleep(asleep: &Padded) {
    asleep.0.store(1, Relaxed);
    fence(SeqCst);
}

fn wake_up(asleep: &Padded) {
    if asleep.0.load(Relaxed) != 0 {
        asleep.0.store(0, Relaxed);
    }
}

/// The writer and the reader of `side`, 0 or 1.
///
/// # Safety
/// `segment` is page-aligned, and `SEGMENT_BYTES` of it stay mapped for as long as either half lives.
pub unsafe fn halves(segment: NonNull<u8>, side: usize) -> (Writer, Reader) {
    // SAFETY: both offsets are within the segment.
    let ring = |direction: usize| unsafe {
        Ring { control: segment.cast().add(direction), bytes: segment.add(CONTROL_BYTES + direction * RING_BYTES) }
    };
    let writer = Writer {
        ring: ring(side),
        side,
        start: 0,
        open: 0,
        gathered: Box::new([0; GATHER_BYTES]),
        consumed: 0,
        zeroed: 0,
        limit: 0,
        in_burst: false,
        unanswered: 0,
        spread: false,
        shares_cache: false,
        copier: Copier::default(),
    };
    (writer, Reader { ring: ring(1 - side), position: 0, handed_back: 0 })
}

#[derive(Debug)]
pub struct Writer {
    ring: Ring,
    side: usize,
    /// The position of the record that is being written. Its word is zero.
    start: u64,
    /// The bytes in that record. They wait in `gathered`: a reader that polls the record's word would take its cache line
    /// back after every write.
    open: usize,
    gathered: Box<[u8; GATHER_BYTES]>,
    /// The reader's position when last looked at; never after `start`.
    consumed: u64,
    /// The lines after `start`, up to this one, begin with a word that is zero already.
    zeroed: u64,
    /// A record's bytes fit if their count, added to `start`, does not pass this. It may be lower than need be.
    limit: u64,
    /// Something was written since the last flush.
    in_burst: bool,
    /// Records since this end last read one, up to `STREAM_RECORDS`.
    unanswered: u8,
    /// Pages beyond the short lap are in use.
    spread: bool,
    shares_cache: bool,
    copier: Copier,
}

impl Writer {
    /// The bytes from `start` on that the reader is known to be done with.
    #[inline]
    fn free(&self) -> usize {
        RING_BYTES - self.start.wrapping_sub(self.consumed) as usize
    }

    /// How much the open record can hold, leaving a line for the next one's word.
    #[inline]
    fn room(&self) -> usize {
        (RING_BYTES - offset(self.start)).min(self.free().saturating_sub(LINE)).saturating_sub(WORD)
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

    /// Asks for a line that will be written soon, which the reader last had. The fence of a flush would wait for it.
    #[inline(always)]
    fn fetch_ahead(&self) {
        let ahead = self.start.wrapping_add((self.open + 6 * LINE) as u64);
        access::prefetch_for_writing(self.ring.bytes.as_ptr().wrapping_add(offset(ahead)));
    }

    /// Sees to it that the open record can take `len` more bytes and stay short, if it can.
    #[inline(never)]
    fn make_small_room(&mut self, len: usize) -> bool {
        if self.open + len > GATHER_BYTES {
            self.publish();
        }
        self.limit = self.start.wrapping_add(self.room() as u64);
        self.open + len <= self.room().min(GATHER_BYTES)
    }

    /// Where a byte of the open record belongs.
    #[inline(always)]
    fn place(&self, at: usize) -> *mut u8 {
        self.ring.bytes.as_ptr().wrapping_add(offset(self.start) + WORD + at)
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
        let fits = self.open + len <= GATHER_BYTES && (self.open + len) as i64 <= known_room;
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
        self.fetch_ahead();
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
        let wraps = offset(self.start) >= SHORT_LAP_BYTES - LINE && self.may_wrap_early(len);
        let next = after(self.start, len, wraps);
        if (self.zeroed.wrapping_sub(next) as i64) < 0 {
            self.ring.word(next).store(0, Relaxed);
            self.zeroed = next;
        }
        // Pairs with the acquire in `Reader::read`.
        self.ring.word(self.start).store(len as u64 | if wraps { WRAPS } else { 0 }, Release);
        self.start = next;
        self.unanswered += u8::from(self.unanswered < STREAM_RECORDS);
        if self.zeroed == next {
            self.claim_ahead(len);
        }
    }

    /// Zeroes the first word of some free lines. That takes them from the reader's cache now and all at once, rather than
    /// one by one on the way of later records. In an exchange, the next record is taken to be as long as the last.
    #[inline(always)]
    fn claim_ahead(&mut self, last_len: usize) {
        let lines = match last_len {
            LONG_RUN_BYTES.. => 1,
            _ if self.unanswered == STREAM_RECORDS => STREAM_LINES,
            _ => (WORD + last_len).div_ceil(LINE),
        };
        for _ in 0..lines.min((self.free() / LINE).saturating_sub(1)) {
            self.zeroed = self.zeroed.wrapping_add(LINE as u64);
            self.ring.word(self.zeroed).store(0, Relaxed);
        }
    }

    /// A record has come the other way.
    #[inline(always)]
    pub fn handle_answer(&mut self) {
        self.unanswered = 0;
    }

    /// Whether the next record can start over at the front. Asked about once for each short lap's length.
    #[inline(never)]
    fn may_wrap_early(&mut self, len: usize) -> bool {
        self.spread |= offset(self.start) + len > 2 * SHORT_LAP_BYTES;
        let crosses = offset(self.start) % SHORT_LAP_BYTES + WORD + len > SHORT_LAP_BYTES - LINE;
        // The reader must be in this lap and beyond the first line, whose word is zeroed next.
        let most_unread = match len {
            _ if !crosses => return false,
            _ if len <= 2 * LINE => SHORT_LAP_LAG_BYTES,
            _ if self.shares_cache && offset(self.start) >= SHARED_LAP_BYTES => offset(self.start) - SHARED_LAP_BYTES,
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
            release(CONTROL_BYTES + self.side * RING_BYTES, RING_BYTES);
            self.spread = false;
        }
        !self.spread
    }
}

#[derive(Debug)]
pub struct Reader {
    ring: Ring,
    /// The position of the next record.
    position: u64,
    /// What the writer was last told of it.
    handed_back: u64,
}

impl Reader {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ring.word(self.position).load(Relaxed) == 0
    }

    /// Shows the next record to `take`, and returns its length: 0 if there is none, `None` if it cannot be one.
    #[inline]
    pub fn read(&mut self, take: impl FnOnce(&[u8])) -> Option<usize> {
        // Pairs with the release in `Writer::seal_inline`.
        let word = self.ring.word(self.position).load(Acquire);
        if word == 0 {
            return Some(0);
        }
        let (at, len) = (offset(self.position) + WORD, word & !WRAPS);
        if len == 0 || len > (RING_BYTES - at) as u64 {
            return None;
        }
        // SAFETY: the bytes are within the ring, and the writer leaves them alone until they are handed back. One that
        // does not, a process of the same user, changes only what is copied: headers are copied before they are parsed.
        take(unsafe { std::slice::from_raw_parts(self.ring.bytes.add(at).as_ptr(), len as usize) });
        self.position = after(self.position, len as usize, word & WRAPS != 0);
        Some(len as usize)
    }

    /// Hands space back if enough has come together, and says whether to ring the doorbell.
    #[inline]
    pub fn hand_back(&mut self) -> bool {
        self.position.wrapping_sub(self.handed_back) >= HAND_BACK_BYTES && self.publish_position()
    }

    fn publish_position(&mut self) -> bool {
        self.handed_back = self.position;
        // Pairs with the acquire in `Writer::look_at_reader`.
        self.ring.control().consumed.0.store(self.position, Release);
        must_ring(&self.ring.control().writer_asleep)
    }

    /// Asks for the doorbell on the next record. Says whether there is none yet, and whether to ring the writer's.
    pub fn arm(&mut self) -> (bool, bool) {
        let ring_writer = self.position != self.handed_back && self.publish_position();
        fall_asleep(&self.ring.control().reader_asleep);
        (self.is_empty(), ring_writer)
    }

    pub fn disarm(&mut self) {
        wake_up(&self.ring.control().reader_asleep);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::super::Segment;
    use super::*;

    /// One direction of a new segment, with its positions at `origin`.
    fn ring_from(origin: u64) -> (Segment, Writer, Reader) {
        let (segment, _) = Segment::create(SEGMENT_BYTES).unwrap();
        // SAFETY: the segment is returned with the halves.
        let ((mut writer, _), (_, mut reader)) = unsafe { (halves(segment.start(), 0), halves(segment.start(), 1)) };
        (writer.start, writer.consumed, writer.zeroed, writer.limit) = (origin, origin, origin, origin);
        (reader.position, reader.handed_back) = (origin, origin);
        reader.publish_position();
        (segment, writer, reader)
    }

    proptest! {
        #![proptest_config(crate::proto::seeded(40))]

        #[test]
        fn bytes_arrive_in_order_while_positions_wrap(
            largest in prop::sample::select(vec![100usize, 3000, 100_000, 600_000]),
            shares_cache in any::<bool>(),
            steps in prop::collection::vec((any::<usize>(), 0..3u8, 0..4usize), 0..1500),
        ) {
            let source: Vec<u8> = (0..600_300).map(|at| (at % 251) as u8).collect();
            let (_segment, mut writer, mut reader) = ring_from(0u64.wrapping_sub(RING_BYTES as u64));
            writer.share_cache(shares_cache);
            let (mut written, mut read) = (0, 0);
            let mut read_one = |reader: &mut Reader| {
                let len = reader.read(|bytes| assert!(bytes == &source[read % 251..][..bytes.len()])).unwrap();
                reader.hand_back();
                read += len;
                len
            };
            for (len, flush, reads) in steps {
                let bytes = &source[written % 251..][..len % largest];
                let (head, body) = bytes.split_at(bytes.len().min(32));
                let is_small = head.len() == 32 && writer.write_small(head, body);
                written += if is_small { bytes.len() } else { writer.write(head, body) };
                if flush > 0 {
                    writer.flush();
                }
                (0..reads).for_each(|_| _ = read_one(&mut reader));
                if flush > 1 {
                    writer.handle_answer();
                }
            }
            writer.flush();
            while read_one(&mut reader) > 0 {}
            prop_assert_eq!(read, written);
        }
    }

    #[test]
    fn a_record_that_leaves_the_ring_is_refused() {
        let (_segment, writer, mut reader) = ring_from(0);
        writer.ring.word(0).store(RING_BYTES as u64, Release);
        assert_eq!(reader.read(|_| panic!("nothing may be read")), None);
    }
}
