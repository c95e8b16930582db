//! The [pairwise](super::pairwise) algorithms, with each rank reading its parts where they lie: in
//! the memory of a peer on this host, or of its device.

use std::io;

use rankwire_transport_api::{device::DeviceRange, span::Span};
use smallvec::SmallVec;

use super::{
    checksums::Reads,
    folder::Folder,
    memory::{Device, Memory, Remote, Slice, SliceMut},
};
use crate::{Buffers, Collective, Outcome, Reduction, scratch::Scratch, split};

/// What is copied from a peer at a time, when its memory is not mapped. It must stay in the cache.
const COPIED_RUN: usize = 256 << 10;
/// What is read between two chances for other tasks to run.
const READ_PER_TURN: usize = 1 << 20;

/// Reduces from the peers' inputs.
struct Reader<'a> {
    inputs: &'a [Option<Remote>],
    reduction: Reduction<'a>,
    rank: usize,
    run: usize,
    reads: Reads,
    /// Made on first need, since mapped memory needs neither.
    copying: Option<(Folder<'a>, Scratch)>,
}

impl<'a> Reader<'a> {
    fn new(
        collective: &Collective,
        inputs: &'a [Option<Remote>],
        reduction: Reduction<'a>,
    ) -> Self {
        let element = collective.element_size;
        let run = (COPIED_RUN.min(collective.plan.direct_share()) / element).max(1) * element;
        let (rank, reads) = (collective.call.rank(), Reads::new(collective));
        Self { inputs, reduction, rank, run, reads, copying: None }
    }

