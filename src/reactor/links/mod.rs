//! All of a worker's links.
//!
//! A link is hot, and polled in every pass, or cold, and armed to raise an event in the poller. Traffic warms it, and
//! silence cools it, so a pass costs nothing for idle connections.

mod conn_set;
mod link;
mod set;
#[cfg(test)]
mod tests;

pub use link::{Link, Terms};
pub use set::{Alarm, LinkSet};
