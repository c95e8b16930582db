//! A window's storage in host memory.

use std::{any::type_name, fmt, future::ready, ptr::NonNull, sync::Arc};

use bytemuck::Pod;
use derive_more::Debug;
use futures_util::FutureExt;
use parking_lot::{Mutex, RwLock};
use rankwire_collectives::kernel::Kernel;
use rankwire_transport_api::{copy::copy, remote::WindowMemory};
use rankwire_transport_shm::SharedWindow;

use super::storage::{Fold, Step, Storage, Update};

const PAGE: usize = 4096;

/// Where a [`Window`](super::Window) lies by default: in the host's memory.
#[derive(Debug)]
#[debug("HostMemory {{ bytes: {len} }}")]
pub struct HostMemory {
    memory: Arc<SharedWindow>,
    len: usize,
    /// Shared by the accesses from this process, so that closing waits for them.
    is_open: RwLock<bool>,
    /// Makes accumulates and updates atomic. Nothing else waits for it.
    accumulating: Mutex<()>,
}

impl HostMemory {
    pub(super) fn zeroed<T: Pod>(len: usize) -> Result<Self, String> {
        let failure = |reason: &dyn fmt::Display| {
            format!("cannot allocate a window of {len} elements of {}: {reason}", type_name::<T>())
        };
        let len = len.checked_mul(size_of::<T>()).ok_or_else(|| failure(&"its size overflows"))?;
        if align_of::<T>() > PAGE {
            return Err(failure(&format_args!("they may be aligned to {PAGE} bytes at most")));
        }
        let memory = SharedWindow::zeroed(len).map_err(|error| {
            failure(&format_args!("{error}. It takes that much memory at once"))
        })?;
        Ok(Self {
            memory: Arc::new(memory),
            len,
            is_open: RwLock::new(false),
            accumulating: Mutex::new(()),
        })
    }

    /// All of it: initialised, aligned to a page, and mapped while `self` lives.
    pub(super) fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(self.memory.start()).expect("nothing is mapped at address 0");
        NonNull::slice_from_raw_parts(start, self.len)
    }

    fn fold<'a>(&'a self, offset: usize, bytes: &'a [u8], fold: Fold) -> Step<'a> {
        let Some(kernel) = Kernel::builtin(fold.operator, fold.element) else {
            return Box::pin(ready(Err("the operator does not apply to the elements".to_owned())));
        };
        let count = bytes.len() / kernel.element_size;
        // SAFETY: both ranges hold `count` elements, and no reference covers the window's.
        self.within(offset, bytes.len(), |start| unsafe {
            kernel.fold(start, &[start, bytes.as_ptr()], count);
        })
    }

    /// Shows `access` the start of `len` bytes that are mapped, and that no reference covers.
    fn within(&self, offset: usize, len: usize, access: impl FnOnce(*mut u8)) -> Step<'_> {
        let is_open = self.is_open.read();
        let outcome = if !*is_open {
            Err("the window is not open".to_owned())
        } else if offset > self.len || len > self.len - offset {
            Err(format!("{len} bytes at offset {offset} are out of range"))
        } else {
            access(self.memory.start().wrapping_add(offset));
            Ok(())
        };
        Box::pin(ready(outcome))
    }
}

impl Storage for HostMemory {
    fn set_open(&self, open: bool) -> Step<'_> {
        *self.is_open.write() = open;
        Box::pin(ready(Ok(())))
    }

    fn read<'a>(&'a self, offset: usize, destination: &'a mut [u8]) -> Step<'a> {
        let (out, len) = (destination.as_mut_ptr(), destination.len());
        // SAFETY: both ranges hold `len` bytes, and no reference covers the window's.
        self.within(offset, len, |start| unsafe { copy(start, out, len) })
    }

    fn write<'a>(&'a self, offset: usize, bytes: &'a [u8], fold: Option<Fold>) -> Step<'a> {
        if let Some(fold) = fold {
            let _alone = self.accumulating.lock();
            return self.fold(offset, bytes, fold);
        }
        // SAFETY: as in `read`.
        self.within(offset, bytes.len(), |start| unsafe {
            copy(bytes.as_ptr(), start, bytes.len())
        })
    }

    fn update<'a>(
        &'a self,
        offset: usize,
        operand: &'a [u8],
        update: Update,
        before: &'a mut [u8],
    ) -> Step<'a> {
        // The steps are done when they are made.
        let _alone = self.accumulating.lock();
        let read = self.read(offset, before).now_or_never();
        match (read, update, operand.strip_prefix(&*before)) {
            (Some(Err(reason)), ..) => Box::pin(ready(Err(reason))),
            (_, Update::Fold(fold), _) => self.fold(offset, operand, fold),
            (_, Update::CompareExchange, new) => self.write(offset, new.unwrap_or_default(), None),
        }
    }

    fn exposed(&self) -> Option<Arc<dyn WindowMemory>> {
        Some(self.memory.clone())
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if !*self.is_open.get_mut() {
            self.memory.mark_unreachable();
        }
    }
}

#[cfg(test)]
mod tests {
    use rankwire_base::block_on;

    use super::*;

    #[test]
    fn a_request_that_is_late_or_out_of_range_touches_nothing() {
        let storage = HostMemory::zeroed::<u8>(4).unwrap();
        let write = |offset, bytes| block_on(storage.write(offset, bytes, None)).is_ok();
        assert!(!write(0, &[9]));
        block_on(storage.set_open(true)).unwrap();
        assert!(write(2, &[1, 2]) && !write(3, &[9, 9]) && !write(usize::MAX, &[9]));
        block_on(storage.set_open(false)).unwrap();
        assert!(!write(0, &[9]));
        let mut contents = [9; 4];
        block_on(storage.set_open(true)).unwrap();
        block_on(storage.read(0, &mut contents)).unwrap();
        assert_eq!(contents, [0, 0, 1, 2]);
    }
}
