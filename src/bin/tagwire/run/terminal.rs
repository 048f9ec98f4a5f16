//! Job control: lets rank 0 use the terminal when the launcher is in the foreground, and stops the job when it is not.
//!
//! The ranks have a process group of their own, so to the kernel they are in the background. When rank 0 reads the
//! terminal or changes its modes, the kernel therefore stops that group with `SIGTTIN` or `SIGTTOU`. A helper process
//! in the group, the relay, reports this to the launcher:
//!
//! | the launcher is in the | it then |
//! |---|---|
//! | foreground | gives the terminal to rank 0's group, and continues that group |
//! | background | stops too, until the shell's `fg` |
//!
//! A job that never reads the terminal never takes it. Once it has, Ctrl-C and Ctrl-Z go to rank 0's group, and the
//! relay repeats them to the launcher's.

use std::{io, mem::MaybeUninit, os::fd::OwnedFd, process::Child, ptr};

use libc::{SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU};
use rustix::{
    fs::{self, Mode, OFlags},
    process::{self, Pid, Signal, WaitOptions},
    termios::{tcgetpgrp, tcsetpgrp},
};

use super::system::check;

pub struct Terminal {
    tty: OwnedFd,
    relay: Pid,
    /// The process group of rank 0, and of the relay.
    rank_0_group: Pid,
}

impl Terminal {
    /// `None` if the launcher has no controlling terminal. Call this while the process has only one thread.
    pub fn open() -> io::Result<Option<Terminal>> {
        let Ok(tty) = fs::open(c"/dev/tty", OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) else { return Ok(None) };
        let (launcher, own_group) = (process::getpid(), process::getpgrp());
        // SAFETY: the child makes only async-signal-safe calls, and never returns.
        let Some(relay) = Pid::from_raw(check(unsafe { libc::fork() })?) else { relay(launcher, own_group) };
        // In the launcher's group it would hear its own signals.
        process::setpgid(Some(relay), Some(relay))?;
        Ok(Some(Terminal { tty, relay, rank_0_group: relay }))
    }

    /// Moves the relay to rank 0's group. Call it from time to time, since a wrapper such as `timeout` makes its own.
    pub fn follow(&mut self, rank_0: &Child) {
        let Ok(group) = process::getpgid(Some(Pid::from_child(rank_0))) else { return };
        if group != self.rank_0_group && process::setpgid(Some(self.relay), Some(group)).is_ok() {
            self.take_back();
            self.rank_0_group = group;
            // If it was stopped before the relay arrived, it now tries the terminal again.
            let _ = process::kill_process_group(group, Signal::CONT);
        }
    }

    /// The group that has had a signal already, if `sender` is the relay.
    pub fn already_signalled(&self, sender: Option<Pid>) -> Option<Pid> {
        (sender == Some(self.relay)).then_some(self.rank_0_group)
    }

    /// Answers a `SIGTTIN` or `SIGTTOU` by giving the terminal to whoever wants it: rank 0, or a program in the
    /// launcher's pipeline. Fails if the job is in the background.
    pub fn grant(&self, sender: Option<Pid>) -> io::Result<()> {
        if ![process::getpgrp(), self.rank_0_group].contains(&tcgetpgrp(&self.tty)?) {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let group = self.already_signalled(sender).unwrap_or(process::getpgrp());
        tcsetpgrp(&self.tty, group)?;
        Ok(process::kill_process_group(group, Signal::CONT)?)
    }

    /// Returns the terminal to the launcher's group, if rank 0's has it.
    pub fn take_back(&self) {
        if tcgetpgrp(&self.tty) == Ok(self.rank_0_group) {
            let _ = tcsetpgrp(&self.tty, process::getpgrp());
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.take_back();
        let _ = process::kill_process(self.relay, Signal::KILL);
        let _ = process::waitpid(Some(self.relay), WaitOptions::empty());
    }
}

/// The relay's whole life.
fn relay(launcher: Pid, launchers_group: Pid) -> ! {
    let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
    let (mut all, mut info) = (MaybeUninit::uninit(), MaybeUninit::<libc::siginfo_t>::zeroed());
    // SAFETY: every pointer is to a local. `sigfillset` initialises the set, and zeroes are a valid `siginfo_t`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), ptr::null_mut());
        while process::getppid() == Some(launcher) {
            match libc::sigwaitinfo(all.as_ptr(), info.as_mut_ptr()) {
                signal @ (SIGTTIN | SIGTTOU) => libc::kill(launcher.as_raw_pid(), signal),
                // Only those from the keyboard: the others are the launcher's own, passed on.
                signal @ (SIGINT | SIGQUIT | SIGTSTP) if info.assume_init_ref().si_code == libc::SI_KERNEL => {
                    libc::killpg(launchers_group.as_raw_pid(), signal)
                }
                _ => 0,
            };
        }
        libc::_exit(0)
    }
}
