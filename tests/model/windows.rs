//! Windows against a serial model, and the ways in which their calls are refused or given up.

mod direct;

use futures_util::{future::try_join_all, poll};
use rankwire::{Result, prelude::*};

use crate::harness::{assert_bits, assert_fails, job, job_with, noise, over};

const _: () = {
    const fn handle<T: Send + Sync + 'static>() {}
    handle::<(Window<f64>, Epoch<f64>)>();
};

async fn open_window<T: bytemuck::Pod + Send + Sync>(world: &Comm, len: usize) -> Result<Epoch<T>> {
    world.window(len).await?.open().await
}

/// Every rank plays all ranks' steps on a model. In each round, each window has one writer.
async fn follow_the_model(world: Comm) -> Result<()> {
    let (rank, lens) = (world.rank(), [70_001, 0, 1, 300]);

    let mut window: Window<u32> = world.window(lens[rank]).await?;
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..3 {
        let mut model: [Vec<u32>; 4] =
            [0, 1, 2, 3].map(|owner| noise(random.usize(..999), owner, lens[owner]));
        window.local().copy_from_slice(&model[rank]);
        let mut epoch = window.open().await?;
        for round in 0..4 {
            for (target, model) in model.iter_mut().enumerate() {
                for _ in 0..12 {
                    let offset = random.usize(..=model.len());
                    let len = random.usize(..=model.len() - offset);
                    let (part, mut values) =
                        (&mut model[offset..][..len], noise(random.usize(..999), 0, len));
                    let (kind, acts) = (random.usize(..4), (target + round) % 4 == rank);
                    let folds: [fn(u32, u32) -> u32; 4] =
                        [|old, _| old, |_, new| new, u32::wrapping_add, |old, new| old ^ new];
                    part.iter_mut().zip(&values).for_each(|(a, b)| *a = folds[kind](*a, *b));
                    match kind {
                        _ if !acts => {}
                        0 => {
                            epoch.get(target, offset, &mut values).await?;
                            assert_bits(&values, part, (round, target, offset));
                        }
                        1 => epoch.put(target, offset, &values).await?,
                        2 => epoch.accumulate(target, offset, &values, Sum).await?,
                        _ => epoch.accumulate(target, offset, &values, BitXor).await?,
                    }
                }
            }
            epoch.fence().await?;
        }
        window = epoch.close().await?;
        assert_bits(window.local(), &model[rank], "the closed window");
    }
    Ok(())
}

#[test]
fn random_accesses_follow_a_serial_model() {
    for transport in ["shm", "tcp"] {
        job_with(over(transport), 4, follow_the_model);
    }
}

#[test]
fn many_accesses_of_odd_elements_may_be_in_flight() {
    for transport in ["shm", "tcp"] {
        job_with(over(transport), 2, |world| async move {
            const PART: usize = 50_000;
            let peer = 1 - world.rank();
            let mut epoch = open_window::<[u8; 3]>(&world, 8 * PART).await?;
            let (sent, mut seen) = (noise(1, world.rank(), 8 * PART), vec![[0; 3]; 8 * PART]);
            let parts = sent.chunks(PART).enumerate();
            try_join_all(parts.map(|(index, part)| epoch.put(peer, index * PART, part))).await?;
            epoch.fence().await?;
            let parts = seen.chunks_mut(PART).enumerate();
            try_join_all(parts.map(|(index, part)| epoch.get(peer, index * PART, part))).await?;
            assert_bits(&seen, &sent, "what was read back");
            assert_bits(epoch.close().await?.local(), &noise(1, peer, 8 * PART), "the window");
            Ok(())
        });
    }
}

async fn accumulated<T: Number>(world: &Comm, start: T, terms: [T; 3], op: Op) -> Result<T> {
    let mut window = world.window(1).await?;
    window.local()[0] = start;
    let epoch = window.open().await?;
    for target in 0..3 {
        epoch.accumulate(target, 0, &[terms[world.rank()]], op).await?;
    }
    Ok(epoch.close().await?.local()[0])
}

#[test]
fn each_operator_accumulates() {
    job(3, |world| async move {
        assert_eq!(accumulated(&world, 100i8, [100, 50, 7], Sum).await?, 1);
        assert_eq!(accumulated(&world, 2u128 << 90, [3, 5, 7], Prod).await?, 210 << 90);
        assert_eq!(accumulated(&world, 0i16, [4, -5, 6], Min).await?, -5);
        assert_eq!(accumulated(&world, -9.0f64, [-4.0, -1.5, -6.0], Max).await?, -1.5);
        assert!(accumulated(&world, 0f32, [1.0, f32::NAN, 2.0], Max).await?.is_nan());
        assert_eq!(accumulated(&world, 0xfu8, [0xe, 0x7, 0xf], BitAnd).await?, 0x6);
        assert_eq!(accumulated(&world, 8usize, [1, 3, 4], BitOr).await?, 15);
        let halves = [0.5, 1.5, 4.0].map(f16::from_f32);
        assert_eq!(accumulated(&world, f16::ONE, halves, Sum).await?.to_f32(), 7.0);
        let halves = [0.5, 1.5, 4.0].map(bf16::from_f32);
        assert_eq!(accumulated(&world, bf16::ONE, halves, Prod).await?.to_f32(), 3.0);
        Ok(())
    });
}

