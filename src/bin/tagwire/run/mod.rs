//! `tagwire run`: starts the ranks of a job on this machine and stays with them until all have ended.
//!
//! No rank outlives the launcher, however it ends. The main thread takes signals and reaps ranks; a second one copies
//! their output, so that a reader who has stopped reading cannot keep a signal from being passed on.

mod lines;
mod output;
mod system;
mod terminal;

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    process::{Child, Command, ExitCode, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal};

use self::{
    output::Output,
    system::{ProcessGroup, Signals},
    terminal::Terminal,
};
use crate::Outcome;

/// How long the ranks get to end by themselves after one has failed or the launcher was told to end.
const GRACE: Duration = Duration::from_secs(5);
/// A rank that crashes closes its connections before it can be reaped, so another may notice and exit this much sooner.
const CRASH_LAG: Duration = Duration::from_millis(500);
/// How often to look whether rank 0 has changed its process group, if there is a terminal.
const FOLLOW_EVERY: Duration = Duration::from_millis(200);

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
    let terminal = Terminal::open().map_err(|error| format!("cannot start the terminal's relay: {error}"))?;
    let group = ProcessGroup::new().map_err(|error| format!("cannot start the ranks' process group: {error}"))?;
    // With a Unix socket as their root, the ranks need no secret from us: rank 0 makes one.
    let root = format!("@run-{:016x}", getrandom::u64().map_err(|error| format!("no random numbers: {error}"))?);
    let mut output = Output::new(args.ranks, args.label);
    let mut running = Vec::new();
    // With a terminal, rank 0 starts last. Its first read stops the whole group, and `spawn` would wait for ever for a
    // rank that was stopped before it had executed its program.
    let first = u32::from(terminal.is_some());
    for rank in (first..args.ranks).chain(0..first) {
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]);
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.env("TAGWIRE_RANK", rank.to_string()).env("TAGWIRE_SIZE", args.ranks.to_string());
        command.env("TAGWIRE_ROOT", &root);
        match output.connect(rank, &mut command).and_then(|()| group.spawn(rank, command, &signals)) {
            Ok(child) => running.push((rank, child)),
            Err(error) => return Ok(cannot_start(rank, &args.command[0], &error)),
        }
    }
    running.sort_by_key(|&(rank, _)| rank);
    let output = output.start()?;

    let keep_going = args.keep_going;
    let mut job = Job { running, group, terminal, output, keep_going, failure: None, passed_on: None, deadline: None };
    job.supervise(&signals)?;
    let Job { group, terminal, output, failure, .. } = job;
    drop(terminal);
    // The relay's copy of a Ctrl-C may come after the ranks have dealt with it and ended.
    while signals.next(Some(Instant::now()))?.is_some() {}
    output.allow_stragglers();
    drop(group);
    // From here on only our own reader can hold us up, and an interrupt should end that wait.
    drop(signals);
    let written = output.finish();
    match failure {
        Some((status, _)) => Ok(shell_status(status).into()),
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
    /// In order of rank.
    running: Vec<(u32, Child)>,
    group: ProcessGroup,
    terminal: Option<Terminal>,
    output: output::Copier,
    keep_going: bool,
    /// How the first rank to fail ended, and when.
    failure: Option<(ExitStatus, Instant)>,
    /// The last signal with which the launcher has tried to end the ranks.
    passed_on: Option<Signal>,
    /// When the ranks that still run are killed.
    deadline: Option<Instant>,
}

impl Job {
    fn supervise(&mut self, signals: &Signals) -> io::Result<()> {
        let mut interrupted = false;
        while let Some((lowest_rank, child)) = self.running.first() {
            let next_look = self.terminal.as_mut().filter(|_| *lowest_rank == 0).map(|terminal| {
                terminal.follow(child);
                Instant::now() + FOLLOW_EVERY
            });
            let Some((signal, sender)) = signals.next(self.deadline.into_iter().chain(next_look).min())? else {
                if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                    self.kill_the_rest();
                }
                continue;
            };
            let except = self.terminal.as_ref().and_then(|terminal| terminal.already_signalled(sender));
            match signal {
                Signal::CHILD => self.reap()?,
                Signal::TSTP => {
                    self.suspend(except, || _ = rustix::process::kill_process(rustix::process::getpid(), Signal::STOP));
                }
                Signal::TTIN | Signal::TTOU => {
                    if self.terminal.as_ref().is_none_or(|terminal| terminal.grant(sender).is_err()) {
                        self.suspend(except, || signals.stop_own_group(signal));
                    }
                }
                Signal::INT if interrupted => self.kill_the_rest(),
                Signal::INT | Signal::TERM | Signal::HUP | Signal::QUIT => {
                    interrupted |= signal == Signal::INT;
                    self.passed_on = Some(signal);
                    self.pass_on(signal, except);
                    self.start_grace();
                }
                _ => self.pass_on(signal, except),
            }
        }
        Ok(())
    }

    /// Stops the ranks, and then the launcher by `stop`. The time until it is continued is added to the grace.
    fn suspend(&mut self, except: Option<Pid>, stop: impl FnOnce()) {
        self.pass_on(Signal::TSTP, except);
        if let (Some(_), Some((0, rank_0))) = (&self.terminal, self.running.first()) {
            // Until it has stopped, a read that it has begun would take keys that are meant for the shell.
            system::wait_until_stopped(rank_0);
        }
        self.terminal.iter().for_each(Terminal::take_back);
        let start = Instant::now();
        stop();
        self.deadline = self.deadline.map(|deadline| deadline + start.elapsed());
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
        failed.into_iter().for_each(|(rank, status)| self.record_failure(rank, status));
        Ok(())
    }

    /// The order in which ranks are reaped does not show which failed first, so each one is named.
    fn record_failure(&mut self, rank: u32, status: ExitStatus) {
        let is_our_doing = self.passed_on.is_some_and(|signal| status.signal() == Some(signal.as_raw()));
        if !is_our_doing || self.failure.is_none() || self.keep_going {
            self.output.say(format!("rank {rank} {}", describe(status)), Some(rank));
        }
        let crashed = status.signal().is_some() && !is_our_doing;
        self.failure.take_if(|(first, when)| crashed && first.signal().is_none() && when.elapsed() < CRASH_LAG);
        self.failure.get_or_insert((status, Instant::now()));
        if !self.keep_going {
            self.start_grace();
        }
    }

    fn start_grace(&mut self) {
        self.deadline.get_or_insert(Instant::now() + GRACE);
    }

    fn pass_on(&self, signal: Signal, except: Option<Pid>) {
        self.group.signal(signal, self.running.iter().map(|(_, child)| child), except);
    }

    fn kill_the_rest(&mut self) {
        let text = match &self.running[..] {
            [(rank, _)] => format!("killing rank {rank}, which is still running"),
            ranks => format!("killing the {} ranks that are still running", ranks.len()),
        };
        self.output.say(text, None);
        self.passed_on = Some(Signal::KILL);
        self.pass_on(Signal::KILL, None);
        self.deadline = None;
    }
}

/// The exit status as a shell reports it.
fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was ended by {}", status.to_string().replace("signal:", "signal")),
    }
}
