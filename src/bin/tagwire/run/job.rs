//! The running job: passes signals on, reaps and restarts ranks, and decides the exit status.

use std::{
    collections::HashMap,
    io,
    os::unix::process::ExitStatusExt,
    process::{Child, ExitStatus},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal};
use tagwire::internals::Supervisor;

use super::{Starter, system, terminal::Terminal};

/// How long the ranks get to end by themselves after one has failed or the launcher was told to end.
const GRACE: Duration = Duration::from_secs(5);
/// How much later a cause may be seen than its effect: a rank's crash than the exit of one that noticed it, or a Ctrl-C
/// than the end of the ranks that it reached.
const LAG: Duration = Duration::from_millis(500);
/// How often to look whether rank 0 has changed its process group, if there is a terminal.
const FOLLOW_EVERY: Duration = Duration::from_millis(200);
/// How long the ranks get to say what they wait for.
const REPORT_PATIENCE: Duration = Duration::from_secs(2);
/// The exit status after `--timeout`, as that of the `timeout` command.
const TIMED_OUT: u8 = 124;

pub struct Job<'a> {
    starter: &'a Starter,
    /// In order of rank.
    running: Vec<(u32, Child)>,
    terminal: Option<Terminal>,
    supervisor: Option<Supervisor>,
    restarts: u32,
    /// When each rank was last restarted.
    restarted: HashMap<u32, Instant>,
    /// How many ranks have failed for good.
    losses: u32,
    /// Whether the job has failed, or was told to end.
    is_ending: bool,
    /// When `--timeout` expires, until it has.
    time_limit: Option<Instant>,
    has_timed_out: bool,
    /// How the first rank to fail ended, and when.
    failure: Option<(ExitStatus, Instant)>,
    /// The last signal with which the launcher has tried to end the ranks.
    passed_on: Option<Signal>,
    /// When the ranks that still run are killed.
    deadline: Option<Instant>,
}

