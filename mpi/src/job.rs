//! This process's place in the job, from `MPI_Init` to `MPI_Finalize`.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use slab::Slab;
use tagwire::internals::{Forming, Watch, ranks_on_this_host};
use tagwire::{CloseFuture, Group, Worker};

use crate::error::Result;
use crate::objects::comm::Communicator;
use crate::objects::group::Members;
use crate::{abi, lock, progress};

pub struct Job {
    pub world: Communicator,
    pub alone: Communicator,
    pub main_thread: ThreadId,
    pub thread_level: i32,
    /// Whether this host runs more ranks than this process has cores.
    pub is_crowded: bool,
}

static JOB: OnceLock<Job> = OnceLock::new();
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

/// The job, even after `MPI_Finalize`.
pub fn joined() -> Option<&'static Job> {
    JOB.get()
}

pub fn is_finalized() -> bool {
    IS_FINALIZED.load(Relaxed)
}

#[inline]
pub fn get() -> Result<&'static Job> {
    ensure!(!is_finalized(), ERR_OTHER, "MPI_Finalize has been called");
    joined().ok_or_else(|| error!(ERR_OTHER, "MPI_Init has not been called"))
}

pub fn join(thread_level: i32) -> Result<()> {
    ensure!(joined().is_none(), ERR_OTHER, "MPI has been initialized before");
    // A rank may free a communicator any time before the others do.
    let worker = Worker::builder().close_timeout(Duration::MAX).build()?;
    let world = progress::block_on(worker.join_job())?;
    let alone = Forming::begin(&world, world.rank() as u32, 0)?.open(&[world.rank()])?;
    let job = Job {
        is_crowded: thread::available_parallelism().is_ok_and(|cores| ranks_on_this_host(&world).len() > cores.get()),
        alone: Communicator::predefined(abi::COMM_SELF, "MPI_COMM_SELF", Members::from_iter([world.rank()]), alone),
        world: Communicator::predefined(abi::COMM_WORLD, "MPI_COMM_WORLD", (0..world.size()).collect(), world),
        main_thread: thread::current().id(),
        thread_level,
    };
    JOB.set(job).map_err(|_| error!(ERR_OTHER, "another thread has initialized MPI meanwhile"))
}

/// Closes every group. Call this once all ranks are known to be doing the same, or to have failed.
pub fn leave() {
    IS_FINALIZED.store(true, Relaxed);
    let Groups { open, mut closing } = std::mem::take(&mut *lock(&GROUPS));
    closing.extend(open.iter().map(|(_, group)| close_after_all(group)));
    // Whatever went wrong in a group has been reported by the call that it failed.
    closing.into_iter().for_each(|close| _ = progress::block_on(close));
}

#[derive(Default)]
struct Groups {
    open: Slab<Group>,
    closing: Vec<CloseFuture>,
}

static GROUPS: Mutex<Groups> = Mutex::new(Groups { open: Slab::new(), closing: Vec::new() });

/// A close fails the other ranks' pending receives from this one, which MPI lets them keep and cancel later. So it
/// follows a barrier, and is seen only when every rank has let go of the group.
fn close_after_all(group: &Group) -> CloseFuture {
    drop(group.barrier());
    group.close()
}

/// A group of tagwire's that is closed when it is dropped, or else by `MPI_Finalize`.
pub struct Channel {
    group: Group,
    key: usize,
}

impl From<Group> for Channel {
    fn from(group: Group) -> Channel {
        Channel { key: lock(&GROUPS).open.insert(group.clone()), group }
    }
}

impl Deref for Channel {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.group
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let mut groups = lock(&GROUPS);
        if groups.open.try_remove(self.key).is_some() {
            if groups.closing.len().is_power_of_two() {
                groups.closing.retain_mut(|close| Watch::close(close).is_some());
            }
            groups.closing.push(close_after_all(&self.group));
        }
    }
}
