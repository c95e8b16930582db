//! The shape of a grid, and each rank's place in it.

use rankwire::ErrorKind;

use crate::harness::{assert_fails, job};

#[test]
fn coordinates_and_neighbours_describe_one_row_major_grid() {
    for (size, asked, dims) in [
        (1, [0, 0, 0], [1, 1, 1]),
        (7, [0, 0, 0], [7, 1, 1]),
        (12, [0, 0, 0], [3, 2, 2]),
        (12, [0, 1, 4], [3, 1, 4]),
    ] {
        job(size, |world| async move {
            let periodic = [true, false, false];
            let grid = world.grid(asked, periodic).await?;
            assert_eq!((grid.dims(), grid.comm().size()), (dims, size));
            let all = grid.comm().allgather_values(&grid.coords()).await?;
            for (rank, [x, y, z]) in all.iter().enumerate() {
                assert_eq!((x * dims[1] + y) * dims[2] + z, rank);
            }
            for (axis, step) in (0..3).flat_map(|axis| (-8..=8).map(move |step| (axis, step))) {
                let mut target = grid.coords().map(usize::cast_signed);
                target[axis] += step;
                if periodic[axis] {
                    target[axis] = target[axis].rem_euclid(dims[axis].cast_signed());
                }
                let expected = all.iter().position(|at| at.map(usize::cast_signed) == target);
                assert_eq!(grid.neighbor(axis, step), expected);
            }
            assert_eq!((grid.neighbor(3, 1), grid.neighbor(1, isize::MIN)), (None, None));
            Ok(())
        });
    }
}

#[test]
fn blocks_tile_the_array_and_differ_by_at_most_one() {
    job(6, |world| async move {
        let grid = world.grid([3, 2], [false; 2]).await?;
        for shape in [[0, 1], [2, 5], [9, 4], [11, 7]] {
            let blocks = world.allgather_values(&grid.block(shape)).await?;
            let mut cells = Vec::new();
            for [rows, columns] in blocks.clone() {
                cells.extend(rows.flat_map(|row| columns.clone().map(move |c| row * shape[1] + c)));
            }
            cells.sort();
            assert!(cells.into_iter().eq(0..shape[0] * shape[1]), "{blocks:?}");
            for axis in 0..2 {
                let lens = || blocks.iter().map(|block| block[axis].len());
                assert!(lens().max().unwrap() - lens().min().unwrap() <= 1, "{blocks:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn any_rank_s_block_place_and_lines_are_known() {
    job(6, |world| async move {
        let grid = world.grid([3, 2], [true, false]).await?;
        for (rank, (coords, block)) in world
            .allgather_values(&(grid.coords(), grid.block([7, 5])))
            .await?
            .into_iter()
            .enumerate()
        {
            assert_eq!((grid.rank_at(coords), grid.block_of(rank, [7, 5])), (rank, block));
        }
        assert_eq!([grid.rank_at([4, 1]), grid.rank_at([0, 2])], [3, usize::MAX]);
        let [x, y] = grid.coords();
        assert_eq!(grid.line(0).await?.allgather_values(&world.rank()).await?, [y, 2 + y, 4 + y]);
        assert_eq!(grid.line(1).await?.allgather_values(&world.rank()).await?, [2 * x, 2 * x + 1]);
        assert_fails(grid.line(2).await, ErrorKind::InvalidArgument, &["axis 2"]);
        assert_fails(grid.line(y).await, ErrorKind::Mismatch, &["axis 0", "axis 1"]);
        Ok(())
    });
}

#[test]
fn a_mesh_gives_each_named_axis_its_group() {
    job(12, |world| async move {
        let rank = world.rank();
        let mesh = world.mesh([("stage", 2), ("data", 0), ("tensor", 2)]).await?;
        for (name, first, step, len) in [
            ("stage", rank % 6, 6, 2),
            ("data", rank / 6 * 6 + rank % 2, 2, 3),
            ("tensor", rank / 2 * 2, 1, 2),
        ] {
            let expected = Vec::from_iter((first..).step_by(step).take(len));
            assert_eq!(mesh.axis(name)?.allgather_values(&rank).await?, expected);
        }
        assert_eq!((mesh.comm().rank(), mesh.comm().size()), (rank, 12));
        assert_fails(mesh.axis("model"), ErrorKind::InvalidArgument, &["model", "tensor"]);
        Ok(())
    });
}

#[test]
fn a_mesh_whose_axes_are_wrong_is_refused_on_every_rank() {
    job(4, |world| async move {
        let swapped = if world.rank() == 3 { [("b", 2), ("a", 2)] } else { [("a", 2), ("b", 2)] };
        assert_fails(world.mesh(swapped).await, ErrorKind::Mismatch, &["rank 3", r#"["b", "a"]"#]);
        assert_fails(
            world.mesh([("a", 2), ("a", 2)]).await,
            ErrorKind::InvalidArgument,
            &["two axes"],
        );
        assert_fails(world.mesh([("a", 0), ("b", 3)]).await, ErrorKind::InvalidArgument, &["4"]);
        Ok(())
    });
}
