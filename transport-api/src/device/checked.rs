//! Copies between the host and a device that `RANKWIRE_VERIFY` covers.

use std::io;

use rankwire_base::checksum;

use super::{DeviceRange, Workspace};

const BYTES_PER_READ: usize = 1 << 20;

/// A workspace, and whether to check its copies.
pub struct Transfers<'a> {
    /// Does the copies.
    pub workspace: &'a mut dyn Workspace,
    /// Whether each is read back and compared.
    pub verify: bool,
}

impl Transfers<'_> {
    /// The checksum of the ranges, one after the other.
    pub async fn checksum(&mut self, ranges: &[DeviceRange]) -> io::Result<u64> {
        let (mut sum, mut bytes) = (crc64fast::Digest::new(), Vec::new());
        for range in ranges {
            for start in (0..range.len()).step_by(BYTES_PER_READ) {
                let part = range.part(start..range.len().min(start + BYTES_PER_READ));
                bytes.resize(part.len(), 0);
                self.workspace.read(&mut bytes, part).await?;
                sum.write(&bytes);
            }
        }
        Ok(sum.sum64())
    }

    /// Fails unless the chunk at `offset` of a buffer has on the device the `sum` of its host copy.
    pub async fn compare(&mut self, chunk: DeviceRange, sum: u64, offset: usize) -> io::Result<()> {
        if self.checksum(&[chunk]).await? == sum {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "the chunk at offset {offset} failed its checksum between the host and the device. \
             Check the device's memory"
        )))
    }

    /// Copies to the host.
    pub async fn read(&mut self, to: &mut [u8], from: DeviceRange) -> io::Result<()> {
        self.workspace.read(to, from).await?;
        if self.verify { self.compare(from, checksum(to), 0).await } else { Ok(()) }
    }

    /// Copies to the device.
    pub async fn write(&mut self, to: DeviceRange, from: &[u8]) -> io::Result<()> {
        self.workspace.write(to, from).await?;
        if self.verify { self.compare(to, checksum(from), 0).await } else { Ok(()) }
    }
}
