//! Gives each rank a core of its own, where there are enough. Under another launcher, placement is the launcher's.

use std::{env, fs};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Outcome;

/// Pins a rank of `tagwire run`. It comes before the worker, whose threads then stay on that core too.
pub fn pin_own_rank() -> Outcome<()> {
    let (rank, ranks): (usize, usize) = (env::var("TAGWIRE_RANK")?.parse()?, env::var("TAGWIRE_SIZE")?.parse()?);
    let allowed = sched_getaffinity(None)?;
    let mut cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    if cpus.len() >= ranks {
        cpus.sort_by_cached_key(|&cpu| is_second_thread(cpu));
        let mut own = CpuSet::new();
        own.set(cpus[rank]);
        sched_setaffinity(None, &own)?;
    }
    Ok(())
}

/// Whether `cpu` is a hardware thread that shares its core with a lower-numbered one.
fn is_second_thread(cpu: usize) -> bool {
    let siblings = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
    let first = siblings.ok().and_then(|list| list.trim().split([',', '-']).next()?.parse::<usize>().ok());
    first.is_some_and(|first| first != cpu)
}
