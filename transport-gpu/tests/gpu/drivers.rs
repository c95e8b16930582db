//! With a driver that is missing or broken, host jobs run and device calls say why they cannot.

use rankwire::{cuda, prelude::*};
use rankwire_cuda_standin::library_folder_without;

use crate::job::Job;

fn expect_refusal(job: Job, reason: &str) {
    job.run_bare(async |world| {
        assert_eq!(world.allreduce_value(1u32, Sum).await?, 2);
        for error in [cuda::device_count().unwrap_err(), cuda::context(0).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Transport);
            assert!(error.to_string().contains(reason), "{error}");
        }
        assert!(rankwire_transport_gpu::inspect()[0].detail.contains(reason));
        Ok(world.barrier().await?)
    });
}

#[test]
fn no_driver() {
    // On a machine that has a real one, that one is told to show no device.
    let job = Job::of(2).driver(|| "/nonexistent".into()).set("CUDA_VISIBLE_DEVICES", "");
    // SAFETY: this loads the driver, if there is one.
    let is_present = unsafe { cuda::cudarc::driver::sys::is_culib_present() };
    expect_refusal(
        job,
        if is_present { "CUDA_VISIBLE_DEVICES" } else { "there is no CUDA driver" },
    );
}

#[test]
fn a_driver_that_does_not_start() {
    expect_refusal(
        Job::of(2).set("CUDA_STANDIN_INIT_ERROR", 100),
        "cuInit gave CUDA_ERROR_NO_DEVICE",
    );
}

#[test]
fn a_driver_that_lacks_a_symbol() {
    let job = Job::of(2).driver(|| library_folder_without("cuIpcOpenMemHandle"));
    expect_refusal(job, "lacks cuIpcOpenMemHandle");
}

#[test]
fn a_slice_made_without_the_library_still_gets_an_error() {
    Job::of(1).driver(|| library_folder_without("cuIpcGetMemHandle")).run_bare(async |world| {
        let stream = cuda::cudarc::driver::CudaContext::new(0)?.default_stream();
        let error = world.allreduce(&mut stream.alloc_zeros::<f32>(4)?, Sum).await.unwrap_err();
        assert!(error.to_string().contains("lacks cuIpcGetMemHandle"), "{error}");
        Ok(())
    });
}
