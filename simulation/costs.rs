//! The steps and bytes of an allreduce, with one rank on each host. `--nocapture` shows them.
//!
//! Every frame takes one millisecond, so the virtual time is the longest chain of messages.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use rankwire::{internals::world_of, prelude::*};
use rankwire_transport_api::roster::{Member, Roster};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    cluster::{Cluster, Tap},
    job,
    scenario::Scenario,
};

const KIB: usize = 1 << 10;
/// The kind, in a header's low byte, of a frame with a collective's bytes.
const PIPE: u8 = 0;
/// Room for the description that each round of the preflight carries.
const DESCRIPTION: usize = 64;

struct Cost {
    steps: usize,
    /// What the busiest rank sends.
    bytes: usize,
}

async fn allreduce(worlds: &[Comm], len: usize) {
    let calls = worlds.iter().cloned().map(|world| {
        tokio::spawn(async move {
            let mut values = vec![world.rank() as u32; len / size_of::<u32>()];
            world.allreduce(&mut values, Sum).await.unwrap();
            let total = (0..world.size() as u32).sum();
            assert!(values.iter().all(|&value| value == total));
        })
    });
    let ends = timeout(Duration::from_secs(60), join_all(calls)).await.expect("it hangs");
    ends.into_iter().for_each(Result::unwrap);
}

/// Every frame takes a millisecond.
pub fn on_a_host_each(size: usize) -> (Scenario, Roster) {
    let scenario = Scenario {
        size,
        verify: false,
        longest_delay_millis: 1,
        is_steady: true,
        is_resumable: false,
        link_capacity: 64,
        faults: Vec::new(),
        ..Scenario::healthy(0)
    };
    let mut roster = job::roster(&scenario);
    roster.hosts = vec![roster.hosts[0].clone(); size].into();
    roster.members =
        Vec::from_iter((0..size as u32).map(|host| Member { host, ..roster.members[0] })).into();
    (scenario, roster)
}

fn cost(size: usize, len: usize) -> Cost {
    let (scenario, roster) = on_a_host_each(size);
    let sent = Arc::new(Mutex::new(vec![0; size]));
    let counted = sent.clone();
    let tap: Tap = Box::new(move |rank, frame| {
        counted.lock()[rank] += frame.payload.len() * usize::from(frame.header[0] as u8 == PIPE);
        vec![frame]
    });
    job::in_virtual_time(async {
        let (cluster, roster) = (Cluster::new(&scenario, Some(tap)), Arc::new(roster));
        let worlds: Vec<_> = (0..size)
            .map(|rank| world_of(job::start_engine(&cluster, roster.clone(), rank)))
            .collect();
        // The first call makes the links.
        allreduce(&worlds, len).await;
        sleep(Duration::from_millis(10)).await;
        sent.lock().fill(0);
        let start = Instant::now();
        allreduce(&worlds, len).await;
        let bytes = sent.lock().iter().copied().max().unwrap();
        Cost { steps: start.elapsed().as_millis() as usize, bytes }
    })
}

fn check(sizes: &[usize]) {
    for &size in sizes {
        let guests = usize::from(!size.is_power_of_two());
        let rounds = size.ilog2() as usize + 2 * guests;
        let [short, medium, long] = [8, 64 * KIB, 1024 * KIB].map(|len| {
            let Cost { steps, bytes } = cost(size, len);
            println!("{size} ranks, {len} bytes: {steps} steps, {bytes} bytes from one rank");
            assert!(steps >= size.ilog2() as usize && bytes >= len, "less than is possible");
            Cost { steps, bytes }
        });
        assert!(short.steps <= rounds && short.bytes <= rounds * (8 + DESCRIPTION));
        assert!(medium.steps <= 3 * rounds && long.steps <= 4 * rounds);
        assert!(long.bytes <= (2 + guests) * 1024 * KIB + rounds * DESCRIPTION);
    }
}

#[test]
fn an_allreduce_takes_logarithmic_steps_and_twice_its_bytes() {
    check(&[4, 16]);
}

#[test]
#[ignore = "takes a quarter of a minute"]
fn an_allreduce_takes_logarithmic_steps_and_twice_its_bytes_up_to_1024_ranks() {
    check(&[64, 100, 256, 1024]);
}
