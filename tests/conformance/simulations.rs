//! The calls of simulation codes, between processes. `tests/model` has their finer points.

use rankwire::internals::Algorithm;

use crate::harness::*;

on_every_transport! {
    uneven_parts_ghosts_and_counters_arrive: Job::of(3);
    a_dead_rank_is_named: Job::of(3).ending(1, Ending::KILLED).set("RANKWIRE_PEER_TIMEOUT", "10m");
}

async fn uneven_parts_ghosts_and_counters_arrive(world: Comm) -> Result<()> {
    let (rank, next, previous) = (world.rank(), (world.rank() + 1) % 3, (world.rank() + 2) % 3);
    let ((tx, rx), counter) =
        (world.channel::<[u8]>("posted")?, world.window::<usize>(1).await?.open().await?);
    for (round, len) in [5, 300 * KIB].into_iter().enumerate() {
        let part = |from: usize, to: usize| pattern((from + 2 * to) % 3 * len, 3 * from + to);
        let (sent, expected) =
            ([0, 1, 2].map(|to| part(rank, to)), [0, 1, 2].map(|from| part(from, rank)));
        let ([send_counts, receive_counts], mut dst) =
            ([&sent, &expected].map(|it| it.each_ref().map(Vec::len)), vec![0; 3 * len]);
        world.alltoallv_into(&sent.concat(), &send_counts, &mut dst, &receive_counts).await?;
        assert!(dst == expected.concat());
        let received =
            forced(&world, Algorithm::Pairwise, None).exchange(&[(next, &sent[next][..])]).await?;
        assert!(received == [(previous, part(previous, rank))]);

        let mut plan = world
            .ghosts::<u8>(&Vec::from_iter((0..len).step_by(4).map(|index| (next, index))))
            .await?;
        let mut ghosts = vec![0; len.div_ceil(4)];
        plan.start(&pattern(len, rank))?.finish(&mut ghosts).await?;
        assert!(ghosts.iter().eq(pattern(len, next).iter().step_by(4)));

        let (posted, own) = (rx.start_recv(previous, vec![0; len]), pattern(len, rank));
        tx.send(next, &own).await?;
        assert_pattern(&posted.await?.0, len, previous);
        let sending = tx.start_send(next, own);
        assert_eq!(rx.probe().await?, (previous, len));
        assert_pattern(&rx.recv().await?.1, len, previous);
        sending.await?;

        let drawn = counter.fetch_add(0, 0, 1).await?;
        assert_eq!(world.allreduce_value(1 << drawn, Sum).await?, 7 << (3 * round));
    }
    assert_carried(&world, next);
    counter.close().await.map(drop)
}

async fn a_dead_rank_is_named(world: Comm) -> Result<()> {
    let (mut plan, (_, rx)) =
        (world.ghosts::<u8>(&[(1, 0)]).await?, world.channel::<[u8]>("never")?);
    let (counter, sparse) = (
        world.window::<u8>(1).await?.open().await?,
        forced(&world.duplicate().await?, Algorithm::Pairwise, None),
    );
    link_ring(&world).await?;
    meet(&world, "ready");
    if world.rank() == 1 {
        die();
    }
    let outcomes = [
        plan.fill(&[], &mut [0]).await,
        sparse.exchange(&[(1, &[0][..])]).await.map(drop),
        world.alltoallv_into(&[0; 3], &[1; 3], &mut [0; 3], &[1; 3]).await,
        rx.probe_from(1).await.map(drop),
        rx.start_recv(1, [0]).await.map(drop),
        counter.fetch_add(1, 0, 1).await.map(drop),
    ];
    outcomes.into_iter().for_each(|it| drop(assert_fails(it, ErrorKind::PeerLost, Some(1))));
    world.close().await
}
