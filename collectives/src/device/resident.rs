//! Collectives that are enqueued on a stream. On one host the ranks' kernels run them by themselves, and the
//! host only checks the calls and looks out for failures.

use std::{future::poll_fn, task::Poll};

use rankwire_core::group::Outcome;
use rankwire_transport_api::device::{DeviceRange, MOST_RANKS_SCHEDULED, Part, Resident, Schedule};

use super::{Flow, Operands, operands::Side};
use crate::{
    Algorithm, Collective,
    algorithm::memory::{Device, Remote, Slice},
    select::{Choice, Task},
};

impl Collective {
    /// Whether the kernels can run `flow`, if their rings can be mapped. Ranks that make the same call agree on it.
    fn has_schedule(&self, flow: Flow<'_>) -> bool {
        self.plan.placement.one_host
            && self.call.size() <= MOST_RANKS_SCHEDULED
            && flow.reduction().is_none_or(|it| it.operator().is_some())
            && self.plan.tuning.algorithm != Some(Algorithm::Staged)
            && !self.verifies()
    }

    /// The names of the operator and the type that the call's kernel reduces with.
    pub fn kernel_names(&self, flow: Flow<'_>) -> Option<(&'static str, &'static str)> {
        Some((flow.reduction()?.operator()?.name(), self.description.number()?.name()))
    }

    /// What this rank's kernel does with each pair of an input and an output. An unused one must be empty.
    pub fn schedule(
        &self,
        flow: Flow<'_>,
        buffers: impl Iterator<Item = [DeviceRange; 2]>,
    ) -> Option<Schedule> {
        let ((rank, size), mut identity) = (self.place(), [0; 16]);
        let ([inputs, outputs], root) = (flow.blocks((rank, size)), flow.root().unwrap_or(0));
        flow.reduction().into_iter().for_each(|reduction| reduction.identity(&mut identity));
        let part = |[input, output]: [DeviceRange; 2]| Part {
            input,
            output: if outputs > 0 { output } else { DeviceRange::EMPTY },
            len: flow.block_len(flow.described_len(input.len(), output.len()), size),
        };
        let is_dealt = matches!(flow, Flow::ReduceScatter(_) | Flow::Scatter(_) | Flow::Alltoall);
        self.has_schedule(flow).then(|| Schedule {
            rank,
            size,
            inputs,
            most_inputs: if is_dealt { size } else { 1 },
            sources: match flow {
                _ if outputs == 0 => 0..0,
                Flow::Scan { inclusive, .. } => 0..rank + usize::from(inclusive),
                Flow::Broadcast(_) | Flow::Scatter(_) => root..root + 1,
                _ => 0..size,
            },
            index: if is_dealt { rank } else { 0 },
            is_shared_out: matches!(flow, Flow::Allreduce(_)),
            identity,
            chunk: self.plan.tuning.chunk,
            parts: buffers.map(part).collect(),
        })
    }

    /// The host's part in a call whose `resident` kernel was enqueued, with its schedule if it has one.
    pub async fn on_stream(
        &mut self,
        flow: Flow<'_>,
        operands: Operands<'_>,
        resident: &dyn Resident,
    ) -> Outcome {
        self.description.set_enqueued();
        if !self.has_schedule(flow) {
            return self.on_device(flow, operands).await;
        }
        self.describe_operands(flow, &operands);
        self.preflight_without_payload().await?;
        if !resident.is_mapped() && !self.map_rings(&operands, resident).await? {
            return self.in_stages(flow, operands).await;
        }
        let overflow = self.overflow_of(flow.reduction());
        let mut running = resident.run();
        let ending = poll_fn(|context| match running.as_mut().poll(context) {
            Poll::Pending => {
                self.call.check().err().map_or(Poll::Pending, |cause| Poll::Ready(Err(cause)))
            }
            Poll::Ready(outcome) => Poll::Ready(self.checked(outcome)),
        });
        let has_overflowed = ending.await?;
        overflow.inspect(|overflow| overflow.note(has_overflowed));
        let facts = self.facts(Task::OnDevices, operands.size(Side::Output), flow.reduction());
        Choice::resident().note(self.call.group(), &facts);
        // A kernel that was released goes on to the next call, whose bytes its peers would take for this one's.
        self.confirm_reads().await
    }

    /// Returns whether every rank has mapped every other's ring.
    async fn map_rings(
        &mut self,
        operands: &Operands<'_>,
        resident: &dyn Resident,
    ) -> Outcome<bool> {
        let mut workspace =
            self.checked(operands.lease().await)?.expect("the buffers are on a device");
        let (ring, key) = resident.ring();
        let mut device =
            Device { workspace: &mut *workspace, nics: None, spare: DeviceRange::EMPTY };
        let opened =
            self.swap_keys(|_| Slice::Device(ring, &key, 0), |_| 1, &mut Some(&mut device)).await?;
        let rings = opened.into_iter().enumerate().map(|(peer, opened)| match opened {
            Some(Remote::Device(ring)) => Some(ring),
            _ => (peer == self.call.rank()).then_some(ring),
        });
        let rings: Option<Vec<_>> = rings.collect();
        let all_could = self.all_could_read(rings.is_some()).await?;
        rings.filter(|_| all_could).inspect(|rings| resident.map(rings));
        Ok(all_could)
    }
}
