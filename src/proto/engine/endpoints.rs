//! How peers and ranks come, and how peers and groups are closed.

use super::Engine;
use crate::proto::closing::Closing;
use crate::proto::connection::Agreement;
use crate::proto::ids::{ConnId, Endpoint, GroupId, WaiterId};
use crate::proto::inbound::Filter;
use crate::proto::job::{Job, Lower, Membership};
use crate::proto::link::Links;
use crate::proto::wire::Leaving;
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// Adds the connection of a new `Peer`, whose link is ready, with one handle.
    pub fn add_peer(&mut self, address: String, agreement: Agreement) -> ConnId {
        self.start_heartbeats();
        self.peers.add(&mut self.conns, address, agreement)
    }

    /// The connection of the peer with this id, with one more handle to release; `None` if none was left.
    pub fn share_peer(&mut self, id: usize) -> Option<ConnId> {
        self.peers.share(id)
    }

    /// Releases a peer's handle, unless it is the last, and says whether it did.
    pub fn unshare_peer(&mut self, conn: ConnId) -> bool {
        self.peers.unshare(conn)
    }

    /// A stream of the plain messages of all peers has begun, or with `None` one has ended. While it exists, what it
    /// would take outlasts the peer that sent it.
    pub fn note_stream_of_all_peers(&mut self, filter: Option<Filter>) {
        self.peers.note_stream(filter);
    }

    /// Whether receives from any peer are in use.
    pub fn serves_all_peers(&self) -> bool {
        self.peers.has_interest()
    }

    /// This worker's rank, if it is part of a job.
    pub fn job_rank(&self) -> Option<u32> {
        self.job.as_ref().map(Job::rank)
    }

    pub fn check_no_job(&self) -> Result<()> {
        match self.job {
            None => Ok(()),
            Some(_) => {
                Err(Error::new(ErrorKind::InvalidInput, "this worker has joined a job already; clone its group"))
            }
        }
    }

    /// Makes this worker `rank` of a job of `size`. Returns the job's group, and the connection of this rank to itself,
    /// for which the caller supplies a link.
    pub fn start_job(&mut self, rank: usize, size: usize, max_message_bytes: u64) -> Result<(GroupId, ConnId)> {
        self.check_no_job()?;
        let (membership, own) =
            Membership::new(&mut self.conns, rank, size, max_message_bytes, self.limits.news_patience);
        let lower = &mut Lower { conns: &mut self.conns, inbound: &mut self.inbound };
        let (job, world) = Job::new(lower, membership, self.limits.close_timeout);
        self.job = Some(job);
        Ok((world, own))
    }

    /// The link to `job_rank` is ready. `None` means that it comes too late, and should be dropped.
    pub fn attach_rank(&mut self, job_rank: usize, max_message_bytes: u64) -> Option<ConnId> {
        self.start_heartbeats();
        self.with_job(|job, lower| job.attach(lower, job_rank as u32, max_message_bytes))
    }

    /// Nobody listens where `job_rank` did. `error` is for the case that it turns out not to have left in good order.
    pub fn rank_refused(&mut self, job_rank: usize, error: Error) {
        self.with_membership(|membership, conns| membership.on_refused(conns, job_rank as u32, error));
    }

    /// No link to `job_rank` can be made.
    pub fn rank_unreachable(&mut self, job_rank: usize, error: Error) {
        self.with_membership(|membership, conns| membership.on_unreachable(conns, job_rank as u32, error));
    }

    /// Ends the connections to all other ranks, made or not.
    pub fn abandon_job(&mut self, error: &Error) {
        self.with_job(|job, lower| job.abandon(lower, error));
    }

    /// Starts to close, unless that has happened.
    pub fn close(&mut self, links: &mut impl Links, endpoint: Endpoint) {
        match endpoint {
            Endpoint::Peer(conn) => self.peers.close(&mut self.conns, &mut self.inbound, links, conn),
            Endpoint::Group(id) => self.close_group(id),
        }
    }

    /// Declines the peer's calls that no stream has yielded, and closes once the others are answered.
    pub fn drain(&mut self, links: &mut impl Links, conn: ConnId) {
        self.peers.drain(&mut self.conns, &mut self.inbound, links, conn);
    }

    /// Whether nothing more can pass between this end and the peer.
    pub fn is_closed(&self, conn: ConnId) -> bool {
        self.peers.dead_end(&self.conns, conn).is_some()
    }

    pub fn close_group(&mut self, id: GroupId) {
        self.with_job(|job, lower| job.close(lower, id, Leaving::Closed));
    }

    /// A handle is gone. With the last, an open peer closes, and an open group counts this rank as lost.
    pub fn release(&mut self, links: &mut impl Links, endpoint: Endpoint) {
        match endpoint {
            Endpoint::Peer(conn) => self.peers.release(&mut self.conns, &mut self.inbound, links, conn),
            Endpoint::Group(id) => self.release_group(id),
        }
        self.inbound.serve(&mut self.conns);
    }

    pub fn release_group(&mut self, id: GroupId) {
        self.with_job(|job, lower| job.release(lower, id));
    }

    fn closing(&mut self, endpoint: Endpoint) -> Option<&mut Closing> {
        match endpoint {
            Endpoint::Peer(conn) => self.peers.closing(conn),
            Endpoint::Group(id) => self.job.as_mut().and_then(|job| job.closing(id)),
        }
    }

    /// The result of closing, once there is one.
    pub fn close_result(&mut self, endpoint: Endpoint) -> Option<Result<()>> {
        self.closing(endpoint)?.result().cloned()
    }

    /// Has `waiter` woken when the close ends.
    pub fn park_close(&mut self, endpoint: Endpoint, waiter: WaiterId) {
        match endpoint {
            Endpoint::Peer(conn) => self.peers.park_close(conn, waiter),
            Endpoint::Group(_) => self.closing(endpoint).expect("the group is closing").park(waiter),
        }
    }
}
