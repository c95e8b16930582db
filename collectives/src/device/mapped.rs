//! Running the direct algorithm on devices that read each other's memory.
//!
//! A program's device memory is never exposed. So a stage of the input is first copied to a
//! bounce buffer. A second one holds the results that peers collect.

use std::{io, ops::Range};

use rankwire_transport_api::{device::DeviceRange, remote::RemoteKey};

use super::{
    operands::{Cut, Operands, Side, Staging},
    reserving::Reach,
};
use crate::{
    Collective, Flow, Outcome,
    algorithm::{
        landing::ALIGNMENT,
        memory::{Device, Slice, SliceMut},
    },
    scratch::Scratch,
    select::LARGEST_INLINE,
    split,
};

/// A stage's length, and the least that will do while much of the device's memory is in use.
const STAGE: usize = 32 << 20;
const LEAST_STAGE: usize = 1 << 20;

struct Stages<'a, 'b> {
    flow: Flow<'a>,
    cut: Cut<'a>,
    operands: &'a Operands<'b>,
    device: Device<'a>,
    /// The two bounce buffers.
    inbound: Slice<'a>,
    results: Slice<'a>,
    verify: bool,
}

impl Collective {
    /// Returns false, with nothing written, unless every rank's device can read every other's.
    pub(super) async fn on_mapped_devices(
        &mut self,
        flow: Flow<'_>,
        block: usize,
        operands: &mut Operands<'_>,
        staging: &mut Staging,
    ) -> Outcome<bool> {
        let ((rank, size), verify) = (self.place(), self.verifies());
        let (blocks, element) = (flow.most_blocks(size), flow.element_size());
        let is_able = self.call.group().engine().devices().is_allowed()
            && staging.device.is_some()
            && operands.are_all_on_device();
        if block == 0 {
            return Ok(true);
        }
        let reach = if is_able { self.reach().await } else { Reach::Neither };
        let reach = self.greatest(reach as u64).await?;
        if reach == Reach::Neither as u64 {
            return Ok(false);
        }
        // In a scan, a rank reads a whole chunk of every other.
        let by_nics = reach == Reach::Nics as u64;
        let blocks = if by_nics && matches!(flow, Flow::Scan { .. }) { size } else { blocks };
        let chunk_in = |stage: usize| {
            (stage / blocks / ALIGNMENT).clamp(1, block.div_ceil(ALIGNMENT)) * ALIGNMENT
        };
        let halves = [STAGE, LEAST_STAGE].map(|stage| blocks * chunk_in(stage));
        let mut device =
            Device { workspace: staging.workspace(), nics: None, spare: DeviceRange::EMPTY };
        let (bounce, key, half) =
            match self.reserve(&mut device, flow, (halves, blocks), by_nics).await {
                // The stream is held, so it is released by way of the host.
                Err(_) if self.description.is_enqueued() => None,
                reserved => self.checked(reserved)?,
            }
            .unwrap_or((DeviceRange::EMPTY, RemoteKey::new(0u8), 0));
        let shortest = !self.greatest(!(half as u64)).await? as usize;
        if shortest == 0 {
            return Ok(false);
        }
        let bounce = Slice::Device(bounce, &key, 0);
        // Every key is tried first, since a fall-back halfway would find inputs overwritten.
        let bounces = self.swap_keys(|_| bounce, |_| 1, &mut Some(&mut device)).await?;
        if !self.all_could_read(self.others().all(|peer| bounces[peer].is_some())).await? {
            return Ok(false);
        }
        device.nics.iter_mut().for_each(|nics| nics.insists = true);
        let half = blocks * chunk_in(shortest);
        let chunk = self.plan.tuning.chunk.map_or(half / blocks, |chunk| {
            (chunk.max(element) / element * element).min(half / blocks)
        });
        let (inbound, results) = (bounce.part(0..half), bounce.part(half..2 * half));
        let cut = Cut { layout: operands.layout, block };
        let mut stages = Stages { flow, cut, operands, device, inbound, results, verify };
        for run in split::chunks(0..block, chunk) {
            if !self.stage(&mut stages, run).await? {
                return self
                    .checked(Err(io::Error::other("a peer's memory could not be opened again")));
            }
        }
        self.checked(stages.device.workspace.finish().await)?;
        match flow.reduction() {
            Some(reduction) if reduction.can_overflow() => {
                reduction.note(stages.device.workspace.has_overflowed());
                // Its frames tell every rank of that.
                self.confirm_reads().await?;
            }
            _ => {}
        }
        if let (Flow::Scan { reduction, inclusive: false }, 0) = (flow, rank) {
            let mut identity = Scratch::new(block.min(LARGEST_INLINE));
            reduction.identity(&mut identity);
            for run in split::chunks(0..block, LARGEST_INLINE) {
                self.checked(operands.write(run.start, &identity[..run.len()], staging).await)?;
            }
        }
        Ok(true)
    }

