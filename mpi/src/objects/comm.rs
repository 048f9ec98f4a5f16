//! Communicators. Each has one group of tagwire's. That of an intercommunicator holds both sides, one after the other.

use std::ops::Range;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use tagwire::{Envelope, Group, Source};

use super::attribute::Attributes;
use super::buffered::SendBuffer;
use super::errhandler::{Errhandler, Reporter, Subject};
use super::group::Members;
use super::handle::{Handle, Object, Ref, Table};
use super::topology::Topology;
use crate::abi::{self, Status};
use crate::error::Result;
use crate::job::{self, Channel};
use crate::progress::block_on;

pub type Comm = Ref<Communicator>;
pub type CommHandle = Handle<Communicator>;

/// The other side of an intercommunicator.
#[derive(Clone)]
pub struct Remote {
    pub members: Members,
    /// The place of its rank 0 in tagwire's group: 0, or else the size of this side.
    pub first: usize,
}

pub struct Communicator {
    /// Empty until an `MPI_Comm_idup` has ended.
    channel: OnceLock<Channel>,
    /// What error handlers are told.
    handle: AtomicI32,
    pub local: Members,
    pub rank: usize,
    pub remote: Option<Remote>,
    pub topology: Option<Arc<Topology>>,
    pub errhandler: Errhandler,
    pub name: Mutex<String>,
    pub attributes: Attributes,
    pub send_buffer: SendBuffer,
}

impl Object for Communicator {
    const NULL: i32 = abi::COMM_NULL;

    fn table() -> &'static Table<Arc<Communicator>> {
        static TABLE: Table<Arc<Communicator>> = Table::new(abi::prefix::COMM, "communicator", abi::ERR_COMM);
        &TABLE
    }

    #[inline]
    fn predefined(handle: i32) -> Result<Option<&'static Communicator>> {
        let job = job::get()?;
        Ok(match handle {
            abi::COMM_WORLD => Some(&job.world),
            abi::COMM_SELF => Some(&job.alone),
            _ => None,
        })
    }
}

impl Communicator {
    fn new(local: Members, rank: usize, remote: Option<Remote>, errhandler: i32) -> Communicator {
        let (channel, topology, name, attributes, send_buffer) = Default::default();
        let (handle, errhandler) = (abi::COMM_NULL.into(), Errhandler::new(errhandler));
        Communicator { channel, handle, local, rank, remote, topology, errhandler, name, attributes, send_buffer }
    }

    pub fn predefined(handle: i32, name: &str, members: Members, group: Group) -> Communicator {
        let comm = Communicator::new(members, group.rank(), None, abi::ERRORS_ARE_FATAL);
        Communicator {
            channel: Channel::from(group).into(),
            handle: handle.into(),
            name: name.to_owned().into(),
            ..comm
        }
    }

    /// One that is made from this one, and so inherits its error handler.
    pub fn derive(&self, channel: Channel, local: Members, remote: Option<Remote>) -> Communicator {
        let before = remote.as_ref().filter(|remote| remote.first == 0).map_or(0, |remote| remote.members.len());
        let comm = Communicator::new(local, channel.rank() - before, remote, self.errhandler.get());
        Communicator { channel: channel.into(), ..comm }
    }

    /// One of the same ranks and topology, which is of no use before [`Communicator::open`].
    pub fn alike(&self) -> Communicator {
        let comm = Communicator::new(self.local.clone(), self.rank, self.remote.clone(), self.errhandler.get());
        Communicator { topology: self.topology.clone(), handle: self.handle().into(), ..comm }
    }

    pub fn open(&self, group: Group) {
        self.channel.get_or_init(|| group.into());
    }

    /// A duplicate for the library's own traffic. This is collective.
    pub fn private_copy(&self) -> Result<Comm> {
        let copy = self.alike();
        copy.open(block_on(self.group()?.duplicate())?);
        Ok(Ref::Made(copy.into()))
    }

    /// Gives it a handle, or none the null handle.
    pub fn publish(comm: Option<Communicator>) -> Result<CommHandle> {
        let Some(comm) = comm else { return Ok(Handle::NULL) };
        let handle = Handle::register(comm)?;
        handle.get()?.handle.store(handle.0, Relaxed);
        Ok(handle)
    }

    pub fn handle(&self) -> i32 {
        self.handle.load(Relaxed)
    }

    pub fn reporter(&self) -> Reporter {
        Reporter { handler: self.errhandler.get(), subject: Subject::Comm(self.handle()) }
    }

    #[inline]
    pub fn group(&self) -> Result<&Group> {
        let channel = self.channel.get();
        Ok(channel
            .ok_or_else(|| error!(ERR_COMM, "the MPI_Comm_idup that makes this communicator has not completed"))?)
    }

    pub fn size(&self) -> usize {
        self.local.len()
    }

    pub fn require_intra(&self) -> Result<()> {
        ensure!(self.remote.is_none(), ERR_COMM, "this call does not take an intercommunicator");
        Ok(())
    }

    pub fn require_inter(&self) -> Result<&Remote> {
        self.remote.as_ref().ok_or_else(|| error!(ERR_COMM, "this call needs an intercommunicator"))
    }

    /// The places in tagwire's group of the ranks that the program's calls can name.
    #[inline]
    pub fn peers(&self) -> Range<usize> {
        self.remote.as_ref().map_or(0..self.size(), |remote| remote.first..remote.first + remote.members.len())
    }

    /// Those of this side.
    pub fn own_side(&self) -> Range<usize> {
        let first = self.remote.as_ref().filter(|remote| remote.first == 0).map_or(0, |remote| remote.members.len());
        first..first + self.size()
    }

    /// The place of `rank` in tagwire's group; `None` for `MPI_PROC_NULL`.
    #[inline]
    pub fn peer(&self, rank: i32) -> Result<Option<usize>> {
        let peers = self.peers();
        match usize::try_from(rank) {
            Ok(rank) if rank < peers.len() => Ok(Some(peers.start + rank)),
            _ if rank == abi::PROC_NULL => Ok(None),
            _ => Err(error!(ERR_RANK, "the rank is {rank}, but the communicator has ranks 0 to {}", peers.len() - 1)),
        }
    }

    #[inline]
    pub fn source(&self, rank: i32) -> Result<Option<Source>> {
        if rank == abi::ANY_SOURCE { Ok(Some(Source::Any)) } else { Ok(self.peer(rank)?.map(Source::Rank)) }
    }

    #[inline]
    pub fn status_of(&self, envelope: Envelope) -> Status {
        Status::new((envelope.source() - self.peers().start) as i32, envelope.tag() as i32, envelope.len() as u64)
    }
}
