//! Windows.

pub mod child;
mod cpus;
pub mod files;
pub mod input;
pub mod limits;
pub mod pipes;
pub mod process_tree;
pub mod signals;

use std::{
    ffi::OsString,
    process::{self, Command, ExitCode},
};

pub use self::cpus::usable_cpus;

/// Undoes `OsStr::as_encoded_bytes`, also of another system.
pub fn text_of(bytes: &[u8]) -> OsString {
    String::from_utf8_lossy(bytes).into_owned().into()
}

/// A status has 32 bits here, and an `ExitCode` 8. So a larger one ends the process at once.
pub fn exit_code(status: u32) -> ExitCode {
    u8::try_from(status).unwrap_or_else(|_| process::exit(status as i32)).into()
}

/// Every child is in this process's job object.
pub fn die_with_parent(_: &mut Command) {
    // Starting the agent reports a failure.
    let _ = process_tree::adopt_orphans();
}
