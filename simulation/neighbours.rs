//! What a sparse exchange and a plan of ghosts cost one rank, as the group grows. `--nocapture` shows it.

use std::{future::poll_fn, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use rankwire::{
    internals::{Algorithm, Tuning, tuned, world_of},
    prelude::*,
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    cluster::{Cluster, Tap},
    costs::on_a_host_each,
    heap::allocated,
    job,
};

/// The most of any rank.
#[derive(Clone, Copy, Debug)]
struct Cost {
    steps: usize,
    bytes_sent: usize,
    /// By the call itself.
    bytes_allocated: usize,
    links: usize,
}

/// On a ring, and across a square grid's diagonal, which no routing through a hypercube takes evenly.
fn neighbours(rank: usize, size: usize) -> Vec<usize> {
    let side = size.isqrt();
    let mut all =
        vec![(rank + 1) % size, (rank + size - 1) % size, rank % side * side + rank / side];
    all.sort_unstable();
    all.dedup();
    all
}

async fn exchange(world: Comm) {
    let (own, others) = ([world.rank()], neighbours(world.rank(), world.size()));
    let received =
        world.exchange(&Vec::from_iter(others.iter().map(|&to| (to, &own[..])))).await.unwrap();
    assert!(received.into_iter().eq(others.into_iter().map(|from| (from, vec![from]))));
}

async fn plan(world: Comm) -> Ghosts<usize> {
    world
        .ghosts(&Vec::from_iter(
            neighbours(world.rank(), world.size()).into_iter().map(|owner| (owner, 0)),
        ))
        .await
        .unwrap()
}

async fn fill((world, mut plan): (Comm, Ghosts<usize>)) -> (Comm, Ghosts<usize>) {
    let others = neighbours(world.rank(), world.size());
    let mut ghosts = vec![0; others.len()];
    plan.fill(&[world.rank()], &mut ghosts).await.unwrap();
    assert_eq!(ghosts, others);
    (world, plan)
}

/// Returns each call's result, the virtual milliseconds, and the most that one has allocated.
async fn run_all<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
    calls: impl Iterator<Item = F>,
) -> (Vec<T>, usize, usize) {
    let counting = |call: F| async {
        let (mut call, mut bytes) = (Box::pin(call), 0);
        let counted = poll_fn(|context| {
            let (before, polled) = (allocated(), Future::poll(call.as_mut(), context));
            bytes += allocated() - before;
            polled
        });
        (counted.await, bytes)
    };
    let (start, tasks) = (Instant::now(), join_all(calls.map(counting).map(tokio::spawn)));
    let (results, bytes): (_, Vec<_>) = timeout(Duration::from_secs(60), tasks)
        .await
        .expect("it hangs")
        .into_iter()
        .map(Result::unwrap)
        .unzip();
    let steps = start.elapsed().as_millis() as usize;
    sleep(Duration::from_millis(5)).await;
    (results, steps, bytes.into_iter().max().unwrap())
}

fn costs(size: usize) -> [Cost; 3] {
    let ((scenario, roster), sent) = (on_a_host_each(size), Arc::new(Mutex::new(vec![0; size])));
    let counted = sent.clone();
    let tap: Tap = Box::new(move |rank, frame| {
        counted.lock()[rank] += size_of_val(&frame.header) + frame.payload.len();
        vec![frame]
    });
    job::in_virtual_time(async {
        let (cluster, roster) = (Cluster::new(&scenario, Some(tap)), Arc::new(roster));
        let engines =
            Vec::from_iter((0..size).map(|rank| job::start_engine(&cluster, roster.clone(), rank)));
        // Small groups would swap all their counts.
        let tuning = Tuning { algorithm: (size <= 64).then_some(Algorithm::Pairwise), chunk: None };
        let worlds = Vec::from_iter(engines.iter().map(|it| tuned(&world_of(it.clone()), tuning)));
        let cost = |steps, bytes_allocated| Cost {
            steps,
            bytes_sent: sent.lock().iter_mut().map(std::mem::take).max().unwrap(),
            bytes_allocated,
            links: engines.iter().map(|it| it.report().peers.len()).max().unwrap(),
        };
        // The first call makes the links.
        run_all(worlds.iter().cloned().map(exchange)).await;
        cost(0, 0);
        let (_, steps, bytes) = run_all(worlds.iter().cloned().map(exchange)).await;
        let exchanging = cost(steps, bytes);
        let (plans, steps, bytes) = run_all(worlds.iter().cloned().map(plan)).await;
        let planning = cost(steps, bytes);
        let (plans, ..) = run_all(worlds.iter().cloned().zip(plans).map(fill)).await;
        cost(0, 0);
        let (_plans, steps, bytes) = run_all(plans.into_iter().map(fill)).await;
        [exchanging, planning, cost(steps, bytes)]
    })
}

fn check(sizes: &[usize]) {
    let smallest = costs(16);
    for &size in sizes {
        let rounds = size.ilog2() as usize;
        for (index, (cost, least)) in costs(size).into_iter().zip(smallest).enumerate() {
            println!("{size} ranks, {}: {cost:?}", ["exchange", "plan", "fill"][index]);
            // Only the first two have a barrier, of 4 rounds on 16 ranks.
            let bound = |of_smallest: usize| {
                if index == 2 { of_smallest * 3 / 2 } else { of_smallest * rounds / 4 }
            };
            assert!(
                cost.steps <= bound(least.steps) && cost.bytes_sent <= bound(least.bytes_sent),
                "against {least:?}"
            );
            assert!(
                cost.bytes_allocated <= bound(least.bytes_allocated) && cost.links <= 3 + rounds,
                "against {least:?}"
            );
        }
    }
}

#[test]
fn costs_grow_with_the_logarithm_of_the_group() {
    check(&[64]);
}

#[test]
#[ignore = "takes a minute"]
fn costs_grow_with_the_logarithm_of_the_group_up_to_4096_ranks() {
    check(&[16, 256, 1024, 4096]);
}
