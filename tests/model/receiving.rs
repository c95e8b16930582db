//! Probes, receives that do not wait, and posted ones.

use std::time::Duration;

use rankwire::prelude::*;
use tokio::time::{sleep, timeout};

use crate::harness::{assert_fails, block_until, job, job_with, noise, over};

const LENS: [usize; 6] = [0, 1, 3000, 100_000, 3_000_000, 2];

#[test]
fn a_probe_tells_of_the_message_that_the_next_receive_takes() {
    for builder in [over("shm"), over("tcp"), over("shm").buffer(0)] {
        job_with(builder, 3, |world| async move {
            let (tx, rx) = world.channel::<[u16]>("probed")?;
            for len in LENS {
                if world.rank() > 0 {
                    tx.send(0, &noise(len, world.rank(), len + world.rank() - 1)).await?;
                    continue;
                }
                for _ in 0..2 {
                    let (from, len) = rx.probe().await?;
                    assert_eq!((rx.probe().await?, rx.probe_from(from).await?), ((from, len), len));
                    assert!(rx.recv().await? == (from, noise(len + 1 - from, from, len)));
                }
            }
            drop(tx);
            if world.rank() == 0 {
                assert_fails(rx.probe_from(3).await, ErrorKind::InvalidArgument, &["rank 3"]);
                assert_fails(rx.probe().await, ErrorKind::Closed, &["probe on channel"]);
            }
            Ok(())
        });
    }
}

#[test]
fn trying_over_and_over_gets_every_message_and_then_the_end() {
    for builder in [over("shm"), over("tcp"), over("shm").buffer(0), over("tcp").buffer(0)] {
        job_with(builder, 2, |world| async move {
            let (tx, rx) = world.channel::<Vec<u16>>("tried")?;
            assert_eq!(rx.try_recv()?, None);
            world.barrier().await?;
            let next =
                || std::iter::repeat_with(|| rx.try_recv().transpose()).flatten().next().unwrap();
            for len in LENS {
                match world.rank() {
                    0 => assert!(next()? == (1, noise(len, 1, len))),
                    _ => tx.send(0, &noise(len, 1, len)).await?,
                }
            }
            drop(tx);
            assert_fails(next(), ErrorKind::Closed, &[]);
            Ok(())
        });
    }
}

#[test]
fn posted_receives_fill_in_order_while_their_caller_is_blocked() {
    for builder in [over("shm"), over("tcp").buffer(0)] {
        job_with(builder, 2, |world| async move {
            let ((tx, rx), other) = (world.channel::<[u16]>("posted")?, 1 - world.rank());
            let posted = LENS.map(|len| rx.start_recv(other, vec![7; len + 1]));
            let sent = LENS.map(|len| tx.start_send(other, noise(len, world.rank(), len)));
            block_until(|| {
                posted.iter().all(Pending::is_done) && sent.iter().all(Pending::is_done)
            });
            for (pending, len) in posted.into_iter().zip(LENS) {
                assert!(pending.await? == ([noise(len, other, len), vec![7]].concat(), len));
            }
            Ok(())
        });
    }
}

#[test]
fn a_posted_receive_that_is_dropped_or_too_short_loses_nothing() {
    job(2, |world| async move {
        let ((tx, rx), other) = (world.channel::<[u8]>("posted")?, 1 - world.rank());
        drop(rx.start_recv(other, [0; 4]));
        assert!(timeout(Duration::from_millis(20), rx.start_recv(other, [0; 4])).await.is_err());
        let adopted = rx.start_recv(other, [0; 4]);
        sleep(Duration::from_millis(20)).await;
        drop(adopted);
        world.barrier().await?;
        tx.send(other, &[1, 2]).await?;
        let (returned, outcome) = rx.start_recv(other, [9]).recover().await;
        assert_fails(outcome, ErrorKind::InvalidArgument, &["stays queued"]);
        assert_eq!((returned, rx.recv_from(other).await?), (([9], 0), vec![1, 2]));
        assert_fails(rx.start_recv(2, [0]).await, ErrorKind::InvalidArgument, &["rank 2"]);
        let never = rx.start_recv(other, [0]);
        world.close().await?;
        assert_fails(never.await, ErrorKind::Closed, &[]);
        Ok(())
    });
}

#[test]
fn a_name_that_was_opened_unevenly_says_so() {
    job(2, |world| async move {
        let (first, rank) = (world.channel::<u8>("twice")?, world.rank());
        let rx = match rank {
            0 => (world.channel::<u8>("twice")?, drop(first)).0.1,
            _ => first.1,
        };
        world.barrier().await?;
        if rank == 1 {
            assert_fails(
                rx.recv_from(0).await,
                ErrorKind::Closed,
                &["rank 0", "opened this name 2 times", "n-th opening"],
            );
        } else {
            assert_fails(
                rx.recv_from(1).await,
                ErrorKind::Closed,
                &["opened the name 2 times", "n-th opening"],
            );
        }
        Ok(())
    });
}

#[test]
fn probes_go_round_the_senders_although_each_receive_names_one() {
    job(4, |world| async move {
        let (tx, rx) = world.channel::<[u8]>("probed")?;
        if world.rank() > 0 {
            for _ in 0..10 {
                tx.send(0, &[0]).await?;
            }
            return world.barrier().await;
        }
        for from in 1..4 {
            rx.probe_from(from).await?;
        }
        world.barrier().await?;
        let mut senders = Vec::new();
        for _ in 0..3 {
            senders.push(rx.probe().await?.0);
            rx.recv_into(senders[senders.len() - 1], &mut [0]).await?;
        }
        senders.sort_unstable();
        assert_eq!(senders, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn a_long_message_that_is_on_its_way_does_not_hide_a_whole_one() {
    job_with(over("tcp"), 3, |world| async move {
        let (tx, rx) = world.channel::<[u8]>("tried")?;
        if world.rank() == 2 {
            for _ in 0..4 {
                tx.send(0, &[2]).await?;
            }
        }
        let mut long = (world.rank() == 1).then(|| tx.start_send(0, vec![1; 80 << 20]));
        if world.rank() == 0 {
            rx.probe_from(1).await?;
            let mut left = 5;
            for _ in 0..4 {
                rx.probe_from(2).await?;
                left -= usize::from(rx.try_recv()?.is_some());
            }
            assert_eq!(left, 1);
            rx.recv().await?;
        }
        if let Some(long) = long.take() {
            long.await?;
        }
        world.barrier().await
    });
}
