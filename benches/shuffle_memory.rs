//! Shuffles 8 GiB among four ranks, one of which reads slowly, and fails if any rank's peak resident memory exceeds
//! the receive budget by more than 64 MiB.
//!
//!     cargo bench --bench shuffle_memory

use std::{
    cell::Cell,
    process::{Command, ExitCode},
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use tagwire::Worker;

const MIB: usize = 1 << 20;
const RANKS: usize = 4;
const TOTAL_BYTES: usize = 8192 * MIB;
const BUDGET_BYTES: usize = 256 * MIB;
const SLACK_BYTES: usize = 64 * MIB;
/// Both sides of the eager limit, and many small messages, whose bookkeeping counts too.
const MESSAGE_BYTES: [usize; 8] = [MIB, 700 << 10, 256 << 10, 48 << 10, 16 << 10, 2 << 10, 1 << 10, 1 << 10];
/// The slow rank pauses after each mebibyte.
const PAUSE: Duration = Duration::from_millis(3);
/// At its start and half way, it also stops reading until sending has stood still for this long. So its budget fills
/// on a machine of any speed.
const STANDSTILL: Duration = Duration::from_secs(1);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn peak_resident_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("the kernel reports no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? << 10)
}

async fn rank() -> Result<bool> {
    let world = Worker::builder().receive_budget(BUDGET_BYTES).build()?.join_job().await?;
    let (sender, mut receiver) = world.shuffle();
    let start = Instant::now();
    let sent = Cell::new(0);
    let produce = async {
        let rounds = TOTAL_BYTES / RANKS / RANKS / MESSAGE_BYTES.iter().sum::<usize>();
        for len in std::iter::repeat_n(MESSAGE_BYTES, rounds).flatten() {
            for to in 0..RANKS {
                sender.send(to, vec![1 + world.rank() as u8; len]).await?;
                sent.set(sent.get() + 1);
            }
        }
        sender.finish().await
    };
    let consume = async {
        let (mut received, mut next_stop) = (0, 0);
        while let Some(message) = receiver.try_next().await? {
            assert!(message.iter().step_by(16 << 10).all(|&byte| byte == 1 + message.source() as u8));
            let pauses = (received + message.len()) / MIB - received / MIB;
            received += message.len();
            if world.rank() == 0 && received > next_stop {
                next_stop += TOTAL_BYTES / RANKS / 2;
                let mut before = None;
                while before.replace(sent.get()) != before {
                    tokio::time::sleep(STANDSTILL).await;
                }
            } else if world.rank() == 0 && pauses > 0 {
                tokio::time::sleep(PAUSE * pauses as u32).await;
            }
        }
        Ok(received)
    };
    let ((), received) = futures::try_join!(produce, consume)?;
    assert_eq!(received, TOTAL_BYTES / RANKS);

    let (peak, limit) = (peak_resident_bytes()?, BUDGET_BYTES + SLACK_BYTES);
    let (received, seconds) = (received / MIB, start.elapsed().as_secs_f64());
    println!("rank {}: {received} MiB in {seconds:.1} s, peak {} MiB of {}", world.rank(), peak / MIB, limit / MIB);
    world.close().await?;
    assert!(world.rank() != 0 || peak > BUDGET_BYTES / 2, "the slow rank's budget never filled, so nothing was shown");
    Ok(peak <= limit)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let passed = if std::env::args().any(|argument| argument == "--rank") {
        rank().await?
    } else {
        let mut launcher = Command::new(env!("CARGO_BIN_EXE_tagwire"));
        launcher.args(["run", "--keep-going", "-n", &RANKS.to_string()]).arg(std::env::current_exe()?).arg("--rank");
        launcher.status()?.success()
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
