//! What a call does with a buffer: lets a peer read it in place, or takes a workspace for it.

use std::io;

use rankwire_transport_api::{
    BoxFuture,
    device::{DeviceBuffer, DeviceRange, Workspace},
    remote::RemoteKey,
};

use crate::{
    buffer::CudaBuffer,
    device::{
        Device,
        export::{self, Address},
    },
    workspace::CudaWorkspace,
};

/// Below this, copying to the bounce buffer is quicker than opening a mapping that may be used only once.
const IN_PLACE_FROM: usize = 1 << 20;

impl DeviceBuffer for CudaBuffer {
    fn range(&self) -> DeviceRange {
        self.range
    }

    fn expose(&self) -> Option<RemoteKey> {
        let export = || {
            let device = Device::of(self.stream.context()).ok()?;
            device.bind().ok()?;
            export::is_exportable(self.range).then(|| Address::of(device, self.range).ok())?
        };
        (self.range.len() >= IN_PLACE_FROM).then(export).flatten().map(RemoteKey::new)
    }

    fn lease(&self) -> BoxFuture<'_, io::Result<Box<dyn Workspace>>> {
        Box::pin(async {
            let mut workspace = Box::new(CudaWorkspace::new(Device::of(self.stream.context())?)?);
            workspace.adopt(self).await?;
            Ok(workspace as _)
        })
    }
}
