//! The algorithms for payloads too long to piggyback on the preflight, and what they share.

mod bruck;
mod chain;
mod checksums;
mod direct;
mod exchange;
mod folder;
mod halving;
mod hierarchy;
pub(crate) mod landing;
pub(crate) mod memory;
mod pairwise;
mod ring;
mod tree;
