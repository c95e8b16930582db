//! What stands in for Linux's `/proc`, on any other system.

pub mod devices;
pub mod jobs;

use std::{env, io, path::PathBuf, process::Command};

use tempfile::NamedTempFile;

/// A command that runs this very program.
pub fn this_program() -> Command {
    Command::new(env::current_exe().unwrap_or_else(|_| "rankwire".into()))
}

/// It has its program's name.
pub fn name_this_process(_: &std::ffi::CStr) -> io::Result<()> {
    Ok(())
}

/// A temporary file, a path at which this user's other processes can open it, and what removes it.
pub fn shared_temporary_file() -> io::Result<(std::fs::File, PathBuf, Box<dyn Send>)> {
    let (file, path) = NamedTempFile::new()?.into_parts();
    Ok((file, path.to_path_buf(), Box::new(path)))
}
