//! Mistakes within one process.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, result, sys};

use crate::{
    calls::*,
    child::{Ending, run},
};

/// The body gets a stream on device 0, and 64 bytes there.
fn attempt(body: impl FnOnce(&Arc<CudaStream>, u64)) -> Ending {
    run(&[], || body(&stream_on(0), allocate(64)))
}

#[test]
fn a_host_dereference() {
    attempt(|_, memory| _ = peek(memory)).dies_of(libc::SIGSEGV);
}

#[test]
fn a_missing_context() {
    attempt(|stream, memory| std::thread::scope(|it| _ = it.spawn(|| fill(stream, memory, 0, 1))))
        .is_caught("no current context");
}

#[test]
fn the_wrong_context() {
    attempt(|stream, memory| {
        let _other = stream_on(1);
        fill(stream, memory, 0, 1);
    })
    .is_caught("the stream belongs to device 0, but device 1 is current");
}

#[test]
fn a_released_context() {
    attempt(|_, _| {
        drop(stream_on(1));
        allocate(1);
    })
    .is_caught("context has been released");
}

#[test]
fn another_contexts_event() {
    attempt(|stream, _| {
        let event = stream_on(1).record_event(None).unwrap();
        stream.context().bind_to_thread().unwrap();
        _ = unsafe { result::event::record(event.cu_event(), stream.cu_stream()) };
    })
    .is_caught("the event belongs to device 1");
}

#[test]
fn a_destroyed_event() {
    attempt(|stream, _| {
        let event = stream.record_event(None).unwrap().cu_event();
        _ = unsafe { result::event::query(event) };
    })
    .is_caught("not a live event");
}

#[test]
fn a_destroyed_stream() {
    attempt(|_, _| {
        let stream = stream_on(0).cu_stream();
        _ = unsafe { result::stream::synchronize(stream) };
    })
    .is_caught("not a live stream");
}

#[test]
fn a_copy_past_the_end() {
    attempt(|stream, memory| _ = read::<64>(stream, memory + 1)).is_caught("offset 1 overrun");
}

#[test]
fn an_overlapping_copy() {
    attempt(|stream, memory| copy(stream, memory + 7, memory, 8)).is_caught("overlap");
}

#[test]
fn a_host_pointer_given_as_a_devices() {
    attempt(|_, memory| _ = unsafe { sys::cuMemcpyDtoD_v2(memory, [0u8].as_ptr() as u64, 1) })
        .is_caught("given as device memory");
}

#[test]
fn a_kernel_that_writes_past_the_end() {
    attempt(|stream, memory| double(stream, allocate(63), memory, 16))
        .is_caught("fold_wrappingsum writes 16 bytes");
}

#[test]
fn a_kernel_that_reads_past_the_end() {
    attempt(|stream, memory| double(stream, allocate(128), memory, 17))
        .is_caught("fold_wrappingsum reads 4 bytes");
}

#[test]
fn a_misaligned_kernel_access() {
    attempt(|stream, memory| double(stream, memory, memory + 2, 1)).is_caught("misaligned");
}

#[test]
fn a_kernel_without_peer_access() {
    attempt(|_, memory| double(&stream_on(1), allocate(4), memory, 1))
        .is_caught("no peer access to the device memory");
}

#[test]
fn a_kernel_on_a_peers_pool_memory() {
    attempt(|far, _| {
        let pooled = allocate_pooled(far, 4);
        far.synchronize().unwrap();
        let near = stream_on(1);
        unsafe { sys::cuCtxEnablePeerAccess(far.context().cu_ctx(), 0) }.result().unwrap();
        double(&near, allocate(4), pooled, 1);
    })
    .is_caught("no peer access to the pool memory");
}

#[test]
fn pool_memory_used_before_its_allocation() {
    attempt(|stream, _| _ = read::<1>(&stream_on(0), allocate_pooled(stream, 1)))
        .is_caught("not ordered after its allocation");
}

#[test]
fn a_use_after_free() {
    attempt(|stream, memory| {
        free(memory);
        fill(stream, memory, 0, 1);
    })
    .is_caught("in no live allocation");
}

#[test]
fn a_second_free() {
    attempt(|_, memory| _ = [memory; 2].map(free)).is_caught("not the start of a live allocation");
}

#[test]
fn a_free_under_queued_work() {
    attempt(|stream, memory| {
        fill(stream, memory, 0, 1);
        free(memory);
    })
    .is_caught("queued work still uses it");
}

#[test]
fn a_free_in_one_stream_under_anothers_work() {
    attempt(|stream, _| {
        let (other, pooled) = (stream_on(0), allocate_pooled(stream, 1));
        other.join(stream).unwrap();
        fill(&other, pooled, 0, 1);
        unsafe { result::free_async(pooled, stream.cu_stream()) }.unwrap();
        stream.synchronize().unwrap();
    })
    .is_caught("queued work still uses it");
}

#[test]
fn a_forbidden_synchronisation() {
    run(&[("MAX_CONTEXT_SYNCS", "0")], || _ = CudaContext::new(0).unwrap().synchronize())
        .is_caught("whole device is forbidden");
}
