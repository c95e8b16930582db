//! Reading a peer's memory in place: through a mapping, or with one copy by the kernel.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use rankwire_transport_api::{log, remote::RemoteMemory, span::Span};

use crate::{
    mapping::Mapping,
    os::{self, READ_CALL, Socket},
    segment::Direction,
};

/// The process at the other end of a link.
#[derive(Clone)]
pub struct Process {
    id: i32,
    /// Holds the flag that tells the peer to stop lending its private memory.
    incoming: Direction,
}

impl Process {
    /// Finds out whether the kernel lets this process read `proof` at `address` in the peer.
    pub fn probe(socket: &Socket, incoming: Direction, [proof, address]: [u64; 2]) -> Self {
        let process = Self { id: socket.peer_process(), incoming };
        let mut read = [0; 8];
        let outcome =
            process.read(address, &mut read).and_then(|()| match u64::from_ne_bytes(read) {
                read if read == proof => Ok(()),
                _ => Err(io::Error::other("another process has that id here")),
            });
        // A peer that has just ended is no refusal. One in another PID namespace has the id 0.
        if let Err(error) = outcome
            && (process.id == 0 || !os::has_ended(&error))
        {
            process.note_refusal(&error);
        }
        process
    }

    pub fn is_readable(&self) -> bool {
        self.incoming.reads_refused().load(Ordering::Relaxed) == 0
    }

    fn note_refusal(&self, error: &io::Error) {
        static TOLD: AtomicBool = AtomicBool::new(false);
        self.incoming.reads_refused().store(1, Ordering::Relaxed);
        if error.kind() != io::ErrorKind::Unsupported && !TOLD.swap(true, Ordering::Relaxed) {
            log!(
                WARN,
                "{READ_CALL} is refused ({error}), so large messages on this host are copied twice. \
                 To avoid that, allow the call, give the ranks one PID namespace, or use a `Buffer`"
            );
        }
    }

    fn read(&self, address: u64, destination: &mut [u8]) -> io::Result<()> {
        rankwire_transport_api::os::read_memory(self.id, address, destination)
    }
}

/// Memory that only the peer has mapped.
pub struct Private {
    pub process: Process,
    pub address: u64,
}

impl RemoteMemory for Private {
    fn read(&self, offset: usize, destination: &mut [u8]) -> io::Result<()> {
        let address = self.address.wrapping_add(offset as u64);
        self.process.read(address, destination).inspect_err(|error| {
            if !os::is_unmapped(error) && !os::has_ended(error) {
                self.process.note_refusal(error);
            }
        })
    }
}

/// Part of a peer's `Buffer`.
pub struct Shared {
    pub mapping: Arc<Mapping>,
    pub offset: usize,
    pub len: usize,
}

impl Shared {
    fn span(&self) -> Span<'_> {
        self.mapping.span().skip(self.offset).take(self.len)
    }
}

impl RemoteMemory for Shared {
    fn mapped(&self) -> Option<Span<'_>> {
        Some(self.span())
    }

    fn read(&self, offset: usize, destination: &mut [u8]) -> io::Result<()> {
        let source = self.span().skip(offset).take(destination.len());
        if source.len() < destination.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        source.copy_to(destination);
        Ok(())
    }
}
