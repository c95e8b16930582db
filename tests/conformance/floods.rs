//! A rank that is flooded keeps within its buffer, and everything else keeps moving.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::{time::sleep, try_join};

use crate::harness::*;

on_every_transport! {
    tiny_messages: flooded();
    large_messages: flooded();
    names_past_the_limit_are_refused: Job::of(2);
}

const BUFFER: usize = 16 * MIB;
/// The most that unused allowances can add.
const ALLOWANCES: usize = BUFFER / 8;
/// What the library charges for a message beyond its bytes.
const BOOKKEEPING: usize = 256;
/// For three senders: their links, and the pages of their pools that this rank has read.
const CONSTANT: usize = 4 * MIB;
const PEER_TIMEOUT: Duration = Duration::from_millis(500);

fn flooded() -> Job {
    Job::of(4).set_on(0, "RANKWIRE_BUFFER", "16MiB").set("RANKWIRE_PEER_TIMEOUT", "500ms")
}

/// The other ranks send messages of their length to rank 0 without end, and it receives none.
async fn flood(world: Comm, lens: [usize; 3]) -> Result<()> {
    let (rank, (tx, rx)) = (world.rank(), world.channel::<[u8]>("flood")?);
    let (side_tx, side_rx) = world.channel::<usize>("side")?;
    let len_of = |sender: usize| lens[sender - 1];
    let sent = Arc::new(AtomicUsize::new(0));
    // Returns how many messages each rank has sent.
    let other_traffic = async || {
        let (_, heard) = try_join!(side_tx.send(rank ^ 1, &rank), side_rx.recv_from(rank ^ 1))?;
        assert_eq!(heard, rank ^ 1);
        world.allgather_values(&sent.load(Ordering::Relaxed)).await
    };
    other_traffic().await?;
    let before = Resident::now();
    world.barrier().await?;

    let flooding = (rank > 0).then(|| {
        let (message, sent, tx) = (pattern(len_of(rank), rank), sent.clone(), tx.clone());
        tokio::spawn(async move {
            loop {
                tx.send(0, &message).await.unwrap();
                sent.fetch_add(1, Ordering::Relaxed);
            }
        })
    });
    let mut full_since = None;
    let counts = loop {
        sleep(Duration::from_millis(20)).await;
        let counts = other_traffic().await?;
        let queued: usize = (1..4).map(|from| counts[from] * (len_of(from) + BOOKKEEPING)).sum();
        assert!(queued <= BUFFER + ALLOWANCES + BOOKKEEPING, "{} KiB were sent", queued / KIB);
        let is_full = queued + lens.iter().max().unwrap() >= BUFFER;
        // Heartbeats that were stuck behind the flood would show within this time.
        let is_done = is_full
            && full_since.get_or_insert_with(Instant::now).elapsed()
                > PEER_TIMEOUT * slowdown() * 5 / 4;
        if world.agree(is_done).await? {
            break counts;
        }
    };
    if let Some(flooding) = flooding {
        flooding.abort();
        assert!(flooding.await.unwrap_err().is_cancelled());
        return world.barrier().await;
    }
    let grown = before.peak_growth();
    assert!(grown <= BUFFER + ALLOWANCES + CONSTANT, "the rank grew by {} KiB", grown / KIB);
    world.barrier().await?;
    for (from, &count) in counts.iter().enumerate().skip(1) {
        let expected = pattern(len_of(from), from);
        for _ in 0..count {
            assert!(rx.recv_from(from).await? == expected);
        }
    }
    Ok(())
}

async fn tiny_messages(world: Comm) -> Result<()> {
    flood(world, [0, 1, 40]).await
}

async fn large_messages(world: Comm) -> Result<()> {
    flood(world, [5 * KIB, 200 * KIB, MIB]).await
}

struct Idle;

impl Actor for Idle {
    type Message = ();
    type Reply = ();

    async fn handle(&mut self, _from: usize, (): ()) {}
}

async fn names_past_the_limit_are_refused(world: Comm) -> Result<()> {
    let (longest, too_long, peer) = ("n".repeat(255), "n".repeat(256), 1 - world.rank());
    for refused in [
        world.channel::<u8>(&too_long).map(drop),
        world.spawn_actor(&too_long, Idle).map(drop),
        world.actor::<Idle>(peer, &too_long).map(drop),
    ] {
        assert_says(&assert_fails(refused, ErrorKind::InvalidArgument, None), &["255", "256"]);
    }
    let (tx, rx) = world.channel::<u8>(&longest)?;
    tx.send(peer, &7).await?;
    assert_eq!(rx.recv_from(peer).await?, 7);
    Ok(())
}
