//! Runs a row under callgrind, and marks in that run what is to be counted.
//!
//! Callgrind counts only inside [`instructions_counted`], on the thread that calls it, and writes out a sum for each
//! counted round, which is one sample. Valgrind makes the program so slow that the clock spoils some samples. Periodic
//! work raises a few, by varying amounts. A helper thread that finds the worker unattended lowers many, by doing their
//! work unseen. So a row's count is the highest on which a fifth of its samples agree.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::{env, fs, future, hint};

use crate::rows::Row;

/// Set in the process under callgrind, to the name of its row.
pub const ROW_VARIABLE: &str = "BENCH_ROW";

pub const SAMPLES: usize = 500;
/// Only the last of this many rounds is counted. The others let the worker recover from the pause of writing out a sum.
const ROUNDS_PER_SAMPLE: usize = 4;
/// How many rounds a row runs.
pub const ROUNDS: usize = SAMPLES * ROUNDS_PER_SAMPLE;

static COUNTING: AtomicBool = AtomicBool::new(false);

/// Runs `action`, and counts its instructions.
pub fn counted<T>(action: impl FnOnce() -> T) -> T {
    let (mut action, mut result) = (Some(action), None);
    let run: &mut dyn FnMut() = &mut || result = action.take().map(|action| action());
    if COUNTING.load(Relaxed) {
        instructions_counted(run)
    } else {
        hint::black_box(run)()
    }
    result.unwrap()
}

/// Awaits `work`, and counts the instructions of its polls.
pub async fn counted_polls<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    future::poll_fn(|cx| -> Poll<T> { counted(|| work.as_mut().poll(cx)) }).await
}

#[unsafe(no_mangle)]
#[inline(never)]
fn instructions_counted(action: &mut dyn FnMut()) {
    action();
    // Prevents a tail call, which callgrind would not see return.
    hint::black_box(());
}

/// Follows each round, of which the first has the number 0.
pub async fn end_round(number: usize) {
    let done = (number + 1) % ROUNDS_PER_SAMPLE;
    if done == 0 {
        instructions_sample_ends();
    }
    COUNTING.store(done == ROUNDS_PER_SAMPLE - 1, Relaxed);
    // Refills the task's tokio budget, which no round uses up.
    tokio::task::yield_now().await;
}

#[unsafe(no_mangle)]
#[inline(never)]
fn instructions_sample_ends() {
    hint::black_box(ROUNDS);
}

/// The instructions of one operation of `row`.
pub fn count(row: &Row) -> Result<u64, String> {
    let path = run(row, "samples", &["--dump-after=instructions_sample_ends", "--combine-dumps=yes"])?;
    let text = fs::read_to_string(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let _ = fs::remove_file(&path);
    let totals = text.lines().filter_map(|line| line.strip_prefix("totals:")?.trim().parse::<u64>().ok());
    let mut samples: Vec<_> = totals.filter(|&total| total > 0).collect();
    if samples.len() != SAMPLES {
        return Err(format!("callgrind counted {} samples of {}, not {SAMPLES}", samples.len(), row.name));
    }
    samples.sort_unstable();
    let within_a_percent = |fifth: &&[u64]| fifth[fifth.len() - 1] - fifth[0] <= fifth[0] / 100;
    let agreeing = samples.windows(SAMPLES / 5).rfind(within_a_percent).map(|fifth| fifth[fifth.len() / 2]);
    let count = agreeing
        .ok_or_else(|| format!("the samples of {} disagree, so it must wait or spin: {samples:?}", row.name))?;
    Ok(count.div_ceil(row.operations as u64))
}

/// Leaves the profile of all samples of `row` in a file.
pub fn profile(row: &Row) -> Result<PathBuf, String> {
    run(row, "out", &[])
}

fn run(row: &Row, extension: &str, options: &[&str]) -> Result<PathBuf, String> {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("callgrind.{}.{extension}", row.name));
    let mut command = Command::new("valgrind");
    command.args(["--tool=callgrind", "--quiet", "--toggle-collect=instructions_counted"]).args(options);
    command.arg(format!("--callgrind-out-file={}", path.display()));
    command.arg(env::current_exe().map_err(|error| error.to_string())?).env(ROW_VARIABLE, row.name);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TAGWIRE_")) {
        command.env_remove(name);
    }
    let output = command.output().map_err(|error| format!("cannot run valgrind; is its package installed? {error}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{} ended with {} under callgrind:\n{said}", row.name, output.status));
    }
    Ok(path)
}
