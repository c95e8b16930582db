//! Describing and copying a model's parameters. Their ids differ between processes, so they go by their order.

use burn::{
    module::{Module, ModuleMapper, ModuleVisitor, Param},
    tensor::{Bool, Int, Tensor, TensorData},
};
use rankwire::{Comm, Error, Result, block_on};

/// Each parameter's path, shape and type.
pub(crate) fn describe(model: &impl Module) -> Vec<String> {
    let mut describing = Describing::default();
    model.visit(&mut describing);
    describing.all
}

#[derive(Default)]
struct Describing {
    path: Vec<String>,
    all: Vec<String>,
}

impl Describing {
    fn add(&mut self, dims: &[usize], dtype: burn::tensor::DType, remark: &str) {
        self.all.push(format!("{:?} of {dims:?} {dtype:?}{remark}", self.path.join(".")));
    }
}

impl ModuleVisitor for Describing {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(
            &param.dims(),
            param.dtype(),
            if param.is_require_grad() { "" } else { ", frozen," },
        );
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(&param.dims(), param.dtype(), "");
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(&param.dims(), param.dtype(), "");
    }
}

pub(crate) fn broadcast<M: Module>(comm: &Comm, model: M) -> Result<M> {
    // This applies the last update of batch statistics, which would otherwise replace rank 0's later.
    drop(model.valid());
    let mut broadcasting = Broadcasting { comm, failure: None };
    let model = model.map(&mut broadcasting);
    broadcasting.failure.map_or(Ok(model), Err)
}

struct Broadcasting<'a> {
    comm: &'a Comm,
    failure: Option<Error>,
}

impl Broadcasting<'_> {
    /// Rank 0's data, unless this is rank 0 or something has failed.
    fn exchange(&mut self, own: impl FnOnce() -> Result<TensorData>) -> Option<TensorData> {
        if self.failure.is_some() {
            return None;
        }
        let received = own().and_then(|own| {
            let (mut bytes, shape, dtype) = own.into_parts();
            block_on(self.comm.broadcast(&mut bytes[..], 0))?;
            Ok(TensorData::from_bytes(bytes, shape, dtype))
        });
        received.map_err(|error| self.failure = Some(error)).ok().filter(|_| self.comm.rank() > 0)
    }
}

macro_rules! replace {
    ($broadcasting:ident, $param:ident, |$old:ident, $new:ident| $finish:expr) => {
        match $broadcasting.exchange(|| $param.val().try_into_data().map_err(Error::other)) {
            Some(data) => $param.map(|$old| {
                let $new = Tensor::from_data(data, (&$old.device(), $old.dtype()));
                $finish
            }),
            None => $param,
        }
    };
}

impl ModuleMapper for Broadcasting<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        replace!(self, param, |old, new| Tensor::<D>::set_require_grad(new, old.is_require_grad()))
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        replace!(self, param, |old, new| new)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        replace!(self, param, |old, new| new)
    }
}
