//! The faults that a test can ask for.

use std::time::{Duration, Instant};

use cudarc::driver::{
    CudaContext, result,
    sys::{self, CUresult::*},
};
use rankwire_cuda_standin::{POISON, library_folder_without};

use crate::{calls::*, child::run};

#[test]
fn initialization_fails() {
    run(&[("INIT_ERROR", "803")], || {
        let error = CudaContext::new(0).unwrap_err();
        assert_eq!(error.error_name(), Ok(c"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"));
    })
    .passes();
}

#[test]
fn a_symbol_is_missing() {
    let folder = library_folder_without("cuIpcOpenMemHandle");
    run(&[("LD_LIBRARY_PATH", folder.to_str().unwrap())], || {
        let stream = stream_on(0);
        assert_eq!(read(&stream, allocate(1)), [POISON]);
        let has = |name: &str| unsafe { sys::culib().get::<extern "C" fn()>(name) }.is_ok();
        assert!(has("cuIpcGetMemHandle"));
        assert!(!has("cuIpcOpenMemHandle") && !has("cuIpcOpenMemHandle_v2"));
    })
    .passes();
}

#[test]
fn there_is_no_peer_access() {
    run(&[("NO_PEER_ACCESS", "1")], || {
        let (far, _near) = (stream_on(1), stream_on(0));
        let mut can = 1;
        assert_eq!((unsafe { sys::cuDeviceCanAccessPeer(&mut can, 0, 1) }, can), (CUDA_SUCCESS, 0));
        let enabled = unsafe { sys::cuCtxEnablePeerAccess(far.context().cu_ctx(), 0) };
        assert_eq!(enabled, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    })
    .passes();
}

#[test]
fn memory_runs_out() {
    run(&[("MEMORY_MIB", "1")], || {
        let stream = stream_on(0);
        allocate(1 << 19);
        assert_eq!(stream.context().mem_get_info(), Ok((1 << 19, 1 << 20)));
        assert_eq!(
            unsafe { result::malloc_sync(1 << 20) }.unwrap_err().0,
            CUDA_ERROR_OUT_OF_MEMORY
        );
    })
    .passes();
}

#[test]
fn streams_are_slow() {
    run(&[("DELAY_MS", "100")], || {
        let stream = stream_on(0);
        let (memory, started) = (allocate(1), Instant::now());
        fill(&stream, memory, 1, 1);
        let event = stream.record_event(None).unwrap();
        while !event.try_is_complete().unwrap() {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(started.elapsed() >= Duration::from_millis(100));
        assert_eq!(read(&stream, memory), [1]);
        assert!(started.elapsed() >= Duration::from_millis(200));
    })
    .passes();
}

#[test]
fn the_process_dies_at_a_copy() {
    let ending = run(&[("KILL_AT_COPY", "3")], || {
        let stream = stream_on(0);
        for copy in 1..=5 {
            read::<1>(&stream, allocate(1));
            eprint!("{copy}");
        }
    });
    ending.dies_of(libc::SIGKILL);
    assert_eq!(ending.0.stderr, b"12");
}

#[test]
fn a_bit_flips_in_a_copy() {
    run(&[("FLIP_AT_COPY", "2"), ("FAULT_MIN_BYTES", "4")], || {
        let stream = stream_on(0);
        let flipped_bits = [4, 3, 4, 4].map(|length| {
            let (to, from) = (allocate(4), allocate(4));
            copy(&stream, to, from, length);
            (u32::from_ne_bytes(read(&stream, to)) ^ u32::from_ne_bytes([POISON; 4])).count_ones()
        });
        assert_eq!(flipped_bits, [0, 0, 1, 0]);
    })
    .passes();
}
