//! Peers, groups and tasks do not suffer for each other, and nothing is lost or kept in silence.

mod abandoned;
mod backlogs;
mod broken_networks;
mod containment;
mod cooperation;
mod delivery;
mod membership;
mod sparse_shuffle;
mod stalled_senders;

use crate::harness::{Job, KIB};

/// A sender's share of the budget in a [`tight_job`].
const SHARE: usize = 256 * KIB;
/// What a connection may hold of unread messages besides its share.
const WINDOW: usize = 512 * KIB;

/// A job with so small a receive budget that sends soon wait.
fn tight_job(size: usize) -> Job {
    Job::new(size).env("TAGWIRE_RECEIVE_BUDGET", (4 * SHARE).to_string())
}
