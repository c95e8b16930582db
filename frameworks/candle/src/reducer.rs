//! Averaging each bucket of gradients as soon as it is whole.
//!
//! Ranks may find their gradients in different orders, or not at all. So buckets start in an order that all have
//! agreed on, and a rank sends zeros for what it lacks.

use std::collections::HashMap;

use candle_core::{DType, Tensor, TensorId, Var, backprop::GradStore};
use rankwire::{Comm, Max, Pending, block_on};

use crate::{
    Result,
    packing::{buckets, pack, unpack},
    refusal,
    storage::{Averaging, start_average},
};

pub(crate) struct Reducer {
    comm: Comm,
    parameters: Vec<Var>,
    buckets: Vec<Vec<usize>>,
    /// The parameter that each variable, and each copy of this step, stands for.
    pub indices: HashMap<TensorId, usize>,
    /// Whether each parameter has had a gradient on any rank.
    pub is_trained: Vec<bool>,
    pub travels_as: Option<DType>,
    /// The number of steps that have ended.
    pub steps: u64,
    /// This rank's gradients since the last step.
    sums: Vec<Option<Tensor>>,
    pass: Option<Pass>,
}

/// A backward pass that is under way.
struct Pass {
    /// How many gradients are still to come for each parameter.
    waiting: Vec<usize>,
    /// The parameters, in the order of their gradients.
    order: Vec<usize>,
    /// `None` if it only accumulates.
    usage: Option<Usage>,
    /// `None` for a bucket that no rank has used.
    started: Vec<Option<Averaging>>,
}

/// Whether any rank has a gradient for each parameter.
struct Usage {
    pending: Option<Pending<Vec<u8>>>,
    known: Vec<u8>,
}

impl Usage {
    fn wait(&mut self) -> Result<&[u8]> {
        if let Some(pending) = self.pending.take() {
            self.known = block_on(pending)?;
        }
        Ok(&self.known)
    }
}

impl Reducer {
    pub fn new(comm: Comm, parameters: Vec<Var>) -> Self {
        let floats = (0..parameters.len()).filter(|&index| parameters[index].dtype().is_float());
        Self {
            comm,
            buckets: buckets(&parameters, floats.clone()),
            indices: floats.map(|index| (parameters[index].id(), index)).collect(),
            is_trained: vec![false; parameters.len()],
            travels_as: None,
            steps: 0,
            sums: vec![None; parameters.len()],
            pass: None,
            parameters,
        }
    }

    /// Prepares for the backward pass of `loss`. If that `ends_step`, its gradients are averaged.
    pub fn begin(&mut self, loss: &Tensor, ends_step: bool) {
        let nodes = loss.sorted_nodes();
        let order =
            Vec::from_iter(nodes.iter().filter_map(|node| self.indices.get(&node.id()).copied()));
        let mut waiting = vec![0; self.parameters.len()];
        order.iter().for_each(|&index| waiting[index] += 1);
        let usage = ends_step.then(|| {
            let used = waiting
                .iter()
                .zip(&self.sums)
                .map(|(count, sum)| u8::from(*count > 0 || sum.is_some()));
            Usage {
                pending: Some(self.comm.start_allreduce(used.collect(), Max)),
                known: Vec::new(),
            }
        });
        self.pass = Some(Pass { waiting, order, usage, started: Vec::new() });
    }

    /// Takes the gradient of a copy that was made after so many `steps`.
    pub fn deliver(&mut self, index: usize, steps: u64, gradient: Tensor) -> Result<()> {
        let Some(pass) = &mut self.pass else {
            return Err(refusal(
                "this loss is from an `overlapped` model: pass it to `DataParallel::backward`",
            ));
        };
        if steps != self.steps {
            return Err(refusal(
                "this model has the weights of an earlier step: build it from `overlapped` in each",
            ));
        }
        pass.waiting[index] -= 1;
        self.add(index, gradient)?;
        self.start_whole_buckets()
    }

    fn add(&mut self, index: usize, gradient: Tensor) -> Result<()> {
        self.sums[index] = Some(match self.sums[index].take() {
            Some(sum) => (sum + gradient)?,
            None => gradient,
        });
        Ok(())
    }

    fn start_whole_buckets(&mut self) -> Result<()> {
        let Some(Pass { waiting, usage: Some(usage), started, .. }) = &mut self.pass else {
            return Ok(());
        };
        while let Some(bucket) = self.buckets.get(started.len())
            && bucket.iter().all(|&index| waiting[index] == 0)
        {
            if bucket.iter().all(|&index| self.sums[index].is_none()) {
                let used = usage.wait()?;
                if bucket.iter().all(|&index| used[index] == 0) {
                    started.push(None);
                    continue;
                }
            }
            let own = bucket.iter().map(|&index| {
                self.sums[index].take().map_or_else(|| self.parameters[index].zeros_like(), Ok)
            });
            let flat = pack(&own.collect::<candle_core::Result<Vec<_>>>()?)?;
            let flat = flat.to_dtype(self.travels_as.unwrap_or(flat.dtype()))?;
            started.push(Some(start_average(&self.comm, flat)?));
        }
        Ok(())
    }

    /// Ends the pass that has given those `gradients`. If it ends the step, this returns the averages.
    pub fn finish(&mut self, mut gradients: GradStore) -> Result<GradStore> {
        for index in 0..self.parameters.len() {
            if let Some(gradient) = gradients.remove(&self.parameters[index]) {
                self.add(index, gradient.detach())?;
            }
        }
        self.pass.iter_mut().for_each(|pass| pass.waiting.fill(0));
        self.start_whole_buckets()?;

        let mut averages = GradStore::default();
        let Some(Pass { order, usage: Some(mut usage), started, .. }) = self.pass.take() else {
            return Ok(averages);
        };
        let used = usage.wait()?;
        for (bucket, averaging) in self.buckets.iter().zip(started) {
            let Some(averaging) = averaging else { continue };
            let flat = averaging()?.to_dtype(self.parameters[bucket[0]].dtype())?;
            for (&index, (parameter, average)) in
                bucket.iter().zip(unpack(&flat, &self.parameters, bucket)?)
            {
                // With no gradient, an optimizer leaves it alone, as in one process.
                if used[index] != 0 {
                    self.is_trained[index] = true;
                    averages.insert(parameter, average);
                }
            }
        }
        if self.steps == 0 {
            self.reorder(order)?;
        }
        self.steps += 1;
        self.indices.retain(|id, index| *id == self.parameters[*index].id());
        Ok(averages)
    }

    /// Arranges the buckets in the order in which rank 0 has found its gradients.
    fn reorder(&mut self, order: Vec<usize>) -> Result<()> {
        let order =
            block_on(self.comm.broadcast_value((self.comm.rank() == 0).then_some(order), 0))?;
        let mut is_left = Vec::from_iter(self.parameters.iter().map(|it| it.dtype().is_float()));
        let all = order.into_iter().chain(0..is_left.len());
        self.buckets =
            buckets(&self.parameters, all.filter(|&index| std::mem::take(&mut is_left[index])));
        Ok(())
    }
}
