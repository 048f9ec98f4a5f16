//! `tagwire bench`: times a workload at several sizes, through the public API and with the settings in force.
//!
//! Started by a launcher, the process is one rank, and rank 0 reports. Started alone, it runs one job for each
//! transport and reports the rows that the job's rank 0 sends it as JSON.

mod collectives;
mod halo;
mod handoff;
mod messages;
mod placement;
mod plot;
mod report;
mod timing;
mod windows;

use std::{
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{ExitCode, Stdio},
};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tagwire::{Group, Transport, internals};

use self::{
    report::{Report, Row},
    timing::{Times, measure},
};
use crate::{Outcome, job};

/// Keeps a slip of the finger from filling the machine's memory.
const LARGEST_SIZE: usize = 1 << 30;
const MOST_RECEIVES: usize = 1 << 20;

/// Measure latency and bandwidth
///
/// Starts its own ranks, each on a core of its own where there are enough, or joins the job of a launcher that started
/// it. A time is the median of 9 batches of at least 20 ms; the percentiles are of single rounds on rank 0.
#[derive(Clone, clap::Args)]
pub struct Args {
    #[arg(value_enum, default_value_t = Workload::Pingpong, ignore_case = true)]
    workload: Workload,
    /// How many ranks to start [default: 2, or the launcher's job]
    #[arg(short = 'n', long, value_parser = job::parse_ranks)]
    ranks: Option<usize>,
    /// shm, tcp or verbs, or several with commas [default: each usable one]
    #[arg(long = "transport", value_name = "TRANSPORT", value_delimiter = ',')]
    transports: Vec<Transport>,
    /// Sizes in bytes, such as 8,1024,64k [default: from 0 B to 4 MiB]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    /// Print one JSON object for each size, in place of the table
    #[arg(long)]
    json: bool,
    /// Also draw the time and bandwidth curves
    #[arg(long, value_name = "FILE.svg", value_parser = plot::parse_path)]
    plot: Option<PathBuf>,
    /// Marks the ranks that this command started itself.
    #[arg(long, hide = true)]
    own_rank: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Workload {
    /// Rank 0 sends, and rank 1 sends as much back
    Pingpong,
    /// A ping-pong of pool buffers, each written in full by its sender and checked in full by its receiver
    Handoff,
    /// Up to 64 messages in flight from rank 0 to rank 1, then one empty reply
    Stream,
    /// Rank 1 posts SIZE receives with distinct tags, and rank 0 serves the newest first
    Match,
    /// Ranks 0 and 1 send each other SIZE bytes at once, with send and recv_into
    Exchange,
    /// The same from and to slices, with scope
    Halo,
    /// Rank 0 writes SIZE bytes to rank 1's window
    Put,
    /// Rank 0 reads SIZE bytes of rank 1's window
    Get,
    /// Rank 0 adds to a word in rank 1's window
    #[value(name = "fetch_add", alias = "fetch-add")]
    FetchAdd,
    /// One barrier
    Barrier,
    /// SIZE bytes, from a root that moves on each round
    Broadcast,
    /// The sum of SIZE bytes of f32, in place
    Allreduce,
    /// The same SIZE bytes from each rank to all others
    Allgather,
    /// Different SIZE bytes from each rank to each other
    Alltoall,
}

impl Workload {
    fn name(self) -> String {
        self.to_possible_value().expect("no workload is hidden").get_name().to_owned()
    }

    /// What one time stands for.
    fn unit(self) -> &'static str {
        match self {
            Workload::Pingpong | Workload::Handoff => "one way",
            Workload::Stream | Workload::Match => "per message",
            _ => "per call",
        }
    }

    fn is_collective(self) -> bool {
        use Workload::{Allgather, Allreduce, Alltoall, Barrier, Broadcast};
        matches!(self, Barrier | Broadcast | Allreduce | Allgather | Alltoall)
    }

    fn size_is_bytes(self) -> bool {
        !matches!(self, Workload::Match | Workload::Barrier)
    }

