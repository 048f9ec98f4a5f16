//! A seeded simulator: the real engine and the real collectives, over simulated links, on virtual time.
//!
//! `run` plays one seed: `users` and `script` act on a `cluster` of engines joined by a `net`, and the `ledger` judges
//! what they see. `scale` measures collectives on 1,024 ranks. `docs/testing.md` says how to run more seeds.
//!
//! Invariant: the seed decides everything, so it replays a failure.

mod cluster;
mod ledger;
mod net;
mod random;
mod run;
mod scale;
mod script;
mod splits;
mod users;

use run::Run;

#[test]
fn promises_hold_whatever_the_links_and_users_do() {
    let seeds = std::env::var("TEST_SEEDS").unwrap_or_else(|_| "0..300".to_owned());
    let (first, end) = seeds.split_once("..").expect("TEST_SEEDS reads FIRST..END");
    let fails = |&seed: &u64| {
        std::panic::catch_unwind(|| {
            let mut run = Run::new(seed);
            run.play();
            run.wind_down();
        })
        .inspect_err(|_| eprintln!("replay that with TEST_SEEDS={seed}..{}", seed + 1))
        .is_err()
    };
    let failed: Vec<u64> = (first.parse().unwrap()..end.parse().unwrap()).filter(fails).take(20).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}
