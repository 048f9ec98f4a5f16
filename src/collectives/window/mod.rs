//! Windows: memory of each rank that the others read and write without that rank's code taking part.
//!
//! | target | an access is | in |
//! |---|---|---|
//! | this rank, or one whose memory it can map | loads and stores, without the worker's lock | `map` |
//! | behind an RDMA adapter | for a put or a get, the adapter's own write or read | `origin` |
//! | any other, and every atomic that cannot be mapped | a request, which the target's worker carries out and answers | `origin`, `order` |
//!
//! So every atomic is made by a processor of the target's host. Each window has a group of its own for its messages, and
//! a [`Service`] that joins the parts.

mod access;
mod map;
mod order;
mod origin;
mod service;

pub(crate) use access::{Access, Found};
pub(crate) use map::{OwnPart, WindowMap};
pub(crate) use order::{Answer, Order};
pub(crate) use service::Service;
