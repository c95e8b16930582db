//! A whole job inside one process.

use std::{future::pending, panic::AssertUnwindSafe};

use futures_util::FutureExt;
use rankwire::{Error, Result, local, prelude::*};

use crate::harness::{assert_fails, in_time};

#[test]
fn results_come_in_rank_order_whichever_rank_ends_first() {
    let job = local(5, |world| async move {
        let (_tx, rx) = world.channel::<u8>("presence")?;
        if world.rank() < 4 {
            assert_fails(rx.recv_from(world.rank() + 1).await, ErrorKind::Closed, &[]);
        }
        Ok(world.rank())
    });
    let results = in_time(async { tokio::spawn(job).await.unwrap() });
    assert_eq!(results.unwrap(), [0, 1, 2, 3, 4]);
}

#[test]
fn the_error_is_the_one_that_the_others_follow_from() {
    for culprit in 0..4 {
        let job = local(4, |world| async move {
            if world.rank() == culprit {
                // So the others fail first.
                world.close().await?;
                return Err(Error::other("the root cause"));
            }
            world.barrier().await
        });
        assert_fails(in_time(job), ErrorKind::Other, &["the root cause"]);
    }
}

#[test]
fn a_failure_ends_ranks_that_would_wait_for_ever() {
    let job = local(2, |world| async move {
        if world.rank() == 0 { pending::<Result<()>>().await } else { Err(Error::other("gave up")) }
    });
    assert_fails(in_time(job), ErrorKind::Other, &["gave up"]);
}

#[test]
fn a_panic_is_passed_on() {
    let job = local(3, |world| async move {
        assert!(world.rank() != 1, "the text of the panic");
        world.barrier().await
    });
    let panic = in_time(AssertUnwindSafe(job).catch_unwind()).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"the text of the panic"));
}

#[test]
fn a_job_of_no_ranks_is_refused() {
    let job = local(0, |world| async move { world.barrier().await });
    assert_fails(in_time(job), ErrorKind::InvalidArgument, &["not 0"]);
}
