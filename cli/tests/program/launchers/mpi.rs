//! Open MPI's `mpirun`, and the Hydra `mpiexec` of MPICH and of Intel MPI.

use crate::harness::Launch;
use crate::launchers::testbed::{
    Testbed, expect_bench, expect_job, expect_places, installed, on_two_hosts,
};
use crate::run::reports::Reports;

const BLOCKS: [&str; 4] = ["h1", "h1", "h2", "h2"];

fn on_h1(testbed: &Testbed, library: &str, program: &str, options: &str) -> Launch {
    let program = installed(library).join("bin").join(program);
    testbed.launch_on("h1").with(|command| command.arg(program).args(options.split(' ')))
}

#[test]
#[ignore = "needs root, sshd and Open MPI"]
fn open_mpi_needs_a_root_only_across_hosts() {
    on_two_hosts(|testbed| {
        let ssh = testbed.start_ssh();
        let mpirun = |options| {
            let common = format!(
                "--allow-run-as-root --bind-to none --prefix {} --mca plm_ssh_agent {}",
                installed("openmpi").display(),
                ssh.display()
            );
            on_h1(testbed, "openmpi", "mpirun", &format!("{common} {options}"))
        };
        let start = |reports: Reports| {
            (mpirun("-H h1:3 -n 3").with(|command| command.args(reports.rank())).start(), reports)
        };
        for (job, reports) in [Reports::new(), Reports::new()].map(start) {
            job.settle().expect_code(0);
            expect_places(reports, &["h1"; 3]);
        }
        expect_job(mpirun("-H h1:2,h2:2 -n 4 -x RANKWIRE_ROOT=h1:29500"), &BLOCKS);
        expect_bench(mpirun("-H h1:2,h2:1 -n 3 -x RANKWIRE_ROOT=h1:29500"), 3);

        let reports = Reports::new();
        let job = mpirun("-H h1:2,h2:2 -n 4")
            .with(|command| command.args(reports.rank()))
            .start()
            .settle();
        assert!(
            !job.status.success() && job.stderr.contains("Add `-x RANKWIRE_ROOT=HOST:PORT`"),
            "{}",
            job.stderr
        );
    });
}

fn hydra_forms_jobs(testbed: &Testbed, library: &str, launcher: &str) {
    let ssh = testbed.start_ssh();
    let mpiexec = |options| {
        let options = format!("-{launcher} ssh -{launcher}-exec {} {options}", ssh.display());
        on_h1(testbed, library, "mpiexec.hydra", &options)
            .with(|command| command.env("I_MPI_ROOT", installed(library)))
    };
    expect_job(mpiexec("-hosts h1,h2 -ppn 2 -n 4"), &BLOCKS);
    expect_job(mpiexec("-hosts h2,h1 -ppn 1 -n 3"), &["h2", "h1", "h2"]);
    expect_job(mpiexec("-hosts h1 -n 2"), &["h1"; 2]);
    expect_job(mpiexec("-hosts h1 -n 1"), &["h1"]);
    expect_job(mpiexec("-genv RANKWIRE_ROOT h1:29500 -hosts h1,h2 -ppn 2 -n 4"), &BLOCKS);
    expect_bench(mpiexec("-hosts h1,h2 -ppn 2 -n 3"), 3);
}

#[test]
#[ignore = "needs root, sshd and MPICH"]
fn mpich_forms_jobs() {
    on_two_hosts(|testbed| hydra_forms_jobs(testbed, "mpich", "launcher"));
}

#[test]
#[ignore = "needs root, sshd and Intel MPI"]
fn intel_mpi_forms_jobs() {
    on_two_hosts(|testbed| hydra_forms_jobs(testbed, "intelmpi", "bootstrap"));
}
