//! Where the bytes of a send come from.

use std::io;

use rankwire_base::{block_on, checksum};
use rankwire_transport_api::{
    device::{DeviceBuffer, DeviceRange, DeviceStream, Transfers, Workspace},
    remote::RemoteKey,
};

use crate::{
    engine::Engine,
    matching::message::{RemoteRange, Storage},
    verified,
};

/// Up to this length, staging is quicker than the round trips of a rendezvous.
const STAGED_AT_ONCE: usize = 64 << 10;
const STAGED_CHUNK: usize = 1 << 20;
/// The program's device memory is never exposed. A peer reads copies, in two bounce buffers of this length.
const BOUNCED_PART: usize = 8 << 20;

pub(super) enum Source<'a> {
    Host(&'a [u8]),
    Device(Box<OnDevice<'a>>),
}

pub(super) struct OnDevice<'a> {
    buffer: &'a dyn DeviceBuffer,
    workspace: Box<dyn Workspace>,
    verify: bool,
    bounce: Option<(DeviceRange, RemoteKey)>,
}

impl<'a> Source<'a> {
    pub async fn on_device(buffer: &'a dyn DeviceBuffer, verify: bool) -> io::Result<Self> {
        let workspace = buffer.lease().await?;
        Ok(Self::Device(Box::new(OnDevice { buffer, workspace, verify, bounce: None })))
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(device) => device.buffer.range().len(),
        }
    }

    /// The first part for a peer's device to read, if that pays. Host memory is exposed by its link.
    pub async fn first_part(
        &mut self,
        engine: &Engine,
        peer: usize,
    ) -> io::Result<Option<RemoteRange>> {
        let (len, paths) = (self.len(), engine.devices());
        let Self::Device(device) = self else { return Ok(None) };
        let by_nics = len > STAGED_AT_ONCE && engine.has_nics_to(peer).await;
        if len <= STAGED_AT_ONCE || !by_nics && paths.obstacle(peer).is_some() {
            return Ok(None);
        }

        let needed = len.min(2 * BOUNCED_PART);
        let reserved = device.workspace.reserve_bounce_buffer(needed, needed).await;
        device.bounce = reserved
            .inspect_err(|error| paths.warn_of_staging(engine.rank(), peer, &error.to_string()))
            .ok();
        if let Some((bounce, _)) = device.bounce.take_if(|_| by_nics)
            && let Some(buffer) = paths.note_nics(peer, device.workspace.for_nic(bounce).await)
        {
            device.bounce = engine.expose_to_nics(peer, &buffer).await.map(|key| (bounce, key));
        }
        device.load_part(0)?;
        self.part(0).await
    }

    /// The part from `start` on, now that the receiver has read all before it.
    pub async fn part(&mut self, start: usize) -> io::Result<Option<RemoteRange>> {
        let len = self.len();
        let Self::Device(device) = self else { return Ok(None) };
        let Some((_, key)) = device.bounce else { return Ok(None) };
        device.workspace.finish().await?;
        device.load_part(start + BOUNCED_PART)?;
        Ok(Some(RemoteRange {
            range: start..len.min(start + BOUNCED_PART),
            key,
            offset: start % (2 * BOUNCED_PART),
        }))
    }

    /// The next bytes to send, in host memory. They follow those of the call before.
    pub async fn bytes_from(&mut self, start: usize) -> io::Result<&[u8]> {
        match self {
            Self::Host(bytes) => Ok(&bytes[start..]),
            Self::Device(device) => Box::pin(device.stage(start)).await,
        }
    }

    /// The sums by which a receiver checks what it has read in place.
    pub async fn checksums(&mut self) -> io::Result<Vec<u64>> {
        let mut sums = Vec::new();
        for chunk in verified::chunks_of(self.len()) {
            sums.push(match self {
                Self::Host(bytes) => checksum(&bytes[chunk]),
                Self::Device(device) => {
                    let chunk = device.buffer.range().part(chunk);
                    Box::pin(device.transfers().checksum(&[chunk])).await?
                }
            });
        }
        Ok(sums)
    }

    /// A copy that outlives the call, unless there is no memory or the device fails.
    pub fn copy(&mut self) -> Option<Vec<u8>> {
        let mut copy = Vec::<u8>::with_len(self.len())?;
        match self {
            Self::Host(bytes) => copy.copy_from_slice(bytes),
            Self::Device(device) => {
                block_on(device.workspace.read(&mut copy, device.buffer.range())).ok()?
            }
        }
        Some(copy)
    }
}

impl OnDevice<'_> {
    fn transfers(&mut self) -> Transfers<'_> {
        Transfers { workspace: &mut *self.workspace, verify: self.verify }
    }

    fn run(&self, start: usize, len: usize) -> DeviceRange {
        let all = self.buffer.range();
        all.part(all.len().min(start)..all.len().min(start + len))
    }

    /// Starts to copy a part to its bounce buffer, while the one before it is read.
    fn load_part(&mut self, start: usize) -> io::Result<()> {
        let (part, offset) = (self.run(start, BOUNCED_PART), start % (2 * BOUNCED_PART));
        if let Some((bounce, _)) = self.bounce.filter(|_| !part.is_empty()) {
            let slot = bounce.part(offset..offset + part.len());
            self.workspace.copy(DeviceStream::Out, slot, part)?;
        }
        self.workspace.submit()
    }

    /// One chunk comes from the device while the one before it is sent.
    async fn stage(&mut self, start: usize) -> io::Result<&[u8]> {
        let slot = |start: usize| start % (2 * STAGED_CHUNK);
        let [chunk, next] =
            [start, start + STAGED_CHUNK].map(|start| self.run(start, STAGED_CHUNK));
        let staged = slot(start)..slot(start) + chunk.len();
        if start == 0 {
            self.workspace.reserve_staging(chunk.len() + next.len()).await?;
            self.workspace.download(DeviceStream::Out, 0, chunk)?;
        }
        self.workspace.finish().await?;
        if self.verify {
            let sum = checksum(self.workspace.staging(staged.clone()));
            self.transfers().compare(chunk, sum, start).await?;
        }
        self.workspace.download(DeviceStream::Out, slot(start + STAGED_CHUNK), next)?;
        self.workspace.submit()?;
        Ok(self.workspace.staging(staged))
    }
}
