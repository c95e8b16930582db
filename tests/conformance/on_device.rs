//! The conformance suite's channel cases, with their slices in device memory, on the stand-in driver.

#![cfg(target_os = "linux")]

/// Runs each `case: job;` between processes that share a device, and staged over TCP.
macro_rules! on_every_transport {
    ($($case:ident: $job:expr;)*) => {$(
        on_transports!($case, $job, { ipc: Transport::SHM, staged_over_tcp: Transport::TCP_V4, });
    )*};
}

macro_rules! on_transports {
    ($case:ident, $job:expr, { $($name:ident: $transport:expr,)* }) => {
        mod $case {
            use super::*;
            $(
                #[test]
                fn $name() {
                    run_on_device($job, $transport, super::$case);
                }
            )*
        }
    };
}

mod cancellation;
mod channels;
mod closure;
mod credit;
mod device_comm;
mod floods;
mod leaving;
mod lengths;
mod loss;

/// The usual harness, but for a `Comm` whose byte channels go through the device.
mod harness {
    pub use rankwire_testkit::*;

    pub use crate::device_comm::Comm;

    pub fn run_on_device(
        job: Job,
        transport: Transport,
        case: impl AsyncFnOnce(Comm) -> Result<()>,
    ) {
        let driver =
            rankwire_cuda_standin::library_folder().into_os_string().into_string().unwrap();
        let name = if transport.name == "shm" { "shm,gpu" } else { transport.name };
        job.set("LD_LIBRARY_PATH", driver.leak())
            .set("CUDA_STANDIN_DEVICES", "1")
            .set("CUDA_STANDIN_MAX_CONTEXT_SYNCS", "0")
            .run(Transport { name, ..transport }, async |world| case(Comm(world)).await);
    }
}
