//! The collectives whose blocks differ in length, with counts that the caller gives.
//!
//! Where every rank has all the counts, their fingerprint stands for the length in the description, and a short
//! payload piggybacks as ever. Otherwise a [summary] of them does, and the payload follows.

mod summary;

use std::ops::Range;

use rankwire_transport_api::copy::FillFrom;

use crate::{
    Collective, Flow, Layout, Operands, Outcome,
    description::pair_of_counts,
    inline::{Blocks, Swap},
    select::Task,
    split,
};

fn total(blocks: &[Range<usize>]) -> usize {
    blocks.last().map_or(0, |last| last.end)
}

impl Collective {
    /// Runs `flow` on the blocks of `layout`. Without an `input`, those that are read lie in the output.
    #[inline]
    pub async fn counted(
        &mut self,
        flow: Flow<'_>,
        layout: &mut Layout,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Outcome {
        let piggybacks = self.describe_counts(flow, layout);
        if let (true, Flow::Alltoall, Some(input)) = (piggybacks, flow, input) {
            let (own, other) = (self.call.rank(), 1 - self.call.rank());
            output[layout.written[own].clone()].fill_from(&input[layout.read[own].clone()]);
            let (outgoing, incoming) =
                (&input[layout.read[other].clone()], &mut output[layout.written[other].clone()]);
            return self.preflight(&mut Swap { outgoing, incoming }).await;
        }
        let outcome = Box::pin(self.counted_any(flow, layout, (input, output), piggybacks)).await;
        self.showing_counts(outcome, layout)
    }

    async fn counted_any(
        &mut self,
        flow: Flow<'_>,
        layout: &mut Layout,
        (input, output): (Option<&[u8]>, &mut [u8]),
        piggybacks: bool,
    ) -> Outcome {
        let (rank, size) = self.place();
        let overflow = self.overflow_of(flow.reduction());
        let flow = flow.noting(overflow.as_deref());
        match (flow, input) {
            _ if !piggybacks => {}
            (Flow::ReduceScatter(reduction), Some(input)) => {
                let all = self.total(input, reduction).await?;
                let Range { start, end } = layout.read[rank];
                let own = &all[reduction.widened(start)..reduction.widened(end)];
                reduction.finish(output, Some(own.into()), size);
                return Ok(());
            }
            _ => {
                input
                    .into_iter()
                    .for_each(|input| output[layout.written[rank].clone()].fill_from(input));
                let start = |rank: usize| total(&layout.written[..rank]);
                return self.preflight(&mut Blocks { bytes: output, start }).await;
            }
        }
        if self.agree_on_counts(flow, layout, false).await? {
            return self.in_stages(flow, Operands::on_host(input, output).cut_by(layout)).await;
        }
        let inputs = Vec::from_iter(
            input.into_iter().flat_map(|input| layout.read.iter().map(|it| &input[it.clone()])),
        );
        let outputs = split::slices(output, layout.written.iter().map(Range::len));
        self.move_blocks(flow, inputs, outputs, layout.longest).await
    }

    /// Returns whether the payload piggybacks on the preflight.
    #[inline]
    pub(crate) fn describe_counts(&mut self, flow: Flow<'_>, layout: &Layout) -> bool {
        let (rank, size) = self.place();
        // Where only some ranks have the counts, the summary compares them.
        let is_common = matches!(flow, Flow::Allgather | Flow::ReduceScatter(_));
        self.describe(flow, if is_common { layout.fingerprint as usize } else { 0 });
        match flow {
            Flow::Allgather => self.piggybacks(Task::Allgather, total(&layout.written), None),
            Flow::ReduceScatter(reduction) => {
                self.piggybacks(Task::ReduceScatter, total(&layout.read), Some(reduction))
            }
            Flow::Alltoall if size == 2 => {
                let mut lens = [layout.read[1 - rank].len(), layout.written[1 - rank].len()];
                lens.swap(0, rank);
                let is_sound = layout.read[rank].len() == layout.written[rank].len();
                self.description.len =
                    pair_of_counts(is_sound.then(|| lens.map(|len| len / layout.element)), rank);
                is_sound && self.piggybacks(Task::Alltoall, 2 * lens[0].max(lens[1]), None)
            }
            _ => false,
        }
    }

    /// The preflight has only fingerprints to show.
    pub(crate) fn showing_counts(&mut self, outcome: Outcome, layout: &Layout) -> Outcome {
        outcome.map_err(|mut cause| {
            if std::mem::take(&mut self.has_other_counts) {
                let who = self.call.group().describe(self.call.rank());
                cause.message += &format!(". On {who} the counts are {}", layout.describe());
            }
            cause
        })
    }
}
