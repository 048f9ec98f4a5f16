//! The benchmark's other processes, and the cores that they run on.

use std::io::{BufRead, BufReader, Read};
use std::process::{self, ChildStdout, Command, Stdio};
use std::thread;

use rustix::process::{Pid, Signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The first argument of a child.
pub const FLAG: &str = "--child";

/// This program in another role. It ends when this is dropped, or this process ends.
pub struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    pub fn start(role: &[&str]) -> Child {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let mut process = command.arg(FLAG).args(role).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Child { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    pub fn read_line(&mut self) -> String {
        (&mut self.output).lines().next().expect("a child has failed").unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.process), signal).unwrap();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

/// The child's side: does `work` until that or its input ends.
pub fn run(work: impl FnOnce()) -> ! {
    thread::spawn(|| process::exit(std::io::stdin().read(&mut [0]).is_err().into()));
    work();
    process::exit(0)
}

/// Starts a server on the last core, and gives `client` the line that it prints, on the first.
pub fn with_server<T: Send>(role: &[&str], client: impl FnOnce(&str) -> T + Send) -> T {
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let move_to = |core: usize| {
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only).unwrap();
    };
    let run = || {
        move_to(cores[cores.len() - 1]);
        let mut server = Child::start(role);
        move_to(cores[0]);
        client(&server.read_line())
    };
    thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// Runs a task for each of `clients`, which awaits `once` over and over. Returns the thousands a second of all.
pub async fn rate<C: 'static>(clients: Vec<C>, once: impl AsyncFn(&mut C) + Copy + 'static) -> f64 {
    use std::time::{Duration, Instant};

    const TIME: Duration = Duration::from_millis(600);
    let (warm, tasks) = (Instant::now() + TIME / 4, tokio::task::LocalSet::new());
    let repeat = |mut client| {
        tasks.spawn_local(async move {
            let mut count = 0u32;
            while Instant::now() < warm {
                once(&mut client).await;
            }
            while Instant::now() < warm + TIME {
                once(&mut client).await;
                count += 1;
            }
            count
        })
    };
    let counts = tasks.run_until(futures::future::try_join_all(clients.into_iter().map(repeat))).await.unwrap();
    f64::from(counts.into_iter().sum::<u32>()) / warm.elapsed().as_secs_f64() / 1000.0
}
