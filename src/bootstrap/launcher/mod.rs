//! Works out who started this process, and as which rank. This does no I/O.
//!
//! `variables` reads each launcher's environment variables, and `nesting` chooses among launchers. This file combines
//! the result with the settings.

mod nesting;
#[cfg(test)]
mod tests;
mod variables;

use std::os::fd::RawFd;

pub(super) use self::variables::Environment;
use self::variables::{Found, Launcher, Way};
use super::address::{JobSpec, RootAddress, secret_advice};
use crate::{Error, ErrorKind, Result, config::Config};

/// How many ports of `TAGWIRE_PORTS` a root may take, and so how many jobs can be starting on one machine at once.
const ROOT_PORTS_IN_RANGE: usize = 8;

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

/// Where this process's rank came from.
#[derive(Debug, Default)]
pub(super) struct Origin {
    /// The launcher and the variable that gave it away, for messages.
    pub evidence: String,
    /// How many ancestors may have had this very rank before: those that have its variables, and the one that set them.
    pub ancestors: usize,
    /// Why the launcher's other ranks may not be running this program.
    pub caveat: Option<&'static str>,
}

/// The job as the innermost launcher and the settings describe it.
struct Description<'a> {
    found: Option<Found>,
    /// The launcher that gave the rank, unless the settings did.
    launcher: Option<Launcher>,
    /// `TAGWIRE_SIZE` and `TAGWIRE_ROOT`, unless they were meant for an outer job.
    size: Option<usize>,
    root: Option<&'a str>,
}

pub(super) fn detect(config: &Config, environment: Environment) -> Result<(Launch, Origin)> {
    let Description { found, launcher, size, root } = describe(config, environment)?;
    let Some(found) = found else {
        return match (size, root) {
            (Some(1), _) | (None, None) => Ok((Launch::Alone, Origin::default())),
            (Some(size), _) => {
                Err(wrong(format!("TAGWIRE_SIZE is {size}, but nothing gives a rank; set TAGWIRE_RANK")))
            }
            (None, Some(_)) => {
                Err(wrong("TAGWIRE_ROOT is set, but nothing gives a rank; set TAGWIRE_RANK and TAGWIRE_SIZE"))
            }
        };
    };
    let heirs = environment.heirs(launcher.map_or(nesting::SETTINGS, Launcher::signature));
    let has_pty = launcher.is_some_and(|launcher| environment.is_slurms(launcher)) && environment.has("SLURM_PTY_PORT");
    let origin = Origin {
        evidence: found.evidence.clone(),
        ancestors: if config.is_set_in_code("TAGWIRE_RANK") { 0 } else { heirs.len() + 1 },
        caveat: has_pty.then_some(
            "what is typed under srun --pty runs in task 0 only, so start it with srun --overlap, \
             or alone with TAGWIRE_RANK=0 TAGWIRE_SIZE=1",
        ),
    };
    Ok((plan(found, size, root, config)?, origin))
}

fn describe<'a>(config: &'a Config, environment: Environment) -> Result<Description<'a>> {
    let (size, root) = (config.size, config.root.as_deref());
    // A pod's variables reach every program in it, and TAGWIRE_SIZE=1 is how one of them opts out.
    let launcher = nesting::innermost(environment).filter(|&it| it != Launcher::LeaderWorkerSet || size != Some(1));
    let read = || launcher.map(|launcher| environment.read(launcher)).transpose();
    let Some(rank) = config.rank else { return Ok(Description { found: read()?, launcher, size, root }) };

    if launcher.is_some_and(|launcher| nesting::overrides_settings(environment, launcher, config)) {
        // The size and root belong to the outer job too, unless they were set further in than its rank.
        let is_newer = |name| environment.heirs(&[name]).len() < environment.heirs(&["TAGWIRE_RANK"]).len();
        let size = size.filter(|_| config.is_set_in_code("TAGWIRE_SIZE"));
        let root = root.filter(|root| {
            config.is_set_in_code("TAGWIRE_ROOT") || (is_newer("TAGWIRE_ROOT") && !root.starts_with("@run-"))
        });
        return Ok(Description { found: read()?, launcher, size, root });
    }

    let outer = if size.is_some() { read().unwrap_or(None) } else { read()? };
    let job_size = size.or(outer.as_ref().and_then(|outer| outer.size));
    // A launcher's name for the job holds only if it started the whole job: one by hand may span several.
    let whole_run = environment.text("TAGWIRE_SIZE") == job_size.map(|size| size.to_string());
    let job = nesting::tagwire_run_job(environment).filter(|_| whole_run);
    let job = job.or(outer.filter(|outer| outer.size == job_size).and_then(|outer| outer.job));
    let found = Found { evidence: format!("TAGWIRE_RANK={rank}"), rank, size: job_size, way: Way::Unknown, job };
    Ok(Description { found: Some(found), launcher: None, size, root })
}

