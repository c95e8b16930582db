//! The course of a collective on blocks of one length: the preflight, with the payload if that is short, and
//! else an algorithm. An allreduce has a [course of its own](Collective::allreduce), for speed.
//!
//! The entries choose a future and are none themselves, since each further layer slows a short call.

use futures_util::future::Either::{Left, Right};
use rankwire_transport_api::{
    BoxFuture,
    copy::FillFrom,
    device::{Region, RegionMut},
};

use crate::{
    Buffers, Collective, Flow, Operands, Outcome,
    inline::{Blocks, FromRoot, Swap},
    scratch::Scratch,
    split,
};

impl Collective {
    /// Runs `flow` on buffers that lie anywhere. Without an `input`, it works in place. An unused one must be empty.
    #[inline(always)]
    pub fn run<'a>(
        &'a mut self,
        flow: Flow<'a>,
        input: Option<Region<'a>>,
        output: RegionMut<'a>,
    ) -> impl Future<Output = Outcome> {
        let (input, output) = match (input, output) {
            (None, RegionMut::Host(output)) => (None, output),
            (Some(Region::Host(input)), RegionMut::Host(output)) => (Some(input), output),
            (input, output) => return Right(self.on_device(flow, Operands::new(input, output))),
        };
        Left(self.on_host(flow, input, output))
    }

    /// Likewise, in this rank's host memory.
    #[inline(always)]
    pub fn on_host<'a>(
        &'a mut self,
        flow: Flow<'a>,
        input: Option<&'a [u8]>,
        output: &'a mut [u8],
    ) -> impl Future<Output = Outcome> {
        if let Flow::Allreduce(reduction) = flow {
            return Left(self.allreduce(Buffers { input, output }, reduction));
        }
        let (rank, size) = self.place();
        let len = flow.described_len(input.unwrap_or_default().len(), output.len());
        self.describe(flow, len);
        if let Flow::Scan { reduction, inclusive: false } = flow
            && rank + 1 == size
            && reduction.can_overflow()
        {
            // These are in no result, so they must not make one overflow.
            reduction.identity(output);
        }
        let block = flow.block_len(len, size);
        let all = block.saturating_mul(flow.most_blocks(size));
        if self.piggybacks(flow.task(), all, flow.reduction()) {
            return Right(Left(self.in_preflight(flow, input, output)));
        }
        // Boxed, so that the future of a short call stays small.
        let long: BoxFuture<'a, _> = Box::pin(async move {
            let overflow = self.overflow_of(flow.reduction());
            let flow = flow.noting(overflow.as_deref());
            self.preflight_for(flow.task(), all).await?;
            if self.meets_device {
                return self.in_stages(flow, Operands::on_host(input, output)).await;
            }
            self.after_preflight(flow, input.unwrap_or_default(), output, block).await
        });
        Right(Right(long))
    }

    /// Has the payload piggyback.
    pub(crate) async fn in_preflight(
        &mut self,
        flow: Flow<'_>,
        source: Option<&[u8]>,
        output: &mut [u8],
    ) -> Outcome {
        let ((rank, size), input) = (self.place(), source.unwrap_or_default());
        let overflow = self.overflow_of(flow.reduction());
        match flow {
            Flow::Broadcast(root) => {
                self.preflight(&mut FromRoot { bytes: output, root, rank }).await?
            }
            Flow::Allgather | Flow::Gather(_) => {
                let len = input.len();
                // Every rank passes all blocks on, also one that has no output for them.
                let mut spare = output.is_empty().then(|| Scratch::new(size * len));
                let bytes = spare.as_deref_mut().unwrap_or(output);
                bytes[rank * len..][..len].fill_from(input);
                self.preflight(&mut Blocks { bytes, start: |rank| rank * len }).await?
            }
            Flow::Scatter(root) => {
                let mut all = Scratch::new(size * output.len());
                all[..input.len()].fill_from(input);
                self.preflight(&mut FromRoot { bytes: &mut all, root, rank }).await?;
                output.fill_from(&all[rank * output.len()..][..output.len()]);
            }
            Flow::Alltoall => {
                let half = input.len() / 2;
                let [own, other] = [rank, 1 - rank].map(|block| block * half..(block + 1) * half);
                output[own.clone()].fill_from(&input[own]);
                let (outgoing, incoming) = (&input[other.clone()], &mut output[other]);
                self.preflight(&mut Swap { outgoing, incoming }).await?
            }
            Flow::ReduceScatter(reduction) => {
                let reduction = reduction.noting(overflow.as_deref());
                let (total, len) =
                    (self.total(input, reduction).await?, reduction.widened(output.len()));
                reduction.finish(output, Some(total[rank * len..][..len].into()), size);
            }
            Flow::Allreduce(reduction) | Flow::Reduce(reduction, _) => {
                let reduction = reduction.noting(overflow.as_deref());
                let total = self.total(source.unwrap_or(output), reduction).await?;
                if flow.root().is_none_or(|root| root == rank) {
                    reduction.finish(output, Some(total[..].into()), size);
                }
            }
            Flow::Scan { reduction, inclusive } => {
                self.scan_inline(output, reduction.noting(overflow.as_deref()), inclusive).await?
            }
        }
        Ok(())
    }

    /// Moves a payload that does not piggyback, in blocks of `block` bytes.
    async fn after_preflight(
        &mut self,
        flow: Flow<'_>,
        input: &[u8],
        output: &mut [u8],
        block: usize,
    ) -> Outcome {
        match flow {
            Flow::Broadcast(root) => self.broadcast(output, root).await,
            Flow::Alltoall => self.alltoall(input, output).await,
            Flow::Reduce(reduction, root) => self.reduce(output, reduction, root).await,
            Flow::Scan { reduction, inclusive } => {
                self.select(flow.task(), block, Some(reduction));
                self.scan_chain(output, reduction, inclusive).await
            }
            _ => {
                let [read, written] = flow.blocks(self.place());
                let inputs = (0..read).map(|index| &input[index * block..][..block]).collect();
                let outputs = split::slices(output, (0..written).map(|_| block));
                self.move_blocks(flow, inputs, outputs, block).await
            }
        }
    }
}
