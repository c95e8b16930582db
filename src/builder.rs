//! Joining a job, with settings from the environment or from code.

use std::{
    fmt,
    ops::RangeInclusive,
    sync::{Arc, Weak},
    time::Duration,
};

use derive_more::Debug;
use parking_lot::Mutex;
use rankwire_base::{
    error::{error, invalid},
    fork,
    settings::{Settings, Variables},
};
use rankwire_core::{
    bootstrap::{Listener, join},
    engine::{Engine, is_child_of_rank},
    launchers,
};
use rankwire_transport_api::link::Transport;

use crate::{Comm, ErrorKind, Result, local_rank, transports::built_in_transports};

/// A dropped group closes once its tasks have noticed.
const TIME_TO_CLOSE: Duration = Duration::from_secs(5);

/// A job's root, and a rank in it.
type Membership = (String, usize);

/// The jobs that this process has joined.
static JOINED: Mutex<Vec<(Membership, Weak<Engine>)>> = Mutex::new(Vec::new());

/// Joins the job that this process was started in, and returns the group of all its ranks.
///
/// The launcher may be `rankwire run`, `torchrun`, Open MPI's `mpirun`, Hydra's `mpiexec`, Slurm's
/// `srun`, a Kubernetes Indexed Job, or one that sets `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and
/// `MASTER_PORT`. The `RANKWIRE_*` variables override what it says. With neither, the job is this
/// process alone. After a job has been closed, calling it again forms a new one.
///
/// See [`Builder::init`] for errors and cancel safety.
pub async fn init() -> Result<Comm> {
    builder().init().await
}

/// Starts from the `RANKWIRE_*` variables, and lets the program override them.
pub fn builder() -> Builder {
    Builder { overrides: Variables::default(), transports: Arc::new(built_in_transports) }
}

/// Settings for joining a job. Each method overrides the variable that it names.
///
/// Values are checked by [`init`](Self::init), and an error names that variable.
///
/// ```
/// # use std::time::Duration;
/// # rankwire::block_on(async {
/// let world = rankwire::builder().peer_timeout(Duration::from_secs(5)).init().await?;
/// # world.close().await }).unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use]
// The settings include the secret.
#[debug("Builder {{ .. }}")]
pub struct Builder {
    overrides: Variables,
    pub(crate) transports: Arc<dyn Fn() -> Vec<Arc<dyn Transport>> + Send + Sync>,
}

