//! Keeping every rank's copy of a model the same.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor, Var, backprop::GradStore};
use candle_nn::VarMap;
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

/// A model's parameters, which every rank has under the same names and with the same shapes.
pub struct Replicated(Vec<Var>);

impl Replicated {
    /// Pairs the ranks' parameters by name, and gives every rank the values that rank 0 has.
    pub async fn new(world: &Comm, variables: &VarMap) -> Result<Self> {
        // A `VarMap` has another order in each process.
        let by_name = BTreeMap::from_iter(variables.data().lock().unwrap().clone());
        compare(world, &by_name).await?;
        for (name, parameter) in &by_name {
            let is_kept = [DType::F32, DType::F16, DType::BF16].contains(&parameter.dtype());
            ensure!(is_kept, "`{name}` would be rounded, since parameters travel as f32");
        }
        let parameters = Vec::from_iter(by_name.into_values());
        let mut packed = pack::<f32>(&Vec::from_iter(parameters.iter().map(Var::as_tensor)))?;
        world.broadcast(&mut packed, 0).await?;
        for (parameter, value) in parameters.iter().zip(unpack(packed, &parameters)?) {
            parameter.set(&value)?;
        }
        Ok(Self(parameters))
    }

    /// Replaces each gradient by its sum over all ranks. They travel as `T`, in buckets of at least
    /// `bucket_len` elements, each while the next is packed or the one before is unpacked.
    pub async fn sum<T: Element>(
        &self,
        world: &Comm,
        gradients: &mut GradStore,
        bucket_len: usize,
    ) -> Result<()> {
        let mut in_flight = Vec::new();
        for bucket in buckets(&self.0, bucket_len) {
            let own: Option<Vec<_>> =
                bucket.iter().map(|parameter| gradients.get(parameter)).collect();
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
}

/// Fails on every rank if any has other parameters than rank 0.
async fn compare(world: &Comm, parameters: &BTreeMap<String, Var>) -> Result<()> {
    let describe = |(name, it): (_, &Var)| format!("`{name}` of {:?} {:?}", it.dims(), it.dtype());
    let own: Vec<_> = parameters.iter().map(describe).collect();
    let first = world.broadcast_value((world.rank() == 0).then(|| own.clone()), 0).await?;
    let index = (0..own.len().max(first.len())).find(|&index| own.get(index) != first.get(index));
    let difference = index.map(|index| {
        let [own, first] = [&own, &first].map(|all| all.get(index).map_or("no more", |it| it));
        format!("rank {} has {own} where rank 0 has {first}", world.rank())
    });
    let found = world.allgather_values(&difference).await?.into_iter().flatten().next();
    ensure!(found.is_none(), "the ranks' models differ: {}", found.unwrap_or_default());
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
