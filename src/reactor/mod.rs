//! The loop: polls every link, feeds the engine, wakes tasks, spins, sleeps.
//!
//! A worker is one lock around a [`Core`]. Three parties drive it:
//! - the future that waits (`wait`), which spins briefly, so a hot exchange meets no waker, scheduler or system call;
//! - the driver task (`task`), which takes over on the caller's tokio runtime, and ends by arming the links;
//! - the driver thread (`thread`), which sleeps on the armed links, and steps in when neither of the others runs.
//!
//! Invariant: whenever the lock is free, either all links are armed or one of the three is bound to come
//! (`attention`). Wakers and payload destructors run only after unlocking.

mod attention;
mod core;
mod links;
mod outlet;
mod pace;
mod poller;
mod rdma;
mod sharing;
mod sockets;
mod task;
mod thread;
mod wait;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

pub use self::core::Core;
pub use links::Link;
pub use thread::spawn_without_signals;
pub use wait::Wait;

use crate::collectives::Chore;
use crate::config::Config;
use crate::proto::{ConnId, Deferred, ScopeId};
use crate::{Error, Result};
use poller::Gate;

/// What the two ends of a connection have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub max_message_size: u64,
    /// Pool buffers may be handed over as views.
    pub views: bool,
}

/// All that a worker shares between its handles and its drivers.
#[derive(Debug)]
pub struct Reactor {
    /// Not the standard one, whose guard carries poisoning and does not fit a register.
    core: Mutex<Core>,
    /// Threads that wait for the lock. A spinner gives it up for them.
    contenders: AtomicU32,
    /// Grows while somebody polls the links, which the watchdog sees without the lock.
    ticks: AtomicU64,
    /// Never more than the links' own count of flushes.
    flushes: AtomicU64,
    gate: Gate,
    config: Config,
}

impl Reactor {
    /// Starts the driver thread, which runs until [`Reactor::retire`].
    pub fn start(config: Config) -> Result<Arc<Reactor>> {
        let core = Core::new(&config)?;
        let gate = Gate::new(core.links.poller()).map_err(|cause| Error::io("cannot start a worker", cause))?;
        let reactor = Reactor {
            core: Mutex::new(core),
            contenders: AtomicU32::new(0),
            ticks: AtomicU64::new(0),
            flushes: AtomicU64::new(0),
            gate,
            config,
        };
        let reactor = Arc::new(reactor);
        thread::spawn(reactor.clone()).map_err(|cause| Error::io("cannot start a worker's thread", cause))?;
        Ok(reactor)
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// How many flushes are known to be complete.
    #[inline]
    pub fn flushes(&self) -> u64 {
        // Pairs with the release in `wait_for`.
        self.flushes.load(std::sync::atomic::Ordering::Acquire)
    }

    /// Locks without handing over afterwards: for the drivers, and for calls that only look.
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        Locked(Some(self.core.try_lock().unwrap_or_else(|| self.contend())), self)
    }

    #[cold]
    fn contend(&self) -> MutexGuard<'_, Core> {
        self.contenders.fetch_add(1, Relaxed);
        let core = self.core.lock();
        self.contenders.fetch_sub(1, Relaxed);
        core
    }

    /// For a driver that has just unlocked, and would be back at once: lets those who wait have the lock first. It is
    /// not fair, and a thread on the same core would never get it.
    fn make_way(&self) {
        for _ in 0..64 {
            if self.contenders.load(Relaxed) == 0 {
                return;
            }
            std::thread::yield_now();
        }
    }

    /// Runs a user's call on the core, and sees that what it leaves undone gets done.
    #[inline]
    pub fn enter<T>(self: &Arc<Self>, call: impl FnOnce(&mut Core) -> T) -> T {
        let mut core = self.lock();
        let result = call(&mut core);
        self.leave(core, false);
        result
    }

    /// As [`Reactor::enter`], but sends what can be sent before it returns, and relies on no runtime: the caller may be
    /// the set-up thread, or a process that is about to end.
    pub fn enter_and_settle<T>(&self, call: impl FnOnce(&mut Core) -> T) -> T {
        let mut core = self.lock();
        let result = call(&mut core);
        core.settle();
        if !core.attention.is_watched() {
            self.rest_or_kick(&mut core);
        }
        result
    }

    /// Adds the connection of a new `Peer`.
    pub fn add_peer(&self, link: Link, terms: Terms, label: String) -> Result<ConnId> {
        self.enter_and_settle(|core| core.add_peer(link, terms, label))
    }

    /// Makes this worker a rank of a job. `dial` is called with the lock held, at most once for each rank.
    pub fn start_job(&self, rank: usize, size: usize, dial: Box<dyn Fn(usize) + Send + Sync>) -> Result<ScopeId> {
        let max_message_size = self.config.message_size_limit(true);
        self.enter_and_settle(|core| core.start_job(rank, size, max_message_size, dial))
    }

    pub fn attach_rank(&self, rank: usize, link: Link, terms: Terms) {
        self.enter_and_settle(|core| core.attach_rank(rank, link, terms));
    }

    /// Nobody listens where `rank` did.
    pub fn rank_absent(&self, rank: usize) {
        self.enter_and_settle(|core| core.engine.rank_absent(rank));
    }

    /// No link to `rank` can be made. With `PeerLost`, the other ranks are told.
    pub fn rank_unreachable(&self, rank: usize, error: Error) {
        self.enter_and_settle(|core| core.engine.rank_unreachable(rank, error));
    }

    /// The last handle is gone: the driver thread ends, and drops the links, once all closes have.
    pub fn retire(&self) {
        self.lock().attention.retiring = true;
        self.gate.kick();
    }
}

/// The locked core. Dropping it unlocks, and then runs the deferred work.
#[derive(Debug)]
pub struct Locked<'a>(Option<MutexGuard<'a, Core>>, &'a Reactor);

impl Deref for Locked<'_> {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        self.0.as_ref().expect("locked until dropped")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Core {
        self.0.as_mut().expect("locked until dropped")
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(core) = self.0.take_if(|core| core.has_deferred()) {
            if core.runner.chores.is_empty() {
                unlock_and_run_deferred(core)
            } else {
                self.1.unlock_and_run_chores(core)
            }
        }
    }
}

impl Reactor {
    /// Runs the collectives' share of users' code, and carries on with the calls that were waiting for it.
    #[cold]
    fn unlock_and_run_chores<'a>(&'a self, mut core: MutexGuard<'a, Core>) {
        loop {
            let chores = std::mem::take(&mut core.runner.chores);
            unlock_and_run_deferred(core);
            let computed: Vec<_> = chores.into_iter().filter_map(Chore::run).collect();
            if computed.is_empty() {
                return;
            }
            core = self.contend();
            let Core { runner, engine, links, .. } = &mut *core;
            computed.into_iter().for_each(|computed| runner.resume(engine, links, computed));
            core.push();
            if !core.attention.is_watched() {
                self.rest_or_kick(&mut core);
            }
        }
    }
}

fn unlock_and_run_deferred(mut core: MutexGuard<'_, Core>) {
    thread_local! {
        /// Swapped with the engine's list, so that neither is allocated anew.
        static SPARE: std::cell::Cell<Vec<Deferred>> = const { std::cell::Cell::new(Vec::new()) };
    }
    let spare = SPARE.try_with(|spare| spare.take()).unwrap_or_default();
    let mut deferred = std::mem::replace(&mut core.engine.outbox.deferred, spare);
    drop(core);
    deferred.drain(..).for_each(Deferred::run);
    let _ = SPARE.try_with(|spare| spare.set(deferred));
}
