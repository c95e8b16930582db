//! What a correct program sees, and what one that forgets to wait does.

use cudarc::driver::{
    CudaContext, DevicePtr, result,
    sys::{self, CUpointer_attribute::*, CUresult::*},
};
use rankwire_cuda_standin::{Counters, POISON};

use crate::{calls::*, child::run};

fn use_cudarc() {
    let (first, second) = (CudaContext::new(0).unwrap(), CudaContext::new(1).unwrap());
    let other_device = second.new_stream().unwrap();
    for stream in [first.default_stream(), first.per_thread_stream(), first.new_stream().unwrap()] {
        let values = stream.clone_htod(&[1u32, 2, 3, 4]).unwrap();
        let mut copied = stream.alloc_zeros::<u32>(4).unwrap();
        let side = first.new_stream().unwrap();
        side.memcpy_dtod(&values.slice(2..), &mut copied.slice_mut(1..3)).unwrap();
        assert_eq!(stream.clone_dtoh(&copied).unwrap(), [0, 3, 4, 0]);
        let far = other_device.clone_dtod(&values).unwrap();
        assert_eq!(other_device.clone_dtoh(&far).unwrap(), [1, 2, 3, 4]);

        first.bind_to_thread().unwrap();
        let mut managed = unsafe { first.alloc_unified::<u32>(4, true) }.unwrap();
        stream.memcpy_dtod(&values, &mut managed).unwrap();
        assert_eq!(managed.as_slice().unwrap(), [1, 2, 3, 4]);
        let mut pinned = unsafe { first.alloc_pinned::<u32>(4) }.unwrap();
        stream.memcpy_dtoh(&values, &mut pinned).unwrap();
        assert_eq!(pinned.as_slice().unwrap(), [1, 2, 3, 4]);
        assert_eq!(counters().live_allocations, 5);
    }
    first.synchronize().unwrap();
    second.check_err().unwrap();
    let expected = Counters {
        host_to_device_bytes: 3 * 16,
        device_to_host_bytes: 3 * 48,
        device_to_device_bytes: 3 * 40,
        copies: 3 * 7,
        host_waits: counters().host_waits,
        context_syncs: 3,
        ..Counters::default()
    };
    assert_eq!(counters(), expected);
}

#[test]
fn cudarc_works_and_is_counted() {
    run(&[], use_cudarc).passes();
}

#[test]
fn cudarc_works_without_pools() {
    run(&[("NO_POOLS", "1")], || {
        use_cudarc();
        let stream = stream_on(0);
        assert!(export(stream.alloc_zeros::<u8>(1).unwrap().device_ptr(&stream).0).is_ok());
    })
    .passes();
}

#[test]
fn a_missing_wait_reads_poison() {
    run(&[], || {
        let (writer, reader) = (stream_on(0), stream_on(0));
        let memory = allocate(4);
        fill(&writer, memory, 7, 4);
        assert_eq!(read(&reader, memory), [POISON; 4]);
        reader.join(&writer).unwrap();
        assert_eq!(read(&reader, memory), [7; 4]);
    })
    .passes();
}

#[test]
fn polling_an_event_runs_only_the_work_before_it() {
    run(&[], || {
        let [awaited, polled, unrelated] = [0; 3].map(stream_on);
        let host = allocate_pinned(5);
        fill(&awaited, host, 0, 1);
        polled.join(&awaited).unwrap();
        fill(&polled, host + 1, 1, 1);
        let event = polled.record_event(None).unwrap();
        for (offset, stream) in (2..).zip([&awaited, &polled, &unrelated]) {
            fill(stream, host + offset, 2, 1);
        }
        for _ in 0..3 {
            assert_eq!((event.try_is_complete(), peek(host)), (Ok(false), POISON));
        }
        assert_eq!(event.try_is_complete(), Ok(true));
        assert_eq!([0, 1, 2, 3, 4].map(|at| peek(host + at)), [0, 1, POISON, POISON, POISON]);
    })
    .passes();
}

