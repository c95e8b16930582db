//! The Noise protocol, by which two ends that share a key authenticate and encrypt a connection.
//!
//! The pattern is `NNpsk0`: each connection gets keys of its own, so what was recorded stays
//! secret even if the shared key later does not. A record is a 16-bit length and a Noise message.

use std::io;

use snow::{HandshakeState, TransportState};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// A handshake message without a payload: a public key and a tag.
const HANDSHAKE: usize = 32 + TAG;
pub(crate) const TAG: usize = 16;
pub(crate) const LENGTH: usize = size_of::<u16>();
/// The most plaintext in a record. With its framing, it fits one offloaded TCP segment.
pub const RECORD: usize = 64_000;

/// What the two ends share.
pub type Key = [u8; 32];

/// Both directions of one connection.
pub struct Cipher(Box<TransportState>);

fn start(key: &Key, prologue: &[u8], is_caller: bool) -> io::Result<Box<HandshakeState>> {
    let build = || {
        let builder = snow::Builder::new(PROTOCOL.parse()?).psk(0, key)?.prologue(prologue)?;
        if is_caller { builder.build_initiator() } else { builder.build_responder() }
    };
    build().map(Box::new).map_err(io::Error::other)
}

fn wrong_key(_: impl Sized) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "the other end has another key")
}

fn finish(state: HandshakeState) -> io::Result<Cipher> {
    Ok(Cipher(Box::new(state.into_transport_mode().map_err(io::Error::other)?)))
}

/// A call that waits for its answer.
pub struct Calling(Box<HandshakeState>);

/// The caller's side. It sends the `prologue` too, which the listener has to read first.
pub async fn call(stream: &mut TcpStream, key: &Key, prologue: &[u8]) -> io::Result<Calling> {
    let (mut state, mut message) = (start(key, prologue, true)?, [0; HANDSHAKE]);
    state.write_message(&[], &mut message).map_err(io::Error::other)?;
    stream.write_all(&[prologue, &message].concat()).await?;
    Ok(Calling(state))
}

impl Calling {
    /// Reads the answer. It fails with `PermissionDenied` if the keys differ.
    pub async fn finish(mut self, stream: &mut TcpStream) -> io::Result<Cipher> {
        let mut message = [0; HANDSHAKE];
        stream.read_exact(&mut message).await?;
        self.0.read_message(&message, &mut []).map_err(wrong_key)?;
        finish(*self.0)
    }
}

/// The listener's side. The caller may be a recording, until it has sent a record.
///
/// A caller with another key is answered with zeros, so that it can tell that from a lost connection.
pub async fn answer(stream: &mut TcpStream, key: &Key, prologue: &[u8]) -> io::Result<Cipher> {
    let mut message = [0; HANDSHAKE];
    stream.read_exact(&mut message).await?;
    let mut state = start(key, prologue, false)?;
    if let Err(error) = state.read_message(&message, &mut []) {
        stream.write_all(&[0; HANDSHAKE]).await?;
        return Err(wrong_key(error));
    }
    state.write_message(&[], &mut message).map_err(io::Error::other)?;
    stream.write_all(&message).await?;
    finish(*state)
}

/// Encrypts a short text for whoever has `key`, as the payload of a handshake's first message.
pub fn encrypt_alone(key: &Key, text: &[u8]) -> io::Result<Vec<u8>> {
    let mut message = vec![0; HANDSHAKE + text.len()];
    start(key, b"alone", true)?.write_message(text, &mut message).map_err(io::Error::other)?;
    Ok(message)
}

/// The reverse of [`encrypt_alone`].
pub fn decrypt_alone(key: &Key, message: &[u8]) -> io::Result<Vec<u8>> {
    let mut text = vec![0; message.len()];
    let len = start(key, b"alone", false)?.read_message(message, &mut text).map_err(wrong_key)?;
    text.truncate(len);
    Ok(text)
}

impl Cipher {
    /// Writes the next record, of up to [`RECORD`] bytes of `text`, and returns its length.
    pub fn encrypt(&mut self, text: &[u8], record: &mut [u8]) -> usize {
        let (length, message) = record.split_at_mut(LENGTH);
        let len = self.0.write_message(text, message).expect("a record has room for its text");
        length.copy_from_slice(&(len as u16).to_le_bytes());
        LENGTH + len
    }

    /// Decrypts the next record's `message`. `text` must be as long, and the result is shorter.
    pub fn decrypt(&mut self, message: &[u8], text: &mut [u8]) -> io::Result<usize> {
        self.0.read_message(message, text).map_err(|_| {
            io::Error::new(io::ErrorKind::InvalidData, "bytes that were changed on their way")
        })
    }

    /// Sends `bytes` as records, of which only the last is not full.
    pub async fn send(&mut self, stream: &mut TcpStream, bytes: &[u8]) -> io::Result<()> {
        let count = bytes.len() / RECORD + 1;
        let (mut records, mut end) = (vec![0; bytes.len() + count * (LENGTH + TAG)], 0);
        for text in bytes.chunks(RECORD).chain([&[][..]]).take(count) {
            end += self.encrypt(text, &mut records[end..]);
        }
        stream.write_all(&records).await
    }

    /// Receives up to `longest` bytes that were [sent](Self::send) at once, and reads no further.
    pub async fn receive(&mut self, stream: &mut TcpStream, longest: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let (start, len) = (bytes.len(), usize::from(stream.read_u16_le().await?));
            if start + len > longest + TAG {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "an oversized message"));
            }
            let mut message = vec![0; len];
            stream.read_exact(&mut message).await?;
            bytes.resize(start + len, 0);
            let len = self.decrypt(&message, &mut bytes[start..])?;
            bytes.truncate(start + len);
            if len < RECORD {
                return Ok(bytes);
            }
        }
    }
}
