//! Filling the ghost cells round each rank's block.

use std::{
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
};

use bytemuck::Pod;
use futures_util::future::{join, join_all};
use rankwire_base::error::{Cause, invalid};
use rankwire_collectives::Operation;
use rankwire_core::group::Work;

use super::{Grid, check_agreement, packing::Packing, regions};
use crate::{
    Comm, Error, ErrorKind, Pending, Receiver, Result, Sender, comm::groups::compare, pending::lend,
};

/// Whether a halo includes the ghosts that lie diagonally beyond a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Corners {
    /// Edges and corners are filled too, as a box stencil needs.
    Yes,
    /// Only the faces are filled, which is enough for a star stencil.
    No,
}

/// A plan for filling the ghost cells of arrays of one shape, made by [`Grid::halo`].
pub struct Halo<T: Pod + Send + Sync> {
    plan: Arc<Plan<T>>,
    /// Kept between exchanges, so that they allocate little.
    spare: Option<Vec<T>>,
    /// The exchange that was started last, until it is finished.
    unfinished: Option<Pending<Vec<T>>>,
}

struct Plan<T: Pod + Send + Sync> {
    comm: Comm,
    sender: Sender<[T]>,
    receiver: Receiver<[T]>,
    packing: Packing,
    len: usize,
    /// After an exchange has failed halfway, the next would take its messages for its own.
    failure: OnceLock<Error>,
}

/// An exchange that is under way. If it is dropped, its ghosts are thrown away.
///
/// This rank's cells still reach its neighbours, and closing the grid's group waits for that.
#[must_use = "call `finish` to fill the ghosts"]
pub struct Exchange<'a, T: Pod + Send + Sync>(&'a mut Halo<T>);

impl<const D: usize> Grid<D> {
    /// Plans the exchange of `width` ghost cells on each side of every rank's block.
    ///
    /// `padded_shape` is that of this rank's row-major array, ghosts included. `width` may exceed a
    /// neighbour's block.
    ///
    /// ```
    /// # use rankwire::prelude::*;
    /// # rankwire::block_on(rankwire::local(3, |world| async move {
    /// let grid = world.grid([0], [true]).await?;
    /// let mut field = [0, world.rank(), world.rank(), 0];
    /// let mut halo = grid.halo::<usize>([4], 1, Corners::No).await?;
    /// let exchange = halo.start(&field)?;
    /// // Work on the interior here.
    /// exchange.finish(&mut field).await?;
    /// assert_eq!(Some(field[3]), grid.neighbor(0, 1));
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if the shape leaves no room for the ghosts, or if blocks that share a face
    /// differ in its size. This follows the [rules for collectives](Comm#collectives) on the grid's
    /// group, which give its other errors and cancel safety.
    #[track_caller]
    pub fn halo<T: Pod + Send + Sync>(
        &self,
        padded_shape: [usize; D],
        width: usize,
        corners: Corners,
    ) -> impl Future<Output = Result<Halo<T>>> + Send {
        let len = padded_shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent));
        let checked = match len
            .and_then(|len| isize::try_from(len.checked_mul(size_of::<T>())?).ok())
        {
            None => Err(format!("no array has the shape {padded_shape:?}")),
            Some(_) if padded_shape.iter().all(|extent| extent / 2 >= width) => Ok(()),
            Some(_) => Err(format!(
                "the shape {padded_shape:?} must include the ghosts, so be at least {} along every axis",
                width.saturating_mul(2)
            )),
        };
        let begun = self.comm.begin_on::<T>(Operation::Halo, false, checked);
        async move {
            let (mut collective, comm) = (begun?, &self.comm);
            let own = [&[width, usize::from(corners == Corners::Yes)], &padded_shape[..]].concat();
            let show = |words: &[usize]| {
                format!("width {} and Corners::{}", words[0], ["No", "Yes"][words[1].min(1)])
            };
            let all = compare(&mut collective, &own, |collective, all| {
                let arguments = all.chunks(own.len()).map(|words| &words[..2]);
                check_agreement(collective, "halo", arguments, show)
            })
            .await?;
            let extents = self.extents(|rank, axis| all[rank * own.len() + 2 + axis], width)?;
            let (outgoing, incoming) =
                regions::plan(&self.layout, comm.rank(), &extents, width, corners);
            let (sender, receiver) =
                comm.channel(&format!("rankwire halo {}", collective.call().sequence()))?;
            let plan = Plan {
                comm: comm.clone(),
                sender,
                receiver,
                packing: Packing::new(comm.rank(), outgoing, incoming),
                len: len.unwrap_or(0),
                failure: OnceLock::new(),
            };
            Ok(Halo { plan: Arc::new(plan), spare: None, unfinished: None })
        }
    }

    /// The interior length at each place along each axis, given every rank's padded length.
    fn extents(
        &self,
        padded: impl Fn(usize, usize) -> usize,
        width: usize,
    ) -> Result<[Vec<usize>; D]> {
        let first_at = |axis, place| {
            self.layout.rank_at(std::array::from_fn(|other| if other == axis { place } else { 0 }))
        };
        for rank in 0..self.comm.size() {
            for (axis, place) in self.layout.coords_of(rank).into_iter().enumerate() {
                let (first, group) = (first_at(axis, place), &self.comm.group);
                if padded(rank, axis) != padded(first, axis) {
                    let message = format!(
                        "the halo's shape on {} is {} along axis {axis}, and must be {}, as on {}, which has the same place there",
                        group.describe(rank),
                        padded(rank, axis),
                        padded(first, axis),
                        group.describe(first)
                    );
                    return Err(group.error(Cause::new(
                        ErrorKind::InvalidArgument,
                        group.members()[rank],
                        message,
                    )));
                }
            }
        }
        Ok(std::array::from_fn(|axis| {
            (0..self.layout.dims[axis])
                .map(|place| padded(first_at(axis, place), axis) - 2 * width)
                .collect()
        }))
    }
}

