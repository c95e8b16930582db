//! Layers whose weights are divided among the ranks of a group, as in Megatron-LM.
//!
//! A [`ColumnParallelLinear`] gives each rank a part of the features, and a [`RowParallelLinear`] takes those
//! parts. So the two, with an activation or attention between them, cost one allreduce in each direction.
//! Everything outside such a pair must be the same on all ranks of the group: inputs, weights and the loss.

use std::{cell::Cell, sync::PoisonError};

use candle_core::{D, Module, Result, Tensor, shape::Dim};
use candle_nn::{Linear, VarMap};
use rankwire::{Comm, block_on};
pub use rankwire_training::part;

use crate::{DataParallel, Error, identity::with_backward, storage};

thread_local! {
    /// Whether this thread has run such a layer towards a backward pass.
    pub(crate) static IS_TRAINED: Cell<bool> = const { Cell::new(false) };
}

/// A copy of this rank's [`part`] of `whole` along `dim`, with no gradient. To train it, make it a variable.
pub fn shard(comm: &Comm, whole: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(whole.shape(), "shard")?;
    let own = part(comm, whole.dim(dim)?);
    whole.detach().narrow(dim, own.start, own.len())?.force_contiguous()
}

/// Gives every rank rank 0's values of the `variables` that `is_split` does not name, as after a random start.
///
/// # Errors
/// Those of [`DataParallel::new`].
pub fn broadcast(
    comm: &Comm,
    variables: &VarMap,
    is_split: impl Fn(&str) -> bool,
) -> crate::Result<()> {
    let mut all = variables.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
    all.retain(|name, _| !is_split(name));
    if block_on(comm.all(all.is_empty()))? {
        return Ok(());
    }
    let whole = VarMap::new();
    *whole.data().lock().unwrap_or_else(PoisonError::into_inner) = all;
    DataParallel::new(comm, &whole).map(drop)
}

/// `whole` as it is, for a computation in which the ranks differ. Its gradient is the sum of theirs.
///
/// Pass through this whatever is not divided and meets divided features, such as the weight of a norm within heads.
pub fn sum_gradient(comm: &Comm, whole: &Tensor) -> Result<Tensor> {
    if !whole.track_op() || comm.size() == 1 {
        return Ok(whole.clone());
    }
    let comm = comm.clone();
    with_backward(whole, whole, move |it| sum_in_place(&comm, it.contiguous()?).map(Some))
}

/// The sum of the ranks' `partial` tensors. Its gradient passes back as it is, so all must go on alike with it.
pub fn sum(comm: &Comm, partial: &Tensor) -> Result<Tensor> {
    sum_in_place(comm, partial.force_contiguous()?)
}

/// The backward pass must not read `partial`, which is overwritten.
fn sum_in_place(comm: &Comm, partial: Tensor) -> Result<Tensor> {
    storage::sum(comm, &partial)?;
    Ok(noted(comm, partial))
}

fn noted(comm: &Comm, output: Tensor) -> Tensor {
    IS_TRAINED.set(IS_TRAINED.get() || (output.track_op() && comm.size() > 1));
    output
}

/// The ranks' parts side by side along the last dimension, as for the logits of a [`ColumnParallelLinear`].
pub fn gather(comm: &Comm, own: &Tensor) -> Result<Tensor> {
    let mut lens = vec![0; comm.size()];
    block_on(comm.allgather(&[own.dim(D::Minus1)?], &mut lens)).map_err(Error::from)?;
    let (before, after) = (lens[..comm.rank()].iter().sum(), lens[comm.rank() + 1..].iter().sum());
    // Adding zeros is exact, and candle knows the gradient of padding.
    sum(comm, &own.pad_with_zeros(D::Minus1, before, after)?)
}

/// A linear layer of which each rank computes some of the output features.
#[derive(Clone, Debug)]
pub struct ColumnParallelLinear {
    comm: Comm,
    own: Linear,
}

impl ColumnParallelLinear {
    /// `own` has this rank's [`shard`] along dimension 0, of both the weight and the bias.
    pub fn new(comm: &Comm, own: Linear) -> Self {
        Self { comm: comm.clone(), own }
    }
}

impl Module for ColumnParallelLinear {
    /// From the whole input to this rank's part of the output.
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        Ok(noted(&self.comm, self.own.forward(&sum_gradient(&self.comm, input)?)?))
    }
}

/// A linear layer of which each rank takes some of the input features.
#[derive(Clone, Debug)]
pub struct RowParallelLinear {
    comm: Comm,
    own: Linear,
    bias: Option<Tensor>,
}

impl RowParallelLinear {
    /// `own` has this rank's [`shard`] of the weight along dimension 1, and the whole bias.
    pub fn new(comm: &Comm, own: Linear) -> Self {
        Self {
            comm: comm.clone(),
            bias: own.bias().cloned(),
            own: Linear::new(own.weight().clone(), None),
        }
    }
}

impl Module for RowParallelLinear {
    /// From this rank's part of the input to the whole output.
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let output = sum_in_place(&self.comm, self.own.forward(input)?)?;
        match &self.bias {
            Some(bias) => output.broadcast_add(bias),
            None => Ok(output),
        }
    }
}
