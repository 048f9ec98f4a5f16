//! What each launcher's environment variables say.

use std::os::fd::RawFd;

use super::wrong;
use crate::{Result, bootstrap::ancestors::Ancestor, proto::wire::MAX_JOB_SIZE};

/// Slurm numbers its own steps from here up: a batch script's, and that of `salloc`'s shell.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Launcher {
    /// Or anything else that sets `RANK`, `WORLD_SIZE` and `MASTER_ADDR`, such as a training pod.
    Torchrun,
    Pmi,
    Pmix,
    OpenMpiWithoutPmix,
    PmiOverPort,
    Slurm,
    IndexedJob,
    PmiRankOnly,
    TorchRankOnly,
    LeaderWorkerSet,
}

/// What one launcher says of this process.
pub(super) struct Found {
    /// The launcher and the variable that gave it away, for messages.
    pub evidence: String,
    pub rank: usize,
    pub size: Option<usize>,
    pub way: Way,
    /// The launcher's name for the job: the same in all its ranks, and different in other jobs.
    pub job: Option<String>,
}

/// How a launcher's ranks find each other.
pub(super) enum Way {
    Unknown,
    Pmi(RawFd),
    Pmix,
    /// All ranks share a machine.
    OneMachine,
    /// Rank 0 should be on `host`. `spread` says that other ranks are known to be elsewhere.
    Host {
        host: String,
        spread: bool,
    },
}

/// This process's variables, and the processes from which it may have inherited them.
#[derive(Clone, Copy)]
pub(in crate::bootstrap) struct Environment<'a> {
    pub variables: &'a dyn Fn(&str) -> Option<String>,
    pub ancestors: &'a [Ancestor],
}

impl Launcher {
    /// The variables that the launcher sets anew for each process or job that it starts.
    pub fn signature(self) -> &'static [&'static str] {
        match self {
            Launcher::Torchrun | Launcher::TorchRankOnly => &["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"],
            Launcher::Pmi | Launcher::PmiRankOnly => &["PMI_FD", "PMI_RANK", "PMI_SIZE"],
            Launcher::Pmix => &["PMIX_RANK", "PMIX_NAMESPACE"],
            Launcher::OpenMpiWithoutPmix => &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            Launcher::PmiOverPort => &["PMI_PORT", "PMI_ID"],
            // Not SLURM_PROCID, which scripts under other launchers set for the sake of programs that expect Slurm.
            Launcher::Slurm => &["SLURM_JOB_ID", "SLURM_STEP_ID"],
            Launcher::IndexedJob => &["JOB_COMPLETION_INDEX"],
            Launcher::LeaderWorkerSet => &["LWS_LEADER_ADDRESS", "LWS_WORKER_INDEX"],
        }
    }
}

impl<'a> Environment<'a> {
    /// Whether the launcher's variables are set, and describe this process as one of its ranks.
    pub(super) fn shows(self, launcher: Launcher) -> bool {
        let has = |name| self.has(name);
        let present = match launcher {
            Launcher::Torchrun => has("RANK") && has("WORLD_SIZE") && has("MASTER_ADDR"),
            Launcher::Pmi => has("PMI_FD") && has("PMI_RANK"),
            Launcher::Pmix => has("PMIX_RANK"),
            Launcher::OpenMpiWithoutPmix => has("OMPI_COMM_WORLD_RANK") && !has("PMIX_RANK"),
            Launcher::PmiOverPort => has("PMI_PORT") && has("PMI_ID"),
            Launcher::Slurm => has("SLURM_PROCID") && self.is_in_slurm_step(),
            Launcher::IndexedJob => has("JOB_COMPLETION_INDEX"),
            Launcher::PmiRankOnly => has("PMI_RANK") && !has("PMI_FD"),
            Launcher::TorchRankOnly => has("RANK") && has("WORLD_SIZE"),
            Launcher::LeaderWorkerSet => has("LWS_LEADER_ADDRESS") && has("LWS_GROUP_SIZE"),
        };
        present && !(self.is_slurms(launcher) && self.is_typed_into_slurm_shell(launcher))
    }

