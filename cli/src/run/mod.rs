//! `rankwire run`: starts the ranks of a job and sees them to their end.
//!
//! The launcher owns the user's terminal and makes the decisions. An [`agent`], a second process,
//! owns the ranks of a host. The two share only the byte stream of [`protocol`], and each cleans up
//! when the other is killed. For another host, that stream runs through [`ssh`].

pub mod agent;
mod agents;
mod args;
mod assigner;
mod cargo;
mod hearing;
mod hosts;
mod input;
mod limits;
mod link;
mod local_agent;
mod page;
mod printer;
mod protocol;
mod signals;
mod ssh;
mod supervisor;
mod token;
mod trace;
mod verdict;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use rankwire_core::settings::Variables;

use self::agents::Agents;
pub use self::args::{Args, main, parse_ranks};
use self::assigner::Assigner;
use self::hosts::Host;
pub use self::protocol::Bind;
use self::signals::Signals;
use self::ssh::Ssh;
use self::supervisor::Supervisor;
use self::trace::Trace;
use self::verdict::Verdict;

/// What to run, and how.
pub struct Job {
    /// The number of processes.
    pub ranks: usize,
    /// A path, or a name to look up in `PATH`.
    pub program: OsString,
    /// The arguments of every rank.
    pub args: Vec<OsString>,
    /// Which cores each rank may use.
    pub bind: Bind,
    /// Whether the other ranks run on after one fails.
    pub keep_going: bool,
    /// Whether lines carry their rank even where they do not go to a terminal.
    pub labels: bool,
    /// Where the ranks write their timeline.
    pub trace: Option<PathBuf>,
}

/// Runs `job` to its end, and returns the status to exit with. A rank's failure is reported on
/// stderr and is a status; `Err` means that the launcher itself could not go on.
///
/// Call it from outside any async runtime, as the last thing a subcommand does: it takes over
/// standard input and the termination signals for the rest of the process's life.
pub fn launch(job: Job) -> Result<ExitCode> {
    let hosts = vec![Host::local(job.ranks)];
    launch_on(job, hosts, None, Vec::new())
}

/// As [`launch`], on `hosts`. The ranks get the variables in `exported` too.
fn launch_on(
    job: Job,
    hosts: Vec<Host>,
    ssh: Option<&Ssh>,
    exported: Vec<(OsString, OsString)>,
) -> Result<ExitCode> {
    limits::prepare_launcher(&hosts)?;
    let mut variables = Variables::from_environment();
    variables.extend(Variables::among(exported.iter().cloned()));
    let patience = variables.join_timeout()?;
    let trace = job.trace.as_deref().map(Trace::start).transpose()?;
    let assigner = Assigner::new(&job, &hosts, trace.as_ref(), exported)?;
    let status = runtime()?.block_on(async {
        let signals = Signals::catch_termination_and_suspension()?;
        let mut verdict = Verdict::new(job.ranks, job.keep_going);
        if hosts.iter().any(|host| !host.is_local) {
            verdict.name_hosts(&hosts::by_rank(&hosts));
        }
        let agents = Agents::connect(hosts, ssh)?;
        let supervisor = Supervisor::new(agents, signals, verdict, job.labels, trace.as_ref())?;
        supervisor.run(&assigner, patience).await.map(ExitCode::from)
    });
    trace.map(Trace::finish).transpose()?;
    status
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the event loop")
}

/// Never completes without a deadline.
async fn sleep_until(deadline: Option<tokio::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
