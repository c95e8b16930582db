//! A call's buffers, wherever they lie, and copies between them and the staging memory.

use std::{io, ops::Range};

use rankwire_transport_api::{
    copy::FillFrom,
    device::{DeviceBuffer, DeviceRange, DeviceStream, Region, RegionMut, Transfers, Workspace},
};
use smallvec::SmallVec;

use crate::{Collective, Layout, Outcome, scratch::Scratch};

/// The buffers of a collective.
pub struct Operands<'a> {
    /// `None` works in place.
    pub(super) input: Option<Region<'a>>,
    /// They count as one, end to end.
    pub(super) outputs: Vec<RegionMut<'a>>,
    /// `None` if all blocks have one length.
    pub(super) layout: Option<&'a Layout>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Input,
    Output,
}

/// Part of a range that lies in one buffer: the buffer's number, the range in it, and its offset.
type Run = (usize, Range<usize>, usize);

impl<'a> Operands<'a> {
    /// Reads `input`, and writes `output`. Without the former, it works in place.
    pub fn new(input: Option<Region<'a>>, output: RegionMut<'a>) -> Self {
        Self { input, outputs: vec![output], layout: None }
    }

    /// Reads and writes the concatenation of `buffers`.
    pub fn in_place(buffers: Vec<RegionMut<'a>>) -> Self {
        Self { input: None, outputs: buffers, layout: None }
    }

    pub(crate) fn on_host(input: Option<&'a [u8]>, output: &'a mut [u8]) -> Self {
        Self::new(input.map(Region::Host), RegionMut::Host(output))
    }

    pub(crate) fn cut_by(self, layout: &'a Layout) -> Self {
        Self { layout: Some(layout), ..self }
    }

    pub(super) fn regions(&self, side: Side) -> SmallVec<[Region<'_>; 1]> {
        match self.input.filter(|_| side == Side::Input) {
            Some(input) => [input].into(),
            None => self.outputs.iter().map(RegionMut::as_region).collect(),
        }
    }

    pub(super) fn size(&self, side: Side) -> usize {
        self.regions(side).into_iter().map(Region::size).sum()
    }

    fn all(&self) -> impl Iterator<Item = Region<'_>> {
        self.input.into_iter().chain(self.outputs.iter().map(RegionMut::as_region))
    }

    pub(super) fn are_all_on_device(&self) -> bool {
        self.all().all(|region| region.device().is_some() || region.size() == 0)
    }

    /// A workspace for the buffers that are on a device, if any are.
    pub(super) async fn lease(&self) -> io::Result<Option<Box<dyn Workspace>>> {
        let buffers: Vec<&dyn DeviceBuffer> = self.all().filter_map(Region::device).collect();
        let Some((first, others)) = buffers.split_first() else { return Ok(None) };
        let mut workspace = first.lease().await?;
        for other in others {
            workspace.adopt(*other).await?;
        }
        Ok(Some(workspace))
    }

    fn runs(&self, side: Side, range: Range<usize>) -> SmallVec<[Run; 1]> {
        let (mut runs, mut start) = (SmallVec::new(), 0);
        for (number, region) in self.regions(side).into_iter().enumerate() {
            let (from, to) = (range.start.max(start), range.end.min(start + region.size()));
            if from < to {
                runs.push((number, from - start..to - start, from - range.start));
            }
            start += region.size();
        }
        runs
    }

    /// The parts of `range` that are on the device, each with its offset in the range.
    pub(super) fn on_device(
        &self,
        side: Side,
        range: Range<usize>,
    ) -> SmallVec<[(DeviceRange, usize); 1]> {
        let regions = self.regions(side);
        let part = |(number, run, offset): Run| {
            Some((regions[number].device()?.range().part(run), offset))
        };
        self.runs(side, range).into_iter().filter_map(part).collect()
    }

    /// Starts a copy of that range of the input to the staging memory.
    pub(super) fn fetch(
        &self,
        range: Range<usize>,
        staging: &mut Staging,
        at: usize,
    ) -> io::Result<()> {
        let regions = self.regions(Side::Input);
        for (number, run, offset) in self.runs(Side::Input, range) {
            let staged = at + offset..at + offset + run.len();
            match regions[number] {
                Region::Host(bytes) => staging.bytes(staged).fill_from(&bytes[run]),
                Region::Device(buffer) => {
                    let from = buffer.range().part(run);
                    staging.workspace().download(DeviceStream::Out, staged.start, from)?
                }
            }
        }
        Ok(())
    }

    /// Starts a copy from the staging memory to that range of the output.
    pub(super) fn deliver(
        &mut self,
        range: Range<usize>,
        staging: &mut Staging,
        at: usize,
    ) -> io::Result<()> {
        for (number, run, offset) in self.runs(Side::Output, range) {
            let staged = at + offset..at + offset + run.len();
            match &mut self.outputs[number] {
                RegionMut::Host(bytes) => bytes[run].fill_from(staging.bytes(staged)),
                RegionMut::Device(buffer) => {
                    let to = buffer.range().part(run);
                    staging.workspace().upload(DeviceStream::In, to, staged.start)?
                }
            }
        }
        Ok(())
    }

    /// A copy in host memory of a range.
    pub(super) async fn read(
        &self,
        side: Side,
        range: Range<usize>,
        staging: &mut Staging,
    ) -> io::Result<Scratch> {
        let (regions, mut copy) = (self.regions(side), Scratch::new(range.len()));
        for (number, run, offset) in self.runs(side, range) {
            let to = &mut copy[offset..offset + run.len()];
            match regions[number] {
                Region::Host(bytes) => to.fill_from(&bytes[run]),
                Region::Device(buffer) => {
                    staging.transfers().read(to, buffer.range().part(run)).await?
                }
            }
        }
        Ok(copy)
    }

    /// Copies `bytes` to the output, from `start` on.
    pub(super) async fn write(
        &mut self,
        start: usize,
        bytes: &[u8],
        staging: &mut Staging,
    ) -> io::Result<()> {
        for (number, run, offset) in self.runs(Side::Output, start..start + bytes.len()) {
            let from = &bytes[offset..offset + run.len()];
            match &mut self.outputs[number] {
                RegionMut::Host(bytes) => bytes[run].fill_from(from),
                RegionMut::Device(buffer) => {
                    staging.transfers().write(buffer.range().part(run), from).await?
                }
            }
        }
        Ok(())
    }

    /// Copies a range of the input to the output, from `start` on.
    pub(super) async fn copy(
        &mut self,
        range: Range<usize>,
        start: usize,
        staging: &mut Staging,
    ) -> io::Result<()> {
        let from = self.on_device(Side::Input, range.clone());
        let to = self.on_device(Side::Output, start..start + range.len());
        if let (&[(from, _)], &[(to, _)], false) = (&from[..], &to[..], staging.verify) {
            staging.workspace().copy(DeviceStream::In, to, from)?;
            return staging.finish().await;
        }
        let bytes = self.read(Side::Input, range, staging).await?;
        self.write(start, &bytes, staging).await
    }

    /// Fails unless that range has the same bytes as its copy in the staging memory.
    pub(super) async fn compare(
        &self,
        side: Side,
        range: Range<usize>,
        staging: &mut Staging,
        at: usize,
    ) -> io::Result<()> {
        let copy = self.read(side, range.clone(), staging).await?;
        if *copy == *staging.bytes(at..at + range.len()) {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "the chunk at offset {} failed its checksum between the host and the device. \
             Check the device's memory",
            range.start
        )))
    }
}

