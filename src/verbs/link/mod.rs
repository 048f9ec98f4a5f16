//! Streams of bytes over queue pairs that share one receive queue and one completion queue. No `unsafe`.
//!
//! - The credits of all peers together never exceed the receive buffers that are posted.
//! - The completion queue holds everything that could complete, even if every pair failed at once.
//! - A writer that found no room is told when there is some. A completion triggers that, never a timer.

mod buffers;
mod connection;
mod context;
mod credit;
mod handle;
mod one_sided;
mod progress;
mod registration_cache;
mod route;
mod survey;

#[cfg(test)]
mod tests;

pub use handle::open;
pub use survey::survey;
