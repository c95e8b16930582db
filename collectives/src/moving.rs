//! The collectives that move blocks of one length.

use crate::{
    Algorithm, Collective, Flow, Operands, Outcome,
    cargo::{Blocks, FromRoot, Nothing, Swap},
    scratch::Scratch,
    split,
};

impl Collective {
    /// Returns once every rank has called it.
    #[inline]
    pub async fn barrier(&mut self) -> Outcome {
        self.agree(&mut Nothing).await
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
        if self.blocks_ride(len.saturating_mul(size)) {
            let mut spare = Scratch::new(if rank == root { 0 } else { size * len });
            return self
                .collect_riding(input, if rank == root { output } else { &mut spare })
                .await;
        }
        self.agree(&mut Nothing).await?;
        if self.meets_device {
            return self.in_turns(Flow::Gather(root), Operands::on_host(Some(input), output)).await;
        }
        let mut blocks =
            split::slices(output, (0..size).map(|_| if rank == root { len } else { 0 }));
        self.gather_blocks(input, &mut blocks, root, self.bulk(len)).await
    }

    /// Leaves in each rank's `output` its block of the root's `input`.
    pub async fn scatter(&mut self, input: &[u8], output: &mut [u8], root: usize) -> Outcome {
        let ((rank, size), len) = (self.place(), output.len());
        (self.description.len, self.description.root) = (len as u64, root as u16);
        if self.all_ride_to_each(len.saturating_mul(size)) {
            let mut all =
                if rank == root { Scratch::copy_of(input) } else { Scratch::new(size * len) };
            self.agree(&mut FromRoot { bytes: &mut all, root, rank }).await?;
            output.copy_from_slice(&all[rank * len..][..len]);
            return Ok(());
        }
        self.agree(&mut Nothing).await?;
        if self.meets_device {
            return self
                .in_turns(Flow::Scatter(root), Operands::on_host(Some(input), output))
                .await;
        }
        let blocks: Vec<_> = (0..size)
            .map(|to| if rank == root { &input[to * len..][..len] } else { &[] })
            .collect();
        self.scatter_blocks(&blocks, output, root, self.bulk(len)).await
    }

    /// Leaves block `r` of rank `s`'s `input` in block `s` of rank `r`'s `output`.
    pub async fn alltoall(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
        self.description.len = input.len() as u64;
        let ((rank, size), half) = (self.place(), input.len() / 2);
        if size == 2 && self.blocks_ride(input.len()) {
            let [own, other] = [rank, 1 - rank].map(|block| block * half..(block + 1) * half);
            output[own.clone()].copy_from_slice(&input[own]);
            return self
                .agree(&mut Swap { outgoing: &input[other.clone()], incoming: &mut output[other] })
                .await;
        }
        self.agree(&mut Nothing).await?;
        if self.meets_device {
            return self.in_turns(Flow::Alltoall, Operands::on_host(Some(input), output)).await;
        }
        self.transpose(input, output).await
    }

    pub(crate) fn bulk(&self, per_pair: usize) -> Algorithm {
        self.plan.bulk(per_pair, self.description.is_shared())
    }

    /// Whether blocks of this `total` length are best gathered on every rank by the agreement.
    pub(crate) fn blocks_ride(&self, total: usize) -> bool {
        let size = self.call.size();
        // A host sends everything once more to each guest.
        let moved = total.saturating_mul(1 + self.plan.seating().most_guests());
        self.plan.bytes_ride(total, moved, total, size - 1)
            && !self.plan.hosts_beat_riding_blocks(total)
    }

    /// Whether blocks of this `total` length, one per rank, are best all sent to every rank.
    pub(crate) fn all_ride_to_each(&self, total: usize) -> bool {
        let size = self.call.size();
        self.plan.bytes_ride(
            total,
            self.plan.in_every_round(total),
            total / size * (size - 1),
            size - 1,
        )
    }

    /// Whether an all-to-all of `total` bytes per rank should take logarithmically many hops.
    pub(crate) fn hops_pay(&self, total: usize) -> bool {
        let size = self.call.size();
        size > 3
            && self.plan.bytes_ride(
                total,
                self.plan.in_every_round(total),
                total,
                size - 1 - size.ilog2() as usize,
            )
    }

