//! Filling the ghost cells round each rank's block.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use bytemuck::Pod;
use futures_util::future::{BoxFuture, join, join_all};
use rankwire_base::error::{Cause, invalid};
use rankwire_collectives::Operation;
use rankwire_core::group::Work;
use sync_wrapper::SyncWrapper;

use super::{
    Grid, check_agreement,
    regions::{self, Rows},
};
use crate::{
    Comm, ErrorKind, Pending, Receiver, Result, Sender, comm::groups::compare, pending::lend,
};

/// Up to this many bytes of ghosts are left to wait in the rank's buffer until `finish`.
const SMALL_FACES: usize = 32 << 10;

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
    spare: Option<Packed<T>>,
    /// The exchange that was started last, until it is finished.
    unfinished: SyncWrapper<Option<BoxFuture<'static, Result<Packed<T>>>>>,
}

struct Plan<T: Pod + Send + Sync> {
    comm: Comm,
    sender: Sender<[T]>,
    receiver: Receiver<[T]>,
    outgoing: Rows,
    incoming: Rows,
    len: usize,
}

/// One message per peer, in each direction.
struct Packed<T> {
    outgoing: Vec<Vec<T>>,
    incoming: Vec<Vec<T>>,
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
                outgoing,
                incoming,
                len: len.unwrap_or(0),
            };
            Ok(Halo { plan: Arc::new(plan), spare: None, unfinished: SyncWrapper::new(None) })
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

    fn allocate(&self) -> Packed<T> {
        let incoming = self
            .incoming
            .values()
            .map(|rows| bytemuck::zeroed_vec(rows.iter().map(|row| row.len()).sum()));
        Packed { outgoing: vec![Vec::new(); self.outgoing.len()], incoming: incoming.collect() }
    }

    async fn send(self: Arc<Self>, messages: Vec<Vec<T>>) -> Result<Vec<Vec<T>>> {
        let sends: Vec<_> = self
            .outgoing
            .keys()
            .zip(&messages)
            .map(|(&peer, message)| self.sender.send(peer, message))
            .collect();
        join_all(sends).await.into_iter().collect::<Result<()>>()?;
        Ok(messages)
    }

    async fn receive(self: Arc<Self>, mut messages: Vec<Vec<T>>) -> Result<Vec<Vec<T>>> {
        // Every message is taken whatever happens, so that the next exchange gets its own.
        let mut outcome = Ok(());
        for (&peer, message) in self.incoming.keys().zip(&mut messages) {
            let received = self.receiver.recv_into(peer, message).await;
            outcome = outcome.and(received.and_then(|len| {
                if len == message.len() {
                    return Ok(());
                }
                let message = format!(
                    "{} started the halo exchange with a field of the wrong length",
                    self.comm.group.describe(peer)
                );
                Err(self.comm.group.error(Cause::new(
                    ErrorKind::InvalidArgument,
                    self.comm.world_rank_of(peer),
                    message,
                )))
            }));
        }
        outcome.map(|()| messages)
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
        let Packed { mut outgoing, incoming } =
            self.spare.take().unwrap_or_else(|| plan.allocate());
        for (message, rows) in outgoing.iter_mut().zip(plan.outgoing.values()) {
            message.clear();
            if checked.is_ok() {
                rows.iter().for_each(|row| message.extend_from_slice(&field[row.clone()]));
            }
        }
        let small =
            incoming.iter().map(|face| size_of_val(&face[..])).sum::<usize>() <= SMALL_FACES;
        let (mut sending, receiving) =
            (Box::pin(plan.clone().send(outgoing)), plan.receive(incoming));

        // Small faces leave at once, and the neighbours' wait in the buffer. That saves two wake-ups.
        // Large ones may not fit there, so they need a receive that runs meanwhile.
        let earlier = self.unfinished.get_mut().take();
        let sent = if earlier.is_some() || !small {
            Poll::Pending
        } else {
            sending.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        };
        *self.unfinished.get_mut() = Some(match sent {
            Poll::Ready(outgoing) => {
                Box::pin(async { Ok(Packed { incoming: receiving.await?, outgoing: outgoing? }) })
            }
            Poll::Pending => {
                let (mut packed, returned) = lend(Packed { outgoing: vec![], incoming: vec![] });
                Box::pin(Pending::start(
                    &self.plan.comm.group,
                    Work::Delivery,
                    returned,
                    async move {
                        if let Some(earlier) = earlier {
                            let _ = earlier.await;
                        }
                        let (outgoing, incoming) = join(sending, receiving).await;
                        *packed = Packed { incoming: incoming?, outgoing: outgoing? };
                        Ok(())
                    },
                ))
            }
        });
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
    /// neighbour has died, and `Closed` if it has dropped its halo or left.
    ///
    /// # Cancel safety
    /// If the future is dropped, `field` is unchanged, and the next exchange is not affected.
    pub async fn finish(self, field: &mut [T]) -> Result<()> {
        let Halo { plan, spare, unfinished } = self.0;
        let unfinished = unfinished.get_mut();
        plan.check(field)?;
        let Some(exchange) = unfinished else { return Ok(()) };
        let outcome = exchange.await;
        *unfinished = None;
        let packed = spare.insert(outcome?);
        for (message, rows) in packed.incoming.iter().zip(plan.incoming.values()) {
            let mut rest = &message[..];
            for row in rows {
                let cells;
                (cells, rest) = rest.split_at(row.len());
                field[row.clone()].copy_from_slice(cells);
            }
        }
        Ok(())
    }
}

impl<T: Pod + Send + Sync> fmt::Debug for Halo<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Halo")
            .field("neighbours", &self.plan.incoming.keys())
            .finish_non_exhaustive()
    }
}

impl<T: Pod + Send + Sync> fmt::Debug for Exchange<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Exchange").field(&self.0).finish()
    }
}
