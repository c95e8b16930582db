//! A halo's packed buffer, and the kernel that fills and empties it.

use std::{io, mem, ops::Range, ptr, sync::Arc};

use cudarc::driver::{CudaEvent, sys};
use rankwire_transport_api::device::{DeviceBuffer, DeviceRange, PackedLayout, Packer};

use crate::{
    buffer::CudaBuffer,
    capture::relaxed,
    device::{
        Device,
        kernels::Function,
        pool::{BounceBuffer, Lent},
    },
    driver::{check, failed},
};

const INDEX: usize = size_of::<u64>();

pub(crate) struct CudaPacker {
    device: &'static Device,
    kernel: Function,
    /// The two lists of indices, and then the buffer.
    block: Arc<Lent<BounceBuffer>>,
    indices: [DeviceRange; 2],
    buffer: DeviceRange,
    element_size: usize,
    array_len: usize,
    /// Follows the last copy.
    last: Arc<CudaEvent>,
}

impl CudaPacker {
    pub fn new(device: &'static Device, layout: &PackedLayout) -> io::Result<Self> {
        let &PackedLayout { element_size, array_len, ref packed, ref unpacked, len } = layout;
        let all = [&packed[..], unpacked].concat();
        assert!(
            packed.len().max(unpacked.len()) <= len
                && all.iter().all(|&index| index < array_len as u64)
        );
        let (middle, start) = (packed.len() * INDEX, all.len() * INDEX);
        let block = device.bounce_buffers.take_blocking(device, start + len * element_size)?;
        // SAFETY: the block has room for the indices.
        unsafe {
            device.copy_now(block.range.address(), all.as_ptr().expose_provenance() as u64, start)
        }?;
        Ok(Self {
            device,
            kernel: relaxed(|| device.kernels.packing())?,
            indices: [0..middle, middle..start].map(|range| block.range.part(range)),
            buffer: block.range.part(start..start + len * element_size),
            block: Arc::new(block),
            element_size,
            array_len,
            last: Arc::new(device.context.new_event(None).map_err(failed("cuEventCreate"))?),
        })
    }

    fn copy(
        &mut self,
        array: &dyn DeviceBuffer,
        run: Range<usize>,
        at: usize,
        unpacks: bool,
    ) -> io::Result<()> {
        let array = CudaBuffer::on(self.device, array)?;
        let indices = self.indices[usize::from(unpacks)].part(run.start * INDEX..run.end * INDEX);
        let (entry, stream, count) =
            (array.entry()?, array.stream.for_ordering(), indices.len() / INDEX);
        assert_eq!(array.range.len(), self.array_len * self.element_size);
        let packed = self.buffer.part(at * self.element_size..(at + count) * self.element_size);
        let mut words = [
            array.range.address(),
            packed.address(),
            indices.address(),
            count as u64,
            self.element_size as u64,
            unpacks.into(),
        ];
        self.device.bind()?;
        // SAFETY: the handles are live, and these are the kernel's parameters. The indices lie in the
        // array, which is freed in the order of its stream. The block is kept until `last`.
        unsafe {
            for event in [entry, &self.last] {
                check("cuStreamWaitEvent", sys::cuStreamWaitEvent(stream, event.cu_event(), 0))?;
            }
            self.kernel.launch(
                self.device,
                stream,
                [count, 1],
                &mut words.each_mut().map(|word| ptr::from_mut(word).cast()),
            )?;
        }
        self.last = array.stream.record(stream).inspect_err(|_| mem::forget(self.block.clone()))?;
        Ok(())
    }
}

impl Packer for CudaPacker {
    fn suits(&self, array: &dyn DeviceBuffer) -> bool {
        CudaBuffer::on(self.device, array).is_ok()
    }

    fn pack(&mut self, array: &dyn DeviceBuffer, run: Range<usize>, at: usize) -> io::Result<()> {
        self.copy(array, run, at, false)
    }

    fn unpack(&mut self, array: &dyn DeviceBuffer, run: Range<usize>, at: usize) -> io::Result<()> {
        self.copy(array, run, at, true)
    }

    fn part(&self, elements: Range<usize>) -> Box<dyn DeviceBuffer> {
        let range =
            self.buffer.part(elements.start * self.element_size..elements.end * self.element_size);
        Box::new(CudaBuffer::of_block(self.block.clone(), range, self.last.clone()))
    }
}

impl Drop for CudaPacker {
    fn drop(&mut self) {
        if relaxed(|| self.last.synchronize()).is_err() {
            // Nobody knows what the device still does with it.
            mem::forget(self.block.clone());
        }
    }
}
