//! What the documentation promises of messages, checked on peers and on groups, over every transport and protocol.

mod bad_input;
mod budget;
mod buffers;
mod closing;
mod deaths;
mod dropping;
mod executors;
mod groups;
mod matching;
mod sizes;
