//! One rank's part in a window, in bytes, whether an epoch is open or not.

use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use futures_util::future::try_join_all;
use rankwire_base::error::{Cause, invalid};
use rankwire_collectives::Collective;
use rankwire_core::{
    activity::{Name, Site},
    group::{Call, Group, Outcome},
};

use super::{
    client::Client,
    remote::Remote,
    request::CHUNK,
    server,
    storage::{Fold, Step, Storage, Update},
};
use crate::{Comm, Error, ErrorKind, Result};

pub(super) struct Member {
    /// A group that only the window uses.
    pub comm: Comm,
    storage: Arc<dyn Storage>,
    pub element_size: usize,
    /// Each rank's number of elements.
    lens: Vec<usize>,
    /// Made on first use, like the links.
    remotes: Vec<OnceLock<Box<Remote>>>,
}

/// An access, as the program called it.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub name: Name,
    pub site: Site,
    pub rank: usize,
    /// In elements.
    pub offset: usize,
}

impl Access {
    pub fn refuse(self, reason: &str) -> Error {
        invalid(format!("{} at {} cannot be right: {reason}", self.name, self.site))
    }
}

impl Member {
    pub fn new(
        comm: Comm,
        storage: Arc<dyn Storage>,
        element_size: usize,
        lens: Vec<usize>,
    ) -> Result<Self> {
        server::spawn(&comm.group, storage.clone())?;
        let remotes = lens.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { comm, storage, element_size, lens, remotes })
    }

    pub fn group(&self) -> &Arc<Group> {
        &self.comm.group
    }

    /// This rank's number of elements.
    pub fn len(&self) -> usize {
        self.lens[self.comm.rank()]
    }

    pub async fn set_open(&self, open: bool) -> Outcome {
        self.storage.set_open(open).await.map_err(|reason| server::failure(self.group(), &reason))
    }

    /// A `put`, or with a `fold`, an `accumulate`.
    pub async fn write(&self, access: Access, bytes: &[u8], fold: Option<Fold>) -> Result<()> {
        let (remote, offset) = self.locate(access, bytes.len())?;
        let outcome = match (remote, fold) {
            (Some(remote), None) => remote.put(offset, bytes, access.site).await,
            (Some(remote), Some(_)) => remote.client.write(offset, bytes, fold).await,
            (None, _) => self.write_here(offset, bytes, fold).await,
        };
        outcome.map_err(|cause| self.fail(access, *cause))
    }

    pub async fn read(&self, access: Access, destination: &mut [u8]) -> Result<()> {
        let outcome = match self.locate(access, destination.len())? {
            (Some(remote), offset) => remote.get(offset, destination, access.site).await,
            (None, offset) => self.read_here(offset, destination).await,
        };
        outcome.map_err(|cause| self.fail(access, *cause))
    }

    /// Changes one element, and returns what it was.
    pub async fn update<T: Pod>(
        &self,
        access: Access,
        operand: &[u8],
        update: Update,
    ) -> Result<T> {
        if operand.len() > CHUNK {
            return Err(access.refuse(&format!("its operands may have {CHUNK} bytes at most")));
        }
        let mut before = vec![0; size_of::<T>()];
        let outcome = match self.locate(access, before.len())? {
            (Some(remote), offset) => {
                remote.client.update(offset, operand, update, &mut before, access.site).await
            }
            (None, offset) => {
                let before = &mut before[..];
                self.step_here(operand.len(), || {
                    self.storage.update(offset, operand, update, before)
                })
                .await
            }
        };
        outcome.map_err(|cause| self.fail(access, *cause))?;
        Ok(bytemuck::pod_read_unaligned(&before))
    }

    /// Ends once all that any rank began before it has taken effect. No access may be polled again.
    pub async fn synchronize(&self, collective: &mut Collective) -> Outcome {
        let (site, remotes) =
            (collective.call().site(), self.remotes.iter().filter_map(OnceLock::get));
        let settling: Vec<_> = remotes.map(|remote| remote.settle(site)).collect();
        try_join_all(settling).await?;
        collective.barrier().await
    }

    /// Checks an access of `bytes`. Gives the peer, if it needs one, and the offset in bytes.
    pub fn locate(&self, access: Access, bytes: usize) -> Result<(Option<&Remote>, usize)> {
        let (Access { rank, offset, .. }, group) = (access, self.group());
        let Some(&len) = self.lens.get(rank) else {
            return Err(access.refuse(&group.out_of_range("rank", rank)));
        };
        let count = bytes / self.element_size;
        if offset > len || count > len - offset {
            return Err(access.refuse(&format!(
                "{count} elements at offset {offset} are out of range: the window of {} has {len}",
                group.describe(rank)
            )));
        }
        let offset = offset * self.element_size;
        if rank == group.rank() || count == 0 {
            return Ok((None, offset));
        }
        if let Some(remote) = self.remotes[rank].get() {
            return Ok((Some(remote), offset));
        }
        let remote = Remote::new(Client::new(&self.comm, rank)?, len * self.element_size);
        Ok((Some(self.remotes[rank].get_or_init(|| Box::new(remote))), offset))
    }

    /// Takes a `step` on `len` bytes of this rank's own storage.
    async fn step_here<'a>(&self, len: usize, step: impl FnOnce() -> Step<'a>) -> Outcome {
        self.group().approach(self.comm.rank(), len).await?;
        step().await.map_err(|reason| server::failure(self.group(), &reason))
    }

    async fn write_here(&self, offset: usize, bytes: &[u8], fold: Option<Fold>) -> Outcome {
        for (offset, chunk) in (offset..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            self.step_here(chunk.len(), || self.storage.write(offset, chunk, fold)).await?;
        }
        Ok(())
    }

    pub async fn read_here(&self, offset: usize, destination: &mut [u8]) -> Outcome {
        for (offset, chunk) in (offset..).step_by(CHUNK).zip(destination.chunks_mut(CHUNK)) {
            self.step_here(chunk.len(), || self.storage.read(offset, chunk)).await?;
        }
        Ok(())
    }

    /// Breaks the window's group, so that every rank's next fence fails, and names the origin.
    #[cold]
    pub fn fail(&self, Access { name, site, .. }: Access, mut cause: Cause) -> Error {
        match Call::begin(self.group(), name, site, self.comm.terms.deadline) {
            Ok(mut call) => drop(call.end::<()>(Err(cause.clone().into()))),
            // The target has merely given up because of this earlier failure.
            Err(earlier) if cause.kind == ErrorKind::Closed => return earlier,
            Err(_) => {}
        }
        let rank = self.group().engine().rank();
        cause.message = format!("{name} at {site} failed on rank {rank}: {}", cause.message);
        self.group().error(cause)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // The server holds the group too, and ends only when it is closed.
        self.group().begin_closing();
    }
}