    /// Works on one `run` of every block. Returns whether every rank could read.
    async fn stage(&mut self, stages: &mut Stages<'_, '_>, run: Range<usize>) -> Outcome<bool> {
        let ((rank, size), flow, len) = (self.place(), stages.flow, run.len());
        let inputs = self.checked(stages.expose(&run, flow.blocks((rank, size))[0]).await)?;
        let (results, nothing) = (stages.results, stages.results.part(0..0));

        let in_block = |index: usize| stages.cut.run(Side::Output, index, &run);
        let mut share: Vec<_> = (0..size)
            .map(|owner| split::part(&(0..len), flow.element_size(), size, owner))
            .collect();
        let (outgoing, destinations): (Vec<_>, Vec<_>) = match flow {
            Flow::Scan { reduction, inclusive } => {
                let ranks = rank + usize::from(inclusive);
                let shares: Vec<_> = (0..size)
                    .map(|reader| if reader >= rank { inputs[0] } else { nothing })
                    .collect();
                let result = results.range().part(0..if ranks > 0 { len } else { 0 });
                let (output, memory) = (SliceMut::Device(result), Some(&mut stages.device));
                let could =
                    self.reduce_scatter_direct(&shares, output, (reduction, ranks), memory).await?;
                return self.checked(stages.deliver(result, run.start).await).map(|()| could);
            }
            Flow::ReduceScatter(reduction) => {
                let output = stages.operands.on_device(Side::Output, in_block(0));
                let output = SliceMut::Device(output.first().map_or(DeviceRange::EMPTY, |it| it.0));
                let memory = Some(&mut stages.device);
                return self
                    .reduce_scatter_direct(&inputs, output, (reduction, size), memory)
                    .await;
            }
            // Each rank gets a share to its results, and the others then collect those.
            Flow::Allreduce(_) | Flow::Reduce(..) | Flow::Broadcast(_)
                if size > 2 || flow.reduction().is_some() =>
            {
                let own = results.part(0..share[rank].len());
                let mut shares: Vec<_> = share
                    .iter()
                    .map(|it| inputs.first().map_or(nothing, |all| all.part(it.clone())))
                    .collect();
                let memory = Some(&mut stages.device);
                let could = match (flow.reduction(), flow.root().unwrap_or(0)) {
                    (Some(reduction), _) => {
                        let own = SliceMut::Device(own.range());
                        self.reduce_scatter_direct(&shares, own, (reduction, size), memory).await?
                    }
                    (None, root) => {
                        let part = |from| if from == root { own } else { nothing }.range();
                        let mut incoming: Vec<_> =
                            (0..size).map(part).map(SliceMut::Device).collect();
                        self.exchange_direct(&shares, &mut incoming, memory).await?
                    }
                };
                if !could {
                    return Ok(false);
                }
                let own = if matches!(flow, Flow::Broadcast(root) if root == rank) {
                    shares.swap_remove(rank)
                } else {
                    own
                };
                let collects = |rank| flow.blocks((rank, size))[1] > 0;
                share.iter_mut().for_each(|it| {
                    *it =
                        if collects(rank) { run.start + it.start..run.start + it.end } else { 0..0 }
                });
                ((0..size).map(|peer| if collects(peer) { own } else { nothing }).collect(), share)
            }
            _ => {
                let [read, written] = flow.blocks((rank, size));
                let to = |peer: usize| match flow.blocks((peer, size))[1] {
                    0 => nothing,
                    _ => inputs.get(if read > 1 { peer } else { 0 }).copied().unwrap_or(nothing),
                };
                let from = |peer: usize| match written > 0 && flow.blocks((peer, size))[0] > 0 {
                    true if matches!(flow, Flow::Scatter(_) | Flow::Broadcast(_)) => in_block(0),
                    true => in_block(peer),
                    false => 0..0,
                };
                ((0..size).map(to).collect(), (0..size).map(from).collect())
            }
        };
        self.collect_on_device(stages, &outgoing, &destinations).await
    }

