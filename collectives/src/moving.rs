//! The collectives that move blocks of one length.

use rankwire_transport_api::copy::FillFrom;

use crate::{
    Algorithm, Collective, Flow, Operands, Outcome,
    inline::{Blocks, FromRoot, Nothing, Swap},
    scratch::Scratch,
    select::Task,
    split,
};

impl Collective {
    /// Returns once every rank has called it.
    #[inline]
    pub async fn barrier(&mut self) -> Outcome {
        self.preflight(&mut Nothing).await
    }

    /// Leaves the root's `bytes` in every rank's.
    pub async fn broadcast(&mut self, bytes: &mut [u8], root: usize) -> Outcome {
        (self.description.len, self.description.root) = (bytes.len() as u64, root as u16);
        self.spread(bytes, root, false).await
    }

    /// Leaves every rank's `input` in every rank's `output`.
    pub async fn allgather(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
        self.description.len = input.len() as u64;
        self.collect(input, output).await
    }

    /// Leaves every rank's `input` in the root's `output`.
    pub async fn gather(&mut self, input: &[u8], output: &mut [u8], root: usize) -> Outcome {
        let ((rank, size), len) = (self.place(), input.len());
        (self.description.len, self.description.root) = (len as u64, root as u16);
        if self.piggybacks(Task::Gather, len.saturating_mul(size), None) {
            let mut spare = Scratch::new(if rank == root { 0 } else { size * len });
            let all = if rank == root { output } else { &mut spare };
            return self.collect_inline(input, all).await;
        }
        self.preflight_for(Task::Gather, len.saturating_mul(size)).await?;
        if self.meets_device {
            let operands = Operands::on_host(Some(input), output);
            return self.in_stages(Flow::Gather(root), operands).await;
        }
        let mut blocks =
            split::slices(output, (0..size).map(|_| if rank == root { len } else { 0 }));
        self.gather_blocks(input, &mut blocks, root, len * size).await
    }

    /// Leaves in each rank's `output` its block of the root's `input`.
    pub async fn scatter(&mut self, input: &[u8], output: &mut [u8], root: usize) -> Outcome {
        let ((rank, size), len) = (self.place(), output.len());
        (self.description.len, self.description.root) = (len as u64, root as u16);
        if self.piggybacks(Task::Scatter, len.saturating_mul(size), None) {
            let mut all =
                if rank == root { Scratch::copy_of(input) } else { Scratch::new(size * len) };
            self.preflight(&mut FromRoot { bytes: &mut all, root, rank }).await?;
            output.fill_from(&all[rank * len..][..len]);
            return Ok(());
        }
        self.preflight_for(Task::Scatter, len.saturating_mul(size)).await?;
        if self.meets_device {
            let operands = Operands::on_host(Some(input), output);
            return self.in_stages(Flow::Scatter(root), operands).await;
        }
        let blocks: Vec<_> = (0..size)
            .map(|to| if rank == root { &input[to * len..][..len] } else { &[] })
            .collect();
        self.scatter_blocks(&blocks, output, root, len * size).await
    }

    /// Leaves block `r` of rank `s`'s `input` in block `s` of rank `r`'s `output`.
    pub async fn alltoall(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
        self.description.len = input.len() as u64;
        let (rank, half) = (self.call.rank(), input.len() / 2);
        if self.piggybacks(Task::Alltoall, input.len(), None) {
            let [own, other] = [rank, 1 - rank].map(|block| block * half..(block + 1) * half);
            output[own.clone()].fill_from(&input[own]);
            let (outgoing, incoming) = (&input[other.clone()], &mut output[other]);
            return self.preflight(&mut Swap { outgoing, incoming }).await;
        }
        self.preflight_for(Task::Alltoall, input.len()).await?;
        if self.meets_device {
            return self.in_stages(Flow::Alltoall, Operands::on_host(Some(input), output)).await;
        }
        self.transpose(input, output).await
    }

    /// A broadcast. Unless the ranks have `agreed` already, it includes the preflight.
    pub(crate) async fn spread(&mut self, bytes: &mut [u8], root: usize, agreed: bool) -> Outcome {
        let ((rank, size), len) = (self.place(), bytes.len());
        if self.piggybacks(Task::Broadcast, len, None) {
            return self.preflight(&mut FromRoot { bytes, root, rank }).await;
        }
        if !agreed {
            self.preflight_for(Task::Broadcast, len).await?;
        }
        if self.meets_device {
            return self.in_stages(Flow::Broadcast(root), Operands::on_host(None, bytes)).await;
        }
        let algorithm = self.select(Task::Broadcast, len, None);
        match algorithm {
            Algorithm::Hierarchical => {
                return Box::pin(self.broadcast_hierarchical(bytes, root)).await;
            }
            Algorithm::Tree => return Box::pin(self.broadcast_tree(bytes, root)).await,
            _ => {}
        }
        let (sent, received): (&[u8], &mut [u8]) =
            if rank == root { (bytes, &mut []) } else { (&[], bytes) };
        let mut incoming = only(size, root, received);
        Box::pin(self.exchange(&vec![sent; size], &mut incoming, algorithm)).await
    }

    /// An allgather, with the preflight.
    pub(crate) async fn collect(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
        if self.piggybacks(Task::Allgather, output.len(), None) {
            return self.collect_inline(input, output).await;
        }
        self.preflight_for(Task::Allgather, output.len()).await?;
        if self.meets_device {
            return self.in_stages(Flow::Allgather, Operands::on_host(Some(input), output)).await;
        }
        let mut blocks = split::slices(output, (0..self.call.size()).map(|_| input.len()));
        Box::pin(self.allgather_blocks(Some(input), &mut blocks)).await
    }

    async fn collect_inline(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
        let len = input.len();
        output[self.call.rank() * len..][..len].fill_from(input);
        self.preflight(&mut Blocks { bytes: output, start: |rank| rank * len }).await
    }

    /// An all-to-all, after the preflight.
    pub(crate) async fn transpose(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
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
    pub(crate) async fn allgather_blocks(
        &mut self,
        own: Option<&[u8]>,
        blocks: &mut [&mut [u8]],
    ) -> Outcome {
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

    /// `blocks` are all empty except on the root. The algorithm is chosen for `len` bytes in all.
    pub(crate) async fn gather_blocks(
        &mut self,
        own: &[u8],
        blocks: &mut [&mut [u8]],
        root: usize,
        len: usize,
    ) -> Outcome {
        let algorithm = self.select(Task::Gather, len, None);
        self.exchange(&only(self.call.size(), root, own), blocks, algorithm).await
    }

    /// `blocks` are all empty except on the root. The algorithm is chosen for `len` bytes in all.
    pub(crate) async fn scatter_blocks(
        &mut self,
        blocks: &[&[u8]],
        own: &mut [u8],
        root: usize,
        len: usize,
    ) -> Outcome {
        let algorithm = self.select(Task::Scatter, len, None);
        self.exchange(blocks, &mut only(self.call.size(), root, own), algorithm).await
    }
}

/// One slice per rank, all empty but that of `rank`.
pub(crate) fn only<S: Default>(size: usize, rank: usize, slice: S) -> Vec<S> {
    let mut slices: Vec<_> = (0..size).map(|_| S::default()).collect();
    slices[rank] = slice;
    slices
}
