//! Async tagged messaging between processes.

mod config;
mod error;
mod memory;

pub use config::{Builder, IoDriver, Transport};
pub use error::{Error, ErrorKind, Result};
pub use memory::Element;
