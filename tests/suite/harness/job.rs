//! Starts the ranks of a job, watches them and judges how they ended.

use std::{
    cell::Cell,
    env,
    ffi::OsStr,
    fmt::Write,
    fs::{self, File, Permissions},
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Child, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use socket2::{Domain, Socket, Type};

use super::{Process, Rank, Variant};

/// Set in a rank, to "JOB RANK": which of the test's jobs it belongs to, and as which rank.
const ROLE: &str = "TEST_ROLE";
/// Set in a rank, to the folder that the job's ranks share.
const FOLDER: &str = "TEST_FOLDER";
/// How long the other ranks get to say what they saw, once one has failed.
const LAST_WORDS: Duration = Duration::from_secs(1);

thread_local! {
    static JOBS_REACHED: Cell<usize> = const { Cell::new(0) };
}

/// Runs `action` in the test's own process, and not in the ranks that pass through the same code.
pub fn in_parent<T>(action: impl FnOnce() -> T) -> Option<T> {
    env::var_os(ROLE).is_none().then(action)
}

/// The time after which a test counts as hung.
pub fn patience() -> Duration {
    Duration::from_secs(env::var("TEST_PATIENCE").map_or(60, |text| text.parse().expect("TEST_PATIENCE is in seconds")))
}

/// Whether the tests run on an emulated processor, which is many times slower.
pub fn is_emulated() -> bool {
    env::var_os("TEST_EMULATED").is_some_and(|value| value == "1")
}

/// A loopback port that the kernel gives to nobody else while the socket lives. The socket does not listen, so a
/// listener with `SO_REUSEADDR` can take the port, and until then connections to it are refused.
pub fn reserve_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

/// Processes that are given `TAGWIRE_RANK`, `_SIZE`, `_ROOT` and `_SECRET`, and no other setting but those asked for.
#[derive(Clone)]
#[must_use]
pub struct Job {
    ranks: Vec<Process>,
    patience: Duration,
    runnable: bool,
}

impl Job {
    pub fn new(size: usize) -> Job {
        Job { ranks: vec![Process::default(); size], patience: patience(), runnable: true }
    }

    /// Gives every rank the variant's settings, or leaves the job out if this machine cannot run it.
    pub fn variant(mut self, variant: Variant) -> Job {
        self.runnable &= in_parent(|| variant.is_available()).unwrap_or(true);
        self.each(|process| process.variant(variant))
    }

    /// Sets a variable in every rank.
    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Job {
        self.each(|process| process.env(name, &value))
    }

    /// Changes how one rank is started.
    pub fn rank(mut self, rank: usize, change: impl FnOnce(Process) -> Process) -> Job {
        self.ranks[rank] = change(self.ranks[rank].clone());
        self
    }

    /// Changes how every rank is started.
    pub fn each(mut self, change: impl Fn(Process) -> Process) -> Job {
        self.ranks = self.ranks.into_iter().map(change).collect();
        self
    }

    /// Scales the guard against hangs.
    pub fn patience_times(mut self, factor: f64) -> Job {
        self.patience = self.patience.mul_f64(factor);
        self
    }

    /// Runs `body` in every rank, on a current-thread tokio runtime.
    pub fn run(self, body: impl AsyncFnOnce(Rank)) {
        self.run_blocking(|me| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(body(me));
        });
    }

    /// Runs `body` in every rank, with no runtime.
    pub fn run_blocking(self, body: impl FnOnce(Rank)) {
        let job = JOBS_REACHED.replace(JOBS_REACHED.get() + 1);
        let Ok(role) = env::var(ROLE) else {
            if self.runnable {
                self.supervise(job);
            }
            return;
        };
        let (own_job, rank) = role.split_once(' ').unwrap();
        if own_job.parse() == Ok(job) {
            let me = Rank::new(rank.parse().unwrap(), self.ranks.len(), env::var_os(FOLDER).unwrap().into());
            self.ranks[me.rank].enter();
            me.post(&format!("pid-{rank}"), std::process::id());
            body(me);
            std::process::exit(0);
        }
    }

    fn supervise(&self, job: usize) {
        let test = thread::current().name().expect("start jobs from the test's own thread").to_owned();
        let folder = tempfile::Builder::new().prefix("tagwire-test-").tempdir().unwrap();
        let folder = folder.path();
        if self.ranks.iter().any(Process::changes_user) {
            fs::set_permissions(folder, Permissions::from_mode(0o1777)).unwrap();
        }
        let (_reservation, root) = reserve_port();
        let secret = format!("{:016x}", getrandom::u64().unwrap());

        let mut children = Children(Vec::new());
        for (rank, process) in self.ranks.iter().enumerate() {
            let defaults = [
                ("TAGWIRE_RANK", rank.to_string()),
                ("TAGWIRE_SIZE", self.ranks.len().to_string()),
                ("TAGWIRE_ROOT", root.to_string()),
                ("TAGWIRE_SECRET", secret.clone()),
            ];
            let mut command = process.command_with(env::current_exe().unwrap(), &defaults);
            command.args(["--exact", &test, "--nocapture", "--test-threads=1"]);
            command.env(ROLE, format!("{job} {rank}")).env(FOLDER, folder);
            let output = File::create(folder.join(format!("output-{rank}"))).unwrap();
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(output);
            children.0.push(command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")));
        }
        let endings = self.wait(&mut children.0);
        drop(children);
        let faults = self.faults(&endings, folder);
        assert!(faults.is_empty(), "job {job} of {test} failed:\n{faults}");
    }

    /// How each rank ended, or `None` for those that still ran at the deadline.
    fn wait(&self, children: &mut [Child]) -> Vec<Option<ExitStatus>> {
        let start = Instant::now();
        let mut deadline = start + self.patience;
        loop {
            let endings: Vec<_> = children.iter_mut().map(|child| child.try_wait().unwrap()).collect();
            if endings.iter().all(Option::is_some) || Instant::now() > deadline {
                return endings;
            }
            if endings.iter().zip(&self.ranks).any(|(end, process)| end.is_some_and(|end| !process.expects(end))) {
                deadline = deadline.min(Instant::now() + LAST_WORDS);
            }
            thread::sleep((start.elapsed() / 16).clamp(Duration::from_millis(1), Duration::from_millis(20)));
        }
    }

    fn faults(&self, endings: &[Option<ExitStatus>], folder: &Path) -> String {
        let mut faults = String::new();
        for (rank, (ending, process)) in endings.iter().zip(&self.ranks).enumerate() {
            let output = fs::read(folder.join(format!("output-{rank}"))).unwrap();
            let fault = match ending {
                None => "still ran, and was killed".to_owned(),
                Some(status) if !process.expects(*status) => format!("ended with {status}"),
                Some(_) if !Rank::has_note(folder, &format!("pid-{rank}")) => "never reached its body".to_owned(),
                Some(_) if !output.is_empty() && !process.prints => "printed something".to_owned(),
                Some(_) => continue,
            };
            writeln!(faults, "--- rank {rank} {fault}\n{}", String::from_utf8_lossy(&output)).unwrap();
        }
        faults
    }
}

/// Leaves no process behind, even if the test panics.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        // Neither call touches a child that has already been waited for.
        self.0.iter_mut().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}
