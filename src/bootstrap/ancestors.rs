//! This process's parent, grandparent and so on, as `/proc` shows them.
//!
//! Their environments show who set a variable: it is the nearest ancestor that was started without it.

use std::{collections::HashMap, fs};

use rustix::process::Pid;

/// Ends the walk even if reused process ids form a loop.
const MOST_ANCESTORS: usize = 64;

/// What cannot be read, as of another user's process, is empty.
pub(super) struct Ancestor {
    pub pid: Pid,
    /// The program's name, which the kernel cuts to 15 bytes.
    pub name: String,
    pub arguments: Vec<String>,
    /// The environment with which it was started. Its later changes do not show.
    pub variables: HashMap<String, String>,
}

/// The parent first. The list ends at the edge of a container.
pub(super) fn read() -> Vec<Ancestor> {
    let pids = std::iter::successors(parent_of("self"), |pid| parent_of(&pid.as_raw_pid().to_string()));
    pids.take(MOST_ANCESTORS).map(Ancestor::read).collect()
}

fn parent_of(process: &str) -> Option<Pid> {
    let status = read_file(process, "status");
    Pid::from_raw(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?)
}

fn read_file(process: impl std::fmt::Display, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{process}/{name}")).unwrap_or_default()).into_owned()
}

impl Ancestor {
    fn read(pid: Pid) -> Ancestor {
        let file = |name| read_file(pid.as_raw_pid(), name);
        let variable = |pair: &str| pair.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
        Ancestor {
            pid,
            name: file("comm").trim_end().to_owned(),
            arguments: file("cmdline").split_terminator('\0').map(String::from).collect(),
            variables: file("environ").split('\0').filter_map(variable).collect(),
        }
    }

    /// The list of its memory mappings.
    pub fn mappings(&self) -> String {
        read_file(self.pid.as_raw_pid(), "maps")
    }

    /// Whether it is a shell that reads typed commands: one that was given neither a script nor `-c COMMAND`.
    pub fn is_interactive_shell(&self) -> bool {
        const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "fish", "ksh", "csh", "tcsh"];
        SHELLS.contains(&&*self.name) && self.arguments.iter().skip(1).all(|argument| argument.starts_with('-'))
    }
}
