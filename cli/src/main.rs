//! The `rankwire` program.

fn main() {}
