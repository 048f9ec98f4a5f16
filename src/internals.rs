//! What the `tagwire` command, the MPI layer and the tests need beyond the public interface. It promises nothing: any
//! release may change it.

pub use crate::api::forming::{Forming, ranks_on_this_host};
pub use crate::api::in_place::{BuiltIn, Exchange, ReductionKind, broadcast_in_place, exchange, reduce_in_place};
pub use crate::api::transfer::{Ending, Loans, Room, SendMode, Transfer, flush};
pub use crate::api::watch::{AnyOf, Watch, poll_links};
pub use crate::bootstrap::supervisor::Supervisor;
pub use crate::config::{SettingInForce, format_size, parse_size, parse_time};
pub use crate::error::remedy;
pub use crate::reactor::Mutex;
pub use crate::verbs::PortReport;
use crate::{Builder, IoDriver, Result, Transport, Worker, availability, tcp, verbs};

/// What this machine offers under the environment's settings.
#[derive(Debug)]
pub struct Survey {
    /// The most preferred first.
    pub transports: Vec<Status<Transport>>,
    pub io_drivers: Vec<Status<IoDriver>>,
    /// The ways in which long messages cross shared memory.
    pub copies: Vec<Status<&'static str>>,
    pub rdma_ports: Vec<PortReport>,
    pub settings: Vec<SettingInForce>,
}

/// Whether something can be used.
#[derive(Debug)]
pub struct Status<T> {
    pub name: T,
    /// Why it cannot, and what to do about it.
    pub problem: Option<String>,
}

/// Tries each transport and driver. Fails only on a bad setting.
pub fn survey() -> Result<Survey> {
    let config = Builder::default().resolve()?;
    let transports =
        Transport::BY_PREFERENCE.map(|name| Status { name, problem: availability::obstacle(&config, name) });
    let io_drivers = [IoDriver::Uring, IoDriver::Epoll].map(|name| {
        let problem = match (config.io, name) {
            (Some(chosen), _) if chosen != name => {
                Some(format!("TAGWIRE_IO is {chosen}; unset it, or set it to {name}"))
            }
            (_, IoDriver::Uring) => tcp::probe_uring().err().map(|cause| {
                format!(
                    "io_uring is refused: {cause}; epoll does the same work, or see the seccomp profile, the sysctl \
                     kernel.io_uring_disabled and ulimit -l"
                )
            }),
            (_, IoDriver::Epoll) => None,
        };
        Status { name, problem }
    });
    let [ring, read, write] = match availability::obstacle(&config, Transport::Shm) {
        None => {
            let [read, write] = availability::direct_copy_obstacles();
            [None, read, write]
        }
        problem => [problem.clone(), problem.clone(), problem],
    };
    let copies = [("ring", ring), ("direct", read), ("halves", write)];
    Ok(Survey {
        copies: copies.map(|(name, problem)| Status { name, problem }).into(),
        transports: transports.into(),
        io_drivers: io_drivers.into(),
        rdma_ports: verbs::survey(&config),
        settings: config.describe(),
    })
}

/// The eager limit under the environment's settings.
pub fn eager_limit() -> Result<usize> {
    Ok(Builder::default().resolve()?.eager_limit())
}

/// How often the worker has polled its links in vain.
pub fn spins(worker: &Worker) -> u64 {
    worker.reactor().lock_even_if_poisoned().spins()
}

/// Why a connection of the worker's first stayed on TCP although both its ends have RDMA.
pub fn rdma_fallback(worker: &Worker) -> Option<String> {
    worker.reactor().rdma_history().fallback.get().cloned()
}
