//! The launcher's use of signals and process groups.

use std::{
    io::{self, PipeWriter},
    mem::MaybeUninit,
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::{Child, Command},
    ptr,
    time::{Duration, Instant},
};

use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGUSR1, SIGUSR2};
use rustix::{
    fs::{self, Mode, OFlags},
    process::{self, Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, WaitOptions},
};

/// Holds back the signals that the launcher acts on, so that they can be taken one at a time.
pub struct Signals {
    taken: libc::sigset_t,
    mask_before: libc::sigset_t,
}

impl Signals {
    pub fn take() -> io::Result<Signals> {
        // SAFETY: all-zero bytes are an empty `sigset_t`, and every pointer is to a local. `signal` is given only the
        // default and "ignore" actions, so no handler of ours can run.
        unsafe {
            let mut signals: Signals = MaybeUninit::zeroed().assume_init();
            for signal in
                [SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT]
            {
                // An inherited "ignore" would pass to the ranks, and for SIGCHLD lose their statuses. Only nohup's stays.
                if libc::signal(signal, libc::SIG_DFL) == libc::SIG_IGN && signal == SIGHUP {
                    libc::signal(signal, libc::SIG_IGN);
                } else {
                    libc::sigaddset(&mut signals.taken, signal);
                }
            }
            check(libc::sigprocmask(libc::SIG_BLOCK, &signals.taken, &mut signals.mask_before))?;
            Ok(signals)
        }
    }

    /// The next signal and the process that sent it, if one did. `None` at the deadline.
    pub fn next(&self, deadline: Option<Instant>) -> io::Result<Option<(Signal, Option<Pid>)>> {
        loop {
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = timeout.map(|t| libc::timespec { tv_sec: t.as_secs() as _, tv_nsec: t.subsec_nanos() as _ });
            let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
            // SAFETY: the set is initialised, and the other two pointers are null or live for the call. Zeroes are a
            // valid `siginfo_t`, whose process id is a plain number.
            let (number, sender) = unsafe {
                let mut info: libc::siginfo_t = MaybeUninit::zeroed().assume_init();
                (check(libc::sigtimedwait(&self.taken, &mut info, timeout)), Pid::from_raw(info.si_pid().max(0)))
            };
            match number {
                Ok(number) => return Ok(Signal::from_named_raw(number).map(|signal| (signal, sender))),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Stops the launcher's process group with `signal`, as the kernel stops a background job that uses the terminal.
    /// It returns once the launcher is continued.
    pub fn stop_own_group(&self, signal: Signal) {
        let _ = process::kill_current_process_group(signal);
        // SAFETY: all-zero bytes are an empty `sigset_t`, and every pointer is to a local or null.
        unsafe {
            let mut set = MaybeUninit::zeroed().assume_init();
            libc::sigaddset(&mut set, signal.as_raw());
            libc::sigprocmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
            libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        // SAFETY: the set is initialised.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &self.mask_before, ptr::null_mut()) };
    }
}

/// The process group of the ranks and whatever they start. It is killed when this is dropped or the launcher dies.
///
/// A group of their own gives the ranks each terminal signal once, from the launcher. Its leader is a guard, which
/// waits for the launcher's end of a pipe to close: the kernel's parent-death signal alone would miss a program that
/// a rank's shell script has started.
pub struct ProcessGroup {
    guard: Pid,
    _lifeline: PipeWriter,
    files_before: Rlimit,
}

impl ProcessGroup {
    pub fn new() -> io::Result<ProcessGroup> {
        // The launcher holds two pipes for each rank.
        let files_before = process::getrlimit(Resource::Nofile);
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: files_before.maximum, ..files_before });

        let (watched, lifeline) = io::pipe()?;
        // SAFETY: the child makes only async-signal-safe calls, on its own locals, and never returns.
        let guard = unsafe {
            let Some(guard) = Pid::from_raw(check(libc::fork())?) else {
                let mut all = MaybeUninit::uninit();
                libc::sigfillset(all.as_mut_ptr());
                libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), ptr::null_mut());
                libc::close(lifeline.as_raw_fd());
                if libc::setpgid(0, 0) == 0 {
                    libc::read(watched.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1);
                    libc::kill(0, libc::SIGKILL);
                }
                libc::_exit(1)
            };
            guard
        };
        // Both sides do this, since either may run first.
        process::setpgid(Some(guard), Some(guard))?;
        Ok(ProcessGroup { guard, _lifeline: lifeline, files_before })
    }

    /// Starts a rank with the signal mask and limits that the launcher itself was given.
    pub fn spawn(&self, rank: u32, mut command: Command, signals: &Signals) -> io::Result<Child> {
        let (mask, files, launcher) = (signals.mask_before, self.files_before, process::getpid());
        let prepare = move || {
            // This also reaches a rank that leaves the group.
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            process::setrlimit(Resource::Nofile, files)?;
            // Under Yama, this lets the launcher's other descendants copy long messages straight from this rank's
            // memory. Without Yama it fails, and is not needed.
            let _ = process::set_ptracer(process::PTracer::ProcessID(launcher));
            // Only rank 0 may use the controlling terminal. A prompt from another rank would take its input.
            if rank != 0
                && let Ok(terminal) = fs::open(c"/dev/tty", OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
            {
                // SAFETY: this request takes no argument.
                unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
            }
            // The terminal may stop the whole group at any time, and `spawn` would wait for ever for a rank that was
            // stopped before it had executed its program. That ends these handlers.
            extern "C" fn do_nothing(_: libc::c_int) {}
            for signal in [SIGTSTP, SIGTTIN, SIGTTOU] {
                // SAFETY: the handler does nothing.
                unsafe { libc::signal(signal, do_nothing as *const () as libc::sighandler_t) };
            }
            // SAFETY: the set is initialised.
            check(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut()) }).map(drop)
        };
        // SAFETY: `prepare` only makes system calls; it neither allocates nor locks.
        unsafe { command.pre_exec(prepare) }.process_group(self.guard.as_raw_pid()).spawn()
    }

    /// Signals the group, and those of the `unreaped` ranks that have left it, as `timeout` and `setsid` do. The
    /// group `except` is left out.
    pub fn signal<'a>(&self, signal: Signal, unreaped: impl Iterator<Item = &'a Child>, except: Option<Pid>) {
        // No id here can have been reused, since none of these processes has been waited for.
        if except != Some(self.guard) {
            let _ = process::kill_process_group(self.guard, signal);
        }
        for rank in unreaped.map(Pid::from_child) {
            let _ = match process::getpgid(Some(rank)) {
                Ok(group) if group == self.guard || Some(group) == except => Ok(()),
                Ok(group) if group == rank => process::kill_process_group(rank, signal),
                _ => process::kill_process(rank, signal),
            };
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let _ = process::kill_process_group(self.guard, Signal::KILL);
        let _ = process::waitpid(Some(self.guard), WaitOptions::empty());
    }
}

/// Waits until `child` has stopped or ended, but not for long, since it may ignore the signal. It is not reaped.
pub fn wait_until_stopped(child: &Child) {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let deadline = Instant::now() + Duration::from_millis(250);
    while matches!(process::waitid(WaitId::Pid(Pid::from_child(child)), options), Ok(None)) && Instant::now() < deadline
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
