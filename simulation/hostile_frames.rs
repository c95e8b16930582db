//! A rank with calls pending gets arbitrary and mutated frames from its peers.
//!
//! Such peers can give it wrong values, or keep it waiting. They must not make it panic or allocate
//! without bound, and its calls must end once they are gone.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time;

use crate::{
    cluster::Tap,
    garbler::{CONTROL, Garbler, variant_name},
    heap::take_largest_allocation,
    job,
    judge::{ensure, nobody_hangs},
    link::Frame,
    scenario::Scenario,
    seeds::{explained, try_each},
    step::Operation,
};

const LARGEST_ALLOCATION: usize = 4 << 20;

/// The frames of some jobs that lose ranks, by kind and by variant of control frame.
fn samples() -> Vec<Vec<Frame>> {
    let samples = Arc::new(Mutex::new(BTreeMap::<_, Vec<_>>::new()));
    for seed in 0..30 {
        let samples = samples.clone();
        let tap: Tap = Box::new(move |_, frame| {
            let kind = frame.header[0] as u8;
            let variant =
                (kind == CONTROL).then(|| frame.payload[variant_name(&frame.payload)].to_vec());
            samples.lock().entry((kind, variant)).or_default().push(frame.clone());
            vec![frame]
        });
        let scenario = Scenario { verify: false, ..Scenario::with_crashes(seed) };
        job::run_with(&scenario, Some(tap), async |_| {});
    }
    let samples = std::mem::take(&mut *samples.lock());
    let farewell = (CONTROL, Some(b"Farewell".to_vec()));
    assert!(samples.contains_key(&farewell), "the garbler is out of date");
    samples.into_values().collect()
}

fn scenario(seed: u64) -> Scenario {
    let mut scenario = Scenario::healthy(seed);
    scenario.size = scenario.size.min(2 + seed as usize % 3);
    scenario.faults.clear();
    // Checksums would stop nearly every frame before the engine saw it.
    scenario.verify &= seed.is_multiple_of(4);
    for step in &mut scenario.steps {
        step.dawdler = None;
        // `recv` takes a message of any length, so it reserves what the sender announces.
        if step.operation == Operation::Funnel {
            step.operation = Operation::Ring;
        }
    }
    scenario
}

fn sweep(seeds: Range<u64>) {
    let mut known_samples = None;
    try_each(seeds, |seed| {
        let samples = known_samples.get_or_insert_with(|| Arc::new(samples())).clone();
        let (scenario, mut garbler) = (scenario(seed), Garbler::new(seed, samples));
        let target = (seed / 3) as usize % scenario.size;
        let tap: Tap = Box::new(
            move |from, frame| if from == target { vec![frame] } else { garbler.garble(frame) },
        );
        take_largest_allocation();
        let run = job::run_with(&scenario, Some(tap), async |cluster| {
            time::sleep(Duration::from_secs(3)).await;
            (0..scenario.size).filter(|&rank| rank != target).for_each(|rank| cluster.crash(rank));
        });
        let largest = take_largest_allocation();
        let modest = ensure(largest <= LARGEST_ALLOCATION, || format!("it took {largest} bytes"));
        explained(nobody_hangs(&run).and(modest), &scenario, &run)
    });
}

#[test]
fn cause_no_panic_no_hang_and_no_huge_allocation() {
    sweep(0..1000);
}

#[test]
#[ignore = "slow"]
fn slow_many_more() {
    sweep(1000..11_000);
}
