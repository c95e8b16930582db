//! What an algorithm can do with memory on the host or on a device: expose, open, read and reduce it.
//!
//! A peer may have freed what it exposed. So reads count only once every rank has [confirmed](Collective::confirm_reads).

use std::{io, ops::Range};

use rankwire_base::checksum;
use rankwire_transport_api::{
    device::{DeviceRange, DeviceStream, Fold, NicBuffer, Transfers, Workspace},
    remote::{Exposed, RemoteKey, RemoteMemory},
};

use crate::{
    Collective, Outcome, Reduction,
    inline::Total,
    kernel::{ElementType, Operator},
};

/// Bytes that an algorithm reads.
#[derive(Clone, Copy)]
pub(crate) enum Slice<'a> {
    Host(&'a [u8]),
    /// With the key that opens them, and their offset in what it opens.
    Device(DeviceRange, &'a RemoteKey, usize),
}

/// Bytes that it writes.
pub(crate) enum SliceMut<'a> {
    Host(&'a mut [u8]),
    Device(DeviceRange),
}

/// Bytes that a peer has exposed.
pub(crate) enum Remote {
    Host(Box<dyn RemoteMemory>),
    Device(DeviceRange),
}

/// What works on a call's device memory. All of it goes on one stream, and so keeps its order.
pub(crate) struct Device<'a> {
    pub workspace: &'a mut dyn Workspace,
    /// If some ranks are linked by NICs.
    pub nics: Option<Nics>,
    /// For partial results, and for operands that have to be checked.
    pub spare: DeviceRange,
}

/// The bounce buffers that NICs read and write.
pub(crate) struct Nics {
    /// Holds every [`Slice::Device`] of the call.
    pub exposed: NicBuffer,
    /// Has room for all that one swap of keys opens.
    pub landing: NicBuffer,
    /// Whether a read that fails is made up for through the host.
    pub insists: bool,
}

/// `None` for a call on host memory.
pub(crate) type Memory<'a, 'b> = Option<&'a mut Device<'b>>;

pub(crate) fn device<'a, 'b>(memory: &'a mut Memory<'_, 'b>) -> &'a mut Device<'b> {
    memory.as_mut().expect("device memory comes with its device")
}

impl Slice<'_> {
    /// Nothing, if it is on the host.
    pub fn range(self) -> DeviceRange {
        if let Self::Device(range, ..) = self { range } else { DeviceRange::EMPTY }
    }

    pub fn len(self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(range, ..) => range.len(),
        }
    }

    pub fn part(self, run: Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(&bytes[run]),
            Self::Device(range, key, offset) => {
                Self::Device(range.part(run.clone()), key, offset + run.start)
            }
        }
    }

    pub async fn checksum(self, memory: &mut Memory<'_, '_>) -> io::Result<u64> {
        match self {
            Self::Host(bytes) => Ok(checksum(bytes)),
            Self::Device(range, ..) => device(memory).checksum(range).await,
        }
    }
}

