//! What the library costs when it is not moving data, and what it asks of the system when it is.
//!
//!     cargo bench --bench footprint
//!
//! Prints each figure beside its goal, and fails if one is missed. Counting system calls takes `strace`.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    env, fs,
    process::{Command, ExitCode, Stdio},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;
use rustix::{
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
    time::{ClockId, clock_gettime},
};
use tagwire::{ErrorKind, Group, Result};

const WAIT: Duration = Duration::from_secs(2);
const ROUND_TRIPS: u64 = 1_000_000;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: every call is passed on to the system's allocator; the provided `realloc` and `alloc_zeroed` call `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() -> ExitCode {
    if let [_, flag, figure] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--rank"
    {
        be_rank(figure);
        return ExitCode::SUCCESS;
    }
    let mut all_met = true;
    let mut report = |what: &str, value: f64, below: f64| {
        all_met &= value < below;
        println!("{what:58}{value:10.5}   goal: under {below}{}", if value < below { "" } else { "   MISSED" });
    };
    for (transport, io) in [("shm", ""), ("tcp", "uring"), ("tcp", "epoll")] {
        let route = format!("{transport} {io}");
        for (figure, what, below) in [
            ("receiving", "% of a core while waiting to receive", 1.0),
            ("sending", "% of a core while blocked in a send", 1.0),
            ("death", "ms from a death to the waiting rank's error", 1000.0),
            ("resident", "MiB resident in an idle rank of two", 16.0),
        ] {
            report(&format!("{}: {what}", route.trim()), run_job(&[], figure, transport, io), below);
        }
    }
    // One allocation in all the messages would already miss this.
    let none = 1.0 / (2 * ROUND_TRIPS) as f64;
    report("shm: allocations per message in a hot ping-pong", run_job(&[], "allocations", "shm", ""), none);
    match system_calls_per_message() {
        Some(calls) => report("shm: system calls per message in a hot ping-pong", calls, 0.02),
        None => println!("shm: system calls were not counted, since strace is not installed"),
    }
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Runs two ranks, each behind `prefix`, and gives the larger of the numbers that they print.
fn run_job(prefix: &[&str], figure: &str, transport: &str, io: &str) -> f64 {
    let mut launcher = Command::new(env!("CARGO_BIN_EXE_tagwire"));
    launcher.args(["run", "-n", "2"]).args(prefix).arg(env::current_exe().unwrap()).args(["--rank", figure]);
    launcher.env("TAGWIRE_TRANSPORTS", transport).env("TAGWIRE_IO", io).env("TAGWIRE_RECEIVE_BUDGET", "16m");
    let output = launcher.stdin(Stdio::null()).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "measuring {figure} over {transport} failed");
    String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).reduce(f64::max).unwrap()
}

/// All calls of both ranks and all their threads, start-up included, so this errs on the high side.
fn system_calls_per_message() -> Option<f64> {
    Command::new("strace").arg("-V").output().ok()?;
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("calls");
    run_job(&["strace", "-ff", "-o", log.to_str().unwrap()], "allocations", "shm", "");
    let logs = fs::read_dir(folder.path()).unwrap().map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    Some(logs.map(|log| log.lines().count()).sum::<usize>() as f64 / (2 * ROUND_TRIPS) as f64)
}

fn be_rank(figure: &str) {
    let (rank, allowed) = (env::var("TAGWIRE_RANK").unwrap().parse().unwrap(), sched_getaffinity(None).unwrap());
    if let Some(core) = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(rank) {
        let mut own = CpuSet::new();
        own.set(core);
        sched_setaffinity(None, &own).unwrap();
    }
    let measure = async {
        let world = tagwire::init().await?;
        ping_pong(&world, 10_000).await?;
        let value = match figure {
            "receiving" => while_waiting(&world, || world.recv(1, 1), || world.send(0, 1, "at last")).await?,
            "sending" => while_blocked_in_send(&world).await?,
            "death" => time_a_death(&world).await?,
            "resident" => resident_mib(),
            _ => ping_pong(&world, ROUND_TRIPS).await? as f64 / (2 * ROUND_TRIPS) as f64,
        };
        println!("{value}");
        if figure == "death" { Ok(()) } else { world.close().await }
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(measure).unwrap();
}

/// Gives the number of allocations that this process made meanwhile.
async fn ping_pong(world: &Group, round_trips: u64) -> Result<u64> {
    let (message, mut buffer) = (Bytes::from_static(b"8 bytes!"), vec![0u8; 8]);
    let before = ALLOCATIONS.load(Relaxed);
    for _ in 0..round_trips {
        if world.rank() == 0 {
            world.send(1, 0, message.clone()).await?;
        }
        buffer = world.recv_into(1 - world.rank(), 0, buffer).await?.into_payload();
        if world.rank() == 1 {
            world.send(0, 0, message.clone()).await?;
        }
    }
    Ok(ALLOCATIONS.load(Relaxed) - before)
}

/// Rank 0 waits for something that rank 1 does only after a long pause. Gives the percentage of a core used.
async fn while_waiting<A, B, W, R>(world: &Group, wait: impl Fn() -> W, release: impl Fn() -> R) -> Result<f64>
where
    W: Future<Output = Result<A>>,
    R: Future<Output = Result<B>>,
{
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let (start, used_before) = (Instant::now(), used());
    let percent = || (used() - used_before).div_duration_f64(start.elapsed()) * 100.0;
    if world.rank() == 0 {
        let mut waiting = Box::pin(wait());
        assert!(tokio::time::timeout(WAIT, &mut waiting).await.is_err(), "the operation did not have to wait");
        let percent = percent();
        world.send(1, 2, "measured").await?;
        waiting.await.map(|_| percent)
    } else {
        world.recv(0, 2).await?;
        let percent = percent();
        release().await.map(|_| percent)
    }
}

async fn while_blocked_in_send(world: &Group) -> Result<f64> {
    let beyond_the_budget = Bytes::from(vec![1; 32 << 20]);
    while_waiting(world, || world.send(1, 1, beyond_the_budget.clone()), || world.recv(0, 1)).await
}

/// Rank 1 ends without a word while rank 0 sleeps in a receive. Gives the milliseconds until that fails.
async fn time_a_death(world: &Group) -> Result<f64> {
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
    if world.rank() == 1 {
        let end = now() + WAIT / 10;
        world.send(0, 1, [end.as_secs_f64()]).await?;
        std::thread::sleep(end.saturating_sub(now()));
        std::process::exit(0);
    }
    let end = world.recv_into(1, 1, Vec::<f64>::new()).await?[0];
    assert_eq!(world.recv(1, 1).await.unwrap_err().kind(), ErrorKind::PeerLost);
    Ok((now().as_secs_f64() - end) * 1e3)
}

fn resident_mib() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")).unwrap();
    kib.parse::<f64>().unwrap() / 1024.0
}
