//! What Linux and macOS have in common.

pub mod child;
pub mod files;
pub mod input;
pub mod limits;
pub mod pipes;
pub mod process_tree;
pub mod signals;

use std::{ffi::OsString, os::unix::ffi::OsStringExt, process::ExitCode};

/// Undoes `OsStr::as_encoded_bytes`, also of another system.
pub fn text_of(bytes: &[u8]) -> OsString {
    OsString::from_vec(bytes.into())
}

/// A rank on Windows may have a status that does not fit.
pub fn exit_code(status: u32) -> ExitCode {
    u8::try_from(status).unwrap_or(u8::MAX).into()
}