impl SliceMut<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(range) => range.len(),
        }
    }

    pub fn part(&mut self, run: Range<usize>) -> SliceMut<'_> {
        match self {
            Self::Host(bytes) => SliceMut::Host(&mut bytes[run]),
            Self::Device(range) => SliceMut::Device(range.part(run)),
        }
    }

    /// Fills it from `offset` in a peer's memory, or starts to. Returns whether that can be read.
    pub fn read(
        &mut self,
        from: Option<&Remote>,
        offset: usize,
        memory: &mut Memory<'_, '_>,
    ) -> io::Result<bool> {
        match (self, from) {
            (Self::Host(bytes), Some(Remote::Host(remote))) => {
                Ok(remote.read(offset, bytes).is_ok())
            }
            (Self::Device(to), Some(Remote::Device(from))) => {
                device(memory).copy(*to, from.part(offset..offset + to.len())).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    pub async fn checksum(&self, memory: &mut Memory<'_, '_>) -> io::Result<u64> {
        match self {
            Self::Host(bytes) => Ok(checksum(bytes)),
            Self::Device(range) => device(memory).checksum(*range).await,
        }
    }
}

impl Device<'_> {
    /// Starts a copy.
    pub fn copy(&mut self, to: DeviceRange, from: DeviceRange) -> io::Result<()> {
        self.workspace.copy(DeviceStream::Work, to, from)?;
        self.workspace.submit()
    }

    pub async fn checksum(&mut self, range: DeviceRange) -> io::Result<u64> {
        Box::pin(Transfers { workspace: self.workspace, verify: true }.checksum(&[range])).await
    }

    /// Starts to reduce `sources` from left to right. Partial results go to the start of the spare memory.
    pub fn fold(
        &mut self,
        out: DeviceRange,
        sources: &[DeviceRange],
        reduction: Reduction<'_>,
    ) -> io::Result<()> {
        let (count, mut folded) = (out.len() / reduction.element_size(), 0);
        while folded < sources.len() {
            let end =
                sources.len().min(folded + self.workspace.most_sources() - usize::from(folded > 0));
            let (partials, finishes) =
                (|| self.spare.part(0..reduction.widened(out.len())), end == sources.len());
            let sources = &[(folded > 0).then(partials).as_slice(), &sources[folded..end]].concat();
            let out = if finishes { out } else { partials() };
            self.workspace.fold(Fold { out, sources, count, resumes: folded, finishes })?;
            folded = end;
        }
        self.workspace.submit()
    }
}

impl Collective {
    /// Turns a failure of this rank's device into that of the call.
    pub(crate) fn checked<T>(&self, outcome: io::Result<T>) -> Outcome<T> {
        outcome.map_err(|error| self.call.group().engine().devices().failure(&error).into())
    }

    /// Waits for the reads and reductions that were started.
    pub(crate) async fn finish(&mut self, memory: &mut Memory<'_, '_>) -> Outcome {
        let Some(device) = memory else { return Ok(()) };
        let finished = device.workspace.finish().await;
        self.checked(finished)
    }

    /// Exposes `own(peer)` to each peer, and opens the `wanted(peer)` bytes that it exposes in return.
    ///
    /// The result is by rank, with `None` where nothing is wanted or nothing could be opened.
    pub(crate) async fn swap_keys<'a>(
        &mut self,
        own: impl Fn(usize) -> Slice<'a>,
        wanted: impl Fn(usize) -> usize,
        memory: &mut Memory<'_, '_>,
    ) -> Outcome<Vec<Option<Remote>>> {
        for peer in self.others().filter(|&peer| own(peer).len() > 0) {
            let (key, offset) = match own(peer) {
                Slice::Host(bytes) => {
                    (self.call.group().expose(peer, Exposed::Bytes(bytes)).await, 0)
                }
                Slice::Device(_, key, offset) => {
                    let (engine, peer) =
                        (self.call.group().engine(), self.call.group().members()[peer]);
                    match &device(memory).nics {
                        Some(nics) if engine.has_nics_to(peer).await => {
                            (engine.expose_to_nics(peer, &nics.exposed).await, offset)
                        }
                        _ => (Some(*key), offset),
                    }
                }
            };
            let key = key.as_ref().map_or(&[][..], RemoteKey::as_bytes);
            self.call
                .send_parts(peer, &((offset as u64) << 8 | key.len() as u64).to_le_bytes(), key)
                .await?;
        }
        let mut opened: Vec<_> = (0..self.call.size()).map(|_| None).collect();
        let mut far = Vec::new();
        for peer in self.others().filter(|&peer| wanted(peer) > 0) {
            let (mut word, mut key) = ([0; 8], [0; 256]);
            self.call.receive(peer, &mut word).await?;
            let (key, offset) =
                (&mut key[..word[0].into()], (u64::from_le_bytes(word) >> 8) as usize);
            self.call.receive(peer, key).await?;
            let Some(key) = RemoteKey::from_bytes(key) else { continue };
            let (group, end) = (self.call.group(), offset + wanted(peer));
            opened[peer] = match memory {
                None => group.open(peer, &key, end).await.map(Remote::Host),
                Some(_) if key.is_for_nic() => {
                    far.push((peer, key, offset));
                    continue;
                }
                Some(device) => {
                    let (devices, peer) = (group.engine().devices(), group.members()[peer]);
                    let all = Box::pin(devices.open(device.workspace, peer, key, end)).await;
                    all.map(|all| Remote::Device(all.part(offset..end)))
                }
            };
        }
        if let Some(device) = memory.as_mut().filter(|device| device.nics.is_some()) {
            let (rank, size) = self.place();
            let lens = Vec::from_iter((0..size).map(|it| if it == rank { 0 } else { wanted(it) }));
            let own = Vec::from_iter((0..size).map(own));
            Box::pin(self.land(device, &far, (&own, &lens), &mut opened)).await?;
        }
        Ok(opened)
    }

    /// The greatest of the ranks' values. It is a barrier too.
    pub(crate) async fn greatest(&mut self, mut value: u64) -> Outcome<u64> {
        let reduction =
            Reduction::builtin(Operator::Max, ElementType::U64).expect("Max applies to integers");
        let rank = self.call.rank();
        self.preflight(&mut Total::new(bytemuck::bytes_of_mut(&mut value), reduction, rank))
            .await?;
        Ok(value)
    }

    /// Waits until every rank has done its reads, and returns whether they all could.
    pub(crate) async fn all_could_read(&mut self, could: bool) -> Outcome<bool> {
        Ok(self.greatest((!could).into()).await? == 0)
    }

    /// Shows that every rank still held its memory after all had done reading.
    ///
    /// A future that was dropped or forgotten in between never gets here, and its peers fail or wait.
    pub(crate) async fn confirm_reads(&mut self) -> Outcome {
        self.barrier().await
    }
}
