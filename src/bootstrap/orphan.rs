//! Notices the death of a launcher that would leave its ranks running, as Open MPI's and torchrun do when killed.

use std::{fs, os::fd::OwnedFd, sync::Arc};

use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use tokio::io::Interest;

use crate::{Error, ErrorKind, reactor::Reactor, setup::socket::register};

/// Variables that such a launcher gives its ranks, the innermost launcher's first.
const MARKS: [&str; 2] = ["TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK"];

pub(super) struct Launcher {
    pid: Pid,
    pidfd: OwnedFd,
}

impl Launcher {
    /// The nearest ancestor that lacks the launcher's mark: those that have it are wrappers, such as shell scripts.
    /// `None` under other launchers, and where the launcher is out of sight, as from inside a container.
    pub fn find() -> Option<Launcher> {
        let mark = format!("{}=", MARKS.into_iter().find(|name| std::env::var_os(name).is_some())?);
        let has_mark = |pid: Pid| {
            let variables = fs::read(format!("/proc/{}/environ", pid.as_raw_pid())).unwrap_or_default();
            variables.split(|&byte| byte == 0).any(|variable| variable.starts_with(mark.as_bytes()))
        };
        let mut lineage = std::iter::successors(Some(getpid()), |&pid| parent_of(pid));
        let pid = lineage.find(|&pid| !has_mark(pid)).filter(|&pid| pid != getpid())?;
        Some(Launcher { pid, pidfd: pidfd_open(pid, PidfdFlags::empty()).ok()? })
    }

    /// Fails all that needs another rank once the launcher has ended. Ending the process is left to the program.
    pub async fn watch(self, reactor: Arc<Reactor>) -> std::io::Result<()> {
        register(self.pidfd)?.ready(Interest::READABLE).await?.retain_ready();
        let text = format!("the job's launcher (process {}) has died", self.pid.as_raw_pid());
        reactor.notify(|core| core.engine.abandon_job(&Error::new(ErrorKind::PeerLost, text)));
        Ok(())
    }
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_pid())).ok()?;
    Pid::from_raw(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?)
}
