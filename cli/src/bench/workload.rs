//! One operation at one size: making the call, and checking what it gives.

use anyhow::{Context, Result};
use rankwire::prelude::*;

use super::{
    Memory,
    operation::{Operation, Pattern, WINDOW},
};

const ROOT: usize = 0;
const PARTS: usize = 16;

pub struct Workload<B> {
    pub operation: Operation,
    /// The elements in a rank's largest buffer.
    pub count: usize,
    block: usize,
    world: Comm,
    channel: (Sender<[f32]>, Receiver<[f32]>),
    /// The input, and the output unless the call works in place. A `start_*` call takes them away.
    buffers: Option<(B, B)>,
    /// The input of the serde forms.
    values: Vec<Vec<f32>>,
    /// The output of the forms that return it.
    returned: Option<Vec<Vec<f32>>>,
}

/// Small whole numbers, whose sums are exact in any order.
fn input(rank: usize, index: usize) -> f32 {
    ((rank * 31 + index) % 251) as f32
}

impl<B: Memory> Workload<B> {
    pub fn new(
        world: &Comm,
        operation: Operation,
        bytes: usize,
        allocate: impl Fn(usize) -> Result<B>,
    ) -> Result<Self> {
        use Pattern::*;
        let (pattern, elements) = (operation.pattern(), bytes / size_of::<f32>());
        let blocks = if pattern.has_blocks() { world.size() } else { 1 };
        let (block, count) = (elements / blocks, elements / blocks * blocks);
        let (input, output) = match pattern {
            Allgather | Gather => (block, count),
            ReduceScatter | Scatter => (count, block),
            _ if pattern == Alltoall || operation == Operation::AllreduceInto => (count, count),
            _ => (count, 0),
        };
        let (buffers, channel) =
            (Some((allocate(input)?, allocate(output)?)), world.channel("bench")?);
        Ok(Self {
            operation,
            count,
            block,
            world: world.clone(),
            channel,
            buffers,
            values: Vec::new(),
            returned: None,
        })
    }

