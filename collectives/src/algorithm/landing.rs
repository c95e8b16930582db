//! Bringing what peers' devices have exposed to this rank's, where it cannot be mapped.

use rankwire_core::{engine::NicRead, group::Outcome};
use rankwire_transport_api::{device::Transfers, remote::RemoteKey};

use super::memory::{Device, Remote, Slice};
use crate::{Algorithm, Collective, scratch::Scratch};

/// Kernels are fastest on aligned memory.
pub(crate) const ALIGNMENT: usize = 256;

impl Collective {
    /// Reads the `far` peers, each by its key from its offset on, and adds the copies to those that are `opened`.
    /// By peer, `own` is what this rank has exposed, and `lens` what it wants.
    pub(super) async fn land(
        &mut self,
        device: &mut Device<'_>,
        far: &[(usize, RemoteKey, usize)],
        (own, lens): (&[Slice<'_>], &[usize]),
        opened: &mut [Option<Remote>],
    ) -> Outcome {
        let Device { workspace, nics: Some(nics), .. } = device else { return Ok(()) };
        let group = self.call.group().clone();
        let place = |peer: usize| {
            let start: usize = lens[..peer].iter().map(|len| len.next_multiple_of(ALIGNMENT)).sum();
            start..start + lens[peer]
        };
        let reads = far.iter().map(|&(peer, key, offset)| NicRead {
            peer: group.members()[peer],
            key,
            offset,
            to: place(peer),
        });
        if group.engine().read_by_nics(*workspace, &nics.landing, &Vec::from_iter(reads)).await {
            far.iter().for_each(|&(peer, ..)| {
                opened[peer] = Some(Remote::Device(nics.landing.range.part(place(peer))))
            });
        }
        let could = opened.iter().zip(lens).all(|(opened, &len)| opened.is_some() || len == 0);
        if !nics.insists || self.all_could_read(could).await? {
            return Ok(());
        }

        // Some NIC has failed, and the inputs may be overwritten by now.
        let fresh = async {
            let (range, _) = workspace
                .reserve_bounce_buffer(nics.landing.range.len(), nics.landing.range.len())
                .await?;
            workspace.for_nic(range).await
        };
        // What it was reading may yet land.
        nics.landing = self.checked(fresh.await)?;
        let mut transfers = Transfers { workspace: *workspace, verify: self.verifies() };
        let len_for = |peer: usize| if peer == group.rank() { 0 } else { own[peer].len() };
        let mut outgoing = Vec::from_iter((0..own.len()).map(len_for).map(Scratch::new));
        for peer in self.others() {
            self.checked(transfers.read(&mut outgoing[peer], own[peer].range()).await)?;
        }
        let mut incoming = Vec::from_iter(lens.iter().map(|&len| Scratch::new(len)));
        let sent = Vec::from_iter(outgoing.iter().map(|it| &it[..]));
        let mut received = Vec::from_iter(incoming.iter_mut().map(|it| &mut it[..]));
        self.exchange(&sent, &mut received, Algorithm::Pairwise).await?;
        for peer in self.others().filter(|&peer| lens[peer] > 0) {
            let landed = nics.landing.range.part(place(peer));
            self.checked(transfers.write(landed, &incoming[peer]).await)?;
            opened[peer] = Some(Remote::Device(landed));
        }
        Ok(())
    }
}
