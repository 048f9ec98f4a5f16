//! Runs a test as several real processes.
//!
//! ```ignore
//! fn message_arrives(variant: Variant) {
//!     Job::new(2).variant(variant).rank(1, |p| p.env("TAGWIRE_RECEIVE_BUDGET", "8m")).run(async |me| {
//!         let world = tagwire::init().await.unwrap();
//!         // ...
//!     });
//! }
//! over_variants!(message_arrives);
//! ```
//!
//! Each rank is this test binary, started again with only the calling test selected. It runs the test function from
//! its top, passes over the jobs before its own, runs the body and exits. So a test must reach its jobs in the same
//! order each time, from the test's own thread, and whatever must happen only once goes into [`in_parent`].
//!
//! A job passes if every rank ends as expected and prints nothing. These variables steer the tests:
//!
//! | variable | effect |
//! |---|---|
//! | `TEST_REQUIRE_ALL=1` | a test that cannot run on this machine fails, rather than saying that it was left out |
//! | `TEST_PATIENCE=SECONDS` | the guard against hangs, 60 by default |

mod job;
mod needs;
mod process;
mod rank;
mod variant;

pub use job::{Job, in_parent, patience, reserve_port};
pub use needs::{have_program, have_root, left_out};
pub use process::{NOBODY, Process};
pub use rank::Rank;
pub use variant::Variant;
pub(crate) use variant::{over_transports, over_variants, variant_tests};
