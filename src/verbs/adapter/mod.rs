//! Safe owners of libibverbs' objects. All of the transport's `unsafe` is in this folder.
//!
//! - Every object keeps alive what it was made from, so they are destroyed in the order that the library demands.
//! - Memory that the adapter may touch is owned by its registration or its queue, and comes back only when the
//!   adapter is done with it.

mod device;
mod ffi;
mod pair;
mod queues;
mod region;
mod transfer;

pub use device::{Device, Gid, GidKind, Limits, LinkLayer, Port};
pub use pair::{Path, QueuePair, SEND_DEPTH};
pub use queues::{Completion, DeviceEvent, Domain, Queues};
pub use region::{Region, SLOT_BYTES, Slot, lockable_bytes};
pub use transfer::Transfer;
