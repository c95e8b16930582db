//! Sending and receiving a halo's packed cells.

use std::{ops::Range, sync::OnceLock};

use bytemuck::Pod;
use futures_util::future::{join, join_all};
use rankwire_base::error::invalid;
use rankwire_transport_api::device::Packer;

use super::packing::Packing;
use crate::{Comm, Error, ErrorKind, Receiver, Result, Sender, message::Borrowed, place::Extent};

/// A packed buffer, which lies where the field does.
pub(super) enum Packed<T> {
    Host(Vec<T>),
    Device(Box<dyn Packer>),
}

/// A message's place in a buffer for so many `fields`.
fn scaled(cells: &Range<usize>, fields: usize) -> Range<usize> {
    cells.start * fields..cells.end * fields
}

pub(super) struct Plan<T: Pod + Send + Sync> {
    pub comm: Comm,
    pub sender: Sender<[T]>,
    pub receiver: Receiver<[T]>,
    pub packing: Packing,
    pub len: usize,
    /// After an exchange has failed halfway, the next would take its messages for its own.
    pub failure: OnceLock<Error>,
}

impl<T: Pod + Send + Sync> Plan<T> {
    pub fn check(&self, field: Extent<'_>) -> Result<()> {
        field.check().map_err(invalid)?;
        if field.len == self.len * size_of::<T>() {
            return Ok(());
        }
        Err(invalid(format!(
            "the field has {} elements, and must have {}, as the halo's padded shape says",
            field.len / size_of::<T>(),
            self.len
        )))
    }

    /// With no `fields`, the messages are empty, which fails the neighbours' exchange.
    pub async fn exchange(&self, packed: &mut Packed<T>, fields: usize) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let sends = self.packing.sends.iter().map(|(peer, cells)| (*peer, scaled(cells, fields)));
        let (sent, received) = match packed {
            Packed::Host(buffer) => {
                let (outgoing, incoming) =
                    buffer.split_at_mut(self.packing.incoming.start * fields);
                let sends = sends.map(|(peer, cells)| self.sender.send(peer, &outgoing[cells]));
                join(join_all(sends), self.receive(incoming, fields)).await
            }
            Packed::Device(packer) => {
                let send =
                    |(peer, cells)| self.sender.raw.send_from_device(peer, packer.part(cells));
                let receiving = Box::pin(self.receive_on_device(&**packer, fields));
                join(join_all(sends.map(send)), receiving).await
            }
        };
        let failures = Vec::from_iter([received].into_iter().chain(sent).filter_map(Result::err));
        // After a misfit all messages have been taken, and ranks further off go on.
        let is_misfit =
            |it: &Error| matches!(it.kind(), ErrorKind::InvalidArgument | ErrorKind::Mismatch);
        if let Some(error) = failures.iter().find(|it| !is_misfit(it)) {
            self.failure.get_or_init(|| error.clone());
        }
        failures.into_iter().next().map_or(Ok(()), Err)
    }

    async fn receive(&self, mut incoming: &mut [T], fields: usize) -> Result<()> {
        // Every message is taken even if one does not fit, so that the next exchange gets its own.
        let mut misfit = None;
        for &(peer, ref cells) in &self.packing.receives {
            let message = incoming.split_off_mut(..cells.len() * fields).unwrap_or_default();
            let len = match self.receiver.recv_into(peer, message).await {
                Ok(len) => len,
                Err(error) => Box::pin(self.discard(peer, error)).await?,
            };
            misfit = misfit.or_else(|| self.misfit(peer, len / cells.len(), fields));
        }
        misfit.map_or(Ok(()), Err)
    }

    /// All at once, since a message that finds no receive visits the host.
    async fn receive_on_device(&self, packer: &dyn Packer, fields: usize) -> Result<()> {
        let receive = |(peer, cells): &(usize, Range<usize>)| {
            let room = Borrowed::on_device(cells.len() * fields * size_of::<T>(), size_of::<T>());
            let buffer = Some(packer.part(scaled(cells, fields)));
            self.receiver.raw.receive(Some(*peer), room, buffer, |_, len| len)
        };
        let (lens, mut misfit) = (join_all(self.packing.receives.iter().map(receive)).await, None);
        for (&(peer, ref cells), len) in self.packing.receives.iter().zip(lens) {
            let len = match len {
                Ok(len) => len,
                Err(error) => self.discard(peer, error).await?,
            };
            misfit = misfit.or_else(|| self.misfit(peer, len / cells.len(), fields));
        }
        misfit.map_or(Ok(()), Err)
    }

    /// Takes a message that was too long for its receive, and returns its length.
    async fn discard(&self, peer: usize, error: Error) -> Result<usize> {
        match error.kind() {
            ErrorKind::InvalidArgument => Ok(self.receiver.recv_from(peer).await?.len()),
            _ => Err(error),
        }
    }

    /// The error, unless `peer` has sent as many fields as this rank, or this rank's were refused.
    #[inline]
    fn misfit(&self, peer: usize, theirs: usize, ours: usize) -> Option<Error> {
        (theirs != ours && ours != 0).then(|| {
            let (group, who) = (&self.comm.group, self.comm.group.describe(peer));
            let (kind, message) = match theirs {
                0 => (ErrorKind::InvalidArgument, format!("{who} started the halo exchange with a field that was refused, as for its length")),
                _ => (
                    ErrorKind::Mismatch,
                    format!("the ranks disagree on the number of fields in a halo exchange: {} has {ours}, and {who} has {theirs}", group.describe(group.rank())),
                ),
            };
            group.error(group.cause(kind, peer, message))
        })
    }
}
