//! `tagwire check`: proves that a job's ranks can exchange messages and run collectives, and shows over what.

mod collectives;

use std::{
    io::{self, Write},
    os::unix::process::CommandExt,
    process::ExitCode,
};

use futures::future::try_join;
use tagwire::{Group, Transport, internals};

use self::collectives::Collective;
use crate::{
    Outcome,
    job::{self, expect_pattern, pattern},
};

const KIB: usize = 1 << 10;
/// Where alignment, ring pieces, the eager limit, the ring, the window and bulk frames change how a message travels.
const LIMITS: [usize; 7] = [KIB, 32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB, 1024 * KIB];
const HEADER_BYTES: usize = 32;
/// Collectives change their algorithm with size, so each runs at all of these.
const COLLECTIVE_SIZES: [usize; 4] = [0, 8, 20_000, 1024 * KIB];

/// Verify messages between all pairs of ranks, and every collective
///
/// Prints the transport that each pair used, and exits with 0 only if all is right. Started by a launcher, it checks
/// that launcher's job.
#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start [default: 2, or the launcher's job]
    #[arg(short = 'n', long, value_parser = job::parse_ranks)]
    ranks: Option<usize>,
    /// shm, tcp or verbs [default: the best that each pair has]
    #[arg(long)]
    transport: Option<Transport>,
}

pub fn main(args: Args) -> Outcome {
    let was_rank = job::with_world(args.transport.as_slice(), async move |world| {
        let launched = job::was_launched(&world, args.ranks)?;
        if launched {
            check(&world).await.map_err(|error| format!("rank {}: {error}", world.rank()))?;
        }
        Ok(launched)
    })?;
    if was_rank {
        return Ok(ExitCode::SUCCESS);
    }
    let mut launcher = job::own_ranks(args.ranks.unwrap_or(2))?;
    launcher.arg("check").args(args.transport.map(|transport| format!("--transport={transport}")));
    Err(launcher.exec().into())
}

async fn check(world: &Group) -> Outcome<()> {
    let say = |line: String| if world.rank() == 0 { writeln!(io::stdout(), "{line}") } else { Ok(()) };
    let sizes = message_sizes()?;
    check_pairs(world, &sizes).await?;
    // Only ranks that found their messages right get this far.
    let routes = world.all_gather(describe_routes(world)).await?;
    for line in routes.iter().filter(|line| !line.is_empty()) {
        say(String::from_utf8_lossy(line).into_owned())?;
    }
    let fallback =
        internals::rdma_fallback(world.worker()).map(|why| format!("warning: at rank {}, {why}", world.rank()));
    if let Some(line) = world.all_gather(fallback.unwrap_or_default()).await?.iter().find(|line| !line.is_empty()) {
        say(String::from_utf8_lossy(line).into_owned())?;
    }
    let (pairs, largest) = (world.size() * (world.size() - 1) / 2, sizes[sizes.len() - 1]);
    say(format!("ok  messages of {} sizes from 0 to {largest} bytes, both ways; pairs: {pairs}", sizes.len()))?;

    for (collective, name) in Collective::ALL {
        for size in COLLECTIVE_SIZES {
            collective.check(world, size).await.map_err(|error| format!("{name} of {size} bytes: {error}"))?;
        }
        world.barrier().await?;
        say(format!("ok  {name}"))?;
    }
    Ok(say(format!("all is right on {} ranks", world.size()))?)
}

/// Sizes on either side of each limit, with and without a frame's header, in rising order.
fn message_sizes() -> Outcome<Vec<usize>> {
    let limits = LIMITS.into_iter().chain([internals::eager_limit()?]);
    let edges = limits.flat_map(|limit| [limit.saturating_sub(HEADER_BYTES), limit]);
    let mut sizes: Vec<_> = edges.flat_map(|edge| edge.saturating_sub(1)..=edge + 1).chain([0, 1, 8, 73_000]).collect();
    sizes.sort_unstable();
    sizes.dedup();
    Ok(sizes)
}

/// In step n, each rank sends to the one n ahead and hears from the one n behind, so all ranks work at once.
async fn check_pairs(world: &Group, sizes: &[usize]) -> Outcome<()> {
    let (rank, ranks) = (world.rank(), world.size());
    for step in 1..ranks {
        let (to, from) = ((rank + step) % ranks, (rank + ranks - step) % ranks);
        for &size in sizes {
            let exchange = try_join(world.send(to, 0, pattern([rank, to, size], size)), world.recv(from, 0));
            let (_, message) = exchange.await?;
            expect_pattern(&message, [from, rank, size], size)
                .map_err(|why| format!("in a message from rank {from}, {why}"))?;
        }
    }
    Ok(())
}

/// One line on this rank's pairs with the ranks after it, such as `rank 0: shm to ranks 1-3; tcp to rank 4`.
fn describe_routes(world: &Group) -> String {
    let later: Vec<usize> = (world.rank() + 1..world.size()).collect();
    let runs = later.chunk_by(|&a, &b| world.transport(a) == world.transport(b)).map(|run| {
        let transport = world.transport(run[0]).map_or("nothing".to_owned(), |transport| transport.to_string());
        match run {
            [first, .., last] => format!("{transport} to ranks {first}-{last}"),
            _ => format!("{transport} to rank {}", run[0]),
        }
    });
    let runs: Vec<String> = runs.collect();
    if runs.is_empty() { String::new() } else { format!("rank {}: {}", world.rank(), runs.join("; ")) }
}
