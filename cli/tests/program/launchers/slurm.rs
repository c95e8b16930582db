//! Slurm's `srun` and `sbatch`.

use std::fs;

use crate::harness::{Launch, RANKWIRE, wait_until};
use crate::launchers::testbed::{
    HOSTS, Testbed, expect_bench, expect_job, expect_places, installed, on_two_hosts,
};
use crate::run::reports::Reports;

const BLOCKS: [&str; 4] = ["h1", "h1", "h2", "h2"];
const SETTINGS: &str = "ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket=DIR/munge.sock
StateSaveLocation=DIR/state
SlurmdSpoolDir=DIR/%n
SlurmdPidFile=DIR/%n.pid
SlurmctldPidFile=DIR/ctld.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
NodeName=h[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
";

struct Slurm<'a>(&'a Testbed);

impl<'a> Slurm<'a> {
    fn start(testbed: &'a Testbed) -> Self {
        let folder = testbed.path("slurm");
        testbed.shell(
            "login",
            "mkdir -p slurm/state slurm/h1 slurm/h2; mungekey --keyfile slurm/munge.key",
        );
        fs::write(folder.join("slurm.conf"), SETTINGS.replace("DIR", folder.to_str().unwrap()))
            .unwrap();
        testbed.serve(
            "login",
            "cd slurm; exec munged -F --force --key-file $PWD/munge.key --socket $PWD/munge.sock \
             --pid-file $PWD/munge.pid --seed-file $PWD/munge.seed",
        );
        wait_until("munged", || folder.join("munge.sock").exists());
        let setting = "export SLURM_CONF=$PWD/slurm/slurm.conf";
        testbed.serve("login", &format!("{setting}; exec slurmctld -D"));
        HOSTS.iter().for_each(|host| testbed.serve(host, &format!("{setting}; exec slurmd -D")));
        let states = || testbed.try_shell("login", &format!("{setting}; sinfo -h -N -o %t"));
        wait_until("two idle nodes", || states().is_ok_and(|states| states == "idle\nidle\n"));
        Self(testbed)
    }

