//! Whether cost follows the work: ten times as much should take about ten times as long.
//!
//!     cargo bench --bench growth -- [PART...]
//!
//! Prints each figure beside its goal, and fails if one is missed. Every measurement runs in a process of its own, and
//! one that has not ended after a minute counts as missed.

mod cases;
mod disconnect;
mod groups;
mod process;

use std::process::ExitCode;

use cases::CASES;
use process::measure;

/// Ten times the work may take this many times as long. Caches account for the margin; a scan would give 100.
const MOST_GROWTH: f64 = 30.0;
/// Processor time in seconds, below which a ratio says more about noise than about growth.
const NEGLIGIBLE: f64 = 0.05;

const DISCONNECT: &str = "disconnect";
const GROUPS: &str = "groups";

fn main() -> ExitCode {
    process::raise_descriptor_limit();
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let [flag, role, count, rest @ ..] = &arguments[..]
        && flag == process::ROLE_FLAG
    {
        play(role, count.parse().unwrap(), rest);
    }
    let parts: Vec<_> = CASES.iter().map(|case| case.name).chain([DISCONNECT, GROUPS]).collect();
    if let Some(unknown) = arguments.iter().find(|argument| !parts.contains(&argument.as_str())) {
        eprintln!("{unknown} is none of {}", parts.join(", "));
        return ExitCode::FAILURE;
    }
    let chosen = parts.into_iter().filter(|part| arguments.is_empty() || arguments.iter().any(|name| name == part));
    let missed: Vec<_> = chosen.filter(|part| !report(part)).collect();
    if missed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("missed: {}", missed.join(", "));
    ExitCode::FAILURE
}

/// Prints the figures of `part`, and says whether they meet its goal.
fn report(part: &str) -> bool {
    match part {
        DISCONNECT => print_line(part, disconnect::figures()),
        GROUPS => groups::JOBS.map(|job| print_line(part, groups::figures(job))) == [true; 2],
        _ => print_line(part, growth_figures(cases::find(part))),
    }
}

/// A measurement in words and whether it meets its goal, or why there is none.
type Figures = Result<(String, bool), String>;

fn print_line(part: &str, figures: Figures) -> bool {
    let (text, met) = figures.unwrap_or_else(|why| (why, false));
    println!("{part:<27}{text}{}", if met { "" } else { "   MISSED" });
    met
}

fn growth_figures(case: &cases::Case) -> Figures {
    let (few, many) = (case.count, 10 * case.count);
    let (short, long) = (measure(case.name, few, &[])?[0], measure(case.name, many, &[])?[0]);
    let goal = format!("goal: at most {MOST_GROWTH}, or under {NEGLIGIBLE} s");
    let text = format!("{few:>6}: {short:7.4} s {many:>7}: {long:7.4} s {:6.1} times   {goal}", long / short);
    Ok((text, long <= MOST_GROWTH * short || long < NEGLIGIBLE))
}

/// The part of a child process, which prints what it has measured.
fn play(role: &str, count: usize, arguments: &[String]) -> ! {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let figures = runtime.block_on(async {
        match role {
            process::CLIENTS => process::be_clients(count, &arguments[0], &arguments[1]).await,
            DISCONNECT => disconnect::serve(count).await,
            GROUPS => groups::be_rank(count, arguments).await,
            _ => Ok(vec![(cases::find(role).run)(count).await?.as_secs_f64()]),
        }
    });
    figures.unwrap().iter().for_each(|figure| println!("{figure}"));
    std::process::exit(0)
}
