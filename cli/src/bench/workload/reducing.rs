//! The operations that reduce.

use std::{
    marker::PhantomData,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::future::LocalBoxFuture;
use rankwire::Comm;

use super::{Plan, Workload};
use crate::bench::{
    element::{Element, Redop},
    memory::Memory,
    operation::Operation,
};

const PARTS: usize = 16;
/// So many ranks have a say in each sum and product, which then fits an `i8` and is exact in any order.
const TERMS: usize = 4;

pub struct Reducing<T, B> {
    plan: Plan,
    world: Comm,
    /// The input, and the output unless the call works in place. A `start_*` call takes them away.
    buffers: Option<(B, B)>,
    element: PhantomData<T>,
}

impl Plan {
    fn redop(&self) -> Redop {
        self.case.redop.unwrap_or(Redop::Sum)
    }

    fn input(&self, rank: usize, index: usize) -> f64 {
        let (mixed, has_say) = (rank * 31 + index, (rank + index) % self.size < TERMS);
        match self.redop() {
            Redop::Sum | Redop::Avg if has_say => (mixed % 29 + 1) as f64,
            Redop::Sum | Redop::Avg => 0.0,
            Redop::Prod if has_say => (mixed % 7 % 3 + 1) as f64,
            Redop::Prod => 1.0,
            Redop::Min | Redop::Max => (mixed % 127) as f64,
        }
    }

    fn expected(&self, index: usize) -> f64 {
        let over = |ranks: usize, index| {
            self.redop().apply((0..ranks).map(|rank| self.input(rank, index)))
        };
        match self.case.operation {
            Operation::Step => self.redop().apply((0..self.size).map(|_| 1.0)),
            Operation::Reduce if self.rank != self.root() => self.input(self.rank, index),
            Operation::ReduceScatter | Operation::StartReduceScatter => {
                over(self.size, self.rank * self.block + index)
            }
            Operation::Scan => over(self.rank + 1, index),
            Operation::ExclusiveScan => over(self.rank, index),
            _ => over(self.size, index),
        }
    }
}

impl<T: Element, B: Memory<T>> Reducing<T, B> {
    pub fn boxed(
        world: &Comm,
        plan: Plan,
        allocate: impl Fn(usize) -> Result<B>,
    ) -> Result<Box<dyn Workload>> {
        let buffers = Some((allocate(plan.input)?, allocate(plan.output)?));
        Ok(Box::new(Self { plan, world: world.clone(), buffers, element: PhantomData }))
    }

    #[inline]
    async fn call(&mut self) -> Result<()> {
        let (world, op) = (&self.world, self.plan.redop().operator());
        let (data, spare) = self.buffers.as_mut().context("an earlier call failed")?;
        match self.plan.case.operation {
            Operation::Step | Operation::Allreduce => {
                if self.plan.case.operation == Operation::Step {
                    data.on_host()?.iter_mut().for_each(|element| *element = element.rewritten());
                }
                world.allreduce(data, op).await?;
            }
            Operation::AllreduceInto => world.allreduce_into(data, spare, op).await?,
            Operation::Reduce => world.reduce(data, op, self.plan.root()).await?,
            Operation::ReduceScatter => world.reduce_scatter(data, spare, op).await?,
            Operation::Scan => world.scan(data, op).await?,
            Operation::ExclusiveScan => world.exclusive_scan(data, op).await?,
            _ => Box::pin(self.call_owning()).await?,
        }
        Ok(())
    }

    /// The forms that allocate, or that own their buffers.
    async fn call_owning(&mut self) -> Result<()> {
        let (world, op) = (&self.world, self.plan.redop().operator());
        let (mut data, mut spare) = self.buffers.take().context("an earlier call failed")?;
        match self.plan.case.operation {
            Operation::AllreduceMany => {
                let part = self.plan.count.div_ceil(PARTS).max(1);
                world
                    .allreduce_many(&mut Vec::from_iter(data.on_host()?.chunks_mut(part)), op)
                    .await?;
            }
            Operation::StartAllreduce => data = world.start_allreduce(data, op).await?,
            Operation::StartReduceScatter => {
                (data, spare) = world.start_reduce_scatter(data, spare, op).await?
            }
            _ => unreachable!("`call` makes the other calls itself"),
        }
        self.buffers = Some((data, spare));
        Ok(())
    }

    fn buffers(&mut self) -> Result<&mut (B, B)> {
        self.buffers.as_mut().context("an earlier call failed")
    }
}

impl<T: Element, B: Memory<T>> Workload for Reducing<T, B> {
    fn repeat(&mut self, calls: usize) -> LocalBoxFuture<'_, Result<Duration>> {
        Box::pin(async move {
            let start = Instant::now();
            for _ in 0..calls {
                self.call().await?;
            }
            Ok(start.elapsed())
        })
    }

    fn check(&mut self) -> LocalBoxFuture<'_, Result<u64>> {
        Box::pin(async move {
            let (plan, (data, spare)) = (self.plan, self.buffers()?);
            data.set(&|index| plan.input(plan.rank, index))?;
            spare.set(&|_| 126.0)?;
            self.repeat(1).await?;

            let (data, spare) = self.buffers()?;
            let in_place = !plan.case.operation.has_blocks()
                && plan.case.operation != Operation::AllreduceInto;
            let result = if in_place { data.contents()? } else { spare.contents()? };
            let is_wrong = |&(index, &element): &(usize, &T)| {
                let expected = T::of(plan.expected(index));
                let error = (element.value() - expected.value()).abs();
                element != expected
                    && !(plan.redop() == Redop::Avg && error <= 4.0 * T::EPSILON * expected.value())
            };
            let wrong = result.iter().enumerate().filter(is_wrong).count();
            // Anything else would overflow, as it is reduced in place again and again.
            if T::EPSILON == 0.0 {
                data.set(&|_| 0.0)?;
            }
            Ok(wrong as u64)
        })
    }
}
