//! Short forms of the driver calls that the cases make.

use std::sync::Arc;

use cudarc::{
    driver::{
        CudaContext, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg, result,
        sys::{self, CUpointer_attribute, CUresult},
    },
    nvrtc::Ptx,
};
use rankwire_cuda_standin::Counters;

pub fn stream_on(device: usize) -> Arc<CudaStream> {
    CudaContext::new(device).unwrap().new_stream().unwrap()
}

pub fn counters() -> Counters {
    rankwire_cuda_standin::counters().unwrap()
}

pub fn allocate(size: usize) -> u64 {
    unsafe { result::malloc_sync(size) }.unwrap()
}

pub fn allocate_pooled(stream: &CudaStream, size: usize) -> u64 {
    unsafe { result::malloc_async(stream.cu_stream(), size) }.unwrap()
}

pub fn allocate_pinned(size: usize) -> u64 {
    unsafe { result::malloc_host(size, 0) }.unwrap() as u64
}

pub fn free(address: u64) {
    unsafe { result::free_sync(address) }.unwrap();
}

pub fn fill(stream: &CudaStream, address: u64, byte: u8, length: usize) {
    unsafe { result::memset_d8_async(address, byte, length, stream.cu_stream()) }.unwrap();
}

pub fn copy(stream: &CudaStream, to: u64, from: u64, length: usize) {
    unsafe { sys::cuMemcpyAsync(to, from, length, stream.cu_stream()) }.result().unwrap();
}

pub fn read<const N: usize>(stream: &CudaStream, address: u64) -> [u8; N] {
    let mut bytes = [0; N];
    copy(stream, bytes.as_mut_ptr() as u64, address, N);
    bytes
}

pub fn peek(address: u64) -> u8 {
    unsafe { (address as *const u8).read_volatile() }
}

pub fn attribute(address: u64, which: CUpointer_attribute) -> u64 {
    let mut value = 0u64;
    unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), which, address) }
        .result()
        .unwrap();
    value
}

pub fn export(address: u64) -> Result<sys::CUipcMemHandle, CUresult> {
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    unsafe { sys::cuIpcGetMemHandle(&mut handle, address) }.result().map_err(|error| error.0)?;
    Ok(handle)
}

pub fn import(handle: sys::CUipcMemHandle) -> Result<u64, CUresult> {
    let mut address = 0;
    unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, 1) }.result().map_err(|it| it.0)?;
    Ok(address)
}

pub fn close(address: u64) {
    unsafe { sys::cuIpcCloseMemHandle(address) }.result().unwrap();
}

#[repr(C)]
struct Sources([u64; 8]);
unsafe impl DeviceRepr for Sources {}

/// Runs `out = source + source` on `u32` values, and waits for it.
pub fn double(stream: &Arc<CudaStream>, out: u64, source: u64, count: u64) {
    let ptx = Ptx::from_src(include_str!("../../../kernels/ptx/u32.ptx"));
    let sum = stream.context().load_module(ptx).unwrap().load_function("fold_wrappingsum").unwrap();
    let sources = Sources([source, source, 0, 0, 0, 0, 0, 0]);
    let mut launch = stream.launch_builder(&sum);
    launch.arg(&out).arg(&sources).arg(&2u32).arg(&count).arg(&0u32).arg(&1u32).arg(&0u64);
    unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.unwrap();
    stream.synchronize().unwrap();
}
