//! A job: its ranks, and the groups that they form.
//!
//! `membership` knows what has become of each rank, for all groups at once. `groups` forms each `group`,
//! `departures` applies that knowledge to it, `halts` fails its collectives, and `leaving` is this rank's own way out.
//! For recovery, `revocations` fails all of a group's operations, and `agreements` runs the `consensus` among its survivors.

mod agreements;
mod consensus;
mod departures;
mod group;
mod groups;
mod halts;
mod handover;
mod leaving;
mod membership;
mod records;
mod revocations;
mod revoke_log;

pub use groups::{Job, Lower};
pub use membership::Membership;
