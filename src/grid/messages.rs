//! Sending and receiving a halo's packed cells.

use std::{io, ops::Range, sync::OnceLock};

use bytemuck::Pod;
use futures_util::future::{join, join_all};
use rankwire_base::error::{Cause, invalid};
use rankwire_transport_api::device::Packer;

use super::packing::Packing;
use crate::{Comm, Error, ErrorKind, Receiver, Result, Sender, message::Borrowed};

/// A packed buffer, which lies where the field does.
pub(super) enum Packed<T> {
    Host(Vec<T>),
    Device(Box<dyn Packer>),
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
    /// Checks a field's length in bytes.
    pub fn check(&self, bytes: usize) -> Result<()> {
        if bytes == self.len * size_of::<T>() {
            return Ok(());
        }
        Err(invalid(format!(
            "the field has {} elements, and must have {}, as the halo's padded shape says",
            bytes / size_of::<T>(),
            self.len
        )))
    }

    /// Unless the buffer `is_packed`, the messages are empty, which fails the neighbours' exchange.
    pub async fn exchange(&self, packed: &mut Packed<T>, is_packed: bool) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let (sent, received) = match packed {
            Packed::Host(buffer) => {
                let (outgoing, incoming) = buffer.split_at_mut(self.packing.incoming.start);
                let outgoing = &*outgoing;
                let send = |(peer, cells): &(usize, Range<usize>)| {
                    self.sender.send(*peer, if is_packed { &outgoing[cells.clone()] } else { &[] })
                };
                join(join_all(self.packing.sends.iter().map(send)), self.receive(incoming)).await
            }
            Packed::Device(packer) => {
                let send = |(peer, cells): &(usize, Range<usize>)| {
                    self.sender.raw.send_from_device(*peer, packer.part(cells.clone()))
                };
                join(
                    join_all(self.packing.sends.iter().map(send)),
                    Box::pin(self.receive_on_device(&**packer)),
                )
                .await
            }
        };
        let failures = Vec::from_iter([received].into_iter().chain(sent).filter_map(Result::err));
        if let Some(error) = failures.iter().find(|it| it.kind() != ErrorKind::InvalidArgument) {
            self.failure.get_or_init(|| error.clone());
        }
        failures.into_iter().next().map_or(Ok(()), Err)
    }

    async fn receive(&self, mut incoming: &mut [T]) -> Result<()> {
        // Every message is taken even if one is empty, so that the next exchange gets its own.
        let mut outcome = Ok(());
        for &(peer, ref cells) in &self.packing.receives {
            let message = incoming.split_off_mut(..cells.len()).unwrap_or_default();
            if self.receiver.recv_into(peer, message).await? != cells.len() {
                outcome = outcome.and(Err(self.misfit(peer)));
            }
        }
        outcome
    }

    /// All at once, since a message that finds no receive visits the host.
    async fn receive_on_device(&self, packer: &dyn Packer) -> Result<()> {
        let receive = |(peer, cells): &(usize, Range<usize>)| {
            let room = Borrowed::on_device(cells.len() * size_of::<T>(), size_of::<T>());
            self.receiver.raw.receive_to(
                Some(*peer),
                room,
                Some(packer.part(cells.clone())),
                |_, len| len,
            )
        };
        let lens =
            Result::<Vec<_>>::from_iter(join_all(self.packing.receives.iter().map(receive)).await)?;
        let short =
            self.packing.receives.iter().zip(lens).find(|((_, cells), len)| *len != cells.len());
        short.map_or(Ok(()), |((peer, _), _)| Err(self.misfit(*peer)))
    }

    #[cold]
    fn misfit(&self, peer: usize) -> Error {
        let message = format!(
            "{} started the halo exchange with a field that was refused, as for its length",
            self.comm.group.describe(peer)
        );
        self.comm.group.error(Cause::new(
            ErrorKind::InvalidArgument,
            self.comm.world_rank_of(peer),
            message,
        ))
    }

    #[cold]
    pub fn device_failure(&self, error: io::Error) -> Error {
        self.comm.group.error(self.comm.group.engine().devices().failure(&error))
    }
}
