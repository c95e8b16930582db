//! Rankwire's transport for CUDA device memory.
//!
//! A call works in a workspace: streams, pinned memory, and a bounce buffer from the device's pool that is
//! exported once. Peers import it, and only ever read. Every call into the driver that
//! could wait for the device is made on another thread, and events are polled.
//!
//! This crate is not a stable interface. Programs depend on `rankwire`.

mod buffer;
mod capture;
mod device;
mod driver;
mod executor;
mod inspect;
mod lease;
mod packer;
mod resident;
mod stream;
mod waiting;
mod workspace;

pub use buffer::{CudaBuffer, ProgramStream, zeroed};
pub use cudarc;
pub use driver::{context, device_count};
pub use inspect::inspect;
pub use resident::{Enqueued, EnqueuedBuffer, StreamQueue, Ticket};
