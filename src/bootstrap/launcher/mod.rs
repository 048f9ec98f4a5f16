//! Works out from the environment who started this process, and as which rank.
//!
//! Launchers nest, as torchrun does inside Slurm, so they are asked from the innermost outwards. This does no I/O.

#[cfg(test)]
mod tests;

use std::os::fd::RawFd;

use super::address::{JobSpec, MAKE_A_SECRET, RootAddress};
use crate::{
    Error, ErrorKind, Result,
    config::{Config, MAX_JOB_SIZE},
};

#[derive(Debug)]
pub(super) enum Launch {
    Alone,
    Direct(JobSpec),
    Through(Service),
}

/// A launcher's own channel to its processes.
#[derive(Debug, PartialEq)]
pub(super) enum Service {
    Pmi { fd: RawFd, rank: usize, size: usize },
    Pmix,
}

/// What one launcher's variables say.
struct Found {
    /// The launcher and the variable that gave it away, for messages.
    evidence: String,
    rank: usize,
    size: Option<usize>,
    way: Way,
}

/// How its ranks find each other.
enum Way {
    Unknown,
    Pmi(RawFd),
    Pmix,
    /// All ranks share a machine; the label is the job's alone.
    OneMachine {
        label: String,
    },
    /// `host` is rank 0's. `spread` says that others are known to be elsewhere.
    Host {
        label: String,
        host: String,
        spread: bool,
    },
}

#[derive(Clone, Copy)]
struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

pub(super) fn detect(config: &Config, variables: &dyn Fn(&str) -> Option<String>) -> Result<Launch> {
    let found = match (config.rank, config.size) {
        (Some(rank), Some(size)) => Some(Found::by_hand(rank, Some(size))),
        (Some(rank), None) => {
            Some(Found::by_hand(rank, Environment(variables).launcher()?.and_then(|found| found.size)))
        }
        (None, _) => Environment(variables).launcher()?,
    };
    let Some(Found { evidence, rank, size, way }) = found else {
        return match (config.size, &config.root) {
            (Some(1), _) | (None, None) => Ok(Launch::Alone),
            (Some(size), _) => {
                Err(wrong(format!("TAGWIRE_SIZE is {size}, but nothing gives a rank; set TAGWIRE_RANK")))
            }
            (None, Some(_)) => {
                Err(wrong("TAGWIRE_ROOT is set, but nothing gives a rank; set TAGWIRE_RANK and TAGWIRE_SIZE"))
            }
        };
    };
    let size = match (size, config.size) {
        (Some(theirs), Some(ours)) if theirs != ours => {
            return Err(wrong(format!("{evidence} gives {theirs} ranks, but TAGWIRE_SIZE is {ours}; unset it")));
        }
        (Some(size), _) | (None, Some(size)) => size,
        (None, None) if matches!(way, Way::Pmix) => return Ok(Launch::Through(Service::Pmix)),
        (None, None) => {
            let root = if config.root.is_none() { ", and TAGWIRE_ROOT to host:port on rank 0's machine" } else { "" };
            return Err(wrong(format!("{evidence} gives no job size; set TAGWIRE_SIZE to the number of ranks{root}")));
        }
    };
    if rank >= size {
        return Err(wrong(format!("{evidence} is out of range: a job of size {size} has ranks 0 to {}", size - 1)));
    }
    let (root, label) = match (&config.root, way) {
        _ if size == 1 => return Ok(Launch::Alone),
        (Some(root), _) => (RootAddress::parse(root)?, String::new()),
        (None, Way::Pmi(fd)) => return Ok(Launch::Through(Service::Pmi { fd, rank, size })),
        (None, Way::Pmix) => return Ok(Launch::Through(Service::Pmix)),
        (None, Way::OneMachine { label }) => {
            (RootAddress::Local(blake3::hash(label.as_bytes()).to_hex()[..32].into()), label)
        }
        (None, Way::Host { spread: true, .. }) if config.secret.is_none() => {
            return Err(wrong(format!("{evidence} spreads this job over machines, and {MAKE_A_SECRET}")));
        }
        (None, Way::Host { label, host, .. }) => (RootAddress::Host((host, ports_for(&label))), label),
        (None, Way::Unknown) => {
            let advice = "set TAGWIRE_ROOT to host:port on rank 0's machine";
            return Err(wrong(format!(
                "{evidence} makes this one of {size} ranks, with no way to find the others; {advice}"
            )));
        }
    };
    Ok(Launch::Direct(JobSpec { rank, size, root, label, secret: config.secret.clone(), listeners: Vec::new() }))
}

/// Ports that all ranks can work out alike. They lie below the ephemeral range and torchrun's own 29400 and 29500.
fn ports_for(label: &str) -> Vec<u16> {
    let hash = blake3::hash(label.as_bytes());
    hash.as_bytes().as_chunks().0[..3].iter().map(|&pair| 20_000 + u16::from_le_bytes(pair) % 9_000).collect()
}

