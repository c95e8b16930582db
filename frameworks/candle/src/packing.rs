//! Between the tensors of a bucket and one flat tensor.

use candle_core::{Result, Tensor, Var};
use rankwire::Comm;

use crate::storage;

/// The buckets of the `parameters` with those `indices`.
pub(crate) fn buckets(
    parameters: &[Var],
    indices: impl IntoIterator<Item = usize>,
) -> Vec<Vec<usize>> {
    rankwire_training::buckets(indices.into_iter().map(|index| {
        let it = &parameters[index];
        (index, (it.dtype(), it.device().location()), bytes(it))
    }))
}

pub(crate) fn bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// One contiguous tensor is not copied, and shares its memory with the result.
pub(crate) fn pack(tensors: &[Tensor]) -> Result<Tensor> {
    let rows: Vec<_> = tensors.iter().map(Tensor::flatten_all).collect::<Result<_>>()?;
    Tensor::cat(&rows, 0)
}

/// Views of `flat`, each with the parameter of the `bucket` whose shape it has.
pub(crate) fn unpack<'a>(
    flat: &Tensor,
    parameters: &'a [Var],
    bucket: &[usize],
) -> Result<Vec<(&'a Var, Tensor)>> {
    let mut end = 0;
    let views = bucket.iter().map(|&index| {
        let (parameter, len) = (&parameters[index], parameters[index].elem_count());
        end += len;
        Ok((parameter, flat.narrow(0, end - len, len)?.reshape(parameter.shape())?))
    });
    views.collect()
}

/// Gives the `parameters` with those `indices` the values that the `root` has.
pub(crate) fn broadcast(
    comm: &Comm,
    parameters: &[Var],
    indices: impl IntoIterator<Item = usize>,
    root: usize,
) -> crate::Result<()> {
    for bucket in buckets(parameters, indices) {
        let flat = pack(&Vec::from_iter(bucket.iter().map(|&index| parameters[index].detach())))?;
        storage::broadcast(comm, &flat, root)?;
        if bucket.len() > 1 && comm.rank() != root {
            for (parameter, value) in unpack(&flat, parameters, &bucket)? {
                parameter.set(&value)?;
            }
        }
    }
    Ok(())
}
