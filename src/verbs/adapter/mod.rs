//! Safe owners of libibverbs' objects.
//!
//! - Every object keeps alive what it was made from, so they are destroyed in the order that the library demands.
//! - Memory that the adapter may touch is kept by its registration or its queue.

mod device;
mod events;
mod ffi;
mod locking;
mod memory;
mod pair;
mod queues;
mod region;
mod transfer;

pub use device::{Device, Gid, GidKind, Limits, LinkLayer, Listed, Port};
pub use events::DeviceEvent;
pub use locking::lockable_bytes;
pub use memory::{Block, Held, Lease, Memory, SLOT_BYTES, Slot};
pub use pair::{Path, QueuePair, SEND_DEPTH};
pub use queues::{Completion, Queues};
pub use region::{Access, Domain, Region};
pub use transfer::{Direction, Local, Transfer};
