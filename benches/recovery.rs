//! How long it takes from the kill of one of nine ranks until the other eight have passed a barrier in a shrunken group.
//!
//!     cargo bench --bench recovery
//!
//! Each rank is the victim once on each transport. It prints the median and the longest time, and fails if a median
//! misses the goal.

use std::{
    env,
    process::{Command, ExitCode},
    time::Duration,
};

use rustix::{
    process::{Signal, getpid, kill_process},
    time::{ClockId, clock_gettime},
};
use tagwire::Op;

const RANKS: usize = 9;
const GOAL: Duration = Duration::from_millis(50);
/// The ranks work for this long before the kill.
const WORK: Duration = Duration::from_millis(200);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Nanoseconds on a clock that all processes share.
fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

async fn rank(victim: usize) -> Result<()> {
    let world = tagwire::init().await?;
    // The kill comes no sooner than this, so a late one counts against the library.
    let killed_at = world.broadcast(0, vec![now() + WORK.as_nanos() as u64]).await?[0];
    while world.all_reduce(vec![1u64], Op::Sum).await.is_ok() {
        if world.rank() == victim && now() >= killed_at {
            kill_process(getpid(), Signal::KILL)?;
        }
    }
    world.revoke();
    let survivors = world.shrink().await?;
    survivors.barrier().await?;
    let slowest = survivors.all_reduce(vec![now() - killed_at], Op::Max).await?[0];
    assert_eq!(survivors.size(), RANKS - 1);
    if survivors.rank() == 0 {
        println!("{slowest}");
    }
    world.close().await?;
    Ok(survivors.close().await?)
}

fn time_recovery(transport: &str, victim: usize) -> Result<Duration> {
    let mut launcher = Command::new(env!("CARGO_BIN_EXE_tagwire"));
    launcher.args(["run", "--tolerate", "1", "-n", &RANKS.to_string()]).arg(env::current_exe()?);
    let output = launcher.arg(victim.to_string()).env("TAGWIRE_TRANSPORTS", transport).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(Duration::from_nanos(String::from_utf8(output.stdout)?.trim().parse()?))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    if env::var_os("TAGWIRE_RANK").is_some() {
        return rank(env::args().nth(1).ok_or("no victim")?.parse()?).await.map(|()| ExitCode::SUCCESS);
    }
    let mut all_met = true;
    println!("{:>10} {:>10} {:>10} {:>10}", "transport", "median", "longest", "goal");
    for transport in ["shm", "tcp"] {
        let mut times = (0..RANKS).map(|victim| time_recovery(transport, victim)).collect::<Result<Vec<_>>>()?;
        times.sort_unstable();
        let (median, longest) = (times[RANKS / 2], times[RANKS - 1]);
        println!(
            "{transport:>10} {median:>10.1?} {longest:>10.1?} {GOAL:>10?}{}",
            if median < GOAL { "" } else { "  MISSED" }
        );
        all_met &= median < GOAL;
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
