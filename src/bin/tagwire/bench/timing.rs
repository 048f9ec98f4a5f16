//! The method: warm up, find a batch that lasts long enough, take the median of several, and check one more round.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tagwire::{Group, Result};

use crate::Outcome;

const BATCHES: usize = 9;
const SHORTEST_BATCH: Duration = Duration::from_millis(20);
const WARM_UP_ROUNDS: usize = 2;
/// The rounds that are timed one by one last as long as this many batches.
const SAMPLED_BATCHES: usize = 3;
/// No workload uses this tag.
const AGREEMENT_TAG: u64 = u64::MAX;

/// One rank's part in a workload of one size.
pub trait Rounds: Send {
    /// How many messages or calls a round counts as.
    fn operations(&self) -> usize {
        1
    }

    /// Rounds are numbered alike on all ranks.
    fn round(&mut self, number: usize) -> impl Future<Output = Result<()>> + Send;

    /// Runs one more round, with fresh data and spoilt receive buffers, and fails if anything arrives wrong.
    fn checked_round(&mut self) -> impl Future<Output = Outcome<()>> + Send;
}

/// Microseconds for one operation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    /// The median batch's mean, where a batch takes as long as its slowest rank.
    pub usec: f64,
    /// Percentiles of rank 0's single rounds, each with one reading of the clock. `None` with too few rounds to tell.
    pub p50: Option<f64>,
    pub p90: Option<f64>,
    pub p99: Option<f64>,
}

pub async fn measure(world: &Group, mut work: impl Rounds) -> Outcome<Times> {
    batch(world, &mut work, WARM_UP_ROUNDS).await?;
    // A single stall must not pass for a long enough batch, so it takes two in a row.
    let (mut rounds, mut long_enough) = (1, 0);
    while long_enough < 2 {
        if batch(world, &mut work, rounds).await? >= SHORTEST_BATCH {
            long_enough += 1;
        } else {
            (rounds, long_enough) = (rounds * 2, 0);
        }
    }
    let mut batches = Vec::new();
    loop {
        for _ in 0..BATCHES {
            batches.push(batch(world, &mut work, rounds).await?);
        }
        batches.sort();
        // The machine may have sped up since the batch was sized.
        if batches[BATCHES / 2] >= SHORTEST_BATCH {
            break;
        }
        batches.clear();
        rounds *= 2;
    }
    let samples = single_rounds(world, &mut work, rounds * SAMPLED_BATCHES).await?;
    work.checked_round().await.map_err(|error| format!("the check failed on rank {}: {error}", world.rank()))?;
    // No row is reported before every rank's check has passed.
    slowest(world, Duration::ZERO).await?;

    let usec = |time: Duration, rounds: usize| {
        let exact = time.as_secs_f64() * 1e6 / (rounds * work.operations()) as f64;
        (exact * 1e5).round() / 1e5
    };
    let [p50, p90, p99] = [50, 90, 99].map(|percent| percentile(&samples, percent).map(|time| usec(time, 1)));
    Ok(Times { usec: usec(batches[BATCHES / 2], rounds), p50, p90, p99 })
}

async fn batch(world: &Group, work: &mut impl Rounds, rounds: usize) -> Result<Duration> {
    slowest(world, Duration::ZERO).await?;
    let start = Instant::now();
    for number in 0..rounds {
        work.round(number).await?;
    }
    slowest(world, start.elapsed()).await
}

/// Each round's time, in rising order.
async fn single_rounds(world: &Group, work: &mut impl Rounds, rounds: usize) -> Result<Vec<Duration>> {
    // Not zeros, which would leave the page faults for the timed loop.
    let mut samples = vec![Duration::MAX; rounds];
    slowest(world, Duration::ZERO).await?;
    let mut start = Instant::now();
    for (number, sample) in samples.iter_mut().enumerate() {
        work.round(number).await?;
        let end = Instant::now();
        (*sample, start) = (end - start, end);
    }
    samples.sort_unstable();
    Ok(samples)
}

/// The nearest-rank percentile, provided that some sample lies above it.
fn percentile(sorted: &[Duration], percent: usize) -> Option<Duration> {
    let count = (sorted.len() * percent).div_ceil(100);
    (count < sorted.len()).then(|| sorted[count - 1])
}

/// The longest of all ranks' times, and so also a barrier. It uses no collective, since those are being measured.
async fn slowest(world: &Group, own: Duration) -> Result<Duration> {
    let mut nanoseconds = own.as_nanos() as u64;
    let receive = |from: usize| world.recv_into(from, AGREEMENT_TAG, Vec::<u64>::new());
    if world.rank() == 0 {
        for rank in 1..world.size() {
            nanoseconds = nanoseconds.max(receive(rank).await?[0]);
        }
        for rank in 1..world.size() {
            world.send(rank, AGREEMENT_TAG, vec![nanoseconds]).await?;
        }
    } else {
        world.send(0, AGREEMENT_TAG, vec![nanoseconds]).await?;
        nanoseconds = receive(0).await?[0];
    }
    Ok(Duration::from_nanos(nanoseconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentile_is_given_only_where_the_samples_show_it() {
        let samples: Vec<_> = (1..=200).map(Duration::from_secs).collect();
        assert_eq!(percentile(&samples, 50), Some(Duration::from_secs(100)));
        assert_eq!(percentile(&samples, 99), Some(Duration::from_secs(198)));
        assert_eq!(percentile(&samples[..99], 99), None);
        assert_eq!(percentile(&[], 50), None);
    }
}
