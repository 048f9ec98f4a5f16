//! `tagwire run`: starts the ranks of a job on this machine and stays with them until all have ended.
//!
//! No rank outlives the launcher, however it ends. The main thread takes signals and reaps ranks; a second one copies
//! their output, so that a reader who has stopped reading cannot keep a signal from being passed on.

mod output;
mod system;

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    process::{Child, Command, ExitCode, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::process::Signal;

use self::{
    output::Output,
    system::{ProcessGroup, Signals},
};
use crate::Outcome;

/// How long the ranks get to end by themselves after one has failed or the launcher was told to end.
const GRACE: Duration = Duration::from_secs(5);

/// Run N ranks of a program on this machine
///
/// Each rank finds its place in TAGWIRE_RANK, TAGWIRE_SIZE and TAGWIRE_ROOT. Rank 0 gets the standard input. Signals
/// are passed on, and output is passed on in whole lines. The exit status is that of the first rank to fail.
#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    ranks: u32,
    /// After a rank fails, let the others run to their end rather than for five more seconds
    #[arg(long)]
    keep_going: bool,
    /// Put the rank in front of each line of output
    #[arg(short, long)]
    label: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Call this while the process has only one thread: any other would take signals that are meant for the ranks.
pub fn main(args: Args) -> Outcome {
    let signals = Signals::take()?;
    let group = ProcessGroup::new().map_err(|error| format!("cannot start the ranks' process group: {error}"))?;
    // With a Unix socket as their root, the ranks need no secret from us: rank 0 makes one.
    let root = format!("@run-{:016x}", getrandom::u64().map_err(|error| format!("no random numbers: {error}"))?);
    let mut output = Output::new(args.label);
    let mut running = Vec::new();
    for rank in 0..args.ranks {
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.env("TAGWIRE_RANK", rank.to_string()).env("TAGWIRE_SIZE", args.ranks.to_string());
        match group.spawn(command.env("TAGWIRE_ROOT", &root), &signals) {
            Ok(mut child) => {
                output.add(rank, &mut child);
                running.push((rank, child));
            }
            Err(error) => return Ok(cannot_start(rank, &args.command[0], &error)),
        }
    }
    let output = output.start()?;

    let mut job = Job { running, group, output, keep_going: args.keep_going, failure: None, deadline: None };
    job.supervise(&signals)?;
    let Job { group, output, failure, .. } = job;
    output.allow_stragglers();
    drop(group);
    // From here on only our own reader can hold us up, and an interrupt should end that wait.
    drop(signals);
    let written = output.finish();
    match failure {
        Some(code) => Ok(code.into()),
        None => written.map(|()| ExitCode::SUCCESS).map_err(|error| format!("cannot pass on output: {error}").into()),
    }
}

/// Reports the error, and returns the status that a shell would.
fn cannot_start(rank: u32, program: &OsString, error: &io::Error) -> ExitCode {
    let remedy = tagwire::internals::remedy(error);
    let _ = writeln!(io::stderr(), "tagwire: cannot start {program:?} as rank {rank}: {error}{remedy}");
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

struct Job {
    running: Vec<(u32, Child)>,
    group: ProcessGroup,
    output: output::Copier,
    keep_going: bool,
    /// The exit status of the first rank to fail.
    failure: Option<u8>,
    /// When the ranks that still run are killed.
    deadline: Option<Instant>,
}

impl Job {
    fn supervise(&mut self, signals: &Signals) -> io::Result<()> {
        let mut interrupted = false;
        while !self.running.is_empty() {
            match signals.next(self.deadline)? {
                None => self.kill_the_rest(),
                Some(Signal::CHILD) => self.reap()?,
                Some(Signal::TSTP) => {
                    self.pass_on(Signal::TSTP);
                    rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)?;
                }
                Some(Signal::INT) if interrupted => self.kill_the_rest(),
                Some(signal @ (Signal::INT | Signal::TERM | Signal::HUP | Signal::QUIT)) => {
                    interrupted |= signal == Signal::INT;
                    self.pass_on(signal);
                    self.start_grace();
                }
                Some(signal) => self.pass_on(signal),
            }
        }
        Ok(())
    }

    fn reap(&mut self) -> io::Result<()> {
        let mut failed = Vec::new();
        for index in (0..self.running.len()).rev() {
            if let Some(status) = self.running[index].1.try_wait()? {
                let (rank, _) = self.running.remove(index);
                failed.extend((!status.success()).then_some((rank, status)));
            }
        }
        // Of ranks that ended together, one that was killed is the likelier cause: the others noticed, and gave up.
        failed.sort_by_key(|&(rank, status)| (status.signal().is_none(), rank));
        for (rank, status) in failed {
            if self.failure.is_none() || self.keep_going {
                self.output.say(format!("rank {rank} {}", describe(status)));
            }
            self.failure.get_or_insert(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8);
            if !self.keep_going {
                self.start_grace();
            }
        }
        Ok(())
    }

    fn start_grace(&mut self) {
        self.deadline.get_or_insert(Instant::now() + GRACE);
    }

    fn pass_on(&self, signal: Signal) {
        self.group.signal(signal, self.running.iter().map(|(_, child)| child));
    }

    fn kill_the_rest(&mut self) {
        self.output.say(match &self.running[..] {
            [(rank, _)] => format!("killing rank {rank}, which is still running"),
            ranks => format!("killing the {} ranks that are still running", ranks.len()),
        });
        self.pass_on(Signal::KILL);
        self.deadline = None;
    }
}

fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was ended by {}", status.to_string().replace("signal:", "signal")),
    }
}
