//! k-means clustering that gives the same result although ranks are killed. Try `kill -9` on any rank while it runs:
//!
//!     cargo build --release --bins --example kmeans
//!     target/release/tagwire run -n 4 --tolerate 3 target/release/examples/kmeans --rounds 5000
//!     target/release/tagwire run -n 4 --respawn 3 target/release/examples/kmeans --rounds 5000 --rejoin
//!
//! The first goes on with fewer ranks, and the second takes restarted ones back. Every rank holds the centres, so nothing
//! needs saving: after a failure, all continue from whoever got furthest. The points are made from their numbers, where a
//! real job would read its share of a file again. Whole numbers make the sums exact, however the points are divided.

use clap::Parser;
use indicatif::{ProgressBar, ProgressDrawTarget};
use tagwire::{ErrorKind, Group, Op};

const CLUSTERS: usize = 8;

type Point = [i64; 2];

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 100_000)]
    points: u32,
    #[arg(long, default_value_t = 20)]
    rounds: u64,
    /// Wait for lost ranks to be restarted, in place of going on without them
    #[arg(long)]
    rejoin: bool,
    /// Print a line when this process has joined, with its id, and one for each round
    #[arg(long)]
    verbose: bool,
}

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct State {
    rounds_done: u64,
    centres: [Point; CLUSTERS],
    /// The sum of all rounds' squared distances. It would show a round that was lost or counted twice.
    total_error: i64,
}

fn point(number: u64) -> Point {
    let mut random = fastrand::Rng::with_seed(number);
    let blob = random.i64(0..CLUSTERS as i64);
    [blob % 3, blob / 3].map(|place| 1000 * place + random.i64(-400..400) + random.i64(-400..400))
}

/// Each centre's sum of points and their count, and last the squared distances.
fn assign(points: &[Point], centres: &[Point; CLUSTERS]) -> Vec<i64> {
    let mut sums = vec![0; 3 * CLUSTERS + 1];
    for &[x, y] in points {
        let distances = centres.iter().map(|[cx, cy]| (x - cx).pow(2) + (y - cy).pow(2));
        let (distance, nearest) = distances.zip(0..).min().expect("there are centres");
        sums[3 * nearest..].iter_mut().zip([x, y, 1]).for_each(|(sum, term)| *sum += term);
        sums[3 * CLUSTERS] += distance;
    }
    sums
}

/// Runs the remaining rounds on `world`, and prints the result. After an error, `state` is that of some finished round.
async fn cluster(world: &Group, state: &mut State, args: &Args) -> tagwire::Result<()> {
    let (states, _) = world.all_gather_flat(vec![*state]).await?;
    *state = states.into_iter().max_by_key(|state| state.rounds_done).expect("a group has ranks");
    let points: Vec<_> = (world.rank() as u64..args.points.into()).step_by(world.size()).map(point).collect();

    let shows_bar = world.rank() == 0 && !args.verbose;
    let target = if shows_bar { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
    let progress = ProgressBar::with_draw_target(Some(args.rounds), target).with_position(state.rounds_done);
    while state.rounds_done < args.rounds {
        let sums = world.all_reduce(assign(&points, &state.centres), Op::Sum).await?;
        for (centre, &[x, y, count]) in state.centres.iter_mut().zip(sums.as_chunks().0) {
            *centre = if count > 0 { [x / count, y / count] } else { *centre };
        }
        state.total_error = state.total_error.wrapping_add(sums[3 * CLUSTERS]);
        state.rounds_done += 1;
        progress.inc(1);
        if args.verbose && world.rank() == 0 {
            println!("round {}", state.rounds_done);
        }
    }
    progress.finish_and_clear();
    if world.rank() == 0 {
        println!("centres {:?}, total error {}", state.centres, state.total_error);
    }
    // Whoever passes this knows that the result is out. A death just before may have it printed twice, but never lost.
    world.barrier().await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> tagwire::Result<()> {
    let args = Args::parse();
    let mut world = tagwire::init().await?;
    if args.verbose {
        println!("rank {} of generation {} is process {}", world.rank(), world.generation(), std::process::id());
    }
    let mut state = State { rounds_done: 0, centres: std::array::from_fn(|at| point(at as u64)), total_error: 0 };
    loop {
        let is_done = match cluster(&world, &mut state, &args).await {
            Ok(()) => true,
            Err(error) if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Revoked) => {
                // Some ranks may be waiting for this one, and not know of the death.
                world.revoke();
                false
            }
            Err(error) => return Err(error),
        };
        // One rank can finish while another fails. Either all stop, or all recover.
        if world.agree(is_done).await? {
            return world.close().await;
        }
        let recovered = if args.rejoin { world.rejoin().await? } else { world.shrink().await? };
        std::mem::replace(&mut world, recovered).close().await?;
    }
}