/// Where a stage lies in a rank's buffers: the same run of each block, as far as the block reaches.
#[derive(Clone, Copy)]
pub(super) struct Cut<'a> {
    pub layout: Option<&'a Layout>,
    /// The length of the longest block.
    pub block: usize,
}

impl Cut<'_> {
    pub fn run(self, side: Side, index: usize, run: &Range<usize>) -> Range<usize> {
        let Range { start, end } = match (self.layout, side) {
            (None, _) => index * self.block..(index + 1) * self.block,
            (Some(layout), Side::Input) => layout.read[index].clone(),
            (Some(layout), Side::Output) => layout.written[index].clone(),
        };
        end.min(start + run.start)..end.min(start + run.end)
    }
}

/// Host memory for chunks on their way. It is pinned if the rank has a buffer on a device.
pub(super) struct Staging {
    pub device: Option<Box<dyn Workspace>>,
    plain: Scratch,
    pub verify: bool,
}

impl Collective {
    pub(super) async fn staging_for(&self, operands: &Operands<'_>) -> Outcome<Staging> {
        let device = self.checked(operands.lease().await)?;
        Ok(Staging { device, plain: Scratch::new(0), verify: self.verifies() })
    }
}

impl Staging {
    pub async fn reserve(&mut self, len: usize) -> io::Result<()> {
        match &mut self.device {
            Some(workspace) => return workspace.reserve_staging(len).await,
            None => self.plain = Scratch::new(len),
        }
        Ok(())
    }

    pub fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        match &mut self.device {
            Some(workspace) => workspace.staging(range),
            None => &mut self.plain[range],
        }
    }

    pub fn submit(&mut self) -> io::Result<()> {
        self.device.as_mut().map_or(Ok(()), |workspace| workspace.submit())
    }

    pub async fn finish(&mut self) -> io::Result<()> {
        match &mut self.device {
            Some(workspace) => workspace.finish().await,
            None => Ok(()),
        }
    }

    pub fn workspace(&mut self) -> &mut dyn Workspace {
        self.device.as_deref_mut().expect("a buffer on a device has a workspace")
    }

    fn transfers(&mut self) -> Transfers<'_> {
        Transfers { verify: self.verify, workspace: self.workspace() }
    }
}
