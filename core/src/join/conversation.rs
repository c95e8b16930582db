//! Length-prefixed messages between two ranks that have authenticated each other.

use std::{io, net::SocketAddr};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::codec;

const LONGEST_MESSAGE: usize = 64 << 20;

/// Reads no further than it must, so that a link can take the socket over.
pub(super) struct Conversation {
    stream: TcpStream,
    /// Known to the two ends alone.
    pub key: [u8; 32],
}

impl Conversation {
    pub fn new(stream: TcpStream, key: [u8; 32]) -> Self {
        Self { stream, key }
    }

    /// This end's address, and the other's.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.stream.local_addr()?, self.stream.peer_addr()?))
    }

    pub fn into_socket(self) -> io::Result<std::net::TcpStream> {
        self.stream.into_std()
    }

    pub async fn say(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.say_encoded(&Self::encode(message)).await
    }

    pub fn encode(message: &impl Serialize) -> Vec<u8> {
        let bytes = codec::to_bytes(message);
        [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
    }

    pub async fn say_encoded(&mut self, message: &[u8]) -> io::Result<()> {
        self.stream.write_all(message).await
    }

    pub async fn hear<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let len = self.stream.read_u32_le().await? as usize;
        if len > LONGEST_MESSAGE {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "an oversized message"));
        }
        let mut bytes = vec![0; len];
        self.stream.read_exact(&mut bytes).await?;
        codec::from_bytes(&bytes)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.0))
    }
}
