//! The collectives on buffers, when some rank's buffers are on a device.
//!
//! There are no algorithms here. A call is cut into stages, and each stage is brought to where the
//! usual algorithms can reach it: device memory that the peers can [map](mapped), or else
//! [host memory](staged).

mod mapped;
mod operands;
mod reserving;
mod resident;
mod staged;

use rankwire_transport_api::BoxFuture;

use self::operands::Side;
use crate::{
    Algorithm, Collective, Flow, Layout, Operation, Outcome, Reduction,
    select::{Choice, LARGEST_INLINE, Task},
};

pub use self::operands::Operands;
impl Collective {
    /// Runs `flow` on buffers of which some are on a device. An unused one must be empty.
    pub fn on_device<'a>(
        &'a mut self,
        flow: Flow<'a>,
        operands: Operands<'a>,
    ) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let (input, output) = (operands.size(Side::Input), operands.size(Side::Output));
            let len = flow.described_len(input, output);
            // Where it has to visit the host anyway, a small payload takes the host's algorithms.
            let is_small = len.saturating_mul(self.call.size()).max(input) <= LARGEST_INLINE;
            let visits_host = !self.call.group().placement().one_host
                || matches!(flow.reduction(), Some(Reduction::Custom(_)));
            if is_small && visits_host {
                return self.through_host(flow, None, operands).await;
            }
            self.describe_operands(flow, &operands);
            if self.preflight_without_payload().await? {
                self.through_host(flow, None, operands).await
            } else {
                self.in_stages(flow, operands).await
            }
        })
    }

    /// Like [`counted`](Self::counted), on buffers of which some are on a device. An unused one must be empty.
    pub fn counted_on_device<'a>(
        &'a mut self,
        flow: Flow<'a>,
        layout: &'a mut Layout,
        operands: Operands<'a>,
    ) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            if self.describe_counts(flow, layout) {
                return match flow {
                    Flow::Alltoall => self.swap_through_host(layout, operands).await,
                    _ => self.through_host(flow, Some(layout), operands).await,
                };
            }
            self.overflow_of(flow.reduction());
            let agreed = self.agree_on_counts(flow, layout, true).await;
            self.showing_counts(agreed.map(drop), layout)?;
            self.in_stages(flow, operands.cut_by(layout)).await
        })
    }

    fn describe_operands(&mut self, flow: Flow<'_>, operands: &Operands<'_>) {
        let len = flow.described_len(operands.size(Side::Input), operands.size(Side::Output));
        self.describe(flow, len);
        if self.description.operation() == Some(Operation::AllreduceMany) {
            self.describe_parts(operands.regions(Side::Output).into_iter().map(|part| part.size()));
        }
    }

    /// What follows the preflight, on every rank of such a call.
    pub(crate) fn in_stages<'a>(
        &'a mut self,
        flow: Flow<'a>,
        mut operands: Operands<'a>,
    ) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let (size, longest) = (self.call.size(), operands.layout.map(|it| it.longest));
            let len = longest.unwrap_or(self.description.len as usize);
            let block = longest.unwrap_or(flow.block_len(len, size));
            let facts = self.facts(Task::OnDevices, len, flow.reduction());
            let overflow = self.overflow_of(flow.reduction());
            let flow = flow.noting(overflow.as_deref());
            let mut staging = self.staging_for(&operands).await?;
            self.meets_device = false;
            let mut choice = facts.choose();
            if choice.algorithm() == Algorithm::Direct
                && !self.on_mapped_devices(flow, block, &mut operands, &mut staging).await?
            {
                choice = Choice::staged();
            }
            if choice.algorithm() == Algorithm::Staged {
                self.staged(flow, block, &mut operands, &mut staging).await?;
            }
            choice.note(self.call.group(), &facts);
            Ok(())
        })
    }
}
