//! Filling the ghost cells round each rank's block.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use bytemuck::Pod;

use rankwire_base::error::{Cause, invalid};
use rankwire_collectives::Operation;
use rankwire_core::group::Work;

use rankwire_transport_api::device::DeviceBuffer;

use super::{
    Grid, check_agreement,
    messages::{Packed, Plan},
    packing::Packing,
    regions,
};
use crate::{
    Data, DataMut, ErrorKind, Pending, Result,
    comm::groups::compare,
    data::{source, target},
    pending::lend,
    place::Locate,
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
    spare: Option<Packed<T>>,
    /// The exchange that was started last, until it is finished.
    unfinished: Option<Pending<Packed<T>>>,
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
    /// differ in its size. This follows the [rules for collectives](crate::Comm#collectives) on the grid's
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

impl<T: Pod + Send + Sync> Halo<T> {
    /// Copies the cells that other ranks need out of `field`, and sends them.
    ///
    /// The exchange advances while the caller works. Every rank must start the same exchanges. If `field` is on a
    /// device, a kernel on its stream does the copying, and the first call blocks while that is set up.
    ///
    /// # Errors
    /// `InvalidArgument` if `field` does not have the padded shape's length. The neighbours' exchange
    /// then fails too.
    pub fn start<B: Data<Element = T> + ?Sized>(&mut self, field: &B) -> Result<Exchange<'_, T>> {
        self.plan.comm.group.check_process()?;
        let (plan, earlier, cells) = (self.plan.clone(), self.unfinished.take(), source(field));
        // Or each exchange that was dropped would poll the one before it.
        earlier.iter().for_each(Pending::leave);
        let packed = plan.check(cells.extent().len).and_then(|()| match cells.place.device() {
            Some(buffer) => self.pack_on_device(buffer),
            None => {
                let mut buffer = self.host_buffer();
                plan.packing.pack(bytemuck::cast_slice(cells.bytes), &mut buffer);
                Ok(Packed::Host(buffer))
            }
        });
        // cudarc notes a use of the slice here, so its other streams wait for the kernel.
        drop(source(field));
        let (is_packed, checked) =
            (packed.is_ok(), packed.as_ref().map(drop).map_err(Clone::clone));
        let (mut buffer, returned) =
            lend(packed.unwrap_or_else(|_| Packed::Host(self.host_buffer())));
        let bytes = plan.packing.incoming.len() * size_of::<T>();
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

    fn host_buffer(&mut self) -> Vec<T> {
        match self.spare.take() {
            Some(Packed::Host(buffer)) => buffer,
            _ => bytemuck::zeroed_vec(self.plan.packing.incoming.end),
        }
    }

    fn pack_on_device(&mut self, field: &dyn DeviceBuffer) -> Result<Packed<T>> {
        let packer = match self.spare.take() {
            Some(Packed::Device(packer)) if packer.suits(field) => Ok(packer),
            _ => field.packer(&self.plan.packing.layout(size_of::<T>(), self.plan.len)),
        };
        let packed =
            packer.and_then(|mut packer| packer.pack(field).map(|()| Packed::Device(packer)));
        packed.map_err(|error| self.plan.device_failure(error))
    }
}

impl<T: Pod + Send + Sync> Exchange<'_, T> {
    /// Waits for the neighbours' cells, and writes them to the ghosts of `field`.
    ///
    /// Ghosts beyond an edge that is not periodic stay as they are. On a device, the writing is enqueued on
    /// the field's stream.
    ///
    /// # Errors
    /// `InvalidArgument` if this or a neighbour's field has the wrong length, or the field is not where that of
    /// `start` was. `PeerLost` if a
    /// neighbour has died, and `Closed` if it has dropped its halo or left. After any error but
    /// `InvalidArgument`, later exchanges fail alike: make a new halo.
    ///
    /// # Cancel safety
    /// If the future is dropped, `field` is unchanged, and the next exchange is not affected.
    pub async fn finish<B: DataMut<Element = T> + ?Sized>(self, field: &mut B) -> Result<()> {
        let Halo { plan, spare, unfinished } = self.0;
        let cells = target(field);
        plan.check(cells.extent().len)?;
        let Some(exchange) = unfinished else { return Ok(()) };
        let outcome = exchange.await;
        *unfinished = None;
        match (spare.insert(outcome?), cells.place.device()) {
            (Packed::Host(buffer), None) => {
                plan.packing.unpack(buffer, bytemuck::cast_slice_mut(cells.bytes))
            }
            (Packed::Device(packer), Some(buffer)) => {
                packer.unpack(buffer).map_err(|error| plan.device_failure(error))?
            }
            _ => {
                return Err(invalid(
                    "the fields of `start` and `finish` must both be on the host, or on one device",
                ));
            }
        }
        // As in `start`.
        drop(target(field));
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
