use crate::harness::{assert_refused, run};

fn sieve_count(below: usize) -> usize {
    let mut crossed_out = vec![false; below];
    let mut primes = 0;
    for number in 2..below {
        if !crossed_out[number] {
            primes += 1;
            (number..below).step_by(number).for_each(|multiple| crossed_out[multiple] = true);
        }
    }
    primes
}

/// Checks the count against a sieve, and that the ranks together did each task once.
#[track_caller]
fn check_pool(below: usize, ranks: usize) {
    // A prime task size puts a prime on the border between two tasks.
    let outcome = run("workers", ranks, &["--below", &below.to_string(), "--task-size", "997"]);
    assert_eq!(outcome.value::<usize>(&format!("primes below {below}")), sieve_count(below));
    let tasks = outcome.list("tasks per rank");
    assert_eq!((tasks.len(), tasks.iter().sum()), (ranks, below.div_ceil(997)));
}

#[test]
fn every_task_is_done_once() {
    for ranks in [1, 2, 5] {
        check_pool(100_003, ranks);
    }
}

#[test]
fn workers_may_outnumber_the_tasks() {
    check_pool(1000, 4);
    check_pool(0, 2);
}

#[cfg(target_os = "linux")]
const HUNDRED_TASKS: &[&str] = &["--below", "100000", "--task-size", "1000", "--verbose"];

#[cfg(target_os = "linux")]
#[test]
fn the_tasks_of_dead_workers_are_run_again() {
    let outcome = crate::harness::launch_and_kill("workers", 4, HUNDRED_TASKS, &[(10, 3), (20, 1)]);
    assert_eq!(outcome.successes(), 2, "{outcome:?}");
    assert_eq!(outcome.value::<usize>("primes below 100000"), sieve_count(100_000));
    assert_eq!(outcome.list("tasks per rank").iter().sum::<usize>(), 100);
    for rank in [3, 1] {
        let notice = format!("rank {rank} is lost, so another runs ");
        let task = outcome.stderr.lines().find_map(|line| line.strip_prefix(&notice));
        let done = format!(" primes in {}\n", task.unwrap_or_else(|| panic!("{outcome:?}")));
        assert_eq!(outcome.stdout.matches(&done).count(), 1, "{outcome:?}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn the_workers_end_with_an_error_if_rank_0_dies() {
    let outcome = crate::harness::launch_and_kill("workers", 3, HUNDRED_TASKS, &[(10, 0)]);
    assert!(outcome.statuses[1..].iter().all(|status| status.code() == Some(1)), "{outcome:?}");
    assert!(outcome.stderr.contains("rank 0"), "{outcome:?}");
}

#[test]
fn a_bad_argument_is_named() {
    assert_refused("workers", &["--task-size", "0"], "--task-size");
}
