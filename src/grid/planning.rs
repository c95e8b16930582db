//! Making a halo: comparing the ranks' shapes, and working out what goes where.

use std::sync::OnceLock;

use bytemuck::Pod;
use rankwire_collectives::Operation;

use super::{Corners, Grid, Halo, check_agreement, messages::Plan, packing::Packing, regions};
use crate::{ErrorKind, Result, comm::groups::compare};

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
        self.halo_with(padded_shape, [width; D], corners)
    }

    /// Like [`halo`](Self::halo), with a width for each axis. An axis that is not divided among the ranks, such
    /// as the levels of an atmosphere, may have 0.
    #[track_caller]
    pub fn halo_with<T: Pod + Send + Sync>(
        &self,
        padded_shape: [usize; D],
        widths: [usize; D],
        corners: Corners,
    ) -> impl Future<Output = Result<Halo<T>>> + Send {
        let len = padded_shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent));
        let checked = match len
            .and_then(|len| isize::try_from(len.checked_mul(size_of::<T>())?).ok())
        {
            None => Err(format!("no array has the shape {padded_shape:?}")),
            Some(_) => (0..D).find(|&axis| padded_shape[axis] / 2 < widths[axis]).map_or(Ok(()), |axis| {
                let least = widths[axis].saturating_mul(2);
                Err(format!("the shape {padded_shape:?} must include the ghosts, so be at least {least} along axis {axis}"))
            }),
        };
        let begun = self.comm.begin_on::<T>(Operation::Halo, false, checked);
        async move {
            let (mut collective, comm) = (begun?, &self.comm);
            let own =
                [&widths[..], &[usize::from(corners == Corners::Yes)], &padded_shape].concat();
            let show = |words: &[usize]| {
                let (widths, corners) = (&words[..D], ["No", "Yes"][words[D].min(1)]);
                match widths.iter().all(|&it| it == widths[0]) {
                    true => format!("width {} and Corners::{corners}", widths[0]),
                    false => format!("widths {widths:?} and Corners::{corners}"),
                }
            };
            let all = compare(&mut collective, &own, |collective, all| {
                let arguments = all.chunks(own.len()).map(|words| &words[..=D]);
                check_agreement(collective, "halo", arguments, show)
            })
            .await?;
            let extents =
                self.extents(|rank, axis| all[rank * own.len() + D + 1 + axis], widths)?;
            let (outgoing, incoming) =
                regions::plan(&self.layout, comm.rank(), &extents, widths, corners);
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
            Ok(Halo::new(plan))
        }
    }

    /// The interior length at each place along each axis, given every rank's padded length.
    fn extents(
        &self,
        padded: impl Fn(usize, usize) -> usize,
        widths: [usize; D],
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
                    let cause = group.cause(ErrorKind::InvalidArgument, rank, message);
                    return Err(group.error(cause));
                }
            }
        }
        Ok(std::array::from_fn(|axis| {
            (0..self.layout.dims[axis])
                .map(|place| padded(first_at(axis, place), axis) - 2 * widths[axis])
                .collect()
        }))
    }
}
