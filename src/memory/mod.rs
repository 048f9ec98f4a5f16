//! Buffers: what a send takes ([`Payload`]), what a receive fills ([`Storage`]), and where the library's own
//! memory comes from.
//!
//! Memory whose size a peer chose is allocated fallibly, and is never zeroed first.

mod block;
pub(crate) mod cache;
mod copier;
mod copy;
mod element;
mod lap;
mod loan;
mod payload;
pub(crate) mod pool;
mod segment;
mod storage;
mod window;

pub(crate) use copier::{Copier, LONG_RUN_BYTES};
pub(crate) use copy::{CACHE_BYTES, EARLY_BYTES, EARLY_LINES, copy, prefetch_for_writing, prefetch_rest, stream};
pub use element::{Element, ElementType, record_bytes};
pub(crate) use lap::{LAPS_BYTES, lap_bytes};
pub(crate) use loan::{Lender, Loan, LoanMut};
pub use payload::Payload;
pub use pool::Buffer;
pub use segment::{Segment, has_headroom};
pub use storage::{RecvBuffer, Storage};
pub use window::WindowMemory;
