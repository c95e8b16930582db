//! Making groups from groups.

use rankwire::prelude::*;

use crate::{
    harness::{assert_fails, job, job_alone, noise},
    heap::live_bytes,
};

fn members(comm: &Comm) -> Vec<usize> {
    (0..comm.size()).map(|rank| comm.world_rank_of(rank)).collect()
}

#[test]
fn split_orders_each_color_by_key_and_then_by_rank() {
    for size in [1, 2, 7, 12] {
        job(size, |world| async move {
            for seed in 0..6 {
                let (mut comm, mut expected) = (world.clone(), members(&world));
                for depth in 0..2 {
                    let draw = |rank| noise::<usize>(2 * seed + depth, rank, 2);
                    let (color, key) = (|r| usize::MAX - draw(r)[0] % 2, |r| draw(r)[1] % 3);
                    comm = comm.split(color(world.rank()), key(world.rank())).await?;
                    expected.retain(|&rank| color(rank) == color(world.rank()));
                    expected.sort_by_key(|&rank| key(rank));
                    assert_eq!(members(&comm), expected);
                    assert_eq!(expected[comm.rank()], world.rank());
                    assert_eq!(comm.allgather_values(&world.rank()).await?, expected);
                }
            }
            Ok(())
        });
    }
}

#[test]
fn duplicate_and_split_by_host_keep_the_order() {
    job(4, |world| async move {
        let reversed = world.split(0, 9 - world.rank()).await?;
        for comm in [reversed.duplicate().await?, reversed.split_by_host().await?] {
            assert_eq!((members(&comm), comm.rank()), (vec![3, 2, 1, 0], 3 - world.rank()));
        }
        Ok(())
    });
}

#[test]
fn groups_have_their_own_order_channels_and_fate() {
    job(3, |world| async move {
        let (left, right) = (world.duplicate().await?, world.duplicate().await?);
        let mut groups = [(&left, 1u32), (&right, 10)];
        groups.rotate_left(world.rank() % 2);
        for (pending, term) in groups.map(|(comm, n)| (comm.start_allreduce(vec![n], Sum), n)) {
            assert_eq!(pending.await?, [3 * term]);
        }

        let channels = [left.channel::<u8>("name")?, right.channel::<u8>("name")?];
        channels[0].0.send((world.rank() + 1) % 3, &0).await?;
        channels[1].0.send((world.rank() + 1) % 3, &1).await?;
        assert_eq!(channels[1].1.recv().await?.1, 1);
        assert_eq!(channels[0].1.recv().await?.1, 0);

        drop(left.barrier());
        world.clone().close().await?;
        assert_fails(world.barrier().await, ErrorKind::Closed, &[]);
        assert_eq!(right.allreduce_value(1u32, Sum).await?, 3);
        Ok(())
    });
}

#[test]
fn an_error_numbers_its_origin_in_the_subgroup_and_in_the_world() {
    job(6, |world| async move {
        let half = world.split(world.rank() % 2, 9 - world.rank()).await?;
        if world.rank() == 5 {
            drop(half.barrier());
        }
        let outcome = half.barrier().await;
        if world.rank() % 2 == 1 {
            let error = assert_fails(outcome, ErrorKind::Cancelled, &[]);
            assert_eq!((error.rank(), error.world_rank()), (Some(0), Some(5)));
        } else {
            outcome?;
        }
        world.barrier().await
    });
}

#[test]
fn dropping_thousands_of_groups_gives_everything_back() {
    job_alone(3, |world| async move {
        let mut levels = Vec::new();
        // The first batch fills the caches and connects every pair.
        for batch in [200, 2000] {
            for round in 0..batch {
                let comm = match round % 2 {
                    0 => world.duplicate().await?,
                    _ => world.split((world.rank() + round) % 3 / 2, 0).await?,
                };
                let (tx, _rx) = comm.channel::<[u8]>("never received")?;
                tx.send((comm.rank() + 1) % comm.size(), &[0; 100]).await?;
                comm.barrier().await?;
            }
            levels.push((
                live_bytes(&world).await?,
                if cfg!(unix) { std::fs::read_dir("/dev/fd")?.count() } else { 0 },
            ));
        }
        let [(bytes_before, files_before), (bytes, files)] = levels[..] else { unreachable!() };
        assert!(bytes - bytes_before < 48 << 10, "{} bytes were kept", bytes - bytes_before);
        // Other ranks may be listing the directory too.
        assert!(files <= files_before + world.size(), "{files} files, after {files_before}");
        world.barrier().await
    });
}