impl Builder {
    fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.overrides.set(name, value);
        self
    }

    /// `RANKWIRE_RANK`: this process's number, from 0.
    pub fn rank(self, rank: usize) -> Self {
        self.set("RANK", rank)
    }

    /// `RANKWIRE_RANK=new`: joins a running job, through the member that [`root`](Self::root) names.
    ///
    /// [`init`](Self::init) then returns once the members have called [`Comm::grow`].
    pub fn newcomer(self) -> Self {
        self.set("RANK", "new").set("SIZE", "")
    }

    /// `RANKWIRE_SIZE`: the number of ranks.
    pub fn size(self, size: usize) -> Self {
        self.set("SIZE", size)
    }

    /// `RANKWIRE_ROOT`: the `host:port` where rank 0 listens for the others.
    pub fn root(self, address: impl fmt::Display) -> Self {
        self.set("ROOT", address)
    }

    /// `RANKWIRE_SECRET`: admits a process to the job. It is never sent.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        self.set("SECRET", secret.into())
    }

    /// `RANKWIRE_JOB`: names this attempt. A rank of another is refused.
    pub fn job(self, name: impl Into<String>) -> Self {
        self.set("JOB", name.into())
    }

    /// `RANKWIRE_TRANSPORTS`: those allowed to carry data, such as `"shm,tcp"`.
    pub fn transports(self, names: impl Into<String>) -> Self {
        self.set("TRANSPORTS", names.into())
    }

    /// `RANKWIRE_INTERFACES`: interfaces or subnets, such as `"eth0,10.1.0.0/16"`.
    pub fn interfaces(self, interfaces: impl Into<String>) -> Self {
        self.set("INTERFACES", interfaces.into())
    }

    /// `RANKWIRE_PORTS`: the ports on which ranks may listen.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        self.set("PORTS", format_args!("{}-{}", ports.start(), ports.end()))
    }

    /// `RANKWIRE_RDMA_DEVICES`: the RDMA devices or ports to use, such as `"mlx5_0,mlx5_1:2"`.
    pub fn rdma_devices(self, devices: impl Into<String>) -> Self {
        self.set("RDMA_DEVICES", devices.into())
    }

    /// `RANKWIRE_OFI_PROVIDER`: the libfabric provider to use, such as `"psm3"`.
    pub fn ofi_provider(self, name: impl Into<String>) -> Self {
        self.set("OFI_PROVIDER", name.into())
    }

    /// `RANKWIRE_ENCRYPT`: with `true` nothing leaves the host in the clear, so RDMA is not used, and
    /// with `false` data is not encrypted. By default, everything but RDMA is.
    pub fn encrypt(self, on: bool) -> Self {
        self.set("ENCRYPT", on)
    }

    /// `RANKWIRE_VERIFY`: an end-to-end checksum on every payload.
    pub fn verify(self, on: bool) -> Self {
        self.set("VERIFY", on)
    }

    /// `RANKWIRE_JOIN_TIMEOUT`: how long to wait for the job to form.
    pub fn join_timeout(self, timeout: Duration) -> Self {
        self.set("JOIN_TIMEOUT", timeout.as_secs_f64())
    }

    /// `RANKWIRE_PEER_TIMEOUT`: how long a rank may stay silent before it is given up.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        self.set("PEER_TIMEOUT", timeout.as_secs_f64())
    }

    /// `RANKWIRE_STALL_WARNING`: a longer wait says on stderr whom it waits for.
    pub fn stall_warning(self, after: Duration) -> Self {
        self.set("STALL_WARNING", after.as_secs_f64())
    }

    /// `RANKWIRE_BUFFER`: how many bytes of unreceived messages this rank holds.
    pub fn buffer(self, bytes: usize) -> Self {
        self.set("BUFFER", bytes)
    }

    /// `RANKWIRE_ALGORITHM`: forces an algorithm for collectives or a path for copies, such as `"ring"`.
    pub fn algorithm(self, names: impl Into<String>) -> Self {
        self.set("ALGORITHM", names.into())
    }

    /// `RANKWIRE_STATS`: record the latencies that [`Comm::stats`] returns.
    pub fn stats(self, on: bool) -> Self {
        self.set("STATS", on)
    }

    /// `RANKWIRE_LOG`: which diagnostics go to stderr, if the program has no `tracing` subscriber.
    pub fn log(self, filter: impl Into<String>) -> Self {
        self.set("LOG", filter.into())
    }

    /// Joins the job, and returns the group of all its ranks once every one has joined.
    ///
    /// # Errors
    /// `InvalidArgument` for a bad or misspelt setting, under a launcher that cannot be joined, or
    /// in a child that was forked from a rank.
    /// `Join` if the ranks conflict, or some are still missing
    /// at the join timeout.
    ///
    /// # Cancel safety
    /// Dropping the future gives the attempt up.
    pub async fn init(self) -> Result<Comm> {
        if is_child_of_rank() {
            return Err(invalid(fork::REFUSAL));
        }
        let variables = self.variables();
        variables.refuse_near_misses()?;
        let completed = launchers::complete(variables).await?;
        let Settings { root, rank, size, members, .. } = Settings::new(&completed.variables)?;
        let place =
            root.filter(|_| size > 1 && members.is_none()).map(|root| (root.to_string(), rank));
        let earlier = JOINED
            .lock()
            .iter()
            .rev()
            .find(|it| Some(&it.0) == place.as_ref())
            .and_then(|it| it.1.upgrade());
        if let Some(earlier) = earlier.filter(|engine| !engine.owner().in_forked_child())
            && !earlier.has_left_within(TIME_TO_CLOSE).await
        {
            let message = format!(
                "this process is still rank {rank} of that job. Close its groups first, or use `duplicate`"
            );
            return Err(error(ErrorKind::Join, message));
        }
        let world = self
            .join_as(&completed.variables, None)
            .await
            .map_err(|error| completed.explain(error))?;
        let joined = &mut *JOINED.lock();
        joined.retain(|(_, engine)| engine.strong_count() > 0);
        joined.extend(place.map(|place| (place, Arc::downgrade(world.group.engine()))));
        local_rank::count_in(&world);
        Ok(world)
    }

    /// A rank of a job inside this process, which the launcher of the process knows nothing of.
    pub(crate) fn without_launcher(self) -> Self {
        self.set("LAUNCHER", "").set("PORTS", "").set("TRACE", "")
    }

    /// Joins by the variables alone, whatever launcher has started this process.
    pub(crate) async fn join(self, listener: Option<Listener>) -> Result<Comm> {
        self.join_as(&self.variables(), listener).await
    }

    fn variables(&self) -> Variables {
        let mut variables = Variables::from_environment();
        variables.extend(self.overrides.clone());
        variables
    }

    async fn join_as(&self, variables: &Variables, listener: Option<Listener>) -> Result<Comm> {
        let group = join(variables, (self.transports)(), listener).await?;
        Ok(Comm { is_newcomer: variables.is_newcomer(), ..Comm::new(group) })
    }
}
