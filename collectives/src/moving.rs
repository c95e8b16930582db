//! Moving blocks once the ranks have agreed on them.

use rankwire_transport_api::copy::FillFrom;

use crate::{Algorithm, Collective, Outcome, inline::Nothing, select::Task, split};

impl Collective {
    /// Returns once every rank has called it.
    #[inline]
    pub async fn barrier(&mut self) -> Outcome {
        self.preflight(&mut Nothing).await
    }

    /// A broadcast.
    pub(crate) async fn spread(&mut self, bytes: &mut [u8], root: usize) -> Outcome {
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

    /// An all-to-all.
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
