//! The io_uring driver's batches.
//!
//! Entries carry `MSG_DONTWAIT`, so the kernel completes them while it submits them, and any thread may use the ring.

use std::fmt;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU8;

use io_uring::types::Fd;
use io_uring::{IoUring, Probe, opcode};

use super::driver::{FLAGS, Op};

/// A longer batch goes in several submissions.
const ENTRIES: usize = super::BATCH;

/// Whether io_uring can be used here.
pub fn probe_uring() -> io::Result<()> {
    Uring::new().map(drop)
}

pub struct Uring(IoUring);

impl fmt::Debug for Uring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Uring")
    }
}

impl Uring {
    pub fn new() -> io::Result<Uring> {
        let mut ring = Uring(IoUring::builder().dontfork().build(ENTRIES as u32)?);
        let mut probe = Probe::new();
        ring.0.submitter().register_probe(&mut probe)?;
        let known = [opcode::Recv::CODE, opcode::Send::CODE, opcode::SendMsg::CODE]
            .iter()
            .all(|&code| probe.is_supported(code));
        if !known || !ring.completes_at_once()? {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "the kernel has no socket entries that do not wait",
            ));
        }
        Ok(ring)
    }

    /// Tries a receive from a silent socket.
    fn completes_at_once(&mut self) -> io::Result<bool> {
        static NEVER_READ: AtomicU8 = AtomicU8::new(0);
        let (silent, mut other) = UnixStream::pair()?;
        silent.set_nonblocking(true)?;
        let entry = opcode::Recv::new(Fd(silent.as_raw_fd()), NEVER_READ.as_ptr(), 1).flags(FLAGS).build();
        // SAFETY: the buffer is static, so a kernel that does wait may write to it at any time.
        unsafe { self.0.submission().push(&entry) }.map_err(io::Error::other)?;
        self.0.submit()?;
        let result = self.0.completion().next().map(|completion| completion.result());
        other.write_all(&[0])?;
        Ok(result == Some(-libc::EAGAIN))
    }

    /// After an error, the operations without a result have not run, and the ring must not be used again.
    #[inline]
    pub fn run(&mut self, ops: &mut [Op<'_>]) -> io::Result<()> {
        ops.chunks_mut(ENTRIES).try_for_each(|batch| self.run_batch(batch))
    }

    #[inline]
    fn run_batch(&mut self, ops: &mut [Op<'_>]) -> io::Result<()> {
        let mut messages = [const { MaybeUninit::<libc::msghdr>::uninit() }; ENTRIES];
        let mut queue = self.0.submission();
        for (index, (op, message)) in ops.iter_mut().zip(&mut messages).enumerate() {
            let (fd, start, len) = (Fd(op.fd), op.runs[0].iov_base.cast::<u8>(), op.runs[0].iov_len as u32);
            let entry = match (op.sends, op.count) {
                (false, _) => opcode::Recv::new(fd, start, len).flags(FLAGS).build(),
                (true, 1) => opcode::Send::new(fd, start, len).flags(FLAGS).build(),
                (true, _) => opcode::SendMsg::new(fd, message.write(op.message())).flags(FLAGS as u32).build(),
            };
            // SAFETY: the buffers and headers outlive this function, which returns only when every entry that the
            // kernel took has completed; the others are never submitted.
            unsafe { queue.push(&entry.user_data(index as u64)) }.expect("the queue is empty, and a batch fits");
        }
        drop(queue);
        let (mut submitted, mut completed) = (0, 0);
        while completed < ops.len() {
            // Waiting is never needed in practice, but it is what makes the borrows sound.
            match self.0.submit_and_wait(usize::from(submitted > completed)) {
                Ok(0) if submitted == completed => return Err(io::Error::other("the kernel takes no entries")),
                Ok(count) => submitted += count,
                Err(error) if submitted == completed && error.kind() != io::ErrorKind::Interrupted => {
                    return Err(error);
                }
                Err(_) => {}
            }
            for completion in self.0.completion() {
                ops[completion.user_data() as usize].result = Some(completion.result() as isize);
                completed += 1;
            }
        }
        Ok(())
    }
}
