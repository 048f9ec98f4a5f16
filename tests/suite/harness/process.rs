//! The conditions under which one process runs: environment, limits, refused system calls and user.

use std::{
    env,
    ffi::{OsStr, OsString},
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
};

use rustix::process::{DumpableBehavior, Resource, Rlimit, Signal};

use super::Variant;

/// A user and group id with no privileges.
const NOBODY: u32 = 65534;

/// How to start a rank of a [`Job`](super::Job), or any other command.
#[derive(Clone, Default)]
#[must_use]
pub struct Process {
    /// Applied in order; `None` unsets.
    variables: Vec<(String, Option<OsString>)>,
    limits: Vec<(Resource, u64)>,
    refusals: Vec<(libc::c_long, i32)>,
    prefix: Vec<OsString>,
    user: Option<u32>,
    /// The wait status that counts as success.
    ending: ExitStatus,
    pub(super) prints: bool,
}

impl Process {
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Process {
        self.variables.push((name.to_owned(), Some(value.as_ref().to_owned())));
        self
    }

    pub fn unset(mut self, name: &str) -> Process {
        self.variables.push((name.to_owned(), None));
        self
    }

    pub fn variant(self, variant: Variant) -> Process {
        variant.settings().into_iter().fold(self, |process, (name, value)| process.env(name, value))
    }

    /// Sets a soft resource limit, and lowers the hard one to match.
    pub fn limit(mut self, resource: Resource, value: u64) -> Process {
        self.limits.push((resource, value));
        self
    }

    /// Makes a system call, such as `libc::SYS_memfd_create`, fail with `errno`, as a container's seccomp profile does.
    pub fn refuse(mut self, call: libc::c_long, errno: i32) -> Process {
        self.refusals.push((call, errno));
        self
    }

    /// Starts the process through another command, such as `["ip", "netns", "exec", NAME]`.
    pub fn prefix(mut self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Process {
        self.prefix.extend(words.into_iter().map(|word| word.as_ref().to_owned()));
        self
    }

    /// Runs a rank's body as another user, which takes root.
    pub fn user(mut self, id: u32) -> Process {
        self.user = Some(id);
        self
    }

    /// Runs a rank's body without root, which slips past most limits.
    pub fn unprivileged(self) -> Process {
        if rustix::process::geteuid().is_root() { self.user(NOBODY) } else { self }
    }

    /// Expects the rank to end by `SIGKILL`.
    #[expect(clippy::wrong_self_convention, reason = "it reads as a statement about the rank")]
    pub fn is_killed(mut self) -> Process {
        self.ending = ExitStatus::from_raw(libc::SIGKILL);
        self
    }

    /// Lets the rank write to stdout and stderr.
    pub fn may_print(mut self) -> Process {
        self.prints = true;
        self
    }

    /// A command for `program` under these conditions, which dies with the calling thread.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        assert!(self.user.is_none(), "only a rank can change its user");
        self.command_with(program, &[])
    }

    pub(super) fn command_with(&self, program: impl AsRef<OsStr>, defaults: &[(&str, String)]) -> Command {
        let mut words = self.prefix.iter().map(OsString::as_os_str).chain([program.as_ref()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env_remove("RUST_LOG");
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TAGWIRE_")) {
            command.env_remove(name);
        }
        command.envs(defaults.iter().cloned());
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let (limits, filter) = (self.limits.clone(), seccomp_filter(&self.refusals));
        let confine = move || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            for &(resource, value) in &limits {
                rustix::process::setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) })?;
            }
            filter.as_deref().map_or(Ok(()), install)
        };
        // SAFETY: `confine` only makes system calls; it neither allocates nor locks.
        unsafe { command.pre_exec(confine) };
        command
    }

    pub(super) fn changes_user(&self) -> bool {
        self.user.is_some()
    }

    pub(super) fn expects(&self, ending: ExitStatus) -> bool {
        ending == self.ending
    }

    /// The part that a rank applies to itself. The user changes only now, since another user may not be allowed to
    /// reach the test binary.
    pub(super) fn enter(&self) {
        // SAFETY: plain system calls on numbers. From here on stdout is watched too; so far it was libtest's.
        assert_eq!(unsafe { libc::dup2(2, 1) }, 1);
        if let Some(id) = self.user {
            // SAFETY: plain system calls on numbers, and an empty list.
            let results = unsafe { [libc::setgroups(0, std::ptr::null()), libc::setgid(id), libc::setuid(id)] };
            assert_eq!(results, [0; 3], "cannot become user {id}");
            rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        }
        // A change of user clears this, and so does a prefix command that forks.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    }
}

fn seccomp_filter(refusals: &[(libc::c_long, i32)]) -> Option<Vec<libc::sock_filter>> {
    let step = |code: u32, skip_if_false, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let load_call_number = step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0);
    let mut filter = vec![load_call_number];
    for &(call, errno) in refusals {
        filter.push(step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32));
        filter.push(step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32));
    }
    filter.push(step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW));
    (!refusals.is_empty()).then_some(filter)
}

fn install(filter: &[libc::sock_filter]) -> io::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // SAFETY: `program` describes `filter`, which the kernel only copies.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as libc::c_ulong, &program) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
