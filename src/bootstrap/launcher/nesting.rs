//! Chooses the innermost of several launchers whose variables are all set.
//!
//! The process tree decides: the innermost launcher is the one whose variables the fewest ancestors share.
//!
//! ```text
//! shell     RANK=0                  RANK is shared by two ancestors and PMIX_RANK by none,
//! mpirun    RANK=0                  so mpirun describes the job.
//! program   RANK=0 PMIX_RANK=2
//! ```
//!
//! The tree cannot tell where two sets appear at once. That happens below a launcher's daemon, which hands on the
//! variables of an `srun` or `mpirun` that ran elsewhere, and at the edge of a container. [`innermost`] has the rules.

use super::variables::{Environment, Launcher};
use crate::config::Config;

/// Launchers that can start each other, in the order that holds where the process tree does not decide.
const NESTING: [Launcher; 6] = [
    Launcher::Torchrun,
    Launcher::Pmi,
    Launcher::Pmix,
    Launcher::OpenMpiWithoutPmix,
    Launcher::PmiOverPort,
    Launcher::Slurm,
];

/// These count only if none of the above is present: they are set for a whole pod, or are incomplete.
const OUTERMOST: [Launcher; 4] =
    [Launcher::IndexedJob, Launcher::PmiRankOnly, Launcher::TorchRankOnly, Launcher::LeaderWorkerSet];

/// The variables that describe a job by hand, or for `tagwire run`.
pub(super) const SETTINGS: &[&str] = &["TAGWIRE_RANK", "TAGWIRE_SIZE"];

/// The innermost launcher, leaving `TAGWIRE_RANK` aside.
pub(super) fn innermost(environment: Environment) -> Option<Launcher> {
    let present = NESTING.into_iter().filter(|&launcher| environment.shows(launcher));
    let Some(least) = present.clone().map(|launcher| depth(environment, launcher)).min() else {
        return OUTERMOST.into_iter().find(|&launcher| environment.shows(launcher));
    };
    let mut tied: Vec<_> = present.filter(|&launcher| depth(environment, launcher) == least).collect();
    match tied.iter().copied().find(|&launcher| has_own_daemon_above(environment, launcher)) {
        Some(launcher) if tied[0] == Launcher::Torchrun && may_be_from_a_wrapper(environment, launcher) => {}
        Some(launcher) => return Some(launcher),
        // Open MPI's ranks inherit PMI_FD from a Slurm step in which `mpirun` was started.
        None if environment.has("OMPI_COMM_WORLD_RANK") && tied.len() > 1 => tied.retain(|&it| it != Launcher::Pmi),
        None => {}
    }
    tied.first().copied()
}

/// Whether `TAGWIRE_RANK` was meant for a process further out, which then ran `launcher`.
pub(super) fn overrides_settings(environment: Environment, launcher: Launcher, config: &Config) -> bool {
    if config.is_set_in_code("TAGWIRE_RANK") || OUTERMOST.contains(&launcher) {
        return false;
    }
    let by_tagwire_run = tagwire_run_job(environment).is_some();
    // `TAGWIRE_RANK=1 srun -n 1 program` only uses srun to place one rank of a job that is started by hand.
    if size(environment, launcher) == Some(1) && (!by_tagwire_run || is_set_by_a_script(environment, launcher)) {
        return false;
    }
    let (theirs, ours) = (depth(environment, launcher), environment.heirs(SETTINGS).len());
    theirs < ours || (theirs == ours && by_tagwire_run && has_own_daemon_above(environment, launcher))
}

/// The name of the job, if `tagwire run` set `TAGWIRE_ROOT`.
pub(super) fn tagwire_run_job(environment: Environment) -> Option<String> {
    environment.text("TAGWIRE_ROOT").filter(|root| root.starts_with("@run-"))
}

/// How many processes lie between this one and the one that set the launcher's variables.
pub(super) fn depth(environment: Environment, launcher: Launcher) -> usize {
    environment.heirs(launcher.signature()).len()
}

fn size(environment: Environment, launcher: Launcher) -> Option<usize> {
    environment.read(launcher).ok()?.size
}

/// Whether the launcher's variables were set by one of the programs with which it starts its ranks.
fn has_own_daemon_above(environment: Environment, launcher: Launcher) -> bool {
    let depth = depth(environment, launcher);
    let name = match environment.ancestors.get(depth) {
        // Slurm's daemon belongs to root, and /proc may be mounted so as to hide it.
        Some(hidden) if hidden.name.is_empty() => "slurmstepd",
        Some(ancestor) => &ancestor.name,
        None => return false,
    };
    match name.split('.').next() {
        Some("slurmstepd") => environment.is_slurms(launcher),
        Some("hydra_pmi_proxy") => matches!(launcher, Launcher::Pmi | Launcher::PmiOverPort),
        Some("orted" | "prted" | "orterun" | "prterun" | "mpirun" | "mpiexec") => launcher == Launcher::Pmix,
        _ => false,
    }
}

/// Whether these are torchrun's variables without the one that only torchrun itself sets.
fn is_set_by_a_script(environment: Environment, launcher: Launcher) -> bool {
    launcher == Launcher::Torchrun && !environment.has("TORCHELASTIC_RUN_ID")
}

/// Whether a script below `launcher` may have set `RANK` and then replaced itself with the program, as in
/// `srun sh -c 'RANK=$SLURM_PROCID ... exec program'`. Such a script gives every process a rank of its own.
fn may_be_from_a_wrapper(environment: Environment, launcher: Launcher) -> bool {
    is_set_by_a_script(environment, Launcher::Torchrun)
        && size(environment, Launcher::Torchrun) >= size(environment, launcher).or(Some(2))
}
