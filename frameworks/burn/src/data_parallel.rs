//! One model on every rank, each training on its own data.

use burn::{module::Module, optim::GradientsParams};
use rankwire::{Comm, Result, block_on};

use crate::{gradients, parameters};

/// Keeps a model's parameters the same on every rank, by averaging their gradients.
///
/// Its calls are collective. If one fails on a rank, it fails on the others too, and so does each later one. Some
/// ranks may then be a step ahead. So make a new `DataParallel` and a new optimizer, after a
/// [`shrink`](Comm::shrink) if a rank has died, and have the ranks agree on the next batch.
#[derive(Debug)]
pub struct DataParallel {
    pub(crate) comm: Comm,
}

impl DataParallel {
    /// Pairs the ranks' parameters by their paths, and returns the `model` with the values that rank 0 has.
    ///
    /// # Errors
    /// `Mismatch` on every rank if paths, shapes or types differ, or which parameters are frozen.
    pub fn new<M: Module>(comm: &Comm, model: M) -> Result<(Self, M)> {
        let this = Self { comm: block_on(comm.duplicate())? };
        rankwire_training::compare(&this.comm, "models", &parameters::describe(&model))?;
        this.broadcast(model).map(|model| (this, model))
    }

    /// Returns the `model` with the values that rank 0 has, as after it has loaded a checkpoint.
    ///
    /// That includes batch statistics, which otherwise stay each rank's own.
    pub fn broadcast<M: Module>(&self, model: M) -> Result<M> {
        parameters::broadcast(&self.comm, model).inspect_err(|_| self.comm.revoke())
    }

    /// The ranks' average of the `gradients` of each of the `model`'s parameters.
    ///
    /// A rank that has not used a parameter counts with zeros. One that no rank has used gets no gradient.
    pub fn average<M: Module>(
        &self,
        model: &M,
        gradients: GradientsParams,
    ) -> Result<GradientsParams> {
        gradients::average(&self.comm, model, gradients).inspect_err(|_| self.comm.revoke())
    }
}
