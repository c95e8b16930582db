//! The Unix socket beside a pair's rings.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
};

use bytemuck::{Pod, Zeroable};
use rustix::{
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType,
    },
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// One packet. It may carry descriptors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    pub kind: u64,
    pub id: u64,
    /// Where the memory lies in the file.
    pub offset: u64,
    pub len: u64,
}

impl Note {
    /// Look at the rings.
    pub const BELL: u64 = 0;
    /// A segment or a pool. The id is the token of this attempt to link.
    pub const SETUP: u64 = 1;
    /// A buffer to map.
    pub const SHARE: u64 = 2;
    /// That buffer has been dropped.
    pub const FORGET: u64 = 3;
    /// A window to map for writing.
    pub const EXPOSE: u64 = 4;
    /// That window will not be attached any more.
    pub const WITHDRAW: u64 = 5;

    pub fn new(kind: u64, id: u64) -> Self {
        Self { kind, id, offset: 0, len: 0 }
    }
}

pub struct Socket(OwnedFd);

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

/// An abstract name leaves no file, and is reachable only within one network namespace.
fn address(name: u64) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("rankwire-{name:016x}").as_bytes())?)
}

impl Socket {
    fn new() -> io::Result<Self> {
        Ok(Self::own(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?))
    }

    fn own(socket: OwnedFd) -> Self {
        rankwire_transport_api::fork::close_in_children(&socket);
        Self(socket)
    }

    pub fn listen(name: u64) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket.0, &address(name)?)?;
        net::listen(&socket.0, 16)?;
        Ok(socket)
    }

    pub fn connect(name: u64) -> io::Result<Self> {
        let socket = Self::new()?;
        match net::connect(&socket.0, &address(name)?) {
            Err(Errno::CONNREFUSED) => Err(io::Error::other(
                "the two are on different hosts, or in different network namespaces",
            )),
            outcome => Ok(outcome.map(|()| socket)?),
        }
    }

    pub fn accept(&self) -> io::Result<Self> {
        Ok(Self::own(net::accept_with(&self.0, FLAGS)?))
    }

    pub fn send(&self, note: Note, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.send_files(note, file.as_slice())
    }

    /// Sends up to two `files`, all or none.
    pub fn send_files(&self, note: Note, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        net::sendmsg(
            &self.0,
            &[IoSlice::new(bytemuck::bytes_of(&note))],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }

    /// A full socket has the peer's attention already, and a closed one needs none.
    #[cold]
    pub fn ring(&self) {
        let _ = self.send(Note::new(Note::BELL, 0), None);
    }

    /// The next note, if one is waiting. An error means that the peer has closed its end.
    pub fn receive(&self) -> io::Result<Option<(Note, Option<OwnedFd>)>> {
        Ok(self.receive_files()?.map(|(note, [file, _])| (note, file)))
    }

    /// The same, for a note with up to two files.
    pub fn receive_files(&self) -> io::Result<Option<(Note, [Option<OwnedFd>; 2])>> {
        let mut note = Note::zeroed();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(bytemuck::bytes_of_mut(&mut note))];
        match net::recvmsg(self.0.as_fd(), parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(message) if message.bytes == size_of::<Note>() => {}
            Ok(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(Errno::AGAIN) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
        let files = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => Some([files.next(), files.next()]),
            _ => None,
        });
        Ok(Some((note, files.unwrap_or_default())))
    }
}
