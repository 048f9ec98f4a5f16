//! Where each rank's part of a window lies, as far as an access needs to know without the worker's lock.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::Access;
use crate::collectives::board::{SegmentName, Segments};
use crate::collectives::call::{Call, Member};
use crate::collectives::execution::malformed;
use crate::collectives::signature::Kind;
use crate::memory::{Segment, WindowMemory};
use crate::{Error, ErrorKind, Result, fork};

/// This rank's part of a window that is being made.
pub(crate) struct OwnPart {
    memory: Arc<WindowMemory>,
    /// Other ranks open the part on first use, through this.
    descriptor: Option<OwnedFd>,
    /// `None` if this rank may not share memory.
    segments: Option<&'static dyn Segments>,
}

impl Member {
    /// The call that makes a window: an all-gather of each part's length and name. A name of zeros cannot be opened.
    pub fn window(&self, len: usize, segments: Option<&'static dyn Segments>) -> Result<Call> {
        let (bytes, has_neighbours) = (WindowMemory::segment_bytes(len), self.layout.host_of(self.rank).len() > 1);
        let (segment, [a, b, c], descriptor) = match segments.filter(|_| has_neighbours).map(|it| it.create(bytes)) {
            Some(Ok((segment, name, descriptor))) => (segment, name, Some(descriptor)),
            Some(Err(_)) | None => (Segment::private(bytes).map_err(|cause| self.no_window(len, cause))?, [0; 3], None),
        };
        let own = OwnPart { memory: Arc::new(WindowMemory::new(segment, len)), descriptor, segments };
        Ok(Call { window: Some(Box::new(own)), ..self.all_gather(Kind::Window, [len as u64, a, b, c].into()) })
    }

    #[cold]
    fn no_window(&self, len: usize, cause: std::io::Error) -> Error {
        let text = format!("rank {} has no memory for a window of {len} bytes: {cause}", self.rank);
        Error::new(ErrorKind::TooLarge, text).with_rank(self.rank)
    }
}

struct Part {
    len: usize,
    /// `None` if it cannot be mapped here.
    name: Option<SegmentName>,
    /// Tried once, so that all accesses to it go the same way, and stay in order.
    memory: OnceLock<Option<Arc<WindowMemory>>>,
    /// Its rank is not known to have departed, and the window is in use.
    is_open: AtomicBool,
}

pub(crate) struct WindowMap {
    parts: Vec<Part>,
    segments: Option<&'static dyn Segments>,
    /// A forked child has none of the mappings, and may make no access.
    origin: fork::Origin,
}

impl WindowMap {
    /// From the finished `call`. Returns also this rank's memory, and what keeps its name valid.
    pub(super) fn new(
        own: OwnPart,
        call: &mut Call,
        me: &Member,
    ) -> Result<(WindowMap, Arc<WindowMemory>, Option<OwnedFd>)> {
        let (gathered, neighbours) =
            (call.parts.take().map(|it| it.into_received(me.rank)), me.layout.host_of(me.rank));
        let part = |(rank, bytes): (usize, &bytes::Bytes)| {
            let [len, name @ ..]: [u64; 4] = bytemuck::try_pod_read_unaligned(bytes).map_err(|_| malformed(rank))?;
            let name = Some(name).filter(|&name| name != [0; 3] && neighbours.binary_search(&rank).is_ok());
            let memory = if rank == me.rank { Some(own.memory.clone()).into() } else { OnceLock::new() };
            Ok(Part { len: len as usize, name, memory, is_open: AtomicBool::new(true) })
        };
        let parts = gathered.iter().flatten().enumerate().map(part).collect::<Result<_>>()?;
        Ok((WindowMap { parts, segments: own.segments, origin: fork::Origin::default() }, own.memory, own.descriptor))
    }

    /// Checks an access, and returns the memory of `rank` if it can be made there and now.
    #[inline(always)]
    pub fn find(&self, rank: usize, access: &Access) -> Result<Option<&WindowMemory>> {
        let part = match self.parts.get(rank) {
            Some(part) if access.fault(part.len).is_none() => part,
            _ => return Err(self.refuse(rank, access)),
        };
        self.origin.check()?;
        let memory = part.memory.get_or_init(|| self.open(part)).as_deref();
        Ok(memory.filter(|_| part.is_open.load(Relaxed)))
    }

    #[cold]
    fn open(&self, part: &Part) -> Option<Arc<WindowMemory>> {
        let segment = self.segments?.open(part.name?, &[WindowMemory::segment_bytes(part.len)]);
        let log = |cause: &std::io::Error| tracing::debug!(%cause, "cannot map a rank's window, so messages are used");
        Some(Arc::new(WindowMemory::new(segment.inspect_err(log).ok()?, part.len)))
    }

    #[cold]
    fn refuse(&self, rank: usize, access: &Access) -> Error {
        let text = match self.parts.get(rank).and_then(|part| Some((part.len, access.fault(part.len)?))) {
            Some((len, fault)) => format!("{} {fault}: the window of rank {rank} has {len} bytes", access.describe()),
            None => format!("rank {rank} is out of range: the window has ranks 0 to {}", self.parts.len() - 1),
        };
        Error::new(ErrorKind::InvalidInput, text)
    }

    /// From now on accesses to `rank`, or with `None` to any, go to the worker, which knows why they fail.
    pub(super) fn shut(&self, rank: Option<usize>) {
        let parts = rank.map_or(&self.parts[..], |rank| &self.parts[rank..=rank]);
        parts.iter().for_each(|part| part.is_open.store(false, Relaxed));
    }
}
