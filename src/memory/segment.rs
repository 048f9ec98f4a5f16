//! A shared mapping of a sealed `memfd`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use crate::fork::Origin;

/// Memory that two processes share. Its size is sealed, so the other cannot cause a `SIGBUS` by shrinking it.
#[derive(Debug)]
pub struct Segment {
    start: NonNull<u8>,
    len: usize,
    origin: Origin,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Segment {}
// SAFETY: shared references give out only a raw pointer, and make system calls that any thread may.
unsafe impl Sync for Segment {}

impl Segment {
    /// A zeroed segment, and the descriptor that opens it.
    pub fn create(len: usize) -> io::Result<(Segment, OwnedFd)> {
        // Growing a file past this limit raises SIGXFSZ, which would end the process.
        if rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_some_and(|limit| limit < len as u64)
        {
            return Err(io::Error::other(format!("the limit on file size (ulimit -f) is under {len} bytes")));
        }
        // A memfd of any size is granted, so a private mapping asks whether the machine could supply that much.
        // SAFETY: it is new, and is never touched.
        unsafe {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            mm::munmap(mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)?, len)?;
        }
        let memfd = fs::memfd_create("tagwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&memfd, len as u64)?;
        fs::fcntl_add_seals(&memfd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Segment::open(memfd.as_fd(), &[len])?, memfd))
    }

    /// Maps all of it, if it has one of these lengths.
    pub fn open(memfd: BorrowedFd<'_>, lens: &[usize]) -> io::Result<Segment> {
        let (is_sealed, size) = (fs::fcntl_get_seals(memfd)?.contains(SealFlags::SHRINK), fs::fstat(memfd)?.st_size);
        let Some(&len) = lens.iter().find(|&&len| is_sealed && len as u64 == size as u64) else {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the other end's segment is unsealed or of another size",
            ));
        };
        // SAFETY: a new mapping at an address of the kernel's choice touches nothing else.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, memfd, 0)? };
        Ok(Segment::of_mapping(start, len))
    }

    /// Zeroed memory that no other process can open.
    pub fn private(len: usize) -> io::Result<Segment> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice touches nothing else.
        Ok(Segment::of_mapping(unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }?, len))
    }

    /// Takes over a mapping that has just been made.
    fn of_mapping(start: *mut std::ffi::c_void, len: usize) -> Segment {
        // SAFETY: the range is that mapping. Without this a forked child would keep the pages alive.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
        let start = NonNull::new(start.cast()).expect("mmap never succeeds with null");
        Segment { start, len, origin: Origin::default() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// In a forked child it is not mapped, and must not be touched.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Makes the rest of the mapping, from a page boundary on, read-only in this process.
    pub fn forbid_writes_from(&self, offset: usize) -> io::Result<()> {
        assert!(offset <= self.len);
        // SAFETY: the range is within the mapping, into which this type hands out no reference.
        Ok(unsafe { mm::mprotect(self.start.as_ptr().add(offset).cast(), self.len - offset, MprotectFlags::READ) }?)
    }

    /// Frees the pages of a range in both processes; they read as zeros afterwards. Failure only wastes memory.
    pub fn release(&self, offset: usize, len: usize) {
        assert!(offset + len <= self.len);
        // SAFETY: the range is within the mapping, whose contents the other process may change at any time anyway.
        let _ = unsafe { mm::madvise(self.start.as_ptr().add(offset).cast(), len, Advice::LinuxRemove) };
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this is the mapping that it took over, and its users are dropped with it.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

#[test]
fn size_that_the_heap_would_refuse_is_refused() {
    let len = 1 << 44;
    let mut heap = Vec::<u8>::new();
    assert_eq!(Segment::create(len).is_ok(), std::hint::black_box(&mut heap).try_reserve_exact(len).is_ok());
}

/// Whether the process could map `bytes` more, which a limit on its address space may forbid.
pub fn has_headroom(bytes: usize) -> bool {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel chooses a free range, and nothing uses it before it is unmapped again.
    unsafe { mmap_anonymous(std::ptr::null_mut(), bytes, access, flags).and_then(|start| munmap(start, bytes)).is_ok() }
}
