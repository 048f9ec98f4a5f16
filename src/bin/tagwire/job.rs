//! What `bench` and `check` share: being a rank, starting ranks of their own, and data that shows any mix-up.

use std::{env, io, os::unix::process::CommandExt, process::Command, time::Duration};

use bytes::Bytes;
use rustix::process::Signal;
use tagwire::{Group, Transport, Worker};

use crate::Outcome;

/// Joins the launcher's job, or makes a group of one if there is no launcher, and gives the group to `work`, as a task
/// on a current-thread runtime. With no `transports`, the environment decides.
pub fn with_world<T, F>(transports: &[Transport], work: impl FnOnce(Group) -> F) -> Outcome<T>
where
    T: Send + 'static,
    F: Future<Output = Outcome<T>> + Send + 'static,
{
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut builder = Worker::builder();
        if !transports.is_empty() {
            builder = builder.transports(transports.iter().copied());
        }
        let world = builder.build()?.join_job().await?;
        let result = tokio::spawn(work(world.clone())).await??;
        world.close().await?;
        Ok(result)
    })
}

/// Whether a launcher started several ranks, in which case their number must be the one that `-n` asked for.
pub fn was_launched(world: &Group, asked_for: Option<usize>) -> Outcome<bool> {
    match (world.size(), asked_for) {
        (1, _) => Ok(false),
        (size, Some(asked)) if asked != size => {
            Err(format!("-n {asked} was given, but the launcher started {size} ranks; leave out -n").into())
        }
        _ => Ok(true),
    }
}

/// `tagwire run -n RANKS tagwire`, to which the caller adds a subcommand. The ranks do not outlive this process.
pub fn own_ranks(ranks: usize) -> io::Result<Command> {
    let program = env::current_exe()?;
    let mut command = Command::new(&program);
    command.args(["run", "-n", &ranks.to_string()]).arg(program);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?)) };
    Ok(command)
}

/// Reads the value of `-n`.
pub fn parse_ranks(text: &str) -> Result<usize, String> {
    text.trim().parse().ok().filter(|&ranks| ranks >= 2).ok_or_else(|| "it takes a whole number, 2 or more".into())
}

/// Bytes that depend on `seed` and on their offset, with no period that a misplaced piece could hide in.
pub fn pattern(seed: [usize; 3], len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(bytemuck::bytes_of(&seed.map(|part| part as u64))).finalize_xof().fill(&mut bytes);
    bytes.into()
}

/// Fails unless `received` is the pattern, saying where it first differs.
pub fn expect_pattern(received: &[u8], seed: [usize; 3], len: usize) -> Result<(), String> {
    let expected = pattern(seed, len);
    if received == expected {
        return Ok(());
    }
    Err(match received.iter().zip(&expected).position(|(a, b)| a != b) {
        Some(offset) if received.len() == len => format!("byte {offset} of {len} is wrong"),
        _ => format!("{} bytes arrived instead of {len}", received.len()),
    })
}

/// Fails unless there is one part for each rank, with the seed and length that `expected` gives for that rank.
pub fn expect_parts(
    world: &Group,
    parts: &[Bytes],
    expected: impl Fn(usize) -> ([usize; 3], usize),
) -> Result<(), String> {
    if parts.len() != world.size() {
        return Err(format!("{} parts arrived instead of {}", parts.len(), world.size()));
    }
    parts.iter().enumerate().try_for_each(|(from, part)| {
        let (seed, len) = expected(from);
        expect_pattern(part, seed, len).map_err(|why| format!("in the part from rank {from}, {why}"))
    })
}

/// Fails if a barrier lets this rank through while the last rank, which waits for its word, has not yet entered.
pub async fn expect_barrier_to_hold(world: &Group) -> Outcome<()> {
    const WORD_TAG: u64 = 0;
    let last = world.size() - 1;
    if world.rank() == last {
        for rank in 0..last {
            world.recv(rank, WORD_TAG).await?;
        }
        return Ok(world.barrier().await?);
    }
    let mut barrier = world.barrier();
    if let Ok(early) = tokio::time::timeout(Duration::from_millis(5), &mut barrier).await {
        early?;
        return Err(format!("the barrier ended before rank {last} had entered it").into());
    }
    world.send(last, WORD_TAG, "").await?;
    Ok(barrier.await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_byte_length_or_sender_is_noticed() {
        let mut bytes = pattern([1, 2, 3], 100).to_vec();
        assert_eq!(expect_pattern(&bytes, [1, 2, 3], 100), Ok(()));
        assert!(expect_pattern(&bytes, [2, 2, 3], 100).is_err());
        assert_eq!(expect_pattern(&bytes[..99], [1, 2, 3], 100).unwrap_err(), "99 bytes arrived instead of 100");
        bytes[70] ^= 1;
        assert_eq!(expect_pattern(&bytes, [1, 2, 3], 100).unwrap_err(), "byte 70 of 100 is wrong");
    }
}