    /// Reduces `own` with what lies at `offset` in the peers' inputs.
    ///
    /// Returns how many bytes hold their result. The rest is untouched.
    fn reduce(&mut self, mut own: Buffers<'_>, offset: usize) -> usize {
        let (len, size) = (own.output.len(), self.inputs.len());
        let source = |(rank, input): (usize, &'a Option<Remote>)| -> Option<Option<Span<'_>>> {
            if rank == self.rank {
                return Some(own.input.map(Span::from));
            }
            let Some(Remote::Host(input)) = input else { return None };
            Some(Some(input.mapped()?.skip(offset).take(len)))
        };
        // A checksum needs a copy that holds still.
        if !self.reads.verify
            && self.reduction.can_fold(size)
            && let Some(sources) =
                self.inputs.iter().enumerate().map(source).collect::<Option<SmallVec<[_; 8]>>>()
        {
            self.reduction.fold(own.output, &sources);
            (0..size).for_each(|peer| self.reads.note(peer, offset, len, None));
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
                    Some(Remote::Host(input)) if input.read(offset + run.start, copy).is_ok() => {
                        self.reads.note_copy(peer, offset + run.start, copy);
                        folder.add_peer(peer, 0, Span::from(&*copy), &mut chunk);
                    }
                    _ => return run.start,
                }
            }
            folder.finish(&mut chunk);
        }
        len
    }

    /// Starts the same on a device. Returns whether every input could be opened.
    async fn reduce_on_device(
        &mut self,
        own: DeviceRange,
        out: DeviceRange,
        device: &mut Device<'_>,
    ) -> io::Result<bool> {
        let (len, mut sources) = (out.len(), Vec::new());
        for (peer, input) in self.inputs.iter().enumerate() {
            sources.push(match input {
                _ if peer == self.rank => own,
                // A checksum needs a copy that holds still.
                Some(Remote::Device(input)) if self.reads.verify => {
                    let copy = device.spare.part((2 + peer) * len..(3 + peer) * len);
                    device.copy(copy, *input)?;
                    self.reads.note(peer, 0, len, Some(device.checksum(copy).await?));
                    copy
                }
                Some(Remote::Device(input)) => {
                    self.reads.note(peer, 0, len, None);
                    *input
                }
                _ => return Ok(false),
            });
        }
        device.fold(out, &sources, self.reduction).map(|()| true)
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
        let inputs = self.swap_keys(|_| Slice::Host(buffers.input()), |_| len, &mut None).await?;
        // Some ranks may work in place while others do not, so each exposes both.
        let outputs = self.swap_keys(|_| Slice::Host(buffers.output), |_| len, &mut None).await?;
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
            let mut reduced = own.start;
            if !own.is_empty() {
                reduced += reader.reduce(buffers.part(own.clone()), own.start);
            }
            self.call.pause(size * own.len()).await;
            self.check_reads(|_| Slice::Host(buffers.input()), &mut reader.reads, &mut None)
                .await?;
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
                    Some(Remote::Host(output)) if output.read(theirs.start, copy).is_ok() => {
                        reader.reads.note_copy(owner, theirs.start, copy)
                    }
                    _ => could = false,
                }
            }
            self.check_reads(|_| Slice::Host(buffers.output), &mut reader.reads, &mut None).await?;
        }
        self.confirm_reads().await
    }

    /// Leaves in `output` the reduction of `shares[rank]` over the first so many `ranks`. Returns
    /// whether every rank could read its parts.
    pub(crate) async fn reduce_scatter_direct(
        &mut self,
        shares: &[Slice<'_>],
        output: SliceMut<'_>,
        (reduction, ranks): (Reduction<'_>, usize),
        mut memory: Memory<'_, '_>,
    ) -> Outcome<bool> {
        let ((rank, size), len, mut could) = (self.place(), output.len(), true);
        let wanted = |peer| if peer < ranks { len } else { 0 };
        let inputs = self.swap_keys(|owner| shares[owner], wanted, &mut memory).await?;
        let mut reader = Reader::new(self, &inputs[..ranks], reduction);
        match (shares[rank], output, &mut memory) {
            _ if len == 0 => {}
            (Slice::Host(input), SliceMut::Host(output), _) => {
                let mut own = Buffers { input: Some(input), output };
                for run in split::chunks(0..len, READ_PER_TURN.next_multiple_of(self.element_size))
                {
                    could = could && reader.reduce(own.part(run.clone()), run.start) == run.len();
                    self.call.pause(size * run.len()).await;
                }
            }
            (Slice::Device(own, ..), SliceMut::Device(out), Some(device)) => {
                let started = Box::pin(reader.reduce_on_device(own, out, device)).await;
                could = self.checked(started)?;
            }
            _ => could = false,
        }
        self.conclude(|owner| shares[owner], &mut reader.reads, could, memory).await
    }

    /// Fills `incoming[peer]` from the `outgoing[rank]` of each other rank. Returns whether all could.
    pub(crate) async fn exchange_direct(
        &mut self,
        outgoing: &[Slice<'_>],
        incoming: &mut [SliceMut<'_>],
        mut memory: Memory<'_, '_>,
    ) -> Outcome<bool> {
        let lens: Vec<_> = incoming.iter().map(SliceMut::len).collect();
        let remotes = self.swap_keys(|peer| outgoing[peer], |peer| lens[peer], &mut memory).await?;
        let (mut could, mut reads) = (true, Reads::new(self));
        for peer in self.others() {
            // A device copies by itself, so it keeps no task from running.
            let step = if memory.is_some() { lens[peer].max(1) } else { READ_PER_TURN };
            for run in split::chunks(0..lens[peer], step) {
                let mut destination = incoming[peer].part(run.clone());
                let from = remotes[peer].as_ref();
                could = could && self.checked(destination.read(from, run.start, &mut memory))?;
                if could {
                    let sum = if reads.verify {
                        Some(destination.checksum(&mut memory).await)
                    } else {
                        None
                    };
                    reads.note(peer, run.start, run.len(), self.checked(sum.transpose())?);
                }
                self.call.pause(run.len()).await;
            }
        }
        self.conclude(|peer| outgoing[peer], &mut reads, could, memory).await
    }

    /// Returns whether every rank `could` read. If so, the reads count.
    async fn conclude<'a>(
        &mut self,
        exposed: impl Fn(usize) -> Slice<'a>,
        reads: &mut Reads,
        could: bool,
        mut memory: Memory<'_, '_>,
    ) -> Outcome<bool> {
        self.finish(&mut memory).await?;
        self.check_reads(exposed, reads, &mut memory).await?;
        let all_could = self.all_could_read(could).await?;
        if all_could {
            self.confirm_reads().await?;
        }
        Ok(all_could)
    }
}
