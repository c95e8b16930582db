//! The Unix socket beside a pair's rings.

use std::{
    fs,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    path::PathBuf,
};

use bytemuck::Zeroable;
use rustix::{
    io::{Errno, FdFlags},
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
        SendFlags,
    },
};
use socket2::Domain;

use super::File;
use crate::{
    note::Note,
    os::{self, Name},
};

/// With the file that a listener has to remove, if it has one.
pub struct Socket(socket2::Socket, Option<PathBuf>);

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Socket {
    fn new() -> io::Result<Self> {
        Self::own(socket2::Socket::new(Domain::UNIX, os::SOCKET_TYPE, None)?)
    }

    fn own(socket: socket2::Socket) -> io::Result<Self> {
        rankwire_transport_api::fork::close_in_children(&socket);
        // macOS would give it 8 KiB.
        socket.set_send_buffer_size(256 << 10)?;
        socket.set_nonblocking(true).map(|()| Self(socket, None))
    }

    /// `secret` is random.
    pub fn listen(secret: u64) -> io::Result<(Self, Name)> {
        let (mut socket, (address, path)) = (Self::new()?, os::address(secret)?);
        socket.0.bind(&address)?;
        socket.1 = path;
        socket.0.listen(16).map(|()| (socket, [secret, 0, 0]))
    }

    pub fn connect([name, ..]: Name) -> io::Result<Self> {
        let socket = Self::new()?;
        match socket.0.connect(&os::address(name)?.0) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound
                ) =>
            {
                Err(io::Error::other(
                    "the two are on different hosts, or in different network namespaces",
                ))
            }
            outcome => outcome.map(|()| socket),
        }
    }

    pub fn accept(&self) -> io::Result<Self> {
        Self::own(self.0.accept()?.0)
    }

    /// 0 if that is unknown.
    pub fn peer_process(&self) -> i32 {
        os::peer_process(&self.0).unwrap_or(0)
    }

    /// Sends a note with up to two `files`, all or none.
    pub fn send(&self, note: Note, files: &[&File]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let files = Vec::from_iter(files.iter().map(|file| file.as_fd()));
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&files));
        }
        let no_signal = SendFlags::from_bits_retain(libc::MSG_NOSIGNAL as u32);
        net::sendmsg(&self.0, &[IoSlice::new(bytemuck::bytes_of(&note))], &mut control, no_signal)?;
        Ok(())
    }

    /// What has been sent is there at once.
    pub fn expect_note(&self) {}

    /// The next note, if one is waiting. An error means that the peer has closed its end.
    pub fn receive(&self) -> io::Result<Option<(Note, [Option<File>; 2])>> {
        let mut note = Note::zeroed();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(bytemuck::bytes_of_mut(&mut note))];
        match net::recvmsg(self.0.as_fd(), parts, &mut control, os::RECEIVE_FLAGS) {
            Ok(message) if message.bytes == size_of::<Note>() => {}
            Ok(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(Errno::AGAIN) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
        let files = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => Some([files.next(), files.next()]),
            _ => None,
        });
        files
            .iter()
            .flatten()
            .flatten()
            .try_for_each(|file| rustix::io::fcntl_setfd(file, FdFlags::CLOEXEC))?;
        Ok(Some((note, files.unwrap_or_default())))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.1.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}
