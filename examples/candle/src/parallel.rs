//! Keeping every rank's copy of a model the same.

use anyhow::{Context, Result};
use candle_core::{Tensor, Var, backprop::GradStore};
use rankwire::prelude::*;

use crate::flat::{self, Element, Flat};

fn pack<T: Element>(tensors: &[&Tensor]) -> candle_core::Result<Flat<T>> {
    let rows: Vec<_> = tensors.iter().map(|it| it.flatten_all()).collect::<Result<_, _>>()?;
    flat::from_tensor(&Tensor::cat(&rows, 0)?.to_dtype(T::DTYPE)?)
}

/// Tensors with the shapes and types of `parameters`.
fn unpack<T: Element>(packed: Flat<T>, parameters: &[Var]) -> candle_core::Result<Vec<Tensor>> {
    let (all, mut end) = (flat::into_tensor(packed, parameters[0].device())?, 0);
    let tensors = parameters.iter().map(|parameter| {
        let len = parameter.elem_count();
        end += len;
        all.narrow(0, end - len, len)?.reshape(parameter.shape())?.to_dtype(parameter.dtype())
    });
    tensors.collect()
}

/// Gives every rank the values that rank 0 has.
pub async fn broadcast(world: &Comm, parameters: &[Var]) -> Result<()> {
    let mut packed = pack::<f32>(&Vec::from_iter(parameters.iter().map(Var::as_tensor)))?;
    world.broadcast(&mut packed, 0).await?;
    for (parameter, value) in parameters.iter().zip(unpack(packed, parameters)?) {
        parameter.set(&value)?;
    }
    Ok(())
}

/// Replaces each gradient by its sum over all ranks. They travel as `T`, in buckets of at least
/// `bucket_len` elements, each while the next is packed or the one before is unpacked.
pub async fn sum<T: Element>(
    world: &Comm,
    parameters: &[Var],
    gradients: &mut GradStore,
    bucket_len: usize,
) -> Result<()> {
    let mut in_flight = Vec::new();
    for bucket in buckets(parameters, bucket_len) {
        let own: Option<Vec<_>> = bucket.iter().map(|parameter| gradients.get(parameter)).collect();
        let packed = pack::<T>(&own.context("a parameter has no gradient: leave it out")?)?;
        in_flight.push((bucket, world.start_allreduce(packed, Sum)));
    }
    for (bucket, pending) in in_flight {
        for (parameter, total) in bucket.iter().zip(unpack(pending.await?, bucket)?) {
            gradients.insert(parameter, total);
        }
    }
    Ok(())
}

fn buckets(parameters: &[Var], least: usize) -> Vec<&[Var]> {
    let mut len = 0;
    let ends_bucket = |parameter: &Var| {
        len += parameter.elem_count();
        len >= least && std::mem::take(&mut len) > 0
    };
    parameters.split_inclusive(ends_bucket).collect()
}
