//! What a board needs of the system, for tests: real segments and reads, but a clock that stands still.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use crate::collectives::{Origin, SegmentName, Segments};
use crate::memory::{Segment, Storage};
use crate::shm::NamedSegments;

/// It refuses the reads whose length the function picks.
pub struct Refusing(pub fn(usize) -> bool);

impl Segments for Refusing {
    fn create(&self, len: usize) -> io::Result<(Segment, SegmentName, OwnedFd)> {
        NamedSegments.create(len)
    }

    fn open(&self, name: SegmentName, lens: &[usize]) -> io::Result<Segment> {
        NamedSegments.open(name, lens)
    }

    fn identity(&self) -> [u64; 2] {
        NamedSegments.identity()
    }

    fn read(&self, origin: Origin, address: u64, len: usize, into: &mut Storage) -> io::Result<()> {
        if self.0(len) {
            Err(io::ErrorKind::PermissionDenied.into())
        } else {
            NamedSegments.read(origin, address, len, into)
        }
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}
