//! Reading a peer's device memory through NICs, into a *landing* buffer on this rank's device.

use std::{io, ops::Range};

use futures_util::future::join_all;
use rankwire_transport_api::{
    device::{NicBuffer, Workspace},
    remote::{RemoteKey, RemoteMemory},
};

use super::Engine;

/// Bytes of a peer's device to read.
pub struct NicRead {
    /// Its world rank.
    pub peer: usize,
    /// What it has [exposed](Engine::expose_to_nics).
    pub key: RemoteKey,
    /// Where they start in that.
    pub offset: usize,
    /// Where they go in the landing buffer.
    pub to: Range<usize>,
}

impl Engine {
    /// Whether device data is to go between this rank and `peer` through NICs. This connects if need be.
    pub async fn has_nics_to(&self, peer: usize) -> bool {
        self.devices().is_allowed()
            && self.with_link(peer, |link| link.has_nics()).await == Some(true)
    }

    /// Lets the NICs of `peer` read `buffer`, if they can.
    pub async fn expose_to_nics(&self, peer: usize, buffer: &NicBuffer) -> Option<RemoteKey> {
        let key = self.with_link(peer, |link| link.expose_device(buffer)).await?;
        self.devices().note_nics(peer, key)
    }

    /// Returns whether all `reads` have landed. The workspace must not be at work on `landing`.
    pub async fn read_by_nics(
        &self,
        workspace: &mut dyn Workspace,
        landing: &NicBuffer,
        reads: &[NicRead],
    ) -> bool {
        let (paths, mut opened) = (self.devices(), Vec::new());
        for NicRead { peer, key, offset, to } in reads {
            let remote = self.with_link(*peer, |link| link.open(key, offset + to.len())).await;
            let Some(remote) = remote.and_then(|remote| paths.note_nics(*peer, remote)) else {
                return false;
            };
            let known = paths.proofs.lock().get(peer).copied();
            let proof = match known {
                Some(is_right) => Ok(is_right),
                None => prove(workspace, landing, &*remote)
                    .await
                    .inspect(|&is_right| _ = paths.proofs.lock().insert(*peer, is_right)),
            };
            let wrong = "NICs read its device, but the bytes arrive wrong. Check the IOMMU and PCIe ACS settings";
            let proof = proof
                .and_then(|is_right| if is_right { Ok(()) } else { Err(io::Error::other(wrong)) });
            if paths.note_nics(*peer, proof).is_none() {
                return false;
            }
            opened.push(remote);
        }
        let getting = opened
            .iter()
            .zip(reads)
            .map(|(remote, read)| remote.get_to_device(read.offset, landing, read.to.clone()));
        let outcomes = join_all(getting).await;
        let flushed = if reads.is_empty() { Ok(()) } else { workspace.flush().await };
        let failed_flush =
            || flushed.as_ref().copied().map_err(|error| io::Error::other(error.to_string()));
        let landed = reads.iter().zip(outcomes).filter_map(|(read, outcome)| {
            paths
                .note_nics(read.peer, outcome.and_then(|()| failed_flush()))
                .map(|()| paths.note_read_by_nics(read.peer))
        });
        landed.count() == reads.len()
    }
}

/// Whether every NIC brings the random number of the peer's memory to where the device sees it.
async fn prove(
    workspace: &mut dyn Workspace,
    landing: &NicBuffer,
    remote: &dyn RemoteMemory,
) -> io::Result<bool> {
    let mut found = [0u64; 8];
    let words = landing.range.part(0..size_of_val(&found));
    workspace.write(words, bytemuck::bytes_of(&found)).await?;
    let expected = remote.get_proofs(landing).await?;
    workspace.flush().await?;
    workspace.read(bytemuck::bytes_of_mut(&mut found), words).await?;
    Ok(!expected.is_empty() && found.starts_with(&expected))
}
