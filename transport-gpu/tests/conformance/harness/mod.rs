//! The conformance suite's harness, but for a `Comm` whose byte channels go through the device.
#![allow(dead_code, unused_imports, unexpected_cfgs, reason = "the host's suite uses the rest")]

#[path = "../../../../tests/conformance/harness/abandon.rs"]
mod abandon;
#[path = "../../../../tests/conformance/harness/checks.rs"]
mod checks;
#[path = "../../../../tests/conformance/harness/job.rs"]
mod job;
#[path = "../../../../tests/conformance/harness/marks.rs"]
mod marks;
mod on_device;
#[path = "../../../../tests/conformance/harness/processes.rs"]
mod processes;
#[path = "../../../../tests/conformance/harness/rank.rs"]
mod rank;
#[path = "../../../../tests/conformance/harness/seccomp.rs"]
mod seccomp;
#[path = "../../../../tests/conformance/harness/transport.rs"]
mod transport;

pub use rankwire::{Result, prelude::*};

pub use self::{
    abandon::*, checks::*, job::*, marks::*, on_device::Comm, processes::*, rank::*, seccomp::*,
    transport::*,
};

pub fn run_on_device(job: Job, transport: Transport, case: impl AsyncFnOnce(Comm) -> Result<()>) {
    let driver = rankwire_cuda_standin::library_folder().into_os_string().into_string().unwrap();
    let name = if transport.name == "shm" { "shm,gpu" } else { transport.name };
    job.set("LD_LIBRARY_PATH", driver.leak())
        .set("CUDA_STANDIN_DEVICES", "1")
        .set("CUDA_STANDIN_MAX_CONTEXT_SYNCS", "0")
        .run(Transport { name, ..transport }, async |world| case(Comm(world)).await);
}