    fn command(&self, words: &str) -> Launch {
        let settings = self.0.path("slurm/slurm.conf");
        Launch::new("env")
            .with(|command| command.env("SLURM_CONF", settings).args(words.split(' ')))
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn srun_forms_a_job_with_or_without_pmi() {
    on_two_hosts(|testbed| {
        let slurm = Slurm::start(testbed);
        for mpi in ["none", "pmi2"] {
            let srun = |options| slurm.command(&format!("srun --mpi={mpi} {options}"));
            expect_job(srun("-N2 --ntasks-per-node=2"), &BLOCKS);
            expect_job(srun("-n3 -m arbitrary -w h2,h1,h2"), &["h2", "h1", "h2"]);
            expect_job(srun("-N1 -n2 -w h2"), &["h2", "h2"]);
            expect_bench(srun("-N2 -n3"), 3);
        }
        expect_job(slurm.command("RANKWIRE_ENCRYPT=1 srun -N2 --ntasks-per-node=2"), &BLOCKS);
    });
}

#[test]
#[ignore = "needs root and Slurm"]
fn steps_that_run_at_once_do_not_collide() {
    on_two_hosts(|testbed| {
        let slurm = Slurm::start(testbed);
        let jobs: Vec<_> = (0..6).map(|_| Reports::new()).collect();
        let step = |reports: &Reports| {
            let rank = reports.rank();
            let rank = shlex::try_join(rank.iter().map(|word| word.to_str().unwrap())).unwrap();
            format!("srun --overlap -N2 -n2 {rank} & ")
        };
        let script = jobs.iter().map(step).collect::<String>() + "wait";
        let allocation = slurm.command("RANKWIRE_PORTS=40000-40039 salloc -N2 sh -c");
        allocation.with(|command| command.arg(script)).start().settle().expect_code(0);
        jobs.into_iter().for_each(|reports| expect_places(reports, &HOSTS));
    });
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_shipped_batch_script_runs_a_job() {
    on_two_hosts(|testbed| {
        let slurm = Slurm::start(testbed);
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/slurm.sbatch");
        // Without the script's own secret, the ranks would look for one there.
        let sbatch = slurm.command("XDG_CONFIG_HOME=/dev/null sbatch --wait");
        expect_job(sbatch.with(|command| command.arg(script)), &BLOCKS);
    });
}

#[test]
#[ignore = "needs root, Slurm and the MPIs"]
fn an_mpi_launcher_inside_an_allocation_wins() {
    on_two_hosts(|testbed| {
        let slurm = Slurm::start(testbed);
        let mpiexec = installed("mpich").join("bin/mpiexec");
        // It starts one proxy on each node with srun, and the ranks inherit that step's variables.
        let salloc = slurm.command("salloc -N2 --ntasks-per-node=2");
        expect_job(salloc.with(|command| command.arg(mpiexec).args(["-n", "4"])), &BLOCKS);
    });
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_heterogeneous_step_forms_whatever_the_order_of_its_nodes() {
    on_two_hosts(|testbed| {
        let slurm = Slurm::start(testbed);
        for (start, hosts) in
            [("srun", ["h2", "h1"]), ("salloc -N2 srun", ["h2", "h1"]), ("srun", ["h1", "h2"])]
        {
            let (reports, mut launch) = (Reports::new(), slurm.command(start));
            launch.command.args(["-N1", "-n1", "-w", hosts[0]]).args(reports.rank());
            launch.command.args([":", "-N1", "-n1", "-w", hosts[1]]).args(reports.rank());
            launch.start().settle().expect_code(0);
            expect_places(reports, &hosts);
        }
    });
}

#[test]
#[ignore = "needs root and Slurm"]
fn variables_that_are_not_a_processs_own_do_not_count() {
    on_two_hosts(|testbed| {
        let slurm = Slurm::start(testbed);
        let first_task = "srun -w h1 -n2 sh -c '[ $SLURM_PROCID = 1 ] ||";
        for (script, reason) in [
            (
                "echo './rank; exit' | script -qec 'srun -w h1 -n4 --pty bash --norc' log",
                "interactive shell",
            ),
            (
                "echo './rank; exit' | script -qec 'srun -w h1 -n4 --mpi=pmi2 --pty dash' log",
                "interactive shell",
            ),
            (
                &format!("{first_task} sbatch --wait -w h2 -n1 -o log ./rank'; cat log"),
                "submitted this job",
            ),
            (&format!("{first_task} salloc -w h2 -n1 ./rank'"), "submitted this job"),
            (
                &format!("{first_task} export -p | grep SLURM_ > saved'; . ./saved; ./rank"),
                "has ended",
            ),
        ] {
            let reports = Reports::new();
            let rank = reports.rank();
            let rank = shlex::try_join(rank.iter().map(|word| word.to_str().unwrap())).unwrap();
            let launch = slurm.command("sh -c").write("rank", format!("#!/bin/sh\n{rank}"));
            let job = launch
                .with(|it| it.arg(format!("chmod +x rank; {script}")))
                .start()
                .settle()
                .expect_code(0);
            assert!(
                format!("{}{}", job.text(), job.stderr).contains(reason),
                "{script}: {}",
                job.text()
            );
            reports.read(1);
        }
        // Those of a step that is started from such a place do.
        let typed = format!("'srun --overlap -n3 {RANKWIRE} bench barrier --json; exit'");
        let script = format!("echo {typed} | script -qec 'srun -w h1 -n4 --pty bash --norc' log");
        let job = slurm.command("sh -c").with(|command| command.arg(script)).start().settle();
        assert!(job.text().contains(r#""ranks":3"#), "{}", job.text());
    });
}

#[test]
#[ignore = "needs root, Slurm and Open MPI"]
fn a_step_that_a_rank_starts_is_a_job_of_its_own() {
    on_two_hosts(|testbed| {
        let slurm = Slurm::start(testbed);
        let mpirun =
            format!("{} --allow-run-as-root", installed("openmpi").join("bin/mpirun").display());
        for outer in
            [format!("{RANKWIRE} run"), format!("srun -w h1 -n1 --overlap {RANKWIRE} run"), mpirun]
        {
            let start = if outer.starts_with("srun") { "salloc -N2 " } else { "" };
            let inner = "srun --overlap --mpi=none -m block -N2 -n4 --ntasks-per-node=2 -w h1,h2";
            expect_job(slurm.command(&format!("{start}{outer} -n 1 {inner}")), &BLOCKS);
        }
    });
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_checkpoints_when_slurm_warns_it_and_when_it_is_cancelled() {
    on_two_hosts(|testbed| {
        let rank = "trap 'touch warned$RANKWIRE_RANK' USR1
            trap 'trap \"\" TERM; sleep 3; touch saved$RANKWIRE_RANK; exit' TERM
            touch ready$RANKWIRE_RANK; while :; do sleep 0.05; done";
        let script = format!(
            r#"await() {{ until [ -e ${{1}}0 -a -e ${{1}}1 ]; do sleep 0.05; done; }}
            id=$(sbatch --parsable -n2 --wrap 'exec {RANKWIRE} run -n 2 sh rank')
            await ready; scancel --batch --signal USR1 $id; await warned; scancel $id; await saved"#
        );
        let launch = Slurm::start(testbed).command("sh -c").write("rank", rank);
        launch.with(|command| command.arg(script)).start().settle().expect_code(0);
    });
}
