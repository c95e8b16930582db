//! The two ways in which a call fails: an error code, or a violation.

use std::{cell::Cell, ffi::CStr, fmt, io::Write};

/// How the line that reports a violation starts.
pub const VIOLATION: &str = "CUDA stand-in: violation";

/// A `CUresult` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Error(pub u32);

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($name:ident = $code:literal,)*) => {
        impl Error {
            $(pub const $name: Self = Self($code);)*

            pub fn name(self) -> Option<&'static CStr> {
                let name = match self {
                    Self(0) => "CUDA_SUCCESS\0",
                    $(Self::$name => concat!("CUDA_ERROR_", stringify!($name), "\0"),)*
                    _ => return None,
                };
                CStr::from_bytes_with_nul(name.as_bytes()).ok()
            }
        }
    };
}

errors! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    STUB_LIBRARY = 34,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    MAP_FAILED = 205,
    ALREADY_MAPPED = 208,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    SYSTEM_DRIVER_MISMATCH = 803,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_IMPLICIT = 906,
    UNKNOWN = 999,
}

thread_local! {
    static CALL: Cell<&'static str> = const { Cell::new("") };
}

/// Runs the body of the exported function `name`.
pub(crate) fn call(name: &'static str, body: impl FnOnce() -> Result) -> u32 {
    CALL.set(name);
    body().map_or_else(|error| error.0, |()| 0)
}

pub(crate) fn require(condition: bool, error: Error) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

#[cold]
pub(crate) fn abort_with(what: fmt::Arguments) -> ! {
    // One write, so that other processes cannot break the line up.
    let line = format!("{VIOLATION} in {} (process {}): {what}\n", CALL.get(), std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
    std::process::abort()
}

macro_rules! violation {
    ($($what:tt)*) => { $crate::status::abort_with(format_args!($($what)*)) };
}
pub(crate) use violation;
