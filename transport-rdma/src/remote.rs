//! A peer's window or device, as the calls that reach it see it.

use std::{future::poll_fn, io, ops::Range, sync::Weak, task::Poll};

use parking_lot::Mutex;
use rankwire_transport_api::{BoxFuture, device::NicBuffer, remote::RemoteMemory};

use crate::connection::{Connection, DeviceKey, Progress, Request};

pub struct Reach {
    /// Weak, so that it ends with the link.
    pub connection: Weak<Mutex<Connection>>,
    pub polls_before_parking: u32,
}

pub struct Window {
    pub reach: Reach,
    pub ticket: u64,
}

pub struct OnDevice {
    pub reach: Reach,
    pub key: DeviceKey,
}

impl Reach {
    fn with<T>(&self, action: impl FnOnce(&mut Connection) -> T) -> io::Result<T> {
        let closed = || io::Error::new(io::ErrorKind::NotConnected, "the link is closed");
        Ok(action(&mut self.connection.upgrade().ok_or_else(closed)?.lock()))
    }

    async fn pursue(&self, mut progress: Progress, mut request: Request<'_>) -> io::Result<()> {
        // Gives up the access's chunks when its future is dropped.
        let _abandon = scopeguard::guard(progress.ticket, |ticket| {
            let _ = self.with(|connection| connection.drop_access(ticket));
        });
        let mut polls = 0;
        poll_fn(|context| {
            let waker = (polls >= self.polls_before_parking).then(|| context.waker());
            polls = if waker.is_some() { 0 } else { polls + 1 };
            let outcome =
                self.with(|connection| connection.pursue(&mut progress, &mut request, waker))?;
            if outcome.is_none() && waker.is_none() {
                context.waker().wake_by_ref();
            }
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Window {
    async fn access(&self, offset: usize, len: usize, request: Request<'_>) -> io::Result<()> {
        let progress =
            self.reach.with(|connection| connection.begin_access(self.ticket, offset, len))?;
        self.reach.pursue(progress, request).await
    }
}

impl RemoteMemory for Window {
    fn put<'a>(&'a self, offset: usize, bytes: &'a [u8]) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(self.access(offset, bytes.len(), Request::Put(bytes)))
    }

    fn get<'a>(
        &'a self,
        offset: usize,
        destination: &'a mut [u8],
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(self.access(offset, destination.len(), Request::Get(destination)))
    }

    fn settle(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(self.access(0, 0, Request::Settle))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = self.reach.with(|connection| connection.detach(self.ticket));
    }
}

impl OnDevice {
    /// Returns how many reads it took.
    async fn read(
        &self,
        landing: &NicBuffer,
        from: Option<(usize, Range<usize>)>,
    ) -> io::Result<usize> {
        let begin = |connection: &mut Connection| {
            connection
                .device_reads(&self.key, landing, from)
                .map(|reads| (reads.len(), connection.begin_reads(reads)))
        };
        let (count, progress) = self.reach.with(begin)??;
        self.reach.pursue(progress, Request::Await).await.map(|()| count)
    }
}

impl RemoteMemory for OnDevice {
    fn get_to_device<'a>(
        &'a self,
        offset: usize,
        landing: &'a NicBuffer,
        to: Range<usize>,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move { self.read(landing, Some((offset, to))).await.map(drop) })
    }

    fn get_proofs<'a>(&'a self, landing: &'a NicBuffer) -> BoxFuture<'a, io::Result<Vec<u64>>> {
        Box::pin(async { self.read(landing, None).await.map(|count| vec![self.key.proof; count]) })
    }
}
