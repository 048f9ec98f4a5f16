//! Heat spreading through a square plate, with each rank computing a band of rows. It uses no async runtime.
//!
//!     cargo build --release --bins --example stencil
//!     target/release/tagwire run -n 2 target/release/examples/stencil --side 2048 --steps 500
//!
//! Each step needs the neighbours' edge rows, the halo. In a `scope` they travel straight from and to the grid, while
//! the rows that need no halo are computed. The checksum is the same for any number of ranks.

use std::time::Instant;

use clap::Parser;
use tagwire::{Group, Op, block_on};

const HALO: u64 = 0;
/// The temperature above the plate's top edge. Beyond the other edges it is zero.
const HOT: f64 = 100.0;

#[derive(Parser)]
struct Args {
    /// The number of rows, and of columns
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    side: u16,
    #[arg(long, default_value_t = 200)]
    steps: u32,
}

/// Fills `next` from the `rows` around it, of which there is one more at the top and one at the bottom.
fn relax(rows: &[f64], next: &mut [f64], side: usize) {
    for (around, next) in rows.windows(3 * side).step_by(side).zip(next.chunks_mut(side)) {
        let (above, row, below) = (&around[..side], &around[side..2 * side], &around[2 * side..]);
        for (x, cell) in next.iter_mut().enumerate() {
            let beside = |x: usize| row.get(x).copied().unwrap_or(0.0);
            *cell = (above[x] + below[x] + beside(x.wrapping_sub(1)) + beside(x + 1)) / 4.0;
        }
    }
}

/// Both grids hold this rank's band between two halo rows.
fn step(world: &Group, grid: &mut [f64], next: &mut [f64], side: usize) -> tagwire::Result<()> {
    let (rank, len) = (world.rank(), grid.len() - 2 * side);
    let (upper_halo, rest) = grid.split_at_mut(side);
    let (band, lower_halo) = rest.split_at_mut(len);
    world.scope(|scope| {
        if rank > 0 {
            scope.recv(rank - 1, HALO, upper_halo);
            scope.send(rank - 1, HALO, &band[..side]);
        }
        if rank + 1 < world.size() {
            scope.recv(rank + 1, HALO, lower_halo);
            scope.send(rank + 1, HALO, &band[len - side..]);
        }
        relax(band, &mut next[2 * side..], side);
    })?;
    relax(&grid[..3 * side], &mut next[side..], side);
    relax(&grid[len - side..], &mut next[len..], side);
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Args { side, steps } = Args::parse();
    let world = block_on(tagwire::init())?;
    let (side, rank, size) = (usize::from(side), world.rank(), world.size());
    if side < size {
        return Err(format!("--side {side} leaves some of the {size} ranks without a row").into());
    }
    let rows = side * (rank + 1) / size - side * rank / size;
    let mut grid = vec![0.0; (rows + 2) * side];
    grid[..side].fill(if rank == 0 { HOT } else { 0.0 });
    let mut next = grid.clone();

    let start = Instant::now();
    for _ in 0..steps {
        step(&world, &mut grid, &mut next, side)?;
        std::mem::swap(&mut grid, &mut next);
    }
    let own = grid[side..][..rows * side].iter().fold(0u64, |sum, cell| sum.wrapping_add(cell.to_bits()));
    let checksum = block_on(world.all_reduce(vec![own], Op::Sum))?[0];
    if rank == 0 {
        println!("{steps} steps on {size} ranks in {:.2?}; checksum {checksum:016x}", start.elapsed());
    }
    Ok(block_on(world.close())?)
}
