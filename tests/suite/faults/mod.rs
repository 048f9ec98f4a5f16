//! Machines, host programs and peers that are not as one would wish.

mod broken_peer;
mod forks;
mod host_program;
mod machine;

use futures::future::try_join_all;
use tagwire::{Group, Result};

use crate::harness::{MIB, assert_pattern, pattern};

/// Every rank sends every other a small and a large message, and checks those that it gets.
async fn exchange_with_all(world: &Group) -> Result<()> {
    let others = || (0..world.size()).filter(|&rank| rank != world.rank());
    for size in [100, MIB] {
        let sends = try_join_all(others().map(|to| world.send(to, 0, pattern(world.rank(), size))));
        let (_, messages) = futures::try_join!(sends, try_join_all(others().map(|from| world.recv(from, 0))))?;
        for (from, message) in others().zip(messages) {
            assert_pattern(&message, from, size);
        }
    }
    Ok(())
}
