//! Collectives that fail, and the group that they leave behind.

use futures_util::FutureExt;
use rankwire::{Result, op::from_fn, prelude::*};

use crate::harness::{assert_fails, job, job_with, over};

#[derive(Clone, Copy, Debug)]
enum Difference {
    Operation,
    Root,
    Operator,
    Function,
    Type,
    ValueType,
    Length,
    LengthByFar,
    GridShape,
}

/// Makes the usual call or the `odd` one, and returns the two values that the error must show.
async fn differ(
    comm: &Comm,
    difference: Difference,
    odd: bool,
    len: usize,
) -> (Result<()>, [String; 2]) {
    use Difference::*;
    let (mut buf, size) = (vec![1u32; len], comm.size());
    let outcome = match (difference, odd) {
        (Operation, true) => comm.scan(&mut buf, Sum).await,
        (Root, _) => comm.broadcast(&mut buf, odd.into()).await,
        (Operator, true) => comm.allreduce(&mut buf, Max).await,
        (Function, true) => comm.allreduce(&mut buf, from_fn(u32::wrapping_add)).await,
        (Type, true) => comm.allreduce(&mut vec![1f32; len], Sum).await,
        (ValueType, true) => comm.allgather_values(&1f32).await.map(drop),
        (ValueType, false) => comm.allgather_values(&1u32).await.map(drop),
        (Length, true) => comm.allreduce(&mut vec![1u32; len + 1], Sum).await,
        (LengthByFar, true) => comm.allreduce(&mut vec![1u32; 7], Sum).await,
        (GridShape, _) => {
            comm.grid(if odd { [1, size] } else { [size, 1] }, [true; 2]).await.map(drop)
        }
        _ => comm.allreduce(&mut buf, Sum).await,
    };
    let values = match difference {
        Operation => ["has allreduce", "has scan"].map(String::from),
        Root => ["root 0", "root 1"].map(String::from),
        Operator => ["Sum", "Max"].map(String::from),
        Function => ["Sum", "from_fn"].map(String::from),
        Type => ["u32", "f32"].map(String::from),
        ValueType => ["disagree on the type", "u32"].map(String::from),
        Length => [len, len + 1].map(|len| format!("{len} elements")),
        LengthByFar => [len, 7].map(|len| format!("{len} elements")),
        GridShape => [[1, size], [size, 1]].map(|dims| format!("{dims:?}")),
    };
    (outcome, values)
}

#[test]
fn a_disagreement_is_a_mismatch_on_every_rank_and_breaks_the_group() {
    use Difference::*;
    let differences =
        [Operation, Root, Operator, Function, Type, Length, LengthByFar, GridShape, ValueType];
    for (transport, size) in [("shm", 2), ("shm", 3), ("shm", 7), ("tcp", 4)] {
        job_with(over(transport), size, |world| async move {
            for difference in differences {
                for (odd, len) in [(0, 3), (1, 300_000), (size - 1, 3), (size - 1, 300_000)] {
                    let comm = world.duplicate().await?;
                    let (outcome, [a, b]) =
                        differ(&comm, difference, comm.rank() == odd, len).await;
                    assert_fails(outcome, ErrorKind::Mismatch, &[&a, &b, file!()]);
                    assert_fails(comm.barrier().await, ErrorKind::Mismatch, &[&a, &b]);
                }
            }
            Ok(())
        });
    }
}

#[test]
fn tensors_that_are_cut_differently_are_a_mismatch() {
    job(3, |world| async move {
        let mut buf = [1u32; 10];
        let (first, second) = buf.split_at_mut(if world.rank() == 2 { 3 } else { 4 });
        let outcome = world.allreduce_many(&mut [first, second], Sum).await;
        assert_fails(outcome, ErrorKind::Mismatch, &["lengths"]);
        Ok(())
    });
}

#[test]
fn a_dropped_collective_breaks_the_group_but_not_its_channels() {
    for (len, polled) in [(1, false), (1, true), (500_000, false), (500_000, true)] {
        job(5, |world| async move {
            let (rank, (tx, rx)) = (world.rank(), world.channel::<u8>("still open")?);
            let mut buf = vec![1u32; len];
            if rank == 3 {
                let mut call = Box::pin(world.allreduce(&mut buf, Sum));
                // Rank 4 has not called it yet, so it cannot finish.
                assert!(!polled || (&mut call).now_or_never().is_none());
                drop(call);
                tx.send(4, &0).await?;
            } else {
                if rank == 4 {
                    rx.recv_from(3).await?;
                }
                let outcome = world.allreduce(&mut buf, Sum).await;
                let error = assert_fails(outcome, ErrorKind::Cancelled, &["allreduce", file!()]);
                assert_eq!((error.rank(), error.world_rank()), (Some(3), Some(3)));
            }
            for _ in 0..3 {
                assert_fails(world.barrier().await, ErrorKind::Cancelled, &["rank 3"]);
            }
            assert_fails(world.start_allreduce(buf, Sum).await, ErrorKind::Cancelled, &[]);
            assert_fails(world.duplicate().await, ErrorKind::Cancelled, &[]);
            tx.send((rank + 1) % 5, &9).await?;
            assert_eq!(rx.recv_from((rank + 4) % 5).await?, 9);
            world.close().await
        });
    }
}

#[test]
fn a_rank_that_leaves_fails_the_others_with_its_number() {
    for leaver in [0, 1, 5] {
        job(6, |world| async move {
            if world.rank() == leaver {
                return world.close().await;
            }
            let error = assert_fails(world.barrier().await, ErrorKind::Closed, &[]);
            assert_eq!(error.rank(), Some(leaver), "{error}");
            Ok(())
        });
    }
}

#[test]
fn the_lengths_of_many_buffers_are_compared_in_full() {
    job(2, |world| async move {
        let lengths = [[30, 265], [265, 30]][world.rank()];
        let outcome = world.allreduce_many(&mut lengths.map(|len| vec![1.0f32; len]), Sum).await;
        assert_fails(outcome, ErrorKind::Mismatch, &[]);
        Ok(())
    });
}
