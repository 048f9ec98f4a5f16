//! Every integration test, as one binary with one module per topic. `harness` tells how to write one.

mod harness;

mod clusters;
mod collectives;
mod command;
mod conformance;
mod faults;
mod harness_checks;
mod independence;
mod jobs;
mod one_host;
mod pipelines;
mod run;
mod services;
mod shuffle;
mod soak;
mod terminal;
#[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
mod verbs;
mod waiting;
mod waking;
