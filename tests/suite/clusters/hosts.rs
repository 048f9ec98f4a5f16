//! Hosts for a test: network namespaces joined by a bridge, with no route to anywhere else.
//!
//! They have no names and are held only by descriptors, so they end with the test, however it ends.

use std::{
    fs::{self, File},
    io::Write,
    os::fd::AsRawFd,
    process::{Command, Stdio},
    thread,
};

use tempfile::NamedTempFile;

use crate::harness::{Job, Process, have_program, have_root, in_parent, left_out};

/// In a rank: the path of the switch's namespace, and of the file that stands in for `/etc/hosts`.
const SWITCH: &str = "TEST_SWITCH";
const NAMES: &str = "TEST_NAMES";

/// In a rank, which passes through the test's code too, this is empty and does nothing.
#[derive(Default)]
pub struct Hosts {
    /// The hosts, then the switch.
    namespaces: Vec<File>,
    name_files: Vec<NamedTempFile>,
}

impl Hosts {
    /// `count` hosts, each with `eth0` at 10.9.0.(number + 1). `None` if the test must be left out.
    pub fn new(count: usize) -> Option<Hosts> {
        let hosts = Hosts::unwired(count)?;
        hosts.wire("eth0", |host| format!("10.9.0.{}/24", host + 1));
        Some(hosts)
    }

    /// Hosts that have only loopback.
    pub fn unwired(count: usize) -> Option<Hosts> {
        let make = || {
            (have_root() && have_program("ip", "iproute2") && have_program("nsenter", "util-linux")).then_some(())?;
            let namespaces = (0..=count).map(|_| new_namespace()).collect::<Result<_, _>>();
            let namespaces = namespaces.map_err(|error| left_out(&format!("network namespaces ({error})"))).ok()?;
            let hosts = Hosts { namespaces, name_files: Vec::new() };
            (0..count).for_each(|host| hosts.ip(host, "link set lo up"));
            Some(hosts)
        };
        in_parent(make).unwrap_or(Some(Hosts::default()))
    }

    /// Gives every host an `interface` on a bridge of its own.
    pub fn wire(&self, interface: &str, address: impl Fn(usize) -> String) {
        let Some(switch) = self.namespaces.len().checked_sub(1) else { return };
        self.ip(switch, &format!("link add {interface} up type bridge"));
        for host in 0..switch {
            let peer = format!("peer {interface} netns {}", self.path(host));
            self.ip(switch, &format!("link add {interface}-{host} up master {interface} type veth {peer}"));
            let flags = if address(host).contains(':') { "nodad" } else { "" };
            self.ip(host, &format!("address add {} dev {interface} {flags}\nlink set {interface} up", address(host)));
        }
    }

    /// Runs lines of `ip` commands on a host.
    pub fn ip(&self, host: usize, commands: &str) {
        if !self.namespaces.is_empty() {
            ip(&self.path(host), commands);
        }
    }

    /// Gives the next host, from the first on, an `/etc/hosts` with these lines.
    pub fn with_names(mut self, lines: &str) -> Hosts {
        in_parent(|| {
            self.name_files.push(NamedTempFile::new().unwrap());
            writeln!(self.name_files.last().unwrap(), "{lines}").unwrap();
        });
        self
    }

    /// The path of a host's namespace.
    pub fn path(&self, host: usize) -> String {
        let path = |file: &File| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        self.namespaces.get(host).map(path).unwrap_or_default()
    }

    /// Puts a process on a host.
    pub fn place(&self, host: usize, process: Process) -> Process {
        let switch = self.path(self.namespaces.len().saturating_sub(1));
        let process = process.prefix(["nsenter", &format!("--net={}", self.path(host))]).env(SWITCH, switch);
        let Some(names) = self.name_files.get(host) else { return process };
        let script = format!("mount --bind \"${NAMES}\" /etc/hosts && exec \"$@\"");
        process.env(NAMES, names.path()).prefix(["unshare", "--mount", "sh", "-c", &script, "sh"])
    }

    /// A job with `each` ranks on each of the first `count` hosts, which meets at the first.
    pub fn job(&self, count: usize, each: usize) -> Job {
        let job = Job::new(count * each).env("TAGWIRE_ROOT", "10.9.0.1:7000");
        // An RDMA device would be preferred to the network under test.
        let has_verbs = cfg!(any(feature = "verbs", feature = "verbs-bundled"));
        let job = if has_verbs { job.env("TAGWIRE_TRANSPORTS", "shm,tcp") } else { job };
        (0..count * each).fold(job, |job, rank| job.rank(rank, |process| self.place(rank / each, process)))
    }
}

/// In a rank: makes the switch drop all that goes to or from a host's `eth0`, and tells nobody.
pub fn silence(host: usize) {
    ip(&std::env::var(SWITCH).unwrap(), &format!("link set eth0-{host} nomaster"));
}

/// In a rank: replaces its host's `/etc/hosts`.
pub fn set_names(lines: &str) {
    fs::write(std::env::var(NAMES).unwrap(), format!("{lines}\n")).unwrap();
}

fn new_namespace() -> std::io::Result<File> {
    let enter = || {
        // SAFETY: this moves only the calling thread, which ends at once, and leaves its descriptors shared.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }?;
        File::open("/proc/thread-self/ns/net")
    };
    thread::spawn(enter).join().unwrap()
}

fn ip(namespace: &str, commands: &str) {
    let mut ip = Command::new("nsenter");
    let mut ip = ip.args([&format!("--net={namespace}"), "ip", "-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    writeln!(ip.stdin.take().unwrap(), "{commands}").unwrap();
    assert!(ip.wait().unwrap().success(), "{commands}");
}
