//! A segment that any process of the same user can open by a few words, with no connection to its maker.
//!
//! The words name the maker's descriptor under `/proc`. Where that is another process's, as across process namespaces,
//! the file's identity differs, and nothing is opened.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{self, Mode, OFlags};
use rustix::time::{ClockId, clock_gettime};

use super::cross::{Process, Proof};
use crate::collectives::{Origin, SegmentName, Segments};
use crate::memory::{Segment, Storage};

#[derive(Debug)]
pub struct NamedSegments;

/// The device and the inode.
fn identity(file: &OwnedFd) -> io::Result<[u64; 2]> {
    let stat = fs::fstat(file)?;
    Ok([stat.st_dev, stat.st_ino])
}

impl Segments for NamedSegments {
    fn create(&self, len: usize) -> io::Result<(Segment, SegmentName, OwnedFd)> {
        let (segment, memfd) = Segment::create(len)?;
        let ([device, inode], process) = (identity(&memfd)?, u64::from(std::process::id()));
        Ok((segment, [process << 32 | memfd.as_raw_fd() as u64, device, inode], memfd))
    }

    fn open(&self, [place, device, inode]: SegmentName, lens: &[usize]) -> io::Result<Segment> {
        let open = |path: String, access| fs::open(path, access | OFlags::CLOEXEC, Mode::empty());
        // Only a reference at first, since opening a stranger's pipe or device has effects.
        let found = open(format!("/proc/{}/fd/{}", place >> 32, place as u32), OFlags::PATH)?;
        if identity(&found)? != [device, inode] {
            return Err(io::ErrorKind::NotFound.into());
        }
        Segment::open(open(format!("/proc/self/fd/{}", found.as_raw_fd()), OFlags::RDWR)?.as_fd(), lens)
    }

    fn identity(&self) -> [u64; 2] {
        [std::process::id().into(), RandomState::new().hash_one(())]
    }

    fn read(&self, origin: Origin, address: u64, len: usize, into: &mut Storage) -> io::Result<()> {
        let proof = Proof { address: origin.proof_address, word: origin.proof };
        Process::with_id(origin.process).read(address, &mut into.spare()[..len], proof)?;
        // SAFETY: the read has written that many bytes at the start of the spare room.
        unsafe { into.advance(len) };
        Ok(())
    }

    fn now(&self) -> Duration {
        clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
    }
}

#[test]
fn a_name_opens_its_own_segment_and_no_other() {
    let [(first, name, _kept), (_, [other_place, ..], _also_kept)] =
        [(); 2].map(|()| NamedSegments.create(4096).unwrap());
    let second = NamedSegments.open(name, &[4096]).unwrap();
    // SAFETY: both are mapped, and nothing else uses them.
    assert_eq!(unsafe { (first.start().write(7), second.start().read()).1 }, 7);
    let refusal = NamedSegments.open([other_place, name[1], name[2]], &[4096]).unwrap_err();
    assert_eq!(refusal.kind(), io::ErrorKind::NotFound);
}
