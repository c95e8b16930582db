//! Moving blocks once the ranks have agreed on them.

use rankwire_transport_api::copy::FillFrom;

use crate::{
    Algorithm, Collective, Flow, Outcome, inline::Nothing, scratch::Scratch, select::Task, split,
};

/// Each block at the start of a slot of `slot` bytes, in room for so many `slots`.
fn padded(blocks: &[&[u8]], slot: usize, slots: usize) -> Scratch {
    let mut all = Scratch::new(slot * slots);
    for (slot, block) in all.chunks_mut(slot).zip(blocks) {
        slot[..block.len()].fill_from(block);
        // What scratch memory held before must not travel.
        slot[block.len()..].fill(0);
    }
    all
}

fn unpad(all: &[u8], slot: usize, blocks: &mut [&mut [u8]]) {
    all.chunks(slot).zip(blocks).for_each(|(slot, block)| block.fill_from(&slot[..block.len()]));
}

impl Collective {
    /// Returns once every rank has called it.
    #[inline]
    pub async fn barrier(&mut self) -> Outcome {
        self.preflight(&mut Nothing).await
    }

    /// Moves blocks that the ranks have agreed on, of which none is longer than `longest`.
    pub(crate) async fn move_blocks(
        &mut self,
        flow: Flow<'_>,
        mut inputs: Vec<&[u8]>,
        mut outputs: Vec<&mut [u8]>,
        longest: usize,
    ) -> Outcome {
        let (size, len) = (self.call.size(), longest.saturating_mul(self.call.size()));
        match flow {
            _ if longest == 0 => Ok(()),
            Flow::Allgather => self.allgather_blocks(inputs.pop(), &mut outputs).await,
            Flow::ReduceScatter(reduction) => {
                self.reduce_scatter_blocks(&inputs, outputs[0], reduction).await
            }
            // Short blocks travel padded, so that the root needs no link to each rank.
            Flow::Gather(_) if self.piggybacks(Task::Gather, len, None) => {
                let mut all = Scratch::new(longest * outputs.len());
                self.in_preflight(flow, Some(&padded(&inputs, longest, 1)), &mut all).await?;
                unpad(&all, longest, &mut outputs);
                Ok(())
            }
            Flow::Scatter(_) if self.piggybacks(Task::Scatter, len, None) => {
                let mut own = Scratch::new(longest);
                self.in_preflight(flow, Some(&padded(&inputs, longest, inputs.len())), &mut own)
                    .await?;
                unpad(&own, longest, &mut outputs);
                Ok(())
            }
            Flow::Gather(root) => {
                outputs.resize_with(size, Default::default);
                let algorithm = self.select(Task::Gather, len, None);
                self.exchange(&only(size, root, inputs[0]), &mut outputs, algorithm).await
            }
            Flow::Scatter(root) => {
                inputs.resize(size, &[]);
                let algorithm = self.select(Task::Scatter, len, None);
                self.exchange(&inputs, &mut only(size, root, &mut *outputs[0]), algorithm).await
            }
            _ => match self.select(Task::Alltoall, len, None) {
                Algorithm::Bruck => {
                    let mut all = padded(&inputs, longest, size);
                    self.alltoall_bruck(&mut all).await?;
                    unpad(&all, longest, &mut outputs);
                    Ok(())
                }
                algorithm => self.exchange(&inputs, &mut outputs, algorithm).await,
            },
        }
    }

    pub(crate) async fn broadcast(&mut self, bytes: &mut [u8], root: usize) -> Outcome {
        let (rank, size) = self.place();
        match self.select(Task::Broadcast, bytes.len(), None) {
            Algorithm::Hierarchical => Box::pin(self.broadcast_hierarchical(bytes, root)).await,
            Algorithm::Tree => self.broadcast_tree(bytes, root).await,
            algorithm if rank == root => {
                self.exchange(&vec![&*bytes; size], &mut only(size, root, &mut [][..]), algorithm)
                    .await
            }
            algorithm => {
                self.exchange(&vec![&[][..]; size], &mut only(size, root, bytes), algorithm).await
            }
        }
    }

    pub(crate) async fn alltoall(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
        let size = self.call.size();
        let algorithm = self.select(Task::Alltoall, input.len(), None);
        if algorithm == Algorithm::Bruck {
            output.fill_from(input);
            return self.alltoall_bruck(output).await;
        }
        let len = input.len() / size;
        let outgoing: Vec<_> = (0..size).map(|to| &input[to * len..][..len]).collect();
        self.exchange(&outgoing, &mut split::slices(output, (0..size).map(|_| len)), algorithm)
            .await
    }

    /// Without `own`, this rank's block is in its place already.
    async fn allgather_blocks(&mut self, own: Option<&[u8]>, blocks: &mut [&mut [u8]]) -> Outcome {
        let (rank, size) = self.place();
        let algorithm =
            self.select(Task::Allgather, blocks.iter().map(|block| block.len()).sum(), None);
        if matches!(algorithm, Algorithm::Hierarchical | Algorithm::Ring) {
            own.into_iter().for_each(|own| blocks[rank].fill_from(own));
        }
        match algorithm {
            Algorithm::Hierarchical => Box::pin(self.allgather_hierarchical(blocks)).await,
            Algorithm::Ring => self.allgather_ring(blocks).await,
            _ => {
                let own = own.unwrap_or_else(|| &*std::mem::take(&mut blocks[rank]));
                self.exchange(&vec![own; size], blocks, algorithm).await
            }
        }
    }
}

/// One slice per rank, all empty but that of `rank`.
pub(crate) fn only<S: Default>(size: usize, rank: usize, slice: S) -> Vec<S> {
    let mut slices: Vec<_> = (0..size).map(|_| S::default()).collect();
    slices[rank] = slice;
    slices
}
