//! Test data, and assertions that many tests share.

use std::{fs, sync::LazyLock, time::Duration};

use rustix::time::{ClockId, clock_gettime};
use tagwire::{Error, ErrorKind, Result};

use super::{is_emulated, patience};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A prime, so that no piece or ring size is a multiple of it.
const PERIOD: usize = 65_521;

/// Patterns are cut from this by whole slices, which is fast in a build without optimisation too.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Random::new(0);
    (0..PERIOD.div_ceil(8)).flat_map(|_| random.next().to_le_bytes()).take(PERIOD).collect()
});

/// Bytes that depend on `seed` and on their offset.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    let mut start = seed % PERIOD * 7919 % PERIOD;
    while bytes.len() < len {
        bytes.extend_from_slice(&NOISE[start..PERIOD.min(start + len - bytes.len())]);
        start = 0;
    }
    bytes
}

#[track_caller]
pub fn assert_pattern(received: &[u8], seed: usize, len: usize) {
    assert_eq!(received.len(), len, "the length of message {seed}");
    let expected = pattern(seed, len);
    if received != expected {
        let offset = received.iter().zip(&expected).position(|(a, b)| a != b).unwrap();
        panic!("message {seed} of {len} bytes is wrong at offset {offset}");
    }
}

/// Asserts an error of `kind` whose text has each of `words`.
#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("expected {kind:?}, but the call succeeded") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is missing from: {error}");
    }
    error
}

/// Gives a future ample time to finish wrongly. On a slow machine this can only miss a fault, never invent one.
pub async fn assert_stays_pending(future: &mut (impl Future + Unpin)) {
    assert!(tokio::time::timeout(Duration::from_millis(30), future).await.is_err(), "finished too early");
}

/// Waits for something that no future announces. The job's guard against hangs bounds it.
pub async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Waits until the state, as in /proc, of each of a process's threads is one of `states`. `X` stands for a process that is
/// gone. The first thread's state is not enough: the others may run on for a moment, and hold the process's sockets.
pub fn await_state(pid: &str, states: &str) {
    let start = std::time::Instant::now();
    let state =
        |task: fs::DirEntry| fs::read_to_string(task.path().join("stat")).ok()?.rsplit_once(") ")?.1.chars().next();
    loop {
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let found: String = tasks.filter_map(state).collect();
        if found.chars().chain(found.is_empty().then_some('X')).all(|state| states.contains(state)) {
            return;
        }
        assert!(start.elapsed() < patience(), "the threads of process {pid} are still in the states {found:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Awaits `future`. If it hangs, this fails ahead of the job's own guard, and so can say `what` never happened.
pub async fn eventually<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(patience() / 2, future).await.unwrap_or_else(|_| panic!("waited in vain until {what}"))
}

/// Asserts that this process does not spin while the caller sleeps. The bound is far above the real use, which the
/// `footprint` benchmark measures. It is higher still under emulation, where each timer costs milliseconds.
pub async fn assert_idle() {
    let bound = if is_emulated() { 0.15 } else { 0.05 };
    let mut shares = Vec::new();
    // Work that was still under way may spoil a try; a spin spoils them all.
    for _ in 0..50 {
        let (before, pause) = (own_cpu_time(), Duration::from_millis(100));
        tokio::time::sleep(pause).await;
        shares.push((own_cpu_time() - before).div_duration_f64(pause));
        if shares.last() < Some(&bound) {
            return;
        }
    }
    panic!("the process never came to rest; it used these shares of a core: {shares:.2?}");
}

pub fn own_cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// A field of `/proc/thread-self/status`, such as `VmRSS`.
pub fn own_status(field: &str) -> String {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap().trim().to_owned()
}

/// Such a field that is a size, in bytes.
pub fn own_memory(field: &str) -> usize {
    own_status(field).trim_end_matches(" kB").parse::<usize>().unwrap() * KIB
}

/// SplitMix64: ranks with the same seed draw the same numbers.
pub struct Random(u64);

impl Random {
    pub fn new(seed: usize) -> Random {
        Random(seed as u64)
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    /// A number below `2^bits`, with each order of magnitude equally likely.
    pub fn magnitude(&mut self, bits: usize) -> usize {
        let bound = 1 << self.below(bits + 1);
        self.below(bound)
    }
}
