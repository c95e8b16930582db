//! Jobs across test hosts, on a network that loses packets. `tests/slow` runs these.

use std::time::{Duration, Instant};

use rankwire::internals::transport_to;
use tokio::try_join;

use crate::harness::*;

/// The host of each rank: uneven, and not in blocks.
const PLACEMENT: [usize; 5] = [0, 0, 1, 0, 1];
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const SHORT_TIMEOUT: [(&str, &str); 1] = [("RANKWIRE_PEER_TIMEOUT", "2s")];

fn members_of(group: &Comm) -> Vec<usize> {
    (0..group.size()).map(|rank| group.world_rank_of(rank)).collect()
}

fn ranks_beside(rank: usize) -> Vec<usize> {
    (0..PLACEMENT.len()).filter(|&other| PLACEMENT[other] == PLACEMENT[rank]).collect()
}

/// A message to every other rank and each collective, short and long.
pub async fn check_traffic(group: &Comm) -> Result<()> {
    use Collective::*;
    let ((tx, rx), rank, size) = (group.channel::<[u8]>("traffic")?, group.rank(), group.size());
    for block in [8, 40 * KIB, MIB] {
        let inputs: Vec<_> = (0..size).map(|rank| pattern(size * block, rank)).collect();
        for distance in 1..size {
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            let (_, received) = try_join!(tx.send(to, &inputs[rank][..block]), rx.recv_from(from))?;
            assert_pattern(&received, block, from);
        }
        for collective in [Allreduce, ReduceScatter, Scan, Broadcast, Allgather, Alltoall] {
            let mut memory = inputs[rank].repeat(2);
            collective.call(group, &mut memory).await?;
            assert!(collective.is_right(&memory, rank, &inputs), "{collective:?} of {block}");
        }
    }
    Ok(())
}

/// Has the packets dropped once every rank has called [`await_the_fault`].
fn run_into_fault(network: &Network, placement: &[usize], condition: &str) {
    let mut job = network.start(placement, &SHORT_TIMEOUT);
    job.until(|job| job.is_marked("ready").then_some(()));
    network.drop_packets(condition);
    job.mark("dropping");
    job.expect_success(0..placement.len());
}

/// Returns a time at which the network still worked.
async fn await_the_fault(world: &Comm) -> Result<Instant> {
    let before = Instant::now();
    world.barrier().await?;
    meet(world, "linked");
    mark("ready");
    await_mark("dropping");
    Ok(before)
}

#[test]
#[ignore = "needs root and network namespaces"]
fn hosts_use_shared_memory_within_and_tcp_between() {
    as_rank(async {
        let world = rankwire::init().await?;
        let beside = ranks_beside(world.rank());
        check_traffic(&world).await?;
        for peer in (0..world.size()).filter(|&peer| peer != world.rank()) {
            let expected = if beside.contains(&peer) { "shm" } else { "tcp" };
            assert_eq!(transport_to(&world, peer), Some(expected), "the link to rank {peer}");
        }
        let host = world.split_by_host().await?;
        assert_eq!(members_of(&host), beside);
        check_traffic(&host).await
    });
    Network::of(2, |network| network.start(&PLACEMENT, &[]).expect_success(0..PLACEMENT.len()));
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_that_lose_two_packets_in_a_hundred_get_right_results() {
    as_rank(async { check_traffic(&rankwire::init().await?).await });
    Network::of(2, |network| {
        network.drop_packets("numgen random mod 100 < 2");
        network.start(&PLACEMENT, &[]).expect_success(0..PLACEMENT.len());
        assert!(network.dropped_packets() > 0);
    });
}

/// Each side of the cut loses the other, and goes on alone.
#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_that_are_cut_off_are_lost_after_the_peer_timeout() {
    as_rank(async {
        let world = rankwire::init().await?;
        let (beside, before) = (ranks_beside(world.rank()), await_the_fault(&world).await?);
        let error = assert_fails(world.barrier().await, ErrorKind::PeerLost, None);
        assert!(before.elapsed() >= PEER_TIMEOUT * 9 / 10, "after {:?}", before.elapsed());
        let lost = error.rank().unwrap();
        assert!(!beside.contains(&lost), "{error}");
        assert_says(&error, &[&format!("rank {lost} on host{}", PLACEMENT[lost])]);
        let survivors = world.allowing_minority().shrink().await?;
        assert_eq!(members_of(&survivors), beside);
        check_traffic(&survivors).await
    });
    Network::of(2, |network| run_into_fault(network, &PLACEMENT, "meta length > 0"));
}

#[test]
#[ignore = "needs root, network namespaces and nftables"]
fn hosts_whose_large_packets_vanish_name_the_stalled_link() {
    as_rank(async {
        let world = rankwire::init().await?;
        await_the_fault(&world).await?;
        assert_eq!(world.allreduce_value(1, Sum).await?, 2, "small packets must still pass");
        let outcome = world.allreduce(&mut vec![1u8; 8 * MIB], Sum).await;
        let error = assert_fails(outcome, ErrorKind::Transport, None);
        assert_says(&error, &["rank 0 on host0", "rank 1 on host1", "tcp link", "stalled", "MTU"]);
        meet(&world, "told");
        Ok(())
    });
    Network::of(2, |network| run_into_fault(network, &[0, 1], "meta length > 1000"));
}
