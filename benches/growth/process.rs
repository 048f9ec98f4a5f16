//! Child processes, and what the kernel says that this one uses.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, future, thread};

use futures::{StreamExt, TryStreamExt, stream};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use tagwire::{Peer, Result, Transport, Worker};

pub const ROLE_FLAG: &str = "--role";
pub const CLIENTS: &str = "clients";
const DEADLINE: Duration = Duration::from_secs(60);

/// The tags of a client's messages: those that nobody reads, and the one that follows them.
const UNREAD: u64 = 1;
const LAST: u64 = 2;

/// A child that is killed when this is dropped, or when this process ends.
pub struct Role(Child);

impl Role {
    pub fn start(role: &str, count: usize, arguments: &[String]) -> Role {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([ROLE_FLAG, role, &count.to_string()]).args(arguments).stdout(Stdio::piped());
        // SAFETY: the closure makes one system call; it neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        Role(command.spawn().unwrap())
    }

    /// Waits for the child to end, and returns the numbers that it printed.
    pub fn figures(mut self) -> Result<Vec<f64>, String> {
        let start = Instant::now();
        loop {
            match self.0.try_wait().unwrap() {
                Some(status) if status.success() => break,
                Some(status) => return Err(format!("the measurement ended with {status}")),
                None if start.elapsed() > DEADLINE => return Err(format!("no end after {DEADLINE:?}")),
                None => thread::sleep(Duration::from_millis(10)),
            }
        }
        let mut text = String::new();
        self.0.stdout.take().unwrap().read_to_string(&mut text).unwrap();
        Ok(text.lines().map(|line| line.parse().unwrap()).collect())
    }

    pub fn kill(&mut self) {
        // This fails only for a child that has ended already.
        let _ = self.0.kill();
    }
}

impl Drop for Role {
    fn drop(&mut self) {
        self.kill();
        let _ = self.0.wait();
    }
}

pub fn measure(role: &str, count: usize, arguments: &[String]) -> Result<Vec<f64>, String> {
    Role::start(role, count, arguments).figures()
}

/// Accepts `count` peers from another process. Each has sent `unread` messages, and has no budget to receive any.
pub async fn accept_clients(worker: &Worker, count: usize, unread: usize) -> Result<(Role, Vec<Peer>)> {
    let listener = worker.listen("127.0.0.1:0").await?;
    let clients = Role::start(CLIENTS, count, &[listener.local_addr().to_string(), unread.to_string()]);
    let peers: Vec<_> = listener.incoming().take(count).try_collect().await?;
    for peer in &peers {
        peer.recv(LAST).await?;
    }
    Ok((clients, peers))
}

/// The other side of [`accept_clients`], which runs until it is killed.
pub async fn be_clients(count: usize, address: &str, unread: &str) -> Result<Vec<f64>> {
    // A TCP connection takes one descriptor and little memory, however many there are.
    let worker = Worker::builder().transports([Transport::Tcp]).receive_budget(0).build()?;
    let connect = async |_| {
        let server = worker.connect(address).await?;
        (0..unread.parse().unwrap()).for_each(|_: usize| drop(server.send(UNREAD, "unread")));
        server.send(LAST, "").await.map(|()| server)
    };
    let _servers: Vec<_> = stream::iter(0..count).map(connect).buffer_unordered(32).try_collect().await?;
    future::pending().await
}

pub fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
}

/// The processor time that all threads of this process use until `work` has ended.
pub async fn processor_time(work: impl Future<Output = Result<()>>) -> Result<Duration> {
    let now = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let start = now();
    work.await.map(|()| now() - start)
}

pub fn resident_mib() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap();
    kib.parse::<f64>().unwrap() / 1024.0
}
