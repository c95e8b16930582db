//! Recognises a launcher by its variables. No I/O.

use std::{net::Ipv6Addr, str::FromStr};

use rankwire_base::{
    error::{Result, invalid},
    settings::MOST_RANKS,
};

use super::{Scope, environment::Environment, hostlist};

/// Slurm numbers its batch, extern and interactive steps from here. They start no ranks.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// Launchers that tell a process its rank, perhaps the size, and no address.
const OTHER_LAUNCHERS: &[(&str, Option<&str>)] = &[
    ("PMI_RANK", Some("PMI_SIZE")),
    ("MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE")),
    ("JSM_NAMESPACE_RANK", Some("JSM_NAMESPACE_SIZE")),
    ("FLUX_TASK_RANK", Some("FLUX_JOB_SIZE")),
    ("HOROVOD_RANK", Some("HOROVOD_SIZE")),
    ("AWS_BATCH_JOB_NODE_INDEX", Some("AWS_BATCH_JOB_NUM_NODES")),
    ("LWS_WORKER_INDEX", Some("LWS_GROUP_SIZE")),
    ("PALS_RANKID", None),
    ("ALPS_APP_PE", None),
    ("PMIX_RANK", None),
];

/// A process's place in a job, as its launcher tells it.
#[derive(Debug, PartialEq)]
pub(super) struct Placement {
    /// For messages.
    pub launcher: &'static str,
    /// The variable that tells the size, for messages.
    pub size_from: &'static str,
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    pub job: String,
    pub scope: Scope,
    pub meeting: Meeting,
}

/// How the other ranks learn where rank 0 listens.
#[derive(Debug, PartialEq)]
pub(super) enum Meeting {
    /// Through torchrun's store.
    TorchStore { host: String, port: u16 },
    /// Through the server at `PMI_FD`.
    Pmi,
    /// The ranks agree on a host and a `name`. The one that `keeps` the discovery listener runs there.
    DiscoveryListener { host: String, name: String, keeps: bool },
    /// The launcher names the `host:port`.
    At(String),
    /// Why not, and the remedy.
    Impossible(&'static str),
}

impl Placement {
    /// One of a launcher that tells no more.
    fn new(
        launcher: &'static str,
        size_from: &'static str,
        (rank, size): (usize, usize),
        meeting: Meeting,
    ) -> Self {
        let (job, scope) = (String::new(), Scope::Network);
        Self { launcher, size_from, rank, size, local_rank: None, job, scope, meeting }
    }
}

impl Environment {
    /// A variable that comes with `marker`, by which a launcher was recognised.
    fn required<T: FromStr>(&self, marker: &str, name: &str) -> Result<T> {
        self.number(name).ok_or_else(|| {
            let problem = match self.text(name) {
                Some(value) => format!("{name}={value:.200} is not valid"),
                None => format!("{name} is not set"),
            };
            misled(marker, &problem)
        })
    }

    fn place(&self, marker: &str, rank_name: &str, size_name: &str) -> Result<(usize, usize)> {
        match (self.required(marker, rank_name)?, self.required(marker, size_name)?) {
            (rank, size) if rank < size && size <= MOST_RANKS => Ok((rank, size)),
            (rank, size) => Err(misled(
                marker,
                &format!(
                    "{rank_name}={rank} with {size_name}={size} is no place in a job of 1 to {MOST_RANKS} ranks"
                ),
            )),
        }
    }

    fn scope(&self, local_size: &str, size: usize) -> Scope {
        if self.number(local_size) == Some(size) { Scope::Host } else { Scope::Network }
    }

