//! The loopback connection beside a pair's rings. A file is passed by putting its handle into the peer's process.

use std::{
    io::{self, Read, Write},
    mem::MaybeUninit,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::windows::io::{AsRawHandle, AsRawSocket, AsSocket, BorrowedSocket, OwnedHandle},
    process, ptr,
};

use bytemuck::{Pod, Zeroable};
use rankwire_transport_api::os::{open_process, opened, read_memory, succeeded};
use windows_sys::Win32::{
    Foundation::{DUPLICATE_CLOSE_SOURCE, DUPLICATE_SAME_ACCESS, DuplicateHandle},
    Networking::WinSock::{POLLRDNORM, WSAPOLLFD, WSAPoll},
    System::Threading::{GetCurrentProcess, PROCESS_DUP_HANDLE},
};

use super::File;
use crate::{note::Note, os::Name};

/// For what the peer has sent already, in milliseconds.
const PATIENCE: i32 = 1000;

pub struct Socket {
    socket: socket2::Socket,
    /// A listener's. The caller reads it here, which proves the process id, and sends it back.
    secret: Box<u64>,
    /// Its id, which the handle keeps from being used again.
    peer: Option<(i32, OwnedHandle)>,
}

/// A note, and the values of its handles in the receiver's process.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Packet(Note, [u64; 2]);

impl AsSocket for Socket {
    fn as_socket(&self) -> BorrowedSocket<'_> {
        self.socket.as_socket()
    }
}

impl Socket {
    fn connected(stream: TcpStream, peer: i32) -> io::Result<Self> {
        let handle = open_process(peer, PROCESS_DUP_HANDLE)?;
        stream.set_nodelay(true).and(stream.set_nonblocking(true))?;
        Ok(Self { socket: stream.into(), secret: Box::default(), peer: Some((peer, handle)) })
    }

    /// `secret` is random.
    pub fn listen(secret: u64) -> io::Result<(Self, Name)> {
        let (listener, secret) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, Box::new(secret));
        listener.set_nonblocking(true)?;
        let place = u64::from(listener.local_addr()?.port()) << 32 | u64::from(process::id());
        let name = [*secret, place, ptr::from_ref(&*secret).expose_provenance() as u64];
        Ok((Self { socket: listener.into(), secret, peer: None }, name))
    }

    pub fn connect([secret, place, address]: Name) -> io::Result<Self> {
        let (peer, mut seen) = (place as i32, [0; 8]);
        if read_memory(peer, address, &mut seen).is_err() || seen != secret.to_ne_bytes() {
            return Err(io::Error::other(
                "the two are on different hosts, or run as different users",
            ));
        }
        let mut stream =
            TcpStream::connect(SocketAddr::from((Ipv4Addr::LOCALHOST, (place >> 32) as u16)))?;
        stream.write_all(bytemuck::bytes_of(&[secret, process::id().into()]))?;
        Self::connected(stream, peer)
    }

    /// Anyone on the host can connect, but only the peer knows the secret.
    pub fn accept(&self) -> io::Result<Self> {
        loop {
            wait_for(&self.socket);
            let (mut socket, mut greeting) = (self.socket.accept()?.0, [0u64; 2]);
            wait_for(&socket);
            socket.set_nonblocking(true)?;
            if socket.read_exact(bytemuck::bytes_of_mut(&mut greeting)).is_ok()
                && greeting[0] == *self.secret
            {
                return Self::connected(socket.into(), greeting[1] as i32);
            }
        }
    }

    pub fn peer_process(&self) -> i32 {
        self.peer.as_ref().map_or(0, |(id, _)| *id)
    }

    /// Sends a note with up to two `files`, all or none. Winsock takes a short write whole or not at all.
    pub fn send(&self, note: Note, files: &[&File]) -> io::Result<()> {
        let (peer, mut handles) = (
            self.peer.as_ref().ok_or(io::ErrorKind::NotConnected)?.1.as_raw_handle(),
            [ptr::null_mut(); 2],
        );
        // SAFETY: the calls write only to `handles`, and close only what they have put into the peer unannounced.
        unsafe {
            let give = |(file, there): (&&File, &mut _)| {
                succeeded(DuplicateHandle(
                    GetCurrentProcess(),
                    file.as_raw_handle(),
                    peer,
                    there,
                    0,
                    0,
                    DUPLICATE_SAME_ACCESS,
                ))
            };
            let given = files.iter().zip(&mut handles).try_for_each(give);
            let packet = Packet(note, handles.map(|handle| handle.addr() as u64));
            given
                .and_then(|()| self.socket.send(bytemuck::bytes_of(&packet)).map(drop))
                .inspect_err(|_| {
                    for handle in handles.into_iter().filter(|handle| !handle.is_null()) {
                        DuplicateHandle(
                            peer,
                            handle,
                            ptr::null_mut(),
                            ptr::null_mut(),
                            0,
                            0,
                            DUPLICATE_CLOSE_SOURCE,
                        );
                    }
                })
        }
    }

    /// Waits a moment for a note that is known to have been sent, since loopback may deliver it later.
    pub fn expect_note(&self) {
        wait_for(&self.socket);
    }

    /// The next note, if one is waiting. An error means that the peer has closed its end.
    pub fn receive(&self) -> io::Result<Option<(Note, [Option<File>; 2])>> {
        match self.socket.peek(&mut [MaybeUninit::uninit(); size_of::<Packet>()]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) if len == size_of::<Packet>() => {}
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => return Ok(None),
        }
        let mut packet = Packet::zeroed();
        (&self.socket).read_exact(bytemuck::bytes_of_mut(&mut packet))?;
        // SAFETY: the peer has put these into this process for this note alone.
        Ok(Some((
            packet.0,
            packet
                .1
                .map(|value| unsafe { opened(ptr::without_provenance_mut(value as usize)) }.ok()),
        )))
    }
}

fn wait_for(socket: &socket2::Socket) {
    let mut entry =
        WSAPOLLFD { fd: socket.as_raw_socket() as usize, events: POLLRDNORM, revents: 0 };
    // SAFETY: there is that one entry.
    unsafe { WSAPoll(&mut entry, 1, PATIENCE) };
}

impl Drop for Socket {
    fn drop(&mut self) {
        // The handles of unread notes are in this process already.
        while let Ok(Some(_)) = self.receive() {}
    }
}
