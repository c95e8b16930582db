//! `rankwire run`: starts the ranks of a job and sees them to their end.
//!
//! The launcher owns the user's terminal and makes the decisions. An [`agent`], a second process,
//! owns the ranks of a host. The two share only the byte stream of [`protocol`], and each cleans up
//! when the other is killed. For another host, that stream runs through [`ssh`].

pub mod agent;
mod agents;
mod args;
mod assigner;
mod binding;
mod cargo;
mod dry_run;
mod hearing;
mod hosts;
mod input;
mod job;
mod limits;
mod link;
mod logs;
mod page;
mod placement;
mod printer;
mod program_path;
mod protocol;
mod replacements;
mod signals;
mod ssh;
mod supervisor;
mod token;
mod topology;
mod trace;
mod verdict;
mod wire;

use std::process::ExitCode;

use anyhow::{Context, Result};

use self::agents::Agents;
use self::hosts::{Address, Host};
use self::logs::Logs;
use self::protocol::Assignment;
use self::signals::Signals;
use self::ssh::Ssh;
use self::supervisor::{Ending, Supervisor};
use self::trace::Trace;
use crate::os::signals::SIGINT;
use crate::{os, output};

pub use self::args::{Args, main, parse_ranks, refuse_flags_of_job};
pub use self::binding::Binding;
pub use self::job::Job;
pub use self::placement::Cores;
pub use self::program_path::is_program;
/// Runs `job` to its end, and returns the status to exit with. A rank's failure is reported on
/// stderr and is a status; `Err` means that the launcher itself could not go on.
///
/// Call it from outside any async runtime, as the last thing a subcommand does: it takes over
/// standard input and the signals for the rest of the process's life.
pub fn launch(job: Job) -> Result<ExitCode> {
    let hosts = vec![Host { address: Address::local(), ranks: (0..job.size()).collect() }];
    launch_on(job, hosts, None)
}

/// As [`launch`], on `hosts`.
fn launch_on(job: Job, hosts: Vec<Host>, ssh: Option<&Ssh>) -> Result<ExitCode> {
    limits::prepare_launcher(&hosts)?;
    let patience = job.variables().join_timeout()?;
    let logs = job.output_dir.as_deref().map(|folder| Logs::at(folder, job.size())).transpose()?;
    // A debugger that is killed at its prompt may leave the terminal without echo.
    let terminal = job.prompting_rank.and_then(|_| os::input::Modes::save());
    let (ending, traced) = runtime()?.block_on(async {
        let signals = Signals::catch_all()?;
        let trace = job.trace.as_deref().map(Trace::start).transpose()?;
        let common = Assignment::common(&job, &hosts, trace.as_ref())?;
        let agents = Agents::new(hosts, ssh, common);
        let supervisor = Supervisor::new(&job, agents, signals, trace.as_ref(), logs)?;
        let ending = supervisor.run(patience).await;
        let has_run = ending.is_ok();
        anyhow::Ok((ending, trace.map(|trace| trace.finish(has_run)).transpose()))
    })?;
    if let Some(modes) = terminal {
        modes.restore();
    }
    let traced = traced.inspect_err(|error| output::notice(&format!("{error:#}")));
    Ok(match ending? {
        Ending::Status(0) if traced.is_err() => ExitCode::FAILURE,
        Ending::Status(status) => os::exit_code(status),
        Ending::Signal(signal) => {
            // A shell ends its own loop or script only if Ctrl-C has killed the command.
            if signal == SIGINT {
                os::signals::die_by(signal);
            }
            (128 | signal as u8).into()
        }
    })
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
