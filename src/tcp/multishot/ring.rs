//! An io_uring of multishot receives, and the ring of buffers into which they read.
//!
//! The kernel puts off all of this ring's work until its thread asks for it, and the buffers are on offer only during that
//! call. So nothing leaves a socket between two calls of [`Ring::run`], and a socket that has a receive here may be read
//! directly too, by any thread, without changing the order of its bytes.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU16, Ordering::Release};
use std::thread::{self, ThreadId};
use std::{fmt, io, slice};

use io_uring::types::{BufRingEntry, Fd};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};

use crate::memory::Segment;
use crate::proto::ConnId;
use crate::tcp::driver::{Outcome, outcome_of};

pub const BUFFER_BYTES: usize = 2 << 10;
/// A power of two, and enough for a whole crowd, which older kernels read in one run. A receive that finds none ends.
const BUFFERS: u16 = 128;
/// The receives that may be in the ring at once. With more, it is slower than the poller.
pub const MOST_RECEIVES: usize = 256;
const SUBMISSIONS: u32 = 128;
/// As many as one run can bring: one for each buffer, one for each submission, and the last of each receive.
const COMPLETIONS: u32 = 512;
/// The list of the buffers comes before them in their memory.
const LIST_BYTES: usize = 4 << 10;
const BUFFER_GROUP: u16 = 0;
/// The user data of a cancellation. That of a receive is its connection's index.
const CANCELLATION: u64 = u64::MAX;

pub struct Completion<'a> {
    pub conn: ConnId,
    /// A receive that was cancelled, or found no buffer, has read nothing.
    pub outcome: Outcome,
    pub bytes: &'a [u8],
    pub is_last: bool,
}

pub struct Ring {
    uring: IoUring,
    memory: Segment,
    /// How many buffers the kernel has taken so far. It takes them in turn.
    head: u16,
    thread: ThreadId,
    /// Empty between runs.
    completed: Vec<cqueue::Entry>,
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Ring")
    }
}

impl Ring {
    /// For the calling thread. Fails before Linux 6.1.
    pub fn new() -> io::Result<Ring> {
        let mut builder = IoUring::builder();
        builder.dontfork().setup_cqsize(COMPLETIONS).setup_submit_all();
        let uring = builder.setup_single_issuer().setup_defer_taskrun().build(SUBMISSIONS)?;
        let memory = Segment::private(LIST_BYTES + usize::from(BUFFERS) * BUFFER_BYTES)?;
        let ring = Ring { uring, memory, head: 0, thread: thread::current().id(), completed: Vec::new() };
        // SAFETY: the list starts the new mapping, which is zeroed, aligned to a page, and not yet known to the kernel.
        let list = unsafe { slice::from_raw_parts_mut(ring.list(), BUFFERS.into()) };
        for (id, entry) in (0..).zip(list) {
            entry.set_addr(ring.buffer(id).expose_provenance() as u64);
            entry.set_len(BUFFER_BYTES as u32);
            entry.set_bid(id);
        }
        let address = ring.list().expose_provenance() as u64;
        // SAFETY: the kernel pins the list's page, and finds a buffer in it only during `run`.
        unsafe { ring.uring.submitter().register_buf_ring_with_flags(address, BUFFERS, BUFFER_GROUP, 0) }?;
        Ok(ring)
    }

    fn list(&self) -> *mut BufRingEntry {
        self.memory.start().as_ptr().cast()
    }

    fn buffer(&self, id: u16) -> *mut u8 {
        self.memory.start().as_ptr().wrapping_add(LIST_BYTES + usize::from(id) * BUFFER_BYTES)
    }

    /// The only one that may call [`Ring::run`].
    pub fn thread(&self) -> ThreadId {
        self.thread
    }

    pub fn descriptor(&self) -> RawFd {
        self.uring.as_raw_fd()
    }

    /// `false` if there is no room for it just now. The socket must stay open until the next run.
    pub fn queue_receive(&mut self, conn: ConnId, socket: BorrowedFd<'_>) -> bool {
        self.queue(opcode::RecvMulti::new(Fd(socket.as_raw_fd()), BUFFER_GROUP).build().user_data(conn.index() as u64))
    }

    /// `false` if there is no room for it just now.
    pub fn queue_cancellation(&mut self, conn: ConnId) -> bool {
        self.queue(opcode::AsyncCancel::new(conn.index() as u64).build().user_data(CANCELLATION))
    }

    fn queue(&mut self, entry: squeue::Entry) -> bool {
        // SAFETY: neither kind of entry names any memory.
        unsafe { self.uring.submission().push(&entry) }.is_ok()
    }

    /// Submits what is queued, and reads sockets that have something; newer kernels, only some twenty of them. After an error
    /// it must not be called again.
    pub fn run(&mut self, mut handle: impl FnMut(Completion<'_>)) -> io::Result<()> {
        let queued = self.uring.submission().len();
        self.offer(BUFFERS);
        // SAFETY: it is given no pointer.
        let entered =
            unsafe { self.uring.submitter().enter::<()>(queued as u32, 0, EnterFlags::GETEVENTS.bits(), None) };
        self.completed.extend(self.uring.completion());
        let used = self.completed.iter().filter_map(|entry| cqueue::buffer_select(entry.flags())).count();
        self.head = self.head.wrapping_add(used as u16);
        self.offer(0);
        for entry in self.completed.iter().filter(|entry| entry.user_data() != CANCELLATION) {
            // SAFETY: the kernel has written so many bytes to that buffer, and writes no more before the next run.
            let filled = |id| unsafe { slice::from_raw_parts(self.buffer(id), entry.result().max(0) as usize) };
            handle(Completion {
                conn: ConnId::new(entry.user_data() as usize),
                outcome: outcome_of(entry.result() as isize),
                bytes: cqueue::buffer_select(entry.flags()).map_or(&[], filled),
                is_last: !cqueue::more(entry.flags()),
            });
        }
        self.completed.clear();
        if entered? < queued { Err(io::Error::other("the kernel did not take all entries")) } else { Ok(()) }
    }

    fn offer(&mut self, buffers: u16) {
        // SAFETY: the tail lies in the list's first entry, and only the kernel shares it.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(self.list()).cast_mut()) };
        tail.store(self.head.wrapping_add(buffers), Release);
    }
}
