//! The ways in which a worker comes by connections: listening, connecting and joining a job.
//!
//! The work is done on the worker's set-up thread, so these futures need no particular executor.

use super::{Group, Listener, Peer, Worker};
use crate::{Result, bootstrap, setup::peers};

/// Joins the job that this process was started in, on a new [`Worker`] with the environment's settings.
///
/// A process that was started alone gets a group of one. This is short for `Worker::new()?.join_job().await`; see
/// [`Worker::join_job`] for the launchers, errors and cancel safety.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> tagwire::Result<()> {
/// let world = tagwire::init().await?;
/// println!("rank {} of {}", world.rank(), world.size());
/// world.close().await
/// # }
/// ```
pub async fn init() -> Result<Group> {
    Worker::new()?.join_job().await
}

impl Worker {
    /// Listens for peers at `host:port`. Port 0 takes a free one.
    ///
    /// If the worker has a [secret](crate::Builder::secret), only its holders are admitted; otherwise anybody is who
    /// can reach the port. Traffic is not encrypted.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a malformed address, `Unavailable` for a name that does not resolve, and `Io` if the address
    /// is taken or is not this machine's.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing listening.
    pub fn listen(&self, address: impl ToString) -> impl Future<Output = Result<Listener>> + Send + 'static {
        let worker = self.clone();
        let task = self.setup().spawn(peers::listen(self.reactor().clone(), address.to_string()));
        async move { task.await.map(|listening| Listener::new(worker, listening)) }
    }

    /// Connects to the [`Listener`] at `host:port`, over the best transport that both ends have.
    ///
    /// # Errors
    ///
    /// | kind | cause |
    /// |---|---|
    /// | `InvalidInput` | the address is malformed |
    /// | `Io` | nobody listens there; the call does not wait for a listener to appear |
    /// | `TimedOut` | there is no answer within the peer timeout |
    /// | `Denied` | the two ends do not have the same secret |
    /// | `Protocol` | the other end is not a tagwire listener, or speaks another version |
    /// | `Unavailable` | the name does not resolve, or no transport suits both ends; the text says why for each |
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt. The listener may still accept a peer, and finds it gone.
    pub fn connect(&self, address: impl ToString) -> impl Future<Output = Result<Peer>> + Send + 'static {
        let worker = self.clone();
        let task = self.setup().spawn(peers::connect(self.reactor().clone(), address.to_string()));
        async move { task.await.map(|connection| Peer::new(worker, connection.claim())) }
    }

    /// Joins the job that this process was started in, and returns the group of all its ranks.
    ///
    /// The innermost launcher describes the job: `tagwire run`, Open MPI, MPICH, `srun`, torchrun, a Kubernetes Indexed
    /// Job or LeaderWorkerSet, or `TAGWIRE_RANK`, `TAGWIRE_SIZE` and `TAGWIRE_ROOT` set by hand. With none of them, the
    /// group has one rank.
    ///
    /// It returns once every rank has joined. A worker joins once. A process with several workers joins them one after
    /// another, in the same order in every rank, and each gets a group of its own.
    ///
    /// # Errors
    ///
    /// | kind | cause |
    /// |---|---|
    /// | `Config` | the environment makes this one of several ranks but lacks something, or ranks contradict each other |
    /// | `TimedOut` | some ranks did not turn up within the join timeout; the text lists them |
    /// | `PeerLost` | a rank died or could not be reached while the job was starting |
    /// | `Denied` | this rank's secret is not rank 0's |
    /// | `Unavailable` | two ranks have no transport in common |
    ///
    /// # Cancel safety
    ///
    /// Dropping the future makes this rank count as lost, and the others fail to join.
    pub fn join_job(&self) -> impl Future<Output = Result<Group>> + Send + 'static + use<> {
        let (worker, owner) = (self.clone(), self.clone());
        let task = self.setup().spawn(bootstrap::join(self.reactor().clone(), |id| Group::new(owner, id)));
        async move {
            let group = task.await;
            // Held until now, so that a failed join does not end the set-up thread before it has reported why.
            drop(worker);
            group
        }
    }
}
