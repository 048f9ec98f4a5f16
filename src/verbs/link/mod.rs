//! Streams of bytes over queue pairs, and the reads and writes that go beside them.
//!
//! A `context` is one port with its queue pairs. `rails` has all of a worker's contexts, and its connections, each of which
//! has a queue pair on one or two of them.
//!
//! - The credits of all peers together never exceed the receive buffers that are posted.
//! - A writer that found no room is told when there is some. A completion triggers that, never a timer.
//! - A buffer that an adapter reads or fills is touched again only when that is over, or its queue pair has stopped.

mod buffers;
mod connection;
mod context;
mod credit;
mod handle;
mod lasting;
mod messages;
mod pinned;
mod progress;
mod rails;
mod registrar;
mod route;
mod survey;
mod windows;

#[cfg(test)]
mod tests;

pub use handle::{obstacle, open};
pub use survey::{lacking_setting, survey};
