//! One model on every rank, each training on its own data.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    sync::{Arc, PoisonError},
};

use candle_core::{DType, Device, Tensor, Var, backprop::GradStore};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use parking_lot::Mutex;
use rankwire::{Comm, Max, Sum, block_on};

use crate::{
    Result, ShardedOptimizer, overlap::Copies, packing, reducer::Reducer, refusal, tensor_parallel,
};

/// Keeps a model's parameters the same on every rank, by averaging their gradients.
///
/// Its calls are collective. If one fails on a rank, it fails on the others too, and so does each later one. Some
/// ranks may then be a step ahead. So make a new `DataParallel` and a new optimizer, after a
/// [`shrink`](Comm::shrink) if a rank has died, and have the ranks agree on the next batch.
pub struct DataParallel {
    comm: Comm,
    variables: VarMap,
    /// In the order of their names. A variable with several comes once, under the first.
    names: Vec<String>,
    parameters: Vec<Var>,
    by_name: Arc<HashMap<String, (usize, Var)>>,
    reducer: Arc<Mutex<Reducer>>,
    has_split_layers: bool,
}

impl DataParallel {
    /// Pairs the ranks' `variables` by name, and gives every rank the values that rank 0 has.
    ///
    /// # Errors
    /// `Mismatch` on every rank if names, shapes or types differ. An empty `VarMap` is refused.
    pub fn new(comm: &Comm, variables: &VarMap) -> Result<Self> {
        let comm = block_on(comm.duplicate())?;
        // A `VarMap` has another order in each process.
        let sorted = BTreeMap::from_iter(
            variables.data().lock().unwrap_or_else(PoisonError::into_inner).clone(),
        );
        let (mut names, mut parameters, mut descriptions) = (Vec::new(), Vec::new(), Vec::new());
        let (mut indices, mut by_name) = (HashMap::new(), HashMap::new());
        for (name, variable) in sorted {
            let index = match indices.entry(variable.id()) {
                Entry::Occupied(tied) => {
                    descriptions.push(format!("{name:?} tied to {:?}", names[*tied.get()]));
                    *tied.get()
                }
                Entry::Vacant(new) => {
                    descriptions.push(format!(
                        "{name:?} of {:?} {:?}",
                        variable.dims(),
                        variable.dtype()
                    ));
                    names.push(name.clone());
                    parameters.push(variable.clone());
                    *new.insert(parameters.len() - 1)
                }
            };
            by_name.insert(name, (index, variable));
        }
        rankwire_training::compare(&comm, "models", &descriptions)?;
        if parameters.is_empty() {
            return Err(refusal(
                "the `VarMap` is empty: build the model before `DataParallel::new`",
            ));
        }
        let reducer = Arc::new(Mutex::new(Reducer::new(comm.clone(), parameters.clone())));
        let (variables, by_name) = (variables.clone(), Arc::new(by_name));
        let this =
            Self { comm, variables, names, parameters, by_name, reducer, has_split_layers: false };
        this.broadcast().map(|()| this)
    }

    /// Has gradients travel as `dtype`, such as `BF16` for half the bytes. Their average is converted back.
    #[must_use]
    pub fn with_gradients_as(self, dtype: DType) -> Self {
        self.reducer.lock().travels_as = Some(dtype);
        self
    }

    /// Gives every rank the values that rank 0 has, as after it has loaded a checkpoint.
    ///
    /// That includes variables without gradients, such as batch statistics, which otherwise stay each rank's own.
    pub fn broadcast(&self) -> Result<()> {
        self.or_revoke(packing::broadcast(
            &self.comm,
            &self.parameters,
            0..self.parameters.len(),
            0,
        ))
    }

    /// Stands for `loss.backward()`, and returns the ranks' average of each parameter's gradient.
    ///
    /// A rank that has not used a parameter counts with zeros. One that no rank has used gets no gradient, and
    /// neither does a variable outside the `VarMap`.
    pub fn backward(&mut self, loss: &Tensor) -> Result<GradStore> {
        self.pass(loss, true)
    }

