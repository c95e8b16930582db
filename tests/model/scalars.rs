//! Reductions of one value, of complex numbers and of arrays.

use rankwire::{Complex, internals::tuned, op::from_fn, prelude::*};

use crate::harness::{assert_bits, assert_fails, fold, job, noise, tunings};

#[test]
fn one_value_is_located_voted_on_and_scanned() {
    for size in [1, 2, 5] {
        job(size, |world| async move {
            let (rank, last) = (world.rank(), size - 1);
            let own = [3i128, -7, 8, -7, 8][rank];
            assert_eq!(world.min_loc(own).await?, if size == 1 { (3, 0) } else { (-7, 1) });
            assert_eq!(world.max_loc(own as i8).await?, if size == 5 { (8, 2) } else { (3, 0) });
            assert_eq!(
                world.min_loc(f16::from_f32(-(rank as f32))).await?,
                (f16::from_f32(-(last as f32)), last)
            );
            let own = if rank >= size / 2 { f64::NAN } else { rank as f64 };
            for (found, at) in [world.min_loc(own).await?, world.max_loc(own).await?] {
                assert!(found.is_nan() && at == size / 2);
            }
            assert_eq!([world.all(true).await?, world.all(rank != last).await?], [true, false]);
            assert_eq!([world.any(false).await?, world.any(rank == last).await?], [false, true]);
            assert_eq!(world.scan_value(rank + 1, Sum).await?, (rank + 1) * (rank + 2) / 2);
            assert_eq!(
                world.exclusive_scan_value([2, rank], Sum).await?,
                [2 * rank, (0..rank).sum()]
            );
            Ok(())
        });
    }
}

#[test]
fn complex_numbers_and_arrays_are_reduced_entry_by_entry_by_every_algorithm() {
    job(3, |world| async move {
        let rank = world.rank();
        for (tuning, len) in tunings(64).into_iter().flat_map(|it| [(it, 3), (it, 201)]) {
            let comm = tuned(&world, tuning);
            let triples = Vec::from_iter((0..3).map(|rank| noise::<[u16; 3]>(len, rank, len)));
            let greatest = fold(&triples, |a, b| [0, 1, 2].map(|it| a[it].max(b[it])));
            let (mut buf, mut block) = (triples[rank].clone(), vec![[0; 3]; len / 3]);
            comm.reduce_scatter(&buf, &mut block, Max).await?;
            assert_bits(&block, &greatest[rank * len / 3..][..len / 3], tuning);
            comm.allreduce(&mut buf, Max).await?;
            assert_bits(&buf, &greatest, tuning);

            let small = |bits: [i8; 2]| Complex::new(f16::from(bits[0]), f16::from(bits[1]));
            let numbers = Vec::from_iter(
                (0..3).map(|rank| Vec::from_iter(noise(len, rank, len).into_iter().map(small))),
            );
            let mut buf = numbers[rank].clone();
            comm.allreduce(&mut buf, Sum).await?;
            assert_bits(
                &buf,
                &fold(&numbers, |a, b| Complex::new(a.re + b.re, a.im + b.im)),
                tuning,
            );
        }
        let own = Complex::new(1.0, rank as f64);
        assert_eq!(
            world.allreduce_value([[own; 2]; 2], Avg).await?,
            [[Complex::new(1.0, 1.0); 2]; 2]
        );
        assert_fails(
            world.allreduce_value(own, Prod).await,
            ErrorKind::InvalidArgument,
            &["complex", "from_fn"],
        );
        assert_fails(
            world.allreduce_value([own], Max).await,
            ErrorKind::InvalidArgument,
            &["complex"],
        );
        assert_eq!(
            world.allreduce_value(own, from_fn(|a, b| a * b)).await?,
            Complex::new(-1.0, 3.0)
        );
        assert_fails(world.allreduce_value([1, 100i8], Sum).await, ErrorKind::Overflow, &[]);
        let outcome = match rank {
            0 => world.allreduce_value([1.0f64; 2], Sum).await.map(drop),
            _ => world.allreduce_value(own, Sum).await.map(drop),
        };
        assert_fails(outcome, ErrorKind::Mismatch, &["[f64; 2]", "Complex<f64>"]);
        Ok(())
    });
}
