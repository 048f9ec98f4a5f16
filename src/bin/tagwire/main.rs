//! The `tagwire` command: one module for each subcommand, with its `Args` and its `main`.

mod bench;
mod check;
mod info;
mod job;
mod run;

use std::{env, io, process::ExitCode};

use clap::{Parser, Subcommand};
use tracing_subscriber::{filter::Targets, prelude::*};

/// Launch, measure and diagnose programs that use tagwire.
#[derive(Parser)]
#[command(version, after_help = "RUST_LOG=tagwire=debug shows what the library does.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Bench(bench::Args),
    Run(run::Args),
    Info(info::Args),
    Check(check::Args),
}

/// How a subcommand ends. `main` prints the error and exits with 1.
type Outcome<T = ExitCode> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("tagwire: {error}");
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> Outcome {
    start_logging()?;
    match cli.command {
        Command::Bench(args) => bench::main(args),
        Command::Info(args) => info::main(args),
        Command::Check(args) => check::main(args),
        Command::Run(args) => run::main(args),
    }
}

/// Shows warnings, such as that of a misspelt setting, or whatever `RUST_LOG` asks for.
fn start_logging() -> Outcome<()> {
    let wanted = env::var("RUST_LOG").ok().filter(|text| !text.trim().is_empty()).unwrap_or_else(|| "warn".into());
    let targets: Targets = wanted.trim().parse().map_err(|error| format!("RUST_LOG={wanted:?}: {error}"))?;
    tracing_subscriber::registry().with(tracing_subscriber::fmt::layer().with_writer(io::stderr)).with(targets).init();
    Ok(())
}
