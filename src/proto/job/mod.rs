//! A job: its ranks, and the groups that they form.
//!
//! `membership` knows what has become of each rank, for all groups at once. `groups` forms each `group`,
//! `departures` applies that knowledge to it, `halts` fails its collectives, and `leaving` is this rank's own way out.

mod departures;
mod group;
mod groups;
mod halts;
mod handover;
mod leaving;
mod membership;
mod records;

pub use groups::{Job, Lower};
pub use membership::Membership;
