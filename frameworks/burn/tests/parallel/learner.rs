//! Training through burn's learner.

use std::{path::Path, sync::Arc};

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    prelude::*,
    train::{Interrupter, Learner, LearningResult, SupervisedTraining, metric::LossMetric},
};
use rankwire::Comm;
use rankwire_burn::DataParallelTraining;

use crate::{
    assert_all_match, job,
    model::{Items, Model, RATE, optimizer, trained_alone, weights},
};

fn loader(
    len: usize,
    batcher: impl Batcher<usize, Vec<usize>> + 'static,
) -> Arc<dyn DataLoader<Vec<usize>>> {
    DataLoaderBuilder::new(batcher).batch_size(2).build(InMemDataset::new(Vec::from_iter(0..len)))
}

fn training(folder: &Path, len: usize) -> SupervisedTraining<Model> {
    SupervisedTraining::new(folder, loader(len, Items), loader(3, Items))
        .metrics((LossMetric::new(),))
        .num_epochs(2)
}

fn launch(world: &Comm, training: SupervisedTraining<Model>) -> LearningResult<Model> {
    training.data_parallel(world, &Device::flex()).launch(Learner::new(
        Model::new(world.rank()),
        optimizer(),
        RATE,
    ))
}

/// The batches of an epoch of 13 items, of which each rank takes two at a time from its part.
fn batches(size: usize) -> Vec<Vec<usize>> {
    match size {
        2 => vec![vec![0, 1, 7, 8], vec![2, 3, 9, 10], vec![4, 5, 11, 12], vec![6]],
        _ => vec![vec![0, 1, 5, 6, 9, 10], vec![2, 3, 7, 8, 11, 12], vec![4]],
    }
}

#[test]
fn uneven_parts_and_accumulation_match_one_process() {
    for (size, per_step) in [(2, 1), (3, 1), (2, 3), (3, 2)] {
        let folder = Arc::new(tempfile::tempdir().unwrap());
        let of_each = job(size, move |world| {
            let result = launch(world, training(folder.path(), 13).grads_accumulation(per_step));
            assert!(result.error.is_none() && result.interrupted.is_none(), "{:?}", result.error);
            Ok(weights(&result.model))
        });
        let batches = batches(size);
        assert_all_match(
            &of_each,
            &trained_alone((0..2).flat_map(|_| batches.chunks(per_step)).map(<[_]>::to_vec)),
        );
    }
}

#[test]
fn a_checkpoint_goes_on_with_another_number_of_ranks() {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    let shared = folder.clone();
    job(2, move |world| {
        assert!(
            launch(world, training(shared.path(), 13).with_default_checkpointers().num_epochs(1))
                .error
                .is_none()
        );
        Ok(())
    });
    let of_each = job(3, move |world| {
        Ok(weights(
            &launch(world, training(folder.path(), 13).with_default_checkpointers().checkpoint(1))
                .model,
        ))
    });
    assert_all_match(
        &of_each,
        &trained_alone([2, 3].into_iter().flat_map(batches).map(|batch| vec![batch])),
    );
}

/// Stops the training when it meets item 9.
struct Stopping(Interrupter);

impl Batcher<usize, Vec<usize>> for Stopping {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
        if items.contains(&9) {
            self.0.stop(Some("enough"));
        }
        items
    }
}

#[test]
fn an_interruption_of_one_rank_stops_all_at_the_same_step() {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    let of_each = job(2, move |world| {
        let interrupter = Interrupter::new();
        let training = SupervisedTraining::new(
            folder.path(),
            loader(13, Stopping(interrupter.clone())),
            loader(3, Items),
        );
        let result = launch(world, training.with_interrupter(interrupter));
        assert_eq!(
            result.interrupted.unwrap().reason.unwrap(),
            ["another rank was interrupted", "enough"][world.rank()]
        );
        Ok(weights(&result.model))
    });
    assert_all_match(&of_each, &trained_alone([vec![batches(2).remove(0)]]));
}

#[test]
fn other_data_or_a_rank_that_has_left_is_an_error() {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    job(2, move |world| {
        let error =
            launch(world, training(folder.path(), 13 + world.rank())).error.unwrap().to_string();
        assert!(error.contains("rank 1 has 14 training items where rank 0 has 13"), "{error}");
        if world.rank() == 0 {
            let error = launch(world, training(folder.path(), 13)).error.unwrap().to_string();
            assert!(error.contains("rank 1"), "{error}");
        }
        Ok(())
    });
}
