//! Each rank owns a share. The others send it their parts of that share, which it reduces in rank
//! order. Two steps whatever the size, and `f16` travels as `f16`.

use std::ops::Range;

use rankwire_transport_api::span::Span;

use super::folder::Folder;
use crate::{Buffers, Collective, Outcome, Reduction, plan::Pace, split};

impl Collective {
    /// The other ranks, starting after this one so that not all turn to the same at once.
    pub(crate) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = self.place();
        (1..size).map(move |distance| (rank + distance) % size)
    }

    /// Reduces one chunk of this rank's share. Its first `done` bytes hold their result already.
    async fn reduce_chunk(
        &mut self,
        folder: &mut Folder<'_>,
        mut chunk: Buffers<'_>,
        done: usize,
    ) -> Outcome {
        let ((rank, size), element) = (self.place(), self.element_size);
        let len = chunk.output.len();
        let mut rest = chunk.part(done..len);
        for peer in 0..size {
            if peer == rank {
                folder.add_own(&rest);
                continue;
            }
            if done > 0 {
                self.call.visit(peer, done, 1, |_, _| {}).await?;
            }
            let add = |offset, bytes: Span<'_>| folder.add_peer(peer, offset, bytes, &mut rest);
            self.call.visit(peer, len - done, element, add).await?;
        }
        folder.finish(&mut rest);
        Ok(())
    }

    /// Allreduces `range`. This rank's share holds its result up to the offset `reduced` already.
    pub(crate) async fn allreduce_pairwise(
        &mut self,
        buffers: &mut Buffers<'_>,
        reduction: Reduction<'_>,
        range: Range<usize>,
        reduced: usize,
    ) -> Outcome {
        let ((rank, size), element) = (self.place(), self.element_size);
        let Pace { chunk, depth, window } = self.plan.pace(element, size - 1, 2);
        self.call.set_max_in_flight(window);
        let chunk_of =
            |owner, index| split::chunk(&split::part(&range, element, size, owner), chunk, index);
        let longest = split::part(&range, element, size, 0).len();
        let mut folder = Folder::new(reduction, (rank, size), chunk.min(longest));

        // A chunk is reduced `depth` turns after its parts were sent, and collected as much later.
        let count = longest.div_ceil(chunk);
        let behind = |turn: usize, lag| turn.checked_sub(lag).filter(|&index| index < count);
        for turn in 0..count + 2 * depth {
            if turn < count {
                for owner in self.others() {
                    self.call.send(owner, &buffers.input()[chunk_of(owner, turn)]).await?;
                }
            }
            if let Some(index) = behind(turn, depth) {
                let own = chunk_of(rank, index);
                let done = reduced.clamp(own.start, own.end) - own.start;
                self.reduce_chunk(&mut folder, buffers.part(own.clone()), done).await?;
                for peer in self.others() {
                    self.call.send(peer, &buffers.output[own.clone()]).await?;
                }
            }
            if let Some(index) = behind(turn, 2 * depth) {
                for owner in self.others() {
                    self.call.receive(owner, &mut buffers.output[chunk_of(owner, index)]).await?;
                }
            }
        }
        Ok(())
    }

    /// Leaves in `output` the reduction of `shares[rank]` over all ranks.
    pub(crate) async fn reduce_scatter_pairwise(
        &mut self,
        shares: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction<'_>,
    ) -> Outcome {
        let (rank, size) = self.place();
        let Pace { chunk, depth, window } = self.plan.pace(self.element_size, size - 1, 1);
        self.call.set_max_in_flight(window);
        let chunk_of = |owner: usize, index| split::chunk(&(0..shares[owner].len()), chunk, index);
        let mut folder = Folder::new(reduction, (rank, size), chunk.min(output.len()));
        let mut own = Buffers { input: Some(shares[rank]), output };

        let count = shares.iter().map(|share| share.len().div_ceil(chunk)).max().unwrap_or(0);
        for turn in 0..count + depth {
            if turn < count {
                for owner in self.others() {
                    self.call.send(owner, &shares[owner][chunk_of(owner, turn)]).await?;
                }
            }
            if let Some(index) = turn.checked_sub(depth) {
                self.reduce_chunk(&mut folder, own.part(chunk_of(rank, index)), 0).await?;
            }
        }
        Ok(())
    }
}
