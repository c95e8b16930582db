//! How a rank's device reaches its peers', and the memory that the direct algorithm then needs.

use std::io;

use rankwire_transport_api::{device::DeviceRange, remote::RemoteKey};

use super::Flow;
use crate::{
    Collective,
    algorithm::{
        landing::ALIGNMENT,
        memory::{Device, Nics},
    },
    kernel::ElementType,
};

/// A rank's vote. The greatest holds for the group.
pub(super) enum Reach {
    Mappings,
    /// NICs for the pairs that are linked by them, and mappings for the others.
    Nics,
    Neither,
}

impl Collective {
    /// The world rank of one member, on another host if there is one.
    fn sample_peer(&self) -> Option<usize> {
        let group = self.call.group();
        let peers = || self.others().map(|peer| group.members()[peer]);
        peers()
            .find(|&peer| group.engine().devices().obstacle(peer).is_some())
            .or_else(|| peers().next())
    }

    /// It asks one link, so that a group without NICs does not link every pair to find that out.
    pub(super) async fn reach(&self) -> Reach {
        match self.sample_peer() {
            Some(peer) if self.call.group().engine().has_nics_to(peer).await => Reach::Nics,
            _ if self.plan.placement.one_host => Reach::Mappings,
            _ => Reach::Neither,
        }
    }

    /// Takes a bounce buffer of two halves, each of so many `blocks` and as long as is wanted, or the least that
    /// will do. Returns it with its key and a half's length, unless NICs cannot reach the device.
    pub(super) async fn reserve(
        &self,
        device: &mut Device<'_>,
        flow: Flow<'_>,
        ([wanted, least], blocks): ([usize; 2], usize),
        by_nics: bool,
    ) -> io::Result<Option<(DeviceRange, RemoteKey, usize)>> {
        let (workspace, size, engine) =
            (&mut *device.workspace, self.call.size(), self.call.group().engine());
        let (bounce, key) = workspace.reserve_bounce_buffer(2 * wanted, 2 * least).await?;
        let mut half = wanted.min(bounce.len() / 2);
        if let Some(peer) = self.sample_peer().filter(|_| by_nics) {
            let gaps = 2 * size * ALIGNMENT;
            let (landing, _) = workspace.reserve_bounce_buffer(half + gaps, least + gaps).await?;
            half = half.min(landing.len() - gaps);
            let nics = async {
                Ok(Nics {
                    exposed: workspace.for_nic(bounce).await?,
                    landing: workspace.for_nic(landing).await?,
                    insists: false,
                })
            };
            device.nics = engine.devices().note_nics(peer, nics.await);
            if device.nics.is_none() {
                return Ok(None);
            }
        }
        if let Some(reduction) = flow.reduction() {
            let element = self.description.number().map_or("", ElementType::name);
            workspace
                .choose_kernel(reduction.operator().map_or("", |it| it.name()), element)
                .await?;
            let is_shared_out = matches!(flow, Flow::Allreduce(_) | Flow::Reduce(..));
            let share =
                if is_shared_out { half / blocks / size + ALIGNMENT } else { half / blocks };
            // Partial results may be twice as long as elements, and each operand may need a copy.
            let spare = share
                * if self.verifies() {
                    2 + size
                } else {
                    2 * usize::from(size > workspace.most_sources())
                };
            if spare > 0 {
                device.spare = workspace.reserve_bounce_buffer(spare, spare).await?.0;
            }
        }
        Ok(Some((bounce, key, half)))
    }
}
