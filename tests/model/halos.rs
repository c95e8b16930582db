//! Halo exchange, against the global array that the blocks are cut from.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use rankwire::{Result, prelude::*};

use crate::harness::{assert_bits, assert_fails, block_until, job, job_with, over};

const UNTOUCHED: u64 = u64::MAX;

/// One rank's padded array.
struct Field<const D: usize> {
    padded: [usize; D],
    before: Vec<u64>,
    after: Vec<u64>,
}

#[derive(Clone, Copy, Debug)]
struct Problem<const D: usize> {
    shape: [usize; D],
    periodic: [bool; D],
    widths: [usize; D],
    corners: Corners,
}

impl<const D: usize> Problem<D> {
    /// Each cell holds its index in the global array, and the `step`.
    fn field(&self, grid: &Grid<D>, step: u64) -> Field<D> {
        let block = grid.block(self.shape);
        let padded = std::array::from_fn(|axis| block[axis].len() + 2 * self.widths[axis]);
        let cell = |mut index: usize| {
            let (mut value, mut ghost_axes, mut exists) = (0, 0, true);
            for axis in (0..D).rev() {
                let at =
                    (block[axis].start + index % padded[axis]) as i64 - self.widths[axis] as i64;
                let len = self.shape[axis] as i64;
                ghost_axes += usize::from(!block[axis].contains(&(at as usize)));
                exists &= self.periodic[axis] || (0..len).contains(&at);
                value = value * len as u64 + at.rem_euclid(len) as u64;
                index /= padded[axis];
            }
            let filled = exists && (ghost_axes < 2 || self.corners == Corners::Yes);
            let value_if = |known| if known { step << 32 | value } else { UNTOUCHED };
            (value_if(ghost_axes == 0), value_if(filled))
        };
        let (before, after) = (0..padded.iter().product()).map(cell).unzip();
        Field { padded, before, after }
    }

    async fn plan(&self, grid: &Grid<D>) -> Result<Halo<u64>> {
        grid.halo_with(self.field(grid, 0).padded, self.widths, self.corners).await
    }

    async fn exchange(&self, grid: &Grid<D>, halo: &mut Halo<u64>, step: u64) -> Result<()> {
        let Field { mut before, after, .. } = self.field(grid, step);
        halo.start(&before)?.finish(&mut before).await?;
        assert_bits(&before, &after, (self, grid.dims(), grid.coords(), step));
        Ok(())
    }
}

fn check_every_halo<const D: usize>(dims: [usize; D], shape: [usize; D]) {
    job(dims.iter().product(), |world| async move {
        for mask in 0..1 << D {
            let periodic = std::array::from_fn(|axis| mask >> axis & 1 == 1);
            let grid = world.grid(dims, periodic).await?;
            for width in [0, 1, 2, 4, 9] {
                for corners in [Corners::Yes, Corners::No] {
                    let problem = Problem { shape, periodic, widths: [width; D], corners };
                    let mut halo = problem.plan(&grid).await?;
                    problem.exchange(&grid, &mut halo, 1).await?;
                    problem.exchange(&grid, &mut halo, 2).await?;
                }
            }
        }
        Ok(())
    });
}

#[test]
fn ghosts_are_filled_in_one_dimension() {
    for (ranks, len) in [(1, 3), (2, 7), (3, 31), (5, 7), (5, 3)] {
        check_every_halo([ranks], [len]);
    }
}

#[test]
fn ghosts_are_filled_in_two_dimensions() {
    for dims in [[1, 1], [2, 1], [2, 2], [3, 3], [1, 4]] {
        check_every_halo(dims, [8, 5]);
    }
}

#[test]
fn ghosts_are_filled_in_three_dimensions() {
    for dims in [[1, 1, 1], [2, 2, 2], [3, 1, 2]] {
        check_every_halo(dims, [7, 4, 5]);
    }
}

fn strip(columns: usize) -> Problem<2> {
    Problem { shape: [6, columns], periodic: [true, false], widths: [1; 2], corners: Corners::No }
}

#[test]
fn a_dropped_exchange_disturbs_neither_the_neighbours_nor_the_next() {
    for columns in [3, 40_000] {
        job(3, |world| async move {
            let (problem, grid) = (strip(columns), world.grid([3, 1], [true, false]).await?);
            let mut halo = problem.plan(&grid).await?;
            for step in 0..8 {
                if world.rank() == 1 && step % 4 < 2 {
                    drop(halo.start(&problem.field(&grid, step).before)?);
                } else {
                    problem.exchange(&grid, &mut halo, step).await?;
                }
            }
            Ok(())
        });
    }
}

