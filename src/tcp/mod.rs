//! The link over a TCP or Unix socket, and the two drivers that move its bytes: io_uring, and plain calls beside epoll.
//!
//! A batch is submitted and complete within one call, so any thread may drive. Readiness comes from the reactor's epoll
//! set. Only `zero_copy` leaves buffers with the kernel, and only `multishot` leaves operations there.

mod driver;
mod encrypted;
mod health;
mod multishot;
mod sockets;
mod stream;
mod transport;
mod uring;
mod zero_copy;

pub use sockets::{BATCH, Sockets, Table};
pub use stream::Link;
pub use uring::probe_uring;
