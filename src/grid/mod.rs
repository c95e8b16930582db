//! Ranks arranged in a Cartesian grid.

mod halo;
mod layout;
mod mesh;
mod messages;
mod npy;
mod packing;
mod planning;
mod regions;

use std::ops::Range;

use rankwire_base::error::Cause;
use rankwire_collectives::{Collective, Operation};

use self::layout::Layout;
use crate::{Comm, ErrorKind, Result, comm::groups::compare};

pub use self::{
    halo::{Corners, Exchange, Halo},
    mesh::Mesh,
};

/// The ranks of a group, arranged along `D` axes in row-major order.
#[derive(Clone, Debug)]
pub struct Grid<const D: usize> {
    comm: Comm,
    layout: Layout<D>,
}

impl Comm {
    /// Arranges the ranks in a grid with `dims[axis]` along each axis, which wraps if it is `periodic`.
    ///
    /// Where `dims` has a 0, the number is chosen, so that the grid is as near to a cube as it can be.
    ///
    /// ```
    /// # rankwire::block_on(rankwire::local(6, |world| async move {
    /// let grid = world.grid([0, 0], [true, false]).await?;
    /// assert_eq!(grid.dims(), [3, 2]);
    /// # Ok(()) })).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if no such grid holds exactly the group's ranks. This follows the
    /// [rules for collectives](Comm#collectives), which give its other errors and cancel safety.
    #[track_caller]
    pub fn grid<const D: usize>(
        &self,
        dims: [usize; D],
        periodic: [bool; D],
    ) -> impl Future<Output = Result<Grid<D>>> + Send {
        let chosen = layout::choose(dims, self.size());
        let layout = Layout { dims: *chosen.as_ref().unwrap_or(&dims), periodic };
        let begun = self.begin_group::<usize>(Operation::Grid, 0, chosen.map(drop));
        async move {
            let (mut collective, pending) = begun?;
            let own = [layout.dims, periodic.map(usize::from)].concat();
            let show = |words: &[usize]| {
                format!(
                    "dims {:?} and periodic {:?}",
                    &words[..D],
                    words[D..].iter().map(|&word| word == 1).collect::<Vec<_>>()
                )
            };
            compare(&mut collective, &own, |collective, all| {
                check_agreement(collective, "grid", all.chunks(own.len()), show)
            })
            .await?;
            Ok(Grid { comm: self.copy(pending), layout })
        }
    }
}

/// A mismatch, if any rank's `arguments` differ from rank 0's.
fn check_agreement<'a>(
    collective: &Collective,
    what: &str,
    arguments: impl Iterator<Item = &'a [usize]> + Clone,
    show: impl Fn(&[usize]) -> String,
) -> Result<(), Cause> {
    let mut pairs = arguments.clone().zip(arguments.skip(1)).zip(1..);
    let Some(((usual, other), rank)) = pairs.find(|((earlier, later), _)| earlier != later) else {
        return Ok(());
    };
    let group = collective.call().group();
    let message = format!(
        "the ranks disagree on the {what}: {} has {}, and {} has {}",
        group.describe(0),
        show(usual),
        group.describe(rank),
        show(other)
    );
    Err(group.cause(ErrorKind::Mismatch, rank, message))
}

impl<const D: usize> Grid<D> {
    /// The grid's own group. Ranks have the numbers that they had in its parent.
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    /// The number of ranks along each axis.
    pub fn dims(&self) -> [usize; D] {
        self.layout.dims
    }

    /// This rank's position.
    pub fn coords(&self) -> [usize; D] {
        self.layout.coords_of(self.comm.rank())
    }

    /// The rank `step` places along `axis`. `None` beyond an edge that is not periodic, or if there
    /// is no such axis.
    pub fn neighbor(&self, axis: usize, step: isize) -> Option<usize> {
        let mut coords = self.coords();
        let (place, ranks) =
            (*coords.get(axis)? as i128 + step as i128, self.layout.dims[axis] as i128);
        coords[axis] = place.rem_euclid(ranks) as usize;
        (self.layout.periodic[axis] || (0..ranks).contains(&place))
            .then(|| self.layout.rank_at(coords))
    }

    /// This rank's part of an array of `global_shape`. Along an axis, lengths differ by at most one.
    pub fn block(&self, global_shape: [usize; D]) -> [Range<usize>; D] {
        self.block_of(self.comm.rank(), global_shape)
    }

    /// The [`block`](Self::block) of any rank.
    ///
    /// # Panics
    /// If the grid has no such rank.
    #[track_caller]
    pub fn block_of(&self, rank: usize, global_shape: [usize; D]) -> [Range<usize>; D] {
        assert!(rank < self.comm.size(), "{}", self.comm.group.out_of_range("rank", rank));
        let coords = self.layout.coords_of(rank);
        std::array::from_fn(|axis| {
            let (len, ranks) = (global_shape[axis], self.layout.dims[axis]);
            let start = |place: usize| len / ranks * place + place.min(len % ranks);
            start(coords[axis])..start(coords[axis] + 1)
        })
    }

    /// The rank at that position, which wraps along a periodic axis.
    ///
    /// Beyond any other edge it is `usize::MAX`, which every call refuses.
    pub fn rank_at(&self, coords: [usize; D]) -> usize {
        let Layout { dims, periodic } = self.layout;
        match (0..D).all(|axis| periodic[axis] || coords[axis] < dims[axis]) {
            true => self.layout.rank_at(std::array::from_fn(|axis| coords[axis] % dims[axis])),
            false => usize::MAX,
        }
    }

    /// The group of the ranks that differ from this one only along `axis`, numbered by their place there.
    ///
    /// # Errors
    /// `InvalidArgument` if there is no such axis. This follows the [rules for collectives](Comm#collectives) on the
    /// grid's group, which give its other errors and cancel safety.
    #[track_caller]
    pub fn line(&self, axis: usize) -> impl Future<Output = Result<Comm>> + Send {
        let (comm, coords) = (&self.comm, self.coords());
        let at = move |place| {
            self.layout
                .rank_at(std::array::from_fn(|it| if it == axis { place } else { coords[it] }))
        };
        let checked = if axis < D {
            Ok(())
        } else {
            Err(format!("axis {axis} is out of range: the grid has {D}"))
        };
        let begun = comm.begin_group::<usize>(Operation::Line, at(0), checked);
        async move {
            let (mut collective, pending) = begun?;
            compare(&mut collective, &[axis], |collective, all| {
                check_agreement(collective, "line", all.chunks(1), |words| {
                    format!("axis {}", words[0])
                })
            })
            .await?;
            let members = (0..self.layout.dims[axis]).map(|place| comm.world_rank_of(at(place)));
            Ok(comm.with_group(pending.finish(coords[axis], members.collect())))
        }
    }
}