    fn slurm_restarts(&self) -> u32 {
        self.number("SLURM_RESTART_COUNT").unwrap_or(0)
    }
}

fn misled(marker: &str, problem: &str) -> rankwire_base::error::Error {
    invalid(format!(
        "{marker} marks this process as a rank, but {problem}. Pass on all of the launcher's variables, \
         or set RANKWIRE_RANK, RANKWIRE_SIZE and RANKWIRE_ROOT"
    ))
}

/// Launchers nest, and ranks inherit the outer ones' variables, so the innermost comes first.
///
/// `given_size` is for those that tell a process only its number.
pub(super) fn placement(
    environment: &Environment,
    given_size: Option<usize>,
) -> Result<Option<Placement>> {
    let marked = marked_placement(environment, given_size);
    if environment.text("RANK").is_none() || environment.text("WORLD_SIZE").is_none() {
        return marked;
    }
    // Scripts also set these beside another launcher. They count if they tell of more processes.
    let size = environment.number::<usize>("WORLD_SIZE");
    match marked {
        Ok(Some(found))
            if size <= Some(found.size)
                && (size < Some(found.size)
                    || !matches!(found.meeting, Meeting::Impossible(_))) =>
        {
            Ok(Some(found))
        }
        Err(error) if size <= Some(1) || environment.text("TORCHELASTIC_RUN_ID").is_some() => {
            Err(error)
        }
        _ => torch_variables(environment).map(Some),
    }
}

/// By a variable that only one launcher sets.
fn marked_placement(
    environment: &Environment,
    given_size: Option<usize>,
) -> Result<Option<Placement>> {
    let has = |name| environment.text(name).is_some();
    let is_special = |step: u32| step >= FIRST_SPECIAL_STEP;
    let found = if has("TORCHELASTIC_RUN_ID") {
        torchrun(environment)
    } else if has("OMPI_COMM_WORLD_RANK") {
        open_mpi(environment)
    } else if has("PMI_FD") {
        pmi(environment)
    } else if has("PMI_PORT") && has("PMI_ID") {
        Err(invalid("PMI_PORT is set, and Rankwire needs PMI_FD: start mpiexec without -pmi-port"))
    } else if has("SLURM_STEP_NUM_TASKS")
        && !environment.number("SLURM_STEP_ID").is_some_and(is_special)
    {
        slurm(environment)
    } else if has("JOB_COMPLETION_INDEX") {
        kubernetes(environment, given_size)
    } else if let Some(&(marker, size)) = OTHER_LAUNCHERS.iter().find(|(marker, _)| has(marker)) {
        let size_from = size.filter(|name| has(name)).unwrap_or("RANKWIRE_SIZE");
        let size = size.and_then(|name| environment.number(name)).or(given_size);
        other_launcher(environment, marker, size_from, size)
    } else {
        return Ok(None);
    };
    found.map(Some)
}

fn torchrun(environment: &Environment) -> Result<Placement> {
    const MARKER: &str = "TORCHELASTIC_RUN_ID";
    let (rank, size) = environment.place(MARKER, "RANK", "WORLD_SIZE")?;
    let run = environment.text(MARKER).unwrap_or_default();
    let restarts: u32 = environment.number("TORCHELASTIC_RESTART_COUNT").unwrap_or(0);
    let has_store = environment.text("TORCHELASTIC_USE_AGENT_STORE") == Some("True");
    let scope = environment.scope("LOCAL_WORLD_SIZE", size);
    let meeting = match (environment.text("MASTER_ADDR"), environment.number("MASTER_PORT")) {
        (Some(host), Some(port)) if has_store => Meeting::TorchStore { host: host.into(), port },
        // The port itself is left to the program, which may use torch.distributed too.
        (Some(host), Some(port)) => Meeting::DiscoveryListener {
            host: if scope == Scope::Host { "localhost" } else { host }.into(),
            name: format!("torchrun-{run}-{port}"),
            keeps: rank == 0,
        },
        _ => Meeting::Impossible(
            "torchrun's MASTER_ADDR or MASTER_PORT is missing. Pass them on, or set RANKWIRE_ROOT",
        ),
    };
    let local_rank = environment.number("LOCAL_RANK");
    let job = format!("torchrun-{}-{restarts}", short(run));
    let told = Placement::new("torchrun", "torchrun's WORLD_SIZE", (rank, size), meeting);
    Ok(Placement { local_rank, job, scope, ..told })
}

/// As Kubeflow and many scripts set them, for `init_process_group` with no torchrun.
fn torch_variables(environment: &Environment) -> Result<Placement> {
    let (rank, size) = environment.place("RANK", "RANK", "WORLD_SIZE")?;
    // Kubeflow tells the first pod `localhost`, and the others that pod's service.
    let own_name = environment.text("KUBERNETES_SERVICE_HOST").and(environment.text("HOSTNAME"));
    let scope = environment.scope("LOCAL_WORLD_SIZE", size);
    let host = match (environment.text("MASTER_ADDR").map(str::trim), own_name) {
        (Some("localhost"), Some(own)) if rank == 0 && scope == Scope::Network => Some(own),
        (host, _) => host,
    };
    let meeting = match (host, environment.number::<u16>("MASTER_PORT")) {
        (Some(host), Some(port)) if host.parse::<Ipv6Addr>().is_ok() => {
            Meeting::At(format!("[{host}]:{port}"))
        }
        (Some(host), Some(port)) => Meeting::At(format!("{host}:{port}")),
        _ => Meeting::Impossible(
            "RANK and WORLD_SIZE come without a valid MASTER_ADDR and MASTER_PORT. \
             Set those to rank 0's host and a free port, or RANKWIRE_SIZE to 1 if this process works alone",
        ),
    };
    let local_rank = environment.number("LOCAL_RANK");
    let told = Placement::new("RANK and WORLD_SIZE", "WORLD_SIZE", (rank, size), meeting);
    Ok(Placement { local_rank, scope, ..told })
}

fn other_launcher(
    environment: &Environment,
    marker: &'static str,
    size_from: &'static str,
    size: Option<usize>,
) -> Result<Placement> {
    let rank = environment.required(marker, marker)?;
    let size = size.filter(|&size| rank < size).ok_or_else(|| {
        invalid(format!(
            "{marker}={rank} marks this process as a rank. Set RANKWIRE_SIZE to the number of ranks and \
             RANKWIRE_ROOT to rank 0's host and a free port, or RANKWIRE_SIZE to 1 if it works alone"
        ))
    })?;
    let meeting = Meeting::Impossible(
        "the launcher of this process does not tell where rank 0 runs. \
         Set it to rank 0's host and a free port, or RANKWIRE_SIZE to 1 if each process works alone",
    );
    Ok(Placement::new(marker, size_from, (rank, size), meeting))
}

fn open_mpi(environment: &Environment) -> Result<Placement> {
    const MARKER: &str = "OMPI_COMM_WORLD_RANK";
    let (rank, size) = environment.place(MARKER, MARKER, "OMPI_COMM_WORLD_SIZE")?;
    let job = format!("mpirun-{}", short(environment.text("PMIX_NAMESPACE").unwrap_or_default()));
    let scope = environment.scope("OMPI_COMM_WORLD_LOCAL_SIZE", size);
    let meeting = match scope {
        Scope::Host => Meeting::DiscoveryListener {
            host: "localhost".into(),
            name: job.clone(),
            keeps: rank == 0,
        },
        Scope::Network => Meeting::Impossible(
            "Open MPI does not tell ranks on other hosts where rank 0 runs. \
             Add `-x RANKWIRE_ROOT=HOST:PORT` to mpirun, with rank 0's host and a free port",
        ),
    };
    let local_rank = environment.number("OMPI_COMM_WORLD_LOCAL_RANK");
    let told = Placement::new("mpirun", "Open MPI's OMPI_COMM_WORLD_SIZE", (rank, size), meeting);
    Ok(Placement { local_rank, job, scope, ..told })
}

fn pmi(environment: &Environment) -> Result<Placement> {
    let (rank, size) = environment.place("PMI_FD", "PMI_RANK", "PMI_SIZE")?;
    // Hydra gives no id here. Its server names the job, if it is asked for the root.
    let job = match environment.text("PMI_JOBID") {
        Some(id) => format!("pmi-{}-{}", short(id), environment.slurm_restarts()),
        None => String::new(),
    };
    let (local_rank, scope) = match environment.number("MPI_LOCALRANKID") {
        Some(local_rank) => (Some(local_rank), environment.scope("MPI_LOCALNRANKS", size)),
        None => (environment.number("SLURM_LOCALID"), slurm_scope(environment)),
    };
    let size_from = match environment.text("MPI_LOCALRANKID").is_none()
        && environment.text("SLURM_STEP_ID").is_some()
    {
        true => "Slurm's PMI_SIZE",
        false => "PMI_SIZE",
    };
    let told = Placement::new("PMI", size_from, (rank, size), Meeting::Pmi);
    Ok(Placement { local_rank, job, scope, ..told })
}

fn slurm_scope(environment: &Environment) -> Scope {
    environment.scope("SLURM_STEP_NUM_NODES", 1)
}

fn slurm(environment: &Environment) -> Result<Placement> {
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets this.
    const MARKER: &str = "SLURM_STEP_NUM_TASKS";
    let (rank, size) = environment.place(MARKER, "SLURM_PROCID", MARKER)?;
    let id: u64 = environment.required(MARKER, "SLURM_JOB_ID")?;
    let step: u32 = environment.required(MARKER, "SLURM_STEP_ID")?;
    let job = format!("slurm-{id}.{step}-{}", environment.slurm_restarts());
    let (local_rank, scope) = (environment.number("SLURM_LOCALID"), slurm_scope(environment));
    let first_node = match scope {
        Scope::Host => Some("localhost".to_owned()),
        Scope::Network => environment.text("SLURM_STEP_NODELIST").and_then(|nodes| {
            hostlist::expand(hostlist::split(nodes).next()?, MOST_RANKS).ok()?.into_iter().next()
        }),
    };
    // Under `-m arbitrary` rank 0 may run on any node, so the first node's first task stands in.
    // That node is found by name: the list is sorted, and a heterogeneous step's node numbers are not.
    let is_on_first_node = match (scope, environment.text("SLURMD_NODENAME")) {
        (Scope::Network, Some(name)) => first_node.as_deref() == Some(name),
        _ => environment.number("SLURM_NODEID") == Some(0),
    };
    let keeps = is_on_first_node && local_rank == Some(0);
    let meeting = match first_node {
        Some(host) => Meeting::DiscoveryListener { host, name: job.clone(), keeps },
        None => Meeting::Impossible(
            "SLURM_STEP_NODELIST is missing or unreadable. Use `srun --mpi=pmi2`, or set RANKWIRE_ROOT",
        ),
    };
    let told = Placement::new("srun", "Slurm's SLURM_STEP_NUM_TASKS", (rank, size), meeting);
    Ok(Placement { local_rank, job, scope, ..told })
}

fn kubernetes(environment: &Environment, size: Option<usize>) -> Result<Placement> {
    const MARKER: &str = "JOB_COMPLETION_INDEX";
    let rank = environment.required(MARKER, MARKER)?;
    let size = size.filter(|&size| rank < size).ok_or_else(|| {
        invalid(format!(
            "{MARKER}={rank} marks this process as a pod of an Indexed Job. \
             Set RANKWIRE_SIZE to the Job's `completions`, or to 1 if each pod works alone"
        ))
    })?;
    let meeting = Meeting::Impossible(
        "Kubernetes does not tell a pod where the others run. \
         Set it to JOB-0.SERVICE:PORT, where SERVICE is a headless Service and the pods' `subdomain`",
    );
    Ok(Placement::new("Kubernetes", "RANKWIRE_SIZE", (rank, size), meeting))
}

/// The part of an id that fits in a job's name.
pub(super) fn short(id: &str) -> &str {
    &id[..id.floor_char_boundary(200)]
}
