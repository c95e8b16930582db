//! Asking one peer's progress thread to serve accesses.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
};

use rankwire_base::error::Cause;
use rankwire_core::{
    activity::Site,
    channel::{Due, Service},
    group::{Group, Outcome},
};
use rankwire_transport_api::remote::RemoteKey;

use super::{
    request::{CHUNK, Request, SERVICE, TAG},
    storage::{Fold, Update},
};
use crate::{Comm, Error, ErrorKind, Result};

/// How many chunks a `get` asks for ahead.
const DEPTH: usize = 8;

pub(super) struct Client {
    service: Service,
    /// The requests that write and have their place in the order, and how many of those are
    /// known to have taken effect.
    posted: AtomicU64,
    flushed: AtomicU64,
    /// The sends that have neither ended nor been dropped.
    sending: AtomicUsize,
}

impl Client {
    pub fn new(comm: &Comm, rank: usize) -> Result<Self> {
        Ok(Self {
            service: Service::find(&comm.group, rank, SERVICE, comm.terms.deadline)?,
            posted: 0.into(),
            flushed: 0.into(),
            sending: 0.into(),
        })
    }

    pub fn group(&self) -> &Group {
        self.service.requests.group()
    }

    pub fn rank(&self) -> usize {
        self.service.owner
    }

    /// Ends once `bytes` are on their way. Credit holds it back if the peer falls behind.
    pub async fn write(&self, offset: usize, bytes: &[u8], fold: Option<Fold>) -> Outcome {
        let mut message = Vec::new();
        for (offset, chunk) in (offset..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            message.clear();
            message.extend_from_slice(&Request::Write { offset, fold }.encode(0));
            message.extend_from_slice(chunk);
            let sending = self.send(&message);
            // Counted after it has its place, so that a flush which counts it comes behind it.
            self.posted.fetch_add(1, SeqCst);
            sending.await?;
        }
        Ok(())
    }

    pub async fn read(&self, offset: usize, destination: &mut [u8], site: Site) -> Outcome {
        let mut chunks = (offset..).step_by(CHUNK).zip(destination.chunks_mut(CHUNK));
        let mut asked = VecDeque::new();
        loop {
            while asked.len() < DEPTH
                && let Some((offset, chunk)) = chunks.next()
            {
                asked
                    .push_back((self.ask(Request::Get { offset, len: chunk.len() }).await?, chunk));
            }
            let Some((due, chunk)) = asked.pop_front() else { return Ok(()) };
            self.take(due, chunk, site).await?;
        }
    }

    pub async fn update(
        &self,
        offset: usize,
        operand: &[u8],
        update: Update,
        before: &mut [u8],
        site: Site,
    ) -> Outcome {
        let due = self.service.expect_reply();
        let message = [&Request::Update { offset, update }.encode(due.tag), operand].concat();
        let sending = self.send(&message);
        // If it is dropped, the next flush has to wait for it.
        let posted = self.posted.fetch_add(1, SeqCst) + 1;
        sending.await?;
        self.take(due, before, site).await?;
        // Another task's write may have been counted before it, and have its place behind it.
        let _ = self.flushed.compare_exchange(posted - 1, posted, SeqCst, SeqCst);
        Ok(())
    }

    pub async fn expose(&self, site: Site) -> Outcome<Option<RemoteKey>> {
        let reply = self.ask(Request::Expose).await?.take(site, false).await;
        Ok(reply.map_err(|error| self.explain(&error))?.get(TAG..).and_then(RemoteKey::from_bytes))
    }

    pub async fn revoke(&self, site: Site) -> Outcome {
        self.take(self.ask(Request::Revoke).await?, &mut [], site).await
    }

    /// Ends once the writes so far have taken effect, those that were dropped included.
    pub async fn flush(&self, site: Site) -> Outcome {
        let posted = self.posted.load(SeqCst);
        if self.flushed.load(SeqCst) < posted {
            self.take(self.ask(Request::Flush).await?, &mut [], site).await?;
            self.flushed.fetch_max(posted, SeqCst);
        }
        Ok(())
    }

    /// Whether a request has its place in the order and is not yet sent.
    pub fn is_sending(&self) -> bool {
        self.sending.load(SeqCst) > 0
    }

    async fn ask(&self, request: Request) -> Outcome<Due<'_>> {
        let due = self.service.expect_reply();
        self.send(&request.encode(due.tag)).await?;
        Ok(due)
    }

    /// It takes its place in the order when it is called.
    fn send<'a>(&'a self, message: &'a [u8]) -> impl Future<Output = Outcome> + Send {
        self.sending.fetch_add(1, SeqCst);
        let counted = scopeguard::guard((), |()| _ = self.sending.fetch_sub(1, SeqCst));
        let sending = self.service.requests.send(self.rank(), message);
        async move {
            let _counted = counted;
            sending.await.map_err(|error| self.explain(&error))
        }
    }

    /// The service's own errors speak of actors.
    #[cold]
    fn explain(&self, error: &Error) -> Box<Cause> {
        let (group, rank) = (self.group(), self.rank());
        Box::new(group.absence(rank).unwrap_or_else(|| {
            let message = match error.kind() {
                ErrorKind::Closed => format!(
                    "{} has dropped its window. Close an epoch on every rank before dropping it",
                    group.describe(rank)
                ),
                _ => error.to_string(),
            };
            match error.kind() {
                ErrorKind::TimedOut => Cause::timed_out(&[group.members()[rank]], message),
                kind => group.cause(kind, rank, message),
            }
        }))
    }

    async fn take(&self, due: Due<'_>, destination: &mut [u8], site: Site) -> Outcome {
        let reply = due.take(site, false).await.map_err(|error| self.explain(&error))?;
        if reply.len() != TAG + destination.len() {
            let (group, rank) = (self.group(), self.rank());
            let message = format!("{} sent a malformed reply", group.describe(rank));
            return Err(group.cause(ErrorKind::Transport, rank, message).into());
        }
        destination.copy_from_slice(&reply[TAG..]);
        Ok(())
    }
}