    /// Adds the gradients of `loss` to those of the next [`backward`](Self::backward), and is local.
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        self.pass(loss, false).map(drop)
    }

    fn pass(&mut self, loss: &Tensor, ends_step: bool) -> Result<GradStore> {
        self.has_split_layers |= tensor_parallel::IS_TRAINED.take();
        let run = || {
            if self.variables.data().lock().unwrap_or_else(PoisonError::into_inner).len()
                != self.by_name.len()
            {
                return Err(refusal(
                    "the `VarMap` has changed: build the whole model before `DataParallel::new`",
                ));
            }
            self.reducer.lock().begin(loss, ends_step);
            let gradients = loss.backward()?;
            self.reducer.lock().finish(gradients)
        };
        self.or_revoke(run())
    }

    /// The others would wait for this rank, or pair their buckets with those of its next step.
    fn or_revoke<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| self.comm.revoke())
    }

    /// Builds a model for one step, whose gradients are sent while its backward pass still runs.
    ///
    /// That model has a copy of the weights as they are now, since candle shows a gradient early only to an
    /// operation. So build it anew after each step of the optimizer. The first step finds the order of the gradients, and overlaps nothing.
    pub fn overlapped(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        let copies = Copies {
            parameters: self.by_name.clone(),
            reducer: self.reducer.clone(),
            made: Mutex::default(),
        };
        VarBuilder::from_backend(Box::new(copies), dtype, device.clone())
    }

    /// Scales the `gradients` down to a Euclidean norm of at most `max_norm` over all, and returns the norm before.
    ///
    /// # Errors
    /// A model with [tensor-parallel](tensor_parallel) layers is refused: use [`clip_split`](Self::clip_split).
    pub fn clip(&self, gradients: &mut GradStore, max_norm: f64) -> Result<f64> {
        if self.has_split_layers {
            return Err(refusal(
                "this rank has only a part of the model's gradients: use `clip_split`",
            ));
        }
        let square = self.square_of_norm(gradients, |_| true)?;
        self.scale(gradients, max_norm, square)
    }

    /// Like [`clip`](Self::clip), where the parameters that `is_split` names are divided among the ranks of `tensor`.
    pub fn clip_split(
        &self,
        gradients: &mut GradStore,
        max_norm: f64,
        tensor: &Comm,
        is_split: impl Fn(&str) -> bool,
    ) -> Result<f64> {
        let own = self.square_of_norm(gradients, |name| tensor.rank() == 0 || is_split(name))?;
        self.scale(gradients, max_norm, block_on(tensor.allreduce_value(own, Sum))?)
    }

    fn square_of_norm(&self, gradients: &GradStore, counts: impl Fn(&str) -> bool) -> Result<f64> {
        let counted = self.names.iter().zip(&self.parameters).filter(|(name, _)| counts(name));
        // On the CPU, candle adds one element after another, which loses too much in f32.
        let squares = counted
            .filter_map(|(_, it)| gradients.get(it))
            .map(|it| it.to_dtype(DType::F64)?.sqr()?.sum_all());
        let squares: Vec<_> = squares.collect::<candle_core::Result<_>>()?;
        Ok(squares.iter().map(Tensor::to_scalar::<f64>).sum::<candle_core::Result<f64>>()?)
    }

    fn scale(&self, gradients: &mut GradStore, max_norm: f64, square: f64) -> Result<f64> {
        if max_norm.is_nan() || max_norm < 0.0 {
            return Err(refusal(format!(
                "a norm cannot be clipped to {max_norm}: give a positive one"
            )));
        }
        // Processors may add in different orders, and the ranks' weights would drift apart.
        let norm = block_on(self.comm.allreduce_value(square.sqrt(), Max))?;
        if norm > max_norm {
            for parameter in &self.parameters {
                if let Some(gradient) = gradients.remove(parameter) {
                    gradients.insert(parameter, (gradient * (max_norm / norm))?);
                }
            }
        }
        Ok(norm)
    }

    /// An optimizer of which each rank has the state for only its share of the parameters.
    pub fn sharded_optimizer<O: Optimizer>(
        &self,
        config: O::Config,
    ) -> Result<ShardedOptimizer<O>> {
        ShardedOptimizer::new(self.comm.clone(), self.parameters.clone(), config)
    }
}
