//! A strategy for burn's learner.

use std::sync::Arc;

use burn::{
    data::{
        dataloader::{DataLoaderIterator, Progress},
        dataset::DatasetError,
    },
    optim::GradientsAccumulator,
    tensor::Device,
    train::{
        EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel,
        SupervisedLearningStrategy, SupervisedTraining, SupervisedTrainingEventProcessor,
        TrainLoader, TrainingComponents, TrainingError, TrainingItem, TrainingStrategy,
        ValidLoader, logger::InMemoryMetricLogger, train::WorkerFailure,
    },
};
use rankwire::{Comm, Result, block_on};

use crate::{DataParallel, gradients, silent::Silent};

/// Has burn's learner train on several ranks.
pub trait DataParallelTraining {
    /// Each rank trains on its part of the training set, on `device`. The loader's batch size is each rank's.
    ///
    /// Give every rank the same data and directory. Only rank 0 shows progress, and writes logs and checkpoints.
    /// A failure or an interruption on any rank ends the training on all, and shows in each `LearningResult`.
    #[must_use]
    fn data_parallel(self, comm: &Comm, device: &Device) -> Self;
}

impl<M: LearnerModel> DataParallelTraining for SupervisedTraining<M> {
    fn data_parallel(self, comm: &Comm, device: &Device) -> Self {
        let device = if device.is_autodiff() { device.clone() } else { device.clone().autodiff() };
        let strategy = Strategy { comm: comm.clone(), device };
        let training = self.with_training_strategy(TrainingStrategy::Custom(Arc::new(strategy)));
        if comm.rank() == 0 {
            return training;
        }
        training
            .renderer(Box::new(Silent))
            .with_metric_logger(InMemoryMetricLogger::new())
            .with_application_logger(None)
    }
}

struct Strategy {
    comm: Comm,
    device: Device,
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Strategy {
    fn fit(
        &self,
        mut components: TrainingComponents<M>,
        mut learner: Learner<M>,
        training: TrainLoader<M>,
        validation: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let own = rankwire_training::part(&self.comm, training.num_items());
        let settings = [
            format!("{} training items", training.num_items()),
            format!("the epochs {first_epoch} to {}", components.num_epochs),
            format!("{} batches in a step", components.grad_accumulation.unwrap_or(1)),
        ];
        let (training, validation) = (
            training.slice(own.start, own.end).to_device(&self.device),
            validation.to_device(&self.device.clone().inner()),
        );
        learner.fork(&self.device);
        let outcome =
            DataParallel::new(&self.comm, learner.model()).and_then(|(replicas, model)| {
                learner.load_model(model.into_record());
                rankwire_training::compare(&replicas.comm, "trainings", &settings)?;
                Run { replicas, learner: &mut learner, components: &mut components }.epochs(
                    &training,
                    &validation,
                    first_epoch,
                )
            });
        if let Err(error) = outcome {
            components
                .interrupter
                .fail(failure(error.rank().unwrap_or(self.comm.rank()), error.to_string()));
        }
        (learner.model(), components.event_processor)
    }
}

fn failure(rank: usize, message: String) -> TrainingError {
    TrainingError::Workers(vec![WorkerFailure { device_id: rank, message }])
}

/// Each batch, and the progress after it.
fn with_progress<B>(
    mut batches: Box<dyn DataLoaderIterator<B> + '_>,
) -> impl Iterator<Item = std::result::Result<(B, Progress), DatasetError>> {
    std::iter::from_fn(move || Some(batches.next()?.map(|batch| (batch, batches.progress()))))
        .fuse()
}

struct Run<'a, M: LearnerModel> {
    replicas: DataParallel,
    learner: &'a mut Learner<M>,
    components: &'a mut TrainingComponents<M>,
}

