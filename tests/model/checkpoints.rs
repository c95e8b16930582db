//! Arrays in `.npy` files. `tests/slow numpy` has NumPy itself on the other side.

use std::{fs, ops::Range, path::Path, process::Command};

use rankwire::{
    Complex, Numeric, Result,
    internals::{Tuning, tuned},
    prelude::*,
};

use crate::harness::{assert_bits, assert_fails, job};

/// The index in the whole array of each element of this rank's block.
fn indices<const D: usize>(grid: &Grid<D>, shape: [usize; D]) -> Vec<usize> {
    let deepen = |outer: Vec<usize>, (range, len): (Range<usize>, usize)| {
        outer.into_iter().flat_map(|it| range.clone().map(move |place| it * len + place)).collect()
    };
    grid.block(shape).into_iter().zip(shape).fold(vec![0], deepen)
}

fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect()
}

fn round_trip<const D: usize>(
    shape: [usize; D],
    writers: [usize; D],
    readers: [usize; D],
    chunk: Option<usize>,
) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ä b.npy");
    for (dims, writes) in [(writers, true), (readers, false)] {
        job(dims.iter().product(), |world| {
            let path = path.clone();
            async move {
                let grid = tuned(&world, Tuning { chunk, ..Tuning::default() })
                    .grid(dims, [false; D])
                    .await?;
                let own = Vec::from_iter(indices(&grid, shape).into_iter().map(|it| it as u32));
                if writes {
                    return grid.write_npy(&path, shape, &own).await;
                }
                let mut block = vec![u32::MAX; own.len()];
                grid.read_npy(&path, shape, &mut block).await?;
                assert_bits(&block, &own, (shape, dims));
                Ok(())
            }
        });
    }
    let expected =
        Vec::from_iter((0..shape.iter().product::<usize>() as u32).flat_map(u32::to_le_bytes));
    assert!(fs::read(&path).unwrap()[128..] == expected, "{shape:?} from {writers:?}");
    assert_eq!(names(folder.path()), ["ä b.npy"]);
}

#[test]
fn an_array_comes_back_on_any_grid() {
    round_trip([10], [3], [4], Some(8));
    round_trip([7, 9], [2, 3], [1, 2], Some(20));
    round_trip([1, 3], [2, 2], [1, 5], None);
    round_trip([4, 0], [2, 1], [1, 2], None);
    round_trip([5, 4, 6], [2, 1, 3], [1, 3, 1], Some(28));
    round_trip([600, 500], [1, 2], [3, 1], None);
}

#[test]
fn a_failure_is_the_same_on_every_rank_and_keeps_the_earlier_file() {
    let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    job(3, |world| {
        let (folder, elsewhere) = (folder.path().to_owned(), elsewhere.path().to_owned());
        async move {
            let (grid, path, invalid) =
                (world.grid([3], [false]).await?, folder.join("a.npy"), ErrorKind::InvalidArgument);
            grid.write_npy(&path, [6], &[1.5f32; 2]).await?;
            let astray = if world.rank() == 2 { elsewhere.join("a.npy") } else { path.clone() };
            assert_eq!(
                assert_fails(
                    grid.write_npy(&astray, [6], &[0f32; 2]).await,
                    ErrorKind::Other,
                    &["all ranks share"]
                )
                .rank(),
                Some(2)
            );
            assert_fails(
                grid.write_npy(folder.join("no/a.npy"), [6], &[0f32; 2]).await,
                ErrorKind::Other,
                &["rank 0", "cannot write"],
            );
            assert_fails(
                grid.write_npy(&folder, [6], &[0f32; 2]).await,
                ErrorKind::Other,
                &["not a regular file"],
            );
            assert_fails(
                grid.write_npy(&path, [6], &[0f32; 4]).await,
                invalid,
                &["without ghosts"],
            );
            assert_fails(
                grid.write_npy(&path, [6], &[bf16::ONE; 2]).await,
                invalid,
                &["no type for", "bf16"],
            );

            let mut block = [0f32; 2];
            assert_fails(
                grid.read_npy(&astray, [6], &mut block).await,
                ErrorKind::Other,
                &["rank 2", "cannot read"],
            );
            assert_fails(
                grid.read_npy(&path, [6], &mut [0i64; 2]).await,
                invalid,
                &["float32", "int64"],
            );
            assert_fails(grid.read_npy(&path, [3], &mut [0f32]).await, invalid, &["[6]", "[3]"]);
            let (whole, broken) = (fs::read(&path)?, elsewhere.join("broken.npy"));
            let nested = [&b"\x93NUMPY\x01\x00\x00\x20"[..], &[b'['; 0x2000]].concat();
            let cases = [
                (&whole[..whole.len() - 1], "too short"),
                (&whole[..50], "too short"),
                (&[], "too short"),
                (b"1.5, 1.5\n", "not a .npy file"),
                (&nested, "damaged"),
            ];
            for (contents, cause) in cases {
                if world.rank() == 0 {
                    fs::write(&broken, contents)?;
                }
                assert_fails(
                    grid.read_npy(&broken, [6], &mut block).await,
                    invalid,
                    &["broken.npy", cause],
                );
            }
            assert_eq!(block, [0.0; 2]);
            grid.read_npy(&path, [6], &mut block).await?;
            assert_eq!(block, [1.5; 2]);
            let outcome =
                grid.write_npy(folder.join(format!("{}.npy", world.rank())), [6], &block).await;
            assert_fails(outcome, ErrorKind::Mismatch, &["on the file"]);
            Ok(())
        }
    });
    assert_eq!(names(folder.path()), ["a.npy"]);
}

