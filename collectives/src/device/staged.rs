//! Running the host's collective on copies of device buffers.

use super::operands::{Cut, Operands, Side, Staging};
use crate::{
    Algorithm, Collective, Flow, Layout, Operation, Outcome, inline::Swap, scratch::Scratch, split,
};

/// One stage comes from the device and one goes back to it, while the one between them is worked on.
const SLOTS: usize = 3;

impl Collective {
    /// For small buffers, which go in one piece.
    pub(super) async fn through_host(
        &mut self,
        flow: Flow<'_>,
        layout: Option<&mut Layout>,
        mut operands: Operands<'_>,
    ) -> Outcome {
        let mut staging = self.staging_for(&operands).await?;
        let all = 0..operands.size(Side::Input);
        let mut input = self.checked(operands.read(Side::Input, all, &mut staging).await)?;
        let mut output = match operands.input {
            Some(_) => Scratch::new(operands.size(Side::Output)),
            None => std::mem::replace(&mut input, Scratch::new(0)),
        };
        let input = operands.input.map(|_| &input[..]);
        match (flow, layout) {
            (_, Some(layout)) => self.counted(flow, layout, input, &mut output).await?,
            (Flow::Allreduce(reduction), _)
                if self.description.operation() == Some(Operation::AllreduceMany) =>
            {
                let lens: Vec<_> =
                    operands.regions(Side::Output).iter().map(|part| part.size()).collect();
                self.allreduce_many(split::slices(&mut output, lens), reduction).await?;
            }
            _ => self.on_host(flow, input, &mut output).await?,
        }
        self.checked(operands.write(0, &output, &mut staging).await)
    }

    /// For two ranks with little for each other. The block that a rank keeps may be long, and stays on its device.
    pub(super) async fn swap_through_host(
        &mut self,
        layout: &Layout,
        mut operands: Operands<'_>,
    ) -> Outcome {
        let (own, other) = (self.call.rank(), 1 - self.call.rank());
        let Layout { read, written, .. } = layout;
        let staging = &mut self.staging_for(&operands).await?;
        let outgoing =
            self.checked(operands.read(Side::Input, read[other].clone(), staging).await)?;
        let mut incoming = Scratch::new(written[other].len());
        self.preflight(&mut Swap { outgoing: &outgoing, incoming: &mut incoming }).await?;
        self.checked(operands.write(written[other].start, &incoming, staging).await)?;
        self.checked(operands.copy(read[own].clone(), written[own].start, staging).await)
    }

    /// Each stage has the same run of every block.
    pub(super) async fn staged(
        &mut self,
        flow: Flow<'_>,
        block: usize,
        operands: &mut Operands<'_>,
        staging: &mut Staging,
    ) -> Outcome {
        let (element, blocks) = (flow.element_size(), flow.most_blocks(self.call.size()));
        let [read, written] = flow.blocks(self.place());
        // On one host, a result has the same bits whether the devices reach each other or not.
        if self.plan.placement.one_host && flow.reduction().is_some() {
            self.plan.tuning.algorithm.get_or_insert(Algorithm::Pairwise);
        }
        let chunk = (self.plan.stage(element) / blocks / element).max(1) * element;
        let (count, longest) = (block.div_ceil(chunk), chunk.min(block));
        let cut = Cut { layout: operands.layout, block };
        let is_in_place = cut.layout.is_none()
            && (operands.input.is_none() || matches!(flow, Flow::Allreduce(_)));
        let output_at = if is_in_place { 0 } else { read * longest };
        let slot = output_at + if is_in_place { longest } else { written * longest };
        self.checked(staging.reserve(count.min(SLOTS) * slot).await)?;
        // Each block's run in its buffer, and where that is staged.
        let runs = |stage: usize, side: Side| {
            let (blocks, at) = if side == Side::Input { (read, 0) } else { (written, output_at) };
            let (run, mut end) =
                (split::chunk(&(0..block), chunk, stage), stage % SLOTS * slot + at);
            (0..if stage < count { blocks } else { 0 }).map(move |index| {
                let run = cut.run(side, index, &run);
                end += run.len();
                (run.clone(), end - run.len())
            })
        };
        for stage in 0..count + 2 {
            self.checked(staging.finish().await)?;
            let [fetched, delivered] =
                [1, 2].map(|behind| stage.checked_sub(behind).unwrap_or(count));
            if staging.verify {
                for (stage, side) in [(fetched, Side::Input), (delivered, Side::Output)] {
                    for (run, at) in runs(stage, side) {
                        self.checked(operands.compare(side, run, staging, at).await)?;
                    }
                }
            }
            for (run, at) in runs(stage, Side::Input) {
                self.checked(operands.fetch(run, staging, at))?;
            }
            self.checked(staging.submit())?;
            if fetched < count {
                let (len, start) =
                    (split::chunk(&(0..block), chunk, fetched).len(), fetched % SLOTS * slot);
                let (input, output) = staging.bytes(start..start + slot).split_at_mut(output_at);
                if is_in_place {
                    self.on_host(flow, None, &mut output[..len]).await?;
                } else if cut.layout.is_some() {
                    let lens = |side| runs(fetched, side).map(|(run, _)| run.len());
                    let inputs = split::slices(input, lens(Side::Input));
                    let inputs = inputs.into_iter().map(|it| &*it).collect();
                    let outputs = split::slices(output, lens(Side::Output));
                    self.move_blocks(flow, inputs, outputs, len).await?;
                } else {
                    let (input, output) = (&input[..read * len], &mut output[..written * len]);
                    self.on_host(flow, Some(input), output).await?;
                }
                for (run, at) in runs(fetched, Side::Output) {
                    self.checked(operands.deliver(run, staging, at))?;
                }
                self.checked(staging.submit())?;
            }
        }
        Ok(())
    }
}
