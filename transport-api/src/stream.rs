//! A non-blocking TCP connection that a link has taken over, encrypted or not.

use std::{io, net::TcpStream, ops::Range, sync::Arc};

use crate::{
    noise::{Cipher, LENGTH, RECORD, TAG},
    os::{receive, receive_parts, send, send_parts},
};

/// Up to this size, one buffer costs the kernel less than three.
const GATHER_UP_TO: usize = 512;
/// Up to this size, parts are copied into one record.
const ONE_RECORD_UP_TO: usize = 8 << 10;
const SHORTEST_READ: usize = 4 << 10;

/// A stream of bytes. No method blocks.
pub struct Stream {
    socket: Arc<TcpStream>,
    encrypted: Option<Box<Encrypted>>,
}

/// Memory that grows to what the traffic needs, and the part of it that is in use.
#[derive(Default)]
struct Queue {
    memory: Vec<u8>,
    used: Range<usize>,
}

struct Encrypted {
    cipher: Cipher,
    gathered: Vec<u8>,
    outgoing: Queue,
    incoming: Queue,
    decrypted: Queue,
    /// A record that failed, which is reported after what came before it.
    failure: Option<io::Error>,
}

impl Stream {
    /// With a `cipher`, all that passes is encrypted.
    pub fn new(socket: TcpStream, cipher: Option<Cipher>) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let encrypted = cipher.map(|cipher| {
            let (gathered, outgoing, incoming, decrypted) = Default::default();
            Box::new(Encrypted { cipher, gathered, outgoing, incoming, decrypted, failure: None })
        });
        Ok(Self { socket: Arc::new(socket), encrypted })
    }

    /// The socket, to watch it and to set its options.
    #[inline]
    pub fn socket(&self) -> &Arc<TcpStream> {
        &self.socket
    }

    /// Whether it has a cipher.
    #[inline]
    pub fn is_encrypted(&self) -> bool {
        self.encrypted.is_some()
    }

    /// Takes the start of `parts`, and returns how many bytes. Some may then be [held](Self::held).
    #[inline]
    pub fn write(&mut self, parts: [&[u8]; 3]) -> usize {
        if let Some(encrypted) = &mut self.encrypted {
            return encrypted.write(&self.socket, parts);
        }
        if parts.iter().map(|part| part.len()).sum::<usize>() > GATHER_UP_TO {
            return send_parts(&self.socket, parts);
        }
        let (mut gathered, mut end) = ([0; GATHER_UP_TO], 0);
        for part in parts {
            gathered[end..end + part.len()].copy_from_slice(part);
            end += part.len();
        }
        send(&self.socket, &gathered[..end])
    }

    /// How many bytes were taken, and wait for [`flush`](Self::flush).
    #[inline]
    pub fn held(&self) -> usize {
        self.encrypted.as_ref().map_or(0, |encrypted| encrypted.outgoing.used.len())
    }

    /// Sends on what is held. Returns whether nothing is any more.
    #[inline]
    pub fn flush(&mut self) -> bool {
        self.encrypted.as_mut().is_none_or(|encrypted| encrypted.flush(&self.socket))
    }

    /// Returns 0 if nothing has come, and an error once nothing more will. It may write all of `buffer`.
    #[inline]
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.encrypted {
            Some(encrypted) => encrypted.read(&self.socket, buffer),
            None => receive(&self.socket, buffer),
        }
    }

    /// Like [`read`](Self::read), and goes on into `next` if that costs nothing.
    pub fn read_and_then(&mut self, buffer: &mut [u8], next: &mut [u8]) -> io::Result<usize> {
        if self.is_encrypted() {
            return self.read(buffer);
        }
        receive_parts(&self.socket, [buffer, next])
    }

    /// Whether a read would bring something without the socket becoming readable.
    pub fn has_buffered(&self) -> bool {
        self.encrypted.as_ref().is_some_and(|it| {
            !it.decrypted.used.is_empty() || it.next_record().is_some() || it.failure.is_some()
        })
    }
}

impl Queue {
    #[inline]
    fn bytes(&self) -> &[u8] {
        &self.memory[self.used.clone()]
    }