    fn size_heading(self) -> &'static str {
        if self == Workload::Match { "receives" } else { "size" }
    }

    fn size_label(self, size: usize) -> String {
        if self.size_is_bytes() { internals::format_size(size as u64) } else { size.to_string() }
    }

    fn rate_heading(self) -> &'static str {
        if self.size_is_bytes() { "MB/s" } else { "million/s" }
    }

    fn default_sizes(self) -> Vec<usize> {
        match self {
            Workload::Match => vec![1, 10, 100, 1_000, 10_000],
            Workload::Barrier => vec![0],
            Workload::FetchAdd => vec![8],
            _ => [0, 8].into_iter().chain((6..=22).step_by(2).map(|power| 1 << power)).collect(),
        }
    }

    fn check_size(self, size: usize) -> Result<(), String> {
        let takes = match self {
            Workload::Match if !(1..=MOST_RECEIVES).contains(&size) => format!("from 1 to {MOST_RECEIVES} receives"),
            Workload::Allreduce if !size.is_multiple_of(size_of::<f32>()) => "multiples of 4 bytes".to_owned(),
            Workload::Barrier if size != 0 => "no size but 0".to_owned(),
            Workload::FetchAdd if size != 8 => "no size but 8".to_owned(),
            _ => return Ok(()),
        };
        Err(format!("--sizes cannot hold {size}: {} takes {takes}", self.name()))
    }

    async fn measure(self, world: &Group, size: usize) -> Outcome<Times> {
        match self {
            Workload::Pingpong => measure(world, messages::PingPong::new(world, size)).await,
            Workload::Handoff => measure(world, handoff::Handoff::new(world, size)).await,
            Workload::Stream => measure(world, messages::Stream::new(world, size)).await,
            Workload::Match => measure(world, messages::Match::new(world, size)).await,
            Workload::Exchange => measure(world, halo::Exchange::new(world, size)).await,
            Workload::Halo => measure(world, halo::Halo::new(world, size)).await,
            Workload::Put => windows::measure(world, size, windows::Put::new).await,
            Workload::Get => windows::measure(world, size, windows::Get::new).await,
            Workload::FetchAdd => windows::measure(world, size, windows::FetchAdd::new).await,
            Workload::Barrier => measure(world, collectives::Barrier(world)).await,
            Workload::Broadcast => measure(world, collectives::Broadcast::new(world, size)).await,
            Workload::Allreduce => measure(world, collectives::AllReduce::new(world, size)).await,
            Workload::Allgather => measure(world, collectives::AllGather::new(world, size)).await,
            Workload::Alltoall => measure(world, collectives::AllToAll::new(world, size)).await,
        }
    }
}

fn parse_size(text: &str) -> Result<usize, String> {
    let size = usize::try_from(internals::parse_size(text.trim())?).ok();
    size.filter(|&size| size <= LARGEST_SIZE).ok_or_else(|| "the largest size is 1 GiB".into())
}

pub fn main(mut args: Args) -> Outcome {
    if args.sizes.is_empty() {
        args.sizes = args.workload.default_sizes();
    }
    args.sizes.iter().try_for_each(|&size| args.workload.check_size(size))?;
    if args.own_rank {
        placement::pin_own_rank()?;
    }
    let rank_args = args.clone();
    let was_rank = job::with_world(&args.transports, async move |world| {
        let launched = job::was_launched(&world, rank_args.ranks)?;
        if launched {
            be_rank(&world, &rank_args).await?;
        }
        Ok(launched)
    })?;
    if was_rank { Ok(ExitCode::SUCCESS) } else { run_own_jobs(&args) }
}

async fn be_rank(world: &Group, args: &Args) -> Outcome<()> {
    let mut report = if world.rank() == 0 { Some(Report::new(args, 1)?) } else { None };
    for &size in &args.sizes {
        let times = args.workload.measure(world, size).await?;
        if let Some(report) = &mut report {
            report.add(Row::new(args.workload, world, size, times))?;
        }
    }
    report.map_or(Ok(()), Report::finish)
}

fn run_own_jobs(args: &Args) -> Outcome {
    let mut transports = args.transports.clone();
    if transports.is_empty() {
        let survey = internals::survey()?;
        transports.extend(survey.transports.iter().filter(|it| it.problem.is_none()).map(|it| it.name));
    }
    let sizes = args.sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let mut report = Report::new(args, transports.len())?;
    for transport in transports {
        let mut command = job::own_ranks(args.ranks.unwrap_or(2))?;
        command.args(["bench", &args.workload.name(), "--own-rank", "--json", "--sizes", &sizes]);
        let mut launcher = command.args(["--transport", &transport.to_string()]).stdout(Stdio::piped()).spawn()?;
        for line in BufReader::new(launcher.stdout.take().expect("stdout is piped")).lines() {
            report.add(serde_json::from_str(&line?)?)?;
        }
        if !launcher.wait()?.success() {
            return Err(format!("{} over {transport} failed", args.workload.name()).into());
        }
    }
    report.finish()?;
    Ok(ExitCode::SUCCESS)
}
