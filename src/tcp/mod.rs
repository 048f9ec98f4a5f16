//! The link over a TCP or Unix socket, and the two drivers that move its bytes: io_uring, and plain calls beside epoll.
//!
//! No operation ever waits in the kernel. A batch is submitted and complete within one call, so nothing needs
//! cancelling, and any thread may drive. Only `zero_copy` leaves buffers with the kernel. Readiness comes from the
//! reactor's epoll set.

mod driver;
mod encrypted;
mod health;
mod sockets;
mod stream;
mod transport;
mod uring;
mod zero_copy;

pub use sockets::{BATCH, Sockets, Table};
pub use stream::Link;
pub use uring::probe_uring;
