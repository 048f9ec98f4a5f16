//! Groups the rows of a CSV file by one column, and sums up another, on any number of ranks.
//!
//!     cargo build --release --bins --example groupby
//!     target/release/tagwire run -n 4 target/release/examples/groupby sales.csv --key city --value amount
//!
//! Each rank reads a share of the file with `tokio-uring`, and shuffles its rows as Arrow batches to the ranks that own
//! their keys. Those read the batches where they arrived, and rank 0 gathers and writes the totals. Values are kept to
//! six decimal places and added as integers, so the answer does not depend on the number of ranks.

mod batches;
mod csv;
mod decimal;
mod header;
mod records;
mod shares;
mod totals;

use std::{io::Write, path::PathBuf, process::ExitCode, time::Duration};

use clap::Parser;
use futures::TryStreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use tagwire::{Group, Op, ShuffleReceiver};

use batches::Router;
use csv::{Rounded, Share};
use totals::Totals;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Prints the count, sum, least and greatest value for each key of a CSV file.
#[derive(Parser)]
struct Options {
    /// A CSV file with a header that names its columns. Without one, rows are made up
    file: Option<PathBuf>,
    /// The column to group by [default: the first]
    #[arg(long)]
    key: Option<String>,
    /// The column of numbers; empty cells and NA are left out [default: the last]
    #[arg(long)]
    value: Option<String>,
    /// Read 1,5 as one and a half, and 1.234,5 as over a thousand
    #[arg(long)]
    decimal_comma: bool,
    /// How many rows to make up
    #[arg(long, default_value_t = 2_000_000, conflicts_with = "file")]
    rows: u64,
    /// Where to write the result [default: standard output]
    #[arg(long, short)]
    output: Option<PathBuf>,
    /// Show no progress bar
    #[arg(long, short)]
    quiet: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match tokio_uring::Runtime::new(&tokio_uring::builder()) {
        Ok(runtime) => runtime.block_on(run(&options)),
        Err(cause) => Err(format!("this example reads with io_uring, which is not allowed here: {cause}").into()),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("groupby: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

async fn run(options: &Options) -> Result<()> {
    let world = tagwire::init().await?;
    let outcome = group_by(&world, options).await;
    let closed = world.close().await;
    match outcome {
        // All ranks know of bad input, and one report is enough.
        Err(error) if error.is::<BadInput>() && world.rank() != 0 => Ok(()),
        outcome => outcome.and(Ok(closed?)),
    }
}

async fn group_by(world: &Group, options: &Options) -> Result<()> {
    let share = match &options.file {
        Some(path) => Some(Share::open(world, path, options).await?),
        None => None,
    };
    let progress = if world.rank() == 0 && !options.quiet { progress_bar()? } else { ProgressBar::hidden() };

    // Both halves run at once: a rank that only sent would wait for ever once the receivers' budgets were full.
    let (sender, receiver) = world.shuffle();
    let produce = async {
        let mut router = Router::new(sender, world.size());
        let read = match share {
            Some(share) => share.read(&mut router, &progress).await,
            None => make_up_rows(world, options.rows, &mut router, &progress).await.map(|()| Rounded::default()),
        };
        router.finish().await.map(|()| read)
    };
    let (read, totals) = futures::try_join!(produce, aggregate(receiver))?;
    progress.finish_and_clear();
    warn_of_rounding(world, agree(world, read).await?).await?;

    let Some(parts) = world.gather(0, batches::encode(&totals.to_batch()?)?).await? else { return Ok(()) };
    let batches = parts.into_iter().map(batches::decode).collect::<Result<Vec<_>>>()?;
    let table = totals::to_csv(&batches);
    match &options.output {
        Some(path) => {
            let failed = |cause| format!("cannot write {}: {cause}", path.display());
            let file = tokio_uring::fs::File::create(path).await.map_err(failed)?;
            file.write_all_at(table.into_bytes(), 0).await.0.map_err(failed)?;
            Ok(file.close().await.map_err(failed)?)
        }
        None => match std::io::stdout().write_all(table.as_bytes()) {
            Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        },
    }
}

async fn warn_of_rounding(world: &Group, rounded: Rounded) -> Result<()> {
    let (count, line) = futures::try_join!(
        world.all_reduce(vec![rounded.count], Op::Sum),
        world.all_reduce(vec![rounded.first_line.unwrap_or(u64::MAX)], Op::Min),
    )?;
    if world.rank() == 0 && count[0] > 0 {
        eprintln!(
            "groupby: warning: {} of the values had to be rounded to six decimal places, the first in line {}; \
             one below 0.0000005 counts as 0, so give small values in a smaller unit",
            count[0], line[0]
        );
    }
    Ok(())
}

/// Where there is no terminal, the bar is printed anew every two seconds.
fn progress_bar() -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("rank 0's share {wide_bar} {percent}% {eta}")?;
    let bar = ProgressBar::no_length().with_style(style);
    if bar.is_hidden() {
        let bar = bar.clone();
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(Duration::from_secs(2));
                if bar.is_finished() {
                    return;
                }
                let percent = (100 * bar.position()).checked_div(bar.length().unwrap_or(0)).unwrap_or(0) as usize;
                eprintln!("rank 0's share [{:50}] {percent}%", "#".repeat(percent / 2));
            }
        });
    }
    Ok(bar)
}

async fn aggregate(mut receiver: ShuffleReceiver) -> Result<Totals> {
    let mut totals = Totals::default();
    while let Some(message) = receiver.try_next().await? {
        totals.add(&batches::decode(message.into_payload())?);
    }
    Ok(totals)
}

/// This rank's share of `rows` sales, each of which depends on its number alone.
async fn make_up_rows(world: &Group, rows: u64, router: &mut Router, progress: &ProgressBar) -> Result<()> {
    let shops: Vec<String> = (0..20).map(|shop| format!("shop {shop:02}")).collect();
    let share = shares::even_share(world, rows);
    progress.set_length(share.end - share.start);
    for row in share.clone() {
        let noise = row.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24;
        let cents = i128::from(noise / 20 % 100_000);
        router.push(&shops[noise as usize % 20], Some(cents * decimal::ONE / 100)).await?;
        if row % 65_536 == 0 {
            progress.set_position(row - share.start);
        }
    }
    Ok(())
}

/// A fault in the input that every rank has been told of.
#[derive(Debug)]
struct BadInput(String);

impl std::fmt::Display for BadInput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}

/// Fails on every rank if `outcome` failed on any, with the lowest rank's error: the one nearest the file's start.
async fn agree<T>(world: &Group, outcome: Result<T>) -> Result<T> {
    let complaint = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default();
    match world.all_gather(complaint).await?.iter().find(|complaint| !complaint.is_empty()) {
        Some(first) => Err(BadInput(String::from_utf8_lossy(first).into_owned()).into()),
        None => outcome,
    }
}
