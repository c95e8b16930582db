//! Averaging gradients in buckets, each while the next is packed.

use burn::{
    module::{Module, ModuleVisitor, Param},
    optim::GradientsParams,
    tensor::{DType, Device, Element, Tensor, TensorData},
};
use rankwire::{Avg, Comm, Error, Max, Number, Result, bf16, block_on, f16};

/// One parameter's gradient, in one dimension.
struct Flat {
    own: Option<Tensor<1>>,
    len: usize,
    dtype: DType,
    device: Device,
}

struct Flattening(GradientsParams, Vec<Flat>);

impl ModuleVisitor for Flattening {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (len, device) = (param.shape().num_elements(), param.val().without_autodiff().device());
        let own = self.0.remove::<D>(param.id).map(|gradient| gradient.reshape([len]));
        self.1.push(Flat { own, len, dtype: param.dtype(), device });
    }
}

struct Shaping(std::vec::IntoIter<Flat>, GradientsParams);

impl ModuleVisitor for Shaping {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(average) = self.0.next().and_then(|flat| flat.own) {
            self.1.register::<D>(param.id, average.reshape(param.dims()));
        }
    }
}

type Averaging = Box<dyn FnOnce() -> Result<TensorData>>;

fn start<T: Element + Number>(comm: &Comm, data: TensorData) -> Result<Averaging> {
    let len = data.num_elements();
    let pending = comm.start_allreduce(data.try_into_vec::<T>().map_err(Error::other)?, Avg);
    Ok(Box::new(move || Ok(TensorData::new(block_on(pending)?, [len]))))
}

pub(crate) fn average(
    comm: &Comm,
    model: &impl Module,
    gradients: GradientsParams,
) -> Result<GradientsParams> {
    let mut flattening = Flattening(gradients, Vec::new());
    model.visit(&mut flattening);
    let mut all = flattening.1;
    let mut used = Vec::from_iter(all.iter().map(|flat| u8::from(flat.own.is_some())));
    block_on(comm.allreduce(&mut used, Max))?;

    let sent = all.iter().enumerate().filter(|(index, flat)| used[*index] != 0 && flat.len > 0);
    let buckets = rankwire_training::buckets(
        sent.map(|(index, it)| (index, it.dtype, it.len * it.dtype.size())),
    );
    let mut started = Vec::new();
    for bucket in &buckets {
        let (device, dtype) = (all[bucket[0]].device.clone(), all[bucket[0]].dtype);
        let own = bucket.iter().map(|&index| match all[index].own.take() {
            Some(own) => own.to_device(&device),
            None => Tensor::zeros([all[index].len], (&device, dtype)),
        });
        let data = Tensor::cat(own.collect(), 0).try_into_data().map_err(Error::other)?;
        started.push(match data.dtype() {
            DType::F64 => start::<f64>(comm, data),
            DType::F32 | DType::Flex32 => start::<f32>(comm, data),
            DType::F16 => start::<f16>(comm, data),
            DType::BF16 => start::<bf16>(comm, data),
            other => Err(Error::other(format!(
                "gradients of {other:?} cannot be averaged: train in a float type"
            ))),
        }?);
    }
    for (bucket, averaging) in buckets.iter().zip(started) {
        let first = &all[bucket[0]];
        let (packed, mut end) =
            (Tensor::<1>::from_data(averaging()?, (&first.device, first.dtype)), 0);
        for &index in bucket {
            let flat = &mut all[index];
            flat.own = Some(packed.clone().narrow(0, end, flat.len).to_device(&flat.device));
            end += flat.len;
        }
    }
    let mut shaping = Shaping(all.into_iter(), GradientsParams::new());
    model.visit(&mut shaping);
    Ok(shaping.1)
}

/// Multiplies the `gradients` by `factor`.
pub(crate) fn scale(
    model: &impl Module,
    gradients: GradientsParams,
    factor: f64,
) -> GradientsParams {
    struct Scaling(GradientsParams, GradientsParams, f64);

    impl ModuleVisitor for Scaling {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if let Some(gradient) = self.0.remove::<D>(param.id) {
                self.1.register(param.id, gradient.mul_scalar(self.2));
            }
        }
    }

    if factor == 1.0 {
        return gradients;
    }
    let mut scaling = Scaling(gradients, GradientsParams::new(), factor);
    model.visit(&mut scaling);
    scaling.1
}
