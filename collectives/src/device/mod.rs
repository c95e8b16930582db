//! The fixed-length collectives, when some rank's buffers are on a device.
//!
//! All of them follow one [flow], cut into chunks by a [layout] and run in [turns]. Between two ranks
//! that [reach](routes) each other's device, only tokens are sent. A rank with host buffers takes part
//! like any other, and reduces on its CPU. Operands always keep rank order.

mod flow;
mod folding;
mod layout;
mod operands;
mod routes;
mod turns;
mod worker;

use std::io;

pub use flow::Flow;
pub use operands::Operands;
use rankwire_core::{error::Cause, link::BoxFuture};

use self::{
    flow::Pattern,
    operands::{Side, Staging},
};
use crate::{
    Buffers, Collective, Operation, Outcome, Reduction, plan::LARGEST_CARGO, scratch::Scratch,
    split,
};

impl Collective {
    /// Runs `flow` on buffers of which some are on a device. An unused one must be empty.
    pub fn on_device<'a>(
        &'a mut self,
        flow: Flow<'a>,
        operands: Operands<'a>,
    ) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let (input, output) = (operands.size(Side::Input), operands.size(Side::Output));
            let len = flow.described_len(input, output);
            // Where it has to visit the host anyway, a small payload takes the host's algorithms.
            let is_small = len.saturating_mul(self.call.size()).max(input) <= LARGEST_CARGO;
            let visits_host = !self.call.group().placement().one_host
                || matches!(flow.reduction(), Some(Reduction::Custom(_)));
            if is_small && visits_host {
                return self.through_host(flow, operands).await;
            }
            (self.description.len, self.description.root) =
                (len as u64, flow.root().unwrap_or(0) as u16);
            if self.description.operation() == Some(Operation::AllreduceMany) {
                self.describe_parts(
                    operands.regions(Side::Output).into_iter().map(|part| part.size()),
                );
            }
            flow.reduction()
                .into_iter()
                .for_each(|reduction| self.description.set_operator(reduction));
            if self.agree_without_cargo().await? {
                self.through_host(flow, operands).await
            } else {
                self.in_turns(flow, operands).await
            }
        })
    }

    /// What follows the agreement, on every rank of such a call.
    pub(crate) fn in_turns<'a>(
        &'a mut self,
        flow: Flow<'a>,
        mut operands: Operands<'a>,
    ) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let ((rank, size), len) = (self.place(), self.description.len as usize);
            let overflow = flow.reduction().and_then(|reduction| self.overflow_of(reduction));
            let flow = flow.noting(overflow.as_deref());
            let staging = Staging::new(self.checked(operands.lease().await)?);
            let mut worker =
                self.find_routes(Pattern { flow, size, len }, &mut operands, staging).await?;
            self.take_turns(&mut worker).await?;
            let has_overflowed = self.checked(worker.has_overflowed_on_device().await)?;
            overflow.iter().for_each(|overflow| overflow.note(has_overflowed));
            self.confirm_loans().await?;
            if let Flow::Scan { reduction: reduction @ Reduction::Builtin(..), inclusive: false } =
                flow
                && rank == 0
            {
                let mut identity = Scratch::new(len.min(LARGEST_CARGO));
                reduction.identity(&mut identity);
                for run in split::chunks(0..len, LARGEST_CARGO) {
                    let (bytes, verify) = (&identity[..run.len()], worker.verify);
                    self.checked(
                        worker.operands.write(run.start, bytes, &mut worker.staging, verify).await,
                    )?;
                }
            }
            Ok(())
        })
    }

    /// Runs the host's collective on copies of small buffers.
    async fn through_host(&mut self, flow: Flow<'_>, mut operands: Operands<'_>) -> Outcome {
        let verify = self.call.group().engine().roster().verify;
        let mut staging = Staging::new(self.checked(operands.lease().await)?);
        let all = 0..operands.size(Side::Input);
        let mut input =
            self.checked(operands.read(Side::Input, all, &mut staging, verify).await)?;
        let mut output = match operands.input {
            Some(_) => Scratch::new(operands.size(Side::Output)),
            None => std::mem::replace(&mut input, Scratch::new(0)),
        };
        let is_many = self.description.operation() == Some(Operation::AllreduceMany);
        match flow {
            Flow::Allreduce(reduction) if is_many => {
                let lens: Vec<_> =
                    operands.regions(Side::Output).iter().map(|part| part.size()).collect();
                self.allreduce_many(split::slices(&mut output, lens), reduction).await
            }
            Flow::Allreduce(reduction) => {
                let input = operands.input.map(|_| &input[..]);
                self.allreduce(Buffers { input, output: &mut output }, reduction).await
            }
            Flow::Reduce(reduction, root) => self.reduce(&mut output, reduction, root).await,
            Flow::ReduceScatter(reduction) => {
                self.reduce_scatter(&input, &mut output, reduction).await
            }
            Flow::Scan { reduction, inclusive } => {
                self.scan(&mut output, reduction, inclusive).await
            }
            Flow::Broadcast(root) => self.broadcast(&mut output, root).await,
            Flow::Allgather => self.allgather(&input, &mut output).await,
            Flow::Gather(root) => self.gather(&input, &mut output, root).await,
            Flow::Scatter(root) => self.scatter(&input, &mut output, root).await,
            Flow::Alltoall => self.alltoall(&input, &mut output).await,
        }?;
        self.checked(operands.write(0, &output, &mut staging, verify).await)
    }

    fn checked<T>(&self, outcome: io::Result<T>) -> Result<T, Box<Cause>> {
        outcome.map_err(|error| self.call.group().engine().devices().failure(&error).into())
    }
}
