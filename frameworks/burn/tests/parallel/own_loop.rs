//! `DataParallel` in a loop of the user's.

use burn::{nn::BatchNormConfig, optim::GradientsParams, prelude::*, tensor::DType};
use rankwire::ErrorKind;
use rankwire_burn::{DataParallel, Sampler};

use crate::{
    assert_all_match, job,
    model::{Model, RATE, linear, optimizer, trained_alone, weights},
};

#[test]
fn steps_on_any_number_of_ranks_match_one_process() {
    let items = Vec::from_iter(0..22);
    let expected =
        trained_alone((0..2).flat_map(|_| items.chunks(7)).map(|batch| vec![batch.to_vec()]));
    for size in [1, 2, 3] {
        let of_each = job(size, |world| {
            let (replicas, mut model) = DataParallel::new(world, Model::new(world.rank()))?;
            let (sampler, mut optimizer) = (Sampler::new(world, 22, 7), optimizer());
            for batch in (0..2).flat_map(|epoch| sampler.epoch(epoch)) {
                let loss = model.forward(&batch.indices).loss * batch.weight;
                let gradients = replicas
                    .average(&model, GradientsParams::from_grads(loss.backward(), &model))?;
                model = optimizer.step(RATE, model, gradients);
            }
            Ok(weights(&model))
        });
        assert_all_match(&of_each, &expected);
    }
}

#[test]
fn gradients_of_every_float_type_and_size_are_averaged() {
    job(2, |world| {
        let device = Device::flex().autodiff();
        let parameter = |(dtype, len)| {
            burn::module::Param::from_tensor(Tensor::<1>::ones([len], (&device, dtype)))
        };
        let kinds = [
            (DType::BF16, 3),
            (DType::F32, 600_000),
            (DType::F64, 2),
            (DType::F16, 5),
            (DType::BF16, 4),
        ];
        let (replicas, model) = DataParallel::new(world, Vec::from(kinds.map(parameter)))?;
        let mut gradients = GradientsParams::new();
        for (index, param) in model.iter().enumerate() {
            gradients
                .register(param.id, param.val().without_autodiff() * (index + world.rank()) as f64);
        }
        let averages = replicas.average(&model, gradients)?;
        for (index, (param, (dtype, len))) in model.iter().zip(kinds).enumerate() {
            let average = averages.get::<1>(param.id).unwrap().into_data();
            assert_eq!(average.dtype(), dtype);
            assert!(average.iter::<f64>().eq(vec![index as f64 + 0.5; len]));
        }
        Ok(())
    });
}

#[test]
fn a_broadcast_gives_every_rank_the_first_one_s_batch_statistics() {
    let of_each = job(2, |world| {
        let device = Device::flex().autodiff();
        let (replicas, model) =
            DataParallel::new(world, BatchNormConfig::new(1).with_momentum(1.0).init(&device))?;
        model.forward(Tensor::<3>::full([2, 1, 2], 3 + world.rank() as i32, &device));
        Ok(weights(&replicas.broadcast(model)?.valid()))
    });
    assert_all_match(&of_each, &[1.0, 0.0, 3.0, 0.0]);
}

#[test]
fn models_that_differ_are_refused_on_every_rank() {
    for (is_frozen, words) in [
        (false, r#""output.weight" of [8, 2]"#),
        (true, r#""output.weight" of [8, 1] F32, frozen"#),
    ] {
        let errors = job(3, move |world| {
            let mut model = Model::new(0);
            if world.rank() == 2 {
                model.output = if is_frozen { model.output.no_grad() } else { linear(8, 2, 0) };
            }
            Ok(DataParallel::new(world, model).unwrap_err())
        });
        for error in errors {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::Mismatch, Some(2)));
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
