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

#[test]
fn a_bad_argument_is_named() {
    assert_refused("workers", &["--task-size", "0"], "--task-size");
}
