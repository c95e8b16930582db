//! Copies of the parameters that hand over their gradients during the backward pass.

use std::{collections::HashMap, sync::Arc};

use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::{Init, var_builder::SimpleBackend};
use parking_lot::Mutex;

use crate::{identity::with_backward, reducer::Reducer};

pub(crate) struct Copies {
    pub parameters: Arc<HashMap<String, (usize, Var)>>,
    pub reducer: Arc<Mutex<Reducer>>,
    pub made: Mutex<HashMap<usize, Tensor>>,
}

impl SimpleBackend for Copies {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let tensor = self.get_unchecked(name, dtype, device)?;
        if *tensor.shape() != shape {
            bail!("the parameter {name:?} has the shape {:?}, and not {shape:?}", tensor.shape())
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        let Some((index, parameter)) = self.parameters.get(name) else {
            bail!(
                "there is no parameter {name:?}: build the model from its `VarMap` before `DataParallel::new`"
            )
        };
        let (index, mut reducer, mut made) = (*index, self.reducer.lock(), self.made.lock());
        // A model may write to the others, as batch normalisation does to its statistics.
        if !reducer.is_trained[index] {
            return Ok(parameter.as_tensor().clone());
        }
        if let Some(copy) = made.get(&index) {
            return Ok(copy.clone());
        }
        let (shared, steps) = (self.reducer.clone(), reducer.steps);
        // Tracking the parameter itself would hide whether the loss also uses it directly.
        let tracked = Var::zeros((), DType::F32, parameter.device())?;
        let copy = with_backward(parameter, &tracked, move |gradient| {
            shared.lock().deliver(index, steps, gradient.clone())?;
            Ok(None)
        })?;
        reducer.indices.insert(copy.id(), index);
        made.insert(index, copy.clone());
        Ok(copy)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.parameters.contains_key(name)
    }
}
