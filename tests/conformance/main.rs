//! What every transport must do, checked over real processes.
//!
//! A case is an `async fn(Comm) -> Result<()>` that each rank runs. Naming it, with its
//! [`Job`](harness::Job), in its module's `on_every_transport!` makes one test per transport.
//! A new transport adds a line to that macro.

/// Runs each `case: job;` on every transport.
macro_rules! on_every_transport {
    ($($case:ident: $job:expr;)*) => {$(
        on_transports!($case, $job, {
            shm: Transport::SHM,
            #[ignore = "needs tests/softroce-vm"]
            rdma: Transport::RDMA,
            #[ignore = "needs libfabric"]
            ofi: Transport::OFI,
            #[cfg(target_os = "linux")]
            shm_without_reads: Transport::SHM_WITHOUT_READS,
            tcp_v4: Transport::TCP_V4,
            tcp_v6: Transport::TCP_V6,
            #[cfg(feature = "quic")]
            quic: Transport::QUIC,
        });
    )*};
}

macro_rules! on_transports {
    ($case:ident, $job:expr, { $($(#[$attribute:meta])* $name:ident: $transport:expr,)* }) => {
        mod $case {
            use super::*;
            $(
                #[test]
                $(#[$attribute])*
                fn $name() {
                    $job.run($transport, super::$case);
                }
            )*
        }
    };
}

mod abandoned_calls;
mod addressing;
mod cancellation;
mod channels;
mod closure;
#[cfg(target_os = "linux")]
mod containers;
mod credit;
mod encryption;
mod engine;
mod firewalls;
mod floods;
#[cfg(unix)]
mod forks;
mod garbage;
mod growth;
mod hosts;
mod integrity;
mod joining;
mod launchers;
mod leaving;
mod lengths;
mod loss;
mod memory;
mod mixed;
#[cfg(target_os = "linux")]
mod ofi;
mod outages;
#[cfg(feature = "quic")]
mod quic;
mod rails;
mod rdma;
#[cfg(all(target_os = "linux", not(rankwire_portable)))]
mod reads;
mod recovery;
#[cfg(target_os = "linux")]
mod resets;
mod resources;
mod routes;
#[cfg(target_os = "linux")]
mod scale;
mod settings;
mod silence;
mod simulations;
#[cfg(target_os = "linux")]
mod soak;
#[cfg(target_os = "linux")]
mod strangers;
mod topology;
mod types;
mod undelivered;
mod windows;

use rankwire_testkit as harness;
