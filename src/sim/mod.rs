//! A seeded simulator: the real engine and the real collectives, over simulated links, on virtual time.
//!
//! `run` plays one seed: `users`, `script`, `shuffles` and `stalls` act on a `cluster` of engines joined by a `net`,
//! and the `ledger` and `rest` judge what they see. `calls` and `streams` do the like for a `pair` of peers.
//! `agreements` kills ranks within `agree` and `shrink`. `scale` and `large_jobs` measure costs on 1,024 ranks. `docs/testing.md` says how to run more seeds.
//!
//! Invariant: the seed decides everything, so it replays a failure.

mod agreements;
mod calls;
mod churn;
mod cluster;
mod large_jobs;
mod ledger;
mod net;
mod orderings;
mod pair;
mod random;
mod rest;
mod rooms;
mod run;
mod scale;
mod script;
mod shuffles;
mod splits;
mod stalls;
mod streams;
mod users;

use run::Run;

/// Each of these has shown a fault of the engine's.
const ONCE_FAILED: [u64; 14] = [
    1270, 3603, 20_081, 74_629, 216_246, 280_363, 510_099, 510_498, 658_056, 797_968, 2_159_937, 2_614_167, 2_998_465,
    11_630_114,
];

/// Plays the `usual` seeds, or those of `TEST_SEEDS`, and fails with the first few that break a promise.
fn for_seeds(usual: impl Iterator<Item = u64>, play: fn(u64)) {
    let fails = |&seed: &u64| {
        std::panic::catch_unwind(|| play(seed))
            .inspect_err(|_| eprintln!("replay that with TEST_SEEDS={seed}..{}", seed + 1))
            .is_err()
    };
    let failed: Vec<u64> = match std::env::var("TEST_SEEDS") {
        Ok(seeds) => {
            let (first, end) = seeds.split_once("..").expect("TEST_SEEDS reads FIRST..END");
            (first.parse().unwrap()..end.parse().unwrap()).filter(fails).take(20).collect()
        }
        Err(_) => usual.filter(fails).take(20).collect(),
    };
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn promises_hold_whatever_the_links_and_users_do() {
    for_seeds((0..300).chain(ONCE_FAILED), |seed| {
        let mut run = Run::new(seed);
        run.play();
        run.wind_down();
    });
}
