//! Reaching one peer's window: in place where the link can do that, and else by asking.

use std::{
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use rankwire_base::{error::Cause, log};
use rankwire_core::{activity::Site, group::Outcome};
use rankwire_transport_api::{BoxFuture, remote::RemoteMemory};

use super::client::Client;
use crate::ErrorKind;

/// It only ever moves down this list.
#[derive(Clone)]
enum Way {
    Untried,
    Direct(Arc<dyn RemoteMemory>),
    /// A direct write may still land, until the peer has revoked its key.
    Failed,
    Served,
}

pub(super) struct Remote {
    pub client: Client,
    /// The window's length in bytes.
    len: usize,
    way: Mutex<Way>,
    /// The direct accesses that have not ended. Dropping one does not count it down.
    unended: AtomicUsize,
}

impl Remote {
    pub fn new(client: Client, len: usize) -> Self {
        Self { client, len, way: Mutex::new(Way::Untried), unended: 0.into() }
    }

    pub async fn put(&self, offset: usize, bytes: &[u8], site: Site) -> Outcome {
        while let Some(window) = self.direct(bytes.len(), site).await? {
            if self.attempt(|| window.put(offset, bytes)).await? {
                return Ok(());
            }
        }
        self.client.write(offset, bytes, None).await
    }

    pub async fn get(&self, offset: usize, destination: &mut [u8], site: Site) -> Outcome {
        while let Some(window) = self.direct(destination.len(), site).await? {
            if self.attempt(|| window.get(offset, destination)).await? {
                return Ok(());
            }
        }
        self.client.read(offset, destination, site).await
    }

    /// Ends once nothing that this rank has begun can still reach the peer's window.
    ///
    /// No access can be polled any more, so those that have not ended were dropped or forgotten.
    pub async fn settle(&self, site: Site) -> Outcome {
        if self.client.is_sending() {
            let group = self.client.group();
            let message = format!(
                "{} forgot an access to a window halfway, and no later one can pass it. \
                 Await or drop every access",
                group.describe(group.rank())
            );
            return Err(Cause::new(ErrorKind::Cancelled, group.engine().rank(), message).into());
        }
        if let Way::Direct(window) = self.way()
            && self.unended.load(SeqCst) > 0
        {
            self.attempt(|| window.settle()).await?;
            self.unended.store(0, SeqCst);
        }
        self.revoke_if_failed(site).await?;
        self.client.flush(site).await
    }

    fn way(&self) -> Way {
        self.way.lock().clone()
    }

    /// The window itself, if `len` bytes may be moved in place now.
    async fn direct(&self, len: usize, site: Site) -> Outcome<Option<Arc<dyn RemoteMemory>>> {
        let (group, rank) = (self.client.group(), self.client.rank());
        if matches!(self.way(), Way::Untried) {
            let opened = match self.client.expose(site).await? {
                Some(key) => group.open(rank, &key, self.len).await,
                None => None,
            };
            let way = &mut *self.way.lock();
            if matches!(way, Way::Untried) {
                *way = opened.map_or(Way::Served, |window| Way::Direct(window.into()));
            }
        }
        let Way::Direct(window) = self.way() else {
            return self.revoke_if_failed(site).await.map(|()| None);
        };
        // It must not overtake an `accumulate` that has returned.
        self.client.flush(site).await?;
        group.approach(rank, len).await?;
        Ok(Some(window))
    }

    /// Returns whether `access` succeeded. If not, no later one is direct.
    async fn attempt<'a>(
        &self,
        access: impl FnOnce() -> BoxFuture<'a, io::Result<()>>,
    ) -> Outcome<bool> {
        let (group, rank) = (self.client.group(), self.client.rank());
        self.unended.fetch_add(1, SeqCst);
        let outcome = match select(access(), pin!(group.until_absent(rank))).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right((cause, _)) => return Err(cause.into()),
        };
        if let Err(error) = &outcome
            && let way @ Way::Direct(_) = &mut *self.way.lock()
        {
            *way = Way::Failed;
            log!(
                WARN,
                "the window of {} cannot be reached in place any more ({error}), so that rank's \
                 progress thread serves the accesses",
                group.describe(rank)
            );
        }
        self.unended.fetch_sub(1, SeqCst);
        Ok(outcome.is_ok())
    }

    async fn revoke_if_failed(&self, site: Site) -> Outcome {
        if matches!(self.way(), Way::Failed) {
            self.client.revoke(site).await?;
            *self.way.lock() = Way::Served;
        }
        Ok(())
    }
}
