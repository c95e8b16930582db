//! The smallest Rankwire program.

fn main() {}
