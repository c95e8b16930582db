//! The algorithms for payloads too large to ride on the agreement. Each file holds one.

mod bruck;
mod chain;
mod direct;
mod exchange;
mod folder;
mod lending;
mod pairwise;
mod ring;
mod tree;
mod vouching;
