//! Files, pipes and sockets, where `std` has no call for it.

use std::{
    fs::File,
    io::{self, IsTerminal, Write, stderr, stdout},
    mem::ManuallyDrop,
    os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle},
    path::Path,
    ptr,
};

use rankwire_base::os::succeeded;
use windows_sys::Win32::{
    Foundation::CompareObjectHandles,
    System::Pipes::{PIPE_NOWAIT, SetNamedPipeHandleState},
};

use crate::os::Stream;

/// A pipe that does not block takes nothing of a write that is longer than its buffer.
const LONGEST_WRITE: usize = 4096;

/// An end of a pipe.
pub type Owned = OwnedHandle;

/// A program may be named without its `.exe`.
pub fn is_executable(path: &Path) -> bool {
    let is_program = path.extension().is_some_and(|it| {
        ["exe", "com", "bat", "cmd"].iter().any(|known| it.eq_ignore_ascii_case(known))
    });
    is_program && path.is_file() || path.with_added_extension("exe").is_file()
}

/// A temporary file has the permissions of any new one.
pub fn drafts<'a>() -> tempfile::Builder<'a, 'a> {
    tempfile::Builder::new()
}

pub fn check_writable(path: &Path) -> io::Result<()> {
    File::options().append(true).open(path).map(drop)
}

/// Whether stdout and stderr lead to one place, as on a console or after `2>&1`.
pub fn streams_are_merged() -> bool {
    // SAFETY: the call takes no memory.
    stdout().is_terminal() && stderr().is_terminal()
        || unsafe { CompareObjectHandles(stdout().as_raw_handle(), stderr().as_raw_handle()) } != 0
}

/// A console is given text, whatever its code page. Anything else gets the bytes as they are.
pub fn write_all(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    let text = stream.is_terminal().then(|| String::from_utf8_lossy(bytes));
    let file: &mut dyn Write = if stream == Stream::Stdout { &mut stdout() } else { &mut stderr() };
    file.write_all(text.as_deref().map_or(bytes, str::as_bytes)).and_then(|()| file.flush())
}

/// 0 if there is no room for now.
pub fn write_some(pipe: &Owned, bytes: &[u8]) -> io::Result<usize> {
    // SAFETY: the file is never dropped, and is used only while the pipe is borrowed.
    let mut file = ManuallyDrop::new(unsafe { File::from_raw_handle(pipe.as_raw_handle()) });
    let mut written = 0;
    while written < bytes.len() {
        match file.write(&bytes[written..bytes.len().min(written + LONGEST_WRITE)])? {
            0 => break,
            length => written += length,
        }
    }
    Ok(written)
}

/// A pipe's writer is not told, so what it has written counts as read.
pub fn unread(_: &Owned) -> usize {
    0
}

/// Keeps writes to `pipe` from blocking.
pub fn prepare_to_feed(pipe: &Owned, _capacity: usize) -> io::Result<()> {
    // SAFETY: the call reads only the mode.
    succeeded(unsafe {
        SetNamedPipeHandleState(pipe.as_raw_handle(), &PIPE_NOWAIT, ptr::null(), ptr::null())
    })
}

/// TCP tells no half-closed connection from a closed one.
pub fn has_hung_up<S>(_: &S) -> bool {
    true
}