#[test]
fn a_refused_access_touches_nothing() {
    job(2, |world| async move {
        let epoch = open_window::<f32>(&world, 4 + world.rank()).await?;
        let refused = |outcome, words: &[&str]| {
            assert_fails::<()>(outcome, ErrorKind::InvalidArgument, words);
        };
        let (ones, mut untouched) = ([1.0; 3], [7.0; 3]);
        for (rank, offset) in [(0, 2), (1, 3), (1, 6), (0, usize::MAX), (1, 1 << 62), (2, 0)] {
            let words = ["out of range", "windows.rs", &format!("rank {rank}")];
            refused(epoch.put(rank, offset, &ones).await, &words);
            refused(epoch.get(rank, offset, &mut untouched).await, &words);
            refused(epoch.accumulate(rank, offset, &ones, Sum).await, &words);
        }
        refused(epoch.put(0, 5, &[]).await, &["0 elements at offset 5", "has 4"]);
        refused(epoch.accumulate(0, 0, &ones, Avg).await, &["Avg", "Sum"]);
        refused(epoch.accumulate(0, 0, &ones, BitOr).await, &["BitOr", "f32"]);
        assert_eq!(untouched, [7.0; 3]);
        assert_eq!(epoch.close().await?.local(), vec![0.0; 4 + world.rank()]);
        Ok(())
    });
}

#[test]
fn a_window_that_cannot_be_made_is_refused() {
    job(2, |world| async move {
        let invalid = ErrorKind::InvalidArgument;
        assert_fails(world.window::<u64>(usize::MAX).await, invalid, &["overflows"]);
        assert_fails(world.window::<u8>(1 << 60).await, invalid, &["memory"]);
        assert_fails(world.window::<()>(1).await, invalid, &["no space"]);
        world.barrier().await?;
        let outcome = match world.rank() {
            0 => world.window::<f32>(4).await.map(drop),
            _ => world.window::<i32>(4).await.map(drop),
        };
        assert_fails(outcome, ErrorKind::Mismatch, &["f32", "i32"]);
        Ok(())
    });
}

#[test]
fn a_fence_against_a_close_is_a_mismatch() {
    job(2, |world| async move {
        let mut epoch = open_window::<u8>(&world, 1).await?;
        let outcome =
            if world.rank() == 0 { epoch.fence().await } else { epoch.close().await.map(drop) };
        assert_fails(outcome, ErrorKind::Mismatch, &["fence", "close"]);
        world.barrier().await
    });
}

#[test]
fn a_rank_that_gives_its_window_up_is_named() {
    job_with(over("tcp"), 2, |world| async move {
        let (is_quitter, named) = (world.rank() == 1, ["rank 1"]);
        let window = world.window::<u8>(1).await?;
        if is_quitter {
            drop(window);
        } else {
            assert_fails(window.open().await, ErrorKind::Closed, &named);
        }
        let window = world.window::<u8>(1).await?;
        if is_quitter {
            drop(window.open());
        } else {
            assert_fails(window.open().await, ErrorKind::Cancelled, &["rank 1", "open"]);
        }
        let epoch = open_window::<u8>(&world, 1).await?;
        world.barrier().await?;
        if is_quitter {
            drop(epoch.close());
        } else {
            assert_fails(epoch.close().await, ErrorKind::Cancelled, &["rank 1", "close"]);
        }
        let epoch = open_window::<u8>(&world, 1).await?;
        if is_quitter {
            drop(epoch);
            world.barrier().await?;
        } else {
            world.barrier().await?;
            let words = ["rank 1", "dropped its window"];
            assert_fails(epoch.get(1, 0, &mut [0]).await, ErrorKind::Closed, &words);
            assert_fails(epoch.close().await, ErrorKind::Closed, &words);
        }
        world.barrier().await
    });
}

#[test]
fn no_rank_gets_its_window_back_while_another_could_write() {
    job(2, |world| async move {
        let epoch = open_window::<u8>(&world, 1).await?;
        if world.rank() == 1 {
            world.barrier().await?;
            epoch.put(0, 0, &[5]).await?;
            return epoch.close().await.map(drop);
        }
        let mut closing = Box::pin(epoch.close());
        for _ in 0..100 {
            assert!(poll!(&mut closing).is_pending());
        }
        world.barrier().await?;
        assert_eq!(closing.await?.local(), [5]);
        Ok(())
    });
}

#[test]
fn a_window_outlives_the_group_that_made_it() {
    job(2, |world| async move {
        let (epoch, rank) = (open_window::<usize>(&world, 1).await?, world.rank());
        world.close().await?;
        epoch.put(1 - rank, 0, &[rank + 1]).await?;
        assert_eq!(epoch.close().await?.local(), [2 - rank]);
        Ok(())
    });
}
