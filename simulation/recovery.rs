//! Jobs that lose ranks, and carry on without them.

use std::{ops::Range, time::Duration};

use crate::{
    job::{self, Run},
    journal::{Entry, Event},
    judge::{self, Verdict, ensure},
    scenario::{Fault, Harm, Phase, Scenario},
    seeds::{explained, try_each},
    step::{Operation, Step},
};

const QUICK: Range<u64> = 0..100;
const THOROUGH: Range<u64> = 100..1100;

fn sweep(seeds: Range<u64>, scenario: impl Fn(u64) -> Scenario, judge: fn(&Run) -> Verdict) {
    try_each(seeds, |seed| {
        let scenario = scenario(seed);
        let run = job::run(&scenario);
        explained(judge(&run), &scenario, &run)
    });
}

fn crash(rank: usize, phase: Phase, frames: usize) -> Fault {
    Fault { rank, phase, visits: 1, frames, harm: Harm::Crash }
}

#[test]
fn computing_ranks_and_short_outages_lose_nobody() {
    sweep(QUICK, Scenario::healthy, judge::all_promises);
}

#[test]
fn survivors_of_crashes_decide_alike() {
    sweep(QUICK, Scenario::with_crashes, judge::all_promises);
}

#[test]
fn each_side_of_a_partition_decides_alike() {
    sweep(QUICK, Scenario::with_partitions, judge::all_promises);
}

#[test]
fn unclear_cuts_cause_no_hang_and_no_wrong_result() {
    sweep(QUICK, Scenario::with_unclear_cuts, judge::basic_promises);
}

#[test]
fn a_group_that_only_some_ranks_got_blames_the_crashed_rank() {
    let scenario = |seed| {
        let healthy = Scenario::healthy(seed);
        let (rank, frames) = (seed as usize % healthy.size, seed as usize % 11);
        let faults = vec![crash(rank, Phase::Attempt, frames)];
        Scenario { steps: vec![Step::plain(Operation::AllreduceInDuplicate, 1)], faults, ..healthy }
    };
    sweep(QUICK, scenario, judge::all_promises);
}

#[test]
fn a_seed_replays_frame_for_frame() {
    try_each(0..20, |seed| {
        let scenario = Scenario::with_partitions(seed);
        let first = job::run(&scenario);
        ensure(first == job::run(&scenario), || "two runs differ".into())?;
        let reseeded = job::run(&Scenario { seed: !seed, longest_delay_millis: 7, ..scenario });
        ensure(first.traffic != reseeded.traffic, || "the hash misses a difference".into())
    });
}

#[test]
#[ignore = "slow"]
fn slow_crashes() {
    sweep(THOROUGH, Scenario::with_crashes, judge::all_promises);
}

#[test]
#[ignore = "slow"]
fn slow_partitions() {
    sweep(THOROUGH, Scenario::with_partitions, judge::all_promises);
}

#[test]
#[ignore = "slow"]
fn slow_unclear_cuts() {
    sweep(THOROUGH, Scenario::with_unclear_cuts, judge::basic_promises);
}

#[test]
#[ignore = "slow"]
fn slow_1024_ranks_lose_one_and_then_the_coordinator() {
    const SIZE: usize = 1024;
    let scenario = |seed| Scenario {
        size: SIZE,
        longest_delay_millis: 2,
        link_capacity: 64,
        steps: vec![Step::plain(Operation::Allreduce, 4); 2],
        faults: vec![crash(700, Phase::Attempt, 5), crash(0, Phase::Shrink, SIZE + SIZE / 2)],
        ..Scenario::healthy(seed)
    };
    sweep(0..1, scenario, |run| {
        judge::all_promises(run)?;
        let count = |is: &dyn Fn(&Entry) -> bool| run.journal.iter().filter(|e| is(e)).count();
        let told = count(&|entry| {
            matches!(&entry.event, Event::Failed(failure) if failure.culprit == Some(700))
                && entry.at < Duration::from_secs(1)
        });
        ensure(told == SIZE - 1, || format!("{told} ranks heard of the crash within a second"))?;
        let survivors = Event::Finished((1..SIZE).filter(|&rank| rank != 700).collect());
        let finished = count(&|entry| entry.event == survivors);
        ensure(finished == SIZE - 2, || format!("{finished} ranks finished together"))
    });
}
