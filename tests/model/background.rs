//! Operations that advance by themselves, and several collectives at once.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use futures_util::join;
use rankwire::{internals::tuned, prelude::*};

use crate::harness::{assert_bits, block_until, fold, job, job_with, noise, over, tunings};

fn inputs(seed: usize, size: usize, len: usize) -> Vec<Vec<u32>> {
    (0..size).map(|rank| noise(seed, rank, len)).collect()
}

fn sum(seed: usize, size: usize, len: usize) -> Vec<u32> {
    fold(&inputs(seed, size, len), u32::wrapping_add)
}

fn finish_blocked<T>(pending: Pending<T>) -> Pending<T> {
    block_until(|| pending.is_done());
    pending
}

#[test]
fn each_start_form_finishes_while_its_caller_is_blocked() {
    for (transport, len) in [("shm", 1), ("shm", 400_001), ("tcp", 400_001)] {
        job_with(over(transport), 3, |world| async move {
            let (rank, all, total) = (world.rank(), inputs(1, 3, 3 * len), sum(1, 3, 3 * len));
            let own = || all[rank].clone();

            let buf = finish_blocked(world.start_allreduce(own(), WrappingSum)).await?;
            assert_bits(&buf, &total, "start_allreduce");

            let mut buf = world.alloc::<u32>(3 * len)?;
            buf.copy_from_slice(&all[rank]);
            let buf = finish_blocked(world.start_allreduce(buf, WrappingSum)).await?;
            assert_bits(&buf, &total, "start_allreduce of a Buffer");

            let buf = finish_blocked(world.start_broadcast(own(), 2)).await?;
            assert_bits(&buf, &all[2], "start_broadcast");

            let (src, dst) = finish_blocked(world.start_allgather(own(), vec![0; 9 * len])).await?;
            assert_bits(&dst, &all.concat(), "start_allgather");

            let (src, dst) =
                finish_blocked(world.start_reduce_scatter(src, vec![0; len], WrappingSum)).await?;
            assert_bits(&dst, &total[rank * len..][..len], "start_reduce_scatter");

            let (tx, rx) = world.channel::<[u32]>("ring")?;
            let src = finish_blocked(tx.start_send((rank + 1) % 3, src)).await?;
            assert_bits(&src, &all[rank], "the source that came back");
            assert_bits(&rx.recv_from((rank + 2) % 3).await?, &all[(rank + 2) % 3], "start_send");
            Ok(())
        });
    }
}

#[test]
fn start_forms_in_flight_together_match_at_every_size() {
    const LEN: usize = 23;
    for size in crate::harness::sizes() {
        job(size, |world| async move {
            let (rank, all) = (world.rank(), inputs(2, size, size * LEN));
            let (own, total) = (|| all[rank].clone(), sum(2, size, size * LEN));
            for tuning in tunings(64) {
                let comm = tuned(&world, tuning);
                let reducing = comm.start_allreduce(own(), WrappingSum);
                let spreading: Vec<_> =
                    (0..size).map(|root| comm.start_broadcast(own(), root)).collect();
                let gathering = comm.start_allgather(own(), vec![0; size * size * LEN]);
                let scattering = comm.start_reduce_scatter(own(), vec![0; LEN], WrappingSum);
                assert_bits(&scattering.await?.1, &total[rank * LEN..][..LEN], tuning);
                assert_bits(&gathering.await?.1, &all.concat(), tuning);
                for (root, pending) in spreading.into_iter().enumerate() {
                    assert_bits(&pending.await?, &all[root], (tuning, root));
                }
                assert_bits(&reducing.await?, &total, tuning);
            }
            Ok(())
        });
    }
}

#[test]
fn many_pendings_can_be_awaited_in_a_different_order_on_each_rank() {
    let len = |seed: usize| [1, 3000, 200_000][seed % 3];
    for transport in ["shm", "tcp"] {
        job_with(over(transport), 3, |world| async move {
            let start = |seed| {
                world.start_allreduce(noise::<u32>(seed, world.rank(), len(seed)), WrappingSum)
            };
            let mut pendings: Vec<_> = (0..60).map(|seed| (seed, start(seed))).collect();
            assert_eq!(world.allreduce_value(1u32, WrappingSum).await?, 3);
            fastrand::Rng::with_seed(world.rank() as u64).shuffle(&mut pendings);
            for (seed, pending) in pendings {
                assert_bits(&pending.await?, &sum(seed, 3, len(seed)), seed);
            }
            Ok(())
        });
    }
}

#[test]
fn a_dropped_pending_runs_on() {
    job(3, |world| async move {
        let pending = world.start_allreduce(vec![1u32; 500_000], WrappingSum);
        let (tx, rx) = world.channel::<[u32]>("dropped")?;
        if world.rank() == 0 {
            drop((pending, tx.start_send(1, vec![7; 500_000]), tx));
        } else {
            assert_bits(&pending.await?, &vec![3; 500_000], "allreduce");
        }
        if world.rank() == 1 {
            assert_bits(&rx.recv_from(0).await?, &vec![7; 500_000], "send");
        }
        world.barrier().await
    });
}

#[test]
fn borrowing_collectives_can_be_joined_or_awaited_out_of_call_order() {
    for (transport, len) in [("shm", 3), ("shm", 600_000), ("tcp", 600_000)] {
        job_with(over(transport), 3, |world| async move {
            let own = |seed| noise::<u32>(seed, world.rank(), len);
            for joined in [true, false] {
                let (mut first, mut second, mut third) = (own(1), own(2), own(3));
                let a = world.allreduce(&mut first, WrappingSum);
                let b = world.broadcast(&mut second, 1);
                let c = world.allreduce(&mut third, WrappingSum);
                let outcomes = match (joined, world.rank()) {
                    (true, 0) => join!(a, b, c),
                    (true, _) => join!(c, a, b),
                    (false, _) => (c.await, a.await, b.await),
                };
                outcomes.0.and(outcomes.1).and(outcomes.2)?;
                assert_bits(&first, &sum(1, 3, len), joined);
                assert_bits(&second, &noise(2, 1, len), joined);
                assert_bits(&third, &sum(3, 3, len), joined);
            }
            Ok(())
        });
    }
}

#[test]
fn a_link_is_read_while_its_rank_works_through_queued_messages() {
    const QUEUED: usize = 100_000;
    static HAS_SENT: AtomicBool = AtomicBool::new(false);
    for transport in ["shm", "tcp"] {
        job_with(over(transport), 2, |world| async move {
            let (jobs, later) = (world.channel::<[u8]>("jobs")?, world.channel::<[u8]>("later")?);
            if world.rank() == 0 {
                for _ in 0..QUEUED {
                    jobs.0.send(1, &[0]).await?;
                }
                world.barrier().await?;
                later.1.recv_from(1).await?;
                // More than a link holds, so the peer's progress thread has to read it.
                for _ in 0..4000 {
                    later.0.send(1, &[0; 4096]).await?;
                }
                HAS_SENT.store(true, Relaxed);
            } else {
                HAS_SENT.store(false, Relaxed);
                world.barrier().await?;
                later.0.send(0, &[0]).await?;
                let mut left = QUEUED;
                while !HAS_SENT.load(Relaxed) {
                    left = left.checked_sub(1).expect("the sender waited for the whole backlog");
                    jobs.1.recv_into(0, &mut [0]).await?;
                    std::thread::sleep(Duration::from_micros(200));
                }
                assert!(left > QUEUED / 2, "the sender was held up until {left} jobs were left");
            }
            world.barrier().await
        });
    }
}
