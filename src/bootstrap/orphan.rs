//! Notices the death of a launcher that would leave its ranks running, as Open MPI's and torchrun do when killed.

use std::{fs, os::fd::OwnedFd, sync::Arc};

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::Interest;

use super::ancestors::Ancestor;
use crate::{Error, ErrorKind, reactor::Reactor, setup::socket::register};

/// Variables that such a launcher gives its ranks.
const MARKS: [&str; 2] = ["TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK"];

pub(super) struct Launcher {
    pid: Pid,
    pidfd: OwnedFd,
}

impl Launcher {
    /// The nearest ancestor that lacks one of this process's marks. Those that have them all are wrappers, such as
    /// shell scripts. `None` under other launchers, and where the launcher is out of sight, as from inside a container.
    pub fn find(ancestors: &[Ancestor]) -> Option<Launcher> {
        // A variable that the process has set for itself is not in this file.
        let own = fs::read("/proc/self/environ").unwrap_or_default();
        let is_own = |mark: &&str| own.split(|&byte| byte == 0).any(|it| it.starts_with(format!("{mark}=").as_bytes()));
        let marks: Vec<_> = MARKS.into_iter().filter(is_own).collect();
        let pid = ancestors.iter().find(|it| marks.iter().any(|&mark| !it.variables.contains_key(mark)))?.pid;
        Some(Launcher { pid, pidfd: pidfd_open(pid, PidfdFlags::empty()).ok()? })
    }

    /// Fails all that needs another rank once the launcher has ended. Ending the process is left to the program.
    pub async fn watch(self: Arc<Launcher>, reactor: Arc<Reactor>) -> std::io::Result<()> {
        register(self.pidfd.try_clone()?)?.ready(Interest::READABLE).await?.retain_ready();
        let text = format!("the job's launcher (process {}) has died", self.pid.as_raw_pid());
        reactor.notify(|core| core.engine.abandon_job(&Error::new(ErrorKind::PeerLost, text)));
        Ok(())
    }
}
