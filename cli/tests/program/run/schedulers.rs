//! Other launchers' variables, replayed on this host. `tests/launchers` runs the real ones.

use std::net::TcpListener;
use std::process;

use serde_json::Value;

use crate::harness::{Finished, Launch, RANKWIRE, Running};
use crate::run::reports::{Reports, serve_if_rank};

/// A process with the variables in `words`.
fn process_with(words: &str) -> Launch {
    Launch::new("env")
        .with(|command| command.arg("RANKWIRE_SECRET=s").args(words.split_whitespace()))
}

fn srun(step: usize, rank: usize) -> String {
    format!(
        "SLURM_JOB_ID={} SLURM_STEP_ID={step} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 \
         SLURM_NODEID=0 SLURM_PROCID={rank} SLURM_LOCALID={rank}",
        process::id()
    )
}

fn start_rank(words: &str, reports: &Reports) -> Running {
    process_with(words).with(|command| command.args(reports.rank())).start()
}

fn local_ranks(reports: Reports, size: usize) -> Vec<[usize; 2]> {
    reports.read(size).iter().map(|report| report.local_rank).collect()
}

fn finish_all(ranks: impl IntoIterator<Item = Running>) {
    ranks.into_iter().for_each(|rank| drop(rank.finish().expect_code(0)));
}

#[test]
fn steps_that_share_few_ports_find_their_own_roots() {
    serve_if_rank();
    // The system's range would hide collisions. Something else may listen in this one too.
    let stranger = (21300..21340).find_map(|port| TcpListener::bind(("127.0.0.1", port)).ok());
    assert!(stranger.is_some());
    let jobs: Vec<_> = (0..5).map(|_| Reports::new()).collect();
    let start = |rank| {
        let words = move |step| format!("{} RANKWIRE_PORTS=21300-21339", srun(step, rank));
        jobs.iter().enumerate().map(move |(step, reports)| start_rank(&words(step), reports))
    };
    // Rank 0 starts last and is awaited first, since the others only time out if it fails.
    finish_all(start(1).chain(start(0)).collect::<Vec<_>>().into_iter().rev());
    for reports in jobs {
        assert_eq!(local_ranks(reports, 2), [[0, 0], [1, 1]]);
    }
}

#[test]
fn a_given_rank_wins_over_the_launchers() {
    serve_if_rank();
    let reports = Reports::new();
    let words =
        |task| format!("{} RANKWIRE_RANK={} RANKWIRE_PORTS=21340-21379", srun(10, task), 1 - task);
    finish_all([0, 1].map(|task| start_rank(&words(task), &reports)));
    assert_eq!(local_ranks(reports, 2), [[1, 1], [0, 0]]);
}

#[test]
fn rankwire_run_wins_over_an_outer_launcher() {
    serve_if_rank();
    let reports = Reports::new();
    let launch = process_with(&srun(11, 1));
    launch
        .with(|command| command.args([RANKWIRE, "run", "-n", "3"]).args(reports.rank()))
        .run()
        .expect_code(0);
    assert_eq!(local_ranks(reports, 3), [[0, 0], [1, 1], [2, 2]]);
}

#[test]
fn bench_is_a_rank_of_a_step_and_a_launcher_in_a_step_of_one() {
    let bench = |words: &str, ranks| {
        let options = ["bench", "barrier", "-n", ranks, "--bind", "none", "--json"];
        process_with(words).with(|command| command.arg(RANKWIRE).args(options)).start()
    };
    let ranks_of =
        |job: &Finished| serde_json::from_str::<Value>(job.text()).unwrap()["ranks"].clone();
    let step = [0, 1].map(|rank| {
        bench(&format!("{} RANKWIRE_PORTS=21400-21419 RANKWIRE_LOG=info", srun(13, rank)), "2")
    });
    let [first, second] = step.map(|rank| rank.finish().expect_code(0));
    assert_eq!((ranks_of(&first), second.text()), (2.into(), ""));
    assert!(first.stderr.contains("rank 0 listens at 127.0.0.1:214"), "{}", first.stderr);
    let alone = bench(&format!("{} SLURM_STEP_NUM_TASKS=1", srun(14, 0)), "3");
    assert_eq!(ranks_of(&alone.finish().expect_code(0)), 3);
}

#[test]
fn a_batch_script_is_a_job_of_one() {
    serve_if_rank();
    let reports = Reports::new();
    finish_all([start_rank("SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=4", &reports)]);
    assert_eq!(local_ranks(reports, 1), [[0, 0]]);
}

#[test]
fn a_rank_that_cannot_find_rank_0_says_what_to_do() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let torchrun = format!(
        "TORCHELASTIC_RUN_ID=r RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={} TORCHELASTIC_USE_AGENT_STORE=True",
        silent.local_addr().unwrap().port()
    );
    for (words, phrase) in [
        (
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1",
            "-x RANKWIRE_ROOT=HOST:PORT",
        ),
        ("JOB_COMPLETION_INDEX=1 RANKWIRE_SIZE=2", "headless Service"),
        // Standard input is no socket.
        ("PMI_FD=0 PMI_RANK=1 PMI_SIZE=2", "PMI_FD names no socket"),
        (&torchrun, "torchrun's store at 127.0.0.1"),
        (&format!("{} RANKWIRE_PORTS=21380-21381", srun(12, 1)), "at any of the ports 2138"),
    ] {
        let words = format!("{words} RANKWIRE_JOIN_TIMEOUT=200ms");
        let rank =
            process_with(&words).with(|command| command.args([RANKWIRE, "bench", "barrier"]));
        rank.run().expect_error(&[phrase, "RANKWIRE_ROOT", "The job's size, 2, comes from"]);
    }
}
