//! The receiving side: contexts with their posted receives and unexpected messages, and the budget.
//!
//! `receive`, `message`, `posted`, `unexpected`, `heads`, `context` and `budget` are data that keeps its own
//! invariants. `state` joins them, and the other files are the steps of a message's life: `matching`, `delivery`,
//! `rendezvous`, `admission` and `lifecycle`.
//!
//! A message belongs to the engine, not to its receive, until the receive's owner collects it.

mod admission;
mod budget;
mod context;
mod delivery;
mod heads;
mod inspect;
mod lifecycle;
mod matching;
mod message;
mod posted;
mod receive;
mod rendezvous;
mod state;
mod unexpected;

pub use delivery::free_window;
pub use matching::Wanted;
pub use receive::{Combine, Delivery, Filter, Lent, RecvTarget};
pub use state::Inbound;
