//! The operations that only move data. Elements of any type move as their bytes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::LocalBoxFuture;
use rankwire::prelude::*;

use super::{Plan, Workload};
use crate::bench::{
    memory::Memory,
    operation::{Operation, WINDOW},
};

/// No input has this value.
const UNTOUCHED: u8 = 255;

pub struct Moving<B> {
    operation: Operation,
    root: usize,
    /// The bytes in an element, in a rank's largest buffer, and in a block of that.
    width: usize,
    count: usize,
    block: usize,
    world: Comm,
    channel: (Sender<[u8]>, Receiver<[u8]>),
    /// The input, and the output unless the call works in place. A `start_*` call takes them away.
    buffers: Option<(B, B)>,
    /// The input of the serde forms.
    values: Vec<Vec<u8>>,
    /// The output of the forms that return it.
    returned: Option<Vec<Vec<u8>>>,
}

fn input(rank: usize, index: usize) -> u8 {
    ((rank * 31 + index) % 251) as u8
}

impl<B: Memory<u8>> Moving<B> {
    pub fn boxed(
        world: &Comm,
        plan: Plan,
        allocate: impl Fn(usize) -> Result<B>,
    ) -> Result<Box<dyn Workload>> {
        let width = plan.case.datatype.layout().1;
        Ok(Box::new(Self {
            operation: plan.case.operation,
            root: plan.root(),
            width,
            count: plan.count * width,
            block: plan.block * width,
            world: world.clone(),
            channel: world.channel("bench")?,
            buffers: Some((allocate(plan.input * width)?, allocate(plan.output * width)?)),
            values: Vec::new(),
            returned: None,
        }))
    }

    #[inline]
    async fn call(&mut self) -> Result<()> {
        let (world, root, (tx, rx)) = (&self.world, self.root, &self.channel);
        let (data, spare) = self.buffers.as_mut().context("an earlier call failed")?;
        match (self.operation, world.rank()) {
            (Operation::Pingpong, 0) => {
                tx.send(1, data).await?;
                rx.recv_into(1, data).await?;
            }
            (Operation::Pingpong, 1) => {
                rx.recv_into(0, data).await?;
                tx.send(0, data).await?;
            }
            (Operation::Stream, 0) => {
                for _ in 0..WINDOW {
                    tx.send(1, data).await?;
                }
                rx.recv_into(1, spare).await?;
            }
            (Operation::Stream, 1) => {
                for _ in 0..WINDOW {
                    rx.recv_into(0, data).await?;
                }
                tx.send(0, spare).await?;
            }
            (Operation::Pingpong | Operation::Stream, _) => {}
            (Operation::Barrier, _) => world.barrier().await?,
            (Operation::Broadcast, _) => world.broadcast(data, root).await?,
            (Operation::Allgather, _) => world.allgather(data, spare).await?,
            (Operation::Gather, _) => world.gather(data, spare, root).await?,
            (Operation::Scatter, _) => world.scatter(data, spare, root).await?,
            (Operation::Alltoall, _) => world.alltoall(data, spare).await?,
            _ => Box::pin(self.call_owning()).await?,
        }
        Ok(())
    }

    /// The forms that allocate, or that own their buffers.
    async fn call_owning(&mut self) -> Result<()> {
        let (world, values) = (&self.world, &self.values);
        let (mut data, mut spare) = self.buffers.take().context("an earlier call failed")?;
        let (block, size, root) = (self.block, world.size(), self.root);
        match self.operation {
            Operation::Allgatherv => self.returned = Some(world.allgatherv(data.on_host()?).await?),
            Operation::Gatherv => self.returned = world.gatherv(data.on_host()?, root).await?,
            Operation::Scatterv => {
                self.returned = Some(vec![
                    world.scatterv(&blocks_of(data.on_host()?, block, size), root).await?,
                ])
            }
            Operation::Alltoallv => {
                self.returned =
                    Some(world.alltoallv(&blocks_of(data.on_host()?, block, size)).await?)
            }
            Operation::BroadcastValue => {
                let data = data.on_host()?;
                let value = (world.rank() == root).then(|| data.to_vec());
                self.returned = Some(vec![world.broadcast_value(value, root).await?]);
            }
            Operation::AllgatherValues => {
                self.returned = Some(world.allgather_values(&values[0]).await?)
            }
            Operation::GatherValues => {
                self.returned = world.gather_values(&values[0], root).await?
            }
            Operation::ScatterValues => {
                self.returned = Some(vec![world.scatter_values(values, root).await?])
            }
            Operation::AlltoallValues => self.returned = Some(world.alltoall_values(values).await?),

            Operation::StartBroadcast => data = world.start_broadcast(data, root).await?,
            Operation::StartAllgather => (data, spare) = world.start_allgather(data, spare).await?,
            _ => unreachable!("`call` makes the other calls itself"),
        }
        self.buffers = Some((data, spare));
        Ok(())
    }

    async fn count_wrong(&mut self) -> Result<u64> {
        use Operation::*;
        let rank = self.world.rank();
        let (data, spare) = self.buffers.as_mut().context("an earlier call failed")?;
        data.set(&|index| input(rank, index).into())?;
        spare.set(&|_| UNTOUCHED.into())?;
        self.values = match self.operation {
            AllgatherValues | GatherValues => vec![data.on_host()?.to_vec()],
            ScatterValues | AlltoallValues => {
                blocks_of(data.on_host()?, self.block, self.world.size())
                    .into_iter()
                    .map(<[u8]>::to_vec)
                    .collect()
            }
            _ => Vec::new(),
        };
        self.repeat(1).await?;

        let (mut data, mut spare) = self.buffers.take().context("an earlier call failed")?;
        let returned = self.returned.take().map(|blocks| blocks.concat());
        let in_place = !self.operation.has_blocks();
        let contents = if in_place { data.contents()? } else { spare.contents()? };
        let result = returned.as_deref().unwrap_or(&contents);
        let len = if self.operation.plain() == Scatter { self.block } else { self.count };
        let is_wrong = |&index: &usize| result.get(index) != Some(&self.expected(index));
        let starts = (0..len.max(result.len())).step_by(self.width);
        let wrong = starts
            .filter(|&start| (start..start + self.width).any(|index| is_wrong(&index)))
            .count();
        self.buffers = Some((data, spare));
        Ok(wrong as u64)
    }

    fn expected(&self, index: usize) -> u8 {
        let (rank, root, block) = (self.world.rank(), self.root, self.block.max(1));
        match self.operation.plain() {
            Operation::Pingpong => input(if rank < 2 { 0 } else { rank }, index),
            Operation::Broadcast => input(root, index),
            Operation::Gather if rank != root => UNTOUCHED,
            Operation::Allgather | Operation::Gather => input(index / block, index % block),
            Operation::Scatter => input(root, rank * block + index),
            Operation::Alltoall => input(index / block, rank * block + index % block),
            _ => input(rank, index),
        }
    }
}

impl<B: Memory<u8>> Workload for Moving<B> {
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
        Box::pin(self.count_wrong())
    }
}

fn blocks_of(data: &[u8], block: usize, ranks: usize) -> Vec<&[u8]> {
    (0..ranks).map(|rank| &data[rank * block..][..block]).collect()
}
