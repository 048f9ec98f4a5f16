//! loom runs each model under every interleaving, and every reordering that the memory model allows, up to a bound on
//! preemptions. A lost wake-up shows as a deadlock, and a missing acquire or release as a data race.
#![cfg(test)]

#[path = "../../src/reactor/drive/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the models use only part of it")]
mod drive;
#[path = "../../src/transport/turn.rs"]
#[expect(dead_code, reason = "the models' link does not age")]
mod transport;

mod core;
mod fairness;
mod hand_over;
mod kernel;
mod memory;
mod ring;
mod tokio;

/// `LOOM_MAX_PREEMPTIONS` overrides the bound.
fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(model);
}
