//! InfiniBand and RoCE, through libibverbs. A rail is a reliable connection.

mod channel;
mod device;
mod handle;
mod queue;
mod survey;
mod sys;

use std::io;

pub use self::survey::survey;

fn failed(call: &str, error: io::Error) -> io::Error {
    // That kind says that the host has no RDMA at all.
    let kind = Some(error.kind()).filter(|&kind| kind != io::ErrorKind::Unsupported);
    io::Error::new(kind.unwrap_or(io::ErrorKind::Other), format!("{call}: {error}"))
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
