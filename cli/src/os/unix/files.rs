//! Files, pipes and sockets, where `std` has no call for it.

use std::fs::Permissions;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Access, access};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use crate::os::Stream;

/// An end of a pipe.
pub type Owned = std::os::fd::OwnedFd;

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// Makes temporary files with the permissions of any new one, so that they can take its place.
pub fn drafts<'a>() -> tempfile::Builder<'a, 'a> {
    let mut builder = tempfile::Builder::new();
    builder.permissions(Permissions::from_mode(0o666));
    builder
}

pub fn check_writable(path: &Path) -> io::Result<()> {
    Ok(access(path, Access::WRITE_OK)?)
}

/// Whether stdout and stderr lead to one place, as on a terminal or after `2>&1`.
pub fn streams_are_merged() -> bool {
    let identity = |file| rustix::fs::fstat(file).ok().map(|stat| (stat.st_dev, stat.st_ino));
    identity(stdout()) == identity(stderr())
}

/// Unlike `Write::write_all`, copes with a descriptor that another process has made non-blocking.
pub fn write_all(stream: Stream, mut bytes: &[u8]) -> io::Result<()> {
    let file = if stream == Stream::Stdout { stdout() } else { stderr() };
    while !bytes.is_empty() {
        match write_some(file, bytes)? {
            0 => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
            written => bytes = &bytes[written..],
        }
    }
    Ok(())
}

/// 0 if there is no room for now.
pub fn write_some(file: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    match rustix::io::write(file, bytes) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        written => Ok(written?),
    }
}

/// The bytes that wait in a pipe or socket.
pub fn unread(pipe: impl AsFd) -> usize {
    rustix::io::ioctl_fionread(pipe).unwrap_or(0) as usize
}

/// Keeps writes to `pipe` from blocking, and asks for room for `capacity` bytes.
pub fn prepare_to_feed(pipe: impl AsFd, capacity: usize) -> io::Result<()> {
    crate::os::enlarge_pipe(&pipe, capacity);
    Ok(rustix::io::ioctl_fionbio(pipe, true)?)
}

/// Whether the other end, which writes no more, is closed for reading too.
pub fn has_hung_up(socket: impl AsFd) -> bool {
    let mut probe = [PollFd::new(&socket, PollFlags::empty())];
    let has_hung_up = poll(&mut probe, Some(&Timespec::default())).is_ok()
        && probe[0].revents().contains(PollFlags::HUP);
    // TCP tells no half from a whole.
    has_hung_up || socket2::SockRef::from(&socket).tcp_nodelay().is_ok()
}