impl<T: Pod + Send + Sync> Plan<T> {
    fn check(&self, field: &[T]) -> Result<()> {
        match field.len() {
            len if len == self.len => Ok(()),
            len => Err(invalid(format!(
                "the field has {len} elements, and must have {}, as the halo's padded shape says",
                self.len
            ))),
        }
    }

    /// Unless the buffer `is_packed`, the messages are empty, which fails the neighbours' exchange.
    async fn exchange(&self, buffer: &mut [T], is_packed: bool) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let (outgoing, incoming) = buffer.split_at_mut(self.packing.incoming.start);
        let outgoing = &*outgoing;
        let send = |(peer, cells): &(usize, Range<usize>)| {
            self.sender.send(*peer, if is_packed { &outgoing[cells.clone()] } else { &[] })
        };
        let (sent, received) =
            join(join_all(self.packing.sends.iter().map(send)), self.receive(incoming)).await;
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
            let received = self.receiver.recv_into(peer, message).await;
            match received {
                Ok(len) if len == cells.len() => {}
                Ok(_) => outcome = outcome.and(Err(self.misfit(peer))),
                Err(error) => return Err(error),
            }
        }
        outcome
    }

    #[cold]
    fn misfit(&self, peer: usize) -> Error {
        let message = format!(
            "{} started the halo exchange with a field of the wrong length",
            self.comm.group.describe(peer)
        );
        self.comm.group.error(Cause::new(
            ErrorKind::InvalidArgument,
            self.comm.world_rank_of(peer),
            message,
        ))
    }
}

impl<T: Pod + Send + Sync> Halo<T> {
    /// Copies the cells that other ranks need out of `field`, and sends them.
    ///
    /// The exchange advances while the caller works. Every rank must start the same exchanges.
    ///
    /// # Errors
    /// `InvalidArgument` if `field` does not have the padded shape's length. The neighbours' exchange
    /// then fails too.
    pub fn start(&mut self, field: &[T]) -> Result<Exchange<'_, T>> {
        self.plan.comm.group.check_process()?;
        let (plan, checked) = (self.plan.clone(), self.plan.check(field));
        let Range { start, end } = plan.packing.incoming;
        let mut buffer = self.spare.take().unwrap_or_else(|| bytemuck::zeroed_vec(end));
        let (is_packed, earlier) = (checked.is_ok(), self.unfinished.take());
        // Or each exchange that was dropped would poll the one before it.
        earlier.iter().for_each(Pending::leave);
        if is_packed {
            plan.packing.pack(field, &mut buffer);
        }
        let (bytes, (mut buffer, returned)) = (size_of_val(&buffer[start..]), lend(buffer));
        let exchange = async move {
            if let Some(earlier) = earlier {
                let _ = earlier.await;
            }
            plan.exchange(&mut buffer, is_packed).await
        };
        self.unfinished =
            Some(Pending::start(&self.plan.comm.group, Work::Delivery, bytes, returned, exchange));
        checked.map(|()| Exchange(self))
    }
}

impl<T: Pod + Send + Sync> Exchange<'_, T> {
    /// Waits for the neighbours' cells, and writes them to the ghosts of `field`.
    ///
    /// Ghosts beyond an edge that is not periodic stay as they are.
    ///
    /// # Errors
    /// `InvalidArgument` if this or a neighbour's field has the wrong length. `PeerLost` if a
    /// neighbour has died, and `Closed` if it has dropped its halo or left. After any error but
    /// `InvalidArgument`, later exchanges fail alike: make a new halo.
    ///
    /// # Cancel safety
    /// If the future is dropped, `field` is unchanged, and the next exchange is not affected.
    pub async fn finish(self, field: &mut [T]) -> Result<()> {
        let Halo { plan, spare, unfinished } = self.0;

        plan.check(field)?;
        let Some(exchange) = unfinished else { return Ok(()) };
        let outcome = exchange.await;
        *unfinished = None;
        plan.packing.unpack(spare.insert(outcome?), field);
        Ok(())
    }
}

impl<T: Pod + Send + Sync> fmt::Debug for Halo<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Halo")
            .field(
                "neighbours",
                &Vec::from_iter(self.plan.packing.receives.iter().map(|(peer, _)| peer)),
            )
            .finish_non_exhaustive()
    }
}

impl<T: Pod + Send + Sync> fmt::Debug for Exchange<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Exchange").field(&self.0).finish()
    }
}
