//! Sorts records with skewed keys across all ranks, so that each ends with an even, consecutive share.
//!
//!     cargo build --release --bins --example sort
//!     target/release/tagwire run -n 4 target/release/examples/sort --mebibytes 1024
//!
//! This is sample sort: each rank sorts its own records, all choose the same splitters from a sample, and one all-to-all
//! sends every record to its rank. The records are the program's own struct, and travel as they lie in memory.

use std::time::Instant;

use clap::Parser;
use tagwire::{Group, Op};

/// More samples even out the shares.
const SAMPLES_PER_RANK: usize = 256;

#[derive(Parser)]
struct Args {
    /// The size of all records together
    #[arg(long, default_value_t = 4)]
    mebibytes: u32,
}

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Record {
    key: u64,
    id: u64,
    value: [u64; 6],
}

impl Record {
    /// About a third of all records have the key 0.
    fn generate(id: u64) -> Record {
        let mut random = fastrand::Rng::with_seed(id);
        Record { key: random.u64(..).checked_shr(random.u32(..96)).unwrap_or(0), id, value: [random.u64(..); 6] }
    }

    /// With the id in it, even one frequent key can be divided among ranks.
    fn order(&self) -> [u64; 2] {
        [self.key, self.id]
    }
}

async fn sort(world: &Group, mut records: Vec<Record>) -> tagwire::Result<Vec<Record>> {
    records.sort_unstable_by_key(Record::order);
    let own_samples = records.iter().step_by(records.len() / SAMPLES_PER_RANK + 1).map(Record::order).collect();
    let (mut samples, _) = world.all_gather_flat(own_samples).await?;
    samples.sort_unstable();

    let start_of = |rank: usize| match samples.get(rank * samples.len() / world.size()) {
        Some(splitter) => records.partition_point(|record| record.order() < *splitter),
        None => records.len(),
    };
    let counts: Vec<_> = (0..world.size()).map(|rank| start_of(rank + 1) - start_of(rank)).collect();
    let (mut share, _) = world.all_to_all_flat(records, &counts).await?;
    share.sort_unstable_by_key(Record::order);
    Ok(share)
}

/// Whether the shares are in order, and together hold each of the `total` records once and unchanged.
async fn is_sorted(world: &Group, share: &[Record], total: u64) -> tagwire::Result<bool> {
    let is_intact = |record: &Record| bytemuck::bytes_of(record) == bytemuck::bytes_of(&Record::generate(record.id));
    let is_sound = share.is_sorted_by(|a, b| a.order() < b.order()) && share.iter().all(is_intact);
    let ends = share.first().into_iter().chain(share.iter().skip(1).last()).map(Record::order).collect();
    let (ends, _) = world.all_gather_flat(ends).await?;
    let count = world.all_reduce(vec![share.len() as u64], Op::Sum).await?[0];
    world.agree(is_sound && ends.is_sorted_by(|a, b| a < b) && count == total).await
}

fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bytes = u64::from(Args::parse().mebibytes) << 20;
    let world = tagwire::init().await?;
    let (total, rank, size) = (bytes / size_of::<Record>() as u64, world.rank() as u64, world.size() as u64);
    let records = (total * rank / size..total * (rank + 1) / size).map(Record::generate).collect();

    let start = Instant::now();
    let share = sort(&world, records).await?;
    let largest = world.all_reduce(vec![share.len()], Op::Max).await?[0];
    let time = start.elapsed();
    if !is_sorted(&world, &share, total).await? {
        return Err("the records are not sorted".into());
    }
    let peak = peak_resident_bytes().ok_or("the kernel reports no peak memory")?;
    let peaks = world.all_reduce(vec![peak], Op::Sum).await?[0];
    if rank == 0 {
        println!("sorted {total} records on {size} ranks in {time:.2?}; the largest share has {largest}");
        println!("the ranks' peak memory adds up to {} MiB, for {} MiB of records", peaks >> 20, bytes >> 20);
    }
    Ok(world.close().await?)
}
