//! A segment whose every use loom sees. It stands in for the library's `shm::access`.
//!
//! The ring casts raw addresses to atomics and copies bytes between them, while loom's atomics are objects. So each
//! address that may be used as an atomic has one in a table, and each cache line has a cell that detects data races.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

pub use loom::sync::atomic::fence;

const LINE: usize = 64;
const SEGMENT_BYTES: usize = 3072;

#[repr(C, align(128))]
struct Bytes(std::cell::UnsafeCell<[u8; SEGMENT_BYTES]>);

struct Line {
    word: loom::sync::atomic::AtomicU64,
    contents: loom::cell::UnsafeCell<()>,
}

struct Segment {
    bytes: Box<Bytes>,
    lines: Vec<Line>,
}

thread_local! {
    /// loom runs all threads of a model on one of the system's.
    static SEGMENT: RefCell<Option<Rc<Segment>>> = const { RefCell::new(None) };
}

/// A zeroed segment, which lasts until the next is made.
pub fn new_segment(len: usize) -> NonNull<u8> {
    assert!(len <= SEGMENT_BYTES);
    let line = |_| Line { word: loom::sync::atomic::AtomicU64::new(0), contents: loom::cell::UnsafeCell::new(()) };
    let bytes = Box::new(Bytes([0; SEGMENT_BYTES].into()));
    let segment = Rc::new(Segment { bytes, lines: (0..len / LINE).map(line).collect() });
    let start = NonNull::new(segment.bytes.0.get().cast()).unwrap();
    SEGMENT.set(Some(segment));
    start
}

/// Shows `visit` each line that the range touches, and whether it covers the line's first word.
fn for_lines(start: *const u8, len: usize, mut visit: impl FnMut(&Line, bool)) {
    let segment = SEGMENT.with_borrow(|segment| segment.clone().unwrap());
    let offset = start.addr() - segment.bytes.0.get().addr();
    for index in (offset / LINE..(offset + len).div_ceil(LINE)).filter(|_| len > 0) {
        visit(&segment.lines[index], index * LINE >= offset);
    }
}

/// Tells loom that `bytes` of the segment are being read.
pub fn note_read(bytes: &[u8]) {
    for_lines(bytes.as_ptr(), bytes.len(), |line, _| line.contents.with(|_| ()));
}

/// # Safety
/// `to` is valid for writing `from.len()` bytes of the segment.
pub unsafe fn copy(from: &[u8], to: *mut u8) {
    for_lines(to, from.len(), |line, covers_word| {
        line.contents.with_mut(|_| ());
        if covers_word {
            // Message bytes that look like a record, should the reader ever take them for one.
            line.word.store(1, Relaxed);
        }
    });
    // SAFETY: passed on from the caller.
    unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) }
}

pub use copy as copy_short;

/// # Safety
/// `to` is valid for writing `from.len()` bytes, outside the segment.
pub unsafe fn gather(from: &[u8], to: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) }
}

/// A hint, which changes nothing that a program can see.
pub fn prefetch_for_writing<T>(_: T) {}
pub const EARLY_LINES: usize = 20;

/// Streaming stores are outside loom's memory model, so every run is copied plainly.
pub const LONG_RUN_BYTES: usize = 64;

#[derive(Debug)]
pub struct Copier(());

impl Copier {
    pub fn new(_lap_bytes: usize) -> Copier {
        Copier(())
    }

    /// # Safety
    /// As for [`copy`].
    pub unsafe fn copy(&mut self, from: &[u8], to: *mut u8) {
        // SAFETY: passed on from the caller.
        unsafe { copy(from, to) }
    }
}

/// Stands at the start of a line of the segment, for that line's atomic.
#[repr(C, align(8))]
pub struct AtomicU64(std::cell::UnsafeCell<u64>);

impl AtomicU64 {
    fn with<T>(&self, action: impl Fn(&loom::sync::atomic::AtomicU64) -> T) -> T {
        let mut result = None;
        for_lines(self.0.get().cast(), 8, |line, _| result = Some(action(&line.word)));
        result.unwrap()
    }

    pub fn load(&self, order: Ordering) -> u64 {
        self.with(|word| word.load(order))
    }

    pub fn store(&self, value: u64, order: Ordering) {
        self.with(|word| word.store(value, order));
    }

    pub fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.with(|word| word.swap(value, order))
    }
}
