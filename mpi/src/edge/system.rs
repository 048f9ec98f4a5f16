//! What is needed of the C library.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{fs, io, ptr};

use super::Address;

/// Ends the process with the program's output written, but without its exit handlers, which might call MPI again.
pub fn exit(status: i32) -> ! {
    // SAFETY: neither function has a precondition.
    unsafe {
        libc::fflush(ptr::null_mut());
        libc::_exit(status)
    }
}

/// `alignment` is a power of two, and at least that of a pointer.
pub fn allocate(len: usize, alignment: usize) -> Option<Address> {
    let mut start = ptr::null_mut();
    // SAFETY: `start` is valid for the write.
    (unsafe { libc::posix_memalign(&mut start, alignment, len.max(1)) } == 0).then(|| Address::of(start))
}

/// For the argument of `MPI_Free_mem`.
pub fn free(start: Address) {
    // SAFETY: the standard requires that it came from `allocate`.
    unsafe { libc::free(start.pointer().cast()) }
}

/// Keeps other ranks' atomic accesses out of a part of a file, until it is dropped.
pub struct RangeLock<'a>(&'a fs::File, Range<u64>);

impl<'a> RangeLock<'a> {
    pub fn for_reading(file: &'a fs::File, range: Range<u64>) -> io::Result<RangeLock<'a>> {
        set_lock(file, &range, libc::F_RDLCK).map(|()| RangeLock(file, range))
    }

    pub fn for_writing(file: &'a fs::File, range: Range<u64>) -> io::Result<RangeLock<'a>> {
        set_lock(file, &range, libc::F_WRLCK).map(|()| RangeLock(file, range))
    }
}

impl Drop for RangeLock<'_> {
    fn drop(&mut self) {
        // Closing the file unlocks it at the latest.
        let _ = set_lock(self.0, &self.1, libc::F_UNLCK);
    }
}

fn set_lock(file: &fs::File, range: &Range<u64>, kind: i32) -> io::Result<()> {
    let (l_start, l_len) = (range.start as i64, (range.end - range.start) as i64);
    let lock = libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 };
    // SAFETY: the descriptor is open, and the command takes such a structure.
    while unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLKW, &lock) } != 0 {
        let cause = io::Error::last_os_error();
        if cause.kind() != io::ErrorKind::Interrupted {
            return Err(cause);
        }
    }
    Ok(())
}

/// Reserves storage for the first `len` bytes of a file, which grows if it is shorter.
pub fn preallocate(file: &fs::File, len: i64) -> io::Result<()> {
    // SAFETY: the descriptor is open.
    let code = if len == 0 { 0 } else { unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, len) } };
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

pub fn host_name() -> io::Result<String> {
    let mut name = [0u8; 256];
    // SAFETY: the array is longer than the call is told, so it keeps a final zero.
    if unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(String::from_utf8_lossy(&name).trim_end_matches('\0').into())
}

/// That of the clock behind [`std::time::Instant`].
pub fn clock_resolution() -> Duration {
    let mut tick = libc::timespec { tv_sec: 0, tv_nsec: 1 };
    // SAFETY: `tick` is valid for the write.
    unsafe { libc::clock_getres(libc::CLOCK_MONOTONIC, &mut tick) };
    Duration::new(tick.tv_sec as u64, tick.tv_nsec as u32)
}
