//! The loop: polls every link, feeds the engine, wakes tasks, spins, sleeps.
//!
//! | module | its job |
//! |---|---|
//! | `links` | all of a worker's links, hot and cold |
//! | `housekeeping` | the alarm, and giving memory back |
//! | `waiters` | the wakers of parked futures |
//! | `clients` | who each peer is, and the counts of the listeners |
//! | `core` | joins the engine to those; it is what the lock guards |
//! | `drive` | the lock, and who polls when |
//! | `blocking` | waiting for a future without a runtime |
//! | `forks` | what becomes of a worker in a forked child |
//! | `system`, `gate`, `listener`, `budget` | the kernel and tokio, as `drive` needs them |

mod blocking;
mod budget;
mod clients;
mod core;
mod drive;
mod forks;
mod gate;
mod housekeeping;
mod links;
mod listener;
mod system;
#[cfg(test)]
mod tests;
mod waiters;

use std::sync::Arc;

pub use self::core::{Core, segments};
pub use blocking::block_on;
pub use budget::poll_charge;
pub use clients::{Identity, NewPeer, Tally};
pub use drive::{Charged, Driven, Mutex, Poisoned};
pub use links::{Link, Terms};
pub use waiters::{Awaited, Operation};

use crate::config::Config;
use crate::proto::{ConnId, GroupId, wire::Version};
use crate::signals::spawn_without_signals;
use crate::{Error, ErrorKind, Result, Spin};
use clients::Clients;
use drive::{Drivers, Spinning};
use system::System;

/// All that a worker shares between its handles and its drivers.
pub type Reactor = drive::Shared<Core, System>;

impl From<Poisoned> for Error {
    #[cold]
    fn from(why: Poisoned) -> Error {
        if why == Poisoned::ByFork {
            return crate::fork::inherited();
        }
        let text = "the worker has stopped after an internal panic, and its connections are closed; make a new \
                    worker, and report the panic's message as a bug in tagwire";
        Error::new(ErrorKind::Io, text)
    }
}

impl Reactor {
    /// Starts the driver thread, which runs until [`Reactor::retire`].
    pub fn start(config: Config) -> Result<Arc<Reactor>> {
        let drivers = if config.driver_thread { Drivers::ThreadOnly } else { Drivers::TaskAndThread };
        Reactor::start_with(config, drivers)
    }

    /// A reactor with only two connections, which lead to each other. Whoever calls it does all its work.
    pub fn start_pair(mut config: Config) -> Result<(Arc<Reactor>, [ConnId; 2])> {
        (config.spin, config.heartbeat) = (Spin::Never, None);
        let terms = Terms { version: Version::V2, max_message_size: config.message_size_limit(false), views: false };
        let reactor = Reactor::start_with(config, Drivers::Callers)?;
        let conns = reactor.enter(|core| core.add_pair(terms))??;
        Ok((reactor, conns))
    }

    fn start_with(config: Config, drivers: Drivers) -> Result<Arc<Reactor>> {
        let core = Core::new(&config)?;
        let spinning = match config.spin {
            Spin::Auto => Spinning::WhereItPays,
            Spin::Never => Spinning::Never,
            Spin::Always => Spinning::Always,
        };
        let system =
            System::new(core.links.poller(), config).map_err(|cause| Error::io("cannot start a worker", cause))?;
        let reactor = Arc::new(Reactor::new(core, system, drivers, spinning));
        forks::register(&reactor);
        let driven = reactor.clone();
        spawn_without_signals("tagwire-driver", move || driven.run_thread())
            .map_err(|cause| Error::io("cannot start a worker's thread", cause))?;
        Ok(reactor)
    }

    pub fn config(&self) -> &Config {
        self.platform().config()
    }

    pub fn clients(&self) -> &Clients {
        &self.platform().clients
    }

    pub fn rdma_history(&self) -> &crate::verbs::History {
        &self.platform().rdma_history
    }

    pub fn add_peer(&self, peer: NewPeer) -> Result<ConnId> {
        tracing::debug!(
            peer = peer.label,
            transport = peer.link.transport().map(display),
            views = peer.terms.views,
            "connected"
        );
        self.enter_and_settle(|core| core.add_peer(peer))?
    }

    /// Makes this worker a rank of a job. `dial` is called with the lock held, at most once for each rank.
    pub fn start_job(&self, rank: usize, size: usize, dial: Box<dyn Fn(usize) + Send + Sync>) -> Result<GroupId> {
        let max_message_size = self.config().message_size_limit(true);
        self.enter_and_settle(|core| core.start_job(rank, size, max_message_size, dial))?
    }

    pub fn attach_rank(&self, rank: usize, link: Link, terms: Terms) {
        tracing::debug!(rank, transport = link.transport().map(display), "connected");
        self.notify(|core| core.attach_rank(rank, link, terms));
    }

    /// Nobody listens where `rank` did. `error` is for the case that it has not left in good order.
    pub fn rank_refused(&self, rank: usize, error: Error) {
        self.notify(|core| core.engine.rank_refused(rank, error));
    }

    /// No link to `rank` can be made. With `PeerLost`, the other ranks are told.
    pub fn rank_unreachable(&self, rank: usize, error: Error) {
        self.notify(|core| core.engine.rank_unreachable(rank, error));
    }

    /// As [`Reactor::enter_and_settle`], for news that a poisoned worker has no use for.
    pub fn notify(&self, call: impl FnOnce(&mut Core)) {
        let _ = self.enter_and_settle(call);
    }
}