/// Rank 0 starts an exchange, and then blocks until rank 1 has finished.
fn check_progress(builder: rankwire::Builder, columns: usize) {
    let finished = Arc::new(AtomicBool::new(false));
    job_with(builder, 2, |world| {
        let finished = finished.clone();
        async move {
            let (problem, grid) = (strip(columns), world.grid([2, 1], [true, false]).await?);
            let mut halo = problem.plan(&grid).await?;
            problem.exchange(&grid, &mut halo, 0).await?;
            let Field { mut before, after, .. } = problem.field(&grid, 1);
            let exchange = halo.start(&before)?;
            block_until(|| world.rank() == 1 || finished.load(SeqCst));
            exchange.finish(&mut before).await?;
            finished.store(true, SeqCst);
            assert_bits(&before, &after, columns);
            Ok(())
        }
    });
}

#[test]
fn an_exchange_advances_while_its_caller_is_blocked() {
    for transport in ["shm", "tcp"] {
        for columns in [3, 200_000] {
            check_progress(over(transport), columns);
        }
        check_progress(over(transport).buffer(64 << 10), 200_000);
    }
}

#[test]
fn a_field_or_shape_that_cannot_be_right_hangs_nobody() {
    job(3, |world| async move {
        let (problem, grid) = (strip(3), world.grid([3, 1], [true, false]).await?);
        let (invalid, odd) = (ErrorKind::InvalidArgument, usize::from(world.rank() == 2));
        assert_fails(grid.halo::<u64>([3, 9], 2, Corners::No).await, invalid, &["at least 4"]);
        assert_fails(grid.halo::<u64>([4, 5 + odd], 1, Corners::No).await, invalid, &["must be 5"]);

        let mut halo = problem.plan(&grid).await?;
        let mut field = vec![0; 20 + odd];
        match halo.start(&field) {
            Ok(exchange) => assert_fails(exchange.finish(&mut field).await, invalid, &["rank 2"]),
            Err(error) => assert_fails(Err::<(), _>(error), invalid, &["must have 20"]),
        };
        problem.exchange(&grid, &mut halo, 1).await?;

        let (mismatch, words) = (ErrorKind::Mismatch, ["width 1", "width 2", file!()]);
        assert_fails(grid.halo::<u64>([6, 6], 1 + odd, Corners::No).await, mismatch, &words);
        assert_fails(grid.comm().barrier().await, mismatch, &words);
        Ok(())
    });
}

/// With so many, `join_all` polls only the sends that have woken it.
#[test]
fn a_rank_may_have_more_than_thirty_neighbours() {
    job(33, |world| async move {
        let problem = Problem { shape: [33], periodic: [true], widths: [16], corners: Corners::No };
        let grid = world.grid([33], [true]).await?;
        problem.exchange(&grid, &mut problem.plan(&grid).await?, 1).await
    });
}

#[test]
fn several_fields_with_a_width_for_each_axis_share_their_messages() {
    for (dims, widths, corners) in [
        ([3, 2, 1], [2, 2, 0], Corners::Yes),
        ([2, 1, 2], [0, 1, 3], Corners::No),
        ([1, 2, 1], [4, 1, 2], Corners::Yes),
    ] {
        job(dims.iter().product(), |world| async move {
            let problem =
                Problem { shape: [7, 4, 5], periodic: [true, false, true], widths, corners };
            let grid = world.grid(dims, problem.periodic).await?;
            let mut halo = problem.plan(&grid).await?;
            for count in [2, 1, 5, 3] {
                let (mut fields, after): (Vec<_>, Vec<_>) = (0..count)
                    .map(|step| problem.field(&grid, step))
                    .map(|it| (it.before, it.after))
                    .unzip();
                halo.start_many(&fields)?.finish_many(&mut fields).await?;
                assert_eq!(fields, after, "{problem:?}");
            }
            Ok(())
        });
    }
}

#[test]
fn another_number_of_fields_is_an_error() {
    job(2, |world| async move {
        let (grid, invalid) = (world.grid([2], [true]).await?, ErrorKind::InvalidArgument);
        let (mut halo, mut fields) = (grid.halo::<u8>([3], 1, Corners::No).await?, [[0, 1, 0]; 2]);
        assert_fails(halo.start_many(&fields[..0]), invalid, &["at least one field"]);
        assert_fails(
            halo.start_many(&fields)?.finish(&mut fields[0]).await,
            invalid,
            &["with 2 fields"],
        );
        let own = &mut fields[world.rank()..];
        assert_fails(
            halo.start_many(own)?.finish_many(own).await,
            ErrorKind::Mismatch,
            &["has 1", "has 2"],
        );
        assert_eq!(fields, [[0, 1, 0]; 2]);
        halo.start_many(&fields)?.finish_many(&mut fields).await?;
        assert_eq!(fields, [[1; 3]; 2]);
        Ok(())
    });
}
