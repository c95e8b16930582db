//! Length-prefixed messages between two ranks that have authenticated each other.

use std::{io, net::SocketAddr};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::seal::Seal;
use crate::codec;

const LONGEST_MESSAGE: usize = 64 << 20;
const PREFIX: usize = size_of::<u32>();

/// What encrypts the two directions.
pub(super) struct Seals {
    pub saying: Seal,
    pub hearing: Seal,
}

fn with_prefix(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes()[..], bytes].concat()
}

/// Reads no further than it must, so that a link can take the socket over.
pub(super) struct Conversation {
    stream: TcpStream,
    /// Known to the two ends alone.
    pub key: [u8; 32],
    /// Boxed, since the keys are large and most jobs have none.
    seals: Option<Box<Seals>>,
}

impl Conversation {
    pub fn new(stream: TcpStream, key: [u8; 32], seals: Option<Seals>) -> Self {
        Self { stream, key, seals: seals.map(Box::new) }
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
        with_prefix(&codec::to_bytes(message))
    }

    pub async fn say_encoded(&mut self, message: &[u8]) -> io::Result<()> {
        let Some(seals) = &mut self.seals else { return self.stream.write_all(message).await };
        let mut sealed = message[PREFIX..].to_vec();
        seals.saying.close(&mut sealed)?;
        self.stream.write_all(&with_prefix(&sealed)).await
    }

    pub async fn hear<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let len = self.stream.read_u32_le().await? as usize;
        if len > LONGEST_MESSAGE {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "an oversized message"));
        }
        let mut bytes = vec![0; len];
        self.stream.read_exact(&mut bytes).await?;
        if let Some(seals) = &mut self.seals {
            seals.hearing.open(&mut bytes)?;
        }
        codec::from_bytes(&bytes)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.0))
    }
}
