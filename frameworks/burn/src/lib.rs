//! Data-parallel training of burn models on several ranks.
//!
//! [`DataParallelTraining`] does it through burn's learner. A loop of your own takes [`DataParallel`], and a
//! [`Sampler`] to share out the data.
//!
//! Calls block, as burn's do. All ranks of a group make the same calls in the same order.

mod data_parallel;
mod gradients;
mod learner;
mod parameters;
mod silent;

pub use rankwire_training::{Batch, Sampler};

pub use self::{data_parallel::DataParallel, learner::DataParallelTraining};

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Snippets;
