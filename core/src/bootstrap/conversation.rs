//! Encrypted messages between two ranks that have authenticated each other.

use std::{io, net::SocketAddr};

use rankwire_codec as codec;
use rankwire_transport_api::{
    noise::{Cipher, Key},
    stream::Stream,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::net::TcpStream;

const LONGEST_MESSAGE: usize = 64 << 20;

/// A connection between two ranks that have proved themselves to each other.
pub trait Line: Send + 'static {
    /// Sends one message.
    fn say(
        &mut self,
        message: &(impl Serialize + Sync),
    ) -> impl Future<Output = io::Result<()>> + Send;

    /// Receives one message. Dropping the future before any of it has come loses nothing.
    fn hear<T: DeserializeOwned>(&mut self) -> impl Future<Output = io::Result<T>> + Send;
}

/// Reads no further than it must, so that a link can take the socket over.
pub(super) struct Conversation {
    stream: TcpStream,
    cipher: Cipher,
    /// Known to the two ends alone.
    pub key: Key,
}

impl Conversation {
    pub fn new(stream: TcpStream, cipher: Cipher, key: Key) -> Self {
        Self { stream, cipher, key }
    }

    /// This end's address, and the other's.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.stream.local_addr()?, self.stream.peer_addr()?))
    }

    /// The connection for a link, which goes on encrypting only if it `encrypts`.
    pub fn into_stream(self, encrypts: bool) -> io::Result<Stream> {
        Stream::new(self.stream.into_std()?, encrypts.then_some(self.cipher))
    }
}

impl Line for Conversation {
    async fn say(&mut self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        let bytes = codec::to_bytes(message);
        self.cipher.send(&mut self.stream, &bytes).await
    }

    async fn hear<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let bytes = self.cipher.receive(&mut self.stream, LONGEST_MESSAGE).await?;
        codec::from_bytes(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}
