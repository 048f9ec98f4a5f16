//! Latency and bandwidth between two processes, in the columns of the Intel MPI Benchmarks.
//!
//!     cargo run --release --example pingpong -- --transport tcp --sizes 8,65536
//!
//! Started by a launcher, it uses ranks 0 and 1 of the job. Started alone, it starts its own partner.

use std::{
    env,
    error::Error,
    process::{self, Command},
    time::Instant,
};

use bytes::Bytes;
use clap::Parser;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tagwire::{Builder, Group, Transport, Worker};

/// Latency and bandwidth between two processes
#[derive(Parser)]
struct Args {
    /// shm, tcp or verbs [default: the best there is]
    #[arg(long)]
    transport: Option<Transport>,
    /// Message sizes in bytes, with commas [default: 0, and the powers of two up to 4 MiB]
    #[arg(long, value_delimiter = ',')]
    sizes: Vec<u32>,
    /// Round trips for each size [default: fewer for larger sizes]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: Option<u32>,
    /// Where the process that started this one waits.
    #[arg(long, hide = true)]
    partner_of: Option<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let builder = args.transport.into_iter().fold(Worker::builder(), |builder, only| builder.transports([only]));
    let mut partner = None;
    let mut world = match &args.partner_of {
        Some(root) => join_pair(&builder, 1, root).await?,
        None => builder.clone().build()?.join_job().await?,
    };
    if world.size() == 1 {
        world.close().await?;
        let root = format!("@pingpong-{}", process::id());
        let mut command = Command::new(env::current_exe()?);
        partner = Some(command.args(env::args_os().skip(1)).args(["--partner-of", &root]).spawn()?);
        world = join_pair(&builder, 0, &root).await?;
    }

    if world.rank() < 2 {
        tokio::spawn(measure(world.clone(), args)).await??;
    }
    world.close().await?;
    match partner.map(|mut partner| partner.wait()).transpose()? {
        Some(status) if !status.success() => Err(format!("the partner ended with {status}").into()),
        _ => Ok(()),
    }
}

/// Joins a job of two, on a core of this rank's own if there are two.
async fn join_pair(builder: &Builder, rank: usize, root: &str) -> Result<Group, Box<dyn Error>> {
    let allowed = sched_getaffinity(None)?;
    if let Some(core) = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(rank) {
        let mut own = CpuSet::new();
        own.set(core);
        sched_setaffinity(None, &own)?;
    }
    Ok(builder.clone().rank(rank).size(2).root(root).build()?.join_job().await?)
}

async fn measure(world: Group, mut args: Args) -> tagwire::Result<()> {
    if args.sizes.is_empty() {
        args.sizes = [0].into_iter().chain((0..=22).map(|power| 1 << power)).collect();
    }
    round_trips(&world, &Bytes::new(), Vec::new(), 1).await?;
    if let (0, Some(transport)) = (world.rank(), world.transport(1)) {
        println!("# PingPong over {transport}");
        println!("{:>13}{:>13}{:>13}{:>13}", "#bytes", "#repetitions", "t[usec]", "Mbytes/sec");
    }
    for size in args.sizes {
        let repetitions = args.repetitions.unwrap_or(((1 << 29) / size.max(1)).clamp(10, 20_000));
        let (message, buffer) = (Bytes::from(vec![1; size as usize]), vec![1; size as usize]);
        let warm_buffer = round_trips(&world, &message, buffer, repetitions.div_ceil(10)).await?;
        let start = Instant::now();
        round_trips(&world, &message, warm_buffer, repetitions).await?;
        let usec = start.elapsed().as_secs_f64() * 1e6 / f64::from(repetitions) / 2.0;
        if world.rank() == 0 {
            println!("{size:13}{repetitions:13}{usec:13.2}{:13.2}", f64::from(size) / usec);
        }
    }
    Ok(())
}

/// Allocates nothing: cloning `Bytes` only counts a reference, and each receive gives its buffer back.
async fn round_trips(world: &Group, message: &Bytes, mut buffer: Vec<u8>, count: u32) -> tagwire::Result<Vec<u8>> {
    for _ in 0..count {
        if world.rank() == 0 {
            world.send(1, 0, message.clone()).await?;
            buffer = world.recv_into(1, 0, buffer).await?.into_payload();
        } else {
            buffer = world.recv_into(0, 0, buffer).await?.into_payload();
            world.send(0, 0, message.clone()).await?;
        }
    }
    Ok(buffer)
}
