//! How long a whole job takes that only starts, passes a barrier and closes.
//!
//!     cargo bench --bench startup
//!
//! Prints the median time of `tagwire run`, from its start to its exit, beside the goal, and fails if one is missed.

use std::{
    env,
    process::{Command, ExitCode},
    time::{Duration, Instant},
};

const RUNS: usize = 9;
/// Job sizes, with the goal for each that has one.
const JOBS: [(usize, Option<Duration>); 4] =
    [(2, Some(Duration::from_millis(100))), (16, None), (64, Some(Duration::from_secs(1))), (256, None)];

fn main() -> tagwire::Result<ExitCode> {
    if env::var_os("TAGWIRE_RANK").is_some() {
        return tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
            let world = tagwire::init().await?;
            world.barrier().await?;
            world.close().await.map(|()| ExitCode::SUCCESS)
        });
    }
    let mut all_met = true;
    println!("{:>6} {:>10} {:>10}", "ranks", "median", "goal");
    for (ranks, goal) in JOBS {
        let mut times = (0..RUNS).map(|_| time_job(ranks)).collect::<std::io::Result<Vec<_>>>()?;
        times.sort_unstable();
        let median = times[RUNS / 2];
        let met = goal.is_none_or(|goal| median < goal);
        let goal = goal.map(|goal| format!("{goal:?}")).unwrap_or_default();
        println!("{ranks:>6} {median:>10.1?} {goal:>10}{}", if met { "" } else { "  MISSED" });
        all_met &= met;
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn time_job(ranks: usize) -> std::io::Result<Duration> {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -n 1024 && exec \"$@\"", "sh", env!("CARGO_BIN_EXE_tagwire"), "run", "-n"]);
    command.arg(ranks.to_string()).arg(env::current_exe()?);
    let start = Instant::now();
    let status = command.status()?;
    assert!(status.success(), "the job of {ranks} ranks ended with {status}");
    Ok(start.elapsed())
}
