//! Futures other than sends and receives, dropped or forgotten by rank 0 after each number of polls.

use std::{cell::RefCell, net::Ipv4Addr, pin::pin, thread, time::Duration};

use futures_util::{FutureExt, poll};
use rankwire::internals::Algorithm::{self, *};

use crate::harness::{Collective::*, *};

on_every_transport! {
    collectives: Job::of(4);
    started_operations: Job::of(2);
    asks: Job::of(2);
    halo_exchanges: Job::of(2);
    agreements: Job::of(3);
    shrinks: Job::of(3);
    closes: Job::of(2);
    inits: Job::of(2);
}

/// What becomes of rank 0's future in one round.
#[derive(Clone, Copy, Debug)]
struct Turn {
    polls: usize,
    fate: Fate,
}

impl Turn {
    /// The other ranks await theirs.
    async fn take<F: Future>(self, world: &Comm, future: F) -> Option<F::Output> {
        if world.rank() == 0 { abandon(future, self.polls, self.fate) } else { Some(future.await) }
    }
}

/// `round` returns whether its future completed, which ends the rounds if it was rank 0's.
async fn at_every_poll(
    world: &Comm,
    mut round: impl AsyncFnMut(Turn) -> Result<bool>,
) -> Result<()> {
    for fate in [Fate::Dropped, Fate::Forgotten] {
        let round = async |polls| Ok(round(Turn { polls, fate }).await? && world.rank() == 0);
        with_ever_more_polls(world, 24, round).await?;
    }
    Ok(())
}

/// Makes rank 0 wait for the others, so that its future has more than one poll.
fn lag(world: &Comm) {
    if world.rank() > 0 {
        thread::sleep(Duration::from_millis(1));
    }
}

const ALGORITHMS: [(Collective, Algorithm); 13] = [
    (Allreduce, Doubling),
    (Allreduce, Ring),
    (Allreduce, Pairwise),
    (Allreduce, Direct),
    (Allreduce, Halving),
    (ReduceScatter, Pairwise),
    (ReduceScatter, Direct),
    (Scan, Ring),
    (Broadcast, Ring),
    (Allgather, Ring),
    (Alltoall, Doubling),
    (Alltoall, Pairwise),
    (Alltoall, Direct),
];

async fn collectives(world: Comm) -> Result<()> {
    const LEN: usize = 32 * KIB;
    let inputs: Vec<_> = (0..world.size()).map(|rank| pattern(LEN, rank)).collect();
    let (mut private, mut shared) = (vec![0; 2 * LEN], world.alloc::<u8>(2 * LEN)?);
    // Only reads in place tell the two kinds of memory apart.
    let on_shared = ALGORITHMS.into_iter().filter(|(_, algorithm)| *algorithm == Direct);
    let on_private = ALGORITHMS.into_iter().map(|choice| (choice, false));
    for ((collective, algorithm), is_shared) in
        on_private.chain(on_shared.map(|choice| (choice, true)))
    {
        let memory = if is_shared { &mut shared[..] } else { &mut private[..] };
        at_every_poll(&world, async |turn| {
            let group = forced(&world.duplicate().await?, algorithm, Some(2 * KIB));
            memory[..LEN].copy_from_slice(&inputs[world.rank()]);
            let outcome = turn.take(&world, collective.call(&group, memory)).await;
            match &outcome {
                Some(Ok(())) => assert!(
                    collective.is_right(memory, world.rank(), &inputs),
                    "{collective:?} by {algorithm:?} in {turn:?}"
                ),
                Some(Err(error)) => {
                    assert!(
                        matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Closed),
                        "{error}"
                    );
                    assert_eq!((error.rank(), world.rank() > 0), (Some(0), true), "{error}");
                }
                None => {}
            }
            memory.fill(SCRIBBLE);
            if outcome.is_none() && turn.fate == Fate::Forgotten {
                // The others get the time to read the overwritten bytes. Only closing ends their wait.
                thread::sleep(Duration::from_millis(1));
                group.close().await?;
            }
            world.barrier().await?;
            assert!(memory.iter().all(|&byte| byte == SCRIBBLE), "written after its borrow ended");
            Ok(outcome.is_some())
        })
        .await?;
    }
    Ok(())
}

