//! Jobs that another launcher starts: torchrun, Open MPI, a PMI server, Slurm, Kubernetes, or
//! one that sets the variables of torch.distributed.
//!
//! What the launcher tells a process is turned into the `RANKWIRE_*` variables that `rankwire run`
//! would have set, before joining begins. Joining itself knows no launcher.

mod detect;
mod discovery;
mod environment;
pub mod hostlist;
mod listener;
mod notice;
mod pmi;
mod ports;
#[cfg(test)]
mod tests;
mod torch_store;

use rankwire_base::{
    error::{Error, ErrorKind, Result, error, invalid, with_remark},
    log,
    settings::{Settings, Variables, parse},
};
use tokio::sync::oneshot;

use self::{
    detect::{Meeting, Placement},
    environment::Environment,
};
use crate::threads::spawn_progress_thread;

pub use self::ports::{RootPort, Scope};
/// What a rank needs to join.
pub struct Completed {
    /// The variables, with the launcher's part filled in.
    pub variables: Variables,
    /// Where the size has come from, if a launcher told it.
    origin: Option<String>,
    /// Until this is dropped, rank 0's port stays reserved and late ranks can learn of it.
    _hold: Option<oneshot::Sender<()>>,
}

impl Completed {
    /// Adds the origin of the size to a failure to join, since the user may never have chosen it.
    pub fn explain(&self, error: Error) -> Error {
        match &self.origin {
            Some(origin) if error.kind() == ErrorKind::Join => with_remark(&error, origin),
            _ => error,
        }
    }
}

/// Adds what this process's launcher knows to `given`, whose own values win. Keep the result until
/// the job has formed.
///
/// This needs no runtime. Dropping the future gives the attempt up.
pub async fn complete(given: Variables) -> Result<Completed> {
    let (environment, warning) = Environment::of_this_process();
    pmi::adopt_socket(&environment);
    let Some(placement) = placement(&given, &environment)? else {
        if let Some(warning) = warning.filter(|_| !given.has("SIZE")) {
            log::set_filter(Settings::new(&given)?.log);
            log!(WARN, "{warning}");
        }
        return Ok(Completed { variables: given, origin: None, _hold: None });
    };
    let origin = format!(
        "The job's size, {}, comes from {}; RANKWIRE_SIZE=1 has a process work alone",
        placement.size, placement.size_from
    );
    match find_root(given, placement).await {
        Ok((variables, _hold)) => Ok(Completed { variables, origin: Some(origin), _hold }),
        Err(error) => Err(with_remark(&error, &origin)),
    }
}

async fn find_root(
    mut given: Variables,
    placement: Placement,
) -> Result<(Variables, Option<oneshot::Sender<()>>)> {
    let names_job = given.has("JOB");
    given.set_default("RANK", placement.rank);
    given.set_default("SIZE", placement.size);
    given.set_default("JOB", &placement.job);
    let settings = Settings::new(&given)?;
    if settings.size == 1 || settings.root.is_some() {
        return Ok((given, None));
    }
    match &placement.meeting {
        Meeting::Impossible(remedy) => {
            return Err(invalid(format!("RANKWIRE_ROOT is not set, and {remedy}")));
        }
        Meeting::At(root) => {
            given.set("ROOT", root);
            return Ok((given, None));
        }
        _ => {}
    }

    log::set_filter(settings.log.clone());
    let is_first = settings.rank == 0;
    let (report, found) = oneshot::channel();
    let (hold, released) = oneshot::channel();
    let variables = given.clone();
    spawn_progress_thread(async move {
        tokio::select! {
            () = discovery::run(&placement, &settings, &variables, report) => {}
            _ = released => {}
        }
    })?;
    let notice = found.await.unwrap_or_else(|_| {
        Err(error(ErrorKind::Join, "the progress thread ended while looking for rank 0"))
    })?;
    if is_first {
        log!(INFO, "rank 0 listens at {}", notice.root);
    }
    given.set("ROOT", notice.root);
    if !names_job {
        given.set("JOB", notice.job);
    }
    Ok((given, Some(hold)))
}

/// The launcher's placement, unless `given` describes another job or leaves nothing to add.
fn placement(given: &Variables, environment: &Environment) -> Result<Option<Placement>> {
    let size = given.get("SIZE", parse::count)?;
    if size == Some(1)
        || given.is_newcomer()
        || ["RANK", "SIZE", "ROOT"].iter().all(|name| given.has(name))
    {
        return Ok(None);
    }
    let placement = detect::placement(environment, size)?;
    Ok(placement.filter(|placement| size.is_none_or(|size| size == placement.size)))
}

/// Whether a launcher has started this process as a rank, so that it must start none itself.
///
/// The only task of another launcher, such as a shell from `srun --pty`, is free to.
pub fn started_as_rank() -> bool {
    let given = Variables::from_environment();
    let placement = placement(&given, &Environment::of_this_process().0);
    given.has("RANK") || placement.map_or(true, |found| found.is_some_and(|found| found.size > 1))
}

/// This process's number among the ranks of its host, if its launcher tells.
pub fn local_rank() -> Option<usize> {
    let given = Variables::from_environment().get("LOCAL_RANK", parse::count).ok()?;
    given.or_else(|| detect::placement(&Environment::of_this_process().0, None).ok()??.local_rank)
}
