//! The real kernel and the real tokio, as the drivers see them.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::runtime::{self, Handle};
use tokio::sync::Notify;
use tokio::task::coop::RestoreOnPending;

use super::clients::Clients;
use super::drive::{Adopted, Executor, Kernel, Woken};
use super::gate::Gate;
use super::listener::Listener;
use super::{blocking, budget};
use crate::config::Config;
use crate::transport::Poller;
use crate::verbs;

/// What a worker can reach without its lock.
#[derive(Debug)]
pub struct System {
    gate: Gate,
    rouse: Arc<Notify>,
    born: Instant,
    config: Config,
    pub(super) clients: Clients,
    pub(super) rdma_history: verbs::History,
}

impl System {
    pub fn new(poller: &Poller, config: Config) -> io::Result<System> {
        Ok(System {
            gate: Gate::new(poller)?,
            rouse: Arc::default(),
            born: Instant::now(),
            config,
            clients: Clients::default(),
            rdma_history: verbs::History::default(),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }
}

impl Kernel for System {
    fn now(&self) -> Duration {
        self.born.elapsed()
    }

    fn system_call_time(&self) -> Duration {
        let time_a_call = |_| {
            let start = Instant::now();
            std::hint::black_box(rustix::process::getppid());
            start.elapsed()
        };
        (0..8).map(time_a_call).min().unwrap_or_default()
    }

    fn yield_core(&self) {
        std::thread::yield_now();
    }

    fn preemptions(&self) -> u64 {
        // SAFETY: all zeros is a valid `rusage`, and the call writes only to it.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        usage.ru_nivcsw as u64
    }

    fn wait_at_gate(&self) -> Woken {
        self.gate.wait()
    }

    fn open_gate(&self) {
        self.gate.open();
    }

    fn has_link_event(&self) -> bool {
        self.gate.has_link_event()
    }

    fn kick(&self) {
        self.gate.kick();
    }

    fn set_watchdog(&self, after: Duration) {
        self.gate.set_watchdog(after);
    }
}

impl Executor for System {
    type Runtime = Handle;
    type RuntimeId = runtime::Id;
    type Charge = RestoreOnPending;
    type Listener = Listener;

    fn current_runtime() -> Option<Handle> {
        Handle::try_current().ok()
    }

    fn runtime_id(runtime: &Handle) -> runtime::Id {
        runtime.id()
    }

    fn spawn(runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) {
        runtime.spawn(task);
    }

    fn listener(&self) -> Option<Listener> {
        Listener::new(self.gate.poller(), self.rouse.clone()).ok()
    }

    fn rouse_listener(&self) {
        self.rouse.notify_one();
    }

    fn yield_now() -> impl Future<Output = ()> + Send {
        tokio::task::yield_now()
    }

    #[inline]
    fn poll_budget(cx: &mut Context<'_>) -> Poll<RestoreOnPending> {
        budget::poll_reserve(cx)
    }

    #[inline]
    fn spend(charge: RestoreOnPending) {
        charge.made_progress();
    }

    fn exhaust_budget() -> bool {
        budget::exhaust()
    }

    fn reschedule(cx: &mut Context<'_>) {
        budget::reschedule(cx);
    }

    fn adopt<W: Adopted + 'static>(worker: &Arc<W>) -> bool {
        blocking::adopt(worker)
    }
}