/// They own their buffers and run on, so the other rank notices nothing.
async fn started_operations(world: Comm) -> Result<()> {
    const LEN: usize = 64 * KIB;
    let (rank, (tx, rx)) = (world.rank(), world.channel::<[u8]>("started")?);
    let own = |blocks| vec![rank as u8 + 1; blocks * LEN];
    at_every_poll(&world, async |turn| {
        lag(&world);
        let started = [
            world.start_allreduce(own(1), Sum).boxed(),
            world.start_broadcast(own(1), 0).boxed(),
            world.start_allgather(own(1), own(2)).map(|ended| Ok(ended?.1)).boxed(),
            world.start_reduce_scatter(own(2), own(1), Sum).map(|ended| Ok(ended?.1)).boxed(),
            tx.start_send(1 - rank, own(1)).boxed(),
        ];
        let gathered = [[1; LEN], [2; LEN]].concat();
        let expected = [vec![3; LEN], vec![1; LEN], gathered, vec![3; LEN], own(1)];
        let mut all_completed = true;
        for (pending, expected) in started.into_iter().zip(expected) {
            let result = turn.take(&world, pending).await.transpose()?;
            all_completed &= result.is_some();
            assert!(result.is_none_or(|result| result == expected), "in {turn:?}");
        }
        assert!(rx.recv_from(1 - rank).await? == [2 - rank as u8; LEN]);
        Ok(all_completed)
    })
    .await
}

/// Keeps what it is told, and replies with it.
struct Echo(Vec<String>);

impl Actor for Echo {
    type Message = String;
    type Reply = String;

    async fn handle(&mut self, _from: usize, message: String) -> String {
        self.0.push(message.clone());
        message
    }
}

async fn asks(world: Comm) -> Result<()> {
    for len in [10, 300 * KIB] {
        let question = "?".repeat(len);
        at_every_poll(&world, async |turn| {
            let group = world.duplicate().await?;
            let echo = group.actor::<Echo>(1, "echo")?;
            if world.rank() == 0 {
                let reply = turn.take(&world, echo.ask(&question)).await.transpose()?;
                assert!(reply.as_ref().is_none_or(|reply| *reply == question));
                if turn.fate == Fate::Dropped {
                    assert!(echo.ask(&"next".into()).await? == "next", "another ask's reply");
                }
                // A forgotten ask that is half sent holds the actor up until then.
                group.close().await?;
                world.barrier().await?;
                return Ok(reply.is_some());
            }
            lag(&world);
            let running = group.spawn_actor("echo", Echo(Vec::new()))?;
            world.barrier().await?;
            echo.stop().await?;
            let Echo(mut heard) = running.stopped().await?;
            heard.pop_if(|last| last == "next");
            assert!(heard.is_empty() || heard == [question.clone()], "in {turn:?}");
            Ok(true)
        })
        .await?;
    }
    Ok(())
}

async fn halo_exchanges(world: Comm) -> Result<()> {
    let grid = world.grid([2], [true]).await?;
    // Faces that leave at once, and faces that the progress thread moves.
    for width in [1, 300 * KIB] {
        let mut halo = grid.halo::<u8>([3 * width], width, Corners::No).await?;
        let mut exchanges = 0;
        let mut next_field = || {
            exchanges = (exchanges + 2) % 200;
            let [own, theirs] = [world.rank(), 1 - world.rank()].map(|rank| exchanges + rank as u8);
            (vec![own; 3 * width], [theirs, own, theirs].map(|cell| vec![cell; width]).concat())
        };
        at_every_poll(&world, async |turn| {
            lag(&world);
            let (mut abandoned, expected) = next_field();
            let exchange = halo.start(&abandoned)?;
            let finished = turn.take(&world, exchange.finish(&mut abandoned)).await.transpose()?;
            assert!(finished.is_none() || abandoned == expected, "in {turn:?}");
            abandoned.fill(SCRIBBLE);

            let (mut field, expected) = next_field();
            halo.start(&field)?.finish(&mut field).await?;
            assert!(field == expected, "the exchange after {turn:?}");
            assert!(abandoned.iter().all(|&cell| cell == SCRIBBLE));
            Ok(finished.is_some())
        })
        .await?;
    }
    Ok(())
}