    /// Gives each rank its `outgoing`, and puts what each has for this one at that range of the output.
    async fn collect_on_device(
        &mut self,
        stages: &mut Stages<'_, '_>,
        outgoing: &[Slice<'_>],
        destinations: &[Range<usize>],
    ) -> Outcome<bool> {
        let rank = self.call.rank();
        self.checked(stages.deliver(outgoing[rank].range(), destinations[rank].start).await)?;
        // The parts of an `allreduce_many` get theirs by way of the first bounce buffer, which is free by now.
        let first = destinations.iter().find(|it| !it.is_empty()).map_or(0, |it| it.start);
        let landing =
            |range: &Range<usize>| match stages.operands.on_device(Side::Output, range.clone())[..]
            {
                [] => (DeviceRange::EMPTY, false),
                [(whole, _)] => (whole, false),
                _ => (stages.inbound.range().part(range.start - first..range.end - first), true),
            };
        let landings: Vec<_> = destinations.iter().map(landing).collect();
        let mut incoming: Vec<_> =
            landings.iter().map(|&(range, _)| SliceMut::Device(range)).collect();
        let could = self.exchange_direct(outgoing, &mut incoming, Some(&mut stages.device)).await?;
        for peer in self.others().filter(|&peer| landings[peer].1) {
            self.checked(stages.deliver(landings[peer].0, destinations[peer].start).await)?;
        }
        Ok(could)
    }
}

impl<'a> Stages<'a, '_> {
    /// That run of each of so many `blocks` of the input, where peers can read it.
    async fn expose(&mut self, run: &Range<usize>, blocks: usize) -> io::Result<Vec<Slice<'a>>> {
        let mut slices = Vec::new();
        for index in 0..blocks {
            let range = self.cut.run(Side::Input, index, run);
            let at = index * (self.inbound.len() / blocks);
            slices.push(self.inbound.part(at..at + range.len()));
            for (part, offset) in self.operands.on_device(Side::Input, range) {
                self.copy(slices[index].range().part(offset..offset + part.len()), part).await?;
            }
        }
        self.device.workspace.finish().await?;
        Ok(slices)
    }

    /// Starts a copy to the output, from `start` on.
    async fn deliver(&mut self, from: DeviceRange, start: usize) -> io::Result<()> {
        for (part, offset) in self.operands.on_device(Side::Output, start..start + from.len()) {
            self.copy(part, from.part(offset..offset + part.len())).await?;
        }
        Ok(())
    }

    async fn copy(&mut self, to: DeviceRange, from: DeviceRange) -> io::Result<()> {
        self.device.copy(to, from)?;
        if self.verify && self.device.checksum(to).await? != self.device.checksum(from).await? {
            return Err(io::Error::other(
                "a copy on the device failed its checksum. Check the device's memory",
            ));
        }
        Ok(())
    }
}