    #[inline]
    pub async fn call(&mut self) -> Result<()> {
        let (world, (tx, rx)) = (&self.world, &self.channel);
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
            (Operation::Step, _) => {
                data.on_host()?.iter_mut().for_each(|element| *element = *element * 0.0 + 1.0);
                world.allreduce(data, Sum).await?;
            }
            (Operation::Barrier, _) => world.barrier().await?,
            (Operation::Allreduce, _) => world.allreduce(data, Sum).await?,
            (Operation::AllreduceInto, _) => world.allreduce_into(data, spare, Sum).await?,
            (Operation::Reduce, _) => world.reduce(data, Sum, ROOT).await?,
            (Operation::ReduceScatter, _) => world.reduce_scatter(data, spare, Sum).await?,
            (Operation::Scan, _) => world.scan(data, Sum).await?,
            (Operation::ExclusiveScan, _) => world.exclusive_scan(data, Sum).await?,
            (Operation::Broadcast, _) => world.broadcast(data, ROOT).await?,
            (Operation::Allgather, _) => world.allgather(data, spare).await?,
            (Operation::Gather, _) => world.gather(data, spare, ROOT).await?,
            (Operation::Scatter, _) => world.scatter(data, spare, ROOT).await?,
            (Operation::Alltoall, _) => world.alltoall(data, spare).await?,
            _ => Box::pin(self.call_owning()).await?,
        }
        Ok(())
    }

    /// The forms that allocate, or that own their buffers.
    async fn call_owning(&mut self) -> Result<()> {
        let (world, values) = (&self.world, &self.values);
        let (mut data, mut spare) = self.buffers.take().context("an earlier call failed")?;
        let (block, size) = (self.block, world.size());
        match self.operation {
            Operation::AllreduceMany => {
                let mut parts: Vec<_> =
                    data.on_host()?.chunks_mut(self.count.div_ceil(PARTS).max(1)).collect();
                world.allreduce_many(&mut parts, Sum).await?;
            }
            Operation::Allgatherv => self.returned = Some(world.allgatherv(data.on_host()?).await?),
            Operation::Gatherv => self.returned = world.gatherv(data.on_host()?, ROOT).await?,
            Operation::Scatterv => {
                self.returned = Some(vec![
                    world.scatterv(&blocks_of(data.on_host()?, block, size), ROOT).await?,
                ])
            }
            Operation::Alltoallv => {
                self.returned =
                    Some(world.alltoallv(&blocks_of(data.on_host()?, block, size)).await?)
            }
            Operation::BroadcastValue => {
                let data = data.on_host()?;
                let value = (world.rank() == ROOT).then(|| data.to_vec());
                self.returned = Some(vec![world.broadcast_value(value, ROOT).await?]);
            }
            Operation::AllgatherValues => {
                self.returned = Some(world.allgather_values(&values[0]).await?)
            }
            Operation::GatherValues => {
                self.returned = world.gather_values(&values[0], ROOT).await?
            }
            Operation::ScatterValues => {
                self.returned = Some(vec![world.scatter_values(values, ROOT).await?])
            }
            Operation::AlltoallValues => self.returned = Some(world.alltoall_values(values).await?),
            Operation::StartAllreduce => data = world.start_allreduce(data, Sum).await?,
            Operation::StartBroadcast => data = world.start_broadcast(data, ROOT).await?,
            Operation::StartAllgather => (data, spare) = world.start_allgather(data, spare).await?,
            Operation::StartReduceScatter => {
                (data, spare) = world.start_reduce_scatter(data, spare, Sum).await?
            }
            _ => unreachable!("`call` makes the other calls itself"),
        }
        self.buffers = Some((data, spare));
        Ok(())
    }

    /// Makes one call on known input, and returns how many elements of this rank's result are wrong.
    pub async fn check(&mut self) -> Result<u64> {
        use Operation::*;
        let rank = self.world.rank();
        let (data, spare) = self.buffers.as_mut().context("an earlier call failed")?;
        data.set(|index| input(rank, index))?;
        spare.set(|_| -1.0)?;
        self.values = match self.operation {
            AllgatherValues | GatherValues => vec![data.on_host()?.to_vec()],
            ScatterValues | AlltoallValues => {
                blocks_of(data.on_host()?, self.block, self.world.size())
                    .into_iter()
                    .map(<[f32]>::to_vec)
                    .collect()
            }
            _ => Vec::new(),
        };
        self.call().await?;

        let (mut data, mut spare) = self.buffers.take().context("an earlier call failed")?;
        let returned = self.returned.take().map(|blocks| blocks.concat());
        let in_place = !self.operation.pattern().has_blocks() && self.operation != AllreduceInto;
        let contents = if in_place { data.contents()? } else { spare.contents()? };
        let result = returned.as_deref().unwrap_or(&contents);
        let len = if matches!(self.operation.pattern(), Pattern::ReduceScatter | Pattern::Scatter) {
            self.block
        } else {
            self.count
        };
        let is_wrong = |&index: &usize| result.get(index) != Some(&self.expected(index));
        let wrong = (0..len.max(result.len())).filter(is_wrong).count();
        self.buffers = Some((data, spare));
        Ok(wrong as u64)
    }

    fn expected(&self, index: usize) -> f32 {
        let (rank, size, block) = (self.world.rank(), self.world.size(), self.block.max(1));
        let sum = |ranks: usize, index| (0..ranks).map(|rank| input(rank, index)).sum();
        match self.operation.pattern() {
            _ if self.operation == Operation::Step => size as f32,
            Pattern::PointToPoint => input(if rank < 2 { 0 } else { rank }, index),
            Pattern::Reduce if rank != ROOT => input(rank, index),
            Pattern::Allreduce | Pattern::Reduce => sum(size, index),
            Pattern::ReduceScatter => sum(size, rank * block + index),
            Pattern::Scan => sum(rank + 1, index),
            Pattern::ExclusiveScan => sum(rank, index),
            Pattern::Broadcast => input(ROOT, index),
            Pattern::Gather if rank != ROOT => -1.0,
            Pattern::Allgather | Pattern::Gather => input(index / block, index % block),
            Pattern::Scatter => input(ROOT, rank * block + index),
            Pattern::Alltoall => input(index / block, rank * block + index % block),
        }
    }
}

fn blocks_of(data: &[f32], block: usize, ranks: usize) -> Vec<&[f32]> {
    (0..ranks).map(|rank| &data[rank * block..][..block]).collect()
}
