//! What a new process inherits, and what it does not.

use std::{
    fs::File,
    io::{self, PipeReader, stderr, stdin, stdout},
    os::windows::{
        io::{AsRawHandle, RawHandle},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command},
    ptr,
};

use rankwire_base::os::{opened, succeeded};
use windows_sys::Win32::{
    Foundation::{HANDLE_FLAG_INHERIT, SetHandleInformation},
    System::Threading::*,
};

use crate::os::Limit;

fn set_inheritable(handle: RawHandle, is_so: bool) -> io::Result<()> {
    // SAFETY: the call takes no memory, and closes nothing.
    succeeded(unsafe { SetHandleInformation(handle, HANDLE_FLAG_INHERIT, is_so.into()) })
}

/// Gives the child a hidden console of its own, where the user's Ctrl-C does not reach.
pub fn start_own_session(command: &mut Command) {
    command.creation_flags(CREATE_NO_WINDOW);
}

/// Keeps this process's standard streams from children that are given others.
pub fn withhold_inherited_descriptors() -> io::Result<()> {
    // A process may lack some of them.
    for stream in [stdin().as_raw_handle(), stdout().as_raw_handle(), stderr().as_raw_handle()] {
        let _ = set_inheritable(stream, false);
    }
    Ok(())
}

/// A child inherits its cores, so it never runs on any others.
pub fn spawn_rank(command: &mut Command, cpus: &[usize], _: Limit) -> io::Result<Child> {
    let (wanted, mut own) = (cpus.iter().fold(0, |mask, cpu| mask | 1 << cpu), 0);
    if wanted == 0 {
        return command.spawn();
    }
    // SAFETY: the calls write only the masks.
    unsafe {
        succeeded(GetProcessAffinityMask(GetCurrentProcess(), &mut own, &mut 0))?;
        succeeded(SetProcessAffinityMask(GetCurrentProcess(), wanted))?;
        let spawned = command.spawn();
        SetProcessAffinityMask(GetCurrentProcess(), own);
        spawned
    }
}

/// The path by which a child that starts in `directory` finds `program` there. Windows would look in the parent's.
pub fn path_in(program: PathBuf, directory: &Path) -> PathBuf {
    directory.join(program)
}

/// Lets children inherit `pipe`, and returns the number by which one can [`take_over`].
pub fn hand_down(pipe: &PipeReader) -> io::Result<usize> {
    withhold_inherited_descriptors()?;
    set_inheritable(pipe.as_raw_handle(), true)?;
    Ok(pipe.as_raw_handle().addr())
}

/// Call this once.
pub fn take_over(number: usize) -> io::Result<File> {
    let handle = ptr::without_provenance_mut(number);
    set_inheritable(handle, false)?;
    // SAFETY: the launcher has handed it down for this.
    unsafe { opened(handle) }.map(File::from)
}

/// The words of a command. Quotes join, and a backslash is part of a path.
pub fn split_command(command: &str) -> Option<Vec<String>> {
    // No command line holds a NUL.
    Some(
        shlex::split(&command.replace('\\', "\0"))?
            .into_iter()
            .map(|word| word.replace('\0', "\\"))
            .collect(),
    )
}

/// What another host's `cmd.exe` is to run: the `named` program, or else the one at this one's `own` path, or in `PATH`.
///
/// PowerShell and Unix shells understand a name without spaces or backslashes too.
pub fn remote_command(named: Option<&str>, own: Option<&str>, arguments: &str) -> Option<String> {
    let is_plain =
        |path: &str| path.chars().all(|it| it.is_alphanumeric() || "_-./\\:".contains(it));
    // Quotes do not keep `cmd.exe` from reading these.
    let is_quotable = |path: &&str| !path.contains(['"', '%', '!', '$', '`', '\r', '\n']);
    Some(match (named, own.filter(is_quotable)) {
        (Some(path), _) if is_plain(path) => format!("{path} {arguments}"),
        (Some(path), _) => format!("\"{}\" {arguments}", Some(path).filter(is_quotable)?),
        (None, Some(path)) => {
            format!("if exist \"{path}\" (\"{path}\" {arguments}) else (rankwire {arguments})")
        }
        (None, None) => format!("rankwire {arguments}"),
    })
}
