//! Calls and byte streams between peers, as messages in contexts of their own. There is no I/O here.

pub mod call;
pub mod stream;
