//! Jobs against plain candle in one process.

use std::time::Duration;

use anyhow::Result;
use candle_core::{DType, Device};
use candle_nn::{Init, Optimizer, SGD, VarMap};

use crate::{
    digits,
    model::Model,
    parallel::Replicated,
    training::{self, BATCH, LEARNING_RATE, Options, Precision},
};

const EPOCHS: u32 = 2;

fn weights(model: &Model) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    for parameter in &model.parameters {
        all.extend(parameter.flatten_all()?.to_vec1::<f32>()?);
    }
    Ok(all)
}

fn trained_alone() -> Result<Vec<f32>> {
    let (model, digits) = (Model::new(0, &Device::Cpu)?, digits::load().training);
    let mut optimizer = SGD::new(model.parameters.clone(), LEARNING_RATE)?;
    for _ in 0..EPOCHS {
        for batch in digits.as_chunks::<BATCH>().0 {
            optimizer.backward_step(&model.loss(batch)?)?;
        }
    }
    weights(&model)
}

/// The largest difference of any weight from that of training alone.
async fn deviation(ranks: usize, gradients: Precision, bucket: usize) -> Result<f32> {
    let options = Options { epochs: EPOCHS, gradients, bucket };
    let job = rankwire::local(ranks, move |world| async move {
        let trained = async {
            let model = Model::new(world.rank() as u64, &Device::Cpu)?;
            training::train(&world, &model, &digits::load().training, &options).await?;
            weights(&model)
        };
        trained.await.map_err(rankwire::Error::other)
    });
    let of_each = tokio::time::timeout(Duration::from_secs(120), job).await??;
    assert!(of_each.iter().all(|weights| *weights == of_each[0]), "the ranks' weights differ");
    let differences = of_each[0].iter().zip(trained_alone()?).map(|(a, b)| (a - b).abs());
    Ok(differences.max_by(f32::total_cmp).expect("the model has weights"))
}

#[tokio::test]
async fn f32_weights_match_one_process_within_rounding() -> Result<()> {
    for (ranks, bucket) in [(4, 1024), (3, 1), (2, usize::MAX)] {
        let deviation = deviation(ranks, Precision::F32, bucket).await?;
        assert!(deviation < 1e-5, "{ranks} ranks are off by {deviation}");
    }
    Ok(())
}

#[tokio::test]
async fn bf16_gradients_are_rounded_and_stay_close() -> Result<()> {
    let deviation = deviation(4, Precision::Bf16, 1024).await?;
    assert!((1e-5..1e-2).contains(&deviation), "it is off by {deviation}");
    Ok(())
}

#[tokio::test]
async fn models_that_differ_are_refused_on_every_rank() -> Result<()> {
    for (name, shape) in [("weight", [3, 2]), ("other", [2, 3])] {
        let job = rankwire::local(3, move |world| async move {
            let (name, shape) = if world.rank() == 2 { (name, shape) } else { ("weight", [2, 3]) };
            let variables = VarMap::new();
            variables.get(&shape, name, Init::Const(0.0), DType::F32, &Device::Cpu).unwrap();
            Ok(Replicated::new(&world, &variables).await.err().expect("it passed").to_string())
        });
        for error in tokio::time::timeout(Duration::from_secs(120), job).await?? {
            assert!(error.contains(&format!("rank 2 has `{name}` of {shape:?}")), "{error}");
        }
    }
    Ok(())
}
