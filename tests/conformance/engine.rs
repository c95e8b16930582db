//! No call, peer or code of the program's holds up the rest of a rank, and nothing piles up.

use std::{process, thread, time::Duration};

use futures_util::{FutureExt, TryStreamExt, future::try_join_all};
use rankwire::{Pending, internals::transport_to, op::from_fn};

use crate::harness::*;

on_every_transport! {
    an_unpolled_receive_holds_up_no_send_on_a_busy_link: Job::of(2);
    a_dropped_receiver_makes_room_after_its_sender_has_left: Job::of(3).parting().set("RANKWIRE_BUFFER", "1MiB");
    a_receive_that_is_dropped_at_every_poll_gets_through: Job::of(2).set("RANKWIRE_BUFFER", "1MiB");
    a_slow_operator_holds_up_no_other_group: Job::of(2).set("RANKWIRE_PEER_TIMEOUT", "2s");
    an_actor_answers_while_its_rank_computes: Job::of(2).on(Executor::CurrentThread);
}

on_transports!(an_operator_may_end_the_process, Job::of(2).rounds(2).parting().ending(1, Ending::Status(3)), { shm: Transport::SHM, });
on_transports!(uncalled_collectives_stay_within_the_buffer, Job::of(2).set("RANKWIRE_BUFFER", "1MiB"), { shm: Transport::SHM, tcp: Transport::TCP_V4, });
on_transports!(a_ring_of_wildcards_makes_few_links, Job::of(12), { shm: Transport::SHM, });
on_transports!(a_paused_caller_holds_up_no_other, Job::of(3), { shm: Transport::SHM, tcp: Transport::TCP_V4, });
#[cfg(target_os = "linux")]
on_transports!(running_out_of_memory_is_an_error, Job::of(2).parting().set("RANKWIRE_BUFFER", "8GiB").set("MALLOC_ARENA_MAX", "1"), { tcp: Transport::TCP_V4, });
on_transports!(a_reader_of_stderr_that_pauses_costs_no_rank, Job::of(2).set("RANKWIRE_PEER_TIMEOUT", "1s").set("RANKWIRE_STALL_WARNING", "100ms"), { shm: Transport::SHM, });

async fn a_receive_that_is_dropped_at_every_poll_gets_through(world: Comm) -> Result<()> {
    const LEN: usize = 24 * MIB;
    link_ring(&world).await?;
    let (tx, rx) = world.channel::<[u8]>("long")?;
    if world.rank() == 0 {
        for seed in 0..3 {
            tx.send(1, &pattern(LEN, seed)).await?;
        }
        return world.barrier().await;
    }
    let mut buffer = vec![0; LEN];
    for seed in 0..3 {
        for attempt in 0.. {
            // The last message changes hands between the two kinds of receive.
            let is_received = if seed == 0 || seed == 2 && attempt % 2 == 0 {
                rx.recv_from(0).now_or_never().transpose()?.map(|owned| buffer = owned).is_some()
            } else {
                (buffer[0], buffer[LEN / 64]) = (SCRIBBLE, SCRIBBLE);
                rx.recv_into(0, &mut buffer).now_or_never().transpose()?.is_some()
            };
            if is_received {
                break;
            }
        }
        assert_pattern(&buffer, LEN, seed);
    }
    world.barrier().await
}

/// The operator ends only once the rank has been through other calls, on the same link.
async fn a_slow_operator_holds_up_no_other_group(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let (slow, other) = (world.duplicate().await?, world.duplicate().await?);
    for (turn, len) in [1, 500, 100_000].into_iter().enumerate() {
        let [entered, released] =
            ["entered", "released"].map(|what| format!("{what} {turn} {}", world.rank()));
        let (inside, gate, once) = (entered.clone(), released.clone(), std::sync::Once::new());
        let add = from_fn(move |a: u32, b| {
            once.call_once(|| (mark(&inside), await_mark(&gate)).1);
            a + b
        });
        let summing = slow.start_allreduce(vec![1; len], add);
        await_mark(&entered);
        assert_eq!(other.start_allreduce(vec![1u32; 100_000], Sum).await?[99_999], 2);
        mark(&released);
        assert!(is_all(&summing.await?, 2));
    }
    Ok(())
}

async fn an_operator_may_end_the_process(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let rank = world.rank();
    let exit = from_fn(move |a: u32, _| if rank == 1 { process::exit(3) } else { a });
    let _ = if round() == 0 {
        world.allreduce(&mut [1], exit).await
    } else {
        world.start_allreduce(vec![1], exit).await.map(drop)
    };
    assert_fails(world.barrier().await, ErrorKind::PeerLost, Some(1));
    Ok(())
}

async fn uncalled_collectives_stay_within_the_buffer(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let (side, start) = (world.duplicate().await?, || {
        Vec::from_iter((0..4000).map(|_| world.start_allreduce(vec![1u32; 2048], Sum)))
    });
    let before = Resident::now();
    let early = (world.rank() == 0).then(start);
    // This has its turn on the progress thread after each of those.
    side.start_allreduce(vec![0u8], Max).await?;
    if world.rank() == 1 {
        let held = before.growth();
        assert!(held < 4 * MIB, "it holds {held}");
    }
    let sums = try_join_all(early.unwrap_or_else(start)).await?;
    assert!(sums.iter().all(|sum| is_all(sum, 2)));
    Ok(())
}

