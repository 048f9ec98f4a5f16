//! The `tagwire` command.

fn main() {}