/// The call casts the vote, and rank 0 goes on coordinating without its future.
async fn agreements(world: Comm) -> Result<()> {
    at_every_poll(&world, async |turn| {
        lag(&world);
        let vote = turn.polls.is_multiple_of(2);
        let verdict = turn.take(&world, world.agree(vote || world.rank() > 0)).await.transpose()?;
        assert!(verdict.is_none_or(|verdict| verdict == vote), "in {turn:?}");
        assert_eq!(world.agree(!vote || world.rank() > 0).await?, !vote, "after {turn:?}");
        Ok(verdict.is_some())
    })
    .await
}

async fn shrinks(world: Comm) -> Result<()> {
    at_every_poll(&world, async |turn| {
        let old = world.duplicate().await?;
        lag(&world);
        let new = turn.take(&world, old.shrink()).await.transpose()?;
        let all_have_it = world.agree(new.is_some()).await?;
        let Some(new) = new else { return Ok(false) };
        assert_eq!((new.rank(), new.size()), (world.rank(), 3));
        if all_have_it {
            assert_eq!(new.allreduce_value(1, Sum).await?, 3);
        } else if turn.fate == Fate::Dropped {
            assert_fails(new.barrier().await, ErrorKind::Closed, None);
        }
        Ok(true)
    })
    .await
}

async fn closes(world: Comm) -> Result<()> {
    at_every_poll(&world, async |turn| {
        let group = world.duplicate().await?;
        let (tx, rx) = group.channel::<[u8]>("last")?;
        if world.rank() == 0 {
            tx.send(1, &pattern(200 * KIB, turn.polls)).await?;
            return Ok(turn.take(&world, group.close()).await.transpose()?.is_some());
        }
        assert_pattern(&rx.recv_from(0).await?, 200 * KIB, turn.polls);
        assert_fails(rx.recv_from(0).await, ErrorKind::Closed, Some(0));
        Ok(true)
    })
    .await
}

/// The two ranks form a second job in each round, with their numbers swapped.
async fn inits(world: Comm) -> Result<()> {
    // A forgotten attempt goes on calling its port, which must not pass to another test.
    let reservations = RefCell::new(Vec::new());
    let rounds = at_every_poll(&world, async |turn| {
        let reservation = reserve_port(Ipv4Addr::LOCALHOST.into());
        let own = reservation.0.to_string();
        reservations.borrow_mut().push(reservation);
        let root = world.broadcast_value(Some(own), 0).await?;
        let joining = rankwire::builder().rank(1 - world.rank()).root(root).init();
        if world.rank() == 0 {
            let joined = turn.take(&world, joining).await.transpose()?;
            world.agree(joined.is_some()).await?;
            let Some(second) = joined else { return Ok(false) };
            assert_eq!(second.allreduce_value(1, Sum).await?, 2);
            return Ok(true);
        }
        let mut joining = pin!(joining.fuse());
        let early = poll!(&mut joining);
        let both_joined = world.agree(true).await?;
        let second = match early {
            std::task::Poll::Ready(second) => Some(second),
            _ if both_joined => Some(joining.await),
            _ => joining.now_or_never(),
        };
        match second.transpose()? {
            Some(second) if both_joined => assert_eq!(second.allreduce_value(1, Sum).await?, 2),
            Some(second) if turn.fate == Fate::Dropped => {
                assert_eq!(second.barrier().await.unwrap_err().rank(), Some(1), "in {turn:?}");
            }
            _ => {}
        }
        Ok(true)
    });
    rounds.await?;
    std::mem::forget(reservations);
    Ok(())
}