impl Job<'_> {
    pub fn new(
        starter: &Starter,
        running: Vec<(u32, Child)>,
        terminal: Option<Terminal>,
        supervisor: Option<Supervisor>,
    ) -> Job<'_> {
        Job {
            starter,
            running,
            terminal,
            supervisor,
            restarts: 0,
            restarted: HashMap::new(),
            losses: 0,
            is_ending: false,
            time_limit: starter.args.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            has_timed_out: false,
            failure: None,
            passed_on: None,
            deadline: None,
        }
    }

    /// Stays until all ranks have ended. Returns the exit status, unless the job has succeeded.
    pub fn supervise(mut self) -> io::Result<Option<u8>> {
        let (signals, mut interrupted) = (&self.starter.signals, false);
        while let Some((lowest_rank, child)) = self.running.first() {
            let next_look = self.terminal.as_mut().filter(|_| *lowest_rank == 0).map(|terminal| {
                terminal.follow(child);
                Instant::now() + FOLLOW_EVERY
            });
            let next_look = [self.deadline, self.time_limit, next_look].into_iter().flatten().min();
            let Some((signal, sender)) = signals.next(next_look)? else {
                if self.time_limit.take_if(|limit| *limit <= Instant::now()).is_some() {
                    self.time_out();
                }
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
                    self.end_with(signal, except);
                }
                _ => self.pass_on(signal, except),
            }
        }
        let failure = self.failure.filter(|_| self.is_ending).map(|(status, _)| shell_status(status));
        Ok(self.has_timed_out.then_some(TIMED_OUT).or(failure))
    }

    fn end_with(&mut self, signal: Signal, except: Option<Pid>) {
        // A failure that was tolerated does not give the status.
        self.failure.take_if(|_| !self.is_ending);
        (self.passed_on, self.is_ending, self.time_limit) = (Some(signal), true, None);
        self.pass_on(signal, except);
        // The terminal has signalled the ranks itself, and one that ended of that may have been restarted since.
        let missed_it = |rank: &u32| except.is_some() && self.restarted.get(rank).is_some_and(|at| at.elapsed() < LAG);
        for (_, child) in self.running.iter().filter(|(rank, _)| missed_it(rank)) {
            let _ = rustix::process::kill_process(Pid::from_child(child), signal);
        }
        self.start_grace();
    }

    fn time_out(&mut self) {
        let (output, limit) = (&self.starter.output, self.starter.args.timeout.unwrap_or_default());
        output.say(format!("the job has not ended after {limit:?} (--timeout)"), None);
        let mut reports = self.supervisor.as_ref().map(|it| it.reports(REPORT_PATIENCE)).unwrap_or_default();
        for &(rank, _) in &self.running {
            let silent = || vec!["no answer: it is stopped, or is not between tagwire::init and its end".to_owned()];
            for line in reports.remove(&rank).unwrap_or_else(silent).iter().flat_map(|report| report.lines()) {
                output.say(format!("rank {rank}: {line}"), Some(rank));
            }
        }
        self.has_timed_out = true;
        self.end_with(Signal::TERM, None);
    }

    /// Stops the ranks, and then the launcher by `stop`. The time until it is continued does not count.
    fn suspend(&mut self, except: Option<Pid>, stop: impl FnOnce()) {
        self.pass_on(Signal::TSTP, except);
        if let (Some(_), Some((0, rank_0))) = (&self.terminal, self.running.first()) {
            // Until it has stopped, a read that it has begun would take keys that are meant for the shell.
            system::wait_until_stopped(rank_0);
        }
        self.terminal.iter().for_each(Terminal::take_back);
        let start = Instant::now();
        stop();
        [&mut self.deadline, &mut self.time_limit].into_iter().flatten().for_each(|at| *at += start.elapsed());
    }

    fn reap(&mut self) -> io::Result<()> {
        let mut failed = Vec::new();
        for index in (0..self.running.len()).rev() {
            if let Some(status) = self.running[index].1.try_wait()? {
                let (rank, _) = self.running.remove(index);
                if status.success() { self.announce_end(rank) } else { failed.push((rank, status)) }
            }
        }
        // Of ranks that ended together, one that was killed is the likelier cause: the others noticed, and gave up.
        failed.sort_by_key(|&(rank, status)| (status.signal().is_none(), rank));
        for (rank, status) in failed {
            let is_interrupted =
                self.terminal.is_some() && matches!(status.signal(), Some(libc::SIGINT | libc::SIGQUIT));
            if self.is_ending
                || is_interrupted
                || self.restarts == self.starter.args.respawn
                || !self.restart(rank, status)
            {
                self.record_failure(rank, status);
            }
        }
        Ok(())
    }

    /// Says whether that worked.
    fn restart(&mut self, rank: u32, status: ExitStatus) -> bool {
        let (Starter { args, output, .. }, mut streams) = (self.starter, Vec::new());
        self.restarts += 1;
        self.restarted.insert(rank, Instant::now());
        let count = format!("{} of {}", self.restarts, args.respawn);
        let started = self.starter.start(rank, &mut streams).map(|child| {
            output.say(format!("rank {rank} {}; restarting it ({count})", describe(status)), Some(rank));
            output.add(streams);
            self.running.insert(self.running.partition_point(|&(other, _)| other < rank), (rank, child));
        });
        started.inspect_err(|error| output.say(format!("cannot restart rank {rank}: {error}"), Some(rank))).is_ok()
    }

    fn announce_end(&self, rank: u32) {
        self.supervisor.iter().for_each(|supervisor| supervisor.announce_end(rank));
    }

    /// The order in which ranks are reaped does not show which failed first, so each one is named.
    fn record_failure(&mut self, rank: u32, status: ExitStatus) {
        let Starter { args, output, .. } = self.starter;
        self.announce_end(rank);
        self.losses += 1;
        // A job none of whose ranks has succeeded has failed.
        self.is_ending |= self.losses > args.tolerate || self.losses == args.ranks;
        let is_our_doing = self.passed_on.is_some_and(|signal| status.signal() == Some(signal.as_raw()));
        if !self.is_ending {
            let count = format!("{} of {}", self.losses, args.tolerate);
            output.say(format!("rank {rank} {}; going on without it ({count})", describe(status)), Some(rank));
        } else if !is_our_doing || (self.failure.is_none() && !self.has_timed_out) || args.keep_going {
            output.say(format!("rank {rank} {}", describe(status)), Some(rank));
        }
        let crashed = status.signal().is_some() && !is_our_doing;
        self.failure.take_if(|(first, when)| crashed && first.signal().is_none() && when.elapsed() < LAG);
        self.failure.get_or_insert((status, Instant::now()));
        if self.is_ending && !args.keep_going {
            self.start_grace();
        }
    }

    fn start_grace(&mut self) {
        self.deadline.get_or_insert(Instant::now() + GRACE);
    }

    fn pass_on(&self, signal: Signal, except: Option<Pid>) {
        self.starter.group.signal(signal, self.running.iter().map(|(_, child)| child), except);
    }

    fn kill_the_rest(&mut self) {
        let text = match &self.running[..] {
            [(rank, _)] => format!("killing rank {rank}, which is still running"),
            ranks => format!("killing the {} ranks that are still running", ranks.len()),
        };
        self.starter.output.say(text, None);
        (self.passed_on, self.time_limit) = (Some(Signal::KILL), None);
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