async fn a_ring_of_wildcards_makes_few_links(world: Comm) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let (tx, rx) = world.channel::<usize>("token")?;
    if rank == 0 {
        thread::sleep(Duration::from_millis(200));
        tx.send(1, &0).await?;
    }
    assert_eq!(rx.recv().await?.0, (rank + size - 1) % size);
    if rank > 0 {
        tx.send((rank + 1) % size, &0).await?;
    }
    drop(tx);
    assert_eq!(rx.into_stream().try_collect::<Vec<_>>().await?, []);
    assert_carried(&world, (rank + 1) % size);
    let linked = (0..size).filter(|&peer| peer != rank && transport_to(&world, peer).is_some());
    assert_eq!(linked.count(), 2);
    meet(&world, "counted");
    Ok(())
}

struct Bulky;

impl Actor for Bulky {
    type Message = usize;
    type Reply = Vec<u8>;

    async fn handle(&mut self, from: usize, len: usize) -> Vec<u8> {
        if len > MIB {
            mark(&format!("asked by {from}"));
            await_mark("stopped");
        }
        pattern(len, from)
    }
}

async fn a_paused_caller_holds_up_no_other(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let (_running, actor) = (world.spawn_actor("bulky", Bulky)?, world.actor::<Bulky>(0, "bulky")?);
    if world.rank() == 1 {
        mark_with("process", &process::id().to_string());
        assert_pattern(&actor.ask(&(32 * MIB)).await?, 32 * MIB, 1);
    } else if world.rank() == 2 {
        await_mark("asked by 1");
        let caller = read_mark("process").unwrap().parse().unwrap();
        signal(caller, SIGSTOP);
        mark("stopped");
        assert_pattern(&actor.ask(&8).await?, 8, 2);
        signal(caller, SIGCONT);
    }
    world.barrier().await
}

async fn an_actor_answers_while_its_rank_computes(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let _running = world.spawn_actor("bulky", Bulky)?;
    if world.rank() == 1 {
        assert_pattern(&world.actor::<Bulky>(0, "bulky")?.ask(&8).await?, 8, 1);
        mark("answered");
    }
    await_mark("answered");
    world.barrier().await
}

#[cfg(target_os = "linux")]
async fn running_out_of_memory_is_an_error(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let ((tx, _unread), (_silent, rx)) =
        (world.channel::<[u8]>("flood")?, world.channel::<u8>("other")?);
    let outcome = if world.rank() == 1 {
        let most = (memory_status("VmSize:") + 64 * MIB) as u64;
        let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
        // SAFETY: the call only reads its argument.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
        mark("limited");
        rx.recv_from(0).await.map(drop)
    } else {
        await_mark("limited");
        let message = vec![1; MIB];
        loop {
            if let Err(error) = tx.send(1, &message).await {
                break Err(error);
            }
        }
    };
    assert_says(
        &assert_fails(outcome, ErrorKind::Transport, Some(1 - world.rank())),
        &["ran out of memory", "RANKWIRE_BUFFER"],
    );
    meet(&world, "told");
    Ok(())
}

async fn a_reader_of_stderr_that_pauses_costs_no_rank(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    if world.rank() == 1 {
        thread::sleep(Duration::from_millis(2500));
        return world.barrier().await;
    }
    // A write that is stuck holds this too.
    let _stuck = std::io::stderr().lock();
    rankwire::block_on(world.barrier())
}

async fn an_unpolled_receive_holds_up_no_send_on_a_busy_link(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let (tx, rx) = world.channel::<[u8]>("long")?;
    let unpolled = (world.rank() == 0).then(|| rx.recv_from(1));
    let sending = (world.rank() == 1).then(|| tx.start_send(0, pattern(8 * MIB, 1)));
    while world
        .allreduce_value(u8::from(sending.as_ref().is_some_and(Pending::is_done)), Max)
        .await?
        == 0
    {}
    if let Some(receive) = unpolled {
        assert_pattern(&receive.await?, 8 * MIB, 1);
    }
    Ok(())
}

async fn a_dropped_receiver_makes_room_after_its_sender_has_left(world: Comm) -> Result<()> {
    link_ring(&world).await?;
    let ((full_tx, full_rx), (tx, rx)) =
        (world.channel::<[u8]>("full")?, world.channel::<[u8]>("later")?);
    match world.rank() {
        0 => {
            await_mark("ended-1");
            await_mark("asked");
            thread::sleep(Duration::from_millis(20));
            drop(full_rx);
            await_mark("sent");
            assert_pattern(&rx.recv_from(2).await?, 900 * KIB, 2);
        }
        1 => full_tx.send(0, &pattern(900 * KIB, 1)).await?,
        _ => {
            await_mark("ended-1");
            let sending = tx.start_send(0, pattern(900 * KIB, 2));
            mark("asked");
            sending.await?;
            mark("sent");
        }
    }
    world.close().await
}

on_transports!(
    a_stall_names_a_channel_that_was_opened_unevenly,
    Job::of(2).set("RANKWIRE_STALL_WARNING", "200ms").printing(0, "\"twice\" has been opened once on rank 0, and 2 times on rank 1"),
    { shm: Transport::SHM, }
);

async fn a_stall_names_a_channel_that_was_opened_unevenly(world: Comm) -> Result<()> {
    let ((tx, rx), patience) =
        (world.channel::<u8>("twice")?, std::time::Duration::from_secs(2) * slowdown());
    if world.rank() == 0 {
        return rx.recv_from(1).await.map(drop);
    }
    let _second = world.channel::<u8>("twice")?;
    tokio::time::sleep(patience).await;
    tx.send(0, &1).await
}
