//! Runs a test as several real processes.
//!
//! ```ignore
//! fn message_arrives(variant: Variant) {
//!     Job::new(2).variant(variant).rank(1, |p| p.env("TAGWIRE_RECEIVE_BUDGET", "8m")).run_world(async |me, world| {
//!         world.send(1 - me.rank, 0, "hello").await.unwrap();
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
//! | `TEST_EMULATED=1` | the processor is emulated, so bounds on processor time are wider |
//! | `TEST_SHARED_RECEIVE_QUEUE=0` or `1` | the same kind of RDMA receive queue for both variants of verbs |
//! | `TEST_RUNS=COUNT` | how many jobs the hunt for races at `close` runs on each variant, 3 by default |

mod checks;
mod ends;
mod job;
mod needs;
mod process;
mod rank;
mod variant;

pub use checks::*;
pub use ends::End;
pub use job::{Job, in_parent, is_emulated, patience, reserve_port};
pub use needs::{example, have_library, have_memory, have_program, have_root, left_out};
pub use process::Process;
pub use rank::Rank;
pub use variant::Variant;
pub(crate) use variant::{over_transports, over_variants, variant_tests};
