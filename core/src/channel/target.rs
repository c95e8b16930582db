//! Where the bytes of a receive go.

use std::{any::Any, collections::VecDeque, io, mem, ops::Range};

use rankwire_base::{block_on, checksum};
use rankwire_transport_api::{
    copy::FillFrom,
    device::{DeviceBuffer, DeviceRange, DeviceStream, NicBuffer, Transfers, Workspace},
};

use crate::{
    engine::{Engine, NicRead},
    matching::message::{RemoteRange, Storage},
};

const MOST_STAGED: usize = 4 << 20;

/// Room for one message.
pub trait ReceiveBuffer: Send {
    /// Makes room for a message of `len` bytes, or says why there is none.
    fn prepare(&mut self, len: usize) -> Result<(), String>;

    /// The room, at least as long as was last prepared. On a device there are no such bytes.
    fn bytes(&mut self) -> &mut [u8];

    /// Tells it that `len` bytes were written for a message that was then given up.
    fn mark_overwritten(&mut self, _len: usize) {}

    /// Gives its memory away, if that is its own.
    fn release(&mut self) -> Option<Box<dyn Storage>> {
        None
    }

    /// Takes memory that was released in place of a `prepare`, if it is of the right type.
    fn adopt(&mut self, storage: Box<dyn Storage>) -> Result<(), Box<dyn Storage>> {
        Err(storage)
    }
}

impl<S: Storage + Default> ReceiveBuffer for S {
    #[inline]
    fn prepare(&mut self, len: usize) -> Result<(), String> {
        *self =
            S::with_len(len).ok_or_else(|| format!("there is no memory for its {len} bytes"))?;
        Ok(())
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        self.room()
    }

    fn release(&mut self) -> Option<Box<dyn Storage>> {
        Some(Box::new(mem::take(self)))
    }

    fn adopt(&mut self, mut storage: Box<dyn Storage>) -> Result<(), Box<dyn Storage>> {
        match (&mut *storage as &mut dyn Any).downcast_mut() {
            Some(same) => mem::swap(self, same),
            None => return Err(storage),
        }
        Ok(())
    }
}

/// What a receive makes of a message.
pub trait Destination: Send {
    /// What the receive returns.
    type Output;

    /// Where the bytes go. For a device buffer, it only judges their length.
    fn room(&mut self) -> &mut impl ReceiveBuffer;

    /// Turns the `len` bytes that have arrived into the output. No lock is held.
    ///
    /// An error says why they are not of the receiver's type.
    fn finish(&mut self, len: usize) -> Result<Self::Output, String>;
}

/// A receive's buffer on a device.
pub(super) struct DeviceTarget<'a> {
    buffer: &'a dyn DeviceBuffer,
    workspace: Box<dyn Workspace>,
    verify: bool,
    /// The pinned memory's length, and how much of it unfinished uploads use.
    staging: usize,
    staged: usize,
    landing: Option<NicBuffer>,
}

impl<'a> DeviceTarget<'a> {
    pub async fn new(buffer: &'a dyn DeviceBuffer, verify: bool) -> io::Result<Self> {
        let workspace = buffer.lease().await?;
        Ok(Self { buffer, workspace, verify, staging: 0, staged: 0, landing: None })
    }

    /// Copies a part from the device of `peer`. Returns whether its key could be opened.
    pub async fn read(
        &mut self,
        engine: &Engine,
        peer: usize,
        part: &RemoteRange,
    ) -> io::Result<bool> {
        let from = part.offset..part.offset + part.range.len();
        let remote = match part.key.is_for_nic() {
            true => self.land(engine, peer, part).await,
            false => engine
                .devices()
                .open(&mut *self.workspace, peer, part.key, from.end)
                .await
                .map(|all| all.part(from)),
        };
        let Some(remote) = remote else { return Ok(false) };
        let local = self.buffer.range().part(part.range.clone());
        self.workspace.copy(DeviceStream::In, local, remote)?;
        self.finish().await.map(|()| true)
    }

    /// Has NICs bring a part to this device. They never write the program's memory, which it may free at any time.
    async fn land(
        &mut self,
        engine: &Engine,
        peer: usize,
        part: &RemoteRange,
    ) -> Option<DeviceRange> {
        let len = part.range.len();
        if self.landing.as_ref().is_none_or(|it| it.range.len() < len)
            && engine.devices().is_allowed()
        {
            let reserving = async {
                let (bounce, _) = self.workspace.reserve_bounce_buffer(len, len).await?;
                self.workspace.for_nic(bounce).await
            };
            self.landing = engine.devices().note_nics(peer, reserving.await);
        }
        let landing = self.landing.as_ref()?;
        let read = NicRead { peer, key: part.key, offset: part.offset, to: 0..len };
        let has_landed = engine.read_by_nics(&mut *self.workspace, landing, &[read]).await;
        has_landed.then(|| landing.range.part(0..len))
    }

    /// Starts to upload these runs, each at its offset. Those that follow one another go as one.
    ///
    /// The inner error is the offset of a run that did not arrive as it was sent.
    pub async fn write(&mut self, runs: Vec<(usize, &[u8])>) -> io::Result<Result<(), usize>> {
        if self.staging == 0 {
            let len = self.buffer.range().len().clamp(1, MOST_STAGED);
            self.workspace.reserve_staging(len).await?;
            self.staging = len;
        }
        let mut runs = runs
            .into_iter()
            .flat_map(|(offset, bytes)| {
                (offset..).step_by(MOST_STAGED).zip(bytes.chunks(MOST_STAGED))
            })
            .collect::<VecDeque<_>>();
        while let Some(&(start, first)) = runs.front() {
            if self.staged + first.len() > self.staging {
                self.finish().await?;
            }
            let (at, mut end) = (self.staged, start);
            while let Some((_, bytes)) = runs.pop_front_if(|(offset, bytes)| {
                *offset == end && self.staged + bytes.len() <= self.staging
            }) {
                self.workspace.staging(self.staged..self.staged + bytes.len()).fill_from(bytes);
                (self.staged, end) = (self.staged + bytes.len(), end + bytes.len());
            }
            self.workspace.upload(DeviceStream::In, self.buffer.range().part(start..end), at)?;
            self.workspace.submit()?;
            if self.verify
                && checksum(self.workspace.staging(at..self.staged))
                    != self.checksum(start..end).await?
            {
                return Ok(Err(start));
            }
        }
        Ok(Ok(()))
    }

    pub async fn finish(&mut self) -> io::Result<()> {
        self.workspace.finish().await?;
        self.staged = 0;
        Ok(())
    }

    pub async fn checksum(&mut self, range: Range<usize>) -> io::Result<u64> {
        let range = self.buffer.range().part(range);
        Transfers { workspace: &mut *self.workspace, verify: true }.checksum(&[range]).await
    }

    /// Reads the start of the buffer back, for a receive that is being dropped.
    pub fn rescue(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        let written = self.buffer.range().part(0..bytes.len());
        block_on(self.workspace.read(bytes, written))
    }
}