fn python(folder: &Path, script: &str) {
    let interpreter = std::env::var_os("NUMPY_PYTHON").expect("tests/slow numpy sets it");
    let script = format!("import numpy as np\nwhole = np.arange(105).reshape(7, 5, 3)\n{script}");
    assert!(
        Command::new(interpreter)
            .current_dir(folder)
            .args(["-c", &script])
            .status()
            .unwrap()
            .success()
    );
}

/// Reads NumPy's `name`, and writes it back as `ours-name`.
async fn pass<T: Numeric>(
    grid: &Grid<3>,
    folder: &Path,
    name: &str,
    value: impl Fn(usize) -> T,
) -> Result<()> {
    let own = Vec::from_iter(indices(grid, [7, 5, 3]).into_iter().map(value));
    let mut block = vec![T::zeroed(); own.len()];
    grid.read_npy(folder.join(format!("{name}.npy")), [7, 5, 3], &mut block).await?;
    assert_bits(&block, &own, name);
    grid.write_npy(folder.join(format!("ours-{name}.npy")), [7, 5, 3], &own).await
}

#[test]
#[ignore = "needs NumPy"]
fn numpy_reads_ours_and_we_read_its() {
    const ARRAYS: &str = "arrays = {code: whole.astype(code) for code in ['u1', 'i2', 'u4', 'i8', 'f2', 'f4', 'f8', 'c8']}
arrays |= {'big': whole.astype('>f8'), 'complex': (whole - 2j * whole).astype('>c16'), 'v2': whole, 'v3': whole}
arrays['vectors'] = np.stack([whole, -whole], axis=-1)";
    let folder = tempfile::tempdir().unwrap();
    let saving = "for name, array in arrays.items():
    with open(f'{name}.npy', 'wb') as file: np.lib.format.write_array(file, array, {'v2': (2, 0), 'v3': (3, 0)}.get(name))
np.save('fortran', np.asfortranarray(whole)); np.save('bool', whole > 1); np.savez('archive', whole)
np.save('fields', np.zeros(whole.shape, [('x', 'f4'), ('y', 'f4')])); np.save('objects', whole.astype(object)); np.save('scalar', 1)";
    python(folder.path(), &format!("{ARRAYS}\n{saving}"));
    for size in [1, 4, 12] {
        job(size, |world| {
            let folder = folder.path().to_owned();
            async move {
                let (grid, folder) = (&world.grid([0; 3], [false; 3]).await?, &folder);
                pass(grid, folder, "u1", |it| it as u8).await?;
                pass(grid, folder, "i2", |it| it as i16).await?;
                pass(grid, folder, "u4", |it| it as u32).await?;
                for name in ["i8", "v2", "v3"] {
                    pass(grid, folder, name, |it| it as i64).await?;
                }
                pass(grid, folder, "f2", |it| f16::from_f32(it as f32)).await?;
                pass(grid, folder, "f4", |it| it as f32).await?;
                pass(grid, folder, "f8", |it| it as f64).await?;
                pass(grid, folder, "big", |it| it as f64).await?;
                pass(grid, folder, "c8", |it| Complex::new(it as f32, 0.0)).await?;
                pass(grid, folder, "complex", |it| Complex::new(it as f64, 0.0 - 2.0 * it as f64))
                    .await?;
                pass(grid, folder, "vectors", |it| [it as i64, -(it as i64)]).await?;
                let mut block = vec![0i64; indices(grid, [7, 5, 3]).len()];
                for (name, cause) in [
                    ("fortran.npy", "Fortran order"),
                    ("bool.npy", "of bool"),
                    ("archive.npz", ".npz archive"),
                    ("fields.npy", "fields"),
                    ("objects.npy", "type \"O\""),
                    ("scalar.npy", "shape is []"),
                ] {
                    assert_fails(
                        grid.read_npy(folder.join(name), [7, 5, 3], &mut block).await,
                        ErrorKind::InvalidArgument,
                        &[cause],
                    );
                }
                Ok(())
            }
        });
        let loading = "for name, array in arrays.items():
    ours = np.load(f'ours-{name}.npy')
    assert ours.dtype == array.dtype.newbyteorder('<') and np.array_equal(ours, array), name";
        python(folder.path(), &format!("{ARRAYS}\n{loading}"));
    }
}

#[test]
#[ignore = "needs a small file system"]
fn a_full_disk_fails_every_rank_and_keeps_the_earlier_file() {
    let folder =
        std::path::PathBuf::from(std::env::var_os("SMALL_DISK").expect("tests/slow numpy sets it"));
    job(3, |world| {
        let path = folder.join("a.npy");
        async move {
            let (grid, mut block) = (world.grid([1, 3], [false; 2]).await?, [0u8]);
            grid.write_npy(&path, [1, 3], &[7u8]).await?;
            // Two ranks' parts fit in its 1 MiB.
            let error = assert_fails(
                grid.write_npy(&path, [400, 3000], &vec![1u8; 400_000]).await,
                ErrorKind::Other,
                &["No space left"],
            );
            assert_eq!(
                world.allgather_values(&error.to_string()).await?,
                vec![error.to_string(); 3]
            );
            grid.read_npy(&path, [1, 3], &mut block).await?;
            assert_eq!(block, [7]);
            Ok(())
        }
    });
    assert_eq!(names(&folder), ["a.npy"]);
}

#[cfg(unix)]
#[test]
fn a_link_stays_and_its_target_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let (link, target) = (folder.path().join("link.npy"), folder.path().join("target.npy"));
    std::os::unix::fs::symlink("target.npy", &link).unwrap();
    for value in [1u8, 2] {
        let path = link.clone();
        job(2, move |world| {
            let path = path.clone();
            async move { world.grid([2], [false]).await?.write_npy(&path, [2], &[value]).await }
        });
        assert!(link.is_symlink() && fs::read(&target).unwrap().ends_with(&[value; 2]));
    }
}
