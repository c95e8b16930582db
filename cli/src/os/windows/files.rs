//! Files, pipes and sockets, where `std` has no call for it.

use std::{
    fs::{File, Permissions},
    io::{self, IsTerminal, Write},
    mem::ManuallyDrop,
    os::windows::io::{AsRawHandle, BorrowedHandle, FromRawHandle, OwnedHandle},
    path::Path,
    ptr,
};

use rankwire_base::os::succeeded;
use windows_sys::Win32::{
    Foundation::CompareObjectHandles,
    System::{
        Console::*,
        Pipes::{PIPE_NOWAIT, SetNamedPipeHandleState},
    },
};

/// A pipe that does not block takes nothing of a write that is longer than its buffer.
const LONGEST_WRITE: usize = 4096;

/// An end of a pipe.
pub type Owned = OwnedHandle;

fn standard(which: STD_HANDLE) -> BorrowedHandle<'static> {
    // SAFETY: this program never closes those.
    unsafe { BorrowedHandle::borrow_raw(GetStdHandle(which)) }
}

pub fn stdin() -> BorrowedHandle<'static> {
    standard(STD_INPUT_HANDLE)
}

pub fn stdout() -> BorrowedHandle<'static> {
    standard(STD_OUTPUT_HANDLE)
}

pub fn stderr() -> BorrowedHandle<'static> {
    standard(STD_ERROR_HANDLE)
}

/// A program may be named without its `.exe`.
pub fn is_executable(path: &Path) -> bool {
    let is_program = path.extension().is_some_and(|it| {
        ["exe", "com", "bat", "cmd"].iter().any(|known| it.eq_ignore_ascii_case(known))
    });
    is_program && path.is_file() || path.with_added_extension("exe").is_file()
}

/// A temporary file has those of any new one.
pub fn usual_permissions() -> Option<Permissions> {
    None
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

fn as_file(handle: &impl AsRawHandle) -> ManuallyDrop<File> {
    // SAFETY: the file is never dropped, and callers use it only while they hold the handle.
    ManuallyDrop::new(unsafe { File::from_raw_handle(handle.as_raw_handle()) })
}

/// A console is given text, whatever its code page. Anything else gets the bytes as they are.
pub fn write_all(file: BorrowedHandle, bytes: &[u8]) -> io::Result<()> {
    if !file.is_terminal() {
        return as_file(&file).write_all(bytes);
    }
    let (text, mut console): (_, Box<dyn Write>) = (
        String::from_utf8_lossy(bytes),
        if file.as_raw_handle() == stdout().as_raw_handle() {
            Box::new(io::stdout())
        } else {
            Box::new(io::stderr())
        },
    );
    console.write_all(text.as_bytes()).and_then(|()| console.flush())
}

/// 0 if there is no room for now.
pub fn write_some(pipe: &Owned, bytes: &[u8]) -> io::Result<usize> {
    let mut written = 0;
    while written < bytes.len() {
        match as_file(pipe).write(&bytes[written..bytes.len().min(written + LONGEST_WRITE)])? {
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