fn wrong(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, text)
}

impl Found {
    fn by_hand(rank: usize, size: Option<usize>) -> Found {
        Found { evidence: format!("TAGWIRE_RANK={rank}"), rank, size, way: Way::Unknown }
    }
}

impl Environment<'_> {
    fn launcher(self) -> Result<Option<Found>> {
        let has = |name| self.text(name).is_some();
        let torchrun = has("RANK") && has("WORLD_SIZE");
        // A batch script has SLURM_PROCID=0 and SLURM_NTASKS too, though it runs once. Only srun makes a step.
        let step = has("SLURM_STEP_NUM_TASKS") || has("SLURM_STEP_ID") || self.text("SLURM_PROCID") != Some("0".into());
        let found = if torchrun && has("MASTER_ADDR") {
            self.found("torchrun", "RANK", &["WORLD_SIZE"], self.torchrun()?)
        } else if has("PMI_FD") && has("PMI_RANK") && !has("OMPI_COMM_WORLD_RANK") {
            // Open MPI's ranks inherit these from a Slurm step in which `mpirun` was started.
            let fd = self.number("PMI_FD", 0)?.unwrap_or_default() as RawFd;
            self.found("a PMI launcher", "PMI_RANK", &["PMI_SIZE"], Way::Pmi(fd))
        } else if has("PMIX_RANK") {
            // Slurm's count is that of the ranks only if Slurm itself is the PMIx server.
            let by_slurm = self.text("PMIX_NAMESPACE").is_some_and(|name| name.starts_with("slurm."));
            let size = if by_slurm { "SLURM_STEP_NUM_TASKS" } else { "OMPI_COMM_WORLD_SIZE" };
            self.found("a PMIx launcher", "PMIX_RANK", &[size], Way::Pmix)
        } else if has("OMPI_COMM_WORLD_RANK") {
            self.found("Open MPI without PMIx", "OMPI_COMM_WORLD_RANK", &["OMPI_COMM_WORLD_SIZE"], Way::Unknown)
        } else if has("PMI_PORT") && has("PMI_ID") {
            self.found("a PMI launcher without PMI_FD", "PMI_ID", &["PMI_SIZE"], Way::Unknown)
        } else if has("SLURM_PROCID") && step {
            self.found("Slurm", "SLURM_PROCID", &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"], self.slurm()?)
        } else if has("JOB_COMPLETION_INDEX") {
            self.found("a Kubernetes Indexed Job", "JOB_COMPLETION_INDEX", &[], Way::Unknown)
        } else if has("PMI_RANK") {
            self.found("a PMI launcher without PMI_FD", "PMI_RANK", &["PMI_SIZE"], Way::Unknown)
        } else if torchrun {
            self.found("a launcher without MASTER_ADDR", "RANK", &["WORLD_SIZE"], Way::Unknown)
        } else {
            return Ok(None);
        };
        found.map(Some)
    }

    fn found(self, launcher: &str, rank_name: &str, size_names: &[&str], way: Way) -> Result<Found> {
        let rank = self.number(rank_name, 0)?.unwrap_or_default();
        let size = size_names.iter().find_map(|name| self.number(name, 1).transpose()).transpose()?;
        Ok(Found { evidence: format!("{launcher} ({rank_name}={rank})"), rank, size, way })
    }

    /// torchrun's agent occupies `MASTER_PORT`, so that only helps to name the job.
    fn torchrun(self) -> Result<Way> {
        let label = self.label("torchrun", &["MASTER_PORT", "TORCHELASTIC_RUN_ID"]);
        let host = self.text("MASTER_ADDR").unwrap_or_default().trim_matches(['[', ']']).to_owned();
        Ok(match self.number("LOCAL_WORLD_SIZE", 1)? {
            here @ Some(_) if here == self.number("WORLD_SIZE", 1)? => Way::OneMachine { label },
            // Several agents may share a machine, so the secret is asked for only once rank 0 proves to be elsewhere.
            _ => Way::Host { label, host, spread: false },
        })
    }

    fn slurm(self) -> Result<Way> {
        let label = self.label("slurm", &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"]);
        let nodes = self.number("SLURM_STEP_NUM_NODES", 1)?.or(self.number("SLURM_NNODES", 1)?);
        let list =
            ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"].iter().find_map(|name| self.text(name));
        Ok(match (nodes, list) {
            (Some(1), _) => Way::OneMachine { label },
            (_, Some(list)) => Way::Host { label, host: first_host(&list), spread: nodes.is_some() },
            (_, None) => Way::Unknown,
        })
    }

    fn label(self, launcher: &str, names: &[&str]) -> String {
        names.iter().fold(launcher.to_owned(), |label, name| format!("{label} {}", self.text(name).unwrap_or_default()))
    }

    fn text(self, name: &str) -> Option<String> {
        (self.0)(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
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
fn first_host(list: &str) -> String {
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