    /// A batch script has SLURM_PROCID=0 and SLURM_NTASKS too, though it runs once. Only srun makes a step.
    fn is_in_slurm_step(self) -> bool {
        let is_step = match self.text("SLURM_STEP_ID") {
            Some(step) => step.parse::<u32>().is_ok_and(|step| step < FIRST_SPECIAL_STEP),
            None => self.has("SLURM_STEP_NUM_TASKS"),
        };
        is_step || self.text("SLURM_PROCID").is_some_and(|rank| rank != "0")
    }

    /// Under `srun -n 4 --pty bash` only task 0 has the terminal, so what is typed there runs once.
    fn is_typed_into_slurm_shell(self, launcher: Launcher) -> bool {
        self.has("SLURM_PTY_PORT") && self.heirs(launcher.signature()).iter().any(Ancestor::is_interactive_shell)
    }

    /// Whether the launcher is the current Slurm step, or that step's PMI or PMIx plug-in.
    pub(super) fn is_slurms(self, launcher: Launcher) -> bool {
        let [job, step] = ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| self.text(name).unwrap_or_default());
        // The parts of a heterogeneous job have ids of their own, so there only the step is compared.
        let step = if self.has("SLURM_HET_SIZE") { format!(".{step}") } else { format!(".{job}.{step}") };
        let names_step = |name| self.text(name).is_some_and(|value| format!(".{value}").ends_with(&step));
        match launcher {
            Launcher::Slurm => true,
            Launcher::Pmi => names_step("PMI_JOBID") && self.hydra_control_port().is_none(),
            Launcher::Pmix => self.pmix_server_is_slurm() && names_step("PMIX_NAMESPACE"),
            _ => false,
        }
    }

    fn pmix_server_is_slurm(self) -> bool {
        self.text("PMIX_NAMESPACE").is_some_and(|name| name.starts_with("slurm."))
    }

    pub(super) fn read(self, launcher: Launcher) -> Result<Found> {
        let found = |name: &str, rank_name: &str, size_names: &[&str], way, job| {
            let rank = self.number(rank_name, 0)?.unwrap_or_default();
            let size = size_names.iter().find_map(|name| self.number(name, 1).transpose()).transpose()?;
            Ok(Found { evidence: format!("{name} ({rank_name}={rank})"), rank, size, way, job })
        };
        let unknown = |name, rank_name, size_names| found(name, rank_name, size_names, Way::Unknown, None);
        match launcher {
            Launcher::Torchrun => {
                // torchrun's agent occupies `MASTER_PORT`, so that only helps to name the job.
                let job = self.job_name("torchrun", &["MASTER_PORT", "TORCHELASTIC_RUN_ID"]);
                found("torchrun or the like", "RANK", &["WORLD_SIZE"], self.torchrun_way()?, job)
            }
            Launcher::Pmi => {
                let way = Way::Pmi(self.number("PMI_FD", 0)?.unwrap_or_default() as RawFd);
                let job = self.hydra_control_port().map(|port| format!("mpiexec {port}"));
                found("a PMI launcher", "PMI_RANK", &["PMI_SIZE"], way, job.or(self.job_name("PMI", &["PMI_JOBID"])))
            }
            Launcher::Pmix => {
                // Slurm's count is that of the ranks only if Slurm itself is the PMIx server.
                let size = if self.pmix_server_is_slurm() { "SLURM_STEP_NUM_TASKS" } else { "OMPI_COMM_WORLD_SIZE" };
                found("a PMIx launcher", "PMIX_RANK", &[size], Way::Pmix, self.job_name("PMIx", &["PMIX_NAMESPACE"]))
            }
            Launcher::Slurm => {
                let job = self.job_name("slurm", &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"]);
                found("Slurm", "SLURM_PROCID", &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"], self.slurm_way()?, job)
            }
            Launcher::LeaderWorkerSet => {
                if !self.has("LWS_WORKER_INDEX") && self.number("LWS_GROUP_SIZE", 1)? != Some(1) {
                    return Err(wrong(
                        "this pod is one of a LeaderWorkerSet's group (LWS_GROUP_SIZE), but has no LWS_WORKER_INDEX; \
                         set that from the pod's label leaderworkerset.sigs.k8s.io/worker-index",
                    ));
                }
                let way = Way::Host { host: self.text("LWS_LEADER_ADDRESS").unwrap_or_default(), spread: false };
                let job = self.job_name("LeaderWorkerSet", &["LWS_LEADER_ADDRESS"]);
                found("a LeaderWorkerSet", "LWS_WORKER_INDEX", &["LWS_GROUP_SIZE"], way, job)
            }
            Launcher::OpenMpiWithoutPmix => {
                unknown("Open MPI without PMIx", "OMPI_COMM_WORLD_RANK", &["OMPI_COMM_WORLD_SIZE"])
            }
            Launcher::PmiOverPort => unknown("a PMI launcher without PMI_FD", "PMI_ID", &["PMI_SIZE"]),
            Launcher::PmiRankOnly => unknown("a PMI launcher without PMI_FD", "PMI_RANK", &["PMI_SIZE"]),
            Launcher::IndexedJob => unknown("a Kubernetes Indexed Job", "JOB_COMPLETION_INDEX", &[]),
            Launcher::TorchRankOnly => unknown("a launcher without MASTER_ADDR", "RANK", &["WORLD_SIZE"]),
        }
    }

    fn torchrun_way(self) -> Result<Way> {
        let host = self.text("MASTER_ADDR").unwrap_or_default().trim_matches(['[', ']']).to_owned();
        Ok(match self.number("LOCAL_WORLD_SIZE", 1)? {
            here @ Some(_) if here == self.number("WORLD_SIZE", 1)? => Way::OneMachine,
            // Several agents may share a machine, so the secret is asked for only once rank 0 proves to be elsewhere.
            _ => Way::Host { host, spread: false },
        })
    }

    fn slurm_way(self) -> Result<Way> {
        let nodes = self.number("SLURM_STEP_NUM_NODES", 1)?.or(self.number("SLURM_NNODES", 1)?);
        let list =
            ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"].iter().find_map(|name| self.text(name));
        Ok(match (nodes, list) {
            (Some(1), _) => Way::OneMachine,
            (_, Some(list)) => Way::Host { host: first_host(&list), spread: nodes.is_some() },
            (_, None) => Way::Unknown,
        })
    }

    /// MPICH puts no job id into the environment, but it gives all of a job's proxies the address of its `mpiexec`.
    fn hydra_control_port(self) -> Option<&'a str> {
        let proxy = self.ancestors.get(self.heirs(Launcher::Pmi.signature()).len())?;
        proxy.arguments.iter().skip_while(|argument| *argument != "--control-port").nth(1).map(String::as_str)
    }

    /// `None` if none of the variables is set.
    fn job_name(self, launcher: &str, names: &[&str]) -> Option<String> {
        let values: Vec<_> = names.iter().filter_map(|name| self.text(name)).collect();
        (!values.is_empty()).then(|| format!("{launcher} {}", values.join(" ")))
    }

    /// The nearest ancestors that were started with the same values of `names` as this process has. The next ancestor
    /// is the one that set them.
    pub(super) fn heirs(self, names: &[&str]) -> &'a [Ancestor] {
        let is_heir = |ancestor: &&Ancestor| {
            names.iter().all(|&name| ancestor.variables.get(name) == (self.variables)(name).as_ref())
        };
        &self.ancestors[..self.ancestors.iter().take_while(is_heir).count()]
    }

    pub(super) fn has(self, name: &str) -> bool {
        self.text(name).is_some()
    }

    pub(super) fn text(self, name: &str) -> Option<String> {
        (self.variables)(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn number(self, name: &str, least: usize) -> Result<Option<usize>> {
        let read = |text: String| {
            let number = text.parse().ok().filter(|number| (least..=MAX_JOB_SIZE).contains(number));
            number
                .ok_or_else(|| wrong(format!("{name} is {text:?}, not a whole number from {least} to {MAX_JOB_SIZE}")))
        };
        self.text(name).map(read).transpose()
    }
}

/// The first name in a Slurm host list, such as `rack[1-2]n[07-09,12],login`.
pub(super) fn first_host(list: &str) -> String {
    let mut host = String::new();
    let (mut in_brackets, mut skipping) = (false, false);
    for character in list.chars() {
        match character {
            '[' | ']' => (in_brackets, skipping) = (character == '[', false),
            ',' | '-' if in_brackets => skipping = true,
            ',' => break,
            _ if skipping => {}
            _ => host.push(character),
        }
    }
    host
}
