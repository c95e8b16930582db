//! What `rankwire-candle` and `rankwire-burn` share. Both export [`Sampler`], and the rest is for them alone.

mod buckets;
mod pairing;
mod sampler;

pub use self::{
    buckets::buckets,
    pairing::compare,
    sampler::{Batch, Sampler},
};

use std::ops::Range;

/// The part of `len` items that falls to `comm`'s own rank. Parts lie in rank order, and differ by at most one.
pub fn part(comm: &rankwire::Comm, len: usize) -> Range<usize> {
    part_of(comm.rank(), comm.size(), len)
}

fn part_of(rank: usize, size: usize, len: usize) -> Range<usize> {
    let start = |rank: usize| len / size * rank + rank.min(len % size);
    start(rank)..start(rank + 1)
}
