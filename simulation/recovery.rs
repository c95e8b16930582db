//! Jobs that lose ranks, and carry on without them.

use std::{ops::Range, time::Duration};

use crate::{
    job::{self, Run},
    journal::{Entry, Event},
    judge::{self, Verdict, ensure},
    scenario::{Cut, Fault, Harm, Phase, Scenario},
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
fn computing_ranks_stops_resets_and_short_outages_lose_nobody() {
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
fn a_rank_that_wakes_after_it_was_given_up_evicts_nobody() {
    sweep(QUICK, Scenario::with_long_stop, judge::all_promises);
}

#[test]
fn only_ranks_that_hang_are_left_out_at_a_deadline() {
    sweep(QUICK, Scenario::with_deadlines, judge::all_promises);
}

#[test]
fn the_job_grows_alike_on_all_whoever_crashes() {
    let mut joined = 0;
    try_each(QUICK, |seed| {
        let scenario = Scenario::with_growth(seed);
        let run = job::run(&scenario);
        let has_joined = run.journal.iter().any(|entry| entry.event == Event::Joined);
        joined += usize::from(has_joined);
        let is_owed =
            scenario.faults.iter().all(|it| !matches!(it.harm, Harm::Crash | Harm::Leave));
        explained(
            judge::all_promises(&run)
                .and(ensure(has_joined || !is_owed, || "the newcomer was not let in".into())),
            &scenario,
            &run,
        )
    });
    println!("{joined} newcomers joined");
}

#[test]
fn the_larger_side_of_a_partition_finishes_and_the_other_does_not() {
    let scenario = |seed| {
        let healthy = Scenario::healthy(seed);
        let (near, far) = (0..healthy.size)
            .partition(|rank| rank % 2 == seed as usize % 2 && *rank < seed as usize % 9 + 2);
        let harm = Harm::Cut(Cut { near, far, lasts: None });
        Scenario {
            faults: vec![Fault { harm, ..crash(0, Phase::Attempt, 0) }],
            steps: vec![Step::plain(Operation::Allreduce, 1); 2],
            ..healthy
        }
    };
    sweep(QUICK, scenario, |run| {
        judge::all_promises(run)?;
        let Some(Event::Cut(Cut { near, far, .. })) = run.journal.first().map(|entry| &entry.event)
        else {
            return Err("nothing was cut".into());
        };
        let larger =
            [near, far].into_iter().max_by_key(|side| (side.len(), side.contains(&0))).unwrap();
        let mut finished = Vec::from_iter(
            run.journal
                .iter()
                .filter(|it| matches!(it.event, Event::Finished(_)))
                .map(|it| it.rank),
        );
        finished.sort();
        ensure(finished == *larger, || format!("{finished:?} have finished"))
    });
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
fn slow_stops_deadlines_and_growth() {
    for scenario in [
        Scenario::healthy,
        Scenario::with_long_stop,
        Scenario::with_deadlines,
        Scenario::with_growth,
    ] {
        sweep(THOROUGH, scenario, judge::all_promises);
    }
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
        is_resumable: false,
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
