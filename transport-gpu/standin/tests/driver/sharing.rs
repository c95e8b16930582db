//! Memory shared between two processes. The case imports, and steers an exporter through pipes.

use std::{
    io::{Read, Write, stderr, stdin},
    process::{Child, Stdio},
    sync::Arc,
};

use cudarc::driver::{
    CudaStream,
    sys::{CUipcMemHandle, CUresult::*},
};
use rankwire_cuda_standin::VIOLATION;

use crate::{
    calls::*,
    child::{Ending, command, play, run},
};

const SIZE: usize = 8192;
/// Frees the last allocation, if any, and offers a new one.
const RENEW: u8 = b'n';
/// Answers with the allocation's first byte.
const READ: u8 = b'r';

/// Each allocation is filled with its number. Answers go to standard error, which the test harness
/// leaves alone.
fn serve() {
    let stream = stream_on(0);
    let (mut memory, mut number) = (0, 0);
    for order in stdin().lock().bytes() {
        if order.unwrap() == READ {
            stderr().write_all(&read::<1>(&stream, memory)).unwrap();
            continue;
        }
        free(memory);
        (memory, number) = (allocate(SIZE), number + 1);
        fill(&stream, memory, number, SIZE);
        stream.synchronize().unwrap();
        stderr().write_all(&memory.to_ne_bytes()).unwrap();
        stderr()
            .write_all(&export(memory + 4096).unwrap().reserved.map(|it| it.to_ne_bytes()[0]))
            .unwrap();
    }
    // The importer is gone, and the case has its result.
    std::mem::forget(stream);
}

struct Exporter(Child);

impl Exporter {
    fn ask<const N: usize>(&mut self, order: u8) -> [u8; N] {
        self.0.stdin.as_mut().unwrap().write_all(&[order]).unwrap();
        let mut answer = [0; N];
        self.0.stderr.as_mut().unwrap().read_exact(&mut answer).unwrap();
        answer
    }

    /// The address in the exporter, and the handle of a place in the middle.
    fn renew(&mut self) -> (u64, CUipcMemHandle) {
        let answer: [u8; 72] = self.ask(RENEW);
        let reserved = std::array::from_fn(|index| answer[8 + index] as _);
        (u64::from_ne_bytes(*answer.first_chunk().unwrap()), CUipcMemHandle { reserved })
    }

    fn kill(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn share(settings: &[(&str, &str)], body: impl FnOnce(&Arc<CudaStream>, &mut Exporter)) -> Ending {
    play("exporter", serve);
    run(settings, || {
        // It inherits standard output, so the test waits for its end too.
        let child = command("exporter").stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
        body(&stream_on(0), &mut Exporter(child.unwrap()));
    })
}

#[test]
fn both_see_the_same_memory_from_its_base() {
    share(&[], |stream, exporter| {
        let (theirs, handle) = exporter.renew();
        assert_ne!(allocate(SIZE), theirs);
        let mapping = import(handle).unwrap();
        assert_eq!(read(stream, mapping), [1; SIZE]);
        double(stream, mapping, mapping, 1);
        assert_eq!(exporter.ask(READ), [2]);

        assert_eq!(import(handle), Ok(mapping));
        close(mapping);
        assert_eq!((counters().ipc_opens, counters().open_mappings), (2, 1));
        close(mapping);
        assert_eq!(counters().open_mappings, 0);
        let (again, handle) = exporter.renew();
        assert_eq!((again, read(stream, import(handle).unwrap())), (theirs, [2]));
    })
    .passes();
}

#[test]
fn a_mapping_outlives_its_killed_exporter() {
    share(&[], |stream, exporter| {
        let handle = exporter.renew().1;
        let mapping = import(handle).unwrap();
        exporter.kill();
        assert_eq!(read(stream, mapping), [1; SIZE]);
        close(mapping);
        assert_eq!(import(handle), Err(CUDA_ERROR_INVALID_HANDLE));
    })
    .passes();
}

#[test]
fn opening_is_refused() {
    share(&[("REFUSE_IPC", "1")], |_, exporter| {
        assert_eq!(import(exporter.renew().1), Err(CUDA_ERROR_MAP_FAILED));
    })
    .passes();
}

#[test]
fn opening_on_another_device_needs_peer_access() {
    share(&[("NO_PEER_ACCESS", "1")], |_, exporter| {
        let handle = exporter.renew().1;
        assert!(import(handle).is_ok());
        let _other = stream_on(1);
        assert_eq!(import(handle), Err(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED));
    })
    .passes();
}

#[test]
fn a_free_before_the_close_is_caught() {
    share(&[], |_, exporter| {
        import(exporter.renew().1).unwrap();
        exporter.0.stdin.take().unwrap().write_all(&[RENEW]).unwrap();
        let mut report = String::new();
        exporter.0.stderr.as_mut().unwrap().read_to_string(&mut report).unwrap();
        assert!(report.starts_with(VIOLATION) && report.contains("another process has it open"));
    })
    .passes();
}

#[test]
fn a_stale_handle_is_caught() {
    share(&[], |_, exporter| {
        let handle = exporter.renew().1;
        exporter.renew();
        _ = import(handle);
    })
    .is_caught("the handle is stale");
}

#[test]
fn a_close_under_queued_work_is_caught() {
    share(&[], |stream, exporter| {
        let mapping = import(exporter.renew().1).unwrap();
        fill(stream, mapping, 0, 1);
        close(mapping);
    })
    .is_caught("queued work still uses it");
}
