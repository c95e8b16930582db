//! What a group offers of its links: their routes, and reaching a member's memory in place.

use std::pin::pin;

use futures_util::future::{OptionFuture, select};
use rankwire_base::error::{Cause, ErrorKind, Result};
use rankwire_transport_api::remote::{Exposed, RemoteKey, RemoteMemory};

use super::{Group, Outcome};
use crate::route::Route;

impl Group {
    /// The route to a member. This connects if need be.
    pub async fn route_to(&self, rank: usize) -> Result<Route> {
        let (peer, peers) = (self.check_rank(rank)?, &self.engine.peers);
        let is_closed = || !self.communicator.is_open();
        if !is_closed() {
            let closed = self.engine.until(|| is_closed().then_some(()));
            select(pin!(self.engine.with_link(peer, |_| ())), pin!(closed)).await;
        }
        let route = peers.lock(peer).route().filter(|_| !is_closed());
        let cause =
            || peers.gone(peer).filter(|_| !is_closed()).unwrap_or_else(|| peers.closed_here());
        route.ok_or_else(|| self.error(cause()))
    }

    /// Lets the member `rank` reach `memory` in place, if its link can do that.
    pub async fn expose(&self, rank: usize, memory: Exposed<'_>) -> Option<RemoteKey> {
        let (engine, peer) = (&self.engine, self.members[rank]);
        let preparing = match memory {
            Exposed::Window(window) => {
                engine.with_link(peer, |link| link.prepare_window(window)).await?
            }
            Exposed::Bytes(_) => None,
        };
        let _prepared = OptionFuture::from(preparing).await;
        engine.with_link(peer, |link| link.expose(memory)).await?
    }

    /// Takes back the key to a window that `rank` was given.
    pub async fn revoke_key(&self, rank: usize, key: &RemoteKey) {
        self.engine.with_link(self.members[rank], |link| link.revoke(key)).await;
    }

    /// Opens the `len` bytes that `rank` has exposed, if its link can do that.
    pub async fn open(
        &self,
        rank: usize,
        key: &RemoteKey,
        len: usize,
    ) -> Option<Box<dyn RemoteMemory>> {
        self.engine.with_link(self.members[rank], |link| link.open(key, len)).await?.ok()
    }

    /// Counts bytes that were read from the memory of `rank`.
    pub fn count_read(&self, rank: usize, len: usize) {
        self.engine.peers.lock(self.members[rank]).connection.bytes_read += len as u64;
    }

    /// Says that `rank` has read a chunk at `offset` of this rank's memory that failed its checksum.
    pub fn misread_by(&self, rank: usize, offset: usize, on_device: bool) -> Box<Cause> {
        let (engine, reader) = (&self.engine, self.members[rank]);
        let transport = if on_device { Some("gpu") } else { engine.transport_to(reader) };
        let message =
            crate::verified::misread(engine.roster(), transport, [reader, engine.rank()], offset);
        Cause::new(ErrorKind::Transport, reader, message).into()
    }

    /// Why `rank` cannot be reached any more, if that is so.
    pub fn absence(&self, rank: usize) -> Option<Cause> {
        self.engine.peers.gone(self.members[rank])
    }

    /// Ends once `rank` cannot be reached any more.
    pub fn until_absent(&self, rank: usize) -> impl Future<Output = Cause> {
        self.engine.until(move || self.absence(rank))
    }

    /// Comes before `bytes` are moved in place: lets other tasks run if that is due, and fails if
    /// `rank` has gone.
    pub async fn approach(&self, rank: usize, bytes: usize) -> Outcome {
        self.engine.pause(bytes).await;
        self.absence(rank).map_or(Ok(()), |cause| Err(cause.into()))
    }
}
