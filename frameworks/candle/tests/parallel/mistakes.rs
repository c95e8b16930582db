//! What would train the wrong thing is an error on every rank.

use candle_core::{DType, Device};
use candle_nn::{Init, VarMap};
use rankwire::ErrorKind;
use rankwire_candle::{DataParallel, Error};

use crate::{
    job,
    model::{Model, builder},
};

#[track_caller]
fn assert_fails<T>(outcome: Result<T, impl ToString>, words: &str) {
    let text = outcome.err().expect("it passed").to_string();
    assert!(text.contains(words), "{text}");
}

#[test]
fn models_that_differ_are_refused() {
    for odd in [
        ("weight", [3, 2], DType::F32),
        ("other", [2, 3], DType::F32),
        ("weight", [2, 3], DType::BF16),
    ] {
        job(3, move |world| {
            let (name, shape, dtype) =
                if world.rank() == 2 { odd } else { ("weight", [2, 3], DType::F32) };
            let variables = VarMap::new();
            variables.get(&shape, name, Init::Const(0.0), dtype, &Device::Cpu)?;
            let Err(Error::Rankwire(error)) = DataParallel::new(world, &variables) else {
                panic!("it passed")
            };
            assert_eq!((error.kind(), error.rank()), (ErrorKind::Mismatch, Some(2)));
            assert_fails::<()>(
                Err(error),
                &format!("rank 2 has {:?} of {:?} {:?}", odd.0, odd.1, odd.2),
            );
            Ok(())
        });
    }
}

#[test]
fn a_model_that_is_built_too_late_is_refused() {
    job(2, |world| {
        assert_fails(DataParallel::new(world, &VarMap::new()), "is empty");
        let (model, variables) = Model::seeded(0)?;
        let mut replicas = DataParallel::new(world, &variables)?;
        assert_fails(
            replicas.overlapped(DType::F32, &Device::Cpu).get(1, "late"),
            "no parameter \"late\"",
        );
        // The refusal would fail the broadcasts that a slow rank is still in.
        rankwire::block_on(world.barrier())?;
        if world.rank() == 1 {
            builder(&variables).get(1, "late")?;
        }
        assert_fails(
            replicas.backward(&model.loss(&[0])?),
            ["rank 1", "has changed"][world.rank()],
        );
        Ok(rankwire::block_on(world.barrier())?)
    });
}

#[test]
fn an_overlapped_model_serves_one_step_of_its_own_replicas() {
    job(2, |world| {
        let (first, variables) = Model::seeded(0)?;
        let mut replicas = DataParallel::new(world, &variables)?;
        replicas.backward(&first.loss(&[0])?)?;
        let model = Model::new(replicas.overlapped(DType::F32, &Device::Cpu))?;
        assert_fails(model.loss(&[0])?.backward(), "pass it to `DataParallel::backward`");
        replicas.backward(&model.loss(&[0])?)?;
        rankwire::block_on(world.barrier())?;
        let loss = [&first, &model][world.rank()].loss(&[0])?;
        assert_fails(replicas.backward(&loss), ["rank 1", "an earlier step"][world.rank()]);
        assert!(replicas.backward(&first.loss(&[0])?).is_err());
        Ok(rankwire::block_on(world.barrier())?)
    });
}

#[test]
fn a_rank_that_has_left_is_named_and_the_rest_go_on() {
    job(3, |world| {
        let (model, variables) = Model::seeded(0)?;
        let mut replicas = DataParallel::new(world, &variables)?;
        // An early `shrink` would fail the broadcasts that a slow rank is still in.
        assert!(rankwire::block_on(world.agree(true))?);
        if world.rank() == 1 {
            return Ok(());
        }
        let Err(Error::Rankwire(error)) = replicas.backward(&model.loss(&[0])?) else {
            panic!("it passed")
        };
        assert_eq!(error.rank(), Some(1), "{error}");
        let rest = rankwire::block_on(world.shrink())?;
        assert_eq!(
            DataParallel::new(&rest, &variables)?.backward(&model.loss(&[0])?)?.get_ids().count(),
            4
        );
        Ok(())
    });
}