    /// A broadcast. Unless the ranks have `agreed` already, it includes the agreement.
    pub(crate) async fn spread(&mut self, bytes: &mut [u8], root: usize, agreed: bool) -> Outcome {
        let ((rank, size), len) = (self.place(), bytes.len());
        if self.plan.bytes_ride(len, self.plan.in_every_round(len), len, size.ilog2() as usize) {
            return self.agree(&mut FromRoot { bytes, root, rank }).await;
        }
        if !agreed {
            self.agree(&mut Nothing).await?;
        }
        if self.meets_device {
            return self.in_turns(Flow::Broadcast(root), Operands::on_host(None, bytes)).await;
        }
        if self.plan.broadcast_goes_by_hosts() {
            return Box::pin(self.broadcast_hierarchical(bytes, root)).await;
        }
        if self.plan.bulk_with_reuse(len, self.description.is_shared()) != Algorithm::Direct {
            return Box::pin(self.broadcast_tree(bytes, root)).await;
        }
        let (sent, received): (&[u8], &mut [u8]) =
            if rank == root { (bytes, &mut []) } else { (&[], bytes) };
        let mut incoming = only(size, root, received);
        Box::pin(self.exchange(&vec![sent; size], &mut incoming, Algorithm::Direct)).await
    }

    /// An allgather, with the agreement.
    pub(crate) async fn collect(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
        if self.blocks_ride(output.len()) {
            return self.collect_riding(input, output).await;
        }
        self.agree(&mut Nothing).await?;
        if self.meets_device {
            return self.in_turns(Flow::Allgather, Operands::on_host(Some(input), output)).await;
        }
        let mut blocks = split::slices(output, (0..self.call.size()).map(|_| input.len()));
        let algorithm = self.plan.bulk_with_reuse(input.len(), self.description.is_shared());
        Box::pin(self.allgather_blocks(input, &mut blocks, algorithm)).await
    }

    async fn collect_riding(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
        let len = input.len();
        output[self.call.rank() * len..][..len].copy_from_slice(input);
        self.agree(&mut Blocks { bytes: output, start: |rank| rank * len }).await
    }

    /// An all-to-all, after the agreement.
    pub(crate) async fn transpose(&mut self, input: &[u8], output: &mut [u8]) -> Outcome {
        let size = self.call.size();
        if self.hops_pay(input.len()) {
            output.copy_from_slice(input);
            return self.alltoall_bruck(output).await;
        }
        let len = input.len() / size;
        let outgoing: Vec<_> = (0..size).map(|to| &input[to * len..][..len]).collect();
        self.exchange(&outgoing, &mut split::slices(output, (0..size).map(|_| len)), self.bulk(len))
            .await
    }

    pub(crate) async fn allgather_blocks(
        &mut self,
        own: &[u8],
        blocks: &mut [&mut [u8]],
        algorithm: Algorithm,
    ) -> Outcome {
        let (rank, size) = self.place();
        if self.plan.goes_by_hosts(blocks.iter().map(|block| block.len()).sum(), true) {
            blocks[rank].copy_from_slice(own);
            return Box::pin(self.allgather_hierarchical(blocks)).await;
        }
        if algorithm != Algorithm::Pipeline || size == 1 {
            return self.exchange(&vec![own; size], blocks, algorithm).await;
        }
        blocks[rank].copy_from_slice(own);
        self.allgather_ring(blocks).await
    }

    /// `blocks` are all empty except on the root.
    pub(crate) async fn gather_blocks(
        &mut self,
        own: &[u8],
        blocks: &mut [&mut [u8]],
        root: usize,
        algorithm: Algorithm,
    ) -> Outcome {
        self.exchange(&only(self.call.size(), root, own), blocks, algorithm).await
    }

    /// `blocks` are all empty except on the root.
    pub(crate) async fn scatter_blocks(
        &mut self,
        blocks: &[&[u8]],
        own: &mut [u8],
        root: usize,
        algorithm: Algorithm,
    ) -> Outcome {
        self.exchange(blocks, &mut only(self.call.size(), root, own), algorithm).await
    }
}

/// One slice per rank, all empty but that of `rank`.
fn only<S: Default>(size: usize, rank: usize, slice: S) -> Vec<S> {
    let mut slices: Vec<_> = (0..size).map(|_| S::default()).collect();
    slices[rank] = slice;
    slices
}
