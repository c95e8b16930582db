//! Accesses from and to buffers on a device. They pass through the host, a stage at a time.

use std::{io, ops::Range};

use rankwire_transport_api::device::{DeviceBuffer, Transfers, Workspace};

use super::{
    member::{Access, Member},
    storage::Fold,
};
use crate::{
    Error, Result,
    place::{Locate, Source, Target},
};

const STAGE: usize = 2 << 20;

impl Member {
    /// A `put`, or with a `fold`, an `accumulate`, from any buffer.
    pub async fn put(
        &self,
        access: Access,
        src: Source<'_, impl Locate>,
        fold: Option<Fold>,
    ) -> Result<()> {
        src.extent().check().map_err(|reason| access.refuse(&reason))?;
        match src.place.device() {
            None => self.write(access, src.bytes, fold).await,
            Some(buffer) => Box::pin(self.write_from(access, buffer, fold)).await,
        }
    }

    /// A `get` to any buffer.
    pub async fn get(&self, access: Access, dst: Target<'_, impl Locate>) -> Result<()> {
        dst.extent().check().map_err(|reason| access.refuse(&reason))?;
        match dst.place.device() {
            None => self.read(access, dst.bytes).await,
            Some(buffer) => Box::pin(self.read_to(access, buffer)).await,
        }
    }

    async fn write_from(
        &self,
        access: Access,
        buffer: &dyn DeviceBuffer,
        fold: Option<Fold>,
    ) -> Result<()> {
        let (mut workspace, mut bytes) = (self.lease(access, buffer).await?, Vec::new());
        for (stage, run) in self.stages(access, buffer.range().len()) {
            bytes.resize(run.len(), 0);
            let read =
                self.transfers(&mut *workspace).read(&mut bytes, buffer.range().part(run)).await;
            read.map_err(|error| self.fail_on_device(access, &error))?;
            self.write(stage, &bytes, fold).await?;
        }
        Ok(())
    }

    async fn read_to(&self, access: Access, buffer: &dyn DeviceBuffer) -> Result<()> {
        let (mut workspace, mut bytes) = (self.lease(access, buffer).await?, Vec::new());
        for (stage, run) in self.stages(access, buffer.range().len()) {
            bytes.resize(run.len(), 0);
            self.read(stage, &mut bytes).await?;
            let written =
                self.transfers(&mut *workspace).write(buffer.range().part(run), &bytes).await;
            written.map_err(|error| self.fail_on_device(access, &error))?;
        }
        Ok(())
    }

    /// Checks the whole access first, so that one that is out of range touches nothing.
    async fn lease(&self, access: Access, buffer: &dyn DeviceBuffer) -> Result<Box<dyn Workspace>> {
        self.locate(access, buffer.range().len())?;
        buffer.lease().await.map_err(|error| self.fail_on_device(access, &error))
    }

    /// An access of `len` bytes as smaller ones, each with its run of the buffer.
    fn stages(
        &self,
        access: Access,
        len: usize,
    ) -> impl Iterator<Item = (Access, Range<usize>)> + use<> {
        let (element, stage) = (self.element_size, STAGE.next_multiple_of(self.element_size));
        (0..len).step_by(stage).map(move |start| {
            let offset = access.offset + start / element;
            (Access { offset, ..access }, start..len.min(start + stage))
        })
    }

    fn transfers<'a>(&self, workspace: &'a mut dyn Workspace) -> Transfers<'a> {
        Transfers { workspace, verify: self.group().engine().roster().verify }
    }

    fn fail_on_device(&self, access: Access, error: &io::Error) -> Error {
        self.fail(access, self.group().engine().devices().failure(error))
    }
}
