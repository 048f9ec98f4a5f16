//! The algorithms against sequential references, on an imaginary network.

mod algorithms;
mod board;
mod kernels;
mod network;
pub mod system;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x7a67), failure_persistence: None, ..Config::default() }
}