impl<M: LearnerModel> Run<'_, M> {
    fn epochs(
        mut self,
        training: &TrainLoader<M>,
        validation: &ValidLoader<M>,
        first: usize,
    ) -> Result<()> {
        for epoch in first..=self.components.num_epochs {
            let goes_on = self.train(training, epoch)?;
            // Batch statistics have drifted apart.
            self.learner.load_model(self.replicas.broadcast(self.learner.model())?.into_record());
            if !goes_on {
                break;
            }
            self.validate(validation, epoch);
            self.note(LearnerEvent::EndEpoch(epoch));
            let TrainingComponents { interrupter, event_processor, .. } = self.components;
            interrupter.fail_on_error(event_processor.flush());
            if self.tally(0)?.is_none() {
                break;
            }
            let has_converged = self.replicas.comm.rank() == 0 && self.conclude(epoch);
            if block_on(self.replicas.comm.any(has_converged))? {
                break;
            }
        }
        // Checkpoints are written in the background, and may fail yet.
        drop(self.components.checkpointer.take());
        self.tally(0).map(drop)
    }

    /// Returns false if it was stopped.
    fn train(&mut self, loader: &TrainLoader<M>, epoch: usize) -> Result<bool> {
        self.note(LearnerEvent::StartSplit {
            epoch_number: epoch,
            total_items: loader.num_items(),
        });
        let (mut batches, mut sums, mut seen) =
            (with_progress(loader.iter()), GradientsAccumulator::new(), 0);
        let (per_step, mut summed) = (self.components.grad_accumulation.unwrap_or(1), 0);
        let mut iteration = 0;
        let goes_on = loop {
            iteration += 1;
            let batch = batches
                .next()
                .and_then(|it| it.map_err(|error| self.components.interrupter.fail(error)).ok());
            let items = batch.as_ref().map_or(0, |(_, progress)| progress.items_processed - seen);
            // A rank whose part has run out takes part until all have.
            let Some(total) = self.tally(items)? else { break false };
            seen += items;
            let output = batch.map(|(batch, progress)| {
                let (output, model) = (self.learner.train_step(batch), self.learner.model());
                let weight = (items * self.replicas.comm.size()) as f64 / total as f64;
                sums.accumulate(&model, gradients::scale(&model, output.grads, weight));
                (output.item, progress)
            });
            summed += usize::from(total > 0);
            if summed > 0 && (summed >= per_step || total == 0) {
                let averages = self.replicas.average(&self.learner.model(), sums.grads())?;
                self.learner.lr_step();
                self.learner.optimizer_step(averages);
                summed = 0;
            }
            if let Some((item, progress)) = output {
                let item = TrainingItem::new(
                    item,
                    progress,
                    Some(iteration),
                    Some(self.learner.lr_current()),
                );
                self.note(LearnerEvent::ProcessedItem(item));
            }
            if total == 0 {
                break true;
            }
        };
        self.note(LearnerEvent::EndSplit(epoch));
        Ok(goes_on)
    }

    /// Every rank takes the whole set, so that rank 0's metrics are those of all of it.
    fn validate(&mut self, loader: &ValidLoader<M>, epoch: usize) {
        let TrainingComponents { interrupter, event_processor, .. } = self.components;
        let mut note = |event| interrupter.fail_on_error(event_processor.process_valid(event));
        note(LearnerEvent::StartSplit { epoch_number: epoch, total_items: loader.num_items() });
        let model = self.learner.model().valid();
        for (batch, iteration) in
            with_progress(loader.iter()).zip(1..).take_while(|_| !interrupter.should_stop())
        {
            match batch {
                Ok((batch, progress)) => {
                    let item = TrainingItem::new(
                        InferenceStep::step(&model, batch),
                        progress,
                        Some(iteration),
                        None,
                    );
                    note(LearnerEvent::ProcessedItem(item));
                }
                Err(error) => interrupter.fail(error),
            }
        }
        note(LearnerEvent::EndSplit(epoch));
    }

    /// Writes the checkpoint, and returns whether to stop early.
    fn conclude(&mut self, epoch: usize) -> bool {
        let TrainingComponents { checkpointer, early_stopping, event_store, .. } = self.components;
        checkpointer.iter_mut().for_each(|it| it.checkpoint(self.learner, epoch, event_store));
        early_stopping.as_mut().is_some_and(|it| it.should_stop(epoch, event_store))
    }

    fn note(&mut self, event: LearnerEvent<<M as burn::train::TrainStep>::Output>) {
        self.components
            .interrupter
            .fail_on_error(self.components.event_processor.process_train(event));
    }

    /// The sum of the ranks' `items`, or `None` if one of them is to stop. Its reason then becomes every rank's.
    fn tally(&self, items: usize) -> Result<Option<usize>> {
        let (comm, interrupter) = (&self.replicas.comm, &self.components.interrupter);
        let own = [items, usize::from(interrupter.should_stop())];
        if let [total, 0] = block_on(comm.allreduce_value(own, rankwire::Sum))? {
            return Ok(Some(total));
        }
        let errors =
            block_on(comm.allgather_values(&interrupter.error().map(|it| it.to_string())))?;
        match errors.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?))) {
            Some((rank, error)) => interrupter.fail(failure(rank, format!("rank {rank}: {error}"))),
            None if !interrupter.should_stop() => {
                interrupter.stop(Some("another rank was interrupted"))
            }
            None => {}
        }
        Ok(None)
    }
}
