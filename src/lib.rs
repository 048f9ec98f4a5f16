//! Async tagged messaging between processes.

mod error;
mod memory;

pub use error::{Error, ErrorKind, Result};
pub use memory::Element;