    /// At least `len` bytes behind those in use.
    #[inline]
    fn room(&mut self, len: usize) -> &mut [u8] {
        if self.used.is_empty() || self.memory.len() - self.used.end < len {
            self.memory.copy_within(self.used.clone(), 0);
            self.used = 0..self.used.len();
        }
        if self.memory.len() - self.used.end < len {
            self.memory.resize(self.used.end + len, 0);
        }
        &mut self.memory[self.used.end..]
    }

    fn push_record(&mut self, cipher: &mut Cipher, text: &[u8]) {
        let len = cipher.encrypt(text, self.room(LENGTH + text.len() + TAG));
        self.used.end += len;
    }
}

impl Encrypted {
    fn flush(&mut self, socket: &TcpStream) -> bool {
        if !self.outgoing.used.is_empty() {
            self.outgoing.used.start += send(socket, self.outgoing.bytes());
        }
        self.outgoing.used.is_empty()
    }

    /// Each record leaves before the next is encrypted, so that the peer decrypts meanwhile.
    fn write(&mut self, socket: &TcpStream, parts: [&[u8]; 3]) -> usize {
        if !self.flush(socket) {
            return 0;
        }
        let mut long = &parts[..];
        self.gathered.clear();
        while let [part, rest @ ..] = long
            && self.gathered.len() + part.len() <= ONE_RECORD_UP_TO
        {
            self.gathered.extend_from_slice(part);
            long = rest;
        }
        let mut taken = self.gathered.len();
        if taken > 0 {
            self.outgoing.push_record(&mut self.cipher, &self.gathered);
        }
        for part in long.iter().filter(|part| !part.is_empty()) {
            for text in part.chunks(part.len().div_ceil(part.len().div_ceil(RECORD))) {
                self.outgoing.push_record(&mut self.cipher, text);
                taken += text.len();
                if !self.flush(socket) {
                    return taken;
                }
            }
        }
        self.flush(socket);
        taken
    }

    /// The length of the next record's message, once its start has come.
    fn announced(&self) -> Option<usize> {
        Some(u16::from_le_bytes(*self.incoming.bytes().first_chunk()?).into())
    }

    /// Where that message lies, once all of it has come.
    fn next_record(&self) -> Option<Range<usize>> {
        let start = self.incoming.used.start + LENGTH;
        Some(start..start + self.announced()?).filter(|it| it.end <= self.incoming.used.end)
    }

    fn read(&mut self, socket: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        loop {
            let len = self.decrypted.used.len().min(buffer.len() - filled);
            buffer[filled..filled + len].copy_from_slice(&self.decrypted.bytes()[..len]);
            self.decrypted.used.start += len;
            filled += len;
            if filled == buffer.len() {
                return Ok(filled);
            }
            if let Some(failure) = &self.failure {
                return if filled > 0 {
                    Ok(filled)
                } else {
                    Err(io::Error::new(failure.kind(), failure.to_string()))
                };
            }
            if let Some(record) = self.next_record() {
                match self.decrypt(record, &mut buffer[filled..]) {
                    Ok(len) => filled += len,
                    Err(failure) => self.failure = Some(failure),
                }
            } else if filled > 0 || self.receive(socket)? == 0 {
                return Ok(filled);
            }
        }
    }

    /// Decrypts straight into `buffer` if that has room, and returns how much went there.
    fn decrypt(&mut self, record: Range<usize>, buffer: &mut [u8]) -> io::Result<usize> {
        self.incoming.used.start = record.end;
        let message = &self.incoming.memory[record];
        if message.len() <= buffer.len() {
            return self.cipher.decrypt(message, buffer);
        }
        let len = self.cipher.decrypt(message, self.decrypted.room(message.len()))?;
        self.decrypted.used.end += len;
        Ok(0)
    }

    /// Reads the rest of a record and little more, which would only have to be moved.
    fn receive(&mut self, socket: &TcpStream) -> io::Result<usize> {
        let missing = self.announced().map_or(0, |len| LENGTH + len - self.incoming.used.len());
        let wanted = missing + SHORTEST_READ;
        let len = receive(socket, &mut self.incoming.room(wanted)[..wanted])?;
        self.incoming.used.end += len;
        Ok(len)
    }
}
