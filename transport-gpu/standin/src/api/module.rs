//! Loading and launching kernels.

use std::{
    ffi::{CStr, c_char},
    sync::Arc,
};

use super::{Out, put};
use crate::{
    allocation::{Allocation, Kind},
    driver::{Driver, Handle, Module, driver, fresh_handle},
    ptx::{self, Launch},
    settings::SETTINGS,
    status::{Error, Result, require, violation},
    unattended::{may_synchronize, see_to},
    work::Work,
};

/// # Safety
///
/// `text` must be null, or end in NUL and outlive the result.
unsafe fn text<'a>(text: *const c_char) -> Result<&'a str> {
    require(!text.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(text) }.to_str().map_err(|_| Error::INVALID_VALUE)
}

fn module(driver: &Driver, handle: Handle) -> &Module {
    driver.modules.get(&handle).unwrap_or_else(|| violation!("{handle:#x} is not a live module"))
}

/// The allocations that the parameters point into.
fn reachable(driver: &Driver, parameters: &[u8]) -> Vec<Arc<Allocation>> {
    let context = driver.current();
    let words = parameters.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    let check = |allocation: &Arc<Allocation>| {
        let is_peer = matches!(allocation.kind, Kind::Plain(_))
            && driver.contexts[context].peers.contains(&allocation.context);
        if allocation.context != context && !is_peer && !allocation.is_host_accessible() {
            violation!("a kernel on device {context} has no peer access to {allocation}");
        }
        allocation.clone()
    };
    words.filter_map(|word| driver.memory.find(word)).map(check).collect()
}

export! {
    fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) {
        may_synchronize()?;
        // SAFETY: the caller passes PTX, which ends in NUL.
        let kernels = ptx::parse(unsafe { text(image) }?).map_err(|reason| {
            eprintln!("CUDA stand-in: cannot load the PTX: {reason}");
            Error::INVALID_PTX
        })?;
        let functions = kernels.into_iter().map(|kernel| (fresh_handle(), kernel.into())).collect();
        let mut driver = driver()?;
        let (handle, context) = (fresh_handle(), driver.current());
        driver.modules.insert(handle, Module { context, functions });
        put(module, handle)
    }

    fn cuModuleGetFunction(function: Out<Handle>, handle: Handle, name: *const c_char) {
        // SAFETY: the caller's name ends in NUL.
        let name = unsafe { text(name) }?;
        let driver = driver()?;
        let found = module(&driver, handle).functions.iter().find(|(_, it)| it.name == name);
        put(function, *found.ok_or(Error::NOT_FOUND)?.0)
    }

    fn cuModuleUnload(handle: Handle) {
        let mut driver = driver()?;
        driver.expect_current("module", module(&driver, handle).context);
        driver.modules.remove(&handle);
        Ok(())
    }

    fn cuLaunchKernel(
        function: Handle,
        blocks: u32, blocks_y: u32, blocks_z: u32,
        block_size: u32, block_size_y: u32, block_size_z: u32,
        _shared_bytes: u32,
        stream: Handle,
        arguments: *const *const u8,
        extra: *const *const u8
    ) {
        let mut driver = driver()?;
        let stream = driver.stream(stream);
        let found = driver.modules.values().find_map(|module| {
            Some((module.context, module.functions.get(&function)?.clone()))
        });
        let Some((context, kernel)) = found else {
            violation!("{function:#x} is not a function of a live module")
        };
        driver.expect_current("kernel", context);
        if [blocks_y, blocks_z, block_size_y, block_size_z] != [1; 4] || !extra.is_null() {
            violation!("the stand-in launches in one dimension only, and without `extra`");
        }
        let fits = (1..=i32::MAX as u32).contains(&blocks) && (1..=1024).contains(&block_size);
        require(fits, Error::INVALID_VALUE)?;
        require(!arguments.is_null() || kernel.parameters.is_empty(), Error::INVALID_VALUE)?;

        let mut parameters = Vec::new();
        for (index, range) in kernel.parameters.iter().enumerate() {
            parameters.resize(range.start, 0);
            // SAFETY: the caller has a pointer to a value of each parameter's size.
            let value = unsafe { std::slice::from_raw_parts(*arguments.add(index), range.len()) };
            parameters.extend(value);
        }
        let memory = reachable(&driver, &parameters);
        let waits = kernel.waits();
        driver.has_faulted |= waits && SETTINGS.faulting_kernels;
        if !driver.has_faulted {
            let launch = Launch { kernel, blocks, block_size, parameters, memory, asleep: None };
            let mark = driver.queues.push(stream, Work::Kernel(launch), None);
            if waits {
                see_to(&mut driver, mark);
            }
        }
        Ok(())
    }
}