/// Decides how to reach the other ranks. `size` and `root` are the settings.
fn plan(found: Found, size: Option<usize>, root: Option<&str>, config: &Config) -> Result<Launch> {
    let Found { evidence, rank, way, job, .. } = found;
    let size = match (found.size, size) {
        (Some(theirs), Some(ours)) if theirs != ours => {
            return Err(wrong(format!("{evidence} gives {theirs} ranks, but TAGWIRE_SIZE is {ours}; unset it")));
        }
        (Some(size), _) | (None, Some(size)) => size,
        (None, None) if matches!(way, Way::Pmix) => return Ok(Launch::Through(Service::Pmix)),
        (None, None) => {
            let root = if root.is_none() { ", and TAGWIRE_ROOT to host:port on rank 0's machine" } else { "" };
            return Err(wrong(format!("{evidence} gives no job size; set TAGWIRE_SIZE to the number of ranks{root}")));
        }
    };
    if rank >= size {
        return Err(wrong(format!("{evidence} is out of range: a job of size {size} has ranks 0 to {}", size - 1)));
    }
    let root_is_derived = root.is_none();
    let label = job.clone().filter(|_| root_is_derived).unwrap_or_default();
    let root = match (root, way) {
        _ if size == 1 => return Ok(Launch::Alone),
        (Some(root), _) => RootAddress::parse(root)?,
        (None, Way::Pmi(fd)) => return Ok(Launch::Through(Service::Pmi { fd, rank, size })),
        (None, Way::Pmix) => return Ok(Launch::Through(Service::Pmix)),
        (None, Way::OneMachine) => RootAddress::Local(blake3::hash(label.as_bytes()).to_hex()[..32].into()),
        (None, Way::Host { spread: true, .. }) if config.secret.is_none() => {
            return Err(wrong(format!("{evidence} spreads this job over machines, and {}", secret_advice())));
        }
        (None, Way::Host { host, .. }) => RootAddress::Host((host, root_ports(&label, config))),
        (None, Way::Unknown) => {
            let advice = "set TAGWIRE_ROOT to host:port on rank 0's machine";
            return Err(wrong(format!(
                "{evidence} makes this one of {size} ranks, with no way to find the others; {advice}"
            )));
        }
    };
    let secret = config.secret.clone();
    Ok(Launch::Direct(JobSpec { rank, size, root, root_is_derived, label, job, secret, listeners: Vec::new() }))
}

/// Ports for the root that all ranks can work out alike.
fn root_ports(label: &str, config: &Config) -> Vec<u16> {
    if let Some(range) = &config.ports {
        // The ranks' own listeners fill the range from the other end.
        return range.clone().rev().take(ROOT_PORTS_IN_RANGE).collect();
    }
    // These lie below the ephemeral range and torchrun's own 29400 and 29500.
    let hash = blake3::hash(label.as_bytes());
    hash.as_bytes().as_chunks().0[..3].iter().map(|&pair| 20_000 + u16::from_le_bytes(pair) % 9_000).collect()
}

fn wrong(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, text)
}