#[test]
fn pinned_memory_is_read_late_and_pageable_memory_at_the_call() {
    run(&[], || {
        let stream = stream_on(0);
        let (device, pinned, mut pageable) = (allocate(2), allocate_pinned(1), 1u8);
        let sources = [pinned as *mut u8, &raw mut pageable];
        for (offset, source) in (0..).zip(sources) {
            unsafe { source.write_volatile(1) };
            copy(&stream, device + offset, source as u64, 1);
            unsafe { source.write_volatile(2) };
        }
        assert_eq!(read(&stream, device), [2, 1]);
    })
    .passes();
}

#[test]
fn the_legacy_stream_orders_all_but_non_blocking_streams() {
    run(&[], || {
        let context = CudaContext::new(0).unwrap();
        let (legacy, own) = (context.default_stream(), context.per_thread_stream());
        let (non_blocking, memory) = (context.new_stream().unwrap(), allocate(1));
        fill(&legacy, memory, 1, 1);
        assert_eq!(read(&non_blocking, memory), [POISON]);
        assert_eq!(read(&own, memory), [1]);
        fill(&own, memory, 2, 1);
        let on_another_thread = std::thread::spawn(move || {
            own.context().bind_to_thread().unwrap();
            read(&own, memory)
        });
        assert_eq!(on_another_thread.join().unwrap(), [1]);
        assert_eq!(read(&legacy, memory), [2]);
    })
    .passes();
}

/// These are the answers of driver 580 on an H200.
#[test]
fn memory_is_described_as_on_real_hardware() {
    run(&[], || {
        let stream = stream_on(1);
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL;
        let managed = unsafe { result::malloc_managed(64, global) }.unwrap();
        let (plain, pooled) = (allocate(64), allocate_pooled(&stream, 64));
        for (memory, exports) in [(plain, true), (pooled, false), (managed, false)] {
            let ask = |which| attribute(memory + 8, which);
            assert_eq!(ask(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), exports.into());
            assert_eq!(export(memory).err(), (!exports).then_some(CUDA_ERROR_INVALID_VALUE));
            assert_eq!(ask(CU_POINTER_ATTRIBUTE_IS_MANAGED), (memory == managed).into());
            let device_type = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64;
            assert_eq!(ask(CU_POINTER_ATTRIBUTE_MEMORY_TYPE), device_type);
            assert_eq!(ask(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL), 1);
            assert_eq!(ask(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), memory);
            assert_eq!(ask(CU_POINTER_ATTRIBUTE_RANGE_SIZE), 64);
        }
        assert_eq!(import(export(plain).unwrap()), Err(CUDA_ERROR_INVALID_CONTEXT));

        let identity = attribute(plain, CU_POINTER_ATTRIBUTE_BUFFER_ID);
        free(plain);
        assert_eq!(allocate(64), plain);
        assert_ne!(attribute(plain, CU_POINTER_ATTRIBUTE_BUFFER_ID), identity);
    })
    .passes();
}

#[test]
fn visible_devices_are_renumbered() {
    run(&[("DEVICES", "4"), ("CUDA_VISIBLE_DEVICES", "3,GPU-01010101-01,9,0")], || {
        assert_eq!(CudaContext::device_count(), Ok(2));
        let uuids = [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap().uuid().unwrap().bytes);
        assert_eq!(uuids, [[3; 16], [1; 16]]);
        assert_eq!(CudaContext::new(2).unwrap_err().0, CUDA_ERROR_INVALID_DEVICE);
    })
    .passes();
}

#[test]
fn a_kernel_reaches_a_peer_once_that_is_enabled() {
    run(&[], || {
        let far = stream_on(1);
        let source = allocate(4);
        let near = stream_on(0);
        let out = allocate(4);
        fill(&near, source, 3, 4);
        let enable = || unsafe { sys::cuCtxEnablePeerAccess(far.context().cu_ctx(), 0) };
        assert_eq!([enable(), enable()], [CUDA_SUCCESS, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED]);
        double(&near, out, source, 1);
        assert_eq!((read(&near, out), counters().kernel_launches), ([6; 4], 1));
    })
    .passes();
}

#[test]
fn an_unknown_instruction_is_refused_at_load() {
    run(&[], || {
        let ptx = ".address_size 64 .visible .entry wait() { trap; ret; }";
        let loaded = stream_on(0).context().load_module(ptx.into());
        assert_eq!(loaded.unwrap_err().0, CUDA_ERROR_INVALID_PTX);
    })
    .passes();
}
