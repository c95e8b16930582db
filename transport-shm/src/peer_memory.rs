//! Reading a peer's memory in place: through a mapping, or with one copy by the kernel.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use rankwire_core::{Span, link::PeerMemory, log, os};

use crate::{mapping::Mapping, segment::Direction, socket::Socket};

/// The process at the other end of a link.
#[derive(Clone)]
pub struct Process {
    id: i32,
    /// Holds the flag that tells the peer to stop lending its private memory.
    incoming: Direction,
}

impl Process {
    /// Finds out whether the kernel lets this process read `proof` at `address` in the peer.
    pub fn probe(socket: &Socket, incoming: Direction, address: u64, proof: u64) -> Self {
        let process = Self { id: os::peer_process(socket).unwrap_or(0), incoming };
        let mut read = [0; 8];
        let outcome =
            process.read(address, &mut read).and_then(|()| match u64::from_ne_bytes(read) {
                read if read == proof => Ok(()),
                _ => Err(io::Error::other("another process has that id here")),
            });
        // A peer that has just ended is no refusal. One in another PID namespace has the id 0.
        if let Err(error) = outcome
            && (process.id == 0 || error.raw_os_error() != Some(libc::ESRCH))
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
        if !TOLD.swap(true, Ordering::Relaxed) {
            log!(
                warn,
                "process_vm_readv is refused ({error}), so large messages on this host are copied twice. \
                 To avoid that, allow the call, give the ranks one PID namespace, or use a `Buffer`"
            );
        }
    }

    fn read(&self, mut address: u64, mut destination: &mut [u8]) -> io::Result<()> {
        while !destination.is_empty() {
            let local = libc::iovec {
                iov_base: destination.as_mut_ptr().cast(),
                iov_len: destination.len(),
            };
            let remote =
                libc::iovec { iov_base: address as *mut libc::c_void, iov_len: destination.len() };
            // SAFETY: the kernel writes only to `destination`, and checks the remote range itself.
            let read = unsafe { libc::process_vm_readv(self.id, &local, 1, &remote, 1, 0) };
            if read <= 0 {
                return Err(io::Error::last_os_error());
            }
            address += read as u64;
            destination = &mut destination[read as usize..];
        }
        Ok(())
    }
}

/// Memory that only the peer has mapped.
pub struct Private {
    pub process: Process,
    pub address: u64,
}

impl PeerMemory for Private {
    fn mapped(&self) -> Option<Span<'_>> {
        None
    }

    fn read(&self, offset: usize, destination: &mut [u8]) -> io::Result<()> {
        self.process.read(self.address.wrapping_add(offset as u64), destination).inspect_err(
            |error| {
                // These two only mean that the peer has freed the memory, or has ended.
                if !matches!(error.raw_os_error(), Some(libc::EFAULT | libc::ESRCH)) {
                    self.process.note_refusal(error);
                }
            },
        )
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

impl PeerMemory for Shared {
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
