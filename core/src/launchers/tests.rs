//! Detection, on the variables that each launcher sets.

use super::{detect::Meeting, *};

const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=run TORCHELASTIC_RESTART_COUNT=2 RANK=1 WORLD_SIZE=2 \
    LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=h1 MASTER_PORT=29500 TORCHELASTIC_USE_AGENT_STORE=True";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=2 \
    OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=prterun-h1-7@1";
const HYDRA: &str = "PMI_FD=9 PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const SRUN: &str = "SLURM_JOB_ID=12 SLURM_STEP_ID=3 SLURM_RESTART_COUNT=1 SLURM_PROCID=4 SLURM_NTASKS=5 \
    SLURM_STEP_NUM_TASKS=5 SLURM_STEP_NUM_NODES=3 SLURM_STEP_NODELIST=n[08-09],gpu1 SLURM_NODEID=0 SLURM_LOCALID=0";
const POD: &str = "JOB_COMPLETION_INDEX=5";

/// `words` are `NAME=value`, of the launcher and of Rankwire.
fn find(words: &str) -> Result<Option<Placement>> {
    let pairs = words.split_whitespace().map(|word| word.split_once('=').unwrap());
    let mut given = Variables::default();
    for (name, value) in pairs.clone() {
        name.strip_prefix("RANKWIRE_").inspect(|name| given.set(name, value));
    }
    placement(
        &given,
        &Environment(pairs.map(|(name, value)| (name.into(), value.into())).collect()),
    )
}

#[test]
fn the_innermost_launcher_wins() {
    let nest = [TORCHRUN, OPEN_MPI, HYDRA, SRUN];
    let expected = [
        (1, 2, Some(0), "torchrun-run-2"),
        (2, 3, Some(2), "mpirun-prterun-h1-7@1"),
        (3, 4, Some(1), ""),
        (4, 5, Some(0), "slurm-12.3-1"),
    ];
    for (depth, expected) in expected.into_iter().enumerate() {
        let found = find(&format!("{} {POD}", nest[depth..].join(" "))).unwrap().unwrap();
        assert_eq!((found.rank, found.size, found.local_rank, &*found.job), expected);
    }
    let pod = find(&format!("{POD} RANKWIRE_SIZE=6")).unwrap().unwrap();
    assert_eq!((pod.rank, pod.size), (5, 6));
}

#[test]
fn srun_meets_on_the_first_node_whichever_rank_is_there() {
    let expected =
        Meeting::DiscoveryListener { host: "n08".into(), name: "slurm-12.3-1".into(), keeps: true };
    assert_eq!(find(SRUN).unwrap().unwrap().meeting, expected);
}

#[test]
fn a_heterogeneous_step_meets_on_the_first_node_by_name() {
    for (node, keeps) in
        [("SLURMD_NODENAME=gpu1", false), ("SLURMD_NODENAME=n08 SLURM_NODEID=2", true)]
    {
        let expected =
            Meeting::DiscoveryListener { host: "n08".into(), name: "slurm-12.3-1".into(), keeps };
        assert_eq!(find(&format!("{SRUN} {node}")).unwrap().unwrap().meeting, expected);
    }
}

#[test]
fn a_batch_script_or_an_interactive_step_is_no_rank() {
    assert_eq!(find("SLURM_JOB_ID=12 SLURM_PROCID=0 SLURM_NTASKS=4").unwrap(), None);
    assert_eq!(find(&format!("{SRUN} SLURM_STEP_ID=4294967290")).unwrap(), None);
}

#[test]
fn variables_that_describe_another_job_set_the_launcher_aside() {
    for own in [
        "RANKWIRE_SIZE=1",
        "RANKWIRE_RANK=0 RANKWIRE_SIZE=2",
        "RANKWIRE_RANK=0 RANKWIRE_SIZE=5 RANKWIRE_ROOT=h:1",
    ] {
        assert_eq!(find(&format!("{SRUN} {own}")).unwrap(), None, "{own}");
    }
    assert_eq!(find(&format!("{POD} RANKWIRE_SIZE=1")).unwrap(), None);
}

#[test]
fn a_launchers_bad_variable_is_named() {
    for (words, named) in [
        (format!("{TORCHRUN} WORLD_SIZE=many"), "WORLD_SIZE=many is not valid"),
        (format!("{HYDRA} PMI_RANK=4"), "PMI_RANK=4 with PMI_SIZE=4"),
        ("OMPI_COMM_WORLD_RANK=0".into(), "OMPI_COMM_WORLD_SIZE is not set"),
        ("PMI_PORT=h1:4000 PMI_ID=0".into(), "without -pmi-port"),
        (POD.into(), "Set RANKWIRE_SIZE to the Job's `completions`"),
        (format!("{POD} RANKWIRE_SIZE=5"), "JOB_COMPLETION_INDEX=5"),
    ] {
        let message = find(&words).unwrap_err().to_string();
        assert!(message.contains(named), "{message}");
    }
}

/// The expected names are those of `scontrol show hostnames`.
#[test]
fn host_lists_expand_as_in_slurm() {
    let names = |list| {
        let parts = hostlist::split(list).map(|part| hostlist::expand(part, 100));
        parts.collect::<Result<Vec<_>, _>>().map(|parts| parts.concat().join(" "))
    };
    assert_eq!(names("n[08-10,7],a_b").unwrap(), "n08 n09 n10 n7 a_b");
    assert_eq!(names("r[1-2]n[9-10]").unwrap(), "r1n9 r1n10 r2n9 r2n10");
    for bad in ["n[1-", "n[]", "n[3-1]", "n[a-b]", "n[1-101]", "n[1-11][1-10]", "n[0-4294967295]"] {
        assert!(names(bad).is_err(), "{bad}");
    }
}
