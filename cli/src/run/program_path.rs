//! Finding a program where mpirun would.

use std::env;
use std::ffi::OsStr;
use std::path::{self, Path, PathBuf};

use crate::os::child::path_in;
use crate::os::files::is_executable;

pub fn is_bare(program: &OsStr) -> bool {
    !program.to_string_lossy().contains(path::is_separator)
}

fn is_in_path(program: &OsStr, search_path: &OsStr) -> bool {
    is_bare(program)
        && env::split_paths(search_path).any(|folder| is_executable(&folder.join(program)))
}

/// Whether `word` names something to run.
pub fn is_program(word: &OsStr) -> bool {
    is_executable(Path::new(word)) || is_in_path(word, &env::var_os("PATH").unwrap_or_default())
}

/// What to execute in `directory`. After `search_path`, it is looked for there, and then here.
pub fn locate(program: &OsStr, search_path: &OsStr, directory: Option<&Path>) -> PathBuf {
    let path = Path::new(program);
    if is_in_path(program, search_path) {
        return path.into();
    }
    let found = match directory {
        Some(directory) if !is_executable(&directory.join(path)) && path.is_file() => {
            path::absolute(path).unwrap_or_else(|_| path.into())
        }
        _ if is_bare(program) && is_executable(&directory.unwrap_or(Path::new(".")).join(path)) => {
            Path::new(".").join(path)
        }
        _ => path.into(),
    };
    directory.into_iter().fold(found, path_in)
}
