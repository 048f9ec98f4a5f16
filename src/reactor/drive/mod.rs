//! The worker's lock, and the three parties that drive what is under it.
//!
//! - The future that waits (`wait`) spins briefly, so a hot exchange meets no waker, scheduler or system call.
//! - The driver task (`task`) takes over on the caller's tokio runtime, and then arms the links. It ends, or sleeps on them.
//!   A thread that is blocked on a future does the like (`adoption`).
//! - The driver thread (`thread`) sleeps on the armed links, and steps in when neither of the others runs.
//!
//! Their decisions are made by state machines without I/O or clock: `owner`, `watchdog`, `spin`, `patience`,
//! `slice` and `yielding`. All else is reached through the traits in `contract`, so the loom models run these very files.
//!
//! Invariants:
//! - Whenever the lock is free, either all links are armed or one of the three is bound to come.
//! - No code of a user's runs under the lock, not even a waker's `clone`, and no thread yields while it holds it.

mod adoption;
mod call;
mod clock;
mod contract;
mod convoy;
mod hold_off;
mod lock;
mod owner;
mod patience;
#[cfg(not(loom))]
mod raw_lock;
mod slice;
mod spin;
mod state;
mod sync;
mod task;
mod thread;
mod wait;
mod watchdog;
mod yielding;

pub use contract::{Adopted, Driven, Executor, Kernel, Listen, Turns, Wait};
pub use lock::{Locked, Poisoned, Shared};
pub use owner::Woken;
pub use patience::Spinning;
pub use sync::Mutex;
pub use wait::Charged;
pub use watchdog::Drivers;
