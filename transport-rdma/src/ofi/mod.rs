//! EFA, Omni-Path, Slingshot and any other provider, through libfabric.
//!
//! A rank has one reliable datagram endpoint on each NIC. A rail is a [stream](stream) of numbered messages between
//! two of them, with reads and writes beside it.

mod domain;
mod endpoint;
mod info;
mod multiplexer;
mod operations;
mod queue;
mod slots;
mod stream;
mod survey;
mod sys;

use std::io;

pub use self::survey::survey;

fn failed(call: &str, code: i32) -> io::Error {
    // Only this kind tells anything: the locked-memory limit may be the cause.
    let kind = match code {
        libc::ENOMEM | libc::EPERM => io::ErrorKind::OutOfMemory,
        _ => io::ErrorKind::Other,
    };
    io::Error::new(kind, format!("{call}: {}", sys::describe(code)))
}

/// The result of a call that returns an error's number, negated.
fn checked(call: &str, status: i32) -> io::Result<()> {
    if status < 0 { Err(failed(call, -status)) } else { Ok(()) }
}
