//! Finding the driver. cudarc panics on a missing library or symbol, so nothing reaches it before this.

use std::{
    io,
    mem::ManuallyDrop,
    sync::{Arc, LazyLock},
};

use cudarc::driver::{CudaContext, DriverError, sys};
use libloading::Library;
use rankwire_transport_api::os::CUDA_DRIVER;

/// All that this crate calls, and what cudarc needs to make a context and a slice.
const SYMBOLS: [&str; 48] = [
    "cuCtxEnablePeerAccess",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuDeviceCanAccessPeer",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetCount",
    "cuDeviceGetName",
    "cuDeviceGetPCIBusId",
    "cuDeviceGetUuid_v2",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxRetain",
    "cuDriverGetVersion",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventQuery",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuFlushGPUDirectRDMAWrites",
    "cuGetErrorName",
    "cuGetErrorString",
    "cuInit",
    "cuIpcCloseMemHandle",
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle_v2",
    "cuLaunchKernel",
    "cuMemAllocAsync",
    "cuMemAlloc_v2",
    "cuMemFreeAsync",
    "cuMemFreeHost",
    "cuMemFree_v2",
    "cuMemGetHandleForAddressRange",
    "cuMemHostAlloc",
    "cuMemcpyAsync",
    "cuMemcpyDtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuMemsetD8Async",
    "cuModuleGetFunction",
    "cuModuleLoadData",
    "cuModuleUnload",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamIsCapturing",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuThreadExchangeStreamCaptureMode",
];

/// Fails, with the remedy, unless the driver is there, is whole and has started.
pub(crate) fn ready() -> io::Result<()> {
    static OUTCOME: LazyLock<Result<(), String>> = LazyLock::new(start);
    OUTCOME.clone().map_err(io::Error::other)
}

fn start() -> Result<(), String> {
    // cudarc's own check is compiled out if another crate, such as candle, has it link the driver.
    // SAFETY: this loads the driver under the names that cudarc would try, in its order.
    let load = |name: &str| unsafe { Library::new(name) }.ok();
    let Some(driver) = CUDA_DRIVER.iter().copied().find_map(load) else {
        let name = CUDA_DRIVER[CUDA_DRIVER.len() - 1];
        return Err(format!(
            "there is no CUDA driver, since {name} cannot be loaded. Install NVIDIA's driver, or give the container its GPUs"
        ));
    };
    let driver = ManuallyDrop::new(driver);
    // SAFETY: the symbols are only looked up.
    let is_missing = |name: &&str| unsafe { driver.get::<*const ()>(name.as_bytes()).is_err() };
    if let Some(name) = SYMBOLS.into_iter().find(is_missing) {
        return Err(format!("the CUDA driver lacks {name}. Install one for CUDA 12.0 or later"));
    }
    // SAFETY: `cuInit` has no preconditions.
    check("cuInit", unsafe { sys::cuInit(0) })
        .map_err(|error| format!("{error}. Check nvidia-smi and CUDA_VISIBLE_DEVICES"))
}

/// Turns the result of the driver's `call` into an error that names both.
pub(crate) fn check(call: &str, result: sys::CUresult) -> io::Result<()> {
    result.result().map_err(failed(call))
}

pub(crate) fn failed(call: &str) -> impl Fn(DriverError) -> io::Error {
    move |error| {
        let text = error.error_string().map_or("unknown".into(), |text| text.to_string_lossy());
        let name = error.error_name().map_or("an error".into(), |name| name.to_string_lossy());
        io::Error::other(format!("{call} gave {name} ({text})"))
    }
}

/// The number of devices that this process sees.
pub fn device_count() -> io::Result<usize> {
    ready()?;
    match CudaContext::device_count().map_err(failed("cuDeviceGetCount"))? {
        ..=0 => Err(io::Error::other("the CUDA driver sees no device. Check CUDA_VISIBLE_DEVICES")),
        count => Ok(count as usize),
    }
}

/// The primary context of a device.
pub fn context(ordinal: usize) -> io::Result<Arc<CudaContext>> {
    let count = device_count()?;
    if ordinal >= count {
        let text = format!(
            "there is no CUDA device {ordinal}: this process sees {count}. Check CUDA_VISIBLE_DEVICES"
        );
        return Err(io::Error::new(io::ErrorKind::InvalidInput, text));
    }
    CudaContext::new(ordinal).map_err(failed("making a context"))
}
