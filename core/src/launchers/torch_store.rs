//! The key-value store that torchrun's agent serves at `MASTER_PORT`.
//!
//! The store outlives restarts, and the agents disagree on how many there have been. So each rank
//! draws a ticket, and rank 0 stamps its notice with the last ticket drawn. A notice whose stamp has
//! reached a rank's ticket was written after that rank started.
//!
//! The wire format is that of PyTorch's `TCPStoreBackend.hpp`: native-endian, with lengths as u64.

use std::{io, time::Duration};

use futures_util::future::select_ok;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
    time,
};

use super::notice::Notice;

const MAGIC: u32 = 0x3C85_F7CE;
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const READY: u8 = 0;
const LONGEST_VALUE: u64 = 2048;
const STAMP_EVERY: Duration = Duration::from_millis(20);

pub(super) struct TorchStore {
    stream: TcpStream,
    /// Both keys as they are sent.
    tickets: Vec<u8>,
    notice: Vec<u8>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

impl TorchStore {
    pub async fn connect(host: &str, port: u16, round: u32) -> io::Result<Self> {
        let addresses = lookup_host((host, port)).await?;
        let attempts: Vec<_> =
            addresses.map(|address| Box::pin(TcpStream::connect(address))).collect();
        if attempts.is_empty() {
            return Err(io::Error::other("its name has no address"));
        }
        let (stream, _) = select_ok(attempts).await?;
        stream.set_nodelay(true)?;
        let key = |name| string(&format!("/rankwire/{round}/{name}"));
        let mut store = Self { stream, tickets: key("tickets"), notice: key("notice") };
        store.stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat()).await?;
        Ok(store)
    }

    pub async fn take_ticket(&mut self) -> io::Result<u64> {
        self.add_tickets(1).await
    }

    /// Stores `notice`, for the ranks that have drawn their tickets.
    pub async fn post(&mut self, notice: &Notice) -> io::Result<()> {
        let stamp = self.add_tickets(0).await?;
        let value = string(&format!("{stamp} {notice}"));
        self.stream.write_all(&[&[SET][..], &self.notice, &value].concat()).await
    }

    /// If the store goes away, so does the job, and the other ranks say why.
    pub async fn keep_posting(mut self, notice: Notice) {
        while self.post(&notice).await.is_ok() {
            time::sleep(STAMP_EVERY).await;
        }
    }

    /// Rank 0's notice, if it was written after `ticket` was drawn.
    pub async fn read(&mut self, ticket: u64) -> io::Result<Option<Notice>> {
        self.stream.write_all(&[&[CHECK][..], &1u64.to_ne_bytes(), &self.notice].concat()).await?;
        if self.stream.read_u8().await? != READY {
            return Ok(None);
        }
        self.stream.write_all(&[&[GET][..], &self.notice].concat()).await?;
        let mut value = vec![0; self.read_number().await?.min(LONGEST_VALUE) as usize];
        self.stream.read_exact(&mut value).await?;
        let parsed = str::from_utf8(&value).ok().and_then(|text| {
            let (stamp, notice) = text.split_once(' ')?;
            Some((stamp.parse::<u64>().ok()?, Notice::parse(notice)?))
        });
        let (stamp, notice) =
            parsed.ok_or_else(|| io::Error::other("it speaks another protocol"))?;
        Ok((stamp >= ticket).then_some(notice))
    }

    async fn add_tickets(&mut self, count: u64) -> io::Result<u64> {
        self.stream.write_all(&[&[ADD][..], &self.tickets, &count.to_ne_bytes()].concat()).await?;
        self.read_number().await
    }

    async fn read_number(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.stream.read_exact(&mut bytes).await?;
        Ok(u64::from_ne_bytes(bytes))
    }
}
