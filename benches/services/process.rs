//! Server processes, their cores, and what the kernel says that a process uses.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, panic, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::echo::Stack;

static SERVER_CORES: OnceLock<CpuSet> = OnceLock::new();

/// Keeps this process to one half of the cores, and its servers to the other. Returns how many each has.
pub(crate) fn take_half_of_the_cores() -> usize {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let (half, mut own, mut servers) = ((cores.len() / 2).max(1), CpuSet::new(), CpuSet::new());
    cores.iter().take(half).for_each(|&core| own.set(core));
    cores.iter().rev().take(half).for_each(|&core| servers.set(core));
    sched_setaffinity(None, &own).unwrap();
    SERVER_CORES.get_or_init(|| servers);
    half
}

/// Runs `work` while a thread computes on each of the clients' and the servers' cores.
pub(crate) fn with_busy_cores(work: impl FnOnce()) {
    let (is_over, own) = (&AtomicBool::new(false), sched_getaffinity(None).unwrap());
    thread::scope(|scope| {
        for core in (0..CpuSet::MAX_CPU).filter(|&core| own.is_set(core) || SERVER_CORES.wait().is_set(core)) {
            scope.spawn(move || {
                let mut only = CpuSet::new();
                only.set(core);
                sched_setaffinity(None, &only).unwrap();
                while !is_over.load(Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(work));
        is_over.store(true, Relaxed);
        outcome.unwrap_or_else(|carried| panic::resume_unwind(carried));
    });
}

/// An echo server, which ends when this is dropped or this process ends.
pub struct Server {
    child: Child,
    pub address: SocketAddr,
}

impl Server {
    pub(crate) fn start(stack: Stack, threads: usize) -> Server {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--serve", &(stack as usize).to_string(), &threads.to_string()]);
        // A child gets the cores of the thread that starts it.
        let starting = thread::spawn(move || {
            sched_setaffinity(None, SERVER_CORES.wait()).unwrap();
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
        });
        let mut child = starting.join().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().expect("the server failed").unwrap();
        Server { child, address: line.parse().unwrap() }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This closes its input first.
        self.child.wait().unwrap();
    }
}

/// The server's side: runs until its input ends.
pub(crate) fn serve(stack: Stack, threads: usize) -> ! {
    thread::spawn(move || stack.serve(threads, |address| println!("{address}")));
    let _ = std::io::stdin().read(&mut [0]);
    std::process::exit(0)
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub resident_kib: f64,
    pub descriptors: usize,
    /// Of the threads that are alive.
    pub cpu: Duration,
}

impl Usage {
    pub(crate) fn of(process: u32) -> Usage {
        let entries = |folder| fs::read_dir(format!("/proc/{process}/{folder}")).unwrap().map(Result::unwrap);
        let first_number = |text: &str| text.split_whitespace().next().unwrap().parse::<u64>().unwrap();
        let memory = fs::read_to_string(format!("/proc/{process}/smaps_rollup")).unwrap();
        let threads = entries("task").filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        Usage {
            resident_kib: first_number(memory.split_once("Rss:").unwrap().1) as f64,
            descriptors: entries("fd").count(),
            cpu: Duration::from_nanos(threads.map(|times| first_number(&times)).sum()),
        }
    }
}
