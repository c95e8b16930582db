//! A strict stand-in for NVIDIA's `libcuda.so`, so that tests run unmodified cudarc with no GPU.
//!
//! Make this crate a dev-dependency. Then put [`library_folder`] on a child's `LD_LIBRARY_PATH`, or
//! call [`load`] before this process first uses CUDA. [`counters`] tells what the driver has done.
//!
//! # What it does to expose mistakes
//!
//! - Device addresses fault on the host, differ between processes, and are reused at once.
//! - Fresh memory is filled with [`POISON`].
//! - Work stays in its stream until something waits for it. Then only that work runs, and what it
//!   is ordered after. A query of an event or a stream waits too, but first says "not ready" thrice.
//! - Only the copies that CUDA documents as blocking do block. Pinned memory is read and written
//!   when the copy runs, not when it is queued.
//! - Kernels run in an interpreter that knows the instructions of Rankwire's PTX. A kernel can reach
//!   only the allocations that its parameters point into.
//! - A kernel that sleeps until memory changes runs by itself, with the work before it, and can reach all of
//!   its context's memory. Every thread of a block must come to the same barrier.
//! - During a stream capture, a query, a wait or an allocation spoils it unless the thread's mode allows that.
//!
//! A violation prints a line that starts with [`VIOLATION`] and aborts the process. These are:
//!
//! - a call without a current context, or on another context's stream, event or kernel;
//! - a handle that has been destroyed, and a free of what is not an allocation;
//! - an access outside an allocation, a misaligned one, and a copy whose two ends overlap;
//! - a kernel's access to another device without peer access, which never covers pool memory;
//! - a use of pool memory that is not ordered after its allocation;
//! - work on a stream that is being captured, since there are no graphs;
//! - freeing or closing memory that queued work still uses;
//! - freeing memory that a live process has open, and opening or using a handle to freed memory.
//!
//! # Settings
//!
//! A process reads these variables once. Each name starts with `CUDA_STANDIN_`, and each value is a
//! number. A switch is on unless it is 0.
//!
//! | Name | Effect |
//! |---|---|
//! | `DEVICES` | The number of devices, 2 by default |
//! | `MEMORY_MIB` | The memory of each device, 8192 by default |
//! | `INIT_ERROR` | `cuInit` returns this code |
//! | `REFUSE_IPC` | Switch: `cuIpcOpenMemHandle` fails |
//! | `NO_PEER_ACCESS` | Switch: no device can reach another, through IPC either |
//! | `NO_POOLS` | Switch: there are no memory pools, so cudarc allocates with `cuMemAlloc` |
//! | `DMA_BUF` | Switch: memory of `cuMemAlloc` has a descriptor, which is a memory file and no true dma-buf |
//! | `PEER_MEMORY` | Switch: whole pages of `cuMemAlloc` do not fault on the host, so that a software NIC can pin them |
//! | `SYNCHRONIZING_CALLS` | Switch: allocating, loading a module and opening a handle wait for the kernels that sleep |
//! | `FAULTING_KERNELS` | Switch: such a kernel fails, and so does every later wait |
//! | `DELAY_MS` | Copies, fills and kernels run no sooner than this long after they are queued |
//! | `KILL_AT_COPY` | The process gets `SIGKILL` halfway through this copy, counted from 1 |
//! | `FLIP_AT_COPY` | A bit flips in this device-to-device copy, counted from 1 |
//! | `FAULT_MIN_BYTES` | The two above count only copies of at least this size |
//! | `MAX_CONTEXT_SYNCS` | More calls of `cuCtxSynchronize` than this are a violation |
//!
//! cudarc itself calls `cuCtxSynchronize` when a `CudaContext` with no stream makes one.
//!
//! `CUDA_VISIBLE_DEVICES` takes indices and UUIDs. The UUID of device 1 is
//! `GPU-01010101-0101-0101-0101-010101010101`, and so on. For a driver that lacks a symbol, see
//! [`library_folder_without`].

#![cfg(target_os = "linux")]

mod allocation;
mod api;
mod capture;
mod context;
mod counters;
mod driver;
mod ipc;
mod library;
mod mapping;
mod memory;
mod ptx;
mod queues;
mod settings;
mod status;
mod unattended;
mod work;

pub use allocation::POISON;
pub use counters::Counters;
pub use library::{counters, library_folder, library_folder_without, load};
pub use status::VIOLATION;
