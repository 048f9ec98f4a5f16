//! Hands pool buffers to a trusted other end, which looks at them where they are.
//!
//! A region's descriptor goes over the link's socket, once, before the frame that first names the region. Whatever goes
//! wrong with that, the receiver declines, the message is copied, and the descriptor is sent again with the next.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use foldhash::HashMap;
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::memory::Payload;
use crate::memory::pool::{Borrowed, Lender, LoanId, Place, Pool, Region};
use crate::proto::wire::Remote;
use crate::transport::Jobs;

/// The most regions that one connection keeps mapped for later views.
const MAX_REGIONS: usize = 1024;
/// The most reads of the socket in search of a descriptor.
const MAX_READS: usize = 4096;
/// A `Remote`'s key is the region's id above these bits, and the number of the loan's flag in them.
const FLAG_BITS: u32 = 16;

/// What a trusted link knows of both ends' pools.
#[derive(Debug)]
pub struct Views {
    /// The other end, for logs.
    peer: Arc<str>,
    lender: Lender,
    /// Our regions that the other end has been sent, by id.
    shared: HashMap<u64, Weak<Region>>,
    /// By the id of the offer.
    registered: HashMap<u64, (Payload, Arc<Region>, LoanId)>,
    /// The other end's regions, by id.
    borrowed: HashMap<u64, Arc<Borrowed>>,
}

impl Views {
    pub fn new(pool: &Pool, peer: Arc<str>) -> Views {
        let (shared, registered, borrowed) = Default::default();
        Views { peer, lender: Lender::new(pool), shared, registered, borrowed }
    }

    /// The region that holds all of `payload`, if it may be viewed there.
    pub fn region_of(&self, payload: &Payload) -> Option<Arc<Region>> {
        let (run, len) = payload.first_run();
        (run.len() == len).then(|| self.lender.region_of(run)).flatten()
    }

    fn share(&mut self, socket: &UnixStream, region: &Arc<Region>) -> rustix::io::Result<()> {
        if self.shared.contains_key(&region.id()) {
            return Ok(());
        }
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [region.descriptor()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        retry_on_intr(|| net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, flags))?;
        self.shared.retain(|_, known| known.upgrade().is_some_and(|known| !known.is_retired()));
        self.shared.insert(region.id(), Arc::downgrade(region));
        Ok(())
    }

    /// Reads the doorbell, and maps the region that may come with it.
    pub fn read(&mut self, socket: &UnixStream, jobs: &mut Jobs) -> rustix::io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let read = retry_on_intr(|| net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0; 64])], &mut control, flags))?;
        for message in control.drain() {
            let RecvAncillaryMessage::ScmRights(descriptors) = message else { continue };
            for memfd in descriptors {
                self.borrowed.retain(|_, known| !known.is_retired());
                if self.borrowed.len() >= MAX_REGIONS {
                    self.borrowed.clear();
                }
                match Borrowed::open(memfd.as_fd()) {
                    Ok(region) => drop(self.borrowed.insert(region.id(), Arc::new(region))),
                    Err(cause) => {
                        jobs.log_fallback(&self.peer, cause, "cannot map its pool, so its buffers are copied")
                    }
                }
            }
        }
        Ok(read.bytes)
    }

    pub fn register(
        &mut self,
        socket: &UnixStream,
        jobs: &mut Jobs,
        id: u64,
        region: Arc<Region>,
        payload: Payload,
    ) -> Result<Remote, Payload> {
        if let Err(cause) = self.share(socket, &region) {
            jobs.log_fallback(&self.peer, cause.into(), "cannot pass on the pool's descriptor, so a buffer is copied");
            return Err(payload);
        }
        let Some((loan, Place { flag, offset })) = self.lender.lend(&region, payload.run_at(0)) else {
            return Err(payload);
        };
        let remote = Remote { address: offset as u64, key: region.id() << FLAG_BITS | flag as u64 };
        self.registered.insert(id, (payload, region, loan));
        Ok(remote)
    }

    pub fn deregister(&mut self, id: u64, taken: bool) -> Option<Payload> {
        let (payload, region, loan) = self.registered.remove(&id)?;
        if !taken {
            region.recall(loan);
            self.shared.remove(&region.id());
        }
        Some(payload)
    }

    /// Their blocks stay lent, since the other end may have made its views.
    pub fn take_registered(&mut self) -> Vec<Payload> {
        self.registered.drain().map(|(_, (payload, ..))| payload).collect()
    }

    /// The caller must keep the link hot afterwards, since this may swallow a ring of the doorbell.
    pub fn view(&mut self, socket: &UnixStream, jobs: &mut Jobs, at: Remote, len: usize) -> Option<Bytes> {
        let place = Place { flag: (at.key % (1 << FLAG_BITS)) as usize, offset: at.address.try_into().ok()? };
        // A mapping would keep what a lost borrower of the region has left there.
        self.borrowed.retain(|_, known| !known.is_retired());
        for _ in 0..MAX_READS {
            if let Some(region) = self.borrowed.get(&(at.key >> FLAG_BITS)) {
                return region.view(place, len);
            }
            self.read(socket, jobs).ok().filter(|&count| count > 0)?;
        }
        None
    }
}
