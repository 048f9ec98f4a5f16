//! Buffers: what a send takes, what a receive fills, and where the library's own memory comes from.

mod element;

pub use element::{Element, ElementType};
