//! Data-parallel training.

use std::{sync::mpsc, time::Duration};

use anyhow::Result;
use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Shape, Tensor, Var};
use candle_nn::{AdamW, Init, ModuleT, Optimizer, VarMap, batch_norm};
use parking_lot::Mutex;
use rankwire_candle::{DataParallel, Sampler};

use crate::{
    assert_all_match, deviation, job,
    model::{ADAM, Model, builder, elements, sorted, weights},
};

const MAX_NORM: f64 = 0.3;

#[derive(Clone, Copy, Default)]
struct Plan {
    overlaps: bool,
    accumulates: bool,
    clips: bool,
    shards: bool,
    rounds: bool,
}

fn trained_alone(plan: Plan) -> Result<Vec<f32>> {
    let ((model, variables), items) = (Model::seeded(0)?, Vec::from_iter(0..22));
    let (mut optimizer, mut clipped) = (AdamW::new(variables.all_vars(), ADAM)?, 0);
    let batches = Vec::from_iter((0..2).flat_map(|_| items.chunks(7)));
    for step in batches.chunks(1 + usize::from(plan.accumulates)) {
        let losses = step.iter().map(|batch| model.loss(batch)).collect::<Result<Vec<_>, _>>()?;
        let loss = Tensor::stack(&losses, 0)?.sum_all()?;
        let gradients = loss.backward()?;
        let all = variables
            .all_vars()
            .into_iter()
            .filter_map(|it| gradients.get(&it).map(elements))
            .flatten();
        let norm = all.map(|it| f64::from(it).powi(2)).sum::<f64>().sqrt();
        clipped += usize::from(norm > MAX_NORM);
        optimizer
            .backward_step(&(loss * if plan.clips { (MAX_NORM / norm).min(1.0) } else { 1.0 })?)?;
    }
    assert!(clipped > 0);
    Ok(weights(&variables))
}

fn trained(size: usize, plan: Plan) -> Vec<Vec<f32>> {
    job(size, move |world| {
        let (model, variables) = Model::seeded(world.rank())?;
        let mut replicas = DataParallel::new(world, &variables)?;
        if plan.rounds {
            replicas = replicas.with_gradients_as(DType::BF16);
        }
        let (mut whole, mut sharded) =
            (AdamW::new(variables.all_vars(), ADAM)?, replicas.sharded_optimizer::<AdamW>(ADAM)?);
        let sampler = Sampler::new(world, 22, 7);
        for (index, batch) in (0..2).flat_map(|epoch| sampler.epoch(epoch)).enumerate() {
            // Ranks need not agree on it.
            let loss = match plan.overlaps && world.rank() != 2 {
                true => Model::new(replicas.overlapped(DType::F32, &Device::Cpu))?
                    .loss(&batch.indices)?,
                false => model.loss(&batch.indices)?,
            };
            if plan.accumulates && index % 2 == 0 {
                replicas.accumulate(&(loss * batch.weight)?)?;
                continue;
            }
            let mut gradients = replicas.backward(&(loss * batch.weight)?)?;
            if plan.clips {
                replicas.clip(&mut gradients, MAX_NORM)?;
            }
            match plan.shards {
                true => sharded.step(&gradients)?,
                false => whole.step(&gradients)?,
            }
        }
        Ok(weights(&variables))
    })
}

#[test]
fn every_way_of_training_matches_one_process() -> Result<()> {
    for bits in 0..16 {
        let [overlaps, accumulates, clips, shards] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
        let plan = Plan { overlaps, accumulates, clips, shards, rounds: false };
        let expected = trained_alone(plan)?;
        [1, 2, 3].into_iter().for_each(|size| assert_all_match(&trained(size, plan), &expected));
    }
    Ok(())
}

#[test]
fn gradients_that_travel_as_bf16_are_rounded_and_stay_close() -> Result<()> {
    let of_each = trained(3, Plan { rounds: true, overlaps: true, ..Plan::default() });
    assert_all_match(&of_each, &of_each[0]);
    let deviation = deviation(&of_each[0], &trained_alone(Plan::default())?);
    assert!((2e-5..1e-2).contains(&deviation), "it is off by {deviation}");
    Ok(())
}

