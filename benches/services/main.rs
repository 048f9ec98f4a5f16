//! What a service gets from the library, beside tokio's sockets and tokio-uring's.
//!
//!     cargo bench --bench services -- [echo] [asleep] [busy] [idle] [churn] [timer] [--short] [--threads=N]
//!
//! Prints each figure beside its goal, and fails if one is missed. `--short` only shows that everything runs: it cuts
//! times and counts, and fails on no figure. Servers are child processes; clients run in this one. Each side has half of
//! the cores and, unless told otherwise, as many threads.

mod connections;
mod echo;
mod process;
mod timer;

use std::process::ExitCode;
use std::time::Duration;

struct Run {
    short: bool,
    threads: usize,
    missed: usize,
}

impl Run {
    fn time(&self, full: Duration) -> Duration {
        if self.short { full / 10 } else { full }
    }

    /// What to print behind a figure.
    fn goal(&mut self, goal: &str, met: bool) -> String {
        self.missed += usize::from(!met);
        format!("goal: {goal}{}", if met { "" } else { "   MISSED" })
    }
}

/// The nearest-rank percentile, in microseconds.
fn percentile(samples: &mut [Duration], percent: usize) -> f64 {
    assert!(!samples.is_empty(), "nothing was measured");
    samples.select_nth_unstable((samples.len() * percent).div_ceil(100) - 1).1.as_secs_f64() * 1e6
}

type Part = (&'static str, fn(&mut Run));

const PARTS: [Part; 6] = [
    ("echo", echo::compare),
    ("asleep", echo::wake),
    ("busy", echo::beside_busy_loops),
    ("idle", connections::idle),
    ("churn", connections::churn),
    ("timer", timer::measure),
];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [flag, stack, threads] = &arguments[..]
        && flag == "--serve"
    {
        process::serve(echo::Stack::ALL[stack.parse::<usize>().unwrap()], threads.parse().unwrap());
    }
    let (mut run, mut chosen) =
        (Run { short: false, threads: process::take_half_of_the_cores(), missed: 0 }, Vec::new());
    for argument in &arguments {
        let threads = argument.strip_prefix("--threads=").and_then(|count| count.parse().ok());
        match (argument.as_str(), PARTS.iter().find(|part| part.0 == argument), threads) {
            ("--bench", ..) => {}
            ("--short", ..) => run.short = true,
            (_, Some(part), _) => chosen.push(*part),
            (.., Some(count @ 1..)) => run.threads = count,
            _ => {
                eprintln!("{argument} is none of {}, --short and --threads=N", PARTS.map(|part| part.0).join(", "));
                return ExitCode::FAILURE;
            }
        }
    }
    for (_, part) in if chosen.is_empty() { &PARTS[..] } else { &chosen } {
        part(&mut run);
        println!();
    }
    if run.missed == 0 || run.short { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
