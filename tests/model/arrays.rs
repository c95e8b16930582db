//! ndarray's arrays as buffers.

use ndarray::{Array2, ArrayRef2, array, s};
use rankwire::prelude::*;

use crate::harness::{assert_fails, job};

#[test]
fn contiguous_arrays_and_views_are_buffers() {
    job(2, |world| async move {
        let mut array = array![[1, 2], [3, 4], [5, 6]];
        world.allreduce(&mut array.slice_mut(s![1.., ..]), Sum).await?;
        let (shared, whole): (_, &mut ArrayRef2<i32>) = (array.to_shared(), &mut array);
        world.allreduce(whole, Sum).await?;
        assert_eq!(array, array![[2, 4], [12, 16], [20, 24]]);
        assert_eq!(world.start_allreduce(shared.clone(), Sum).await?, array);
        assert_eq!(shared, array![[1, 2], [6, 8], [10, 12]]);
        let (tx, rx) = world.channel::<[i32]>("rows")?;
        tx.send(1 - world.rank(), &shared.t().as_standard_layout()).await?;
        rx.recv_into(1 - world.rank(), &mut array).await?;
        assert_eq!(array, array![[1, 6], [10, 2], [8, 12]]);
        Ok(())
    });
}

#[test]
fn every_call_refuses_an_array_that_is_not_row_major() {
    job(2, |world| async move {
        let bad = || Array2::<u8>::zeros([2, 2]).reversed_axes();
        let (grid, (tx, rx)) = (world.grid([2], [true]).await?, world.channel::<[u8]>("refused")?);
        let (mut halo, mut plan) =
            (grid.halo::<u8>([0], 0, Corners::No).await?, world.ghosts::<u8>(&[]).await?);
        let (epoch, none) = (world.window::<u8>(4).await?.open().await?, [0, 0]);
        // Each would pass if the array were taken as empty.
        let outcomes = [
            world.broadcast(&mut bad(), 0).await,
            world.allreduce(&mut Array2::<u8>::zeros([2, 2]).column_mut(0), Sum).await,
            world.allreduce_into(&bad(), &mut [], Sum).await,
            world.allreduce_many(&mut [bad()], Sum).await,
            world.reduce(&mut bad(), Sum, 0).await,
            world.scan(&mut bad(), Sum).await,
            world.reduce_scatter(&[], &mut bad(), Sum).await,
            world.allgather(&bad(), &mut []).await,
            world.gather(&bad(), &mut [], 0).await,
            world.scatter(&[], &mut bad(), 0).await,
            world.alltoall(&[], &mut bad()).await,
            world.start_broadcast(bad(), 0).await.map(drop),
            world.start_allreduce(bad(), Sum).await.map(drop),
            world.allgatherv(&bad()).await.map(drop),
            world.gatherv(&bad(), 0).await.map(drop),
            world.scatterv(&[bad(), bad()], world.rank()).await.map(drop),
            world.alltoallv(&[bad(), bad()]).await.map(drop),
            world.alltoallv_into(&[], &none, &mut bad(), &none).await,
            world.allgatherv_into(&bad(), &mut [], &none).await,
            world.gatherv_into(&bad(), &mut [], &none, 0).await,
            world.allgather_in_place(&mut bad()).await,
            tx.send(0, &bad()).await,
            tx.start_send(0, bad()).await.map(drop),
            rx.recv_into(0, &mut bad()).await.map(drop),
            rx.start_recv(0, bad()).await.map(drop),
            halo.start(&bad()).map(drop),
            halo.start(&[])?.finish(&mut bad()).await,
            plan.fill(&bad(), &mut []).await,
            plan.reduce(&[], &mut bad(), Sum).await,
            epoch.put(0, 0, &bad()).await,
            epoch.get(0, 0, &mut bad()).await,
            grid.write_npy("never", [0], &bad()).await,
            grid.read_npy("never", [0], &mut bad()).await,
        ];
        for (index, outcome) in outcomes.into_iter().enumerate() {
            assert!(outcome.is_err(), "call {index}");
            assert_fails(
                outcome,
                ErrorKind::InvalidArgument,
                &["not contiguous", "as_standard_layout"],
            );
        }
        epoch.close().await.map(drop)
    });
}
