//! The part of libibverbs that the transport uses. Nothing else names the binding.

mod device;
mod memory;
mod queue;

use std::{io, ptr::NonNull};

// With both, the linker would take the loader's static `libibverbs.a` for the real library anyway.
#[cfg(feature = "rdma")]
use rdma_mummy_sys::{self as sys, ibv_query_port as query_port};
#[cfg(not(feature = "rdma"))]
use rdma_sys::{self as sys, ___ibv_query_port as query_port};

pub use self::{
    device::{Device, PortState},
    memory::{Access, Pages, Registration},
    queue::{Channel, Completion, Path, Queue, RECEIVE_DEPTH, SEND_DEPTH, Verb, Work},
};

fn failed(call: &str, error: io::Error) -> io::Error {
    // That kind says that the host has no RDMA at all.
    let kind = Some(error.kind()).filter(|&kind| kind != io::ErrorKind::Unsupported);
    io::Error::new(kind.unwrap_or(io::ErrorKind::Other), format!("{call}: {error}"))
}

/// The result of a call that gives null and sets `errno`.
fn created<T>(call: &str, pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| failed(call, io::Error::last_os_error()))
}

/// The result of a call that returns an error's number, or else -1.
#[inline]
fn checked(call: &str, status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(failed(call, io::Error::from_raw_os_error(status))),
        _ => Err(failed(call, io::Error::last_os_error())),
    }
}
