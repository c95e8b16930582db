//! The [pairwise](super::pairwise) reductions, with each rank reading its parts where they lie.

use rankwire_core::{Span, link::PeerMemory};
use smallvec::SmallVec;

use super::{folder::Folder, lending::Borrowed, vouching::Reads};
use crate::{Buffers, Collective, Outcome, Reduction, scratch::Scratch, split};

/// What is copied from a peer at a time, when its memory is not mapped. It must stay in the cache.
const COPIED_RUN: usize = 256 << 10;
/// What is read between two chances for other tasks to run.
pub(super) const READ_PER_TURN: usize = 1 << 20;

/// Reduces from the peers' inputs.
struct Reader<'a> {
    inputs: &'a Borrowed,
    reduction: Reduction<'a>,
    rank: usize,
    run: usize,
    reads: Reads,
    /// Made on first need, since mapped memory needs neither.
    copying: Option<(Folder<'a>, Scratch)>,
}

impl<'a> Reader<'a> {
    fn new(collective: &Collective, inputs: &'a Borrowed, reduction: Reduction<'a>) -> Self {
        let element = collective.element_size;
        let run = (COPIED_RUN.min(collective.plan.direct_share()) / element).max(1) * element;
        Self {
            inputs,
            reduction,
            rank: collective.call.rank(),
            run,
            reads: Reads::new(&collective.call),
            copying: None,
        }
    }

    /// Reduces `own` with what lies at `offset` in the peers' inputs.
    ///
    /// Returns how many bytes hold their result. The rest is untouched.
    fn reduce(&mut self, mut own: Buffers<'_>, offset: usize) -> usize {
        let (len, size) = (own.output.len(), self.inputs.len());
        let source =
            |(rank, input): (usize, &'a Option<Box<dyn PeerMemory>>)| -> Option<Option<Span<'_>>> {
                if rank == self.rank {
                    return Some(own.input.map(Span::from));
                }
                Some(Some(input.as_ref()?.mapped()?.skip(offset).take(len)))
            };
        // A checksum needs a copy that holds still.
        if !self.reads.verify
            && self.reduction.can_fold(size)
            && let Some(sources) =
                self.inputs.iter().enumerate().map(source).collect::<Option<SmallVec<[_; 8]>>>()
        {
            self.reduction.fold(own.output, &sources);
            (0..size).for_each(|peer| self.reads.count(peer, len));
            return len;
        }
        let (folder, copy) = self.copying.get_or_insert_with(|| {
            (Folder::new(self.reduction, (self.rank, size), self.run), Scratch::new(self.run))
        });
        for run in split::chunks(0..len, self.run) {
            let (mut chunk, copy) = (own.part(run.clone()), &mut copy[..run.len()]);
            for (peer, input) in self.inputs.iter().enumerate() {
                match input {
                    _ if peer == self.rank => folder.add_own(&chunk),
                    Some(input) if input.read(offset + run.start, copy).is_ok() => {
                        self.reads.note(peer, offset + run.start, copy);
                        folder.add_peer(peer, 0, Span::from(&*copy), &mut chunk);
                    }
                    _ => return run.start,
                }
            }
            folder.finish(&mut chunk);
        }
        len
    }
}

impl Collective {
    /// Works through segments, so that a share is still in the cache when the others copy it.
    pub(crate) async fn allreduce_direct(
        &mut self,
        buffers: &mut Buffers<'_>,
        reduction: Reduction<'_>,
    ) -> Outcome {
        let ((rank, size), element) = (self.place(), self.element_size);
        let len = buffers.output.len();
        let inputs = self.swap_loans(|_| buffers.input(), |_| len).await?;
        // Some ranks may work in place while others do not, so each lends both.
        let outputs = self.swap_loans(|_| &*buffers.output, |_| len).await?;
        let mut reader = Reader::new(self, &inputs, reduction);

        let segments = len.div_ceil(size * self.plan.direct_share().max(element));
        let segment = |index: usize| {
            if index < segments {
                split::part(&(0..len), element, segments, index)
            } else {
                len..len
            }
        };
        let share = |index, owner| split::part(&segment(index), element, size, owner);
        let mut could = true;
        // The extra turn reads nothing, and tells whether the last copies worked.
        for index in 0..=segments {
            let own = share(index, rank);
            let reduced = own.start
                + if own.is_empty() {
                    0
                } else {
                    reader.reduce(buffers.part(own.clone()), own.start)
                };
            self.call.pause(size * own.len()).await;
            self.vouch(|_| buffers.input(), &mut reader.reads).await?;
            if !self.all_could_read(could && reduced == own.end).await? {
                // A read failed in this segment or the last. Every part still needed is intact.
                for unsettled in index.saturating_sub(1)..=index {
                    self.allreduce_pairwise(buffers, reduction, segment(unsettled), reduced)
                        .await?;
                }
                self.allreduce_pairwise(buffers, reduction, segment(index).end..len, 0).await?;
                break;
            }
            for owner in self.others() {
                let theirs = share(index, owner);
                let copy = &mut buffers.output[theirs.clone()];
                match &outputs[owner] {
                    _ if copy.is_empty() => {}
                    Some(output) if output.read(theirs.start, copy).is_ok() => {
                        reader.reads.note(owner, theirs.start, copy)
                    }
                    _ => could = false,
                }
            }
            self.vouch(|_| &*buffers.output, &mut reader.reads).await?;
        }
        self.confirm_loans().await
    }

    /// Leaves in `output` the reduction of `shares[rank]` over all ranks.
    pub(crate) async fn reduce_scatter_direct(
        &mut self,
        shares: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction<'_>,
    ) -> Outcome {
        let ((rank, size), len) = (self.place(), output.len());
        let inputs = self.swap_loans(|owner| shares[owner], |_| len).await?;
        let mut reader = Reader::new(self, &inputs, reduction);
        let mut own = Buffers { input: Some(shares[rank]), output };
        let mut could = true;
        for run in split::chunks(0..len, READ_PER_TURN.next_multiple_of(self.element_size)) {
            could = could && reader.reduce(own.part(run.clone()), run.start) == run.len();
            self.call.pause(size * run.len()).await;
        }
        self.vouch(|owner| shares[owner], &mut reader.reads).await?;
        if self.all_could_read(could).await? {
            return self.confirm_loans().await;
        }
        self.reduce_scatter_pairwise(shares, own.output, reduction).await
    }
}