#[test]
fn parameters_of_every_type_and_size_are_copied_and_averaged() {
    job(2, |world| {
        let (variables, rank) = (VarMap::new(), world.rank() as f64);
        let kinds = [
            (DType::BF16, 3),
            (DType::F32, 600_000),
            (DType::F64, 2),
            (DType::F16, 5),
            (DType::I64, 4),
            (DType::BF16, 0),
        ];
        for (index, (dtype, len)) in kinds.into_iter().enumerate() {
            variables.get(len, &index.to_string(), Init::Const(1.0 + rank), dtype, &Device::Cpu)?;
        }
        let tied = sorted(&variables)["0"].clone();
        variables.data().lock().unwrap().insert("tied".into(), tied);
        let mut replicas = DataParallel::new(world, &variables)?;
        assert!(weights(&variables).iter().all(|&it| it == 1.0));
        for _ in 0..2 {
            let (copies, mut loss) =
                (replicas.overlapped(DType::F32, &Device::Cpu), Tensor::new(0f32, &Device::Cpu)?);
            // The last is used both as it is and through its copy.
            let used = ["0", "1", "2", "tied", "3"].map(|name| copies.get_unchecked(name).unwrap());
            for tensor in used.iter().chain([sorted(&variables)["3"].as_tensor()]) {
                loss = (loss + (tensor.to_dtype(DType::F32)?.sum_all()? * (1.0 + rank))?)?;
            }
            let gradients = replicas.backward(&loss)?;
            for ((variable, (dtype, len)), expected) in
                sorted(&variables).values().zip(kinds).zip([3.0, 1.5, 1.5, 3.0, 0.0, 0.0])
            {
                let got = gradients.get(variable).map(|it| (it.dtype(), elements(it)));
                assert!(got == (expected > 0.0).then(|| (dtype, vec![expected; len])), "{dtype:?}");
            }
        }
        Ok(())
    });
}

/// Holds the backward pass up until it is told to go on.
struct Gate(Mutex<mpsc::Receiver<()>>);

impl CustomOp1 for Gate {
    fn name(&self) -> &'static str {
        "gate"
    }

    fn cpu_fwd(
        &self,
        storage: &CpuStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        self.0
            .lock()
            .recv_timeout(Duration::from_secs(60))
            .expect("the other rank has not got its gradients");
        Ok(Some(gradient.clone()))
    }
}

#[test]
fn a_bucket_travels_while_the_backward_pass_still_runs() {
    let (opener, gate) = mpsc::channel();
    let gate = std::sync::Arc::new(Mutex::new(Some(gate)));
    job(2, move |world| {
        let (variables, input) = (VarMap::new(), Var::ones(600_000, DType::F32, &Device::Cpu)?);
        let first = builder(&variables).get_with_hints(600_000, "weight", Init::Const(1.0))?;
        let mut replicas = DataParallel::new(world, &variables)?;
        replicas.backward(&first.sum_all()?)?;
        let input = match world.rank() {
            0 => input.apply_op1(Gate(Mutex::new(gate.lock().take().unwrap())))?,
            _ => (input.as_tensor() * 3.0)?,
        };
        let weight = replicas.overlapped(DType::F32, &Device::Cpu).get(600_000, "weight")?;
        let gradients = replicas.backward(&(input * weight)?.sum_all()?)?;
        assert!(elements(gradients.get(&first).unwrap()) == [2.0; 600_000]);
        opener.send(()).ok();
        Ok(())
    });
}

#[test]
fn batch_statistics_are_kept_by_an_overlapped_model() {
    let of_each = job(2, |world| {
        let variables = VarMap::new();
        batch_norm(1, 1e-5, builder(&variables))?;
        let mut replicas = DataParallel::new(world, &variables)?;
        for _ in 0..3 {
            let model = batch_norm(1, 1e-5, replicas.overlapped(DType::F32, &Device::Cpu))?;
            let input = Tensor::full(1.0 + world.rank() as f32, (2, 1), &Device::Cpu)?;
            replicas.backward(&model.forward_t(&input, true)?.sum_all()?)?;
        }
        replicas.broadcast()?;
        Ok(elements(&sorted(&variables)["running_mean"]))
    });
    assert_all_match(&of_each, &[1.0 - 0.9f32.powi(3)]);
}

/// Stands for an optimizer's state.
struct Counting(usize);

impl Optimizer for Counting {
    type Config = ();

    fn new(variables: Vec<Var>, (): ()) -> candle_core::Result<Self> {
        Ok(Self(variables.iter().map(|it| it.elem_count()).sum()))
    }

    fn step(&mut self, _: &candle_core::backprop::GradStore) -> candle_core::Result<()> {
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        0.0
    }

    fn set_learning_rate(&mut self, _: f64) {}
}

#[test]
fn each_rank_has_the_optimizer_s_state_for_its_share() {
    let shares = job(3, |world| {
        let variables = VarMap::new();
        for len in [1, 2, 3, 4, 5, 6] {
            builder(&variables).get(len, &len.to_string())?;
        }
        Ok(DataParallel::new(world, &variables)?.sharded_optimizer::<Counting>(())?.local().0)
    });
    assert_eq!(shares, [7; 3]);
}
