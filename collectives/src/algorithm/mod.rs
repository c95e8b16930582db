//! The algorithms for payloads too large to ride on the agreement. Each module holds one.

mod bruck;
mod chain;
mod direct;
mod exchange;
mod folder;
mod halving;
mod hierarchy;
mod lending;
mod pairwise;
mod ring;
mod tree;
mod vouching;
