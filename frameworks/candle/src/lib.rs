//! Training and running candle models on several ranks.
//!
//! [`DataParallel`] keeps a model the same on every rank, and averages its gradients. [`Sampler`] shares out the
//! data, [`ShardedOptimizer`] the optimizer's state, and [`tensor_parallel`] the layers themselves.
//!
//! Calls block, as candle's do. All ranks of a group make the same calls in the same order.

mod data_parallel;
mod identity;
mod overlap;
mod packing;
mod reducer;
mod sharded;
mod storage;
pub mod tensor_parallel;

pub use rankwire_training::{Batch, Sampler};

pub use self::{data_parallel::DataParallel, sharded::ShardedOptimizer};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A failure of this rank's tensors, or a wrong use.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    /// A failure between the ranks, with its kind and the rank at its origin.
    #[error(transparent)]
    Rankwire(#[from] rankwire::Error),
}

/// The outcome of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            Error::Rankwire(error) => Self::wrap(error),
        }
    }
}

fn refusal(message: impl std::fmt::Display) -> Error {
    candle_core::Error::msg(message).into()
}

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Snippets;
