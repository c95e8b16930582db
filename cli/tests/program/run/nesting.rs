//! Ranks that never join, that start jobs of their own, or that run under tight limits.

use std::process::Command;

use rankwire::Sum;

use crate::harness::{Launch, RANKWIRE};
use crate::run::ranks::job;
use crate::run::reports::{Reports, serve_if_rank};

#[test]
fn a_rank_that_ends_before_init_is_named_at_once() {
    for (absent, earlier_jobs) in [(0, 0), (2, 0), (1, 1)] {
        let bench = format!("'{RANKWIRE}' bench barrier --iters 1 >/dev/null");
        let script = format!(
            "{} [ $rank = {absent} ] || {bench}",
            format!("{bench}; ").repeat(earlier_jobs)
        );
        let job = Launch::script("-n 3", &script).run().expect_code(1);
        assert!(
            job.stderr.contains(&format!("rank {absent} has ended without joining")),
            "{}",
            job.stderr
        );
    }
}

#[test]
fn a_helper_that_is_told_to_work_alone_is_a_job_of_one() {
    serve_if_rank();
    let reports = [Reports::new(), Reports::new()];
    let mut launch = Launch::rankwire("run");
    for (rank, reports) in reports.iter().enumerate() {
        launch
            .command
            .args((rank > 0).then_some(":"))
            .args(["-n", "1", "env", "RANKWIRE_SIZE=1"])
            .args(reports.rank());
    }
    launch.run().expect_code(0);
    reports.into_iter().for_each(|reports| assert_eq!(reports.read(1)[0].local_rank, [0, 0]));
}

#[test]
fn the_tasks_of_a_launcher_that_a_rank_starts_form_its_job() {
    serve_if_rank();
    for outer in [1, 2] {
        let (reports, id) = (Reports::new(), std::process::id());
        let script = format!(
            r#"[ $rank = 0 ] || exit 0
            export SLURM_JOB_ID={id} SLURM_STEP_ID=2{outer} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_NODEID=0
            SLURM_PROCID=1 SLURM_LOCALID=1 "$@" & SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!"#
        );
        let launch = Launch::script(&format!("-n {outer}"), &script);
        launch.with(|command| command.arg("sh").args(reports.rank())).run().expect_code(0);
        assert_eq!(reports.read(2)[1].local_rank, [1, 1]);
    }
}

#[test]
fn a_limit_on_file_size_stops_neither_ranks_nor_shared_memory() {
    let launch = job("-n 2", async |world| {
        let (mut buffer, mut vector) = (world.alloc::<u32>(1 << 19)?, vec![1u32; 1 << 19]);
        let mut small =
            (0..40).map(|_| world.alloc::<u32>(1 << 14)).collect::<Result<Vec<_>, _>>()?;
        for data in [&mut buffer[..], &mut vector[..], &mut small[39][..]] {
            data.fill(1);
            world.allreduce(data, Sum).await?;
            assert!(data.iter().all(|&sum| sum == 2));
        }
        let (peer, mut window) = (1 - world.rank(), world.window::<u32>(1 << 19).await?);
        window.local().fill(7);
        let epoch = window.open().await?;
        epoch.get(peer, 0, &mut vector).await?;
        epoch.close().await?;
        assert!(vector.iter().all(|&value| value == 7));
        assert_eq!(world.route(peer).await?.transport(), "shm");
        world.barrier().await
    });
    let limited = |blocks: usize, command: &Command| {
        Launch::shell(&format!(r#"ulimit -f {blocks}; exec "$0" "$@""#))
            .with(|it| it.args(command.get_args()))
            .run()
    };
    limited(1024, &launch.command).expect_code(0);
    for blocks in [1024, 16] {
        limited(blocks, &Launch::rankwire("doctor -n 2").command).expect_code(0);
    }
}
