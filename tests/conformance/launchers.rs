//! Processes that are told their place by variables that are not Rankwire's, and jobs in turn.

use std::time::Duration;

use crate::harness::*;

const UNSET: [(&str, &str); 3] =
    [("RANKWIRE_RANK", ""), ("RANKWIRE_SIZE", ""), ("RANKWIRE_ROOT", "")];

#[test]
fn the_variables_of_torch_distributed_make_one_job() {
    as_rank(async {
        let world = rankwire::init().await?;
        assert_eq!(world.allgather_values(&world.rank()).await?, [0, 1, 2]);
        world.close().await
    });
    let mut job = Processes::of(3);
    let port = job.root().port().to_string();
    let shared = [("WORLD_SIZE", "3"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &*port)];
    for rank in ["0", "1", "2"] {
        job.start(0, &[&UNSET[..], &shared, &[("RANK", rank)]].concat());
    }
    job.expect_success(0..3);
}

#[test]
fn a_launcher_that_cannot_be_joined_is_an_error_that_says_what_to_set() {
    as_rank(join_and_sum());
    let mut job = Processes::of(2);
    for (variables, remedy) in [
        ([("RANK", "0"), ("WORLD_SIZE", "2")], "MASTER_ADDR"),
        ([("FLUX_TASK_RANK", "0"), ("FLUX_JOB_SIZE", "2")], "RANKWIRE_ROOT"),
        ([("PMIX_RANK", "1"), ("PMIX_NAMESPACE", "job")], "RANKWIRE_SIZE"),
    ] {
        let process = job.start(0, &[&UNSET[..], &variables].concat());
        job.expect_error(process, &["[InvalidArgument]", remedy]);
    }
}

#[test]
fn init_after_close_forms_a_new_job_whichever_rank_lags() {
    as_rank(async {
        for laggard in [0, 0, 2, 1] {
            let world = rankwire::init().await?;
            assert_eq!(world.allreduce_value(laggard, Sum).await?, 3 * laggard);
            if world.rank() == laggard {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            world.close().await?;
        }
        Ok(())
    });
    let mut job = Processes::of(3);
    let ranks = [0, 1, 2].map(|rank| job.start(rank, &[]));
    job.expect_success(ranks);
}

#[test]
fn a_second_program_waits_for_rank_0_to_end_the_first() {
    as_rank(async {
        let world = rankwire::init().await?;
        assert_eq!(world.allreduce_value(1, Sum).await?, 2);
        if world.rank() == 0 {
            await_mark("next");
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        world.close().await
    });
    let mut job = Processes::of(2);
    let [root, other] = [0, 1].map(|rank| job.start(rank, &[]));
    job.expect_success([other]);
    let early = job.start(1, &[]);
    job.mark("next");
    job.expect_success([root]);
    let late = job.start(0, &[]);
    job.expect_success([early, late]);
}
