//! `tagwire run`: starts the ranks of a job on this machine and stays with them until all have ended.
//!
//! No rank outlives the launcher, however it ends. The main thread takes signals and reaps ranks; a second one copies
//! their output, so that a reader who has stopped reading cannot keep a signal from being passed on.

mod job;
mod lines;
mod output;
mod system;
mod terminal;

use std::{
    ffi::OsString,
    io::{self, Write},
    process::{Child, Command, ExitCode, Stdio},
    time::{Duration, Instant},
};

use tagwire::internals::Supervisor;

use self::{
    job::Job,
    output::{Copier, Output, Stream},
    system::{ProcessGroup, Signals},
    terminal::Terminal,
};
use crate::Outcome;

/// Run N ranks of a program on this machine
///
/// Each rank finds its place in TAGWIRE_RANK, TAGWIRE_SIZE and TAGWIRE_ROOT. Rank 0 gets the standard input and the
/// terminal. Signals and output are passed on. Every rank that fails is named, and the first gives the exit status.
#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    ranks: u32,
    /// After a rank fails, let the others run to their end rather than for five more seconds
    #[arg(long)]
    keep_going: bool,
    /// Restart a rank that fails, up to N times in all; the survivors take it back with Group::rejoin
    #[arg(long, value_name = "N", default_value_t = 0)]
    respawn: u32,
    /// Go on, and end with status 0, if at most N ranks fail without being restarted; see Group::shrink
    #[arg(long, value_name = "N", default_value_t = 0)]
    tolerate: u32,
    /// After this time, such as 90s or 10m, have every rank say what it waits for, and end the job with status 124
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    timeout: Option<Duration>,
    /// Put the rank in front of each line of output
    #[arg(short, long)]
    label: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn time_limit(text: &str) -> Result<Duration, String> {
    let time = tagwire::internals::parse_time(text.trim())?;
    if time.is_zero() { Err("it must be at least 1 ms".into()) } else { Ok(time) }
}

/// Call this while the process has only one thread: any other would take signals that are meant for the ranks.
pub fn main(args: Args) -> Outcome {
    let signals = Signals::take()?;
    let terminal = Terminal::open().map_err(|error| format!("cannot start the terminal's relay: {error}"))?;
    let group = ProcessGroup::new().map_err(|error| format!("cannot start the ranks' process group: {error}"))?;
    // With a Unix socket as their root, the ranks need no secret from us: rank 0 makes one.
    let root = format!("@run-{:016x}", getrandom::u64().map_err(|error| format!("no random numbers: {error}"))?);
    let supervisor = (args.respawn > 0 || args.timeout.is_some()).then(|| Supervisor::start(&root, args.respawn > 0));
    let supervisor = supervisor.transpose().map_err(|error| format!("cannot listen for the ranks: {error}"))?;
    let root = supervisor.as_ref().map_or(root, |supervisor| supervisor.root.clone());
    let output = Output::new(args.ranks, args.label).start()?;
    let starter = Starter { args, root, group, output, signals };

    let (mut running, mut streams) = (Vec::new(), Vec::new());
    for rank in 0..starter.args.ranks {
        match starter.start(rank, &mut streams) {
            Ok(child) => running.push((rank, child)),
            Err(error) => return Ok(cannot_start(rank, &starter.args.command[0], &error)),
        }
    }
    starter.output.add(streams);
    let status = Job::new(&starter, running, terminal, supervisor).supervise()?;

    let Starter { group, output, signals, .. } = starter;
    // The relay's copy of a Ctrl-C may come after the ranks have dealt with it and ended.
    while signals.next(Some(Instant::now()))?.is_some() {}
    output.allow_stragglers();
    drop(group);
    // From here on only our own reader can hold us up, and an interrupt should end that wait.
    drop(signals);
    let written = output.finish();
    match status {
        Some(status) => Ok(status.into()),
        None => written.map(|()| ExitCode::SUCCESS).map_err(|error| format!("cannot pass on output: {error}").into()),
    }
}

/// All that it takes to start a rank.
struct Starter {
    args: Args,
    root: String,
    group: ProcessGroup,
    output: Copier,
    signals: Signals,
}

impl Starter {
    /// Adds the new process's output to `streams`.
    fn start(&self, rank: u32, streams: &mut Vec<Stream>) -> io::Result<Child> {
        let mut command = Command::new(&self.args.command[0]);
        command.args(&self.args.command[1..]);
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.env("TAGWIRE_RANK", rank.to_string()).env("TAGWIRE_SIZE", self.args.ranks.to_string());
        command.env("TAGWIRE_ROOT", &self.root);
        streams.extend(self.output.connect(rank, &mut command)?);
        self.group.spawn(rank, command, &self.signals)
    }
}

/// Reports the error, and returns the status that a shell would.
fn cannot_start(rank: u32, program: &OsString, error: &io::Error) -> ExitCode {
    let remedy = tagwire::internals::remedy(error);
    let _ = writeln!(io::stderr(), "tagwire: cannot start {program:?} as rank {rank}: {error}{remedy}");
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}
