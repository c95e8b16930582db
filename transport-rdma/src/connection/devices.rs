//! Reading a peer's GPU into this rank's, over the rails that are nearest to the two.

use std::{io, ops::Range, sync::Arc};

use bytemuck::{Pod, Zeroable};
use rankwire_transport_api::device::{DeviceBlock, NicBuffer};

use super::{
    Connection,
    transfer::{Landing, Transfer},
};
use crate::{locality, nic::Verb, pairing::MOST_RAILS, ring::RemoteAddress};

/// What one rail reads at a time.
const STRIPE: usize = 1 << 20;

/// It has the length of a key [for a NIC](rankwire_transport_api::remote::RemoteKey::is_for_nic).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DeviceKey {
    /// Where the block starts.
    place: RemoteAddress,
    /// The buffer in it.
    offset: u64,
    pub len: u64,
    pub proof: u64,
    /// The rails that it has keys for, as a mask.
    rails: u64,
    unused: u64,
}

impl Connection {
    /// The rails nearest to the device of `block`, as a mask.
    fn nearest_rails(&mut self, block: &DeviceBlock) -> u8 {
        if let Some(&(_, mask)) = self.nearest.iter().find(|(known, _)| *known == block.pci_address)
        {
            return mask;
        }
        let nics = self.ports.iter().map(|ports| ports.ports[0].pci.as_deref());
        let nearest = locality::nearest(locality::pci_folder(&block.pci_address).as_deref(), nics);
        let mask =
            nearest.into_iter().rev().fold(0, |mask, is_nearest| mask << 1 | u8::from(is_nearest));
        self.nearest.push((block.pci_address.clone(), mask));
        mask
    }

    fn among(&self, rails: u8) -> impl Iterator<Item = usize> + use<> {
        (0..self.ports.len()).filter(move |index| rails & 1 << index != 0)
    }

    pub fn expose_device(
        &mut self,
        NicBuffer { block, range, .. }: &NicBuffer,
    ) -> io::Result<DeviceKey> {
        let (rails, mut place) = (self.nearest_rails(block), RemoteAddress::default());
        for index in self.among(rails) {
            let registration = self.ports[index].adapter.register_block(block)?;
            (place.keys[index], place.address) =
                (registration.remote_key, block.range.address() - registration.origin);
        }
        let offset = range.address() - block.range.address();
        Ok(DeviceKey {
            place,
            offset,
            len: range.len() as u64,
            proof: block.proof,
            rails: rails.into(),
            unused: 0,
        })
    }

    /// The reads that fill `to` from an offset. Without one, each rail that works reads the proof to a word of its own.
    pub fn device_reads(
        &mut self,
        key: &DeviceKey,
        landing: &NicBuffer,
        from: Option<(usize, Range<usize>)>,
    ) -> io::Result<Vec<Transfer>> {
        let near_both = key.rails as u8 & self.nearest_rails(&landing.block);
        let (rails, mut keys) =
            (if near_both == 0 { key.rails as u8 } else { near_both }, [0; MOST_RAILS]);
        for index in self.among(rails) {
            keys[index] = self.ports[index].adapter.register_block(&landing.block)?.local_key;
        }
        let read = |rails: u8, offset: u64, to: Range<usize>| {
            let place =
                RemoteAddress { address: key.place.address.wrapping_add(offset), ..key.place };
            let address = landing.range.part(to.clone()).address();
            let landing = Some(Arc::new(Landing {
                address,
                keys,
                _lease: landing.lease.clone(),
                is_abandoned: false.into(),
            }));
            Transfer { rails, landing, ..Transfer::new(Verb::Read, place, to.len()) }
        };
        let usable = self.usable_rails().map(|(index, _)| index);
        let usable = Vec::from_iter(usable.filter(|index| rails & 1 << index != 0));
        Ok(match from {
            _ if usable.is_empty() => return Err(io::Error::other("no RDMA port reaches it")),
            None => usable
                .iter()
                .zip((0..).step_by(8))
                .map(|(index, at)| read(1 << index, 0, at..at + 8))
                .collect(),
            Some((offset, to)) => {
                let stripe =
                    to.len().div_ceil(usable.len()).next_multiple_of(4096).clamp(4096, STRIPE);
                let stripes =
                    to.clone().step_by(stripe).map(|start| start..to.end.min(start + stripe));
                stripes
                    .map(|run| {
                        read(rails, key.offset + (offset + run.start - to.start) as u64, run)
                    })
                    .collect()
            }
        })
    }
}
