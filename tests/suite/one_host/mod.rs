//! What the ranks of one host do through each other's memory, and what they do when they may not.

mod board;
pub mod direct_copies;
