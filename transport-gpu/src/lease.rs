//! What a call does with a buffer: takes a workspace or a packer for it.

use std::io;

use rankwire_transport_api::{
    BoxFuture,
    device::{DeviceBuffer, DeviceRange, PackedLayout, Packer, Workspace},
};

use crate::{
    buffer::CudaBuffer, device::Device, executor::Streams, packer::CudaPacker,
    workspace::CudaWorkspace,
};

impl DeviceBuffer for CudaBuffer {
    fn range(&self) -> DeviceRange {
        self.range
    }

    fn lease(&self) -> BoxFuture<'_, io::Result<Box<dyn Workspace>>> {
        Box::pin(async {
            let device = Device::of(&self.stream.context)?;
            let mut workspace = Box::new(CudaWorkspace::new(device, Streams::new(device)?));
            workspace.adopt(self).await?;
            Ok(workspace as _)
        })
    }

    fn packer(&self, layout: &PackedLayout) -> io::Result<Box<dyn Packer>> {
        self.entry()?;
        Ok(Box::new(CudaPacker::new(Device::of(&self.stream.context)?, layout)?))
    }
}
