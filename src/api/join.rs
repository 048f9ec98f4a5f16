//! Joining a job, for the first time or again.
//!
//! Each attempt runs on its worker's set-up thread, so these futures need no particular executor.

use futures::FutureExt;
use futures::future::{select, try_join_all};

use super::{CollectiveFuture, Group, Worker};
use crate::bootstrap::Join;
use crate::proto::wire::MAX_JOB_SIZE;
use crate::setup::{address::random_name, thread::Task};
use crate::{Error, ErrorKind, Result};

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

/// Makes a job of `size` ranks in this process, for tests, and gives their groups in rank order. Each has a [`Worker`]
/// of its own, with the environment's settings; a launcher's variables play no part.
///
/// ```
/// # tagwire::block_on(async {
/// let ranks = tagwire::local_job(3).await?;
/// let sums = ranks.iter().map(|world| world.all_reduce(vec![world.rank()], tagwire::Op::Sum));
/// assert_eq!(futures::future::try_join_all(sums).await?, [[3]; 3]);
/// # Ok::<(), tagwire::Error>(()) }).unwrap();
/// ```
pub async fn local_job(size: usize) -> Result<Vec<Group>> {
    if !(1..=MAX_JOB_SIZE).contains(&size) {
        let text = format!("a job cannot have {size} ranks; it has 1 to {MAX_JOB_SIZE}");
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    let name = random_name()?;
    let start = |rank| {
        let worker = Worker::builder().rank(rank).size(size).root(format_args!("@{name}")).build()?;
        let join = Join::within_process(worker.reactor().config(), rank, size, &name);
        Ok(worker.join(async { Ok(join) }))
    };
    try_join_all((0..size).map(start).collect::<Result<Vec<_>>>()?).await
}

impl Worker {
    /// Joins the job that this process was started in, and returns the group of all its ranks.
    ///
    /// The innermost launcher describes the job: `tagwire run`, Open MPI, MPICH, `srun`, torchrun, a Kubernetes Indexed
    /// Job or LeaderWorkerSet, or `TAGWIRE_RANK`, `TAGWIRE_SIZE` and `TAGWIRE_ROOT` set by hand. With none of them, the
    /// group has one rank.
    ///
    /// It returns once every rank has joined. A worker joins once. A process with several workers joins them one after
    /// another, in the same order in every rank, and each gets a group of its own.
    ///
    /// In a process that takes a lost rank's place, it returns when the survivors [`rejoin`](Group::rejoin). There, and
    /// under `tagwire run --respawn`, a death only makes the join begin again, and the group may then belong to a new
    /// worker with this one's settings.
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
        let reactor = self.reactor().clone();
        self.clone().join(async move {
            reactor.lock()?.engine.check_no_job()?;
            Join::from_environment(reactor.config()).await
        })
    }

    /// Starts the first attempt at once. Later ones start when the future is polled.
    fn join<F>(mut self, join: F) -> impl Future<Output = Result<Group>> + Send + 'static + use<F>
    where
        F: Future<Output = Result<Join>> + Send + 'static,
    {
        let mut attempt = self.attempt(join);
        async move {
            loop {
                let (mut join, group) = attempt.await?;
                if let Some(Joined { group, confirmation }) = group {
                    match self.confirm(&join, confirmation).await {
                        Ok(()) => {
                            self.take_seat(group.id, join.into_seat());
                            return Ok(group);
                        }
                        Err(error) => join.survive(error)?,
                    }
                }
                if self.reactor().lock()?.engine.job_rank().is_some() {
                    self = self.sibling()?;
                }
                attempt = self.attempt(async { Ok(join) });
            }
        }
    }

    fn attempt(&self, join: impl Future<Output = Result<Join>> + Send + 'static) -> Task<(Join, Option<Joined>)> {
        let (owner, reactor) = (self.clone(), self.reactor().clone());
        self.setup().spawn(async move {
            let mut join = join.await?;
            let group = join.attempt(&reactor, |id| Group::new(owner, id)).await?;
            let confirmation = group.as_ref().filter(|_| join.needs_confirming()).map(Group::agree_on_absentees);
            Ok((join, group.map(|group| Joined { group, confirmation })))
        })
    }

    /// Gives all ranks of a new job the same answer to whether all of them have it.
    async fn confirm(&self, join: &Join, confirmation: Option<CollectiveFuture<Vec<usize>>>) -> Result<()> {
        let Some(confirmation) = confirmation else { return Ok(()) };
        let expiry = self.setup().spawn(join.expiry().map(Err));
        let absent = select(confirmation, expiry).await.factor_first().0?;
        let lost = |&rank| Error::new(ErrorKind::PeerLost, format!("rank {rank} was lost while the job was starting"));
        absent.first().map(lost).map_or(Ok(()), Err)
    }
}

/// What an attempt has made.
struct Joined {
    group: Group,
    /// The agreement that all ranks have the group, if one is needed. It runs whether or not it is awaited.
    confirmation: Option<CollectiveFuture<Vec<usize>>>,
}

impl Group {
    /// Makes the job whole again. It is an [agreement](Group#recovery) on who is lost, after which it waits, for up to the
    /// [join timeout](crate::Builder::join_timeout), until a restarted process has called [`init`] for each of those ranks
    /// and for any that die meanwhile. All of them then get a new group, with the old numbers.
    ///
    /// Call it on the job's own group, or on one that `rejoin` gave. The new group belongs to a new [`Worker`] with the
    /// old one's settings. The old group must still be closed, or dropped.
    ///
    /// # Errors
    ///
    /// Those of [`Worker::join_job`], and:
    ///
    /// | kind | cause |
    /// |---|---|
    /// | `InvalidInput` | this is another group, such as one from `split` or `shrink` |
    /// | `Unavailable` | a rank is lost, and no new process could find the job, as under `mpirun` without `TAGWIRE_ROOT` |
    /// | `Denied` | the job has gone on without this process |
    ///
    /// # Cancel safety
    /// After the agreement it goes on only while it is awaited. If it is dropped, the others wait for this rank's restart.
    pub fn rejoin(&self) -> impl Future<Output = Result<Group>> + Send + 'static + use<> {
        let worker = self.worker().clone();
        let agreement = worker.seat().filter(|(world, _)| *world == self.id).map(|_| self.agree_on_absentees());
        async move {
            let (Some(agreement), Some((_, seat))) = (agreement, worker.seat()) else {
                let text = "rejoin works only on the job's own group, from init or from an earlier rejoin";
                return Err(Error::new(ErrorKind::InvalidInput, text));
            };
            let join = seat.rejoin(worker.reactor().config(), &agreement.await?)?;
            worker.sibling()?.join(async { Ok(join) }).await
        }
    }

    /// How often the job had [rejoined](Group::rejoin) before this group was made. A process for which [`init`] gives more
    /// than 0 has taken a lost rank's place.
    pub fn generation(&self) -> u64 {
        self.worker().seat().map_or(0, |(_, seat)| seat.generation())
    }
}
