//! The conformance suite's channel cases, with their slices in device memory, on the stand-in driver.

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

#[path = "../../../tests/conformance/cancellation.rs"]
mod cancellation;
#[path = "../../../tests/conformance/channels.rs"]
mod channels;
#[path = "../../../tests/conformance/closure.rs"]
mod closure;
#[path = "../../../tests/conformance/credit.rs"]
mod credit;
#[path = "../../../tests/conformance/floods.rs"]
mod floods;
mod harness;
#[path = "../../../tests/conformance/leaving.rs"]
mod leaving;
#[path = "../../../tests/conformance/lengths.rs"]
mod lengths;
#[path = "../../../tests/conformance/loss.rs"]
mod loss;
